//! Shared receive queues.

use std::ffi::c_int;

use softrnic_verbs::SrqHandle;
use softrnic_verbs::abi::*;

use super::domain::Uses;
use super::{call, destroy, members};
use crate::boundary::{Acks, Failure, Ptr, check_bits, lock, slot};

members! {
    ibv_srq as "srq": ibv_srq + Srq;
}

pub(crate) struct Srq {
    pub(super) handle: SrqHandle,
    pub(super) acks: Acks,
    _parent_domain: Option<Uses>,
}

pub(super) fn install(table: &mut verbs_context) {
    table.create_srq_ex = slot!(create_srq_ex(_, _));
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(domain: Ptr<ibv_pd>, init: Ptr<ibv_srq_init_attr>) -> Ptr<ibv_srq> {
    call("create_srq", domain, |context, pd| {
        let ibv_srq_init_attr { srq_context, attr } = *init.get("srq_init_attr")?;
        let handle = context.verbs.create_srq(pd.handle, &attr.into())?;
        let got = context
            .verbs
            .query_srq(handle)
            .inspect_err(|_| drop(context.verbs.destroy_srq(handle)))?;
        init.update("srq_init_attr", |init| {
            (init.attr.max_wr, init.attr.max_sge) = (got.max_wr, got.max_sge)
        })?;
        let visible = ibv_srq {
            context: context.pointer().raw(),
            srq_context,
            pd: domain.raw(),
            handle: handle.0,
            ..Default::default()
        };
        let srq = context
            .adopt(visible, Srq { handle, acks: Acks::default(), _parent_domain: pd.hold() });
        lock(&context.subjects).srqs.insert(handle, srq);
        Ok(srq)
    })
    .or_null()
}

pub(crate) extern "C" fn create_srq_ex(
    context: Ptr<ibv_context>,
    init: Ptr<ibv_srq_init_attr_ex>,
) -> Ptr<ibv_srq> {
    call("create_srq", context, |context, _| {
        let ibv_srq_init_attr_ex { comp_mask, srq_type, pd, .. } = *init.get("srq_init_attr_ex")?;
        if comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && srq_type != IBV_SRQT_BASIC {
            return Err(Failure::unsupported("XRC or tag-matching shared receive queues"));
        }
        if comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 {
            return Err(Failure::invalid("comp_mask lacks IBV_SRQ_INIT_ATTR_PD"));
        }
        context.member(pd)?;
        ibv_create_srq(Ptr::new(pd), init.cast()).created()
    })
    .or_null()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Ptr<ibv_srq>, attr: Ptr<ibv_srq_attr>, mask: c_int) -> c_int {
    call("modify_srq", srq, |context, srq| {
        let known = IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT;
        check_bits("srq_attr_mask", mask.cast_unsigned(), known.cast_unsigned(), libc::EINVAL)?;
        let wanted = *attr.get("srq_attr")?;
        let max_wr = (mask & IBV_SRQ_MAX_WR != 0).then_some(wanted.max_wr);
        let limit = (mask & IBV_SRQ_LIMIT != 0).then_some(wanted.srq_limit);
        context.verbs.modify_srq(srq.handle, max_wr, limit)?;
        if max_wr.is_some() {
            let got = context.verbs.query_srq(srq.handle)?;
            attr.update("srq_attr", |attr| attr.max_wr = got.max_wr)?;
        }
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Ptr<ibv_srq>, attr: Ptr<ibv_srq_attr>) -> c_int {
    call("query_srq", srq, |context, srq| {
        attr.write("srq_attr", context.verbs.query_srq(srq.handle)?.into())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_destroy_srq(srq: Ptr<ibv_srq>) -> c_int {
    destroy("destroy_srq", srq, |context, srq| {
        let mut subjects = lock(&context.subjects);
        context.verbs.destroy_srq(srq.handle)?;
        subjects.srqs.remove(&srq.handle);
        drop(subjects);
        context.settle("destroy_srq", &srq.acks, "ibv_ack_async_event");
        Ok(())
    })
    .or_errno()
}
