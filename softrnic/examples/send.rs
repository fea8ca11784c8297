//! One Send, on the device named by the first argument: software by default, or hardware.

use softrnic::{Request, Result};

fn main() -> Result<()> {
    println!("{}", send(&std::env::args().nth(1).unwrap_or("softrnic0".into()))?);
    Ok(())
}

fn send(device: &str) -> Result<String> {
    let (client, server) = softrnic::open(device)?.connected_pair()?;

    let inbox = server.pd().region(64)?;
    server.post_recv(0, &inbox)?;
    client.run(Request::send(&client.pd().region_from(b"Hello over RDMA")?))?;

    let length = server.wait_recv()?.byte_len as usize;
    Ok(String::from_utf8_lossy(&inbox.to_vec()?[..length]).into())
}

#[test]
fn the_message_arrives() {
    assert_eq!(send("softrnic0").unwrap(), "Hello over RDMA");
}
