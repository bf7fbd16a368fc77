//! The backstop on a folder that stands for a node with cgroup v2. The kernel's part is tested on
//! real nodes.

use std::{
    fs,
    time::{Duration, Instant},
};

use gpu_backfill_policy::{PodKind, PodRecord};
use k8s_openapi::jiff::Timestamp;
use tempfile::TempDir;
use tokio::sync::mpsc::unbounded_channel;

use super::{Occupants, OwnPod, Pass, Setup, keeper::Keeper, victims::PATIENCE};
use crate::machine::{Mounts, tree};

const MIB: i64 = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// Amounts are MiB. 10,000 are allocatable, so pods are evicted at 600 left and killed at 400.
struct Node {
    root: TempDir,
    occupants: Occupants,
    now: Instant,
}

impl Node {
    /// The backfill pods `a` and `b` hold 3,000 each, and `b` is the first to go.
    fn new() -> Self {
        let record = |uid: &str, kind| PodRecord { uid: uid.into(), kind, ..Default::default() };
        let occupants = Occupants {
            allocatable_memory: 10_000 * MIB,
            firm_memory: 1000 * MIB,
            backfill: vec![record("a", PodKind::Scavenger), record("b", PodKind::Evictable)],
            others: vec!["other".into()],
            ..Occupants::default()
        };
        let root = tree(&[
            ("cgroup.controllers", ""),
            ("loadavg", "0.1 0.1 0.1 1/500 77"),
            ("sys/kernel/pid_max", "32768"),
            ("sys/kernel/threads-max", "99999"),
            ("kubepods/cgroup.kill", ""),
            ("kubepods/memory.high", "max"),
            ("kubepods/pids.max", "1200"),
            ("kubepods/pids.current", "100"),
            ("kubepods/podother/pids.max", "max"),
            ("kubepods/podother/cpu.weight", "1"),
        ]);
        let node = Self { root, occupants, now: Instant::now() };
        node.write("memory.max", 10_100 * MIB);
        node.set_machine_available(20_000);
        for pod in ["poda", "podb"] {
            for (file, value) in [("cpu.weight", 1), ("pids.max", 4096), ("pids.current", 10)] {
                node.write(&format!("{pod}/{file}"), value);
            }
            for (container, held) in [("sandbox", 1), ("main", 3000), ("crio-conmon-1", 1)] {
                node.write(&format!("{pod}/{container}/cgroup.kill"), 0);
                node.write(&format!("{pod}/{container}/cgroup.procs"), "");
                node.hold(&format!("{pod}/{container}"), held, 0);
            }
            node.hold(pod, 3000, 0);
        }
        node.hold(".", 6000, 0);
        node
    }

    fn write(&self, file: &str, content: impl ToString) {
        let file = self.root.path().join("kubepods").join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, content.to_string()).unwrap();
    }

    fn read(&self, file: &str) -> i64 {
        let text = fs::read_to_string(self.root.path().join("kubepods").join(file)).unwrap();
        text.trim().parse().unwrap_or(i64::MAX)
    }

    fn hold(&self, group: &str, private: i64, cache: i64) {
        self.write(&format!("{group}/memory.stat"), format!("active_file {}\n", cache * MIB));
        self.write(&format!("{group}/memory.current"), (private + cache) * MIB);
    }

    fn set_machine_available(&self, available: i64) {
        let unused =
            "Active(anon) Inactive(anon) Active(file) Inactive(file) Unevictable Dirty Writeback";
        let unused = String::from_iter(unused.split(' ').map(|name| format!("{name}: 0 kB\n")));
        let text = format!("MemTotal: 99999999 kB\nMemAvailable: {} kB\n", available * 1024);
        self.write("../meminfo", text + &unused);
    }

    fn exit(&self, pod: &str) {
        self.hold(&format!("{pod}/main"), 0, 0);
        self.hold(pod, 1, 0);
    }

    fn keeper(&self) -> Keeper {
        // A file system with no blocks, so that no disk is short.
        let (root, empty) = (|| self.root.path().to_owned(), || "/proc".into());
        let mounts = Mounts {
            cgroups: root(),
            proc: root(),
            sysfs: root(),
            kubelet: empty(),
            images: empty(),
        };
        let own_pod = Some(OwnPod { uid: "other".into(), millicpus: 10 });
        Keeper::new(Setup {
            mounts,
            cpus: 1,
            guards_memory: true,
            own_pod,
            removals: unbounded_channel().0,
        })
    }

    fn look(&mut self, keeper: &mut Keeper, after: Duration) -> Pass {
        self.now += after;
        let pass = keeper.pass(&self.occupants, self.now);
        assert!(pass.failure.is_none(), "{:?}", pass.failure);
        assert!(pass.other_failure.is_none(), "{:?}", pass.other_failure);
        pass
    }

    /// Returns whom it ended.
    fn pass(&mut self, keeper: &mut Keeper, after: Duration) -> Vec<String> {
        let endings = self.look(keeper, after).endings;
        endings.iter().map(|it| format!("{} {}", it.pod.uid, it.manner.label())).collect()
    }

    /// A keeper that has just ended `b`, with so much left.
    fn short(&mut self, left: i64, manner: &str) -> Keeper {
        let mut keeper = self.keeper();
        self.hold(".", 10_000 - left, 0);
        assert_eq!(self.pass(&mut keeper, SECOND), [format!("b {manner}")]);
        keeper
    }

    fn killed(&self) -> [i64; 4] {
        let groups = ["podb/main", "podb/sandbox", "podb/crio-conmon-1", "poda/main"];
        groups.map(|group| self.read(&format!("{group}/cgroup.kill")))
    }

    fn is_as_it_began(&self) -> bool {
        ["podb/cpu.weight", "memory.high"].map(|file| self.read(file)) == [1, i64::MAX]
    }
}

