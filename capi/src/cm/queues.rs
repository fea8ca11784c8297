//! The queues that librdmacm creates and moves on an identifier's behalf.

use std::ffi::c_int;
use std::ptr::null_mut;

use softrnic_verbs::abi::*;
use softrnic_verbs::{QpAttr, QpState, QpType};

use super::call;
use super::id::{End, Id};
use crate::boundary::{Failure, Ptr, Result};
use crate::verbs::cq::{ibv_create_cq, ibv_destroy_cq};
use crate::verbs::events::{ibv_create_comp_channel, ibv_destroy_comp_channel};
use crate::verbs::qp::{create_qp_ex, ibv_destroy_qp};
use crate::verbs::srq::{create_srq_ex, ibv_destroy_srq};

/// The fields of an identifier that hold one of its completion queues and that queue's channel.
type Side = fn(&mut rdma_cm_id) -> (&mut *mut ibv_cq, &mut *mut ibv_comp_channel);
const SEND: Side = |id| (&mut id.send_cq, &mut id.send_cq_channel);
const RECEIVE: Side = |id| (&mut id.recv_cq, &mut id.recv_cq_channel);

/// The result of a verb that returns an errno.
fn done(errno: c_int) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(Failure::answer(errno)) }
}

impl Id {
    pub(super) fn qp(&self) -> Option<Ptr<ibv_qp>> {
        Ptr::new(self.read(|id| id.qp)).present()
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.read(|id| id.qp_type) == QpType::Ud as u32
    }

    /// Takes the queue pair, if there is one, to `state` with the manager's attributes, adjusted.
    pub(super) fn move_qp(
        &self,
        end: End,
        state: QpState,
        adjust: impl FnOnce(&mut QpAttr),
    ) -> Result<()> {
        let Some(qp) = self.qp() else { return Ok(()) };
        let mut attr = end.manager()?.qp_attr(end.id, state)?;
        adjust(&mut attr);
        end.adapter.context()?.modify_qp(qp.object()?, &attr)
    }

    /// Takes the queue pair, if there is one, to the error state, which every state allows.
    pub(super) fn stop_qp(&self) {
        let context = Ptr::new(self.read(|id| id.verbs));
        if let (Ok(context), Some(Ok(qp))) = (context.object(), self.qp().map(Ptr::object)) {
            let _ = context.modify_qp(qp, &QpAttr::to(QpState::Error));
        }
    }

    fn device(&self) -> Result<Ptr<ibv_context>> {
        Ptr::new(self.read(|id| id.verbs)).present().ok_or_else(|| {
            Failure::invalid(
                "the identifier has no device yet: bind it to an address or resolve one",
            )
        })
    }

    /// `given`, or else a new completion queue with a channel, kept on this `side`.
    fn cq_or_new(
        &self,
        pointer: Ptr<rdma_cm_id>,
        side: Side,
        given: *mut ibv_cq,
        depth: u32,
    ) -> Result<*mut ibv_cq> {
        if !given.is_null() {
            return Ok(given);
        }
        let channel = ibv_create_comp_channel(self.device()?).created()?;
        self.update(|id| *side(id).1 = channel.raw());
        let entries = depth.max(1).try_into().unwrap_or(c_int::MAX);
        let cq =
            ibv_create_cq(self.device()?, entries, pointer.raw().cast(), channel, 0).created()?;
        self.update(|id| *side(id).0 = cq.raw());
        Ok(cq.raw())
    }

    /// Destroys the queue pair and the completion queues that were made for it.
    pub(super) fn destroy_qp(&self) -> Result<()> {
        if let Some(qp) = self.qp() {
            done(ibv_destroy_qp(qp))?;
            self.update(|id| id.qp = null_mut());
        }
        for side in [SEND, RECEIVE] {
            let (mut cq, mut channel) = (null_mut(), null_mut());
            self.update(|id| {
                (cq, channel) = (std::mem::take(side(id).0), std::mem::take(side(id).1))
            });
            Ptr::new(cq).present().map_or(Ok(()), |cq| done(ibv_destroy_cq(cq)))?;
            Ptr::new(channel)
                .present()
                .map_or(Ok(()), |channel| done(ibv_destroy_comp_channel(channel)))?;
        }
        Ok(())
    }

    pub(super) fn destroy_srq(&self) -> Result<()> {
        if let Some(srq) = Ptr::new(self.read(|id| id.srq)).present() {
            done(ibv_destroy_srq(srq))?;
            self.update(|id| id.srq = null_mut());
        }
        Ok(())
    }
}

