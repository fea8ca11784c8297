//! A peer that says exactly what a test tells it to, over TCP on the loopback interface.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use softrnic::{Builder, Device, Listener, QpOptions, QpType, QueuePair, Remote, Transport};
use softrnic_wire::Malformed;
use softrnic_wire::iwarp::{
    Cause, Deframer, Enhanced, Framer, Framing, Header, Opcode, Placement, ReadyToReceive, Segment,
    Setup, SetupKind, Tagged, Terminate,
};

/// Only a failing test waits this long.
pub(crate) const WAIT: Duration = Duration::from_secs(30);

pub(crate) fn builder() -> Builder {
    Builder::new().transport(Transport::Iwarp)
}

pub(crate) fn new_qp(device: &Device) -> QueuePair {
    device.alloc_pd().unwrap().create_qp(&QpOptions::new(QpType::Rc).read_depth(2)).unwrap()
}

pub(crate) fn listen(device: &Device) -> Listener {
    device.listen(SocketAddr::new(device.address().unwrap(), 0)).unwrap()
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub(crate) fn tagged(remote: Remote) -> Tagged {
    Tagged { stag: remote.rkey, offset: remote.address }
}

pub(crate) fn ulpdu(header: Header, payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; header.wire_len()];
    header.emit(&mut bytes);
    [&bytes, payload].concat()
}

/// The ULPDU of an untagged message in one segment.
pub(crate) fn whole(opcode: Opcode, msn: u32, payload: &[u8]) -> Vec<u8> {
    ulpdu(Header::whole(opcode, msn), payload)
}

/// The ULPDU of a tagged message in one segment.
pub(crate) fn placed(opcode: Opcode, to: Tagged, payload: &[u8]) -> Vec<u8> {
    ulpdu(Header { opcode, last: true, placement: Placement::Tagged(to) }, payload)
}

/// A frame of revision 2 that asks for CRCs. With `ready`, it is for peer-to-peer mode.
pub(crate) fn frame(kind: SetupKind, ready: Option<ReadyToReceive>) -> Setup<'static> {
    let (peer_to_peer, ready) = (ready.is_some(), ready.unwrap_or_default());
    let enhanced = Some(Enhanced { ird: 2, ord: 2, peer_to_peer, ready });
    Setup { kind, revision: 2, markers: false, crc: true, enhanced, private_data: &[] }
}

pub(crate) struct Script {
    pub(crate) socket: TcpStream,
    framer: Framer,
    deframer: Deframer,
    /// The device's request or reply.
    heard: Vec<u8>,
}

