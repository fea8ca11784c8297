//! A block target and its initiator, in the manner of NVMe over Fabrics.
//!
//! They agree on a queue depth that both devices can hold. The initiator sends commands, and the
//! target moves the data. Its disk keeps each block's T10 protection information, which its
//! device adds, checks and strips. Try it with `SOFTRNIC_PROFILE=strict` or `SOFTRNIC_TRANSPORT=iwarp`.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use softrnic::storage::{Transfer, TransferQueue, Workload, max_depth};
use softrnic::{
    Access, Builder, Device, Error, Integrity, Key, Listener, Protection, ProtectionDomain,
    QpOptions, QueuePair, Region, Remote, Request, Result, Status,
};

const BLOCK: usize = 512;
/// A block with its protection information.
const SECTOR: usize = BLOCK + Integrity::SIZE as usize;
/// The blocks that one command moves.
const EXTENT: usize = 8;
const EXTENTS: usize = 256;
const WISHED_DEPTH: u32 = 1024;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let (depth, damage) = run(&Builder::from_env()?)?;
    println!("Agreed on a depth of {depth}; {} blocks came back as written", EXTENT * EXTENTS);
    println!("After a bit of the disk flipped: {damage}");
    Ok(())
}

/// Returns the depth, and what reading a damaged block reported.
fn run(builder: &Builder) -> Result<(u32, Error)> {
    let device = builder.open()?;
    let listener = device.listen((device.address()?, 0).into())?;
    let pd = device.alloc_pd()?;
    let sectors = pd.register(EXTENTS * EXTENT * SECTOR, Access::LOCAL_WRITE)?;
    std::thread::scope(|scope| {
        let target = scope.spawn(|| serve(&listener, &pd, &sectors));
        let initiator = Initiator::connect(&builder.open()?, listener.address())?;

        let data: Vec<u8> = (0..EXTENTS * EXTENT * BLOCK).map(|at| (at % 251) as u8).collect();
        let buffer = initiator.qp.pd().region_from(&data)?;
        initiator.transfer(STORE, &buffer)?;
        buffer.write(0, &vec![0; data.len()])?;
        initiator.transfer(LOAD, &buffer)?;
        assert!(buffer.to_vec()? == data);

        sectors.write(3 * SECTOR, &[data[3 * BLOCK] ^ 1])?;
        let damage = initiator.transfer(LOAD, &buffer).expect_err("the damage went unnoticed");
        initiator.qp.disconnect()?;
        target.join().expect("the target panicked")?;
        Ok((initiator.depth, damage))
    })
}

const LOAD: u64 = 0;
const STORE: u64 = 1;
/// Four words: the operation, the extent, and the address and key of the initiator's buffer.
const COMMAND: usize = 32;

fn depth_in(private_data: &[u8]) -> Result<u32> {
    let bytes = private_data.first_chunk().ok_or(Error::invalid("the peer named no depth"))?;
    Ok(u32::from_be_bytes(*bytes))
}

