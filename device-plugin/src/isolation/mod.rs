//! Keeps backfill pods off the CPUs of GPU pods, and has scavengers give way to every other pod.

mod confirmed;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::Result;
use confirmed::Confirmed;
use gpu_backfill_policy::PodKind;

use crate::{
    cluster::{GpuPod, NodePod, NodeView},
    cores::{CpuClaim, CpuSet, CpuSplit, split_lending_cpus},
    gpus::Gpu,
    kubelet::{Assignment, Assignments},
    machine::{Cgroups, Mounts, Weights, started, sysfs::MemoryNodes},
    offer::Offer,
};

/// Everything that decides where backfill may run.
pub struct Situation<'a> {
    pub view: &'a NodeView,
    pub assignments: &'a Assignments,
    pub gpus: &'a [Gpu],
    pub offer: &'a Offer,
    /// Nothing has happened lately that makes the kubelet rewrite cgroups, and all were read not long ago.
    pub is_settled: bool,
}

impl Situation<'_> {
    /// A pod whose GPUs are unknown, such as MIG slices, is owed as much, but near nothing.
    fn claim(&self, pod: &GpuPod) -> CpuClaim {
        let mut claim = CpuClaim { millicpus: pod.owed_millicpus, ..CpuClaim::default() };
        claim.held = self.assignments.get(&pod.key).map(Assignment::held_cpus).unwrap_or_default();
        let is_its = |gpu: &&Gpu| pod.gpu_ids(self.assignments).any(|id| gpu.goes_by(id));
        for gpu in self.gpus.iter().filter(is_its) {
            claim.reserved.extend(self.offer.shares_of(&gpu.reading.uuid).iter());
            claim.near.extend(gpu.reading.near_cpus.iter().flat_map(CpuSet::iter));
        }
        claim
    }

    /// The split for backfill, and the CPUs for scavengers.
    fn split(&self, pool: &CpuSet, may_lend: bool) -> (CpuSplit, CpuSet) {
        let [keepers, lenders]: [Vec<_>; 2] = [false, true].map(|lends| {
            let pods = self.view.gpu_pods.iter().filter(|pod| (may_lend && pod.lends) == lends);
            pods.map(|pod| self.claim(pod)).collect()
        });
        split_lending_cpus(&self.offer.topology, pool, &keepers, &lenders)
    }

    /// The backfill pods that we may move: those that the kubelet has admitted and has not pinned.
    fn movable_pods(&self) -> impl Iterator<Item = &NodePod> {
        self.view.backfill_pods().filter(|pod| {
            self.assignments.get(&pod.key).is_some_and(|a| a.exclusive_cpus.is_empty())
        })
    }
}

pub struct Outcome {
    pub split: CpuSplit,
    pub confined_pods: usize,
    pub idle_pods: usize,
}

pub struct Isolator {
    mounts: Mounts,
    cgroups: Option<Cgroups>,
    /// The CPUs that the kubelet leaves to ordinary pods, as last seen.
    shared: CpuSet,
    /// The pods that may be confined. `None` at first, when an earlier process may have left any so.
    touched: Option<BTreeSet<String>>,
    confined: Confirmed<(CpuSet, Vec<PathBuf>)>,
    weights: Option<Weights>,
    idle: Confirmed<()>,
    /// The scavengers that may be idle, each with the CPU request that the kubelet sees.
    idled: BTreeMap<String, i64>,
    /// Whether the kubelet would misread `cpu.idle`. `None` unless it reads weights.
    misreads_idle: Option<bool>,
    confines_memory: bool,
}

impl Isolator {
    pub fn new(mounts: Mounts) -> Self {
        let (cgroups, shared, touched, weights, idled, misreads_idle) = Default::default();
        Self {
            mounts,
            cgroups,
            shared,
            touched,
            confined: Confirmed::default(),
            weights,
            idle: Confirmed::default(),
            idled,
            misreads_idle,
            confines_memory: false,
        }
    }

    pub fn misreads_idle(&self) -> bool {
        self.misreads_idle == Some(true)
    }

    /// Whether the kernel shows the GPUs' memory as the node's, so that backfill is kept off it.
    pub fn confines_memory(&self) -> bool {
        self.confines_memory
    }

