//! What the parent of a program does before the program starts and after it ends.

use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use softrnic_rxe::Config;

/// Watches over one program and its descendants, inside their network namespace.
pub(crate) struct Supervisor {
    devices: Vec<Config>,
}

impl Supervisor {
    /// Refuses devices that could not work, while the mistake is still the user's latest.
    pub(crate) fn begin(mut devices: Vec<Config>) -> Result<Self> {
        for device in &mut devices {
            // The program may change directory before it opens the device.
            if let Some(path) = &mut device.capture {
                *path =
                    std::path::absolute(&path).context("cannot find the capture's directory")?;
            }
        }
        Ok(Self { devices })
    }

    /// Gives `command` the devices.
    pub(crate) fn equip(&self, command: &mut Command) -> Result<()> {
        command.envs(Config::to_env(&self.devices));
        Ok(())
    }

    /// Tidies up after the program, and gives the status of the whole run.
    pub(crate) fn finish(self, status: ExitStatus) -> Result<ExitStatus> {
        Ok(status)
    }
}
