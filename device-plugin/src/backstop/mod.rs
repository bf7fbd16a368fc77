//! The backstop: it ends backfill before the node runs out of memory, process IDs or disk.

mod disk;
mod keeper;
mod memory;
mod own_weight;
mod pids;
mod quota_brake;
#[cfg(test)]
mod tests;
mod victims;

use std::sync::Arc;

use gpu_backfill_policy::PodRecord;
pub use keeper::{Keeper, Pass};
pub use memory::MemoryState;
pub use own_weight::OwnPod;
use tokio::sync::mpsc::UnboundedSender;

use crate::{machine::Mounts, shortage::Ending};

/// What the backstop needs to know of the node's pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Occupants {
    pub allocatable_memory: i64,
    /// What the rule counts for the pods that are never ended.
    pub firm_memory: i64,
    /// Of all three intents.
    pub backfill: Vec<PodRecord>,
    /// The UIDs of the other pods.
    pub others: Vec<String>,
    /// Those among them that have GPUs.
    pub gpu_pods: Vec<Arc<str>>,
    pub kubelet_reads_weights: bool,
}

impl Occupants {
    /// The pods that may be ended.
    fn borrowers(&self) -> impl Iterator<Item = &PodRecord> + Clone {
        self.backfill.iter().filter(|pod| !pod.kind.is_firm())
    }
}

pub struct Setup {
    pub mounts: Mounts,
    pub cpus: usize,
    pub guards_memory: bool,
    /// `None` where the plugin does not run as a pod.
    pub own_pod: Option<OwnPod>,
    /// Takes each pod that is to be deleted, the moment that this is decided.
    pub removals: UnboundedSender<Ending>,
}
