//! What the checker found in all processes of a run, and what that does to the run's status.

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use softrnic_rxe::config::{Check, Config};
use softrnic_rxe::ledger::{self, Entry, Pen};
use tempfile::TempDir;

/// The status of a run whose program succeeded, but made a mistake.
const FOUND: i32 = 3;
/// How many of a failed program's refused calls are shown.
const REFUSALS_SHOWN: usize = 3;

pub(crate) struct Verdict {
    check: Check,
    ledger: Option<Ledger>,
}

struct Ledger {
    file: File,
    path: PathBuf,
    _directory: Option<TempDir>,
}

impl Ledger {
    /// One that needs no file system and cannot be left behind, but that a process with other
    /// credentials cannot open.
    fn anonymous() -> io::Result<Self> {
        let file = File::from(memfd_create(ledger::NAME, MemfdFlags::CLOEXEC)?);
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into();
        Ok(Self { file, path, _directory: None })
    }

    /// One that a process of any user can add to, if it has been told the name.
    fn named() -> io::Result<Self> {
        let directory = tempfile::Builder::new().prefix("softrnic-").tempdir()?;
        std::fs::set_permissions(&directory, Permissions::from_mode(0o711))?;
        let mut builder = tempfile::Builder::new();
        let (file, path) =
            builder.prefix(ledger::NAME).rand_bytes(20).tempfile_in(&directory)?.keep()?;
        file.set_permissions(Permissions::from_mode(0o622))?;
        Ok(Self { file, path, _directory: Some(directory) })
    }
}

impl Verdict {
    pub(crate) fn begin(devices: &[Config]) -> Result<Self> {
        let check = devices.first().map_or(Check::Off, |device| device.check);
        let ledger = match check {
            Check::Off => None,
            Check::Fail => Some(Ledger::named().context(
                "--check fail needs a temporary file: set TMPDIR to a directory that is writable",
            )?),
            _ => Ledger::anonymous().ok(),
        };
        Ok(Self { check, ledger })
    }

    pub(crate) fn equip(&self, command: &mut Command) {
        match &self.ledger {
            Some(ledger) => command.env(ledger::VARIABLE, &ledger.path),
            None => command.env_remove(ledger::VARIABLE),
        };
    }

    /// Gives the status of a run whose program ended with `status`.
    pub(crate) fn finish(self, status: ExitStatus) -> ExitStatus {
        let Some(ledger) = &self.ledger else { return status };
        let (mut causes, mut refusals) = (BTreeSet::new(), Vec::new());
        let lines = BufReader::new(&ledger.file).split(b'\n').map_while(Result::ok);
        for entry in lines.filter_map(|line| serde_json::from_slice(&line).ok()) {
            match entry {
                Entry::Finding { cause } => drop(causes.insert(cause)),
                Entry::Refused { pid, verb, explanation } => {
                    refusals.retain(|(call, _)| *call != (pid, verb.clone()));
                    refusals.push(((pid, verb), explanation));
                }
                Entry::Resolved { pid, verb } => {
                    refusals.retain(|(call, _)| *call != (pid, verb.clone()));
                }
            }
        }
        if causes.is_empty() && has_given_up(status) {
            for (_, explanation) in &refusals[refusals.len().saturating_sub(REFUSALS_SHOWN)..] {
                eprintln!("softrnic: before the program failed, {explanation}");
            }
        }
        if self.check != Check::Fail || causes.is_empty() {
            return status;
        }
        // This run may be part of another, as each side of `pair` is.
        let outer = Pen::open(self.check);
        causes.iter().for_each(|cause| outer.write(&Entry::Finding { cause: cause.clone() }));
        eprintln!("softrnic: --check fail found: {}", Vec::from_iter(causes).join(", "));
        if status.success() { ExitStatus::from_raw(FOUND << 8) } else { status }
    }
}

/// Whether the program failed by itself, rather than being stopped.
fn has_given_up(status: ExitStatus) -> bool {
    let crashes = [libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV];
    status.signal().map_or(!status.success(), |signal| crashes.contains(&signal))
}
