//! The rule: which pods a GPU node takes.

use jiff::Timestamp;

use crate::crd::Mode;
use crate::labels::Labels;
use crate::refusal::{Reason, Refusal};
use crate::usage::Usage;
use crate::{Ledger, NodeRecord, NodeState, PodKind, PodRecord, Policy, Resource, Resources};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pass {
    Outright,
    /// A GPU pod that may take the reserve here if no node passes it outright: it outranks the GPU
    /// pods that used the reserve up, or has waited for `waiveReserveAfter`.
    LastChoice,
}

pub type Verdict = Result<Pass, Refusal>;

/// The rule's arithmetic for one GPU node, under one policy, holding one set of pods.
#[derive(Clone, Copy, Debug)]
pub struct Room<'a> {
    pub node: &'a NodeRecord,
    pub policy: &'a Policy,
    pub usage: Usage,
}

impl Room<'_> {
    pub fn free_gpus(&self) -> i64 {
        self.node.free_gpus(&self.usage)
    }

    /// What is kept for the free GPUs.
    pub fn reserve(&self) -> Resources {
        self.policy.reserve_per_gpu.times(self.free_gpus())
    }

    /// What firm pods leave of the node.
    pub fn unclaimed(&self) -> Resources {
        self.node.allocatable - self.usage.firm(self.policy.reserve_per_gpu)
    }

    /// Negative where firm pods have eaten into the reserve.
    pub fn headroom(&self) -> Resources {
        self.unclaimed() - self.reserve()
    }

    /// The limit on backfill that applies now.
    pub fn limit(&self) -> Resources {
        let busy = self.usage.gpus > 0;
        let caps = if busy { &self.policy.limit_while_gpus_busy } else { &self.policy.limit };
        caps.of(self.node.allocatable)
    }

    /// What evictable pods get together.
    pub fn evictable_allowance(&self) -> Resources {
        let kept = if self.policy.lend_reserve { Resources::ZERO } else { self.reserve() };
        ((self.limit() - self.usage.protected).min(self.unclaimed()) - kept).max(Resources::ZERO)
    }

    /// Each bound on the pod's charge, with the reason for refusing a pod that exceeds it.
    fn bounds(&self, pod: &PodRecord) -> [(Reason, Resources); 3] {
        let (node, policy, usage) = (self.node, self.policy, &self.usage);
        if pod.kind == PodKind::Evictable {
            return [
                (Reason::BackfillLimit, self.limit() - usage.backfill()),
                (Reason::NoIdleRoom, self.unclaimed() - usage.evictable),
                (Reason::GpuReserve, self.evictable_allowance() - usage.evictable),
            ];
        }
        // `headroom after >= min(0, headroom before)`, solved for the charge.
        let own_reserve = policy.reserve_per_gpu.times(pod.gpus.min(self.free_gpus()));
        let firm = (Reason::GpuReserve, self.headroom().max(Resources::ZERO) + own_reserve);
        if pod.kind == PodKind::Gpu {
            return [(Reason::AboveMaxPerGpu, policy.max_per_gpu.times(pod.gpus)), firm, firm];
        }
        let limit = policy
            .limit
            .of(node.allocatable)
            .min(policy.limit_while_gpus_busy.of(node.allocatable));
        let every_reserve = policy.reserve_per_gpu.times(node.gpu_capacity);
        let beyond_every_reserve = node.allocatable - usage.protected - usage.other - every_reserve;
        [
            (Reason::GpuReserve, beyond_every_reserve),
            firm,
            (Reason::BackfillLimit, limit - usage.protected),
        ]
    }

    /// The largest charge that passes, for a pod of this kind with this many GPUs.
    pub fn largest_charge(&self, pod: &PodRecord) -> Resources {
        let [(_, first), (_, second), (_, third)] = self.bounds(pod);
        first.min(second).min(third).max(Resources::ZERO)
    }

    fn check(&self, pod: &PodRecord) -> Result<(), Refusal> {
        let charge = pod.charge(self.policy.reserve_per_gpu);
        self.bounds(pod).into_iter().try_for_each(|(reason, bound)| {
            // A pod that requests nothing is not hungry, whatever it is charged.
            reason.unless_fits(
                if reason == Reason::AboveMaxPerGpu { pod.request } else { charge },
                bound,
            )
        })
    }

    /// Whether `drainWhenGpusIdleFor` has run out.
    pub fn is_idle_too_long(&self, now: Timestamp) -> bool {
        let idle = self.node.gpus_idle_since.zip(self.policy.drain_when_gpus_idle_for);
        self.usage.gpus == 0 && idle.is_some_and(|(since, most)| now.duration_since(since) >= most)
    }
}

/// Picks out the pods that a judgement should treat as gone.
pub type Gone<'a> = Option<&'a dyn Fn(&PodRecord) -> bool>;

