//! Finds MPA's frames in one direction's bytes, also after some were lost.

use softrnic_wire::Malformed;
use softrnic_wire::iwarp::{Deframer, Framing, Segment, Setup};

use super::describe::{self, Messages};
use super::reassembly::Piece;
use crate::cli::decode::packet::{Kind, Packet};

const KEY_START: &[u8] = b"MPA ID Re";

/// What a set-up frame asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Wishes {
    crc: bool,
    markers: bool,
}

enum State {
    /// The start of what may be a set-up frame.
    Opening(Vec<u8>),
    /// The deframer is made with the first FPDU, when both sides' wishes are known.
    Framed(Option<Deframer>),
    /// Waiting for a segment that starts with an FPDU.
    Adrift,
}

pub(super) struct Stream {
    state: State,
    /// `None` until the bytes have proved to be iWARP.
    pub wishes: Option<Wishes>,
    messages: Messages,
    /// The most that the deframer has had to hold.
    held: usize,
}

impl Default for Stream {
    fn default() -> Self {
        let state = State::Opening(Vec::new());
        Self { state, wishes: None, messages: Messages::default(), held: 0 }
    }
}

/// The length and the start of the ULPDU, if `bytes` look like the start of an FPDU.
fn fpdu_start(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    let len = usize::from(u16::from_be_bytes(*len));
    let ulpdu = &rest[..rest.len().min(len)];
    let spare_bits_are_zero = matches!(ulpdu, [ddp, rdmap, ..] if ddp & 0x3c | rdmap & 0x30 == 0);
    (spare_bits_are_zero && Segment::parse(ulpdu).is_ok()).then_some((len, ulpdu))
}

/// Recognises iWARP without its set-up: by a whole FPDU whose CRC is right, or is left zero.
fn guess_wishes(bytes: &[u8]) -> Option<Wishes> {
    let (len, _) = fpdu_start(bytes)?;
    let crc = bytes.get((2 + len).next_multiple_of(4)..)?.first_chunk()? != &[0; 4];
    let framing = Framing { crc, markers: false };
    Deframer::new(framing).next(&mut &*bytes)?.crc_ok.then_some(Wishes { crc, markers: false })
}

impl Stream {
    /// The memory in use.
    pub(super) fn size(&self) -> usize {
        2 * self.held + if let State::Opening(start) = &self.state { start.capacity() } else { 0 }
    }

    /// Adds the frames that `piece` completes to `packet`. `peer` are the other side's wishes.
    pub(super) fn feed(&mut self, piece: Piece, peer: Option<Wishes>, packet: &mut Packet) {
        let Piece { lost, mut data, len } = piece;
        if lost > 0 {
            self.lose_track();
            self.messages = Messages::default();
        }
        let mut is_cut = data.len() < len;
        if let State::Opening(start) = &mut self.state {
            if is_cut && data.starts_with(KEY_START) && data.len() >= 20 {
                // Only private data is missing.
                data.resize(len, 0);
                is_cut = false;
            }
            start.append(&mut data);
            data = self.open(peer.is_some(), packet);
        }
        if matches!(self.state, State::Adrift) {
            self.wishes = self.wishes.or_else(|| guess_wishes(&data));
        }
        let (ours, theirs) = (self.wishes.unwrap_or_default(), peer.unwrap_or_default());
        let framing = Framing { crc: ours.crc || theirs.crc, markers: theirs.markers };
        // Markers count from the stream's start, so a deframer cannot join such a stream later.
        if matches!(self.state, State::Adrift)
            && self.wishes.or(peer).is_some()
            && !framing.markers
            && fpdu_start(&data).is_some()
        {
            self.state = State::Framed(None);
        }
        if !data.is_empty() {
            self.deframe(&data, framing, is_cut, packet);
        }
        if is_cut {
            self.lose_track();
        }
    }

    fn lose_track(&mut self) {
        (self.state, self.held) = (State::Adrift, 0);
    }

    /// Reads the set-up frame if it is whole, and gives the bytes that are not part of one.
    fn open(&mut self, is_iwarp: bool, packet: &mut Packet) -> Vec<u8> {
        let State::Opening(start) = &mut self.state else { return Vec::new() };
        let (used, state) = match Setup::parse(start) {
            Ok(setup) => {
                self.wishes = Some(Wishes { crc: setup.crc, markers: setup.markers });
                describe::setup(&setup, packet);
                (setup.wire_len(), State::Framed(None))
            }
            Err(Malformed::Truncated(_)) => return Vec::new(),
            Err(problem) => {
                let has_key = start.starts_with(KEY_START);
                self.wishes = has_key.then(Wishes::default);
                if has_key || is_iwarp && fpdu_start(start).is_none() {
                    packet.note(Kind::Malformed, format!("not an MPA set-up frame: {problem}"));
                }
                (0, State::Adrift)
            }
        };
        let rest = start.split_off(used);
        self.state = state;
        rest
    }

    fn deframe(&mut self, mut input: &[u8], framing: Framing, is_cut: bool, packet: &mut Packet) {
        let State::Framed(deframer) = &mut self.state else { return };
        let deframer = deframer.get_or_insert_with(|| Deframer::new(framing));
        let mut makes_sense = true;
        while makes_sense {
            let boundary = Some(input).filter(|_| deframer.unfinished() == 0 && !framing.markers);
            let before = deframer.unfinished();
            let Some(fpdu) = deframer.next(&mut input) else {
                if let Some((len, start)) = boundary.filter(|_| is_cut).and_then(fpdu_start) {
                    self.messages.describe(start, len, None, packet);
                }
                self.held = self.held.max(deframer.unfinished());
                return;
            };
            if before > 0 || framing.markers {
                self.held = self.held.max(fpdu.ulpdu.len());
            }
            let crc_ok = framing.crc.then_some(fpdu.crc_ok);
            makes_sense = self.messages.describe(fpdu.ulpdu, fpdu.ulpdu.len(), crc_ok, packet);
            if !fpdu.markers_ok {
                packet.note(Kind::Malformed, "an MPA marker does not point to its FPDU");
            }
        }
        // The length was probably wrong too, and what follows it would be noise.
        self.lose_track();
    }
}
