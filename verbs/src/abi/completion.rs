//! Completions, their queues and their channels.

use std::ffi::{c_int, c_void};

use super::{ibv_context, ibv_pd};
use crate::{Completion, Key, Qpn, Status, WcOpcode};

c_constants! {
    IBV_WC_GRH: u32 = 1 << 0;
    IBV_WC_WITH_IMM: u32 = 1 << 1;
    IBV_WC_WITH_INV: u32 = 1 << 3;
    IBV_WC_STANDARD_FLAGS: u64 = 0x7f;
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: u64 = 1 << 7;
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK: u64 = 1 << 11;
    IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1;
    IBV_CQ_INIT_ATTR_MASK_PD: u32 = 2;
    IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1;
    IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN: u32 = 2;
}

// On RoCE, ConnectX cards report a datagram's kind of packet in `sl`, and UCX relies on that.
const SL_ROCE_IPV6: u8 = 0x9;
const SL_ROCE_IPV4: u8 = 0xa;

/// Reads one field of an extended queue's current completion.
pub type ReadFn<T> = unsafe extern "C" fn(*mut ibv_cq_ex) -> T;

c_types! {
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    struct ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        next_poll: Option<ReadFn<c_int>>,
        end_poll: Option<ReadFn<()>>,
        read_opcode: Option<ReadFn<u32>>,
        read_vendor_err: Option<ReadFn<u32>>,
        read_byte_len: Option<ReadFn<u32>>,
        read_imm_data: Option<ReadFn<u32>>,
        read_qp_num: Option<ReadFn<u32>>,
        read_src_qp: Option<ReadFn<u32>>,
        read_wc_flags: Option<ReadFn<u32>>,
        read_slid: Option<ReadFn<u32>>,
        read_sl: Option<ReadFn<u8>>,
        read_dlid_path_bits: Option<ReadFn<u8>>,
        read_completion_ts: Option<ReadFn<u64>>,
        read_cvlan: Option<ReadFn<u16>>,
        read_flow_tag: Option<ReadFn<u32>>,
        read_tm_info: usize,
        read_completion_wallclock_ns: Option<ReadFn<u64>>,
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }
}

impl From<&Completion> for ibv_wc {
    #[inline]
    fn from(completion: &Completion) -> Self {
        // One field holds immediate data in network order, or an invalidated key in host order.
        let (imm_data, flag) = match (completion.immediate, completion.invalidated) {
            (Some(immediate), _) => (immediate.to_be(), IBV_WC_WITH_IMM),
            (None, Some(key)) => (key.0, IBV_WC_WITH_INV),
            (None, None) => (0, 0),
        };
        Self {
            wr_id: completion.wr_id,
            status: completion.status as u32,
            opcode: completion.opcode as u32,
            vendor_err: completion.vendor_error,
            byte_len: completion.byte_len,
            imm_data,
            qp_num: completion.qpn.get(),
            src_qp: completion.source_qpn.get(),
            wc_flags: flag | if completion.has_grh { IBV_WC_GRH } else { 0 },
            sl: match (completion.has_grh, completion.grh_is_ipv4) {
                (true, true) => SL_ROCE_IPV4,
                (true, false) => SL_ROCE_IPV6,
                (false, _) => 0,
            },
            ..Self::default()
        }
    }
}

impl From<&ibv_wc> for Completion {
    #[inline]
    fn from(wc: &ibv_wc) -> Self {
        let has = |flag| wc.wc_flags & flag != 0;
        Self {
            wr_id: wc.wr_id,
            status: Status::from_raw(wc.status).unwrap_or(Status::General),
            opcode: WcOpcode::from_raw(wc.opcode).unwrap_or_default(),
            vendor_error: wc.vendor_err,
            byte_len: wc.byte_len,
            immediate: has(IBV_WC_WITH_IMM).then_some(u32::from_be(wc.imm_data)),
            invalidated: has(IBV_WC_WITH_INV).then_some(Key(wc.imm_data)),
            qpn: Qpn::new(wc.qp_num),
            source_qpn: Qpn::new(wc.src_qp),
            has_grh: has(IBV_WC_GRH),
            grh_is_ipv4: has(IBV_WC_GRH) && wc.slid == 0 && wc.sl == SL_ROCE_IPV4,
            ..Self::default()
        }
    }
}