#[test]
fn cache_ends_nobody_but_is_held_below_what_the_kubelet_evicts_for() {
    let mut node = Node::new();
    let mut keeper = node.keeper();
    node.hold(".", 6000, 4000);
    assert_eq!(node.pass(&mut keeper, SECOND), [""; 0]);
    assert_eq!(node.read("memory.high") / MIB, 9936);
    node.hold(".", 6000, 3800);
    node.pass(&mut keeper, SECOND);
    assert_eq!(node.read("memory.high") / MIB, 9760);
}

#[test]
fn the_plugin_has_the_cpu_first_only_while_memory_is_tight_and_no_kubelet_would_misread_it() {
    let mut node = Node::new();
    // As a killed process has left it.
    node.write("podother/cpu.weight", 9999);
    let mut keeper = node.keeper();
    for (used, is_misread, weight) in [
        (6000, false, 1),
        (8000, false, 9999),
        (6000, false, 1),
        (8000, true, 1),
        (8000, false, 9999),
    ] {
        node.hold(".", used, 0);
        node.occupants.kubelet_reads_weights = is_misread;
        node.pass(&mut keeper, SECOND);
        assert_eq!(node.read("podother/cpu.weight"), weight, "{used}");
    }
    drop(keeper);
    assert_eq!(node.read("podother/cpu.weight"), 1);
}

#[test]
fn the_brake_holds_until_the_last_victims_memory_is_back_however_long_that_takes() {
    let mut node = Node::new();
    node.exit("poda");
    let mut keeper = node.short(300, "killed");
    node.occupants.backfill.clear();
    assert!(node.look(&mut keeper, PATIENCE * 10).memory.unwrap().brake_is_set);
    node.exit("podb");
    assert!(!node.look(&mut keeper, SECOND).memory.unwrap().brake_is_set);
}

#[test]
fn a_machine_that_others_fill_is_short_too_and_the_memory_of_its_gpus_is_not_free() {
    let mut node = Node::new();
    node.set_machine_available(5000);
    assert_eq!(node.pass(&mut node.keeper(), SECOND), [""; 0]);
    let nodes = "../devices/system/node";
    node.write(&format!("{nodes}/has_cpu"), "0");
    node.write(&format!("{nodes}/has_memory"), "0-1");
    let meminfo = format!("Node 1 MemTotal: 4608000 kB\nNode 1 MemFree: {} kB\n", 4400 * 1024);
    node.write(&format!("{nodes}/node1/meminfo"), meminfo);
    let pass = node.look(&mut node.keeper(), SECOND);
    let memory = pass.memory.unwrap();
    assert_eq!([memory.node.available, memory.of_gpus].map(|bytes| bytes / MIB), [500, 4500]);
    assert_eq!(pass.endings.len(), 1);
}

