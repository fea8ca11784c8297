//! The server or the client, as `pair` sees it.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use regex_lite::Regex;
use rustix::process::Signal;
use softrnic_rxe::Config;

use super::Ending;
use super::stream::Stream;
use crate::cli::signals::{self, Signals};
use crate::cli::verdict::Verdict;

pub(super) struct Side {
    label: &'static str,
    keeper: Child,
    status: Option<ExitStatus>,
    streams: [Stream; 2],
    /// Whether a pattern, rather than a listener, shows that it is ready.
    awaits_pattern: bool,
}

impl Side {
    /// Starts `line` in this thread's namespaces.
    pub(super) fn start(
        label: &'static str,
        line: &str,
        ready: Option<Regex>,
        devices: &[Config],
        verdict: &Verdict,
        signals: &Signals,
    ) -> Result<Self> {
        let awaits_pattern = ready.is_some();
        let (output, stdout) = Stream::for_stdout(label, ready.clone())?;
        let (errors, stderr) = Stream::for_stderr(label, ready)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("softrnic").args(["keep", "--", line]).envs(Config::to_env(devices));
        verdict.equip(&mut command);
        command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
        // Programs see a terminal, and would colour what goes into a log.
        if !rustix::termios::isatty(io::stdout()) {
            command.env("TERM", "dumb");
        }
        // The keeper must outlive a kill of our process group, to clean up after it.
        command.process_group(0);
        signals.prepare(&mut command, Signal::TERM);
        let keeper = command.spawn().with_context(|| format!("cannot start the {label}"))?;
        Ok(Self { label, keeper, status: None, streams: [output, errors], awaits_pattern })
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.streams.iter().filter_map(Stream::source)
    }

    /// Relays waiting output, and notices the end.
    pub(super) fn advance(&mut self) -> io::Result<()> {
        self.status = self.keeper.try_wait()?;
        for stream in &mut self.streams {
            if self.status.is_some() { stream.finish()? } else { stream.relay().map(drop)? }
        }
        Ok(())
    }

    pub(super) fn status(&self) -> Option<ExitStatus> {
        self.status
    }

    pub(super) fn is_running(&self) -> bool {
        self.status.is_none()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.status.is_some_and(|status| !status.success())
    }

    /// Whether a client may start. Connecting to find out would use up a one-shot server.
    pub(super) fn is_ready(&self) -> bool {
        if self.awaits_pattern {
            return self.streams.iter().any(Stream::has_matched);
        }
        let table = |name: &str| {
            let bytes = std::fs::read(format!("/proc/{}/net/{name}", self.keeper.id()));
            String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
        };
        table("unix").lines().any(is_device_listener)
            || ["tcp", "tcp6"].iter().any(|name| table(name).lines().any(is_tcp_listener))
    }

    pub(super) fn stop(&self) {
        if self.is_running() {
            signals::send(self.keeper.id(), libc::SIGTERM);
        }
    }

    /// Says how the side failed, and gives the status that a shell would.
    pub(super) fn report_failure(&self) -> Ending {
        let status = self.status.unwrap_or_default();
        eprintln!("softrnic: the {} failed ({status})", self.label);
        Ending::Status(status.code().or(status.signal().map(|n| 128 + n)).unwrap_or(1) as u8)
    }
}

/// Whether a row of /proc/net/tcp is in the state `TCP_LISTEN`.
fn is_tcp_listener(row: &str) -> bool {
    row.split_whitespace().nth(3) == Some("0A")
}

/// Whether a row of /proc/net/unix is a device's claim on a listening port or a multicast group.
fn is_device_listener(row: &str) -> bool {
    let name = row.split_once(" @softrnic").map_or("", |(_, name)| name);
    name.contains("/listen/") || name.contains("/group/")
}
