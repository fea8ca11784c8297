//! Creating, resetting and destroying queue pairs.

use softrnic_netdev::{BLOCK_SIZE, Host};
use softrnic_verbs::{
    Error, Features, PdHandle, QpCaps, QpInfo, QpInit, QpState, QpType, Qpn, Result, Subject,
};

use super::{Qp, QueuePair, Receives, Settings, Transport};
use crate::core::{ContextId, Core, Shared, exhausted, unknown, within};
use crate::queues::{ReceiveQueue, SendQueue};

/// The QP numbers that this process has claimed.
#[derive(Default)]
pub(crate) struct QpNumbers {
    blocks: Vec<u16>,
    /// Numbers are handed out in a circle, so that a dead QP's packets miss the next one.
    cursor: usize,
}

impl QpNumbers {
    fn allocate(
        &mut self,
        in_use: usize,
        is_free: impl Fn(Qpn) -> bool,
        host: &mut dyn Host,
    ) -> Result<Qpn> {
        let block_size = BLOCK_SIZE as usize;
        // Keeping a share free keeps the search short.
        if in_use >= self.blocks.len() * block_size * 7 / 8 {
            self.blocks.push(host.claim_block()?);
        }
        loop {
            let place = self.cursor % (self.blocks.len() * block_size);
            self.cursor = place + 1;
            let block = u32::from(self.blocks[place / block_size]);
            let qpn = Qpn::new(block * BLOCK_SIZE + (place % block_size) as u32);
            if is_free(qpn) {
                return Ok(qpn);
            }
        }
    }
}

/// The sizes that a QP gets: exactly those asked for, since hardware promises no more.
fn granted_caps(shared: &Shared, init: &QpInit) -> Result<QpCaps> {
    let (limits, mut caps) = (&shared.profile.device, init.caps);
    within("cap.max_send_wr", caps.max_send_wr, 0..=limits.max_qp_wr)?;
    within("cap.max_send_sge", caps.max_send_sge, 0..=limits.max_sge)?;
    within("cap.max_inline_data", caps.max_inline_data, 0..=limits.max_inline_data)?;
    caps.max_send_sge = caps.max_send_sge.max(1);
    if init.srq.is_some() {
        (caps.max_recv_wr, caps.max_recv_sge) = (0, 0);
    } else {
        within("cap.max_recv_wr", caps.max_recv_wr, 0..=limits.max_qp_wr)?;
        within("cap.max_recv_sge", caps.max_recv_sge, 0..=limits.max_sge)?;
        caps.max_recv_sge = caps.max_recv_sge.max(1);
    }
    Ok(caps)
}

impl Core {
    /// The QP that a program's number names, and the rest of the device beside it.
    pub(crate) fn qp_mut(
        &mut self,
        owner: ContextId,
        qpn: Qpn,
    ) -> Result<(&mut QueuePair, &mut Shared)> {
        match self.qps.get_mut(&qpn) {
            Some(pair) if pair.qp.owner == owner => Ok((pair, &mut self.shared)),
            _ => Err(unknown("queue pair", qpn)),
        }
    }

    pub(crate) fn create_qp(
        &mut self,
        owner: ContextId,
        pd: PdHandle,
        init: &QpInit,
        host: &mut dyn Host,
    ) -> Result<QpInfo> {
        let shared = &mut self.shared;
        match init.qp_type {
            QpType::Uc => shared.profile.require(Features::UC, "UC queue pairs")?,
            QpType::Ud => shared.profile.require(Features::UD, "UD queue pairs")?,
            _ => {}
        }
        if init.integrity {
            shared.profile.require(Features::INTEGRITY, "integrity")?;
        }
        shared.pds.get(owner, pd.0)?;
        shared.cqs.get(owner, init.send_cq.0)?;
        shared.cqs.get(owner, init.recv_cq.0)?;
        if let Some(srq) = init.srq {
            shared.srqs.get(owner, srq.0)?;
        }
        let caps = granted_caps(shared, init)?;
        if self.qps.len() >= shared.profile.device.max_qp as usize {
            return Err(exhausted("queue pair", "max_qp", shared.profile.device.max_qp));
        }
        let qpn = self.qp_numbers.allocate(self.qps.len(), |n| !self.qps.contains_key(&n), host)?;
        let mut qp = Qp {
            qpn,
            owner,
            pd,
            qp_type: init.qp_type,
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            caps,
            signal_all: init.signal_all,
            integrity: init.integrity,
            state: QpState::Reset,
            settings: Settings::default(),
            sq: SendQueue::default(),
            rq: init.srq.map_or_else(|| own_receives(pd, caps), Receives::Shared),
            receiving: None,
            unpolled: 0,
            is_scheduled: false,
            timer: None,
        };
        if shared.is_iwarp() {
            crate::iwarp::make_idle(&mut qp);
        }
        shared.pds.add_user(pd.0);
        shared.cqs.add_user(init.send_cq.0);
        shared.cqs.add_user(init.recv_cq.0);
        if let Some(srq) = init.srq {
            shared.srqs.add_user(srq.0);
        }
        self.qps.insert(
            qpn,
            Box::new(QueuePair { qp, transport: Transport::new(shared, init.qp_type) }),
        );
        Ok(QpInfo::new(qpn, caps))
    }

    pub(crate) fn destroy_qp(&mut self, owner: ContextId, qpn: Qpn) -> Result<()> {
        let group = self.groups.iter().find(|(_, members)| members.contains(&qpn));
        let group = group.map(|(&group, _)| group);
        let (pair, shared) = self.qp_mut(owner, qpn)?;
        if let Some(group) = group {
            let message = format!("QP {qpn} is still attached to group {group}: detach it first");
            return Err(Error::new(libc::EBUSY, message));
        }
        pair.reset(shared);
        let qp = &pair.qp;
        shared.forget_events(owner, Subject::Qp(qpn));
        shared.pds.remove_user(qp.pd.0);
        shared.cqs.remove_user(qp.send_cq.0);
        shared.cqs.remove_user(qp.recv_cq.0);
        if let Receives::Shared(srq) = qp.rq {
            shared.srqs.remove_user(srq.0);
        }
        self.qps.remove(&qpn);
        Ok(())
    }
}

fn own_receives(pd: PdHandle, caps: QpCaps) -> Receives {
    Receives::Own(ReceiveQueue::new(pd, caps.max_recv_wr, caps.max_recv_sge))
}

impl QueuePair {
    /// Makes the QP as new. Its requests and unpolled completions vanish.
    pub(super) fn reset(&mut self, shared: &mut Shared) {
        self.stop_transport(shared);
        let qp = &mut self.qp;
        if shared.hooks.is_active {
            shared.after_reset(qp.qpn);
        }
        let mut receives_in_use = usize::from(qp.receiving.take().is_some());
        if std::mem::take(&mut qp.unpolled) > 0 {
            for cq in [qp.send_cq, qp.recv_cq] {
                receives_in_use +=
                    shared.cqs.get_mut(qp.owner, cq.0).map_or(0, |cq| cq.purge(qp.qpn));
            }
        }
        match qp.rq {
            Receives::Own(_) => qp.rq = own_receives(qp.pd, qp.caps),
            Receives::Shared(srq) => {
                (0..receives_in_use).for_each(|_| shared.free_srq_slot(qp.owner, srq));
            }
        }
        qp.state = QpState::Reset;
        qp.settings = Settings::default();
        qp.sq = SendQueue::default();
        self.transport = Transport::new(shared, qp.qp_type);
    }
}
