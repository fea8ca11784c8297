//! `softrnic decode`: a capture as a readable conversation.
//!
//! Frames come from `input`, become packets with findings in `roce` and `iwarp`, and go to the
//! writers in `output`. No stage keeps more than a bounded amount, whatever the file.

mod input;
mod iwarp;
mod output;
mod packet;
mod roce;
mod sides;
mod summary;
#[cfg(test)]
mod tests;
mod text;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::input::Frame;
pub(crate) use self::input::Reader;
pub(crate) use self::output::Rows;
use self::output::{Html, Json, Ladder, Output};
use self::packet::Packet;
use self::summary::Summary;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object a line instead of the ladder
    #[arg(long)]
    json: bool,
    /// Write the ladder and each packet's fields as one web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Give each packet its own arrow, instead of each message
    #[arg(long, conflicts_with = "json")]
    packets: bool,
    /// A pcap or pcapng file, which may be gzipped; - for standard input
    file: PathBuf,
}

#[derive(Default)]
struct Decoder {
    roce: roce::Decoder,
    iwarp: iwarp::Decoder,
    sides: sides::Sides,
    summary: Summary,
}

impl Decoder {
    /// `None` at the file's end, or where it cannot be read further; the summary says which.
    fn next_packet(&mut self, reader: &mut Reader) -> Option<Packet> {
        loop {
            let frame = reader.next().inspect_err(|error| self.summary.end_early(error)).ok()??;
            if let Some(packet) = self.decode(&frame) {
                return Some(packet);
            }
        }
    }

    fn decode(&mut self, frame: &Frame<'_>) -> Option<Packet> {
        self.summary.count_frame(frame);
        let ip = frame.ip_packet()?;
        let packet = self.roce.decode(frame, ip, &mut self.sides);
        let packet = packet.or_else(|| self.iwarp.decode(frame, ip, &mut self.sides))?;
        self.summary.count_packet(&packet);
        Some(packet)
    }
}

/// A way to show a capture.
#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    Ladder(Rows),
    Json,
    Html { title: &'a str },
}

/// Shows all of a capture in each form, and gives the warnings. If it is `live`, nothing is kept
/// waiting in a buffer. Errors are the writers'.
pub(crate) fn convert(
    mut reader: Reader,
    forms: Vec<(Form<'_>, &mut dyn Write)>,
    live: bool,
) -> io::Result<Vec<String>> {
    let mut outputs = Vec::<Box<dyn Output>>::new();
    for (form, out) in forms {
        let out = BufWriter::new(out);
        outputs.push(match form {
            Form::Ladder(rows) => Box::new(Ladder::new(out, rows)),
            Form::Json => Box::new(Json(out)),
            Form::Html { title } => Box::new(Html::new(out, title)?),
        });
    }
    let mut decoder = Decoder::default();
    while let Some(packet) = decoder.next_packet(&mut reader) {
        for output in &mut outputs {
            output.packet(&packet)?;
            if live {
                output.flush()?;
            }
        }
    }
    outputs.iter_mut().try_for_each(|output| output.finish(&decoder.summary))?;
    Ok(decoder.summary.warnings())
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let (name, file) = if args.file.as_os_str() == "-" {
        ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
    } else {
        (text::printable(&args.file.to_string_lossy()), File::open(&args.file))
    };
    let cannot_read = || format!("cannot read {name}");
    let file = file.with_context(cannot_read)?;
    let status = file.metadata().with_context(cannot_read)?;
    let reader = Reader::new(file).with_context(cannot_read)?;

    let mut forms = Vec::<(_, &mut dyn Write)>::new();
    let mut page;
    if let Some(path) = &args.html {
        let is_input =
            path.metadata().is_ok_and(|old| (old.dev(), old.ino()) == (status.dev(), status.ino()));
        ensure!(!is_input, "--html {} would overwrite the capture", path.display());
        page = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        forms.push((Form::Html { title: name.rsplit('/').next().unwrap_or(&name) }, &mut page));
    }
    let form = match args {
        Args { json: true, .. } => Form::Json,
        Args { html: Some(_), .. } => Form::Ladder(Rows::None),
        Args { packets: true, .. } => Form::Ladder(Rows::Packets),
        _ => Form::Ladder(Rows::Messages),
    };
    let mut stdout = io::stdout().lock();
    forms.push((form, &mut stdout));

    for warning in convert(reader, forms, !status.is_file()).context("cannot write the output")? {
        writeln!(io::stderr(), "softrnic: {name}: {warning}")?;
    }
    Ok(ExitCode::SUCCESS)
}
