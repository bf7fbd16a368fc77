//! Pods' cpusets, on cgroup v1 and v2.
//!
//! Nothing is written where the kubelet's static CPU manager would trip over it. On v2 that means
//! the pod's cgroup, which the kernel intersects with whatever its containers are given. On v1 it
//! means the containers', since a narrowed pod would make the manager's own writes fail.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpu_backfill_policy::units::CpuSet;

use super::{
    cgroups::{Cgroups, Version, children, ensure_writable, unless_gone, write},
    sysfs::read_cpu_list,
};

const CPUS: &str = "cpuset.cpus";
const MEMORY_NODES: &str = "cpuset.mems";

impl Cgroups {
    /// `mount` is the node's `/sys/fs/cgroup`.
    pub fn for_cpusets(mount: &Path) -> Result<Self> {
        let cgroups = Self::find(mount, "cpuset")?;
        ensure_writable(&cgroups.kubepods)?;
        Ok(cgroups)
    }

    /// The CPUs that pods may use at all.
    pub fn cpus(&self) -> Result<CpuSet> {
        let file = match self.version {
            Version::V1 => CPUS,
            Version::V2 => "cpuset.cpus.effective",
        };
        read_cpu_list(&self.kubepods.join(file)).context("pods have no cpuset controller")
    }

    /// The cgroups in which a pod's cpusets are set. `None` if it has none, not yet or no longer.
    pub fn cpuset_groups(&self, pod_uid: &str) -> Option<Vec<PathBuf>> {
        let pod = self.pod(pod_uid)?;
        Some(if self.version == Version::V1 { children(&pod) } else { vec![pod] })
    }

    /// Keeps a pod on `cpus`, given its [`Self::cpuset_groups`].
    pub fn confine(&self, groups: &[PathBuf], cpus: &CpuSet) -> Result<()> {
        self.set_in(groups, CPUS, &|_| cpus.clone())
    }

    /// Keeps a pod's memory on these NUMA nodes, or on those of them that the kubelet chose for it.
    pub fn confine_memory(&self, pod_uid: &str, nodes: &CpuSet) -> Result<()> {
        let narrowed = |current: &CpuSet| {
            Some(current.intersection(nodes)).filter(|it| !it.is_empty()).unwrap_or(nodes.clone())
        };
        self.set_in(&self.cpuset_groups(pod_uid).unwrap_or_default(), MEMORY_NODES, &narrowed)
    }

    fn set_in(&self, groups: &[PathBuf], file: &str, choose: Choice) -> Result<()> {
        groups.iter().try_for_each(|group| match self.version {
            Version::V1 => set_tree(group, file, choose),
            Version::V2 => unless_gone(group, set(group, file, choose)),
        })
    }

    /// Undoes [`Self::confine`]. `shared` are the CPUs that the kubelet leaves to ordinary pods.
    pub fn release(&self, pod_uid: &str, shared: &CpuSet) -> Result<()> {
        let Some(pod) = self.pod(pod_uid) else { return Ok(()) };
        match self.version {
            Version::V1 => self.confine(&children(&pod), shared),
            // Empty means "as the parent", but most kernels refuse it for a cgroup with processes.
            Version::V2 => unless_gone(
                &pod,
                set(&pod, CPUS, &|_| CpuSet::default())
                    .or_else(|_| self.cpus().and_then(|all| set(&pod, CPUS, &|_| all.clone()))),
            ),
        }
    }
}

/// Gives a cgroup's new list from its current one.
type Choice<'a> = &'a dyn Fn(&CpuSet) -> CpuSet;

/// On v1 a child's list must stay within its parent's: widen on the way down, narrow on the way up.
fn set_tree(group: &Path, file: &str, choose: Choice) -> Result<()> {
    let change = || {
        let current = read_cpu_list(&group.join(file))?;
        let chosen = choose(&current);
        if current != chosen {
            set(group, file, &|_| current.union(&chosen))?;
            children(group).iter().try_for_each(|child| set_tree(child, file, choose))?;
            set(group, file, &|_| chosen.clone())?;
        }
        Ok(())
    };
    unless_gone(group, change())
}

