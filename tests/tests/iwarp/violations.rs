//! A peer that breaks a rule loses its own connection, is told why, and changes no memory.

use softrnic::{Access, EventKind, QpState, Request, Status, Subject};
use softrnic_wire::Key;
use softrnic_wire::iwarp::{
    AtomicOp, AtomicRequest, AtomicResponse, Cause, Header, Opcode, Placement, ReadRequest, Setup,
    SetupKind, Tagged, Terminate, UNTAGGED_LEN,
};

use crate::script::{Script, WAIT, builder, frame, new_qp, placed, tagged, ulpdu, whole};

const SIZE: u32 = 64;

/// Regions of `SIZE` bytes.
struct Targets {
    open: Tagged,
    local_only: Tagged,
    other_domain: Tagged,
}

fn read(msn: u32, source: Tagged, length: u32) -> Vec<u8> {
    let request = ReadRequest { sink: Tagged::default(), length, source };
    whole(Opcode::ReadRequest, msn, &request.to_bytes())
}

fn add(target: Tagged) -> Vec<u8> {
    let request = AtomicRequest { id: 1, target, op: AtomicOp::FetchAdd { add: 1, boundaries: 0 } };
    whole(Opcode::AtomicRequest, 1, &request.to_bytes())
}

fn write(to: Tagged, len: u32) -> Vec<u8> {
    placed(Opcode::Write, to, &vec![0xff; len as usize])
}

fn send(opcode: Opcode, offset: u32, invalidate: Key, last: bool) -> Vec<u8> {
    let placement = Placement::Untagged { msn: 1, offset, invalidate };
    ulpdu(Header { opcode, last, placement }, b"four")
}

fn with(mut ulpdu: Vec<u8>, index: usize, byte: u8) -> Vec<u8> {
    ulpdu[index] = byte;
    ulpdu
}

fn unknown(place: Tagged) -> Tagged {
    Tagged { stag: place.stag.with_next_tag(), ..place }
}

fn wrapping(place: Tagged) -> Tagged {
    Tagged { offset: u64::MAX - 3, ..place }
}

type Case = (Cause, fn(&Targets) -> Vec<Vec<u8>>);

/// Each is sent to a QP with one receive of 8 bytes. The last segment is the offending one.
fn check(event: EventKind, cases: &[Case]) {
    let device = builder().open().unwrap();
    let (bystander, its_peer) = device.connected_pair().unwrap();
    for (cause, ulpdus) in cases {
        let qp = new_qp(&device);
        let regions = [
            qp.pd().region(SIZE as usize),
            qp.pd().register(SIZE as usize, Access::LOCAL_WRITE),
            bystander.pd().region(SIZE as usize),
        ]
        .map(Result::unwrap);
        let [open, local_only, other_domain] = regions.each_ref().map(|r| tagged(r.remote(0)));
        qp.post_recv(1, &qp.pd().region(8).unwrap()).unwrap();
        let mut script = Script::connected_to(&qp);
        let mut ulpdus = ulpdus(&Targets { open, local_only, other_domain });
        let offender = ulpdus.last().unwrap().clone();
        ulpdus.push(write(open, 1));
        script.send(&ulpdus);

        let body = script.expect_terminate(*cause);
        assert_eq!(Terminate::parse(&body), Ok(Terminate::about(*cause, &offender)));
        let raised = device.wait_event(WAIT).unwrap();
        assert_eq!((raised.kind, raised.subject), (event, Subject::Qp(qp.qpn())), "{cause}");
        qp.wait_disconnected(WAIT).unwrap();
        assert_eq!(qp.state().unwrap(), QpState::Error);
        assert_ne!(qp.recv_cq().wait(WAIT).unwrap().status, Status::Success, "{cause}");
        for region in regions {
            assert_eq!(region.to_vec().unwrap(), [0; SIZE as usize], "{cause}");
        }
    }
    its_peer.post_recv(1, &its_peer.pd().region(2).unwrap()).unwrap();
    bystander.run(Request::send_inline(b"ok")).unwrap();
    its_peer.wait_recv().unwrap();
}

