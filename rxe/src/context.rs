//! The verbs trait on the software device: each method takes the lock and calls the core.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering};

use softrnic_netdev::Host;
use softrnic_verbs::*;

use crate::Device;
use crate::core::{ContextId, Core, EventQueue, Shared};
use crate::driver::Doorbell;
use crate::engine::Engine;
use crate::memory::access::{Fault, Granted};
use crate::memory::check_registration;

pub(crate) struct Context {
    pub(crate) device: Device,
    pub(crate) id: ContextId,
    async_fd: RawFd,
}

impl Context {
    pub(crate) fn open(device: Device) -> Result<Self> {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let id = ContextId(OPENED.fetch_add(1, Ordering::Relaxed));
        let doorbell = Doorbell::new()?;
        let async_fd = doorbell.fd();
        device
            .driver
            .with(|engine| engine.core.shared.contexts.insert(id, EventQueue::new(doorbell)));
        Ok(Self { device, id, async_fd })
    }

    /// Runs a verb, and shows its refusal to the checker.
    pub(crate) fn call<T>(
        &self,
        verb: &'static str,
        run: impl FnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        self.device.driver.with(|engine| engine.checked(verb, run))
    }

    fn on_shared<T>(
        &self,
        verb: &'static str,
        run: impl FnOnce(&mut Shared) -> Result<T>,
    ) -> Result<T> {
        self.call(verb, |engine| run(&mut engine.core.shared))
    }

    fn on_host<T>(
        &self,
        verb: &'static str,
        run: impl FnOnce(&mut Core, &mut dyn Host) -> Result<T>,
    ) -> Result<T> {
        self.call(verb, |engine| run(&mut engine.core, engine.link.host()))
    }

    fn post(
        &self,
        verb: &'static str,
        run: impl FnOnce(&mut Core) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        let mut index = 0;
        let posted = self.call(verb, |engine| {
            self.check_not_inherited()?;
            Ok(run(&mut engine.core).inspect_err(|refusal| index = refusal.index)?)
        });
        posted.map_err(|error| PostError::new(index, error))
    }

    pub(crate) fn check_not_inherited(&self) -> Result<()> {
        if !self.device.is_inherited() {
            return Ok(());
        }
        let message = "this context was inherited through fork and carries no traffic: open the \
                       device again in the child";
        Err(Error::new(libc::EACCES, message))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.device.driver.with(|engine| {
            engine.close_event_channels(self.id);
            if !self.device.is_inherited() {
                engine.core.list_leaks(Some(self.id));
            }
            engine.core.close_context(self.id, engine.link.host());
        });
    }
}

fn bad_device_memory(Fault: Fault) -> Error {
    Error::new(libc::EFAULT, "the buffer for device memory is not accessible")
}

impl Verbs for Context {
    fn name(&self) -> &str {
        &self.device.driver.name
    }

    fn query_device(&self) -> Result<DeviceAttr> {
        self.on_shared("query_device", |shared| Ok(shared.query_device()))
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.on_shared("query_port", |shared| shared.query_port(port))
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.on_shared("query_gid", |shared| shared.query_gid(port, index))
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.on_shared("query_pkey", |shared| shared.query_pkey(port, index))
    }

    fn async_fd(&self) -> RawFd {
        self.async_fd
    }

    fn next_async_event(&self) -> Result<Option<AsyncEvent>> {
        self.on_shared("get_async_event", |shared| {
            Ok(shared.contexts.get_mut(&self.id).and_then(EventQueue::pop))
        })
    }

    fn alloc_pd(&self) -> Result<PdHandle> {
        self.on_shared("alloc_pd", |shared| shared.pds.insert(self.id, ()).map(PdHandle))
    }

    fn dealloc_pd(&self, pd: PdHandle) -> Result<()> {
        self.on_shared("dealloc_pd", |shared| shared.pds.remove(self.id, pd.0))
    }

    unsafe fn reg_mr(&self, pd: PdHandle, range: MemoryRange, access: Access) -> Result<MrInfo> {
        // SAFETY: the caller grants the range until it deregisters, and keys allow writes only
        // with the access that it asked for.
        let memory = unsafe { Granted::new(range.address, range.length) };
        let checked = check_registration(&self.device.driver.profile, range, memory, access);
        self.on_shared("reg_mr", |shared| {
            checked?;
            shared.reg_mr(self.id, pd, (range, memory), access, None)
        })
    }

