//! Saying each thing once: on standard error, to the program, and to `softrnic run`.

use rustc_hash::FxHashMap;
use softrnic_verbs::Finding;

use super::Cause;
use super::ledger::{Entry, Pen};
use super::refusals::Doubts;
use crate::config::Check;

/// After this many reports a cause is no longer put into words, so that a flood costs little.
const MAX_REPORTS: u32 = 256;

pub(crate) struct Findings {
    pub(super) check: Check,
    /// How often each cause was reported, and the [wordings](wording) that it was explained in.
    seen: FxHashMap<Cause, (u32, Vec<String>)>,
    list: Vec<Finding>,
    pub(super) doubts: Doubts,
    pub(super) pen: Pen,
}

impl Findings {
    pub(crate) fn new(check: Check) -> Self {
        let pen = Pen::open(check);
        Self { check, seen: FxHashMap::default(), list: Vec::new(), doubts: Doubts::default(), pen }
    }

    /// Explains a mistake, unless one that differs only in its numbers has been explained.
    #[cold]
    pub(crate) fn report(&mut self, cause: Cause, explain: impl FnOnce() -> String) {
        if let Cause::Connection(_) = cause {
            return self.doubt("rdma_connect", explain);
        }
        let (reports, wordings) = self.seen.entry(cause).or_default();
        if self.check == Check::Off || *reports == MAX_REPORTS {
            return;
        }
        *reports += 1;
        let explanation = explain();
        let wording = wording(&explanation);
        if wordings.contains(&wording) {
            return;
        }
        wordings.push(wording);
        say(&explanation);
        if let Some(name) = cause.name() {
            self.pen.write(&Entry::Finding { cause: name.into() });
            self.list.push(Finding::new(name, explanation));
        }
    }

    pub(crate) fn list(&self) -> Vec<Finding> {
        self.list.clone()
    }
}

/// The reason in an explanation, without the request that it is about and without its numbers.
fn wording(explanation: &str) -> String {
    let reason = explanation.split_once("): ").map_or(explanation, |(_, reason)| reason);
    reason.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect()
}

/// Prints a line in one piece, and without std's lock, which a forked child may find taken.
pub(super) fn say(text: &str) {
    let line = format!("softrnic: {text}\n");
    // SAFETY: the pointer and the length are those of `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}
