//! The guards of GPU pods' speed: the disk, the page cache, and `maxSlowdown` for all other harm.

mod disk;
mod disk_share;
mod holds;
mod paces;
mod slowdown;

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use disk::DiskGuard;
pub use disk::DiskLimit;
use gpu_backfill_policy::PodRecord;
use holds::Holds;
pub use holds::Measurements;
pub use slowdown::Schedule;

use crate::machine::{Mounts, Protection, started};

/// For what nothing announces: a new container, or systemd writing its own settings again.
const REVISIT_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct GuardedPod {
    pub uid: Arc<str>,
    /// What the rule charges it, in bytes.
    pub memory: i64,
    /// NVML's indices. Empty unless each of its GPUs is known and whole.
    pub gpus: Vec<u32>,
}

/// Everything that the guards act on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Neighbours {
    pub gpu_pods: Vec<GuardedPod>,
    /// Without terminating pods, which nothing may keep from exiting.
    pub backfill: Vec<PodRecord>,
    pub max_slowdown: Option<f64>,
    /// Memory can be freed only as fast as backfill's writes reach the disk.
    pub memory_awaits_writeback: bool,
}

pub struct Setup {
    pub mounts: Mounts,
    pub driver_root: Option<PathBuf>,
    pub schedule: Schedule,
}

pub struct Status {
    pub disk_limits: Vec<DiskLimit>,
    pub protected_bytes: i64,
    pub measurements: Measurements,
    pub failure: Option<anyhow::Error>,
    pub pause: Duration,
}

/// Dropping it undoes every change.
pub struct Guards {
    setup: Setup,
    disk: Option<DiskGuard>,
    protection: Option<Option<Protection>>,
    protected: Option<(Instant, i64)>,
    holds: Option<Holds>,
}

impl Guards {
    pub fn new(setup: Setup) -> Self {
        Self { setup, disk: None, protection: None, protected: None, holds: None }
    }

    /// A failure of one guard does not stop the others.
    pub fn look(&mut self, neighbours: &Neighbours, now: Instant) -> Status {
        let setup = &self.setup;
        let holds = started(&mut self.holds, || Holds::start(setup));
        let held = holds.and_then(|holds| holds.look(neighbours, now));
        let disk = started(&mut self.disk, || DiskGuard::start(&setup.mounts));
        let guarded = disk.and_then(|disk| disk.look(neighbours, now));
        let protected = self.protect_cache(neighbours, now);
        let pauses = [&held, &guarded].into_iter().flatten();
        Status {
            pause: pauses.copied().min().unwrap_or(Duration::MAX),
            disk_limits: self.disk.as_ref().map(DiskGuard::limits).unwrap_or_default(),
            protected_bytes: self.protected.map_or(0, |(_, bytes)| bytes),
            measurements: self.holds.as_mut().map(Holds::measurements).unwrap_or_default(),
            failure: (guarded.context("the disk guard"))
                .and(protected.context("the page-cache guard"))
                .and(held.context("maxSlowdown"))
                .err(),
        }
    }

    fn protect_cache(&mut self, neighbours: &Neighbours, now: Instant) -> Result<()> {
        let protection =
            started(&mut self.protection, || Protection::find(&self.setup.mounts.cgroups))?;
        let is_due = self.protected.is_none_or(|(at, _)| now - at >= REVISIT_AFTER);
        let Some(protection) = protection.as_mut().filter(|_| is_due) else { return Ok(()) };
        // With no backfill, the node is left as it would be without us.
        let pods = neighbours.gpu_pods.iter().filter(|_| !neighbours.backfill.is_empty());
        self.protected = None;
        self.protected = Some((now, protection.set(pods.map(|pod| (&*pod.uid, pod.memory)))?));
        Ok(())
    }
}
