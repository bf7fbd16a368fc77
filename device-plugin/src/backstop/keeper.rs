//! One look at the node, and what follows from it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{
    Occupants, Setup,
    disk::DiskWatch,
    memory::{MemoryState, MemoryWatch},
    own_weight::OwnWeight,
    pids::PidWatch,
    victims::Victims,
};
use crate::{machine::started, shortage::Ending};

pub struct Pass {
    pub endings: Vec<Ending>,
    /// `None` if memory is not watched.
    pub memory: Option<MemoryState>,
    pub can_kill: bool,
    /// Killed pods that the kubelet has yet to remove.
    pub killed_pods: usize,
    /// Why memory is not guarded.
    pub failure: Option<anyhow::Error>,
    /// Why process IDs or the disk are not.
    pub other_failure: Option<anyhow::Error>,
    /// How long the node may go unwatched.
    pub pause: Duration,
}

pub struct Keeper {
    setup: Setup,
    victims: Victims,
    memory: Option<MemoryWatch>,
    own_weight: Option<OwnWeight>,
    pids: Option<PidWatch>,
    disk: Option<DiskWatch>,
}

impl Keeper {
    pub fn new(setup: Setup) -> Self {
        let victims = Victims::new(setup.mounts.cgroups.clone(), setup.removals.clone());
        Self { setup, victims, memory: None, own_weight: None, pids: None, disk: None }
    }

    /// A failure in one watch does not stop the others.
    pub fn pass(&mut self, occupants: &Occupants, now: Instant) -> Pass {
        let Self { setup: Setup { mounts, cpus, guards_memory, own_pod, .. }, victims, .. } = self;
        let begun = victims.begin(occupants, now);
        let memory = guards_memory.then(|| {
            let start = || MemoryWatch::start(mounts, *cpus, occupants);
            look(&mut self.memory, start, |watch| watch.pass(occupants, victims, now))
        });
        let start = || PidWatch::start(mounts);
        let pids = look(&mut self.pids, start, |watch| watch.pass(occupants, victims, now));
        let start = || DiskWatch::start(mounts);
        let disk = look(&mut self.disk, start, |watch| watch.pass(occupants, victims, now));

        let (memory, failure) = match memory.transpose() {
            Ok(state) => (state, begun.err().or(victims.take_failure())),
            Err(error) => (None, Some(error)),
        };
        let is_urgent =
            memory.is_some_and(|it| it.is_contested) && !occupants.kubelet_reads_weights;
        let weighed = own_pod.as_ref().map_or(Ok(()), |pod| {
            let start = || OwnWeight::start(&mounts.cgroups, pod);
            look(&mut self.own_weight, start, |weight| weight.raise(is_urgent))
        });
        let failure = failure.or(weighed.err());
        let pauses = [pids.as_ref().ok(), disk.as_ref().ok(), memory.as_ref().map(|it| &it.pause)];
        Pass {
            pause: pauses.into_iter().flatten().copied().min().unwrap_or(Duration::MAX),
            endings: victims.take_endings(),
            memory,
            can_kill: victims.can_kill(),
            killed_pods: victims.killed(),
            failure,
            other_failure: pids.context("process IDs").and(disk.context("the disk")).err(),
        }
    }
}

/// A failure drops the watch, so that no brake stays on with nobody to take it off.
fn look<W, T>(
    kept: &mut Option<W>,
    start: impl FnOnce() -> Result<W>,
    pass: impl FnOnce(&mut W) -> Result<T>,
) -> Result<T> {
    started(kept, start).and_then(pass).inspect_err(|_| *kept = None)
}
