//! CPU quotas with which pods are held back.
//!
//! They are set on containers. From Kubernetes 1.36 the kubelet would read a pod's own quota back as
//! its limit, and cgroup v1 takes no quota for a pod that is below a container's.

use std::{collections::HashMap, path::Path};

use anyhow::Result;

use super::{
    cgroups::{Cgroups, Version, unless_gone},
    setting::{Settings, UNLIMITED, read, replace_if},
};

/// The last digit of our quotas, so that we know one that a killed process left behind.
const MARK: i64 = 7;
/// In microseconds, like the next.
const LEAST_QUOTA: i64 = 1000;
const USUAL_PERIOD: f64 = 100_000.;

/// Dropping it gives every container its own quota back.
pub struct Quotas {
    cgroups: Cgroups,
    settings: Settings,
}

impl Quotas {
    /// `mount` is the node's `/sys/fs/cgroup`.
    pub fn find(mount: &Path) -> Result<Self> {
        Ok(Self { cgroups: Cgroups::find(mount, "cpu")?, settings: Settings::default() })
    }

    /// The files of the quota and of the period, and the quota that means none.
    fn files(&self) -> (&'static str, &'static str, i64) {
        match self.cgroups.version {
            Version::V1 => ("cpu.cfs_quota_us", "cpu.cfs_period_us", -1),
            Version::V2 => ("cpu.max", "cpu.max", UNLIMITED),
        }
    }

    /// Holds each container of these pods to so many cores, and frees those of all other pods.
    pub fn set<'a>(&mut self, cores: impl Iterator<Item = (&'a str, f64)>) -> Result<()> {
        let (quota_file, period_file, _) = self.files();
        let mut wanted = HashMap::new();
        for (uid, cores) in cores {
            for container in self.cgroups.containers(uid) {
                let text = read(&container.join(period_file)).unwrap_or_default();
                let period = text.split_whitespace().last().and_then(|word| word.parse().ok());
                let quota = ((cores * period.unwrap_or(USUAL_PERIOD)) as i64).max(LEAST_QUOTA);
                wanted.insert(container.join(quota_file), quota / 10 * 10 + MARK);
            }
        }
        self.settings.set(wanted, |theirs, ours| if theirs < 0 { ours } else { theirs.min(ours) })
    }

    /// Lifts what a killed process left. The pod's own quota still holds its containers to their limits.
    pub fn clear(&self, pod_uid: &str) -> Result<()> {
        let (name, _, none) = self.files();
        self.cgroups.containers(pod_uid).iter().try_for_each(|container| {
            let is_ours = |quota| quota != UNLIMITED && quota % 10 == MARK;
            let file = container.join(name);
            unless_gone(&file, replace_if(&file, is_ours, none))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{super::cgroups::tree, *};

    #[test]
    fn a_quota_only_lowers_and_is_undone_by_its_own_process_or_the_next() {
        let mount = tree(&[
            ("cgroup.controllers", ""),
            ("kubepods/poda/free/cpu.max", "max 100000"),
            ("kubepods/poda/large/cpu.max", "40000 10000"),
            ("kubepods/poda/small/cpu.max", "20000 100000"),
        ]);
        let quotas = || {
            let file = |name| mount.path().join(format!("kubepods/poda/{name}/cpu.max"));
            let first = |text: String| text.split_whitespace().next().unwrap().to_owned();
            ["free", "large", "small"].map(|name| first(read(&file(name)).unwrap()))
        };
        let mut first = Quotas::find(mount.path()).unwrap();
        first.set([("a", 0.5)].into_iter()).unwrap();
        assert_eq!(quotas(), ["50007", "5007", "20000"]);
        first.set([].into_iter()).unwrap();
        assert_eq!(quotas(), ["max", "40000", "20000"]);

        first.set([("a", 0.5)].into_iter()).unwrap();
        std::mem::forget(first);
        Quotas::find(mount.path()).unwrap().clear("a").unwrap();
        assert_eq!(quotas(), ["max", "max", "20000"]);
    }
}
