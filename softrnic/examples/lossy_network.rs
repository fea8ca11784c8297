//! A Write across a simulated network that loses a tenth of its packets. Every run is the same.

use std::time::Duration;

use softrnic::{Builder, Fabric, QpOptions, Request, Result};

fn main() -> Result<()> {
    let (time, retransmissions) = write_through_loss(1)?;
    println!("1 MiB arrived intact after {time:?} and {retransmissions} retransmissions");
    Ok(())
}

fn write_through_loss(seed: u64) -> Result<(Duration, u64)> {
    let fabric = Fabric::new(seed);
    let lossy = Builder::new().fault("drop=10%");
    let (sender, receiver) = (fabric.add_host().start(&lossy)?, fabric.add_host().start(&lossy)?);

    let options = QpOptions::default().ack_timeout(10);
    let a = sender.open()?.alloc_pd()?.create_qp(&options)?;
    let b = receiver.open()?.alloc_pd()?.create_qp(&options)?;
    a.pair_with(&b)?;

    let data: Vec<u8> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
    let target = b.pd().region(data.len())?;
    a.run(Request::write(&a.pd().region_from(&data)?, target.remote(0)))?;
    assert!(target.to_vec()? == data);
    Ok((fabric.now(), sender.counters().retransmissions))
}

#[test]
fn a_seed_repeats_its_run() {
    let first = write_through_loss(1).unwrap();
    assert!(first.1 > 0);
    assert_eq!(write_through_loss(1).unwrap(), first);
}
