//! Completions and their queues.

use crate::{ChannelHandle, CqHandle, Key, Qpn};

c_enum! {
    /// How a request ended.
    #[derive(Default)]
    Status {
        /// It did what was asked.
        #[default]
        Success = 0, "SUCCESS";
        /// The message is too long for the buffer or the transport.
        LocalLength = 1, "LOC_LEN_ERR";
        /// The request does not suit the queue pair.
        LocalQpOperation = 2, "LOC_QP_OP_ERR";
        /// Reliable datagram only.
        LocalEecOperation = 3, "LOC_EEC_OP_ERR";
        /// A local entry is outside what its key grants.
        LocalProtection = 4, "LOC_PROT_ERR";
        /// The queue pair was in error before the request's turn.
        Flushed = 5, "WR_FLUSH_ERR";
        /// A bind, fast registration or invalidation was not allowed.
        WindowBind = 6, "MW_BIND_ERR";
        /// The peer's answer does not fit the request.
        BadResponse = 7, "BAD_RESP_ERR";
        /// The peer's Write with immediate data was not allowed.
        LocalAccess = 8, "LOC_ACCESS_ERR";
        /// The peer found the request invalid.
        RemoteInvalidRequest = 9, "REM_INV_REQ_ERR";
        /// The peer's key does not grant the access.
        RemoteAccess = 10, "REM_ACCESS_ERR";
        /// The peer could not carry the request out.
        RemoteOperation = 11, "REM_OP_ERR";
        /// The peer never answered.
        RetryExceeded = 12, "RETRY_EXC_ERR";
        /// The peer never had a receive posted.
        RnrRetryExceeded = 13, "RNR_RETRY_EXC_ERR";
        /// Reliable datagram only.
        LocalRddViolation = 14, "LOC_RDD_VIOL_ERR";
        /// Reliable datagram only.
        RemoteInvalidRdRequest = 15, "REM_INV_RD_REQ_ERR";
        /// The peer abandoned the operation.
        RemoteAborted = 16, "REM_ABORT_ERR";
        /// Reliable datagram only.
        InvalidEecn = 17, "INV_EECN_ERR";
        /// Reliable datagram only.
        InvalidEecState = 18, "INV_EEC_STATE_ERR";
        /// The device has failed.
        Fatal = 19, "FATAL_ERR";
        /// The response took too long.
        ResponseTimeout = 20, "RESP_TIMEOUT_ERR";
        /// Any other error.
        General = 21, "GENERAL_ERR";
    }
}

c_enum! {
    /// What a completed request did.
    #[derive(Default)]
    WcOpcode {
        /// Any Send.
        #[default]
        Send = 0, "SEND";
        /// Any Write.
        Write = 1, "RDMA_WRITE";
        /// A Read.
        Read = 2, "RDMA_READ";
        /// A compare-and-swap.
        CompareSwap = 3, "COMP_SWAP";
        /// A fetch-and-add.
        FetchAdd = 4, "FETCH_ADD";
        /// A window bind.
        Bind = 5, "BIND_MW";
        /// A local invalidation.
        LocalInvalidate = 6, "LOCAL_INV";
        /// A flush.
        Flush = 8, "FLUSH";
        /// An atomic write.
        AtomicWrite = 9, "ATOMIC_WRITE";
        /// A fast registration, which C has no number for.
        FastRegister = 127, "REG_MR";
        /// A receive, used by a Send.
        Receive = 128, "RECV";
        /// A receive, used by a Write with immediate data.
        ReceiveWrite = 129, "RECV_RDMA_WITH_IMM";
    }
}

/// The outcome of one request. After an error only `wr_id`, `status`, `qpn` and `vendor_error`
/// are defined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The request's own number.
    pub wr_id: u64,
    /// How it ended.
    pub status: Status,
    /// What it did.
    pub opcode: WcOpcode,
    /// The device's own detail about an error.
    pub vendor_error: u32,
    /// The bytes received or read. On UD this includes the 40 bytes of the GRH.
    pub byte_len: u32,
    /// The sender's immediate data, as a number in host order.
    pub immediate: Option<u32>,
    /// The key that the sender invalidated.
    pub invalidated: Option<Key>,
    /// The local queue pair.
    pub qpn: Qpn,
    /// The queue pair that sent a datagram.
    pub source_qpn: Qpn,
    /// Whether the buffer starts with a valid GRH.
    pub has_grh: bool,
    /// Whether that GRH is an IPv4 header, in the last 20 of its 40 bytes.
    pub grh_is_ipv4: bool,
    /// When it completed, on the [device's clock](crate::Verbs::clock).
    pub timestamp: u64,
}

/// What a completion queue is created with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqInit {
    /// The least number of entries.
    pub entries: u32,
    /// Where its events go.
    pub channel: Option<ChannelHandle>,
    /// Which completion vector serves it.
    pub vector: u32,
    /// Whether an overrun overwrites the oldest entry instead of being an error.
    pub ignore_overrun: bool,
}

impl CqInit {
    /// A queue of at least `entries`, with no channel.
    pub fn new(entries: u32) -> Self {
        Self { entries, ..Self::default() }
    }
}

/// A new completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqInfo {
    /// Its name in later calls.
    pub handle: CqHandle,
    /// How many entries it holds.
    pub entries: u32,
}

impl CqInfo {
    /// For providers.
    pub fn new(handle: CqHandle, entries: u32) -> Self {
        Self { handle, entries }
    }
}

/// Which completion raises a queue's next event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    /// One that its sender marked solicited, or one that failed.
    Solicited,
    /// Any.
    Next,
}
