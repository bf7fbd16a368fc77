//! Watches the node's memory.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpu_backfill_policy::PodRecord;
use k8s_openapi::jiff::Timestamp;

use super::{Occupants, quota_brake::QuotaBrake, victims::Victims};
use crate::{
    machine::{Holding, Machine, MemoryCgroups, Mounts, Reclaim},
    shortage::Manner,
    shortage::memory::{Holder, NEGLIGIBLE, NodeMemory},
};

/// What the kernel has not dropped by then counts as used.
const RECLAIM_PATIENCE: Duration = Duration::from_secs(10);
const BETWEEN_RECLAIMS: Duration = Duration::from_secs(1);
/// Growth is measured over this to twice this.
const GROWTH_SPAN: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug)]
pub struct MemoryState {
    pub node: NodeMemory,
    /// What firm pods and the system use beyond what the rule counts for them.
    pub beyond_requests: i64,
    pub of_gpus: i64,
    /// Memory is tight, and backfill holds some.
    pub is_contested: bool,
    pub brake_is_set: bool,
    /// The margin can be had only once what pods have written has reached the disk.
    pub awaits_writeback: bool,
    pub pause: Duration,
}

pub struct MemoryWatch {
    cgroups: MemoryCgroups,
    /// Only on cgroup v1.
    quota_brake: Option<QuotaBrake>,
    cpus: usize,
    /// Of the borrowers that had a cgroup at the last survey, which can outlast the pod.
    holdings: HashMap<Arc<str>, Holding>,
    surveyed: Option<Instant>,
    beyond_requests: i64,
    /// What was available at two earlier times, the older first.
    earlier: Option<[(Instant, i64); 2]>,
    reclaim: Option<Reclaim>,
    reclaimed: Option<Instant>,
    /// The kernel memory that the last reclaim left. cgroup v1 does not say how much of it is cache.
    lasting_kernel: i64,
}

impl MemoryWatch {
    pub fn start(mounts: &Mounts, cpus: usize, occupants: &Occupants) -> Result<Self> {
        let cgroups = MemoryCgroups::find(mounts)?;
        cgroups.clear_brake()?;
        let quota_brake =
            cgroups.is_v1().then(|| QuotaBrake::start(mounts, &occupants.gpu_pods)).transpose()?;
        let (holdings, surveyed, earlier, reclaim, reclaimed) = Default::default();
        let (beyond_requests, lasting_kernel) = (0, 0);
        Ok(Self {
            cgroups,
            quota_brake,
            cpus,
            holdings,
            surveyed,
            beyond_requests,
            earlier,
            reclaim,
            reclaimed,
            lasting_kernel,
        })
    }

