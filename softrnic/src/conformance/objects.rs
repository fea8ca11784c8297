//! The device's description, its limits, and the lifetimes of its objects.

use libc::{EBUSY, EINVAL};

use super::check::*;
use super::rig::*;
use crate::verbs::{CqInit, QpInit};
use crate::{Access, AddressVector, Features, QpCaps, QpOptions, QpType};

cases![
    the_port_is_described,
    tables_end_where_they_say,
    queues_are_as_large_as_asked,
    the_advertised_limits_can_be_had,
    completion_queue_limits_are_enforced,
    queue_pair_limits_are_enforced,
    absent_queue_pair_types_are_refused,
    queue_pair_numbers_are_distinct,
    a_domain_in_use_is_busy,
    a_completion_queue_in_use_is_busy,
    a_channel_in_use_is_busy,
    stale_handles_are_refused,
];

fn the_port_is_described(rig: &Rig) -> Checked {
    ensure!(rig.port.active, "port 1 is not active");
    ensure!(rig.port.active_mtu <= rig.port.max_mtu, "the active MTU is above the largest");
    ensure!(rig.port.max_msg_size > 0, "no message fits");
    ensure!(rig.limits.node_guid != 0, "the device has no GUID");
    ensure!(!rig.device.gids()?.is_empty(), "the GID table is empty");
    refused(rig.verbs().query_port(0), EINVAL)?;
    refused(rig.verbs().query_port(rig.limits.port_count + 1), EINVAL)
}

fn tables_end_where_they_say(rig: &Rig) -> Checked {
    rig.verbs().query_gid(1, rig.port.gid_table_len - 1)?;
    refused(rig.verbs().query_gid(1, rig.port.gid_table_len), EINVAL)?;
    refused(rig.device.pkey(rig.port.pkey_table_len), EINVAL)?;
    if !rig.is_iwarp() {
        ensure_eq!(rig.device.pkey(0)? | 0x8000, 0xffff);
    }
    Ok(())
}

fn queues_are_as_large_as_asked(rig: &Rig) -> Checked {
    for depth in [1, 5, 100] {
        ensure!(rig.device.create_cq(depth)?.capacity() >= depth, "the CQ is below {depth}");
        let caps = rig.pd.create_qp(&QpOptions::default().depth(depth).sges(3).inline(40))?.caps();
        ensure!(caps.max_send_wr.min(caps.max_recv_wr) >= depth, "{caps:?} for depth {depth}");
        ensure!(caps.max_send_sge.min(caps.max_recv_sge) >= 3, "{caps:?} for 3 entries");
        ensure!(caps.max_inline_data >= 40, "{caps:?} for 40 inline bytes");
    }
    Ok(())
}

/// Each alone: hardware trades them against each other.
fn the_advertised_limits_can_be_had(rig: &Rig) -> Checked {
    let cq = rig.device.create_cq(1)?;
    let mut deep = QpCaps::new(1, 1);
    deep.max_recv_wr = rig.limits.max_qp_wr;
    rig.pd.create_qp(&QpOptions::default().cq(&cq).caps(deep))?;
    rig.pd.create_qp(&QpOptions::default().caps(QpCaps::new(1, rig.limits.max_sge)))?;
    rig.pd.create_qp(&QpOptions::default().depth(1).inline(rig.limits.max_inline_data))?;
    Ok(())
}

fn completion_queue_limits_are_enforced(rig: &Rig) -> Checked {
    refused(rig.device.create_cq(0), EINVAL)?;
    refused(rig.device.create_cq(rig.limits.max_cqe + 1), EINVAL)?;
    let mut init = CqInit::new(1);
    init.vector = rig.limits.comp_vectors;
    refused(rig.verbs().create_cq(&init), EINVAL)
}

fn queue_pair_limits_are_enforced(rig: &Rig) -> Checked {
    let cq = rig.device.create_cq(1)?;
    let over = |field: &str, change: &dyn Fn(&mut QpCaps)| {
        let mut caps = QpCaps::new(1, 1);
        change(&mut caps);
        during(field, || {
            refused(rig.pd.create_qp(&QpOptions::default().cq(&cq).caps(caps)), EINVAL)
        })
    };
    over("max_send_wr", &|caps| caps.max_send_wr = rig.limits.max_qp_wr + 1)?;
    over("max_recv_wr", &|caps| caps.max_recv_wr = rig.limits.max_qp_wr + 1)?;
    // mlx5 finds room for a few entries more than it advertises.
    over("max_send_sge", &|caps| caps.max_send_sge = rig.limits.max_sge * 4)?;
    over("max_recv_sge", &|caps| caps.max_recv_sge = rig.limits.max_sge * 4)?;
    over("max_inline_data", &|caps| caps.max_inline_data = 1 << 20)
}

