//! RC, UC and UD under forged requests and responses: nothing may be read or written that a key
//! or a posted request has not granted.

use std::ops::Range;

use arbitrary::Arbitrary;
use softrnic_verbs::safe::{Endpoint, QpOptions, QueuePair, Region, Request};
use softrnic_verbs::{Access, MemoryRange, Mtu, Psn, QpAttr, QpState, QpType, Remote};
use softrnic_wire::roce::{AtomicEth, Bth, Headers, Opcode, Reth, Service};

use crate::intruder::{Intruder, steps};

const MTU: usize = 256;
/// The length of each region, and of the gaps around them.
const SPAN: usize = 4 * MTU;
const QKEY: u32 = 7;
const FIRST_PSN: Psn = Psn::new(0xff_fffd);
/// Fills the memory that the intruder may not read. It never sends this byte.
const SECRET: u8 = 0x5e;

/// What the intruder may do with a region, all of whose keys it knows.
#[derive(Arbitrary, Clone, Copy, PartialEq)]
enum Place {
    Open,
    ReadOnly,
    WriteOnly,
    /// Its middle takes the victim's receives and Read responses.
    Inbox,
    Private,
    OtherDomain,
    Deregistered,
}

const PLACES: [Place; 7] = {
    use Place::*;
    [Open, ReadOnly, WriteOnly, Inbox, Private, OtherDomain, Deregistered]
};
const POSTED: Range<usize> = 8..SPAN - MTU;

impl Place {
    fn start(self) -> usize {
        SPAN * (2 * self as usize + 1)
    }

    fn access(self) -> Access {
        let local = Access::LOCAL_WRITE;
        match self {
            Self::ReadOnly => Access::REMOTE_READ,
            Self::WriteOnly => local | Access::REMOTE_WRITE,
            Self::Inbox | Self::Private => local,
            _ => local | Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC,
        }
    }
}

#[derive(Arbitrary)]
enum Step<'a> {
    Packet(Packet),
    /// Any bytes after a BTH that reaches a QP.
    Garbage {
        opcode: u8,
        rest: &'a [u8],
    },
    PostReceive {
        qp: u8,
    },
    PostRequest {
        kind: u8,
        length: u16,
    },
    Wait(u8),
    Reconnect,
}

#[derive(Arbitrary)]
struct Packet {
    opcode: u8,
    /// How far its PSN is from the one that the victim expects.
    skew: Option<i8>,
    ack_request: bool,
    key: Place,
    offset: Number,
    length: Number,
    data_len: Option<u16>,
    syndrome: u8,
}

/// Mostly near a region's size, where the checks are.
#[derive(Arbitrary, Clone, Copy)]
enum Number {
    Mtus(u8),
    Near(i16),
    Any(u64),
}

impl Number {
    fn get(self) -> u64 {
        match self {
            Self::Mtus(count) => u64::from(count % 6) * MTU as u64,
            Self::Near(value) => (value % (3 * SPAN as i16)) as u64,
            Self::Any(value) => value,
        }
    }
}

struct Scene {
    intruder: Intruder,
    /// RC, UC and UD.
    qps: [QueuePair; 3],
    remotes: Vec<Remote>,
    regions: Vec<Region>,
    /// The PSN of the victim's latest request.
    requested: Psn,
    /// Owns the memory that the other regions borrow, so it is dropped last.
    arena: Region,
}

/// Plays an input's steps against a device, and then looks at its memory.
pub fn responder(input: &[u8]) {
    let mut scene = Scene::new();
    steps(input).for_each(|step| scene.play(step));
    scene.listen(8);
    for (at, (now, before)) in scene.arena.to_vec().unwrap().into_iter().zip(contents()).enumerate()
    {
        let within =
            |place: Place, part: Range<usize>| part.contains(&at.wrapping_sub(place.start()));
        let is_granted = within(Place::Open, 0..SPAN)
            || within(Place::WriteOnly, 0..SPAN)
            || within(Place::Inbox, POSTED);
        assert!(now == before || is_granted, "byte {at} was written");
    }
}

fn contents() -> Vec<u8> {
    let mut bytes = vec![SECRET; SPAN * (2 * PLACES.len() + 1)];
    for readable in [Place::Open, Place::ReadOnly] {
        bytes[readable.start()..][..SPAN].fill(0);
    }
    bytes
}