#[test]
fn accesses_that_no_key_grants() {
    check(
        EventKind::QpAccessError,
        &[
            (Cause::TAGGED_INVALID_STAG, |t| vec![write(unknown(t.open), 1)]),
            (Cause::TAGGED_BOUNDS, |t| vec![write(t.open.plus(1), SIZE)]),
            (Cause::TAGGED_FOREIGN_STAG, |t| vec![write(t.other_domain, 1)]),
            (Cause::TAGGED_OFFSET_WRAP, |t| vec![write(wrapping(t.open), 8)]),
            (Cause::ACCESS_RIGHTS, |t| vec![write(t.local_only, 1)]),
            (Cause::INVALID_STAG, |t| vec![read(1, unknown(t.open), 1)]),
            (Cause::BOUNDS, |t| vec![read(1, t.open, SIZE + 1)]),
            (Cause::FOREIGN_STAG, |t| vec![read(1, t.other_domain, 1)]),
            (Cause::OFFSET_WRAP, |t| vec![read(1, wrapping(t.open), 8)]),
            (Cause::ACCESS_RIGHTS, |t| vec![read(1, t.local_only, 1)]),
            (Cause::BOUNDS, |t| vec![add(t.open.plus(SIZE))]),
            (Cause::ACCESS_RIGHTS, |t| vec![add(t.local_only)]),
            (Cause::INVALIDATION_DENIED, |t| {
                vec![send(Opcode::SendInvalidate, 0, t.open.stag, true)]
            }),
        ],
    );
}

#[test]
fn segments_that_are_invalid() {
    const NO_KEY: Key = Key(0);
    check(
        EventKind::QpRequestError,
        &[
            (Cause::TAGGED_VERSION, |t| vec![with(write(t.open, 1), 0, 0xc2)]),
            (Cause::UNTAGGED_VERSION, |_| vec![with(whole(Opcode::Send, 1, b""), 0, 0x40)]),
            (Cause::RDMAP_VERSION, |t| vec![with(write(t.open, 1), 1, 0x80)]),
            (Cause::UNEXPECTED_OPCODE, |_| vec![with(whole(Opcode::Send, 1, b""), 1, 0x4f)]),
            (Cause::INVALID_QUEUE, |_| vec![with(whole(Opcode::Send, 1, b""), 9, 7)]),
            (Cause::STREAM_FAILED, |_| vec![vec![0x41, 0x43, 0]]),
            (Cause::STREAM_FAILED, |_| vec![vec![]]),
            (Cause::MSN_RANGE, |_| vec![whole(Opcode::Send, 2, b"")]),
            (Cause::MSN_RANGE, |t| vec![read(0, t.open, 1)]),
            (Cause::INVALID_OFFSET, |_| vec![send(Opcode::Send, 4, NO_KEY, true)]),
            (Cause::INVALID_OFFSET, |_| {
                vec![send(Opcode::Send, 0, NO_KEY, false), send(Opcode::Send, 3, NO_KEY, true)]
            }),
            (Cause::UNEXPECTED_OPCODE, |_| {
                vec![send(Opcode::Send, 0, NO_KEY, false), send(Opcode::Immediate, 4, NO_KEY, true)]
            }),
            (Cause::TOO_LONG, |_| vec![whole(Opcode::Send, 1, &[0; 9])]),
            (Cause::TOO_LONG, |_| vec![whole(Opcode::Immediate, 1, &[0; 9])]),
            (Cause::TOO_LONG, |_| vec![whole(Opcode::ReadRequest, 1, &[0; 29])]),
            (Cause::STREAM_FAILED, |_| vec![whole(Opcode::ReadRequest, 1, &[0; 27])]),
            (Cause::STREAM_FAILED, |t| vec![add(t.open.plus(4))]),
            (Cause::UNEXPECTED_OPCODE, |t| vec![with(add(t.open), UNTAGGED_LEN + 3, 1)]),
            (Cause::NO_BUFFER, |t| (1..=3).map(|msn| read(msn, t.open, 1)).collect()),
            (Cause::UNEXPECTED_OPCODE, |t| vec![placed(Opcode::ReadResponse, t.open, b"x")]),
            (Cause::NO_BUFFER, |_| vec![whole(Opcode::AtomicResponse, 1, &[0; 12])]),
        ],
    );
}

