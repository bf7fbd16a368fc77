//! Pods' memory on cgroup v1 and v2: how much they hold, and the brake on them all.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result};

use super::{
    Mounts,
    cache_lag::{CacheLag, Sample},
    cgroups::{Cgroups, Version, children, ensure_writable},
    setting::{Setting, UNLIMITED, field, read, read_number, replace_if},
    sysfs::MemoryNodes,
};

const BRAKE: &str = "memory.high";
const MIB: i64 = 1 << 20;
/// Whoever lowers a limit waits while the kernel drops cache, so that is done a step at a time.
const STEP: i64 = 64 * MIB;
/// Our brake is this far above a whole MiB, so that we know one that a killed process left behind.
const MARK: i64 = 64 << 10;

/// What one cgroup holds, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holding {
    pub usage: i64,
    pub inactive_cache: i64,
    /// With what the kernel says that it can drop of its own memory. Only v2 says.
    pub active_cache: i64,
    /// In tmpfs, and System V's.
    pub shared: i64,
    /// The kernel's own memory, among it the caches of names and inodes.
    pub kernel: i64,
    /// Written to files, and not yet to the disk.
    pub dirty: i64,
}

impl Holding {
    pub fn held(self) -> i64 {
        (self.usage - self.inactive_cache - self.active_cache).max(0)
    }

    pub(super) fn read(version: Version, group: &Path) -> Result<Self> {
        let stat = read(&group.join("memory.stat"))?;
        let sum = |names: &[&str]| names.iter().filter_map(|name| field(&stat, name)).sum();
        Ok(match version {
            Version::V1 => Self {
                usage: read_number(&group.join("memory.usage_in_bytes"))?,
                inactive_cache: sum(&["total_inactive_file"]),
                active_cache: sum(&["total_active_file"]),
                shared: sum(&["total_shmem"]),
                kernel: read_number(&group.join("memory.kmem.usage_in_bytes")).unwrap_or(0),
                dirty: sum(&["total_dirty", "total_writeback"]),
            },
            Version::V2 => Self {
                usage: read_number(&group.join("memory.current"))?,
                inactive_cache: sum(&["inactive_file"]),
                active_cache: sum(&["active_file", "slab_reclaimable"]),
                shared: sum(&["shmem"]),
                kernel: sum(&["slab"]),
                dirty: sum(&["file_dirty", "file_writeback"]),
            },
        })
    }
}

/// The whole machine, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    pub total: i64,
    /// Without that of the GPUs.
    pub available: i64,
    /// As the kubelet counts it.
    pub working_set: i64,
    /// The part of the total that is the GPUs'.
    pub of_gpus: i64,
    pub dirty: i64,
    cache: i64,
    anonymous: i64,
}

/// Dropping it takes the brake off.
pub struct MemoryCgroups {
    cgroups: Cgroups,
    mounts: Mounts,
    /// `memory.high` of all pods, above which the kernel drops cache and slows whoever allocates.
    /// v1 has none.
    brake: Option<Setting>,
    nodes: MemoryNodes,
    lag: CacheLag,
}

impl MemoryCgroups {
    pub fn find(mounts: &Mounts) -> Result<Self> {
        let cgroups = Cgroups::find(&mounts.cgroups, "memory")?;
        ensure_writable(&cgroups.kubepods.join(limit_file(cgroups.version)))?;
        let brake = (cgroups.version == Version::V2).then(|| cgroups.kubepods.join(BRAKE));
        let (brake, nodes) = (brake.map(Setting::new), MemoryNodes::default());
        Ok(Self { cgroups, mounts: mounts.clone(), brake, nodes, lag: CacheLag::default() })
    }

    /// What all pods hold, the limit on them, and the machine.
    pub fn level(&mut self, now: Instant) -> Result<(Holding, i64, Machine)> {
        let Cgroups { version, kubepods, .. } = &self.cgroups;
        let mut pods = Holding::read(*version, kubepods)?;
        let limit = read_number(&kubepods.join(limit_file(*version)))?;
        let machine = self.machine()?;
        let sample = Sample {
            pods_cache: pods.inactive_cache + pods.active_cache,
            pods_usage: pods.usage,
            machine_cache: machine.cache,
            machine_anonymous: machine.anonymous,
        };
        pods.inactive_cache += self.lag.correction(sample, now);
        Ok((pods, limit, machine))
    }

