//! The conformance suite on our own device.

use softrnic::conformance::{Outcome, cases};
use softrnic::{Builder, Check, Device, Fabric, Result};

fn quiet() -> Builder {
    Builder::new().check(Check::Off)
}

/// Runs the cases that are `wanted`. None may fail, and only for `lacks` may one be skipped.
fn conforms(open: impl Fn() -> Result<Device>, wanted: impl Fn(&str) -> bool, lacks: &[&str]) {
    let (mut passed, mut problems) = (0, Vec::new());
    for case in cases().filter(|case| wanted(case.name())) {
        match case.run(open().unwrap()) {
            Outcome::Passed => passed += 1,
            Outcome::Skipped(why) if lacks.iter().any(|lack| why.ends_with(lack)) => {}
            outcome => problems.push(format!("{}: {outcome}", case.name())),
        }
    }
    assert!(problems.is_empty(), "\n{}", problems.join("\n"));
    assert!(passed > 0);
}

/// Several threads would each move the one virtual clock, and time each other out.
fn has_one_thread(name: &str) -> bool {
    !name.starts_with("threads::")
}

#[test]
fn roce_on_this_host() {
    conforms(|| quiet().open(), |_| true, &["iWARP"]);
}

#[test]
fn roce_in_simulation_over_ipv6() {
    let open = || {
        let host = Fabric::new(1).add_host();
        Ok(host.open(&quiet())?.with_address(host.ipv6().into()))
    };
    conforms(open, has_one_thread, &["iWARP"]);
}

#[test]
fn a_device_that_loses_everything_fails_and_does_not_hang() {
    let case = cases().find(|case| case.name() == "transfers::long_messages").unwrap();
    let device = Fabric::new(1).add_host().open(&quiet().fault("drop=100%")).unwrap();
    let outcome = case.run(device);
    assert!(matches!(&outcome, Outcome::Failed(why) if why.contains("RETRY_EXC_ERR")), "{outcome}");
}