/// Serves one initiator until it disconnects.
fn serve(listener: &Listener, pd: &ProtectionDomain, sectors: &Region) -> Result<()> {
    let request = listener.wait(TIMEOUT)?;
    let workload = Workload::new(EXTENT * SECTOR, 1).integrity(true);
    let depth = depth_in(request.private_data())?.min(max_depth(pd.device(), &workload)?);
    let mut queue = TransferQueue::new(pd, &workload, depth, &QpOptions::default())?;
    let (qp, commands) = (queue.qp().clone(), pd.region(depth as usize * COMMAND)?);
    let expect =
        |slot: usize| qp.post_recv(slot as u64, commands.slice(slot * COMMAND..).slice(..COMMAND));
    (0..depth as usize).try_for_each(expect)?;
    request.accept(&qp, &depth.to_be_bytes())?;

    // The next command may arrive before the last response's completion has freed its room.
    const RESPONSE: u64 = 1 << 32;
    let mut waiting = VecDeque::new();
    let mut busy = 0;
    pd.device().wait_for("disconnection", 4 * TIMEOUT, || {
        while let Some(arrival) = qp.recv_cq().poll()? {
            if arrival.status != Status::Success {
                return Ok(Some(()));
            }
            let mut command = [[0; 8]; 4];
            commands.read(arrival.wr_id as usize * COMMAND, command.as_flattened_mut())?;
            waiting.push_back(command.map(u64::from_be_bytes));
            expect(arrival.wr_id as usize)?;
        }
        while let Some(finished) = queue.poll()? {
            if finished.id == RESPONSE {
                busy -= 1;
            } else {
                // An empty response means success.
                let reason = finished.ok().err().map(|error| error.to_string()).unwrap_or_default();
                let response = match reason.as_bytes() {
                    [] => Request::send([]),
                    text => Request::send(&pd.region_from(text)?),
                };
                queue.send(RESPONSE, response)?;
            }
        }
        while busy < depth
            && let Some([operation, extent, address, key]) = waiting.pop_front()
        {
            let (extent, remote) =
                (extent as usize % EXTENTS, Remote { address, rkey: Key(key as u32) });
            let place = sectors.slice(extent * EXTENT * SECTOR..).slice(..EXTENT * SECTOR);
            let integrity =
                Integrity::new(BLOCK as u32, Protection::Memory, (extent * EXTENT) as u32);
            let transfer = match operation {
                STORE => Transfer::read(place, remote),
                _ => Transfer::write(place, remote),
            };
            queue.start(extent as u64, transfer.integrity(integrity))?;
            busy += 1;
        }
        // On RoCE a disconnection flushes nothing until this side has seen it.
        Ok(qp.wait_disconnected(Duration::ZERO).ok())
    })
}

struct Initiator {
    qp: QueuePair,
    depth: u32,
}

impl Initiator {
    fn connect(device: &Device, target: SocketAddr) -> Result<Self> {
        // It only sends commands, so its own limit is that of the plainest workload.
        let wish =
            WISHED_DEPTH.min(max_depth(device, &Workload::new(COMMAND, 1).reads(false).sends(0))?);
        let qp = device.alloc_pd()?.create_qp(&QpOptions::default().depth(wish).sges(1))?;
        let depth = depth_in(&qp.connect(target, &wish.to_be_bytes(), TIMEOUT)?)?.min(wish);
        Ok(Self { qp, depth })
    }

    /// Loads or stores the whole disk, with as many commands at once as agreed.
    fn transfer(&self, operation: u64, buffer: &Region) -> Result<()> {
        const ROOM: usize = 128;
        let (responses, mut sent, mut outcome) = (self.qp.pd().region(EXTENTS * ROOM)?, 0, Ok(()));
        for answered in 0..EXTENTS {
            while sent < EXTENTS.min(answered + self.depth as usize) {
                let Remote { address, rkey } = buffer.remote(sent * EXTENT * BLOCK);
                let command =
                    [operation, sent as u64, address, rkey.0.into()].map(u64::to_be_bytes);
                self.qp.post_recv(0, responses.slice(sent * ROOM..).slice(..ROOM))?;
                self.qp.post(Request::send_inline(command.as_flattened()))?;
                sent += 1;
            }
            self.qp.wait_send()?;
            let mut reason = vec![0; self.qp.wait_recv()?.byte_len as usize];
            if !reason.is_empty() {
                responses.read(answered * ROOM, &mut reason)?;
                outcome = outcome.and(Err(Error::invalid(String::from_utf8_lossy(&reason))));
            }
        }
        outcome
    }
}

#[test]
fn blocks_come_back_and_damage_is_found() {
    let (depth, damage) = run(&Builder::new()).unwrap();
    assert_eq!(depth, WISHED_DEPTH);
    assert!(damage.to_string().starts_with("transfer 0: the block at offset 1536 has the guard"));
}
