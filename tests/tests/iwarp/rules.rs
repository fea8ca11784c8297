//! What programs can count on, and what they must not, on iWARP.

use std::sync::atomic::Ordering;

use softrnic::{
    Access, EventKind, QpAttr, QpOptions, QpState, QpType, Request, Status, WcOpcode, WindowType,
};
use softrnic_wire::iwarp::{
    AtomicOp, AtomicRequest, AtomicResponse, Cause, Header, Opcode, Placement, ReadRequest,
    SetupKind,
};

use crate::script::{Script, WAIT, builder, frame, new_qp, pattern, placed, tagged, whole};

#[test]
fn datagrams_unreliable_connections_and_sends_with_immediate_data_are_refused() {
    let device = builder().open().unwrap();
    let (qp, _peer) = device.connected_pair().unwrap();
    for qp_type in [QpType::Uc, QpType::Ud] {
        let refusal = qp.pd().create_qp(&QpOptions::new(qp_type)).unwrap_err();
        assert_eq!(refusal.errno(), libc::EOPNOTSUPP, "{refusal}");
    }
    let refusal = qp.post(Request::send_inline(b"x").immediate(1)).unwrap_err();
    assert!(refusal.to_string().contains("iWARP"), "{refusal}");
}

#[test]
fn a_send_with_no_receive_posted_terminates_the_connection() {
    let device = builder().open().unwrap();
    let qp = new_qp(&device);
    let mut script = Script::connected_to(&qp);
    script.send(&[whole(Opcode::Send, 1, b"unwanted")]);
    script.expect_terminate(Cause::NO_BUFFER);
    qp.wait_disconnected(WAIT).unwrap();
    assert_eq!(qp.state().unwrap(), QpState::Error);
}

#[test]
fn a_receive_is_there_for_the_very_next_send() {
    const ROUNDS: u64 = 2000;
    let (sender, receiver) = builder().open().unwrap().connected_pair().unwrap();
    let inbox = receiver.pd().region(8).unwrap();
    let (posted, may_send) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in may_send {
                sender.run(Request::send_inline(&u64::to_ne_bytes(round))).unwrap();
            }
        });
        let posted = posted;
        for round in 0..ROUNDS {
            receiver.post_recv(round, &inbox).unwrap();
            posted.send(round).unwrap();
            receiver.wait_recv().unwrap();
            assert_eq!(inbox.to_vec().unwrap(), round.to_ne_bytes());
        }
    });
}

#[test]
fn each_request_has_its_own_opcode_and_number() {
    let qp = new_qp(&builder().open().unwrap());
    let mut script = Script::serving(&qp);
    let remote = qp.pd().region(8).unwrap().remote(0);
    let send = || Request::send_inline(b"x");
    for (msn, request, opcode) in [
        (1, send(), Opcode::Send),
        (2, send().solicited(), Opcode::SendSolicited),
        (3, send().invalidating(remote.rkey), Opcode::SendInvalidate),
        (4, send().invalidating(remote.rkey).solicited(), Opcode::SendSolicitedInvalidate),
    ] {
        qp.run(request).unwrap();
        let invalidate = if opcode.invalidates() { remote.rkey } else { Default::default() };
        let placement = Placement::Untagged { msn, offset: 0, invalidate };
        assert_eq!(script.next(), Some((Header { opcode, last: true, placement }, b"x".to_vec())));
    }
    qp.run(Request::write_inline(b"data", remote).immediate(0x0102_0304).solicited()).unwrap();
    assert_eq!(script.expect(Opcode::Write), b"data");
    let immediate = (Header::whole(Opcode::ImmediateSolicited, 5), vec![1, 2, 3, 4, 0, 0, 0, 0]);
    assert_eq!(script.next(), Some(immediate));
}

#[test]
fn immediate_data_completes_a_receive_with_the_length_of_its_write() {
    let (a, b) = builder().open().unwrap().connected_pair().unwrap();
    let (source, target) =
        (a.pd().region_from(&pattern(200_000)).unwrap(), b.pd().region(200_000).unwrap());
    for len in [200_000, 0, 5] {
        b.post_recv(1, target.slice(..0)).unwrap();
        a.run(Request::write(source.slice(..len), target.remote(0)).immediate(9)).unwrap();
        let done = b.wait_recv().unwrap();
        assert_eq!((done.opcode, done.immediate), (WcOpcode::ReceiveWrite, Some(9)));
        assert_eq!(done.byte_len as usize, len);
        assert!(target.to_vec().unwrap() == pattern(200_000));
    }
}