impl Script {
    pub(crate) fn new(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(WAIT)).unwrap();
        socket.set_nodelay(true).unwrap();
        let framing = Framing { crc: true, markers: false };
        Self {
            socket,
            framer: Framer::new(framing),
            deframer: Deframer::new(framing),
            heard: vec![],
        }
    }

    pub(crate) fn dial(listener: &Listener) -> Self {
        Self::new(TcpStream::connect(listener.address()).unwrap())
    }

    /// Sends `request` to a listener of `qp`'s device, which accepts with `qp`.
    pub(crate) fn client(qp: &QueuePair, request: Setup<'_>) -> Self {
        let listener = listen(qp.device());
        let mut script = Self::dial(&listener);
        script.write(&request.to_bytes());
        listener.wait(WAIT).unwrap().accept(qp, b"").unwrap();
        script.hear_setup();
        script.agree(request);
        script
    }

    /// A client outside peer-to-peer mode, whose connection to `qp` is established.
    pub(crate) fn connected_to(qp: &QueuePair) -> Self {
        let script = Self::client(qp, frame(SetupKind::Request, None));
        qp.wait_connected(WAIT).unwrap();
        script
    }

    /// Has `qp` connect, and reads its request.
    pub(crate) fn server(qp: &QueuePair) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        qp.start_connect(listener.local_addr().unwrap(), b"", WAIT).unwrap();
        let mut script = Self::new(listener.accept().unwrap().0);
        script.hear_setup();
        script
    }

    /// A server outside peer-to-peer mode, to which `qp` has connected.
    pub(crate) fn serving(qp: &QueuePair) -> Self {
        let mut script = Self::server(qp);
        script.write(&frame(SetupKind::Accept, None).to_bytes());
        qp.wait_connected(WAIT).unwrap();
        script
    }

    fn agree(&mut self, ours: Setup<'_>) {
        let (crc, markers) = (ours.crc || self.setup().crc, self.setup().markers);
        self.framer = Framer::new(Framing { crc, markers });
        self.deframer = Deframer::new(Framing { crc, markers: ours.markers });
    }

    pub(crate) fn hear_setup(&mut self) {
        while let Err(Malformed::Truncated(_)) = Setup::parse(&self.heard) {
            let byte = self.read_byte().expect("the connection ended before the frame");
            self.heard.push(byte);
        }
    }

    /// The device's request or reply.
    pub(crate) fn setup(&self) -> Setup<'_> {
        Setup::parse(&self.heard).unwrap()
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    /// The next FPDU, for the test to send.
    pub(crate) fn fpdu(&mut self, ulpdu: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; self.framer.fpdu_len(ulpdu.len())];
        let Ok(_) = self.framer.frame(&mut bytes, ulpdu.len(), |room| {
            room.copy_from_slice(ulpdu);
            Ok::<_, Infallible>(())
        });
        bytes
    }

    /// Sends the ULPDUs in one write.
    pub(crate) fn send(&mut self, ulpdus: &[Vec<u8>]) {
        let bytes: Vec<u8> = ulpdus.iter().flat_map(|ulpdu| self.fpdu(ulpdu)).collect();
        self.write(&bytes);
    }

    fn read_byte(&mut self) -> Option<u8> {
        let mut byte = [0];
        (self.socket.read(&mut byte).unwrap() == 1).then_some(byte[0])
    }

    /// The next segment, or `None` at an orderly end of the stream.
    pub(crate) fn next(&mut self) -> Option<(Header, Vec<u8>)> {
        loop {
            let byte = [self.read_byte()?];
            if let Some(fpdu) = self.deframer.next(&mut &byte[..]) {
                assert!(fpdu.crc_ok && fpdu.markers_ok);
                let segment = Segment::parse(fpdu.ulpdu).unwrap();
                return Some((segment.header, segment.payload.to_vec()));
            }
        }
    }

    /// The body of the next segment, which must be of this kind.
    pub(crate) fn expect(&mut self, opcode: Opcode) -> Vec<u8> {
        let (header, payload) = self.next().expect("the stream ended");
        assert_eq!(header.opcode, opcode, "{payload:02x?}");
        payload
    }

    /// Expects a Terminate, behind any answers to valid Reads, and then the end of the stream.
    pub(crate) fn expect_terminate(&mut self, cause: Cause) -> Vec<u8> {
        let (header, body) = std::iter::from_fn(|| self.next())
            .find(|(header, _)| header.opcode != Opcode::ReadResponse)
            .unwrap_or_else(|| panic!("no Terminate for {cause}"));
        assert_eq!(header, Header::whole(Opcode::Terminate, 1), "for {cause}");
        assert_eq!(Terminate::parse(&body).unwrap().cause, cause);
        assert_eq!(self.next(), None);
        body
    }

    /// Asserts that the device sends nothing for a while.
    pub(crate) fn expect_silence(&mut self) {
        self.socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        assert!(self.socket.peek(&mut [0]).is_err(), "the device did not wait");
        self.socket.set_read_timeout(Some(WAIT)).unwrap();
    }

    /// Asserts that the device resets the connection.
    pub(crate) fn expect_reset(&mut self) {
        let error = self.socket.read(&mut [0]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ECONNRESET));
    }
}