impl Scene {
    fn new() -> Self {
        let intruder = Intruder::new();
        let [pd, other_pd] = [(); 2].map(|()| intruder.victim.alloc_pd().unwrap());
        let arena = pd.register(contents().len(), Access::LOCAL_WRITE).unwrap();
        arena.write(0, &contents()).unwrap();
        let register = |place: Place| {
            let range = MemoryRange::new(arena.remote(place.start()).address as usize, SPAN);
            let owner = if place == Place::OtherDomain { &other_pd } else { &pd };
            // SAFETY: the arena outlives the regions and QPs, and is only reached by copying.
            unsafe { owner.register_borrowed(range, place.access()) }.unwrap()
        };
        let mut regions = Vec::from(PLACES.map(register));
        let remotes = regions.iter().map(|region| region.remote(0)).collect();
        regions.pop().unwrap().deregister().unwrap();
        let qps = [QpType::Rc, QpType::Uc, QpType::Ud].map(|qp_type| {
            let options = QpOptions::new(qp_type).depth(8).read_depth(2).qkey(QKEY).psn(FIRST_PSN);
            pd.create_qp(&options).unwrap()
        });
        let scene = Self { intruder, qps, remotes, regions, requested: FIRST_PSN, arena };
        scene.reconnect();
        scene
    }

    fn reconnect(&self) {
        let Intruder { address, qpn, .. } = self.intruder;
        let peer = Endpoint::new(address.into(), qpn, FIRST_PSN, Mtu::Mtu256);
        for qp in &self.qps {
            qp.modify(&QpAttr::to(QpState::Reset)).unwrap();
            qp.connect_to(&peer).unwrap();
        }
    }

    fn play(&mut self, step: Step<'_>) {
        let inbox = self.regions[Place::Inbox as usize].slice(POSTED);
        // A full queue, or a QP in error, may refuse what is posted.
        match step {
            Step::Packet(packet) => self.forge(&packet),
            Step::Garbage { opcode, rest } => {
                let Some(bth) = self.bth(opcode, 0) else { return };
                let rest = rest.iter().take(2 * MTU).map(|&byte| byte & !SECRET);
                self.intruder
                    .send_body(&bth.to_bytes().into_iter().chain(rest).collect::<Vec<_>>());
            }
            Step::PostReceive { qp } => drop(self.qps[usize::from(qp % 3)].post_recv(0, inbox)),
            Step::PostRequest { kind, length } => {
                let (length, remote) = (usize::from(length) % inbox.len(), Remote::default());
                let public = self.regions[Place::Open as usize].slice(..length);
                drop(self.qps[0].post(match kind % 3 {
                    0 => Request::read(inbox.slice(..length), remote),
                    1 => Request::fetch_add(inbox.slice(..8), remote, 1),
                    _ => Request::send(public),
                }));
            }
            Step::Wait(events) => self.listen(events.into()),
            Step::Reconnect => self.reconnect(),
        }
        self.listen(2);
    }

    fn bth(&self, opcode: u8, skew: i8) -> Option<Bth> {
        let opcode = Opcode::from_byte(opcode)?;
        let qp = &self.qps
            [[Service::Rc, Service::Uc].iter().take_while(|&&s| s != opcode.service()).count()];
        let expected = match opcode.operation().is_response() {
            true => self.requested,
            false => qp.query().unwrap().rq_psn.unwrap_or(FIRST_PSN),
        };
        Some(Bth::new(opcode, qp.qpn(), expected.plus(skew as u32)))
    }

    fn forge(&self, packet: &Packet) {
        let Some(mut bth) = self.bth(packet.opcode, packet.skew.unwrap_or(0)) else { return };
        bth.ack_request = packet.ack_request;
        // The parser knows which headers go with the opcode. A leading AETH gets the syndrome.
        let blank = [&bth.to_bytes()[..], &[packet.syndrome], &[0; 40]].concat();
        let Ok((mut headers, _)) = Headers::parse_prefix(&blank) else { return };
        let Remote { address, rkey } = self.remotes[packet.key as usize];
        let (address, length) = (address.wrapping_add(packet.offset.get()), packet.length.get());
        headers.reth = headers.reth.and(Some(Reth { address, rkey, length: length as u32 }));
        let atomic = AtomicEth { address, rkey, swap_or_add: 1, compare: 0 };
        headers.atomic = headers.atomic.and(Some(atomic));
        headers.invalidate = headers.invalidate.and(Some(rkey));
        headers.deth.iter_mut().for_each(|deth| deth.qkey = QKEY);
        let fitting = length.min(MTU as u64) as usize;
        let data_len = packet.data_len.map_or(fitting, |len| usize::from(len) % (MTU + 9));
        self.intruder.send(&headers, &vec![0x81; data_len]);
    }

    fn listen(&mut self, events: usize) {
        self.intruder.listen(events, |headers, data| {
            let word = headers.original.unwrap_or(0).to_ne_bytes();
            assert!(!data.contains(&SECRET) && !word.contains(&SECRET), "{headers:?} leaks memory");
            if !headers.bth.opcode.operation().is_response() {
                self.requested = headers.bth.psn;
            }
        });
        for cq in self.qps.iter().flat_map(|qp| [qp.send_cq(), qp.recv_cq()]) {
            while cq.poll().unwrap().is_some() {}
        }
    }
}
