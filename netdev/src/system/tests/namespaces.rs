//! Two hosts on a veth pair, for tests that run as an ordinary user.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, UnshareFlags};

const INSIDE: &str = "SOFTRNIC_TEST_IN_NAMESPACE";

/// A network namespace whose `eth0` has the addresses 10.77.0.N and fd77::N.
pub(super) struct Namespace(File);

impl Namespace {
    fn new() -> Self {
        // SAFETY: A new network namespace changes nothing that other threads rely on.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        Self(File::open("/proc/thread-self/ns/net").unwrap())
    }

    /// Moves this thread inside. A link makes sockets as it goes, in the thread's namespace.
    pub(super) fn enter(&self) {
        let kind = Some(LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(self.0.as_fd(), kind).unwrap();
    }

    /// Runs a shell command inside, and returns its output.
    pub(super) fn run(&self, command: &str) -> String {
        self.enter();
        let output = Command::new("sh").args(["-ec", command]).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Runs `test` on two new hosts, in a copy of this program that is root in a user namespace.
///
/// Where that cannot be had, the test is skipped.
pub(super) fn with_hosts(test: impl FnOnce(&Namespace, &Namespace)) {
    if std::env::var_os(INSIDE).is_some() {
        let (b, a) = (Namespace::new(), Namespace::new());
        let peer = format!("/proc/{}/fd/{}", std::process::id(), b.0.as_raw_fd());
        a.run(&format!("ip link add eth0 type veth peer name eth0 netns {peer}"));
        for (host, n) in [(&a, 1), (&b, 2)] {
            host.run(&format!(
                "ip link set lo up; ip link set eth0 mtu 9000 up; ip addr add 10.77.0.{n}/24 dev eth0
                 ip addr add fd77::{n}/64 dev eth0 nodad"
            ));
        }
        return test(&a, &b);
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        command.arg("-Urn").env("PATH", path).env(INSIDE, "1");
        command
    };
    let probe = unshare().args(["ip", "link", "add", "type", "veth"]).output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        // The test runner would hide what `eprintln` prints.
        let notice = b"SKIPPED: this needs user namespaces, unshare and ip\n";
        return std::io::stderr().write_all(notice).unwrap();
    }
    let thread = std::thread::current();
    let mut copy = unshare();
    copy.arg(std::env::current_exe().unwrap()).args(["--exact", thread.name().unwrap()]);
    let output = copy.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}