fn set(group: &Path, file: &str, choose: Choice) -> Result<()> {
    let file = group.join(file);
    let current = read_cpu_list(&file)?;
    let chosen = choose(&current);
    if chosen == current { Ok(()) } else { write(&file, chosen) }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::{super::cgroups::tree, *};

    fn cpus_of(mount: &TempDir, group: &str) -> String {
        read_cpu_list(&mount.path().join(group).join(CPUS)).unwrap().to_string()
    }

    const POD_PATHS: [&str; 6] = [
        "kubepods/poda-b",
        "kubepods/burstable/poda-b",
        "custom/kubepods/besteffort/poda-b",
        "kubepods.slice/kubepods-poda_b.slice",
        "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice",
        "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-poda_b.slice",
    ];

    #[test]
    fn on_v2_only_the_pods_own_cgroup_is_written_under_either_driver() {
        for pod in POD_PATHS {
            let container = format!("{pod}/container");
            let (pod_file, container_file) =
                (format!("{pod}/{CPUS}"), format!("{container}/{CPUS}"));
            let mount =
                tree(&[("cgroup.controllers", ""), (&pod_file, ""), (&container_file, "0-3")]);
            let cgroups = Cgroups::for_cpusets(mount.path()).unwrap();
            let groups = cgroups.cpuset_groups("a-b").unwrap();
            assert_eq!(groups, [mount.path().join(pod)]);
            cgroups.confine(&groups, &"0-1".parse().unwrap()).unwrap();
            assert_eq!([cpus_of(&mount, pod), cpus_of(&mount, &container)], ["0-1", "0-3"]);
            cgroups.release("a-b", &"0-3".parse().unwrap()).unwrap();
            assert_eq!(cpus_of(&mount, pod), "");
        }
    }

    #[test]
    fn on_v1_only_containers_and_what_they_nest_are_written_under_either_driver() {
        for pod in POD_PATHS {
            let groups =
                ["", "/container", "/container/nested"].map(|g| format!("cpuset/{pod}{g}"));
            let files = groups.each_ref().map(|group| format!("{group}/{CPUS}"));
            let mount = tree(&files.each_ref().map(|file| (file.as_str(), "0-3")));
            let cgroups = Cgroups::for_cpusets(mount.path()).unwrap();
            let state = || groups.each_ref().map(|group| cpus_of(&mount, group));
            cgroups
                .confine(&cgroups.cpuset_groups("a-b").unwrap(), &"0-1".parse().unwrap())
                .unwrap();
            assert_eq!(state(), ["0-3", "0-1", "0-1"], "{pod}");
            cgroups.release("a-b", &"0-2".parse().unwrap()).unwrap();
            assert_eq!(state(), ["0-3", "0-2", "0-2"], "{pod}");
        }
    }

    #[test]
    fn a_pod_without_a_cgroup_is_no_error() {
        let mount = tree(&[("cpuset/kubepods/cpuset.cpus", "0-3")]);
        let cgroups = Cgroups::for_cpusets(mount.path()).unwrap();
        assert_eq!(cgroups.cpuset_groups("a-b"), None);
        cgroups.release("a-b", &"0".parse().unwrap()).unwrap();
    }

    #[test]
    fn a_node_that_cannot_isolate_is_told_why() {
        let why = |files| {
            let cpus = Cgroups::for_cpusets(tree(files).path()).and_then(|cgroups| cgroups.cpus());
            cpus.unwrap_err().to_string()
        };
        assert!(why(&[("cpu/tasks", "")]).ends_with("neither cgroup v2 nor a v1 cpuset hierarchy"));
        assert!(why(&[("cgroup.controllers", "")]).starts_with("there is no kubepods cgroup"));
        let without_cpuset = [("cgroup.controllers", ""), ("kubepods/cpu.weight", "")];
        assert_eq!(why(&without_cpuset), "pods have no cpuset controller");
    }
}
