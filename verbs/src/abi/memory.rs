//! Domains, regions, windows and device memory.

use std::ffi::{c_int, c_void};

use super::ibv_context;

c_constants! {
    IBV_ACCESS_OPTIONAL_RANGE: u32 = 0x3ff0_0000;
    IBV_REREG_MR_CHANGE_TRANSLATION: c_int = 1;
    IBV_REREG_MR_CHANGE_PD: c_int = 2;
    IBV_REREG_MR_CHANGE_ACCESS: c_int = 4;
    IBV_REREG_MR_FLAGS_SUPPORTED: c_int = 7;
    IBV_REREG_MR_ERR_INPUT: c_int = -1;
    IBV_REREG_MR_ERR_CMD: c_int = -4;
    IBV_ADVISE_MR_FLAG_FLUSH: u32 = 1;
    IBV_DM_MASK_HANDLE: u32 = 1;
    IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS: u32 = 1;
    IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT: u32 = 2;
}

c_types! {
    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }

    struct ibv_td_init_attr {
        comp_mask: u32,
    }

    struct ibv_td {
        context: *mut ibv_context,
    }

    struct ibv_parent_domain_init_attr {
        pd: *mut ibv_pd,
        td: *mut ibv_td,
        comp_mask: u32,
        alloc: usize,
        free: usize,
        pd_context: *mut c_void,
    }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
        handle: u32,
        mw_type as "type": u32,
    }

    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }

    struct ibv_mw_bind {
        wr_id: u64,
        send_flags: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_alloc_dm_attr {
        length: usize,
        log_align_req: u32,
        comp_mask: u32,
    }

    struct ibv_dm {
        context: *mut ibv_context,
        memcpy_to_dm: Option<unsafe extern "C" fn(*mut ibv_dm, u64, *const c_void, usize) -> c_int>,
        memcpy_from_dm: Option<unsafe extern "C" fn(*mut c_void, *mut ibv_dm, u64, usize) -> c_int>,
        comp_mask: u32,
        handle: u32,
    }

    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    }
}
