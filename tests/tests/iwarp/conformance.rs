//! The conformance suite, on both TCPs.

use softrnic::conformance::{Case, Outcome, cases};
use softrnic::{Check, Device, Fabric};

use crate::script::builder;

/// What a case may need that iWARP does not have.
const LACKS: [&str; 6] =
    ["InfiniBand's transport", "UC", "UD", "UC and UD", "ATOMIC_WRITE", "FLUSH"];

fn conforms(cases: impl Iterator<Item = &'static Case>, open: impl Fn() -> Device) {
    let problem = |case: &Case| match case.run(open()) {
        Outcome::Passed => None,
        Outcome::Skipped(why) if LACKS.iter().any(|lack| why == format!("needs {lack}")) => None,
        outcome => Some(format!("{}: {outcome}", case.name())),
    };
    let problems: Vec<_> = cases.filter_map(problem).collect();
    assert!(problems.is_empty(), "\n{}", problems.join("\n"));
}

#[test]
fn on_the_kernels_tcp() {
    conforms(cases(), || builder().check(Check::Off).open().unwrap());
}

#[test]
fn on_smoltcp_with_markers() {
    // Several threads would each move the one virtual clock.
    let cases = cases().filter(|case| !case.name().starts_with("threads::"));
    let builder = builder().check(Check::Off).mpa("markers=on");
    conforms(cases, || Fabric::new(1).add_host().open(&builder).unwrap());
}
