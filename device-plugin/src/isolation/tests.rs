//! Isolation on a folder that stands for a node.

use std::{fs, path::PathBuf};

use crate::cores::{Core, Topology};
use tempfile::TempDir;

use super::*;

const PODS: [&str; 4] = ["backfill", "pinned", "gpu", "other"];

/// A cgroup v1 node of six CPUs. The backfill pod `pinned` has CPU 5 to itself.
struct Node {
    mount: TempDir,
    view: NodeView,
    assignments: Assignments,
    offer: Offer,
    is_settled: bool,
}

fn key(name: &str) -> (String, String) {
    ("default".to_owned(), name.to_owned())
}

impl Node {
    fn new() -> Self {
        let backfill =
            |name: &str| NodePod { key: key(name), uid: name.to_owned(), kind: PodKind::Evictable };
        let core = |cpu| Core { cpus: CpuSet::from_iter([cpu]), numa_node: None };
        let mut node = Self {
            mount: TempDir::new().unwrap(),
            view: NodeView {
                gpu_pods: vec![GpuPod {
                    key: key("gpu"),
                    owed_millicpus: 2000,
                    lends: false,
                    ..GpuPod::default()
                }],
                pods: vec![backfill("backfill"), backfill("pinned")],
                ..NodeView::default()
            },
            assignments: PODS.map(|name| (key(name), Assignment::default())).into(),
            offer: Offer::new(Topology::new((0..6).map(core).collect()), &[], 0, |_| None),
            is_settled: false,
        };
        node.assignments.get_mut(&key("pinned")).unwrap().exclusive_cpus.extend([5]);
        for pod in PODS {
            fs::create_dir_all(node.file(pod).parent().unwrap()).unwrap();
            fs::write(node.file(pod), if pod == "pinned" { "5" } else { "0-4" }).unwrap();
        }
        fs::write(node.mount.path().join("cpuset/kubepods/cpuset.cpus"), "0-5").unwrap();
        node
    }

    fn file(&self, pod: &str) -> PathBuf {
        self.mount.path().join(format!("cpuset/kubepods/pod{pod}/container/cpuset.cpus"))
    }

    fn cpus(&self) -> [String; 4] {
        PODS.map(|pod| fs::read_to_string(self.file(pod)).unwrap().trim().to_owned())
    }

    fn write(&self, file: &str, content: &str) {
        let file = self.mount.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, content).unwrap();
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.mount.path().join(file)).unwrap().trim().to_owned()
    }

    fn isolator(&self) -> Isolator {
        let root = || self.mount.path().to_owned();
        Isolator::new(Mounts {
            cgroups: root(),
            proc: root(),
            sysfs: root(),
            kubelet: root(),
            images: root(),
        })
    }

    fn reconcile(&self, isolator: &mut Isolator) -> Result<Outcome> {
        let Self { view, assignments, offer, is_settled, .. } = self;
        isolator.reconcile(&Situation {
            view,
            assignments,
            gpus: &[],
            offer,
            is_settled: *is_settled,
        })
    }
}

#[test]
fn only_unpinned_backfill_is_moved_and_it_never_gets_a_pinned_cpu() {
    let node = Node::new();
    let mut isolator = node.isolator();
    assert_eq!(node.reconcile(&mut isolator).unwrap().confined_pods, 1);
    assert_eq!(node.cpus(), ["0-2", "5", "0-4", "0-4"]);
    isolator.undo().unwrap();
    assert_eq!(node.cpus(), ["0-4", "5", "0-4", "0-4"]);
}

#[test]
fn only_a_scavenger_runs_on_the_cpus_of_a_pod_that_lends_and_never_on_its_shares() {
    let mut node = Node::new();
    let mut isolator = node.isolator();
    let mut cpus_of = |node: &mut Node, kind, lends| {
        (node.view.pods[0].kind, node.view.gpu_pods[0].lends) = (kind, lends);
        node.reconcile(&mut isolator).unwrap();
        node.cpus()[0].clone()
    };
    assert_eq!(cpus_of(&mut node, PodKind::Evictable, true), "0-2");
    assert_eq!(cpus_of(&mut node, PodKind::Scavenger, false), "0-2");
    assert_eq!(cpus_of(&mut node, PodKind::Scavenger, true), "0-4");
    node.assignments.get_mut(&key("gpu")).unwrap().shares.extend([1]);
    assert_eq!(cpus_of(&mut node, PodKind::Scavenger, true), "0,2-4");
}

#[test]
fn what_a_killed_process_left_confined_is_released_by_the_next() {
    let mut node = Node::new();
    node.reconcile(&mut node.isolator()).unwrap();
    node.view.gpu_pods.clear();
    node.reconcile(&mut node.isolator()).unwrap();
    assert_eq!(node.cpus()[0], "0-4");
}

