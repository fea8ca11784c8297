//! MPA's request and reply, from both sides.

use softrnic::{QpState, Request};
use softrnic_wire::iwarp::{
    Cause, Opcode, Placement, ReadRequest, ReadyToReceive, Setup, SetupKind, Tagged,
};

use crate::script::{Script, WAIT, builder, frame, listen, new_qp, pattern, placed, whole};

const NONE: ReadyToReceive = ReadyToReceive { send: false, write: false, read: false };
const SEND: ReadyToReceive = ReadyToReceive { send: true, ..NONE };
const WRITE: ReadyToReceive = ReadyToReceive { write: true, ..NONE };
const READ: ReadyToReceive = ReadyToReceive { read: true, ..NONE };

#[test]
fn the_options_decide_the_request() {
    for (options, tail) in [
        ("", &[0x50, 2, 0, 4, 0x80, 2, 0xc0, 2][..]),
        ("p2p=off,crc=off,markers=on", &[0x90, 2, 0, 4, 0, 2, 0, 2]),
        ("rev=1", &[0x40, 1, 0, 0]),
    ] {
        let qp = new_qp(&builder().mpa(options).open().unwrap());
        let request = Script::server(&qp).setup().to_bytes();
        assert_eq!(request, [b"MPA ID Req Frame", tail].concat(), "{options}");
    }
}

#[test]
fn private_data_arrives_unpadded_in_requests_accepts_and_rejects() {
    for options in ["", "rev=1"] {
        let device = builder().mpa(options).open().unwrap();
        let (listener, client, server) = (listen(&device), new_qp(&device), new_qp(&device));
        client.start_connect(listener.address(), &pattern(255), WAIT).unwrap();
        let request = listener.wait(WAIT).unwrap();
        assert_eq!(request.private_data(), pattern(255));
        request.accept(&server, b"yes").unwrap();
        assert_eq!(client.wait_connected(WAIT).unwrap(), b"yes");

        let mut script = Script::dial(&listener);
        script.write(&frame(SetupKind::Request, None).to_bytes());
        listener.wait(WAIT).unwrap().reject(b"no").unwrap();
        script.hear_setup();
        assert_eq!(
            (script.setup().kind, script.setup().private_data),
            (SetupKind::Reject, &b"no"[..])
        );
        assert_eq!(script.next(), None);
    }
}

#[test]
fn a_reject_and_a_closed_port_both_refuse() {
    let device = builder().open().unwrap();
    let qp = new_qp(&device);
    Script::server(&qp).write(&frame(SetupKind::Reject, None).to_bytes());
    assert_eq!(qp.wait_connected(WAIT).unwrap_err().errno(), libc::ECONNREFUSED);

    let closed = listen(&device).address();
    let refusal = new_qp(&device).connect(closed, b"", WAIT).unwrap_err();
    assert_eq!(refusal.errno(), libc::ECONNREFUSED);
    assert!(refusal.to_string().contains("nothing listens"), "{refusal}");
}

#[test]
fn the_passive_side_holds_its_sends_until_the_first_fpdu() {
    let device = builder().open().unwrap();
    let request = frame(SetupKind::Request, None);
    for request in [request, Setup { revision: 1, enhanced: None, ..request }] {
        let qp = new_qp(&device);
        let mut script = Script::client(&qp, request);
        assert_eq!(script.setup().revision, request.revision);
        qp.wait_connected(WAIT).unwrap();
        qp.post(Request::send_inline(b"early")).unwrap();
        script.expect_silence();
        assert_eq!(qp.send_cq().poll().unwrap(), None);
        script.send(&[placed(Opcode::Write, Tagged::default(), b"")]);
        assert_eq!(script.expect(Opcode::Send), b"early");
    }
}

#[test]
fn each_ready_to_receive_message_is_taken_without_a_trace() {
    let device = builder().open().unwrap();
    for (offer, greeting, next_msn) in [
        (WRITE, placed(Opcode::Write, Tagged::default(), b""), 1),
        (READ, whole(Opcode::ReadRequest, 1, &ReadRequest::default().to_bytes()), 1),
        (SEND, whole(Opcode::Send, 1, b""), 2),
    ] {
        let qp = new_qp(&device);
        let inbox = qp.pd().region(4).unwrap();
        qp.post_recv(7, &inbox).unwrap();
        let mut script = Script::client(&qp, frame(SetupKind::Request, Some(offer)));
        assert_eq!(script.setup().enhanced.unwrap().ready, offer);
        script.send(&[greeting]);
        qp.wait_connected(WAIT).unwrap();
        if offer == READ {
            assert_eq!(script.expect(Opcode::ReadResponse), b"");
        }
        qp.run(Request::send_inline(b"first")).unwrap();
        assert_eq!(script.expect(Opcode::Send), b"first");
        script.send(&[whole(Opcode::Send, next_msn, b"data")]);
        assert_eq!(qp.wait_recv().unwrap().byte_len, 4);
    }
}