    pub fn pass(
        &mut self,
        occupants: &Occupants,
        victims: &mut Victims,
        now: Instant,
    ) -> Result<MemoryState> {
        // Read first, so that what is freed meanwhile is counted twice and nobody ends for it.
        let with_holding = |(pod, manner): (&PodRecord, _)| {
            Some((pod.clone(), manner, self.cgroups.holding(&pod.uid)?))
        };
        let leaving: Vec<_> = victims.leaving(now).filter_map(with_holding).collect();
        let is_exhausted =
            |reclaim: &mut Reclaim| reclaim.has_ended() || now - reclaim.began > RECLAIM_PATIENCE;
        let is_exhausted = self.reclaim.take_if(is_exhausted).is_some();
        let (mut pods, limit, machine) = self.cgroups.level(now)?;
        self.lasting_kernel =
            pods.kernel.min(if is_exhausted { i64::MAX } else { self.lasting_kernel });
        let measure = |pods| self.measure(occupants.allocatable_memory, pods, limit, machine);
        // A closer look is worth its cost only before somebody ends.
        if measure(pods).is_short() && self.holdings.values().any(|it| it.held() > NEGLIGIBLE) {
            pods = self.cgroups.with_cache_of_containers(pods);
        }
        let node = measure(pods);
        let growth = self.growth(node, now);

        let period = match node {
            _ if node.is_short() => Duration::from_millis(100),
            _ if node.is_tight() => Duration::from_secs(1),
            _ => Duration::from_secs(10),
        };
        if self.surveyed.is_none_or(|at| now - at >= period) {
            self.surveyed = Some(now);
            let read = |uid: &Arc<str>| Some((uid.clone(), self.cgroups.holding(uid)?));
            let uids = occupants.borrowers().map(|pod| &pod.uid).chain(self.holdings.keys());
            self.holdings = HashSet::<_>::from_iter(uids).into_iter().filter_map(read).collect();
            self.holdings.extend(leaving.iter().map(|(pod, _, held)| (pod.uid.clone(), *held)));
            let borrowed: i64 = self.holdings.values().map(|holding| holding.held()).sum();
            let by_pods = pods.held() - node.doubtful;
            let by_system = node.allocatable - machine.of_gpus - by_pods - node.available;
            self.beyond_requests =
                (by_pods - borrowed - occupants.firm_memory).max(0) + by_system.max(0);
        }

        let running = occupants.borrowers().filter(|pod| victims.manner(&pod.uid).is_none());
        let running = running.filter_map(|pod| Some((pod, None, *self.holdings.get(&pod.uid)?)));
        let ended = leaving.iter().map(|(pod, manner, held)| (pod, Some(*manner), *held));
        let holders = Vec::from_iter(running.chain(ended).map(|(pod, ended, holding)| {
            let shared = holding.shared.min(holding.held());
            Holder { pod, private: holding.held() - shared, shared, ended }
        }));
        let endings = node.to_end(&holders, growth, Timestamp::now());
        let is_ending = !endings.is_empty()
            || holders.iter().any(|it| it.ended >= Some(Manner::Killed) && it.held() > NEGLIGIBLE);
        victims.end(endings, now);
        for holder in &holders {
            victims.hurry(&holder.pod.uid, holder.private > NEGLIGIBLE);
        }

        // With nothing to take from backfill, the node is left as it would be without any. A victim
        // whose teardown is slow still counts: the brake must hold until its memory is back.
        let is_contested =
            node.is_tight() && self.holdings.values().any(|it| it.held() > NEGLIGIBLE);
        let drops_cache = is_contested && node.calls_for_reclaim(self.reclaim.is_some());
        self.drop_cache(drops_cache, now)?;
        let brake_is_set = match &mut self.quota_brake {
            Some(brake) => {
                let watched = occupants.gpu_pods.iter().filter(|_| is_contested && node.is_short());
                let held = watched.filter_map(|uid| Some((uid, self.cgroups.holding(uid)?.held())));
                brake.set(&Vec::from_iter(held), is_ending && node.room_before_braking() <= 0)?
            }
            None if is_contested => {
                self.cgroups.brake(pods, node.room_before_braking(), drops_cache)?;
                true
            }
            None => self.cgroups.release_brake().map(|()| false)?,
        };
        let pause = match occupants.borrowers().next() {
            _ if is_ending || self.reclaim.is_some() => NodeMemory::SHORTEST_PAUSE,
            Some(_) => node.pause(self.cpus),
            None => Duration::MAX,
        };
        let (beyond_requests, of_gpus) = (self.beyond_requests, machine.of_gpus);
        let awaits_writeback =
            pods.dirty > node.margin() / 2 && node.available - pods.dirty < node.margin();
        Ok(MemoryState {
            node,
            beyond_requests,
            of_gpus,
            is_contested,
            brake_is_set,
            awaits_writeback,
            pause,
        })
    }

    /// The kubelet evicts when either the machine or the pods' common cgroup nears its end.
    fn measure(&self, allocatable: i64, pods: Holding, limit: i64, machine: Machine) -> NodeMemory {
        let doubtful = if self.cgroups.is_v1() { pods.kernel - self.lasting_kernel } else { 0 };
        let node = NodeMemory { allocatable, doubtful, ..NodeMemory::default() };
        // The pods' limit is above what is allocatable by the kubelet's threshold, if it sets one.
        let threshold = (limit.min(machine.total) - allocatable).clamp(0, node.margin().max(0));
        let for_pods = allocatable.min(limit);
        NodeMemory {
            available: (for_pods - pods.held() + doubtful).min(machine.available - threshold),
            by_working_set: (for_pods - pods.usage + pods.inactive_cache)
                .min(machine.total - machine.working_set - threshold),
            active_cache: pods.active_cache,
            ..node
        }
    }

    /// In bytes a second.
    fn growth(&mut self, node: NodeMemory, now: Instant) -> i64 {
        let latest = (now, node.available);
        let [older, newer] = self.earlier.get_or_insert([latest; 2]);
        if now - newer.0 >= GROWTH_SPAN {
            (*older, *newer) = (*newer, latest);
        }
        ((older.1 - node.available) as f64 / (now - older.0).max(GROWTH_SPAN).as_secs_f64()) as i64
    }

    fn drop_cache(&mut self, is_wanted: bool, now: Instant) -> Result<()> {
        let has_rested = self.reclaimed.is_none_or(|at| now - at >= BETWEEN_RECLAIMS);
        match self.cgroups.force_empty_file().filter(|_| is_wanted) {
            Some(file) if self.reclaim.is_none() && has_rested => {
                (self.reclaim, self.reclaimed) = (Some(Reclaim::start(&file, now)?), Some(now));
            }
            Some(_) => {}
            None => self.reclaim = None,
        }
        Ok(())
    }
}