    unsafe fn rereg_mr(&self, mr: MrHandle, change: &MrChange) -> Result<MrInfo> {
        // SAFETY: as in `reg_mr`.
        let memory = change.range.map(|range| unsafe { Granted::new(range.address, range.length) });
        self.on_shared("rereg_mr", |shared| shared.rereg_mr(self.id, mr, change, memory))
    }

    fn alloc_mr(&self, pd: PdHandle, max_segments: u32) -> Result<MrInfo> {
        self.on_shared("alloc_mr", |shared| shared.alloc_mr(self.id, pd, max_segments))
    }

    fn check_integrity(&self, mr: MrHandle) -> Result<Option<Mismatch>> {
        self.on_shared("check_integrity", |shared| shared.check_integrity(self.id, mr))
    }

    fn dereg_mr(&self, mr: MrHandle) -> Result<()> {
        self.call("dereg_mr", |engine| {
            engine.core.shared.dereg_mr(self.id, mr).map(|()| engine.core.after_dereg_mr(mr))
        })
    }

    fn advise_mr(&self, pd: PdHandle, advice: Advice, ranges: &[Sge]) -> Result<()> {
        self.on_shared("advise_mr", |shared| shared.advise_mr(self.id, pd, advice, ranges))
    }

    fn alloc_mw(&self, pd: PdHandle, window_type: WindowType) -> Result<MwInfo> {
        self.on_shared("alloc_mw", |shared| shared.alloc_mw(self.id, pd, window_type))
    }

    fn dealloc_mw(&self, mw: MwHandle) -> Result<()> {
        self.on_shared("dealloc_mw", |shared| shared.dealloc_mw(self.id, mw))
    }

    fn alloc_dm(&self, length: usize) -> Result<DmHandle> {
        self.on_shared("alloc_dm", |shared| shared.alloc_dm(self.id, length))
    }

    fn free_dm(&self, dm: DmHandle) -> Result<()> {
        self.on_shared("free_dm", |shared| shared.device_memory.remove(self.id, dm.0).map(drop))
    }

    fn write_dm(&self, dm: DmHandle, offset: u64, data: &[u8]) -> Result<()> {
        let range = DmRange { dm, offset, length: data.len() };
        self.on_shared("memcpy_to_dm", |shared| {
            shared.device_memory_to_copy(self.id, range)?.write(data).map_err(bad_device_memory)
        })
    }

    fn read_dm(&self, dm: DmHandle, offset: u64, data: &mut [u8]) -> Result<()> {
        let range = DmRange { dm, offset, length: data.len() };
        self.on_shared("memcpy_from_dm", |shared| {
            shared.device_memory_to_copy(self.id, range)?.read(data).map_err(bad_device_memory)
        })
    }

    fn reg_dm_mr(&self, pd: PdHandle, range: DmRange, access: Access) -> Result<MrInfo> {
        self.on_shared("reg_dm_mr", |shared| shared.reg_dm_mr(self.id, pd, range, access))
    }

    fn create_ah(&self, pd: PdHandle, address: &AddressVector) -> Result<AhHandle> {
        self.on_host("create_ah", |core, host| core.shared.create_ah(self.id, pd, address, host))
    }

    fn destroy_ah(&self, ah: AhHandle) -> Result<()> {
        self.on_shared("destroy_ah", |shared| shared.destroy_ah(self.id, ah))
    }

    fn create_channel(&self) -> Result<NewChannel<ChannelHandle>> {
        self.on_shared("create_comp_channel", |shared| {
            let doorbell = Doorbell::new()?;
            let fd = doorbell.fd();
            let handle = shared.channels.insert(self.id, EventQueue::new(doorbell))?;
            Ok(NewChannel { handle: ChannelHandle(handle), fd })
        })
    }

    fn destroy_channel(&self, channel: ChannelHandle) -> Result<()> {
        self.on_shared("destroy_comp_channel", |shared| {
            shared.channels.remove(self.id, channel.0).map(drop)
        })
    }

    fn next_cq_event(&self, channel: ChannelHandle) -> Result<Option<CqHandle>> {
        self.on_shared("get_cq_event", |shared| {
            Ok(shared.channels.get_mut(self.id, channel.0)?.pop())
        })
    }

    fn create_cq(&self, init: &CqInit) -> Result<CqInfo> {
        self.on_shared("create_cq", |shared| shared.create_cq(self.id, init))
    }

