//! Objects that a program never destroyed. They are listed, and are no finding.

use super::findings::say;
use crate::config::Check;
use crate::core::{ContextId, Core};

/// How many objects of a kind are named.
const NAMED: usize = 4;

fn kind(name: &str, objects: impl Iterator<Item = String>) -> Option<String> {
    let mut objects: Vec<_> = objects.collect();
    let count = objects.len();
    objects.retain(|text| !text.is_empty());
    objects.sort();
    objects.truncate(NAMED);
    let names = match (objects.join(", "), count > NAMED) {
        (names, _) if names.is_empty() => names,
        (names, has_more) => format!(" ({names}{})", if has_more { ", ..." } else { "" }),
    };
    (count > 0).then(|| format!("{count} {name}{}{names}", if count > 1 { "s" } else { "" }))
}

impl Core {
    /// Lists what `closing` leaves behind or, at the process's exit, what all contexts do.
    pub(crate) fn list_leaks(&mut self, closing: Option<ContextId>) {
        let shared = &mut self.shared;
        if shared.findings.check != Check::Fail || shared.hooks.has_exited {
            return;
        }
        shared.hooks.has_exited = closing.is_none();
        let is_left = |owner: ContextId| closing.is_none_or(|closing| closing == owner);
        macro_rules! unnamed {
            ($table:ident) => {
                shared.$table.iter().filter(|row| is_left(row.1)).map(|_| String::new())
            };
        }
        let keys = |windows: bool| {
            let keys = shared.keys.summaries().filter(move |key| key.is_window == windows);
            keys.filter(|key| closing.is_none_or(|owner| shared.pds.get(owner, key.pd.0).is_ok()))
        };
        let qps = self.qps.values().map(|pair| &pair.qp).filter(|qp| is_left(qp.owner));
        let regions = keys(false).map(|key| format!("{} bytes at {:#x}", key.length, key.iova));
        let kinds = [
            kind("QP", qps.map(|qp| qp.qpn.to_string())),
            kind("shared receive queue", unnamed!(srqs)),
            kind("completion queue", unnamed!(cqs)),
            kind("completion channel", unnamed!(channels)),
            kind("address handle", unnamed!(ahs)),
            kind("memory window", keys(true).map(|_| String::new())),
            kind("memory region", regions),
            kind("device memory allocation", unnamed!(device_memory)),
            kind("protection domain", unnamed!(pds)),
        ];
        let list: Vec<_> = kinds.into_iter().flatten().collect();
        if !list.is_empty() {
            let when = if closing.is_some() { "close_device" } else { "exit" };
            say(&format!("leaked at {when}, which does not fail the run: {}", list.join(", ")));
        }
    }
}
