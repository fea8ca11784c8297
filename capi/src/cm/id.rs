//! Identifiers: their life, their channel and their options.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard};

use softrnic_verbs::abi::*;
use softrnic_verbs::cm::{CmOption, ConnectionManager, PortSpace};
use softrnic_verbs::{CmId, QpType};

use super::channel::{self, Channel, Lanes};
use super::multicast::Membership;
use super::{Adapter, PORT, call, event};
use crate::boundary::{Acks, Backed, Failure, Object, PerProcess, Ptr, Result, lock};

pub(super) type Id = Object<rdma_cm_id, Identifier>;

impl Backed for rdma_cm_id {
    type Visible = Self;
    type State = Identifier;
    const NAME: &str = "id";
}

/// An identifier on one device.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) adapter: &'static Adapter,
    pub(super) id: CmId,
}

impl End {
    pub(super) fn manager(self) -> Result<&'static dyn ConnectionManager> {
        self.adapter.manager()
    }
}

pub(crate) struct Identifier {
    /// Shared with its events. A connection request counts as the listener's.
    pub(super) acks: Arc<Acks>,
    /// Taken after a channel's lock, never before.
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) channel: Arc<Channel>,
    pub(super) ends: Vec<End>,
    /// Whether an address has tied it to the device of its one end.
    pub(super) attached: bool,
    /// Whether it has a channel of its own, on which its calls wait for their outcome.
    pub(super) synchronous: bool,
    /// The `responder_resources` and `initiator_depth` that a connection request asked for.
    pub(super) requested_depths: (u8, u8),
    /// Whether connecting failed here, after which the peer's reaction is no news.
    pub(super) failed: bool,
    /// Whether the event that ends the connection has come, so that no call need wait for it.
    pub(super) disconnected: bool,
    pub(super) memberships: Vec<Membership>,
    /// For a passive endpoint, the queue pair that each request gets.
    pub(super) qp_template: Option<ibv_qp_init_attr>,
    pub(super) path: Option<Box<ibv_sa_path_rec>>,
}

/// Makes the identifier that `visible` describes out of `ends`, which are on `lanes`.
pub(super) fn publish(
    visible: rdma_cm_id,
    channel: Arc<Channel>,
    lanes: &mut Lanes,
    ends: Vec<End>,
) -> Result<Ptr<rdma_cm_id>> {
    let state = State { channel, ends: ends.clone(), ..State::default() };
    let id =
        Object::publish(visible, Identifier { acks: Arc::default(), state: Mutex::new(state) });
    for end in ends {
        lanes.lane(end.adapter)?.ids.insert(end.id, id);
    }
    Ok(id)
}

/// Destroys ends, unless they went with their channel.
fn discard(lanes: &mut Lanes, ends: impl IntoIterator<Item = End>) -> Result<()> {
    for end in ends {
        if let Ok(lane) = lanes.lane(end.adapter) {
            lane.ids.remove(&end.id);
            end.manager()?.destroy_id(end.id)?;
        }
    }
    Ok(())
}

impl Id {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn whereabouts(&self) -> (Arc<Channel>, Vec<End>) {
        let state = self.state();
        (state.channel.clone(), state.ends.clone())
    }

    /// The ends on all devices that it may still use.
    pub(super) fn ends(&self) -> Result<Vec<End>> {
        let (channel, ends) = self.whereabouts();
        if lock(&channel).lanes.is_empty() { Err(channel::destroyed()) } else { Ok(ends) }
    }

    /// Its end, or the first one, whose device then refuses whatever needs an address.
    pub(super) fn end(&self) -> Result<End> {
        Ok(self.ends()?[0])
    }

    /// Gives up the ends on all devices but that of `kept`.
    pub(super) fn narrow(&self, kept: End) -> Result<()> {
        let channel = self.state().channel.clone();
        let mut lanes = lock(&channel);
        let ends = std::mem::replace(&mut self.state().ends, vec![kept]);
        discard(&mut lanes, ends.into_iter().filter(|end| end.adapter.index != kept.adapter.index))
    }

    /// Shows the program the device of `end`, now that an address has chosen it.
    pub(super) fn attach(&self, end: End) -> Result<()> {
        let mut state = self.state();
        if !state.attached {
            let pd = end.adapter.acquire_pd()?;
            state.attached = true;
            self.update(|id| {
                (id.verbs, id.pd, id.port_num) = (end.adapter.context.raw(), pd.raw(), PORT)
            });
        }
        Ok(())
    }

    /// Moves it to `target`, or for null to a new channel of its own.
    pub(super) fn migrate(
        &self,
        source: &mut Lanes,
        target: Ptr<rdma_event_channel>,
    ) -> Result<()> {
        let synchronous = target.present().is_none();
        let target = if synchronous { channel::open()? } else { target };
        let shared = Arc::clone(target.object()?);
        let mut lanes = lock(&shared);
        let mut state = self.state();
        for &end in &state.ends {
            let (from, to) = (source.lane(end.adapter)?, lanes.lane(end.adapter)?);
            end.manager()?.migrate_id(end.id, to.channel.handle)?;
            to.ids.extend(from.ids.remove_entry(&end.id));
        }
        (state.channel, state.synchronous) = (shared.clone(), synchronous);
        self.update(|id| id.channel = target.raw());
        Ok(())
    }

