//! The limits, features and habits of the NIC that a device imitates.

use softrnic_verbs::{DeviceAttr, Features};

/// What a device reports and enforces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Limits and features. The device fills in its identity and transport.
    pub device: DeviceAttr,
    /// The longest message, in bytes.
    pub max_msg_size: u32,
    /// Fill the undefined fields of failed completions with garbage.
    pub garbage_in_errors: bool,
    /// Use legal but unusual timing: late send completions and late binds.
    pub unusual_timing: bool,
    /// Place data out of order in regions that allow relaxed ordering.
    pub relaxed_placement: bool,
    /// On iWARP, a Read's local buffer needs remote write access.
    pub read_sink_needs_remote_write: bool,
}

impl Default for Profile {
    /// A ConnectX-5's limits, with every feature and the protocol's longest message.
    fn default() -> Self {
        let mut device = DeviceAttr::default();
        device.features = Features::all();
        device.max_mr_size = u64::MAX;
        device.max_qp = 262_144;
        device.max_qp_wr = 32_768;
        device.max_sge = 30;
        device.max_sge_rd = 30;
        device.max_inline_data = 828;
        device.max_cq = 16_777_216;
        device.max_cqe = 4_194_303;
        device.max_mr = 16_777_216;
        device.max_mw = 16_777_216;
        device.max_pd = 8_388_608;
        device.max_ah = 2_147_483_647;
        device.max_qp_rd_atom = 16;
        device.max_qp_init_rd_atom = 16;
        device.max_srq = 8_388_608;
        device.max_srq_wr = 32_767;
        device.max_srq_sge = 31;
        device.max_mcast_grp = 8192;
        device.max_mcast_qp_attach = 240;
        device.max_fast_reg_segments = 65_536;
        device.max_dm_size = 131_072;
        Self {
            device,
            max_msg_size: 1 << 31,
            garbage_in_errors: false,
            unusual_timing: false,
            relaxed_placement: false,
            read_sink_needs_remote_write: false,
        }
    }
}
