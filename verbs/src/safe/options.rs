//! The settings of a queue pair.

use super::{CompletionQueue, SharedReceiveQueue};
use crate::{Access, Mtu, Psn, QpCaps, QpType};

/// How a queue pair is made and connected. The default is RC with queues of 64.
#[derive(Clone, Debug)]
#[must_use]
pub struct QpOptions {
    pub(super) qp_type: QpType,
    pub(super) caps: QpCaps,
    pub(super) signal_all: bool,
    pub(super) integrity: bool,
    pub(super) send_cq: Option<CompletionQueue>,
    pub(super) recv_cq: Option<CompletionQueue>,
    pub(super) srq: Option<SharedReceiveQueue>,
    pub(super) access: Option<Access>,
    pub(super) qkey: u32,
    pub(super) mtu: Option<Mtu>,
    pub(super) psn: Option<Psn>,
    pub(super) ack_timeout: u8,
    pub(super) retry_count: u8,
    pub(super) rnr_retry: u8,
    pub(super) rnr_timer: u8,
    pub(super) read_depth: Option<u8>,
}

impl Default for QpOptions {
    fn default() -> Self {
        Self::new(QpType::Rc)
    }
}

impl QpOptions {
    /// The defaults, for a queue pair of this type.
    pub fn new(qp_type: QpType) -> Self {
        Self {
            qp_type,
            caps: QpCaps { max_inline_data: 64, ..QpCaps::new(64, 4) },
            signal_all: false,
            integrity: false,
            send_cq: None,
            recv_cq: None,
            srq: None,
            access: None,
            qkey: 0x1111_1111,
            mtu: None,
            psn: None,
            ack_timeout: 16,
            retry_count: 7,
            rnr_retry: 7,
            rnr_timer: 12,
            read_depth: None,
        }
    }

    /// All the queues' sizes at once.
    pub fn caps(self, caps: QpCaps) -> Self {
        Self { caps, ..self }
    }

    /// Requests in each queue. Default: 64.
    pub fn depth(mut self, depth: u32) -> Self {
        (self.caps.max_send_wr, self.caps.max_recv_wr) = (depth, depth);
        self
    }

    /// Scatter/gather entries in each request. Default: 4.
    pub fn sges(mut self, sges: u32) -> Self {
        (self.caps.max_send_sge, self.caps.max_recv_sge) = (sges, sges);
        self
    }

    /// Bytes of inline data in a request. Default: 64.
    pub fn inline(mut self, bytes: u32) -> Self {
        self.caps.max_inline_data = bytes;
        self
    }

    /// Has unsignaled requests complete too.
    pub fn signal_all(self) -> Self {
        Self { signal_all: true, ..self }
    }

    /// Allows [`Request::protect`](super::Request::protect).
    pub fn integrity(self) -> Self {
        Self { integrity: true, ..self }
    }

    /// Where sends complete. Default: a new queue.
    pub fn send_cq(self, cq: &CompletionQueue) -> Self {
        Self { send_cq: Some(cq.clone()), ..self }
    }

    /// Where receives complete. Default: a new queue.
    pub fn recv_cq(self, cq: &CompletionQueue) -> Self {
        Self { recv_cq: Some(cq.clone()), ..self }
    }

    /// Where both sends and receives complete.
    pub fn cq(self, cq: &CompletionQueue) -> Self {
        self.send_cq(cq).recv_cq(cq)
    }

    /// Takes receives from `srq`.
    pub fn srq(self, srq: &SharedReceiveQueue) -> Self {
        Self { srq: Some(srq.clone()), ..self }
    }

    /// What peers may do, unless the connection manager decides. Default: Write, Read, atomics and
    /// flush, as far as the device has them.
    pub fn access(self, access: Access) -> Self {
        Self { access: Some(access), ..self }
    }

    /// The key that datagrams must carry. Default: 0x11111111.
    pub fn qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }

    /// The largest path MTU, unless the connection manager decides. Default: the port's.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// The first PSN sent, unless the connection manager decides. Default: the QP's number.
    pub fn psn(self, psn: Psn) -> Self {
        Self { psn: Some(psn), ..self }
    }

    /// As [`QpAttr::timeout`](crate::QpAttr::timeout). Default: 16, which is 268 ms.
    pub fn ack_timeout(self, ack_timeout: u8) -> Self {
        Self { ack_timeout, ..self }
    }

    /// As [`QpAttr::retry_count`](crate::QpAttr::retry_count). Default: 7.
    pub fn retry_count(self, retry_count: u8) -> Self {
        Self { retry_count, ..self }
    }

    /// As [`QpAttr::rnr_retry`](crate::QpAttr::rnr_retry). Default: 7, for ever.
    pub fn rnr_retry(self, rnr_retry: u8) -> Self {
        Self { rnr_retry, ..self }
    }

    /// As [`QpAttr::min_rnr_timer`](crate::QpAttr::min_rnr_timer). Default: 12, which is 0.64 ms.
    pub fn rnr_timer(self, rnr_timer: u8) -> Self {
        Self { rnr_timer, ..self }
    }

    /// Reads and atomics at once, in each direction. Default: the device's limit, up to 16.
    pub fn read_depth(self, read_depth: u8) -> Self {
        Self { read_depth: Some(read_depth), ..self }
    }
}