#[test]
fn a_peers_masked_atomic_is_carried_out() {
    let qp = new_qp(&builder().open().unwrap());
    let word = qp.pd().region(8).unwrap();
    word.atomic(0).unwrap().store(0x01ff, Ordering::SeqCst);
    let mut script = Script::connected_to(&qp);
    let op = AtomicOp::FetchAdd { add: 0x0101, boundaries: 0x80 };
    let request = AtomicRequest { id: 77, target: tagged(word.remote(0)), op };
    script.send(&[whole(Opcode::AtomicRequest, 1, &request.to_bytes())]);
    let response = AtomicResponse { id: 77, original: 0x01ff }.to_bytes().to_vec();
    assert_eq!(script.next(), Some((Header::whole(Opcode::AtomicResponse, 1), response)));
    assert_eq!(word.atomic(0).unwrap().load(Ordering::SeqCst), 0x0200);
}

#[test]
fn a_read_does_not_see_the_atomic_behind_it() {
    let (a, b) = builder().open().unwrap().connected_pair().unwrap();
    let (word, seen) = (b.pd().region(8).unwrap(), a.pd().region_from(&[9; 16]).unwrap());
    let read = Request::read(seen.slice(..8), word.remote(0)).unsignaled();
    a.post_list([read, Request::fetch_add(seen.slice(8..), word.remote(0), 5)]).unwrap();
    a.wait_send().unwrap();
    assert_eq!(seen.to_vec().unwrap(), [0; 16]);
    assert_eq!(word.atomic(0).unwrap().load(Ordering::SeqCst), 5);
}

#[test]
fn reads_wait_for_the_depth_and_fences_for_the_reads() {
    let qp = new_qp(&builder().open().unwrap());
    let mut script = Script::serving(&qp);
    let sink = qp.pd().region(3).unwrap();
    let reads = (0..3).map(|at| Request::read(sink.slice(at..=at), sink.remote(0)).id(at as u64));
    qp.post_list(reads.chain([Request::send(&sink).fenced().id(3)])).unwrap();
    let next_sink =
        |script: &mut Script| ReadRequest::parse(&script.expect(Opcode::ReadRequest)).unwrap().sink;
    let (first, second) = (next_sink(&mut script), next_sink(&mut script));
    script.expect_silence();
    script.send(&[placed(Opcode::ReadResponse, first, b"a")]);
    let third = next_sink(&mut script);
    script.send(&[placed(Opcode::ReadResponse, second, b"b")]);
    script.expect_silence();
    script.send(&[placed(Opcode::ReadResponse, third, b"c")]);
    assert_eq!(script.expect(Opcode::Send), b"abc");
    for id in 0..4 {
        assert_eq!(qp.wait_send().unwrap().wr_id, id);
    }
}

#[test]
fn a_read_fails_at_once_if_the_peer_answers_none() {
    let qp = new_qp(&builder().open().unwrap());
    let mut script = Script::server(&qp);
    let mut reply = frame(SetupKind::Accept, None);
    reply.enhanced.as_mut().unwrap().ird = 0;
    script.write(&reply.to_bytes());
    qp.wait_connected(WAIT).unwrap();
    let sink = qp.pd().region(1).unwrap();
    qp.post(Request::read(&sink, sink.remote(0))).unwrap();
    assert_eq!(qp.send_cq().wait(WAIT).unwrap().status, Status::LocalQpOperation);
    script.expect_terminate(Cause::LOCAL_FAILURE);
}

#[test]
fn only_the_strict_profile_demands_remote_write_of_a_reads_buffer() {
    for (builder, status) in
        [(builder(), Status::Success), (builder().profile("strict"), Status::LocalProtection)]
    {
        let (a, b) = builder.open().unwrap().connected_pair().unwrap();
        let source = b.pd().region_from(b"data").unwrap();
        a.run(Request::read(&a.pd().region(4).unwrap(), source.remote(0))).unwrap();
        let sink = a.pd().register(4, Access::LOCAL_WRITE).unwrap();
        a.post(Request::read(&sink, source.remote(0))).unwrap();
        assert_eq!(a.send_cq().wait(WAIT).unwrap().status, status);
    }
}

