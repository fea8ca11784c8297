//! `softrnic demo`: two devices talk, and every byte is checked.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use softrnic::{Builder, Features, QpOptions, QueuePair, Request, Transport};

use super::options::Options;
use super::preflight::Prepared;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    options: Options,
}

const GREETING: &str = "Hello over RDMA";
const BLOCK: usize = 1 << 20;
const IN_FLIGHT: usize = 4;
/// How long each speed is measured.
const SPELL: Duration = Duration::from_millis(400);

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let prepared = Prepared::new(args.options.devices()?)?;
    let devices = prepared.devices();
    // With two interfaces the traffic runs from the first to the second.
    let end = |index: usize| {
        let config = devices[index.min(devices.len() - 1)].clone();
        // A short timeout, so that injected losses cost little.
        Builder::from(config).open()?.alloc_pd()?.create_qp(&QpOptions::default().ack_timeout(14))
    };
    converse(end(0)?, end(1)?, &mut io::stdout()).map(|()| ExitCode::SUCCESS)
}

fn converse(client: QueuePair, server: QueuePair, out: &mut impl Write) -> Result<()> {
    client.pair_with(&server)?;
    let device = client.device().query()?;
    let protocol = if device.transport == Transport::Iwarp { "iWARP" } else { "RoCEv2" };
    let place = |qp: &QueuePair| qp.device().address().map(|ip| format!("QP {} at {ip}", qp.qpn()));
    writeln!(out, "Two {protocol} devices: {} and {}", place(&client)?, place(&server)?)?;

    let inbox = server.pd().region(GREETING.len())?;
    server.post_recv(0, &inbox)?;
    client.run(Request::send(&client.pd().region_from(GREETING.as_bytes())?))?;
    server.wait_recv()?;
    ensure!(inbox.to_vec()? == GREETING.as_bytes(), "the Send's data did not match");
    writeln!(out, "Send     {GREETING:?}: the data matched")?;

    let data: Vec<u8> = (0..BLOCK).map(|index| (index % 251) as u8).collect();
    let (source, target) = (client.pd().region_from(&data)?, server.pd().region(BLOCK)?);
    let speed = stream(&client, &Request::write(&source, target.remote(0)))?;
    // On iWARP a Write completes before it is placed; a Read after it does not.
    client.run(Request::read(source.slice(..1), target.remote(0)))?;
    ensure!(target.to_vec()? == data, "the Write's data did not match");
    writeln!(out, "Write    {speed}: the data matched")?;

    let copy = client.pd().region(BLOCK)?;
    let speed = stream(&client, &Request::read(&copy, target.remote(0)))?;
    ensure!(copy.to_vec()? == data, "the Read's data did not match");
    writeln!(out, "Read     {speed}: the data matched")?;

    if device.features.contains(Features::ATOMICS) {
        let (old, counter) = (client.pd().region(8)?, server.pd().region(8)?);
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < SPELL {
            client.run(Request::fetch_add(&old, counter.remote(0), 1))?;
            ensure!(
                old.atomic(0)?.load(Ordering::Acquire) == count,
                "an atomic's count did not match"
            );
            count += 1;
        }
        let each = start.elapsed().as_secs_f64() * 1e6 / count as f64;
        writeln!(out, "Atomic   {count} fetch-and-adds at {each:.1} µs each: the data matched")?;
    }
    Ok(())
}

/// Repeats a request of one block for a spell, and describes the speed.
fn stream(qp: &QueuePair, request: &Request) -> Result<String> {
    let (start, mut posted, mut done) = (Instant::now(), 0, 0);
    while done < posted || posted == 0 {
        while posted - done < IN_FLIGHT && (posted == 0 || start.elapsed() < SPELL) {
            qp.post(request.clone())?;
            posted += 1;
        }
        qp.wait_send()?;
        done += 1;
    }
    let gigabits = (done * BLOCK * 8) as f64 / start.elapsed().as_secs_f64() / 1e9;
    Ok(format!("{done} × 1 MiB at {gigabits:.2} Gb/s"))
}