#[test]
fn a_damaged_fpdu_places_nothing() {
    let device = builder().mpa("markers=on,crc=off").open().unwrap();
    for (crc, index, cause) in [(true, 30, Cause::CRC), (false, 3, Cause::MARKER)] {
        let qp = new_qp(&device);
        let target = qp.pd().region(SIZE as usize).unwrap();
        let mut script = Script::client(&qp, Setup { crc, ..frame(SetupKind::Request, None) });
        qp.wait_connected(WAIT).unwrap();
        let mut fpdu = script.fpdu(&write(tagged(target.remote(0)), SIZE));
        fpdu[index] ^= 4;
        script.write(&fpdu);
        assert_eq!(script.expect_terminate(cause).len(), 4);
        assert_eq!(device.wait_event(WAIT).unwrap().kind, EventKind::QpFatal);
        assert_eq!(target.to_vec().unwrap(), [0; SIZE as usize]);
    }
}

#[test]
fn a_stream_that_ends_inside_an_fpdu_is_an_error() {
    let device = builder().open().unwrap();
    let qp = new_qp(&device);
    let mut script = Script::connected_to(&qp);
    script.write(&[0xff, 0xff, 0x41, 0x43]);
    drop(script);
    assert_eq!(device.wait_event(WAIT).unwrap().kind, EventKind::QpFatal);
    qp.wait_disconnected(WAIT).unwrap();
}

#[test]
fn a_response_must_be_what_the_read_asked_for() {
    type Answer = fn(Tagged) -> Vec<u8>;
    let device = builder().open().unwrap();
    let cases: [(Cause, Answer); 5] = [
        (Cause::TAGGED_INVALID_STAG, |to| placed(Opcode::ReadResponse, unknown(to), &[1; 8])),
        (Cause::TAGGED_BOUNDS, |to| placed(Opcode::ReadResponse, to.plus(1), &[1; 7])),
        (Cause::TAGGED_BOUNDS, |to| placed(Opcode::ReadResponse, to, &[1; 9])),
        (Cause::STREAM_FAILED, |to| placed(Opcode::ReadResponse, to, &[1; 7])),
        (Cause::UNEXPECTED_OPCODE, |_| {
            whole(Opcode::AtomicResponse, 1, &AtomicResponse { id: 1, original: 1 }.to_bytes())
        }),
    ];
    for (cause, answer) in cases {
        let qp = new_qp(&device);
        let sink = qp.pd().region(16).unwrap();
        let mut script = Script::serving(&qp);
        qp.post(Request::read(sink.slice(..8), sink.remote(0))).unwrap();
        let request = ReadRequest::parse(&script.expect(Opcode::ReadRequest)).unwrap();
        script.send(&[answer(request.sink)]);
        script.expect_terminate(cause);
        assert_eq!(qp.send_cq().wait(WAIT).unwrap().status, Status::BadResponse);
        assert_eq!(sink.to_vec().unwrap(), [0; 16]);
    }
}

#[test]
fn a_terminate_is_never_answered_with_another() {
    let device = builder().open().unwrap();
    for body in [Terminate::new(Cause::LOCAL_FAILURE).to_bytes(), vec![0x12]] {
        let qp = new_qp(&device);
        let mut script = Script::connected_to(&qp);
        script.send(&[whole(Opcode::Terminate, 1, &body)]);
        assert_eq!(script.next(), None);
        assert_eq!(device.wait_event(WAIT).unwrap().kind, EventKind::QpFatal);
    }
}