    /// `pods` with at least the cache that its containers show, whose figures never lag. It reads them all.
    pub fn with_cache_of_containers(&self, pods: Holding) -> Holding {
        let (mut groups, mut cache) = (children(&self.cgroups.kubepods), 0);
        while let Some(group) = groups.pop() {
            match children(&group) {
                none if none.is_empty() => {
                    let leaf = Holding::read(self.cgroups.version, &group).unwrap_or_default();
                    cache += leaf.inactive_cache + leaf.active_cache;
                }
                some => groups.extend(some),
            }
        }
        Holding { inactive_cache: pods.inactive_cache.max(cache - pods.active_cache), ..pods }
    }

    /// What a pod's containers have written and not yet flushed. Their own figures never lag.
    pub fn dirty(&self, pod_uid: &str) -> i64 {
        let containers = self.cgroups.pod(pod_uid).map(|pod| children(&pod)).unwrap_or_default();
        let holdings = containers.iter().flat_map(|it| Holding::read(self.cgroups.version, it));
        holdings.map(|holding| holding.dirty).sum()
    }

    /// `None` if the pod has no cgroup, not yet or no longer.
    pub fn holding(&self, pod_uid: &str) -> Option<Holding> {
        Holding::read(self.cgroups.version, &self.cgroups.pod(pod_uid)?).ok()
    }

    fn machine(&mut self) -> Result<Machine> {
        let meminfo = read(&self.mounts.proc.join("meminfo"))?;
        let sum = |names: &[&str]| -> Result<i64> {
            let line = |name| field(&meminfo, name).with_context(|| format!("no {name} line"));
            names.iter().map(|name| Ok(line(name)? * 1024)).sum()
        };
        let total = sum(&["MemTotal:"])?;
        // The GPUs' memory appears when their driver loads.
        if total != self.nodes.machine_total {
            self.nodes =
                MemoryNodes { machine_total: total, ..MemoryNodes::read(&self.mounts.sysfs) };
        }
        let (of_gpus, available_on_gpus) = self.nodes.memory_without_cpus(&self.mounts.sysfs)?;
        Ok(Machine {
            total,
            available: sum(&["MemAvailable:"])? - available_on_gpus,
            working_set: sum(&[
                "Active(anon):",
                "Inactive(anon):",
                "Active(file):",
                "Unevictable:",
            ])?,
            of_gpus,
            dirty: sum(&["Dirty:", "Writeback:"])?,
            cache: sum(&["Active(file):", "Inactive(file):"])?,
            anonymous: sum(&["Active(anon):", "Inactive(anon):"])?,
        })
    }

    pub fn is_v1(&self) -> bool {
        self.cgroups.version == Version::V1
    }

    /// The file with which cgroup v1 drops the cache of all pods. On v2 the brake does that.
    pub fn force_empty_file(&self) -> Option<PathBuf> {
        self.is_v1().then(|| self.cgroups.kubepods.join("memory.force_empty"))
    }

    /// Has the kernel hold pods to `room` more than they hold now, and with `drops_cache` also to a
    /// step less than they use. It does nothing on v1.
    pub fn brake(&mut self, pods: Holding, room: i64, drops_cache: bool) -> Result<()> {
        let Some(brake) = &mut self.brake else { return Ok(()) };
        let lower = pods.usage - STEP;
        let most = if drops_cache { lower.max(pods.held() + STEP) } else { i64::MAX };
        let target = (pods.held() + room).min(most).max(STEP);
        brake.change(|theirs, current| {
            let next = target.max(current.min(lower));
            (if (next - current).abs() < MIB { current } else { next / MIB * MIB + MARK })
                .min(theirs)
        })
    }

    /// Takes off a brake that a killed process left.
    pub fn clear_brake(&self) -> Result<()> {
        let file = self.brake.as_ref().map(|_| self.cgroups.kubepods.join(BRAKE));
        file.map_or(Ok(()), |file| replace_if(&file, |high| high % MIB == MARK, UNLIMITED))
    }

    pub fn release_brake(&mut self) -> Result<()> {
        self.brake.as_mut().map_or(Ok(()), Setting::restore)
    }
}

fn limit_file(version: Version) -> &'static str {
    match version {
        Version::V1 => "memory.limit_in_bytes",
        Version::V2 => "memory.max",
    }
}
