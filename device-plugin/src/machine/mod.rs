//! The kernel's files: the node's topology, and its pods' cgroups.

mod cache_lag;
mod cgroups;
mod cpu_time;
mod cpusets;
mod disk;
mod io;
mod killer;
mod lazy;
mod memory;
mod pids;
mod protection;
mod quota;
mod reclaim;
mod setting;
pub mod sysfs;
mod weights;

use std::path::PathBuf;

pub use cgroups::Cgroups;
#[cfg(test)]
pub use cgroups::tree;
pub use cpu_time::CpuClocks;
pub use disk::{WriteCounts, space_at};
pub use io::{Device, DeviceCounts, Io, IoCgroups, Rate};
pub use killer::Killer;
pub use lazy::started;
pub use memory::{Holding, Machine, MemoryCgroups};
pub use pids::PidCgroups;
pub use protection::Protection;
pub use quota::Quotas;
pub use reclaim::{Reclaim, drop_cache};
pub use weights::{Hurry, Weights};

/// Where the plugin sees the node.
#[derive(Clone, Debug)]
pub struct Mounts {
    pub cgroups: PathBuf,
    pub proc: PathBuf,
    pub sysfs: PathBuf,
    /// Any folder on the file system of the kubelet's volumes.
    pub kubelet: PathBuf,
    /// Any folder on the file system of images and containers.
    pub images: PathBuf,
}