#[test]
fn what_firm_pods_use_beyond_their_charges_is_measured() {
    let mut node = Node::new();
    for (all, expected) in [(6900, 0), (8500, 1500)] {
        node.hold(".", all, 0);
        let memory = node.look(&mut node.keeper(), SECOND).memory.unwrap();
        assert_eq!(memory.beyond_requests / MIB, expected);
    }
}

#[test]
fn an_evicted_pod_is_killed_only_if_memory_falls_further_or_it_overstays() {
    let mut node = Node::new();
    let mut keeper = node.short(500, "evicted");
    assert_eq!((node.pass(&mut keeper, SECOND), node.killed()), (vec![], [0; 4]));
    node.hold(".", 9700, 0);
    assert_eq!(node.pass(&mut keeper, SECOND), ["b killed"]);
    assert_eq!((node.killed(), node.read("podb/cpu.weight")), ([1, 1, 0, 0], 9999));

    let mut keeper = node.short(500, "evicted");
    node.occupants.backfill[1].deletion = Some(Timestamp::UNIX_EPOCH);
    assert_eq!(node.pass(&mut keeper, PATIENCE), ["b killed"]);
}

#[test]
fn an_eviction_that_the_api_server_never_got_costs_no_second_pod() {
    let mut node = Node::new();
    let mut keeper = node.short(500, "evicted");
    assert_eq!(node.pass(&mut keeper, PATIENCE), ["b evicted"]);
}

#[test]
fn a_killed_pods_restarted_container_is_killed_again_but_its_sandbox_is_not() {
    let mut node = Node::new();
    let mut keeper = node.short(300, "killed");
    node.exit("podb");
    node.hold(".", 6700, 0);
    ["main", "sandbox"].into_iter().for_each(|it| node.write(&format!("podb/{it}/cgroup.kill"), 0));
    node.pass(&mut keeper, SECOND);
    assert_eq!((node.killed(), node.read("podb/cpu.weight")), ([0; 4], 1));
    node.hold("podb/main", 50, 0);
    assert_eq!(node.look(&mut keeper, PATIENCE * 9).killed_pods, 1);
    assert_eq!(node.killed(), [1, 0, 0, 0]);
}

#[test]
fn another_ends_only_if_the_first_is_stuck_and_the_brake_goes_with_the_last() {
    let mut node = Node::new();
    let mut keeper = node.short(300, "killed");
    assert_eq!(node.pass(&mut keeper, PATIENCE / 2), [""; 0]);
    assert_eq!(node.pass(&mut keeper, PATIENCE / 2), ["a killed"]);
    node.write("memory.high", "max");
    node.pass(&mut keeper, SECOND);
    assert_eq!(node.read("memory.high") / MIB, 9760, "systemd's value is replaced again");
    node.exit("poda");
    node.pass(&mut keeper, SECOND);
    assert_eq!(node.read("memory.high") / MIB, 9760, "the first still holds its memory");
    node.exit("podb");
    node.pass(&mut keeper, SECOND);
    assert_eq!(node.read("memory.high"), i64::MAX);
}

#[test]
fn no_weight_is_changed_under_a_kubelet_that_reads_it_back() {
    let mut node = Node::new();
    node.occupants.kubelet_reads_weights = true;
    let _keeper = node.short(300, "killed");
    assert_eq!((node.killed(), node.read("podb/cpu.weight")), ([1, 1, 0, 0], 1));
}

#[test]
fn stopping_undoes_the_brake_and_the_next_process_undoes_what_a_killed_one_left() {
    let mut node = Node::new();
    let keeper = node.short(300, "killed");
    assert!(!node.is_as_it_began());
    drop(keeper);
    assert!(node.is_as_it_began());

    std::mem::forget(node.short(300, "killed"));
    node.hold(".", 6000, 0);
    node.pass(&mut node.keeper(), SECOND);
    assert!(node.is_as_it_began());
}

#[test]
fn backfill_is_capped_in_process_ids_but_never_above_the_kubelets_limit() {
    let mut node = Node::new();
    let caps = |node: &Node| ["poda", "podother"].map(|pod| node.read(&format!("{pod}/pids.max")));
    node.pass(&mut node.keeper(), SECOND);
    assert_eq!(caps(&node), [300, i64::MAX]);
    node.write("podother/pids.max", 128);
    node.pass(&mut node.keeper(), SECOND);
    assert_eq!(caps(&node), [128, 128]);
}
