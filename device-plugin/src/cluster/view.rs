//! What the API server says of this node, reduced to what the plugin acts on. No I/O.

use gpu_backfill_policy::api::objects::{NodeObject, PodObject};
use gpu_backfill_policy::model::usage::Usage;
use gpu_backfill_policy::units::GpuKind;
use gpu_backfill_policy::{GpuResources, NodeRecord, PodKind, PodRecord, Policy};
use kube::ResourceExt;

use super::{Death, dra::Dra};
use crate::backstop::Occupants;
use crate::kubelet::rival::{self, Rival};
use crate::kubelet::{Assignments, PodKey};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuPod {
    pub key: PodKey,
    pub record: PodRecord,
    /// What the rule charges it, in bytes.
    pub charged_memory: i64,
    /// Its charge or, with none, its GPUs' part of the node.
    pub owed_millicpus: u64,
    /// Whether scavengers may run on the CPUs that are kept for it.
    pub lends: bool,
    /// The UUIDs of the GPUs that it has through DRA.
    pub claimed: Vec<String>,
}

impl GpuPod {
    /// Those of its claims, and those that the kubelet has given it.
    pub fn gpu_ids<'a>(&'a self, assignments: &'a Assignments) -> impl Iterator<Item = &'a String> {
        self.claimed
            .iter()
            .chain(assignments.get(&self.key).into_iter().flat_map(|own| &own.gpu_ids))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodePod {
    pub key: PodKey,
    pub uid: String,
    pub kind: PodKind,
}

/// A pod of this node that has not finished, or has died.
#[derive(Clone, Debug)]
pub struct WatchedPod {
    record: PodRecord,
    is_finished: bool,
    death: Option<Death>,
    is_nvidias_plugin: bool,
}

impl WatchedPod {
    pub fn new(pod: &PodObject, config: &gpu_backfill_policy::Config) -> Option<Self> {
        let is_nvidias_plugin = (pod.owner_references().iter())
            .any(|owner| owner.kind == "DaemonSet" && rival::is_nvidias_daemon_set(&owner.name));
        let (record, is_finished) = (PodRecord::new(pod, config), pod.is_finished());
        let death = Death::of(pod, &record);
        (!is_finished || death.is_some()).then_some(Self {
            record,
            is_finished,
            death,
            is_nvidias_plugin,
        })
    }

    /// `None` once it has finished.
    pub fn record(&self) -> Option<&PodRecord> {
        (!self.is_finished).then_some(&self.record)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    /// A watch is broken, so this is the last known state.
    pub is_stale: bool,
    pub node_uid: String,
    pub shares_per_gpu: usize,
    /// Its policy has `borrowUnusedCpu`.
    pub borrows: bool,
    /// The name of its policy. Empty if it has none.
    pub policy: String,
    pub max_slowdown: Option<f64>,
    pub allocatable_millicpus: i64,
    /// What the charges of all other pods leave.
    pub millicpus_for_scavengers: i64,
    /// By the node's capacity and allocatable, whichever plugin reports them.
    pub unhealthy_gpus: i64,
    pub rival: Option<Rival>,
    pub driver_is_paused: bool,
    /// Oldest first.
    pub gpu_pods: Vec<GpuPod>,
    pub occupants: Occupants,
    pub deaths: Vec<Death>,
    /// Of every kind.
    pub pods: Vec<NodePod>,
}

impl NodeView {
    pub fn new<'a>(
        node: &NodeObject,
        policies: impl IntoIterator<Item = &'a Policy>,
        pods: impl IntoIterator<Item = &'a WatchedPod>,
        gpu_resources: &GpuResources,
        dra: &Dra,
    ) -> Self {
        let mut live: Vec<&WatchedPod> = pods.into_iter().collect();
        let deaths = live.iter().filter_map(|pod| pod.death.clone()).collect();
        live.retain(|pod| !pod.is_finished);
        live.sort_by_key(|pod| (pod.record.created, &pod.record.uid));
        let mut pods: Vec<_> = live.iter().map(|pod| pod.record.clone()).collect();
        let without_dra = NodeRecord::new(node, gpu_resources);
        let record = dra.count(without_dra.clone(), &mut pods);
        let policy = Policy::choose(policies, &record);
        let reserve = policy.map(Policy::reserve).unwrap_or_default();
        let usage = Usage::on(&record, &pods);
        let mut view = Self {
            policy: policy.map(|policy| policy.name.clone()).unwrap_or_default(),
            max_slowdown: policy.and_then(|policy| policy.max_slowdown),
            allocatable_millicpus: record.allocatable.cpu,
            millicpus_for_scavengers: usage.left_for_scavengers(&record, reserve).cpu,
            node_uid: node.uid().unwrap_or_default(),
            borrows: policy.is_some_and(|policy| policy.borrow_unused_cpu),
            shares_per_gpu: usize::try_from(
                reserve.of_kind(GpuKind::named("nvidia.com/gpu")).cpu / 1000,
            )
            .unwrap_or(0),
            unhealthy_gpus: without_dra.gpu_capacity - without_dra.gpus,
            rival: rival::in_labels(node.labels())
                .or(dra.offers_gpus(&record).then_some(Rival::DraDriver)),
            driver_is_paused: rival::driver_is_paused(node.labels()),
            occupants: Occupants {
                allocatable_memory: record.allocatable.memory,
                firm_memory: usage.firm(reserve).memory,
                kubelet_reads_weights: reads_weights(&node.status.node_info.kubelet_version),
                ..Occupants::default()
            },
            deaths,
            ..Self::default()
        };
        for (pod, WatchedPod { is_nvidias_plugin, .. }) in pods.iter().zip(live) {
            // Until its claim is read, a GPU pod looks like a protected one, and must not be confined.
            let is_in_doubt = pod.kind == PodKind::Protected && pod.has_unknown_claim();
            let kind = if is_in_doubt { PodKind::Other } else { pod.kind };
            let key = (pod.namespace.to_string(), pod.name.to_string());
            view.pods.push(NodePod { key: key.clone(), uid: pod.uid.to_string(), kind });
            if *is_nvidias_plugin {
                view.rival.get_or_insert(Rival::Pod(format!("{}/{}", key.0, key.1)));
            }
            if pod.kind == PodKind::Gpu {
                let charge = Some(pod.charge(reserve).cpu).filter(|cpu| *cpu > 0);
                let owed = charge.unwrap_or(record.even_share().times(pod.gpus).cpu);
                let owed_millicpus = u64::try_from(owed).unwrap_or(0);
                let lends = view.borrows && !pod.is_weightless_gpu_pod();
                view.occupants.gpu_pods.push(pod.uid.clone());
                view.gpu_pods.push(GpuPod {
                    key,
                    record: pod.clone(),
                    charged_memory: pod.charge(reserve).memory,
                    owed_millicpus,
                    lends,
                    claimed: dra.uuids_of(pod),
                });
            }
            match kind.is_backfill() {
                true => view.occupants.backfill.push(pod.clone()),
                false => view.occupants.others.push(pod.uid.to_string()),
            }
        }
        view
    }

    pub fn backfill_pods(&self) -> impl Iterator<Item = &NodePod> {
        self.pods.iter().filter(|pod| pod.kind.is_backfill())
    }

    pub fn scavengers(&self) -> impl Iterator<Item = &PodRecord> {
        self.occupants.backfill.iter().filter(|pod| pod.kind == PodKind::Scavenger)
    }
}

/// Whether a kubelet of this version reads a pod's CPU weight back as its request.
fn reads_weights(kubelet_version: &str) -> bool {
    let minor = kubelet_version.strip_prefix("v1.").and_then(|rest| rest.split('.').next());
    minor.and_then(|minor| minor.parse::<u32>().ok()).is_none_or(|minor| minor >= 36)
}

#[cfg(test)]
mod tests {
    use gpu_backfill_policy::api::objects::{ClaimObject, SliceObject};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn view(pods: &[Value]) -> NodeView {
        view_of(json!({"nvidia.com/gpu": "2"}), pods, &Dra::default())
    }

    fn view_of(offered: Value, pods: &[Value], dra: &Dra) -> NodeView {
        let status = json!({"capacity": offered, "allocatable": offered});
        let node = from_value(json!({"metadata": {"name": "n"}, "status": status})).unwrap();
        let policy = Policy::from_stored("all", &json!({"reservePerGpu": {"cpu": "2500m"}}));
        let resources = GpuResources::default();
        let live =
            |pod: &Value| WatchedPod::new(&from_value(pod.clone()).unwrap(), &Default::default());
        let pods: Vec<_> = pods.iter().filter_map(live).collect();
        NodeView::new(&node, [&policy], &pods, &resources, dra)
    }

    #[test]
    fn only_whole_cpus_of_the_reserve_become_shares() {
        assert_eq!(view(&[]).shares_per_gpu, 2);
    }

    #[test]
    fn a_gpu_pod_without_a_request_is_charged_its_reserve_until_it_finishes() {
        let pod = |phase| {
            let container = json!({"resources": {"requests": {"nvidia.com/gpu": "2"}}});
            json!({"spec": {"containers": [container]}, "status": {"phase": phase}})
        };
        assert_eq!(view(&[pod("Running")]).gpu_pods[0].owed_millicpus, 5000);
        assert_eq!(view(&[pod("Succeeded")]).gpu_pods, []);
    }

    #[test]
    fn with_no_reserve_either_it_is_owed_its_gpus_even_share() {
        let offered = json!({"cpu": "16", "nvidia.com/gpu": "8"});
        let node = json!({"status": {"capacity": offered, "allocatable": offered}});
        let container = json!({"resources": {"requests": {"nvidia.com/gpu": "3"}}});
        let pod = from_value(json!({"spec": {"containers": [container]}})).unwrap();
        let (node, resources) = (from_value(node).unwrap(), GpuResources::default());
        let pod = WatchedPod::new(&pod, &Default::default());
        let view = NodeView::new(&node, [], &pod, &resources, &Dra::default());
        assert_eq!(view.gpu_pods[0].owed_millicpus, 6000);
    }

    #[test]
    fn a_kubelet_of_unknown_version_is_taken_to_read_weights() {
        let versions = ["v1.35.9-eks-1", "v1.36.0", "v1.100.1+k3s1", "v2.0.0", ""];
        assert_eq!(versions.map(reads_weights), [false, true, true, true, true]);
    }

    /// Two GPUs, of which the first is unhealthy.
    fn slice(generation: i64) -> SliceObject {
        let device = |gpu: usize| {
            let taints = [json!([{"key": "xid", "effect": "NoSchedule"}]), json!([])];
            let attributes = json!({"uuid": {"string": format!("GPU-{generation}-{gpu}")}});
            json!({"name": format!("gpu-{gpu}"), "attributes": attributes, "taints": taints[gpu]})
        };
        let spec = json!({
            "driver": "gpu.nvidia.com", "nodeName": "n", "devices": [device(0), device(1)],
            "pool": {"name": "n", "generation": generation},
        });
        from_value(json!({"metadata": {"name": generation.to_string()}, "spec": spec})).unwrap()
    }

    fn claim(name: &str, driver: &str, admin: bool) -> ClaimObject {
        let given = json!({"driver": driver, "pool": "n", "device": "gpu-1", "adminAccess": admin});
        let request = json!({"exactly": {"deviceClassName": driver, "adminAccess": admin}});
        from_value(json!({
            "metadata": {"namespace": "a", "name": name},
            "spec": {"devices": {"requests": [request]}},
            "status": {"allocation": {"devices": {"results": [given]}}},
        }))
        .unwrap()
    }

    fn claimant(name: &str, claim: &str) -> Value {
        let claims = json!([{"name": "gpu", "resourceClaimName": claim}]);
        json!({
            "metadata": {"namespace": "a", "name": name, "uid": name},
            "spec": {"nodeName": "n", "schedulerName": "gpu-backfill", "resourceClaims": claims},
        })
    }

    #[test]
    fn a_claim_for_a_gpu_makes_a_gpu_pod_and_is_charged_once() {
        let slices = [slice(2), slice(1)];
        let claims = [
            claim("gpu", "gpu.nvidia.com", false),
            claim("admin", "gpu.nvidia.com", true),
            claim("nic", "nic.example.com", false),
        ];
        let dra = Dra {
            slices: slices.iter().collect(),
            claims: claims.iter().collect(),
            ..Dra::default()
        };
        let pods = [("1", "gpu"), ("2", "gpu"), ("3", "admin"), ("4", "nic"), ("5", "unread")];
        let view = view_of(json!({}), &pods.map(|(name, claim)| claimant(name, claim)), &dra);

        let gpu_pods = view.gpu_pods.iter().map(|pod| (pod.owed_millicpus, pod.claimed.join(",")));
        assert_eq!(
            Vec::from_iter(gpu_pods),
            [(2500, "GPU-2-1".into()), (0, "GPU-2-1".into()), (0, String::new())]
        );
        assert_eq!(Vec::from_iter(view.backfill_pods().map(|pod| &*pod.uid)), ["4"]);
        assert_eq!((view.shares_per_gpu, view.unhealthy_gpus), (2, 0));
        assert_eq!(view.rival, Some(Rival::DraDriver));
    }

    #[test]
    fn nvidias_plugin_is_known_by_its_daemon_set_before_it_serves() {
        let pod = |kind| {
            let owner = json!({
                "apiVersion": "apps/v1", "kind": kind, "name": "nvdp-nvidia-device-plugin", "uid": "1",
            });
            json!({"metadata": {"namespace": "gpu", "name": "nvdp-x", "ownerReferences": [owner]}})
        };
        assert_eq!(view(&[pod("DaemonSet")]).rival, Some(Rival::Pod("gpu/nvdp-x".into())));
        assert_eq!(view(&[pod("Job")]).rival, None);
    }
}