#[test]
fn a_cpuset_rewritten_by_someone_else_is_put_right_only_while_a_gpu_pod_runs() {
    let mut node = Node::new();
    let mut isolator = node.isolator();
    node.reconcile(&mut isolator).unwrap();
    fs::write(node.file("backfill"), "0-4").unwrap();
    node.reconcile(&mut isolator).unwrap();
    assert_eq!(node.cpus()[0], "0-2");

    node.view.gpu_pods.clear();
    node.reconcile(&mut isolator).unwrap();
    fs::write(node.file("backfill"), "1").unwrap();
    node.reconcile(&mut isolator).unwrap();
    assert_eq!(node.cpus()[0], "1");
}

#[test]
fn a_settled_node_is_not_read_again_but_for_a_new_container_or_new_cpus() {
    let mut node = Node::new();
    node.is_settled = true;
    let mut isolator = node.isolator();
    let mut after_rewriting = |node: &Node, container: &str| {
        let file = format!("cpuset/kubepods/podbackfill/{container}/cpuset.cpus");
        node.write(&file, "0-4");
        assert_eq!(node.reconcile(&mut isolator).unwrap().confined_pods, 1);
        node.read(&file)
    };
    for container in ["container", "restarted"] {
        assert_eq!([(); 3].map(|()| after_rewriting(&node, container)), ["0-2", "0-2", "0-4"]);
    }
    node.is_settled = false;
    assert_eq!(after_rewriting(&node, "container"), "0-2");
    (node.is_settled, node.view.gpu_pods[0].owed_millicpus) = (true, 3000);
    assert_eq!(after_rewriting(&node, "container"), "0-1");
}

#[test]
fn stopping_after_a_failed_read_still_undoes_everything_or_says_that_it_cannot() {
    let node = Node::new();
    let after_a_failure = || {
        let mut isolator = node.isolator();
        node.write("cpuset/kubepods/cpuset.cpus", "0-5");
        node.reconcile(&mut isolator).unwrap();
        node.write("cpuset/kubepods/cpuset.cpus", "nonsense");
        assert!(node.reconcile(&mut isolator).is_err() && node.cpus()[0] == "0-2");
        isolator
    };
    after_a_failure().undo().unwrap();
    assert_eq!(node.cpus()[0], "0-4");
    let isolator = after_a_failure();
    fs::remove_dir_all(node.mount.path().join("cpuset/kubepods")).unwrap();
    assert!(isolator.undo().unwrap_err().to_string().starts_with("there is no kubepods cgroup"));
}

#[test]
fn under_a_kubelet_that_reads_weights_a_scavenger_is_idle_only_if_that_reads_as_no_request() {
    for (reads_weights, shown, expected) in
        [(false, "0", ["1", "0-4"]), (true, "2", ["1", "0-4"]), (true, "0", ["0", "0-2"])]
    {
        let mut node = Node::new();
        (node.view.pods[0].kind, node.view.gpu_pods[0].lends) = (PodKind::Scavenger, true);
        let scavenger = gpu_backfill_policy::PodRecord {
            uid: "backfill".into(),
            kind: PodKind::Scavenger,
            ..Default::default()
        };
        node.view.occupants.backfill.push(scavenger);
        node.view.occupants.kubelet_reads_weights = reads_weights;
        for group in ["gpu-backfill-trial", "podbackfill"] {
            node.write(&format!("cpu/kubepods/{group}/cpu.idle"), "1");
            node.write(&format!("cpu/kubepods/{group}/cpu.shares"), shown);
        }
        let mut isolator = node.isolator();
        node.reconcile(&mut isolator).unwrap();
        assert_eq!(
            [node.read("cpu/kubepods/podbackfill/cpu.idle"), node.cpus()[0].clone()],
            expected
        );
        assert_eq!(isolator.misreads_idle(), expected[0] == "0");
    }
}

#[test]
fn backfill_is_kept_off_numa_nodes_that_have_no_cpus() {
    let node = Node::new();
    node.write("devices/system/node/has_cpu", "0-1");
    node.write("devices/system/node/has_memory", "0-2,10");
    let file = |pod| format!("cpuset/kubepods/pod{pod}/container/cpuset.mems");
    for pod in PODS {
        node.write(&file(pod), if pod == "pinned" { "1" } else { "0-2,10" });
    }
    node.reconcile(&mut node.isolator()).unwrap();
    assert_eq!(PODS.map(|pod| node.read(&file(pod))), ["0-1", "1", "0-2,10", "0-2,10"]);
}
