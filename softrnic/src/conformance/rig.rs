//! What every case starts with.

use super::check::*;
use crate::{
    Access, AsyncEvent, Completion, Device, DeviceAttr, EventKind, Features, PortAttr,
    ProtectionDomain, QpOptions, QpState, QpType, QueuePair, Region, Request, Status, Subject,
    Transport,
};

/// What a region needs to be the target of Writes and Reads.
pub(super) const READ_WRITE: Access =
    Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_READ);

pub(super) struct Rig {
    pub(super) device: Device,
    pub(super) limits: DeviceAttr,
    pub(super) port: PortAttr,
    pub(super) pd: ProtectionDomain,
}

impl Rig {
    pub(super) fn new(device: Device) -> Checked<Self> {
        Ok(Self { limits: device.query()?, port: device.port()?, pd: device.alloc_pd()?, device })
    }

    pub(super) fn verbs(&self) -> &dyn crate::verbs::Verbs {
        self.device.verbs().as_ref()
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.limits.transport == Transport::Iwarp
    }

    pub(super) fn has(&self, features: Features) -> bool {
        self.limits.features.contains(features)
    }

    pub(super) fn need(&self, features: Features) -> Checked {
        let missing = features - self.limits.features;
        let names: Vec<_> = missing.iter_names().map(|(name, _)| name).collect();
        need(missing.is_empty(), &names.join(" and "))
    }

    pub(super) fn need_infiniband(&self) -> Checked {
        need(!self.is_iwarp(), "InfiniBand's transport")
    }

    /// The QP types that the device has.
    pub(super) fn types(&self) -> impl Iterator<Item = QpType> {
        [(QpType::Rc, Features::empty()), (QpType::Uc, Features::UC), (QpType::Ud, Features::UD)]
            .into_iter()
            .filter_map(|(qp_type, feature)| self.has(feature).then_some(qp_type))
    }

    #[track_caller]
    pub(super) fn pair(&self) -> Checked<(QueuePair, QueuePair)> {
        self.pair_with(&QpOptions::default())
    }

    #[track_caller]
    pub(super) fn pair_with(&self, options: &QpOptions) -> Checked<(QueuePair, QueuePair)> {
        self.pair_of(options, options)
    }

    #[track_caller]
    pub(super) fn pair_of(&self, a: &QpOptions, b: &QpOptions) -> Checked<(QueuePair, QueuePair)> {
        let (a, b) = (self.pd.create_qp(a)?, self.pd.create_qp(b)?);
        a.pair_with(&b)?;
        Ok((a, b))
    }

    /// A region of zeros that allows everything.
    #[track_caller]
    pub(super) fn blank(&self, length: usize) -> Checked<Region> {
        Ok(self.pd.region(length)?)
    }

    /// A region that allows everything, and the pattern that it holds.
    #[track_caller]
    pub(super) fn filled(&self, length: usize) -> Checked<(Region, Vec<u8>)> {
        let data = pattern(length);
        Ok((self.pd.region_from(&data)?, data))
    }

    /// Waits for an event, passing over others.
    #[track_caller]
    pub(super) fn event(&self, kind: EventKind, subject: Subject) -> Checked {
        let mut others = Vec::new();
        while others.len() < 1000 {
            match self.device.wait_event(PATIENCE) {
                Ok(event) if event == (AsyncEvent { kind, subject }) => return Ok(()),
                Ok(event) => others.push(event.kind),
                Err(_) => break,
            }
        }
        Err(failure(format_args!("no {kind} event, only {others:?}")))
    }

    /// No event of `kind` may come.
    #[track_caller]
    pub(super) fn no_event(&self, kind: EventKind) -> Checked {
        let wanted = || Ok(self.device.poll_event()?.filter(|event| event.kind == kind));
        nothing(self.device.wait_for("event", QUIET, wanted))
    }

    /// The responder must refuse `request`, which ends the connection.
    #[track_caller]
    pub(super) fn rejected(&self, qp: &QueuePair, request: Request, status: Status) -> Checked {
        qp.post(request)?;
        if self.is_iwarp() {
            // A Send or Write completes when TCP has it, which may be before the Terminate.
            qp.send_cq().wait(PATIENCE)?;
        } else {
            completes(qp.send_cq(), status)?;
        }
        reaches(qp, QpState::Error)
    }
}

/// Posts `request`, which must succeed.
#[track_caller]
pub(super) fn run(qp: &QueuePair, request: Request) -> Checked<Completion> {
    qp.post(request)?;
    sent(qp)
}

/// Posts `request`, which must end in `status`.
#[track_caller]
pub(super) fn fails(qp: &QueuePair, request: Request, status: Status) -> Checked {
    qp.post(request)?;
    completes(qp.send_cq(), status).map(drop)
}

/// Passes an empty Send from `a` to `b`. It shows that the pair works, and that earlier Writes are
/// placed, which on UC and iWARP their own completions do not.
#[track_caller]
pub(super) fn ping(a: &QueuePair, b: &QueuePair) -> Checked {
    b.post_recv(0, [])?;
    run(a, Request::send([]))?;
    received(b).map(drop)
}

/// Bytes that are never zero, differ with `length`, and do not repeat at any packet size.
pub(super) fn pattern(length: usize) -> Vec<u8> {
    const PRIME_PERIOD: usize = 8191;
    let mut state = length as u32;
    let period: Vec<u8> = std::iter::repeat_with(|| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        ((state >> 24) as u8).max(1)
    })
    .take(length.min(PRIME_PERIOD))
    .collect();
    let mut data = period.repeat(length.div_ceil(PRIME_PERIOD));
    data.truncate(length);
    data
}
