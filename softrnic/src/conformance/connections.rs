//! The connection manager, as far as it is the same on every transport.

use libc::{EADDRINUSE, ECONNREFUSED};

use super::check::*;
use super::rig::*;
use crate::{Listener, QpOptions, QpState, QueuePair, Request, Status};

cases![
    private_data_passes_both_ways,
    a_connection_carries_every_operation,
    disconnecting_flushes_both_sides,
    a_rejection_is_a_refusal,
    a_closed_port_is_a_refusal,
    a_port_has_one_listener,
];

fn listen(rig: &Rig) -> Checked<Listener> {
    optional(rig.device.listen((rig.device.address()?, 0).into()))
}

fn ask(rig: &Rig, listener: &Listener, private_data: &[u8]) -> Checked<QueuePair> {
    let qp = rig.pd.create_qp(&QpOptions::default())?;
    qp.start_connect(listener.address(), private_data, PATIENCE)?;
    Ok(qp)
}

fn connect(rig: &Rig) -> Checked<(QueuePair, QueuePair)> {
    let listener = listen(rig)?;
    let (a, b) = (ask(rig, &listener, &[])?, rig.pd.create_qp(&QpOptions::default())?);
    listener.wait(PATIENCE)?.accept(&b, &[])?;
    a.wait_connected(PATIENCE)?;
    b.wait_connected(PATIENCE)?;
    Ok((a, b))
}

/// At InfiniBand's limits, where no padding is left.
fn private_data_passes_both_ways(rig: &Rig) -> Checked {
    let (listener, question, answer) = (listen(rig)?, pattern(56), pattern(196));
    let (a, b) = (ask(rig, &listener, &question)?, rig.pd.create_qp(&QpOptions::default())?);
    let request = listener.wait(PATIENCE)?;
    same_bytes(request.private_data(), &question)?;
    ensure_eq!(request.peer().map(|peer| peer.ip()), Some(rig.device.address()?));
    request.accept(&b, &answer)?;
    same_bytes(&a.wait_connected(PATIENCE)?, &answer)
}

fn a_connection_carries_every_operation(rig: &Rig) -> Checked {
    let (a, b) = connect(rig)?;
    ensure_eq!((a.state()?, b.state()?), (QpState::Rts, QpState::Rts));
    for (from, to) in [(&a, &b), (&b, &a)] {
        let ((source, data), target, copy) =
            (rig.filled(9000)?, rig.blank(9000)?, rig.blank(9000)?);
        ping(from, to)?;
        run(from, Request::write(&source, target.remote(0)))?;
        run(from, Request::read(&copy, target.remote(0)))?;
        holds(&copy, 0, &data)?;
    }
    Ok(())
}

fn disconnecting_flushes_both_sides(rig: &Rig) -> Checked {
    for active_leaves in [true, false] {
        let (a, b) = connect(rig)?;
        ping(&a, &b)?;
        let (leaver, other) = if active_leaves { (&a, &b) } else { (&b, &a) };
        leaver.post_recv(1, [])?;
        other.post_recv(1, [])?;
        leaver.disconnect()?;
        for qp in [other, leaver] {
            qp.wait_disconnected(PATIENCE)?;
            complete_in_order(qp.recv_cq(), [1], Status::Flushed)?;
        }
    }
    Ok(())
}

fn a_rejection_is_a_refusal(rig: &Rig) -> Checked {
    let listener = listen(rig)?;
    let qp = ask(rig, &listener, &[])?;
    listener.wait(PATIENCE)?.reject(b"no")?;
    refused(qp.wait_connected(PATIENCE), ECONNREFUSED)
}

fn a_closed_port_is_a_refusal(rig: &Rig) -> Checked {
    // Bound, so that nobody else listens there meanwhile.
    let manager = optional(rig.verbs().connection_manager())?;
    let channel = manager.create_event_channel()?.handle;
    let id = manager.create_id(channel, crate::verbs::cm::PortSpace::Tcp)?;
    manager.bind(id, (rig.device.address()?, 0).into())?;
    let Some(address) = manager.route(id)?.local else { return Err(failure("it has no address")) };
    let outcome = rig.pd.create_qp(&QpOptions::default())?.connect(address, &[], PATIENCE);
    manager.destroy_event_channel(channel)?;
    refused(outcome, ECONNREFUSED)
}

fn a_port_has_one_listener(rig: &Rig) -> Checked {
    let listener = listen(rig)?;
    let address = listener.address();
    ensure!(address.port() != 0, "no port was chosen");
    refused(rig.device.listen(address), EADDRINUSE)?;
    drop(listener);
    rig.device.listen(address)?;
    Ok(())
}