    /// Acknowledges the event that a synchronous call left in `id->event`.
    pub(super) fn release_event(&self) -> Result<()> {
        let held = Ptr::new(self.read(|id| id.event)).present();
        self.update(|id| id.event = std::ptr::null_mut());
        held.map_or(Ok(()), event::acknowledge)
    }
}

pub(super) fn create(
    channel: Ptr<rdma_event_channel>,
    context: *mut c_void,
    ps: u32,
) -> Result<Ptr<rdma_cm_id>> {
    let space = PortSpace::from_raw(ps).ok_or_else(|| match ps {
        RDMA_PS_IB | RDMA_PS_IPOIB => Failure::unsupported("InfiniBand's port spaces"),
        _ => Failure::invalid(format!("ps is {ps:#x}, but must be RDMA_PS_TCP or RDMA_PS_UDP")),
    })?;
    if channel.present().is_none() {
        let own = channel::open()?;
        let id = create(own, context, ps).inspect_err(|_| drop(channel::close(own)))?;
        id.object()?.state().synchronous = true;
        return Ok(id);
    }
    let shared = Arc::clone(channel.object()?);
    let mut lanes = lock(&shared);
    let mut ends = Vec::new();
    let created = lanes.lanes.iter().try_for_each(|lane| {
        ends.push(End {
            adapter: lane.adapter,
            id: lane.adapter.manager()?.create_id(lane.channel.handle, space)?,
        });
        Ok(())
    });
    if created.is_err() || ends.is_empty() {
        discard(&mut lanes, ends)?;
        return Err(created.err().unwrap_or_else(channel::destroyed));
    }
    let qp_type = if space == PortSpace::Udp { QpType::Ud } else { QpType::Rc } as u32;
    let visible = rdma_cm_id { channel: channel.raw(), context, ps, qp_type, ..Default::default() };
    publish(visible, shared.clone(), &mut lanes, ends)
}

/// Frees an identifier whose ends are on `lanes` and that the program has never seen.
pub(super) fn abandon(pointer: Ptr<rdma_cm_id>, lanes: &mut Lanes) -> Result<()> {
    let ends = pointer.object()?.state().ends.clone();
    discard(lanes, ends)?;
    release(pointer)
}

fn release(pointer: Ptr<rdma_cm_id>) -> Result<()> {
    let state = std::mem::take(&mut *pointer.object()?.state());
    if state.attached {
        state.ends[0].adapter.release_pd();
    }
    let channel = Ptr::new(pointer.object()?.read(|id| id.channel));
    // SAFETY: no channel names it any more, and its events are acknowledged.
    unsafe { pointer.free() };
    if state.synchronous { channel::close(channel) } else { Ok(()) }
}

pub(super) fn destroy(pointer: Ptr<rdma_cm_id>) -> Result<()> {
    let id = pointer.object()?;
    let (channel, ends) = id.whereabouts();
    let context = ends[0].adapter.context()?;
    discard(&mut lock(&channel), ends)?;
    id.release_event()?;
    context.settle("destroy_id", &id.acks, "rdma_ack_cm_event");
    release(pointer)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Ptr<rdma_event_channel>,
    id: Ptr<Ptr<rdma_cm_id>>,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    call("create_id", || id.required("id")?.write("id", create(channel, context, ps)?))
        .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: Ptr<rdma_cm_id>) -> c_int {
    call("destroy_id", || destroy(id)).or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Ptr<rdma_cm_id>, target: Ptr<rdma_event_channel>) -> c_int {
    /// Moving is the one place that holds two channels' locks; taking turns rules out a cycle.
    static MOVING: PerProcess<Mutex<()>> = PerProcess::new();
    call("migrate_id", || {
        let id = id.object()?;
        let previous = Ptr::new(id.read(|id| id.channel));
        let (source, was_synchronous) = {
            let state = id.state();
            (state.channel.clone(), state.synchronous)
        };
        if was_synchronous && target.present().is_none() {
            return Err(Failure::invalid(
                "channel is NULL, but the identifier is synchronous already",
            ));
        }
        if target == previous {
            return Ok(());
        }
        {
            let _turn = lock(MOVING.get());
            id.migrate(&mut lock(&source), target)?;
        }
        if was_synchronous {
            id.release_event()?;
            channel::close(previous)?;
        }
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(
    id: Ptr<rdma_cm_id>,
    level: c_int,
    name: c_int,
    value: Ptr<u8>,
    length: usize,
) -> c_int {
    fn sized<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
        let length = value.len();
        value
            .try_into()
            .map_err(|_| Failure::invalid(format!("optlen is {length}, but this option takes {N}")))
    }
    call("set_option", || {
        let value = value.slice("optval", length)?;
        let flag = || sized(value).map(|bytes| c_int::from_ne_bytes(bytes) != 0);
        let option = match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => CmOption::TypeOfService(sized::<1>(value)?[0]),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => CmOption::ReuseAddress(flag()?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => CmOption::Ipv6Only(flag()?),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                CmOption::AckTimeout(sized::<1>(value)?[0])
            }
            _ => {
                return Err(Failure::new(
                    libc::ENOSYS,
                    format!("level {level} has no option {name} on Ethernet"),
                ));
            }
        };
        id.object()?
            .ends()?
            .into_iter()
            .try_for_each(|end| Ok(end.manager()?.set_option(end.id, option)?))
    })
    .or_minus_one()
}