#[test]
fn a_terminate_fails_the_read_that_it_names_and_flushes_the_rest() {
    let (a, b) = builder().open().unwrap().connected_pair().unwrap();
    let (source, sink) = (b.pd().region(8).unwrap(), a.pd().region(8).unwrap());
    a.post_list([4, 0].map(|offset| Request::read(&sink, source.remote(offset)))).unwrap();
    for status in [Status::RemoteAccess, Status::Flushed] {
        assert_eq!(a.send_cq().wait(WAIT).unwrap().status, status);
    }
}

#[test]
fn a_send_invalidates_a_window() {
    let device = builder().open().unwrap();
    let (a, b) = device.connected_pair().unwrap();
    let region = b.pd().register(8, Access::LOCAL_WRITE | Access::MW_BIND).unwrap();
    let window = b.pd().alloc_window(WindowType::Type2).unwrap();
    b.run(Request::bind(&window, region.slice(..4), Access::REMOTE_WRITE)).unwrap();
    b.post_recv(1, region.slice(4..)).unwrap();
    let remote = window.remote(0);
    a.run(Request::write_inline(b"open", remote)).unwrap();
    a.run(Request::send_inline(b"done").invalidating(remote.rkey)).unwrap();
    assert_eq!(b.wait_recv().unwrap().invalidated, Some(remote.rkey));
    // A Write completes once TCP has it, whatever the peer then makes of it.
    a.run(Request::write_inline(b"late", remote)).unwrap();
    assert_eq!(device.wait_event(WAIT).unwrap().kind, EventKind::QpAccessError);
    a.wait_disconnected(WAIT).unwrap();
    assert_eq!(region.to_vec().unwrap(), b"opendone");
}

#[test]
fn a_graceful_close_waits_in_sqd_for_the_peer() {
    let device = builder().open().unwrap();
    let qp = new_qp(&device);
    assert_eq!(qp.state().unwrap(), QpState::Init);
    let mut script = Script::serving(&qp);
    assert_eq!(qp.state().unwrap(), QpState::Rts);
    let inbox = qp.pd().region(4).unwrap();
    (1..=2).for_each(|id| qp.post_recv(id, &inbox).unwrap());
    qp.run(Request::send_inline(b"bye")).unwrap();
    qp.modify(&QpAttr::to(QpState::Sqd)).unwrap();
    assert_eq!(script.expect(Opcode::Send), b"bye");
    assert_eq!(script.next(), None);
    assert_eq!(qp.state().unwrap(), QpState::Sqd);
    script.send(&[whole(Opcode::Send, 1, b"last")]);
    drop(script);
    qp.wait_disconnected(WAIT).unwrap();
    for status in [Status::Success, Status::Flushed] {
        assert_eq!(qp.recv_cq().wait(WAIT).unwrap().status, status);
    }
    assert_eq!(qp.state().unwrap(), QpState::Error);
    assert_eq!(device.poll_event().unwrap(), None);
}

#[test]
fn the_error_state_resets_the_connection_and_sqe_terminates_it() {
    let device = builder().open().unwrap();
    for state in [QpState::Error, QpState::Sqe] {
        let qp = new_qp(&device);
        let mut script = Script::serving(&qp);
        qp.modify(&QpAttr::to(state)).unwrap();
        match state {
            QpState::Error => script.expect_reset(),
            _ => drop(script.expect_terminate(Cause::LOCAL_FAILURE)),
        }
        qp.wait_disconnected(WAIT).unwrap();
        assert_eq!(qp.state().unwrap(), QpState::Error);
    }
}

#[test]
fn a_queue_pair_connects_again_after_a_reset() {
    let (a, b) = builder().open().unwrap().connected_pair().unwrap();
    let inbox = b.pd().region(1).unwrap();
    for round in 0..3 {
        b.post_recv(1, &inbox).unwrap();
        a.run(Request::send_inline(&[round])).unwrap();
        b.wait_recv().unwrap();
        assert_eq!(inbox.to_vec().unwrap(), [round]);
        a.disconnect().unwrap();
        for qp in [&a, &b] {
            qp.wait_disconnected(WAIT).unwrap();
            qp.modify(&QpAttr::to(QpState::Reset)).unwrap();
            qp.modify(&qp.init_attr().unwrap()).unwrap();
        }
        a.pair_with(&b).unwrap();
    }
}
