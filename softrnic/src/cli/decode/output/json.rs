//! One JSON object a line. docs/capture.md lists the fields, none of which may ever change.

use std::io::{self, Write};

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, json};

use super::Output;
use crate::cli::decode::packet::{Header, Packet, Protocol, Value};
use crate::cli::decode::summary::Summary;

pub(in crate::cli::decode) struct Json<W>(pub W);

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Number(number) => number.serialize(out),
            Self::Hex(number) => number.serialize(out),
            Self::Flag(flag) => flag.serialize(out),
            Self::Text(text) => text.serialize(out),
            Self::Unknown => out.serialize_none(),
        }
    }
}

/// The fields of some headers, as one object in their order on the wire.
struct Fields<'a>(&'a [Header]);

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().flat_map(|h| &h.fields).map(|(name, value)| (name, value)))
    }
}

impl Serialize for Packet {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let is_roce = self.protocol == Protocol::Roce;
        let mut map = out.serialize_map(None)?;
        map.serialize_entry("type", "packet")?;
        map.serialize_entry("frame", &self.frame)?;
        map.serialize_entry("time", &self.time)?;
        map.serialize_entry("protocol", if is_roce { "roce" } else { "iwarp" })?;
        map.serialize_entry("length", &self.length)?;
        map.serialize_entry("truncated", &self.truncated)?;
        map.serialize_entry("source", &self.source)?;
        map.serialize_entry("destination", &self.destination)?;
        for header in &self.headers {
            match header.object {
                Some(name) => map.serialize_entry(name, &Fields(std::slice::from_ref(header)))?,
                None => header.fields.iter().try_for_each(|(k, v)| map.serialize_entry(k, v))?,
            }
        }
        if !is_roce {
            let fpdus = self.arrows.iter().filter(|arrow| !arrow.headers.is_empty());
            let fpdus: Vec<_> = fpdus.map(|arrow| Fields(&arrow.headers)).collect();
            map.serialize_entry("fpdus", &fpdus)?;
        }
        let notes = self.notes.iter().map(|n| json!({"kind": n.kind.names().0, "text": n.text}));
        map.serialize_entry("notes", &notes.collect::<Vec<_>>())?;
        map.serialize_entry("comments", &self.comments)?;
        map.end()
    }
}

impl<W: Write> Json<W> {
    fn line(&mut self, object: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, object)?;
        writeln!(self.0)
    }
}

impl<W: Write> Output for Json<W> {
    fn packet(&mut self, packet: &Packet) -> io::Result<()> {
        self.line(packet)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        let notes =
            summary.notes.iter().map(|(kind, &count)| (kind.names().0.into(), count.into()));
        self.line(&json!({
            "type": "summary",
            "frames": summary.frames,
            "roce_packets": summary.roce_packets,
            "iwarp_packets": summary.iwarp_packets,
            "skipped_frames": summary.skipped(),
            "truncated_frames": summary.truncated,
            "complete": summary.early_end.is_none(),
            "note_counts": notes.collect::<Map<_, _>>(),
            "warnings": summary.warnings(),
        }))?;
        self.flush()
    }
}
