//! The totals of a capture.

use std::collections::BTreeMap;
use std::io;

use super::input::Frame;
use super::packet::{Kind, Packet, Protocol, Role};
use super::text::count;

#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct Summary {
    pub frames: u64,
    pub roce_packets: u64,
    pub iwarp_packets: u64,
    /// How many frames the snap length cut short.
    pub truncated: u64,
    pub seconds: f64,
    /// By title, without what was sent again.
    pub traffic: BTreeMap<String, Traffic>,
    pub notes: BTreeMap<Kind, u64>,
    /// Why the file could not be read to its end.
    pub early_end: Option<String>,
    /// How many frames had a link type that we cannot read, and the last such type.
    unknown_link: (u64, u16),
}

impl Summary {
    pub(super) fn count_frame(&mut self, frame: &Frame<'_>) {
        self.frames = frame.number;
        self.seconds = self.seconds.max(frame.time);
        self.truncated += u64::from(frame.length > frame.data.len() as u64);
        if !frame.has_known_link() {
            self.unknown_link = (self.unknown_link.0 + 1, frame.link_type);
        }
    }

    pub(super) fn count_packet(&mut self, packet: &Packet) {
        match packet.protocol {
            Protocol::Roce => self.roce_packets += 1,
            Protocol::Iwarp => self.iwarp_packets += 1,
        }
        for note in packet.notes.iter().filter(|note| note.kind != Kind::Comment) {
            *self.notes.entry(note.kind).or_default() += 1;
        }
        for arrow in &packet.arrows {
            if arrow.is_new && matches!(arrow.role, Role::Request | Role::Response) {
                let traffic = self.traffic.entry(arrow.title.clone()).or_default();
                traffic.messages += u64::from(arrow.completes);
                traffic.bytes += arrow.bytes;
            }
        }
    }

    pub(super) fn end_early(&mut self, error: &io::Error) {
        let frames = self.frames;
        self.early_end = Some(match error.kind() {
            io::ErrorKind::UnexpectedEof => format!("the file is cut off after frame {frames}"),
            _ => format!("the file is damaged after frame {frames}: {error}"),
        });
    }

    pub(super) fn skipped(&self) -> u64 {
        self.frames - self.roce_packets - self.iwarp_packets
    }

    /// What kept a part of the file from being read.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.truncated > 0 {
            let frames = count(self.truncated, "frame");
            warnings.push(format!("the snap length cut {frames} short, so CRCs went unchecked"));
        }
        if let (frames @ 1.., link_type) = self.unknown_link {
            let frames = count(frames, "frame");
            warnings.push(format!(
                "skipped {frames} of link type {link_type}, which is not Ethernet, Linux cooked or IP"
            ));
        }
        warnings.extend(self.early_end.clone());
        warnings
    }

    /// The summary for people, as labels and their texts.
    pub(super) fn lines(&self) -> Vec<(String, String)> {
        let parts = [(self.roce_packets, "RoCEv2"), (self.iwarp_packets, "iWARP")];
        let mut parts: Vec<_> =
            parts.iter().filter(|part| part.0 > 0).map(|(n, name)| format!("{n} {name}")).collect();
        if parts.is_empty() {
            parts.push("no RoCEv2 or iWARP".into());
        }
        parts.extend((self.skipped() > 0).then(|| format!("{} skipped", self.skipped())));
        let frames = format!("{} in {:.6} s: {}", self.frames, self.seconds, parts.join(", "));
        let mut lines = vec![("Frames".into(), frames)];
        for (title, &Traffic { messages, bytes }) in &self.traffic {
            let data = if bytes > 0 { format!(", {}", count(bytes, "byte")) } else { "".into() };
            lines.push((title.clone(), count(messages, "message") + &data));
        }
        let notes: Vec<_> = self.notes.iter().map(|(kind, &n)| count(n, kind.names().1)).collect();
        let findings = if notes.is_empty() { "none".into() } else { notes.join(", ") };
        lines.push(("Findings".into(), findings));
        lines
    }
}
