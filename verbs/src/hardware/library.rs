//! The functions of libibverbs and librdmacm, and how they report failure.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::RawFd;
use std::sync::OnceLock;

use libc::sockaddr;

use crate::abi::*;
use crate::{Error, Result};

/// Declares a library's table of functions, which is loaded once and stays loaded.
macro_rules! library {
    ($table:ident, $file:literal, $packages:literal;
     $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: libloading::Library,
        }

        impl $table {
            pub(super) fn get() -> Result<&'static Self> {
                static LOADED: OnceLock<Result<$table>> = OnceLock::new();
                LOADED.get_or_init(|| Self::load($file)).as_ref().map_err(Error::clone)
            }

            fn load(file: &str) -> Result<Self> {
                let absent = |error| Error::new(libc::ENOSYS, format!(
                    "hardware needs {file} of rdma-core 32 or later (Debian: {}): {error}",
                    $packages
                ));
                // SAFETY: this is the system's library, and the types are those of its header.
                unsafe {
                    let library = libloading::Library::new(file).map_err(absent)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes()).map_err(absent)?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

library! {
    Ibverbs, "libibverbs.so.1", "libibverbs1 and ibverbs-providers";
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    ibv_rereg_mr(*mut ibv_mr, c_int, *mut ibv_pd, *mut c_void, usize, u32) -> c_int;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
    ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
}

library! {
    Rdmacm, "librdmacm.so.1", "librdmacm1";
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    rdma_establish(*mut rdma_cm_id) -> c_int;
    rdma_notify(*mut rdma_cm_id, u32) -> c_int;
    rdma_disconnect(*mut rdma_cm_id) -> c_int;
    rdma_join_multicast_ex(*mut rdma_cm_id, *mut rdma_cm_join_mc_attr_ex, *mut c_void) -> c_int;
    rdma_leave_multicast(*mut rdma_cm_id, *const sockaddr) -> c_int;
}

pub(super) fn failure(call: &str, errno: i32) -> Error {
    Error::new(errno, format!("{call}: {}", io::Error::from_raw_os_error(errno)))
}

/// The failure that `errno` holds. Some providers fail without setting it.
pub(super) fn last_failure(call: &str) -> Error {
    let errno = io::Error::last_os_error().raw_os_error().filter(|&errno| errno != 0);
    failure(call, errno.unwrap_or(libc::EIO))
}

/// For calls that return zero, an errno of either sign, or -1 with `errno` set.
pub(super) fn status(call: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(last_failure(call)),
        errno => Err(failure(call, errno.saturating_abs())),
    }
}

/// For calls that fetch an event from a descriptor that does not block: whether there was one.
pub(super) fn fetched(call: &str, code: c_int) -> Result<bool> {
    match status(call, code) {
        Err(error) if error.errno() == libc::EAGAIN => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// For calls that return null with `errno` set.
pub(super) fn created<T>(call: &str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(last_failure(call)) } else { Ok(object) }
}

/// Sizes beyond C's range are beyond every device's too, which then refuses them.
pub(super) fn to_int(value: impl TryInto<c_int>) -> c_int {
    value.try_into().unwrap_or(c_int::MAX)
}

pub(super) fn set_nonblocking(fd: RawFd) -> Result<()> {
    // SAFETY: these commands take no pointer, and change only how the descriptor waits.
    let code = unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
    };
    status("fcntl", code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_library_is_named_with_its_packages() {
        let error = Ibverbs::load("libabsent.so.1").err().unwrap();
        assert_eq!(error.errno(), libc::ENOSYS);
        let message = error.to_string();
        assert!(message.contains("libabsent.so.1") && message.contains("libibverbs1"), "{message}");
    }
}