/// Gives the identifier a queue pair, and fills in what `attr` left open.
fn create_extended_qp(pointer: Ptr<rdma_cm_id>, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
    let id = pointer.object()?;
    let (device, end) = (id.device()?, id.end()?);
    if id.qp().is_some() {
        return Err(Failure::invalid("the identifier has a QP already"));
    }
    if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attr.pd.is_null() {
        attr.comp_mask |= IBV_QP_INIT_ATTR_PD;
        attr.pd = id.read(|id| id.pd);
    }
    if attr.srq.is_null() {
        attr.srq = id.read(|id| id.srq);
    }
    let mut filled = *attr;
    let mut build = || {
        filled.send_cq = id.cq_or_new(pointer, SEND, filled.send_cq, filled.cap.max_send_wr)?;
        filled.recv_cq = id.cq_or_new(pointer, RECEIVE, filled.recv_cq, filled.cap.max_recv_wr)?;
        let qp = create_qp_ex(device, Ptr::new(&mut filled)).created()?;
        id.update(|id| id.qp = qp.raw());
        let states = if id.is_datagram() {
            &[QpState::Init, QpState::Rtr, QpState::Rts][..]
        } else {
            &[QpState::Init]
        };
        states.iter().try_for_each(|&state| id.move_qp(end, state, |_| ()))
    };
    build().inspect_err(|_| drop(id.destroy_qp()))?;
    *attr = filled;
    id.update(|id| id.pd = attr.pd);
    Ok(())
}

pub(super) fn create_qp(
    id: Ptr<rdma_cm_id>,
    pd: *mut ibv_pd,
    attr: &mut ibv_qp_init_attr,
) -> Result<()> {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
    let mut extended = ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    create_extended_qp(id, &mut extended)?;
    // The queues made here are not written back, so that `attr` can serve another identifier.
    attr.cap = extended.cap;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp(
    id: Ptr<rdma_cm_id>,
    pd: Ptr<ibv_pd>,
    attr: Ptr<ibv_qp_init_attr>,
) -> c_int {
    call("create_qp", || attr.update("qp_init_attr", |attr| create_qp(id, pd.raw(), attr))?)
        .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: Ptr<rdma_cm_id>, attr: Ptr<ibv_qp_init_attr_ex>) -> c_int {
    call("create_qp", || attr.update("qp_init_attr", |attr| create_extended_qp(id, attr))?)
        .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_qp(id: Ptr<rdma_cm_id>) {
    call("destroy_qp", || id.object()?.destroy_qp()).or_nothing();
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: Ptr<rdma_cm_id>,
    attr: Ptr<ibv_qp_attr>,
    mask: Ptr<c_int>,
) -> c_int {
    call("qp_attr", || {
        let end = id.object()?.end()?;
        let wanted = attr.get("qp_attr")?.masked(IBV_QP_STATE).map_err(Failure::Library)?;
        let found = end.manager()?.qp_attr(end.id, wanted.state.unwrap_or_default())?;
        let (found, found_mask) = ibv_qp_attr::with_mask(&found);
        mask.write("qp_attr_mask", found_mask)?;
        attr.write_sized("qp_attr", &found, std::mem::offset_of!(ibv_qp_attr, rate_limit))
    })
    .or_minus_one()
}

fn create_srq(id: &Id, attr: &mut ibv_srq_init_attr_ex) -> Result<()> {
    if !id.read(|id| id.srq).is_null() {
        return Err(Failure::invalid("the identifier has a shared receive queue already"));
    }
    if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd.is_null() {
        attr.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        attr.pd = id.read(|id| id.pd);
    }
    let srq = create_srq_ex(id.device()?, Ptr::new(attr)).created()?;
    id.update(|id| (id.srq, id.pd) = (srq.raw(), attr.pd));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq(
    id: Ptr<rdma_cm_id>,
    pd: Ptr<ibv_pd>,
    init: Ptr<ibv_srq_init_attr>,
) -> c_int {
    call("create_srq", || {
        let ibv_srq_init_attr { srq_context, attr } = *init.get("attr")?;
        let comp_mask = IBV_SRQ_INIT_ATTR_PD;
        let mut extended = ibv_srq_init_attr_ex {
            srq_context,
            attr,
            comp_mask,
            pd: pd.raw(),
            ..Default::default()
        };
        create_srq(id.object()?, &mut extended)?;
        init.update("attr", |init| init.attr = extended.attr)
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq_ex(id: Ptr<rdma_cm_id>, attr: Ptr<ibv_srq_init_attr_ex>) -> c_int {
    call("create_srq", || attr.update("attr", |attr| create_srq(id.object()?, attr))?)
        .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_srq(id: Ptr<rdma_cm_id>) {
    call("destroy_srq", || id.object()?.destroy_srq()).or_nothing();
}
