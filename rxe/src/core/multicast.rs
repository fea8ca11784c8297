//! Which UD queue pairs receive which multicast groups.

use std::net::IpAddr;

use rustc_hash::FxHashMap;
use softrnic_netdev::Host;
use softrnic_verbs::{Error, Gid, QpType, Qpn, Result};

use super::{ContextId, Core, exhausted};

pub(crate) type Groups = FxHashMap<IpAddr, Vec<Qpn>>;

/// The IP group that `gid` stands for, if it is a multicast GID.
pub(super) fn group_address(gid: Gid) -> Option<IpAddr> {
    // Linux also spells an IPv4 group as ff0e::ffff:a.b.c.d.
    let mut mapped = gid;
    if gid.0[..2] == [0xff, 0x0e] {
        mapped.0[..2].fill(0);
    }
    [mapped.ip(), gid.ip()].into_iter().find(IpAddr::is_multicast)
}

impl Core {
    fn check_membership(&mut self, owner: ContextId, qpn: Qpn, gid: Gid) -> Result<IpAddr> {
        let qp_type = self.qp_mut(owner, qpn)?.0.qp.qp_type;
        if qp_type != QpType::Ud {
            return Err(Error::invalid(format!("QP {qpn} is {qp_type}, but multicast needs UD")));
        }
        group_address(gid).ok_or_else(|| {
            Error::invalid(format!("gid is {gid}, but must be in ff00::/8 or ::ffff:224.0.0.0/100"))
        })
    }

    pub(crate) fn attach_multicast(
        &mut self,
        owner: ContextId,
        qpn: Qpn,
        gid: Gid,
        host: &mut dyn Host,
    ) -> Result<()> {
        let group = self.check_membership(owner, qpn, gid)?;
        let limits = &self.shared.profile.device;
        if limits.max_mcast_grp == 0 {
            return Err(Error::unsupported("multicast"));
        }
        match self.groups.get_mut(&group) {
            Some(members) if members.contains(&qpn) => {}
            Some(members) if members.len() >= limits.max_mcast_qp_attach as usize => {
                let limit = limits.max_mcast_qp_attach;
                return Err(exhausted("place in the group", "max_mcast_qp_attach", limit));
            }
            Some(members) => members.push(qpn),
            None => {
                if self.groups.len() >= limits.max_mcast_grp as usize {
                    return Err(exhausted(
                        "multicast group",
                        "max_mcast_grp",
                        limits.max_mcast_grp,
                    ));
                }
                host.join(group)?;
                self.groups.insert(group, vec![qpn]);
            }
        }
        Ok(())
    }

    pub(crate) fn detach_multicast(
        &mut self,
        owner: ContextId,
        qpn: Qpn,
        gid: Gid,
        host: &mut dyn Host,
    ) -> Result<()> {
        let group = self.check_membership(owner, qpn, gid)?;
        let Some(members) = self.groups.get_mut(&group).filter(|members| members.contains(&qpn))
        else {
            return Err(Error::invalid(format!("QP {qpn} is not attached to group {gid}")));
        };
        members.retain(|&member| member != qpn);
        if members.is_empty() {
            self.groups.remove(&group);
            host.leave(group);
        }
        Ok(())
    }

    pub(super) fn detach_everywhere(&mut self, qps: &[Qpn], host: &mut dyn Host) {
        self.groups.retain(|&group, members| {
            members.retain(|member| !qps.contains(member));
            if members.is_empty() {
                host.leave(group);
            }
            !members.is_empty()
        });
    }
}