/// A pod that is looking for a node.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    pub pod: &'a PodRecord,
    pub now: Timestamp,
    ledger: &'a Ledger,
    namespace: Option<&'a Labels>,
}

impl<'a> Applicant<'a> {
    pub fn new(ledger: &'a Ledger, pod: &'a PodRecord, now: Timestamp) -> Self {
        Self { pod, now, ledger, namespace: ledger.namespace(&pod.namespace) }
    }

    /// Applies the rule. Whether the pod fits at all is kube-scheduler's question.
    pub fn judge(&self, node: &NodeState) -> Verdict {
        self.judge_without(node, None)
    }

    pub fn judge_without(&self, node: &NodeState, gone: Gone) -> Verdict {
        let record = node.record().ok_or(Reason::UnknownNode)?;
        if !record.is_gpu_node || self.pod.kind == PodKind::Other {
            return Ok(Pass::Outright);
        }
        match (self.pod.kind, node.room()) {
            (PodKind::Gpu, Some(room)) if room.policy.mode == Mode::Enforce => {
                self.judge_gpu_pod(node, room, gone)
            }
            (PodKind::Gpu, _) => Ok(Pass::Outright),
            (_, None) => Err(Reason::NoPolicy.into()),
            (_, Some(room)) => {
                self.check_backfill_is_welcome(node, &room)?;
                self.check_in_any_order(node, room, gone).map(|()| Pass::Outright)
            }
        }
    }

    fn judge_gpu_pod(&self, node: &NodeState, room: Room, gone: Gone) -> Verdict {
        let refusal = match self.check_in_any_order(node, room, gone) {
            Ok(()) => return Ok(Pass::Outright),
            Err(refusal) if refusal.reason != Reason::GpuReserve => return Err(refusal),
            Err(refusal) => refusal,
        };
        let waited = self.now.duration_since(self.pod.created);
        let gone_or_outranked = |other: &PodRecord| {
            (other.kind == PodKind::Gpu && other.priority < self.pod.priority)
                || gone.is_some_and(|gone| gone(other))
        };
        let passes = room.policy.waive_reserve_after.is_some_and(|most| waited >= most)
            || self.check_in_any_order(node, room, Some(&gone_or_outranked)).is_ok();
        if passes { Ok(Pass::LastChoice) } else { Err(refusal) }
    }

    fn check_backfill_is_welcome(&self, node: &NodeState, room: &Room) -> Result<(), Refusal> {
        let (pod, policy) = (self.pod, room.policy);
        Reason::NotEnforcing.unless(policy.mode == Mode::Enforce)?;
        // A namespace that the watch has not brought yet must not pass as one with no labels.
        let open_to_all = policy.namespace_selector == Default::default();
        let selected =
            || self.namespace.is_some_and(|labels| policy.namespace_selector.matches(labels));
        Reason::NamespaceNotAllowed.unless(open_to_all || selected())?;
        Reason::NoRequests.unless(pod.request.cpu > 0 && pod.request.memory > 0)?;
        if pod.kind == PodKind::Protected {
            Reason::ProtectedNotAllowed.unless(policy.allow_protected)?;
            Reason::NoHealthyGpu.unless(room.node.gpus > 0)?;
        }
        Reason::NodePressure.unless(room.node.pressure.is_none())?;
        Reason::DrainingIdleNode.unless(!room.is_idle_too_long(self.now))?;
        Reason::HeldForGpuPod.unless(self.ledger.held_for(room.node, self.now).next().is_none())?;
        // kube-scheduler keeps a nominated pod's room only from pods that do not outrank it.
        let overtakes = node
            .nominated()
            .any(|other| other.kind == PodKind::Gpu && other.priority < pod.priority);
        Reason::HeldForGpuPod.unless(
            !overtakes
                || (node.expected_usage(pod).requested + pod.request)
                    .fits_in(room.node.allocatable),
        )
    }

    /// Pods that are on their way may arrive before this one, after it or never, so the rule must
    /// hold with none of them, with all, and with just those that take more than their reserve.
    fn check_in_any_order(&self, node: &NodeState, room: Room, gone: Gone) -> Result<(), Refusal> {
        let settled = match gone {
            None => room.usage,
            Some(gone) => node.pods().filter(|pod| gone(pod)).fold(room.usage, Usage::without),
        };
        Room { usage: settled, ..room }.check(self.pod)?;
        if node.on_the_way(self.pod).next().is_none() {
            return Ok(());
        }
        let reserve = room.policy.reserve_per_gpu;
        [None, Some(Resource::Cpu), Some(Resource::Memory)].into_iter().try_for_each(|takers_of| {
            let counted = node.on_the_way(self.pod).filter(|other| {
                !gone.is_some_and(|gone| gone(other))
                    && takers_of
                        .is_none_or(|r| other.charge(reserve)[r] > reserve.times(other.gpus)[r])
            });
            Room { usage: counted.fold(settled, Usage::with), ..room }.check(self.pod)
        })
    }
}
