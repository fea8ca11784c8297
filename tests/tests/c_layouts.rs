//! Our copies of the C structures, against rdma-core's headers.

use std::io::Write;
use std::process::{Command, Output};

fn check_syntax(source: &str) -> Output {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap()
}

#[test]
fn every_size_offset_and_constant_matches() {
    if !check_syntax("#include <rdma/rdma_cma.h>\n").status.success() {
        // The test runner would hide what `eprintln` prints.
        return std::io::stderr().write_all(b"SKIPPED: this needs rdma-core's headers\n").unwrap();
    }
    let source = softrnic_verbs::abi::header_assertions();
    assert!(source.contains("offsetof(struct ibv_send_wr, bind_mw)"));
    let checked = check_syntax(&source);
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
}
