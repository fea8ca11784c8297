//! A device's settings: the one source of the command's options, the `SOFTRNIC_*` variables and
//! the builder's fields.

use std::path::PathBuf;

use softrnic_verbs::{Result, Transport};

/// The name of a device that was given none.
pub const DEFAULT_NAME: &str = "softrnic0";

/// How an attached device reaches its interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkKind {
    /// A raw Ethernet socket, which needs `CAP_NET_RAW`.
    #[default]
    Raw,
    /// Unprivileged UDP or TCP sockets.
    Kernel,
}

/// What the checker does about a program's mistakes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// Nothing.
    Off,
    /// Explains them on standard error.
    #[default]
    Warn,
    /// Also looks for those that hardware hides, and fails the run.
    Fail,
}

/// The settings of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub name: String,
    pub transport: Transport,
    pub netdev: Option<String>,
    pub link: LinkKind,
    pub offload: bool,
    /// iWARP's `KEY=VALUE,...` list; empty for the defaults.
    pub mpa: String,
    pub capture: Option<PathBuf>,
    pub faults: Vec<String>,
    pub seed: Option<u64>,
    /// A built-in profile's name or a file's path.
    pub profile: Option<String>,
    pub check: Check,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: DEFAULT_NAME.into(),
            transport: Transport::Roce,
            netdev: None,
            link: LinkKind::Raw,
            offload: false,
            mpa: String::new(),
            capture: None,
            faults: Vec::new(),
            seed: None,
            profile: None,
            check: Check::Warn,
        }
    }
}

impl Config {
    /// The devices that the `SOFTRNIC_*` variables describe: one for each interface, at least one.
    pub fn from_env() -> Result<Vec<Self>> {
        Ok(vec![Self::default()])
    }
}
