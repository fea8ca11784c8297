//! Captures made through the Rust API.

use std::fs;
use std::time::Duration;

use softrnic::{Builder, Fabric, QpOptions, Request, Result};

/// The capture of a Send over a simulated fabric with every packet fault.
fn simulate(seed: u64) -> Result<Vec<u8>> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("run.pcapng");
    let rules = ["drop=5%", "duplicate=5%", "reorder=5%", "corrupt=5%,dir=both", "delay=5%"];
    let builder = rules.into_iter().fold(Builder::new().capture(&path), Builder::fault);
    let fabric = Fabric::new(seed);
    let end = || fabric.add_host().open(&builder)?.alloc_pd()?.create_qp(&QpOptions::default());
    let (sender, receiver) = (end()?, end()?);
    sender.pair_with(&receiver)?;

    let message: Vec<_> = (0..300_000).map(|index| (index % 251) as u8).collect();
    let inbox = receiver.pd().region(message.len())?;
    receiver.post_recv(0, &inbox)?;
    sender.run(Request::send(&sender.pd().region_from(&message)?))?;
    assert!(inbox.to_vec()? == message);
    fabric.run_for(Duration::from_secs(1));
    Ok(fs::read(path)?)
}

#[test]
fn a_simulations_capture_repeats_byte_for_byte() -> Result<()> {
    let capture = simulate(1)?;
    for fault in ["dropped", "duplicated", "reordered", "corrupted", "delayed"] {
        let comment = format!("softrnic: {fault} by");
        assert!(capture.windows(comment.len()).any(|bytes| bytes == comment.as_bytes()), "{fault}");
    }
    assert!(capture == simulate(1)? && capture != simulate(2)?);
    Ok(())
}
