//! What a poll answers when it gives its core away. This program has its own `sched_yield`.

use std::cell::Cell;

use softrnic::{Builder, Check, QpAttr, QpState, Result, Status};

thread_local! {
    /// What happens while this thread is next off its core.
    static MEANWHILE: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
    static HAS_YIELDED: Cell<bool> = const { Cell::new(false) };
}

// SAFETY: It has the signature of libc's function, which is free to return at once.
#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> libc::c_int {
    if let Ok(Some(action)) = MEANWHILE.try_with(Cell::take) {
        action();
        HAS_YIELDED.set(true);
    }
    0
}

#[test]
fn a_poll_returns_what_completed_while_it_was_off_its_core() -> Result<()> {
    let (qp, _peer) = Builder::new().check(Check::Off).open()?.connected_pair()?;
    let cq = qp.recv_cq().clone();
    qp.post_recv(7, [])?;
    let flushed = qp.clone();
    MEANWHILE.set(Some(Box::new(move || flushed.modify(&QpAttr::to(QpState::Error)).unwrap())));
    for _ in 0..10_000_000 {
        let polled = cq.poll()?.map(|completion| (completion.wr_id, completion.status));
        assert_eq!(polled, HAS_YIELDED.get().then_some((7, Status::Flushed)));
        if polled.is_some() {
            return Ok(());
        }
    }
    panic!("an idle poll never yielded");
}