    fn resize_cq(&self, cq: CqHandle, entries: u32) -> Result<u32> {
        self.on_shared("resize_cq", |shared| shared.resize_cq(self.id, cq, entries))
    }

    fn destroy_cq(&self, cq: CqHandle) -> Result<()> {
        self.on_shared("destroy_cq", |shared| shared.destroy_cq(self.id, cq))
    }

    fn poll_cq(&self, cq: CqHandle, completions: &mut [Completion]) -> Result<usize> {
        self.device.driver.poll(
            |engine| !engine.core.shared.cqs.get(self.id, cq.0).is_ok_and(|cq| cq.len() == 0),
            |engine| {
                engine.checked("poll_cq", |engine| engine.core.poll_cq(self.id, cq, completions))
            },
            |polled| *polled == Ok(0),
        )
    }

    fn req_notify_cq(&self, cq: CqHandle, notify: Notify) -> Result<()> {
        self.on_shared("req_notify_cq", |shared| shared.req_notify_cq(self.id, cq, notify))
    }

    fn clock(&self) -> Result<u64> {
        self.on_shared("query_rt_values", |shared| {
            shared.profile.require(Features::TIMESTAMPS, "timestamps")?;
            Ok(shared.now.nanos())
        })
    }

    fn create_qp(&self, pd: PdHandle, init: &QpInit) -> Result<QpInfo> {
        self.on_host("create_qp", |core, host| {
            self.check_not_inherited()?;
            core.create_qp(self.id, pd, init, host)
        })
    }

    fn destroy_qp(&self, qp: Qpn) -> Result<()> {
        self.call("destroy_qp", |engine| engine.core.destroy_qp(self.id, qp))
    }

    fn modify_qp(&self, qp: Qpn, attr: &QpAttr) -> Result<()> {
        self.on_host("modify_qp", |core, host| core.modify_qp(self.id, qp, attr, host))
    }

    fn query_qp(&self, qp: Qpn) -> Result<QpAttr> {
        self.call("query_qp", |engine| engine.core.query_qp(self.id, qp))
    }

    fn query_queue(&self, queue: Queue) -> Result<QueueLevel> {
        self.call("query_queue", |engine| engine.core.query_queue(self.id, queue))
    }

    unsafe fn post_send(&self, qp: Qpn, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        self.post("post_send", |core| unsafe { core.post_send(self.id, qp, requests, false) })
    }

    unsafe fn post_send_all(&self, qp: Qpn, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        self.post("post_send", |core| unsafe { core.post_send(self.id, qp, requests, true) })
    }

    fn post_recv(&self, qp: Qpn, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        self.post("post_recv", |core| core.post_recv(self.id, qp, requests))
    }

    fn create_srq(&self, pd: PdHandle, attr: &SrqAttr) -> Result<SrqHandle> {
        self.on_shared("create_srq", |shared| shared.create_srq(self.id, pd, attr))
    }

    fn destroy_srq(&self, srq: SrqHandle) -> Result<()> {
        self.on_shared("destroy_srq", |shared| shared.destroy_srq(self.id, srq))
    }

    fn modify_srq(&self, srq: SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.on_shared("modify_srq", |shared| shared.modify_srq(self.id, srq, max_wr, limit))
    }

    fn query_srq(&self, srq: SrqHandle) -> Result<SrqAttr> {
        self.on_shared("query_srq", |shared| shared.query_srq(self.id, srq))
    }

    fn post_srq_recv(&self, srq: SrqHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        self.post("post_srq_recv", |core| {
            let srq = core.shared.srqs.get_mut(self.id, srq.0);
            let queue = &mut srq.map_err(|error| PostError::new(0, error))?.queue;
            queue.post(requests, None, &mut core.shared.hooks)
        })
    }

    fn connection_manager(&self) -> Result<&dyn cm::ConnectionManager> {
        Ok(self)
    }

    fn findings(&self) -> Vec<Finding> {
        self.device.driver.with(|engine| engine.core.shared.findings.list())
    }

    fn attach_multicast(&self, qp: Qpn, group: Gid) -> Result<()> {
        self.on_host("attach_mcast", |core, host| core.attach_multicast(self.id, qp, group, host))
    }

    fn detach_multicast(&self, qp: Qpn, group: Gid) -> Result<()> {
        self.on_host("detach_mcast", |core, host| core.detach_multicast(self.id, qp, group, host))
    }
}
