//! One web page that needs no other file, and runs no script.

use std::fmt;
use std::io::{self, Write};
use std::net::IpAddr;

use super::Output;
use super::row::Row;
use crate::cli::decode::packet::{Header, Kind, Packet, Role, Value};
use crate::cli::decode::summary::Summary;

/// More would make browsers crawl.
const MAX_ROWS: u64 = 10_000;

/// Text that displays as itself.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            _ => write!(f, "{character}"),
        })
    }
}

pub(in crate::cli::decode) struct Html<W> {
    out: W,
    columns: Option<(IpAddr, IpAddr)>,
    rows: u64,
    /// The first frame that did not fit.
    left_out_from: Option<u64>,
}

impl<W: Write> Html<W> {
    pub(in crate::cli::decode) fn new(mut out: W, title: &str) -> io::Result<Self> {
        let (title, style) = (Escaped(title), include_str!("page.css"));
        write!(out, include_str!("page.html"), title = title, style = style)?;
        Ok(Self { out, columns: None, rows: 0, left_out_from: None })
    }

    fn row(&mut self, row: &Row, packet: &Packet) -> io::Result<()> {
        let out = &mut self.out;
        if self.columns.replace(row.columns) != Some(row.columns) {
            let (left, right) = row.columns;
            writeln!(
                out,
                "<div class=hosts><span>frame</span><span>ms</span>\
                 <div><b>{left}</b><b>{right}</b></div></div>"
            )?;
        }
        let role = match row.arrow.role {
            Role::Request => "request",
            Role::Response => "response",
            Role::Acknowledgement => "ack",
            Role::Control => "control",
            Role::Refusal => "refusal",
        };
        let way = if row.rightward { "right" } else { "left" };
        let is_again = row.notes.iter().any(|note| note.kind == Kind::Retransmission);
        write!(
            out,
            "<details id=row{} class='{role} {way}{}{}'><summary><span>{}</span><span>{:.3}</span>\
             <span class=receiver>{}</span><span class=rung><b>{}</b><i></i>",
            self.rows,
            if row.lost { " lost" } else { "" },
            if is_again { " again" } else { "" },
            packet.frame,
            row.time * 1e3,
            Escaped(&row.receiver),
            Escaped(&row.label()),
        )?;
        for detail in row.details() {
            write!(out, "<small>{}</small>", Escaped(&detail))?;
        }
        for note in &row.notes {
            write!(out, "<mark class={}>{}</mark>", note.kind.names().0, Escaped(&note.text))?;
        }
        write!(out, "</span></summary><div class=fields>")?;
        let ip = (Header::new("IP").with("source", packet.source.to_string()))
            .with("destination", packet.destination.to_string())
            .with("frame_length", Value::Number(packet.length));
        for header in [&ip].into_iter().chain(&packet.headers).chain(&row.arrow.headers) {
            write!(out, "<table><caption>{}</caption>", header.title)?;
            for (name, value) in &header.fields {
                write!(out, "<tr><th>{name}<td>{}", Escaped(&shown(value)))?;
            }
            write!(out, "</table>")?;
        }
        writeln!(out, "</div></details>")
    }
}

fn shown(value: &Value) -> String {
    match value {
        Value::Number(number) => number.to_string(),
        Value::Hex(number) => format!("{number:#x}"),
        Value::Flag(flag) => if *flag { "yes" } else { "no" }.into(),
        Value::Text(text) => text.clone(),
        Value::Unknown => "unknown".into(),
    }
}

impl<W: Write> Output for Html<W> {
    fn packet(&mut self, packet: &Packet) -> io::Result<()> {
        if self.rows >= MAX_ROWS {
            self.left_out_from.get_or_insert(packet.frame);
            return Ok(());
        }
        Row::all_of(packet).try_for_each(|row| {
            self.rows += 1;
            self.row(&row, packet)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        write!(self.out, "</main><footer><h2>Summary</h2><table>")?;
        let mut warnings = summary.warnings();
        if let Some(frame) = self.left_out_from {
            let warning = format!("the page is full, and leaves out frame {frame} and those after");
            writeln!(io::stderr(), "softrnic: {warning}")?;
            warnings.push(warning);
        }
        let warnings = warnings.into_iter().map(|warning| ("Warning".into(), warning));
        for (label, text) in summary.lines().into_iter().chain(warnings) {
            write!(self.out, "<tr><th>{}<td>{}", Escaped(&label), Escaped(&text))?;
        }
        writeln!(self.out, "</table></footer></html>")?;
        self.flush()
    }
}