fn absent_queue_pair_types_are_refused(rig: &Rig) -> Checked {
    need(rig.is_iwarp(), "iWARP")?;
    for (qp_type, feature) in [(QpType::Uc, Features::UC), (QpType::Ud, Features::UD)] {
        ensure!(!rig.has(feature), "iWARP has no {qp_type}");
        refused(rig.pd.create_reset_qp(&QpOptions::new(qp_type)), libc::EOPNOTSUPP)?;
    }
    Ok(())
}

fn queue_pair_numbers_are_distinct(rig: &Rig) -> Checked {
    let options = QpOptions::default().depth(1).cq(&rig.device.create_cq(1)?);
    let qps = (0..50).map(|_| rig.pd.create_reset_qp(&options)).collect::<Result<Vec<_>, _>>()?;
    let numbers: std::collections::HashSet<_> = qps.iter().map(|qp| qp.qpn().get()).collect();
    ensure_eq!(numbers.len(), qps.len());
    ensure!(rig.is_iwarp() || numbers.iter().all(|&n| n > 1), "QP 0 or 1 was given out");
    Ok(())
}

fn a_domain_in_use_is_busy(rig: &Rig) -> Checked {
    let pd = rig.device.alloc_pd()?;
    let busy = |user: &str| during(user, || refused(rig.verbs().dealloc_pd(pd.handle()), EBUSY));
    pd.region(8).map(|_region| busy("region"))??;
    pd.create_qp(&QpOptions::default()).map(|_qp| busy("queue pair"))??;
    if rig.limits.max_srq > 0 {
        pd.create_srq(1, 1).map(|_srq| busy("shared receive queue"))??;
    }
    if rig.has(Features::WINDOW_TYPE_2) {
        pd.alloc_window(crate::WindowType::Type2).map(|_window| busy("window"))??;
    }
    if rig.has(Features::UD) {
        let (index, entry) = rig.device.gid()?;
        let mut address = AddressVector::new(index, entry.gid);
        address.dlid = rig.port.lid;
        pd.create_ah(&address).map(|_ah| busy("address handle"))??;
    }
    Ok(rig.verbs().dealloc_pd(pd.handle())?)
}

fn a_completion_queue_in_use_is_busy(rig: &Rig) -> Checked {
    let (verbs, init) = (rig.verbs(), CqInit::new(4));
    let (sends, receives) = (verbs.create_cq(&init)?.handle, verbs.create_cq(&init)?.handle);
    let mut init = QpInit::new(QpType::Rc, sends, QpCaps::new(1, 1));
    init.recv_cq = receives;
    let qp = verbs.create_qp(rig.pd.handle(), &init)?;
    refused(verbs.destroy_cq(sends), EBUSY)?;
    refused(verbs.destroy_cq(receives), EBUSY)?;
    verbs.destroy_qp(qp.qpn)?;
    verbs.destroy_cq(sends)?;
    Ok(verbs.destroy_cq(receives)?)
}

fn a_channel_in_use_is_busy(rig: &Rig) -> Checked {
    let channel = rig.device.create_channel()?;
    let cq = channel.create_cq(1)?;
    refused(rig.verbs().destroy_channel(channel.handle()), EBUSY)?;
    drop(cq);
    Ok(rig.verbs().destroy_channel(channel.handle())?)
}

fn stale_handles_are_refused(rig: &Rig) -> Checked {
    let (verbs, live_cq) = (rig.verbs(), rig.device.create_cq(1)?);
    let qpn = rig.pd.create_qp(&QpOptions::default())?.qpn();
    let region = rig.pd.register(8, Access::empty())?.handle();
    let cq = rig.device.create_cq(1)?.handle();
    let pd = rig.device.alloc_pd()?.handle();
    let channel = rig.device.create_channel()?.handle();

    refused(verbs.destroy_qp(qpn), EINVAL)?;
    refused(verbs.query_qp(qpn), EINVAL)?;
    refused(verbs.post_recv(qpn, &[crate::verbs::RecvWr { wr_id: 0, sges: &[] }]), EINVAL)?;
    refused(verbs.dereg_mr(region), EINVAL)?;
    refused(verbs.destroy_cq(cq), EINVAL)?;
    refused(verbs.poll_cq(cq, &mut [Default::default()]), EINVAL)?;
    refused(verbs.dealloc_pd(pd), EINVAL)?;
    refused(verbs.destroy_channel(channel), EINVAL)?;
    let init = |cq| QpInit::new(QpType::Rc, cq, QpCaps::new(1, 1));
    refused(verbs.create_qp(pd, &init(live_cq.handle())), EINVAL)?;
    refused(verbs.create_qp(rig.pd.handle(), &init(cq)), EINVAL)
}