    /// Unless the node is settled, it reads every cgroup, since systemd and the kubelet may have rewritten any.
    /// A failure with one pod does not stop work on the others.
    pub fn reconcile(&mut self, situation: &Situation) -> Result<Outcome> {
        self.misreads_idle = match self.misreads_idle {
            _ if !situation.view.occupants.kubelet_reads_weights => None,
            None => {
                let weights = started(&mut self.weights, || Weights::find(&self.mounts.cgroups))?;
                Some(!weights.shows_idle_as_no_request().unwrap_or(false))
            }
            known => known,
        };
        self.confined.begin_pass(situation.is_settled);
        self.idle.begin_pass(situation.is_settled);
        let may_lend = !self.misreads_idle();
        let cgroups = self.find_cgroups()?;
        let pinned = situation.assignments.values().flat_map(|a| a.exclusive_cpus.iter()).collect();
        self.shared = cgroups.cpus()?.without(&pinned);
        let cgroups = self.cgroups.insert(cgroups);

        let (split, for_scavengers) = situation.split(&self.shared, may_lend);
        let all_movable = || situation.movable_pods().map(|pod| pod.uid.clone()).collect();
        let touched = self.touched.get_or_insert_with(all_movable);

        let (mut to_confine, mut confined_pods, mut failure) = (BTreeSet::new(), 0, None);
        for pod in situation.movable_pods() {
            let cpus =
                if pod.kind == PodKind::Scavenger { &for_scavengers } else { &split.backfill };
            if *cpus == self.shared {
                continue;
            }
            to_confine.insert(pod.uid.clone());
            let Some(groups) = cgroups.cpuset_groups(&pod.uid) else { continue };
            let confine =
                |(cpus, groups): &(_, Vec<_>)| cgroups.confine(groups, cpus).map(|()| true);
            match self.confined.ensure(&pod.uid, (cpus.clone(), groups), confine) {
                Ok(_) => confined_pods += 1,
                Err(error) => failure = Some(error),
            }
        }
        for uid in &*touched - &to_confine {
            match cgroups.release(&uid, &self.shared) {
                Ok(()) => drop(touched.remove(&uid)),
                Err(error) => failure = Some(error),
            }
        }
        touched.extend(to_confine);
        // It is never undone, since backfill has no use for that memory.
        let nodes = MemoryNodes::read(&self.mounts.sysfs);
        self.confines_memory = !nodes.without_cpus.is_empty() && !nodes.with_cpus.is_empty();
        for pod in situation.view.backfill_pods().filter(|_| self.confines_memory) {
            failure = cgroups.confine_memory(&pod.uid, &nodes.with_cpus).err().or(failure);
        }
        let idle_pods = self.make_scavengers_idle(situation.view)?;
        failure.map_or(Ok(Outcome { split, confined_pods, idle_pods }), Err)
    }

    /// A failure after this leaves them to be found afresh.
    fn find_cgroups(&mut self) -> Result<Cgroups> {
        self.cgroups.take().map_or_else(|| Cgroups::for_cpusets(&self.mounts.cgroups), Ok)
    }

    /// Returns how many are idle.
    fn make_scavengers_idle(&mut self, view: &NodeView) -> Result<usize> {
        self.idled = view.scavengers().map(|pod| (pod.uid.to_string(), pod.request.cpu)).collect();
        if self.idled.is_empty() {
            return Ok(0);
        }
        let is_misread = self.misreads_idle();
        let weights = started(&mut self.weights, || Weights::find(&self.mounts.cgroups))?;
        let outcomes = Vec::from_iter(view.scavengers().map(|pod| match is_misread {
            // The kubelet may have been upgraded under a running pod.
            true => weights.restore(&pod.uid, pod.request.cpu).map(|()| false),
            false => self.idle.ensure(&pod.uid, (), |()| weights.make_idle(&pod.uid)),
        }));
        outcomes.into_iter().map(|is_idle| is_idle.map(usize::from)).sum()
    }

    /// Whether some pod is confined, or has yet to be released.
    pub fn is_engaged(&self) -> bool {
        self.touched.as_ref().is_some_and(|pods| !pods.is_empty())
    }

    /// Gives every pod its CPUs and its weight back. It needs neither the API server nor the kubelet.
    pub fn undo(mut self) -> Result<()> {
        let mut outcomes = Vec::new();
        if self.is_engaged() {
            match self.find_cgroups() {
                Ok(cgroups) => outcomes.extend(
                    self.touched.iter().flatten().map(|uid| cgroups.release(uid, &self.shared)),
                ),
                Err(error) => outcomes.push(Err(error)),
            }
        }
        if let Some(weights) = &self.weights {
            outcomes.extend(self.idled.iter().map(|(uid, request)| weights.restore(uid, *request)));
        }
        outcomes.into_iter().collect()
    }
}
