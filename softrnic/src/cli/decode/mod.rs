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
mod text;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::input::{Frame, Reader};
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
    fn decode(&mut self, frame: &Frame<'_>) -> Option<Packet> {
        self.summary.count_frame(frame);
        let ip = frame.ip_packet()?;
        let packet = self.roce.decode(frame, ip, &mut self.sides);
        let packet = packet.or_else(|| self.iwarp.decode(frame, ip, &mut self.sides))?;
        self.summary.count_packet(&packet);
        Some(packet)
    }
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
    let mut reader = Reader::new(file).with_context(cannot_read)?;

    let stdout = BufWriter::new(io::stdout().lock());
    let mut terminal: Box<dyn Output> = match args.json {
        true => Box::new(Json(stdout)),
        false => Box::new(Ladder::new(stdout, !args.packets)),
    };
    let mut page = None;
    if let Some(path) = &args.html {
        let is_input =
            path.metadata().is_ok_and(|old| (old.dev(), old.ino()) == (status.dev(), status.ino()));
        ensure!(!is_input, "--html {} would overwrite the capture", path.display());
        let file =
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        let title = name.rsplit('/').next().unwrap_or(&name);
        page = Some(Html::new(BufWriter::new(file), title)?);
    }

    let mut decoder = Decoder::default();
    loop {
        let frame = match reader.next() {
            Ok(Some(frame)) => frame,
            Ok(None) => break,
            Err(error) => {
                decoder.summary.end_early(&error);
                break;
            }
        };
        let Some(packet) = decoder.decode(&frame) else { continue };
        if let Some(page) = &mut page {
            page.packet(&packet).context("cannot write the page")?;
        }
        if args.json || page.is_none() {
            terminal.packet(&packet)?;
        }
        // Someone may be watching a live capture.
        if !status.is_file() {
            terminal.flush()?;
        }
    }
    if let Some(page) = &mut page {
        page.finish(&decoder.summary).context("cannot write the page")?;
    }
    terminal.finish(&decoder.summary)?;
    for warning in decoder.summary.warnings() {
        writeln!(io::stderr(), "softrnic: {name}: {warning}")?;
    }
    Ok(ExitCode::SUCCESS)
}