#[test]
fn the_active_side_sends_the_ready_to_receive_message_that_was_chosen() {
    let device = builder().open().unwrap();
    let qp = new_qp(&device);
    let mut script = Script::server(&qp);
    script.write(&frame(SetupKind::Accept, Some(WRITE)).to_bytes());
    assert_eq!(script.expect(Opcode::Write), b"");

    let qp = new_qp(&device);
    let mut script = Script::server(&qp);
    script.write(&frame(SetupKind::Accept, Some(READ)).to_bytes());
    let read = ReadRequest::parse(&script.expect(Opcode::ReadRequest)).unwrap();
    assert_eq!(read.length, 0);
    script.send(&[placed(Opcode::ReadResponse, read.sink, b"")]);
    qp.wait_connected(WAIT).unwrap();
    let sink = qp.pd().region(2).unwrap();
    qp.post(Request::read(&sink, sink.remote(0)).id(5)).unwrap();
    let (header, body) = script.next().unwrap();
    assert!(matches!(header.placement, Placement::Untagged { msn: 2, .. }));
    script.send(&[placed(Opcode::ReadResponse, ReadRequest::parse(&body).unwrap().sink, b"ok")]);
    assert_eq!(qp.wait_send().unwrap().wr_id, 5);
    assert_eq!(sink.to_vec().unwrap(), b"ok");
}

#[test]
fn a_reply_that_cannot_be_met_gets_a_terminate() {
    let device = builder().open().unwrap();
    let mut greedy = frame(SetupKind::Accept, Some(WRITE));
    greedy.enhanced.as_mut().unwrap().ord = 1000;
    for (reply, cause) in [
        (greedy, Cause::INSUFFICIENT_IRD),
        (frame(SetupKind::Accept, Some(SEND)), Cause::NO_MATCHING_RTR),
    ] {
        let qp = new_qp(&device);
        let mut script = Script::server(&qp);
        script.write(&reply.to_bytes());
        script.expect_terminate(cause);
        let error = qp.wait_connected(WAIT).unwrap_err().to_string();
        assert!(error.contains(cause.meaning().unwrap()), "{error}");
    }
}

#[test]
fn a_reply_that_is_none_fails_the_connection_and_leaves_the_qp_idle() {
    let device = builder().open().unwrap();
    for reply in
        [b"HTTP/1.1 400 Bad Request\r\n".to_vec(), frame(SetupKind::Request, None).to_bytes()]
    {
        let qp = new_qp(&device);
        let mut script = Script::server(&qp);
        script.write(&reply);
        let error = qp.wait_connected(WAIT).unwrap_err().to_string();
        assert!(error.contains("MPA"), "{error}");
        script.expect_reset();
        assert_eq!(qp.state().unwrap(), QpState::Init);
    }
}

#[test]
fn bad_and_stalled_requests_do_not_disturb_a_listener() {
    let device = builder().open().unwrap();
    let listener = listen(&device);
    let mut stalled: Vec<_> = (0..20).map(|_| Script::dial(&listener)).collect();
    stalled[0].write(b"MPA ID Req");
    let request = frame(SetupKind::Request, None).to_bytes();
    for bad in [
        &b"MPA ID Bad Frame\x40\x01\x00\x00"[..],
        b"MPA ID Rep Frame\x40\x01\x00\x00",
        b"MPA ID Req Frame\x40\x03\x00\x00",
        b"MPA ID Req Frame\x40\x01\x02\x01",
        b"MPA ID Req Frame\x50\x02\x00\x02ab",
        &[&request[..], b"before the reply"].concat(),
    ] {
        let mut script = Script::dial(&listener);
        script.write(bad);
        script.expect_reset();
    }
    let mut honest = Script::dial(&listener);
    for byte in request {
        honest.write(&[byte]);
    }
    assert_eq!(listener.wait(WAIT).unwrap().peer(), honest.socket.local_addr().ok());
}

#[test]
fn more_private_data_than_a_program_can_take_is_rejected() {
    let listener = listen(&builder().open().unwrap());
    let mut script = Script::dial(&listener);
    script.write(&Setup { private_data: &[1; 256], ..frame(SetupKind::Request, None) }.to_bytes());
    script.hear_setup();
    assert_eq!(script.setup().kind, SetupKind::Reject);
}
