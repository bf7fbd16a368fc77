//! The brake for cgroup v1, which has no `memory.high`. While a victim's memory is on its way back,
//! a GPU pod that would outrun it gets next to no CPU. Shared memory takes the kubelet seconds to free.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;

use crate::{
    machine::{Mounts, Quotas},
    shortage::memory::NEGLIGIBLE,
};

/// The least that the kernel takes. It lets a container fault in some tens of MiB a second.
const BRAKED_CORES: f64 = 0.01;

/// Dropping it takes the brake off.
pub struct QuotaBrake {
    quotas: Quotas,
    /// The least that each GPU pod has held since the node became short.
    least_held: HashMap<Arc<str>, i64>,
}

impl QuotaBrake {
    /// Lifts what a killed process left on these pods.
    pub fn start(mounts: &Mounts, gpu_pods: &[Arc<str>]) -> Result<Self> {
        let quotas = Quotas::find(&mounts.cgroups)?;
        gpu_pods.iter().try_for_each(|uid| quotas.clear(uid))?;
        Ok(Self { quotas, least_held: HashMap::new() })
    }

    /// `held` is what each GPU pod holds, and is empty unless the node is short. With `is_needed`,
    /// those that have grown meanwhile are slowed. Returns whether any is.
    pub fn set(&mut self, held: &[(&Arc<str>, i64)], is_needed: bool) -> Result<bool> {
        let before = std::mem::take(&mut self.least_held);
        let mut slowed = Vec::new();
        for &(uid, now) in held {
            let least = before.get(uid).map_or(now, |least| now.min(*least));
            self.least_held.insert(uid.clone(), least);
            if is_needed && now - least > NEGLIGIBLE {
                slowed.push((&**uid, BRAKED_CORES));
            }
        }
        self.quotas.set(slowed.iter().copied())?;
        Ok(!slowed.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::machine::tree;

    const QUOTAS: [&str; 2] = [
        "cpu/kubepods/podgrowing/main/cpu.cfs_quota_us",
        "cpu/kubepods/podsteady/main/cpu.cfs_quota_us",
    ];

    #[test]
    fn only_a_pod_that_grows_is_slowed_and_it_gets_its_own_quota_back_however_the_plugin_ends() {
        let node = tree(&[(QUOTAS[0], "200000"), (QUOTAS[1], "-1")]);
        let root = || node.path().to_owned();
        let mounts = Mounts {
            cgroups: root(),
            proc: root(),
            sysfs: root(),
            kubelet: root(),
            images: root(),
        };
        let quotas =
            || QUOTAS.map(|file| fs::read_to_string(root().join(file)).unwrap().trim().to_owned());
        let pods: [Arc<str>; 2] = ["growing".into(), "steady".into()];
        let braking = || {
            let mut brake = QuotaBrake::start(&mounts, &pods).unwrap();
            let held = |mebibytes: i64| [(&pods[0], mebibytes << 20), (&pods[1], 900 << 20)];
            for (mebibytes, is_needed, is_set) in
                [(100, true, false), (200, false, false), (201, true, true)]
            {
                assert_eq!(brake.set(&held(mebibytes), is_needed).unwrap(), is_set);
            }
            assert_eq!(quotas(), ["1007", "-1"]);
            brake
        };

        let mut brake = braking();
        assert!(!brake.set(&[], false).unwrap());
        assert_eq!(quotas(), ["200000", "-1"]);
        drop(braking());
        assert_eq!(quotas(), ["200000", "-1"]);
        // The pod's own cgroup still holds it to its limit.
        std::mem::forget(braking());
        QuotaBrake::start(&mounts, &pods).unwrap();
        assert_eq!(quotas(), ["-1", "-1"]);
    }
}
