//! Which of the nodes that pass is best. A lower rank is better.

use crate::ledger::Slot;
use crate::rule::Room;
use crate::usage::Usage;
use crate::{Ledger, NodeRecord, NodeState, PodKind, PodRecord, Resources};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ground {
    /// A CPU node for a CPU pod, or a GPU node for a GPU pod.
    Own,
    BeyondReserve,
    LentReserve,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// The node has a `PreferNoSchedule` taint that the pod does not tolerate.
    shunned: bool,
    ground: Ground,
    /// Fewest first: whole nodes stay free for large jobs, and backfill goes where few GPU pods can come.
    pub(crate) free_gpus: i64,
    tie_break: i64,
}

/// What a node has to spare: all that its rank depends on, but for soft taints.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slack {
    free_gpus: i64,
    /// Without a policy, the CPU that is not requested.
    cpu_headroom: i64,
    cpu_reserve_per_gpu: i64,
    /// The headroom that evictable pods leave, on a node with a policy.
    beyond_reserve: Option<Resources>,
}

impl Slack {
    /// `None` where it would depend on the pod that asks: on its tolerations, or on whom it yields to.
    pub(crate) fn for_any_pod(node: &NodeState) -> Option<Self> {
        let is_settled = node.incoming().chain(node.nominated()).next().is_none();
        let record = node.record().filter(|record| is_settled && !record.has_soft_taint)?;
        Some(Self::beside(record, node, node.usage()))
    }

    fn beside(record: &NodeRecord, node: &NodeState, usage: Usage) -> Self {
        let room = node.room().map(|room| Room { usage, ..room });
        let headroom = room.map(|room| room.headroom());
        Self {
            free_gpus: record.free_gpus(&usage),
            cpu_headroom: headroom.unwrap_or(record.allocatable - usage.requested).cpu,
            cpu_reserve_per_gpu: room.map_or(0, |room| room.policy.reserve_per_gpu.cpu),
            beyond_reserve: headroom.map(|headroom| headroom - usage.evictable),
        }
    }

    #[inline]
    fn rank(&self, pod: &PodRecord) -> Rank {
        let reserve = Resources { cpu: self.cpu_reserve_per_gpu, memory: 0 };
        let (charge, taken_gpus) = (pod.charge(reserve), pod.gpus.min(self.free_gpus));
        let free_gpus = self.free_gpus - taken_gpus;
        let (ground, tie_break) = match self.beyond_reserve.filter(|_| pod.kind != PodKind::Gpu) {
            None => {
                let beyond_own_reserve = (charge - reserve.times(taken_gpus)).cpu;
                (Ground::Own, self.cpu_headroom.saturating_sub(beyond_own_reserve))
            }
            Some(beyond_reserve) => {
                let fits = charge.fits_in(beyond_reserve);
                let ground = if fits { Ground::BeyondReserve } else { Ground::LentReserve };
                let spare = (beyond_reserve - charge).cpu;
                // Where a GPU pod can still come, spare room saves an eviction. Elsewhere, pack.
                (ground, if free_gpus > 0 { spare.saturating_neg() } else { spare })
            }
        };
        Rank { shunned: false, ground, free_gpus, tie_break }
    }
}

pub fn rank(pod: &PodRecord, record: &NodeRecord, node: &NodeState) -> Rank {
    rank_beside(pod, record, node, node.expected_usage(pod))
}

/// The same, from the ledger's compact table where that has the node. `None` for an unknown one.
#[inline]
pub(crate) fn rank_at(ledger: &Ledger, pod: &PodRecord, slot: Slot) -> Option<Rank> {
    match ledger.slack(slot) {
        Some(slack) => Some(slack.rank(pod)),
        None => ledger.node_at(slot).and_then(|node| Some(rank(pod, node.record()?, node))),
    }
}

/// The rank of a node that holds `others`.
pub(crate) fn rank_beside(
    pod: &PodRecord,
    record: &NodeRecord,
    node: &NodeState,
    others: Usage,
) -> Rank {
    let tolerated = |taint| pod.constraints.as_ref().is_some_and(|own| own.tolerates(taint));
    let shunned =
        record.has_soft_taint && record.taints.iter().any(|t| t.is_soft() && !tolerated(t));
    Rank { shunned, ..Slack::beside(record, node, others).rank(pod) }
}
