//! What is kept from backfill for pods that use more than they request. The node has 16 CPUs, 64Gi
//! and 4 GPUs, so its margin is 3.84Gi and a GPU's part is 4 CPUs and 16Gi.

use gpu_backfill_policy::Ledger;
use gpu_backfill_policy::api::names;
use gpu_backfill_policy::model::refusal::Reason;
use gpu_backfill_policy::model::safeguards::NodeReport;
use gpu_backfill_policy::report::status;
use serde_json::{Value, json};

use crate::world::*;

fn open() -> Value {
    let backfill = json!({"allowProtected": true, "limit": {"cpu": "100%", "memory": "100%"}});
    json!({"backfill": backfill, "scavengers": {"enabled": true, "borrowUnusedCpu": true}})
}

fn guarded() -> Object {
    node("n", 16, 4)
}

/// Its plugin has stopped, at this second if the operator has noted that.
fn down(since: Option<i64>) -> Object {
    let noted = json!({"annotations": {names::SAFEGUARD_DOWN_SINCE: since.map(at)}});
    let stopped = json!({names::MEMORY_BACKSTOP: 0, names::ISOLATION: 0});
    guarded().with(json!({"metadata": noted, "status": {"allocatable": stopped}}))
}

fn on(node: Object, pods: &[Object]) -> Ledger {
    cluster(open(), &[node], &Vec::from_iter(pods.iter().map(|pod| pod.clone().on("n"))))
}

fn with_memory(pod: Object, gibibytes: i64) -> Object {
    pod.request("memory", json!(format!("{gibibytes}Gi")))
}

/// For an evictable pod, a scavenger and a protected pod: the most gibibytes, and why not one more.
fn most_memory(ledger: &Ledger) -> [(i64, Reason); 3] {
    let kinds: [fn(i64) -> Object; 3] = [
        |gibibytes| with_memory(evictable("p", 1), gibibytes),
        |gibibytes| scavenger("p", 1, gibibytes),
        |gibibytes| with_memory(protected("p", 1), gibibytes),
    ];
    kinds.map(|pod| (1..).find_map(|n| Some((n - 1, judge(ledger, &pod(n)).err()?))).unwrap())
}

fn reported(mut ledger: Ledger, report: NodeReport) -> Ledger {
    ledger.apply_cpu_report(&report.to_lease("n"), now());
    ledger
}

#[test]
fn a_backstop_keeps_its_margin_and_protected_pods_stay_out_of_a_gpu_pods_reach() {
    let ledger = on(guarded(), &[with_memory(gpu("g", 1, 1), 8).limit("memory", "40Gi")]);
    let margin = (52, Reason::MemoryMargin);
    assert_eq!(most_memory(&ledger), [margin, margin, (24, Reason::GpuPodsShare)]);
}

#[test]
fn a_gpu_pods_reach_counts_from_when_its_node_is_chosen_and_never_refuses_it() {
    let (trainer, job) = (with_memory(gpu("g", 1, 4), 8), with_memory(protected("p", 1), 8));
    let mut ledger = on(guarded(), &[]);
    ledger.assume(&trainer.pod(), Some("n"), now());
    assert_eq!(judge(&ledger, &job), Err(Reason::GpuPodsShare));
    ledger.bind(&trainer.pod(), "n", now()).unwrap();
    assert_eq!(judge(&ledger, &job), Err(Reason::GpuPodsShare));

    let mut ledger = on(guarded(), &[]);
    ledger.bind(&job.pod(), "n", now()).unwrap();
    ledger.bind(&trainer.pod(), "n", now()).unwrap();
}

#[test]
fn without_a_backstop_each_gpu_pod_keeps_its_limit_or_else_its_request_or_its_even_share() {
    let limited = with_memory(gpu("limited", 1, 1), 2).limit("memory", "5Gi");
    let (small, large) = (with_memory(gpu("small", 1, 1), 2), with_memory(gpu("large", 1, 1), 20));
    let mut half_limited = limited.clone();
    half_limited.0["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "free"}));
    for (pods, expected) in [
        (vec![limited], 64 - 5),
        (vec![half_limited], 64 - 16),
        (vec![with_memory(gpu("g", 1, 2), 0)], 64 - 32),
        (vec![small, large], 64 - 16 - 20),
    ] {
        let borrowed = (expected, Reason::NoMemoryBackstop);
        let found = most_memory(&on(guarded().without_plugin(), &pods));
        assert_eq!(found, [borrowed, borrowed, (expected, Reason::GpuPodsShare)]);
    }
}

#[test]
fn a_gpu_pod_that_arrives_has_the_margin_cleared_for_it() {
    let backfill = [scavenger("old", 1, 20).started(0), with_memory(evictable("young", 1), 20)];
    let beside = |gibibytes| [&backfill[..], &[with_memory(gpu("g", 1, 1), gibibytes)]].concat();
    assert_eq!(due(&on(guarded(), &beside(20))), [""; 0]);
    assert_eq!(due(&on(guarded(), &beside(21))), ["young memory_margin"]);
}

#[test]
fn backfill_within_reach_goes_where_no_backstop_is_live_but_not_while_the_plugin_restarts() {
    let trainer = with_memory(gpu("g", 0, 1), 8).limit("memory", "30Gi");
    let pods = [trainer, scavenger("old", 1, 20).started(0), with_memory(evictable("new", 1), 20)];
    for (node, expected) in [
        (guarded(), vec![]),
        (down(None), vec![]),
        (down(Some(701)), vec![]),
        (down(Some(700)), vec!["new no_memory_backstop"]),
        (guarded().without_plugin(), vec!["new no_memory_backstop"]),
    ] {
        assert_eq!(due(&on(node, &pods)), expected);
    }
    let clock = |node: Object| node.node().safeguards.due_down_since(now());
    let clocks = [down(None), down(Some(5)), guarded(), guarded().without_plugin()].map(clock);
    assert_eq!(clocks, [Some(now()), Some(at(5)), None, None]);
}

#[test]
fn a_plugin_that_restarts_evicts_no_scavenger_for_a_gpu_pod_without_a_cpu_request() {
    let pods = [gpu("g", 0, 1), other("daemon", 2), scavenger("s", 15, 1)];
    assert_eq!(due(&on(down(Some(701)), &pods)), [""; 0]);
    assert_eq!(due(&on(down(Some(700)), &pods)), ["s cpu_needed"]);
}

#[test]
fn memory_that_pods_use_beyond_their_requests_is_not_lent_while_the_backstop_says_so() {
    let report = NodeReport { memory_beyond_requests: 30 << 30, ..NodeReport::default() };
    let pods = [with_memory(gpu("g", 1, 1), 8).limit("memory", "8Gi")];
    assert_eq!(most_memory(&reported(on(guarded(), &pods), report))[0], (22, Reason::MemoryMargin));
    assert_eq!(most_memory(&reported(on(down(None), &pods), report))[0].0, 52);
}

#[test]
fn the_memory_of_gpus_is_never_lent_whichever_of_node_and_report_comes_first() {
    let report = NodeReport { gpu_memory: 24 << 30, ..NodeReport::default() };
    let mut early = reported(cluster(open(), &[], &[]), report);
    early.apply_node(guarded().node());
    for ledger in [early, reported(on(guarded(), &[]), report)] {
        assert_eq!(most_memory(&ledger).map(|(most, _)| most), [36, 36, 40]);
    }
    let absurd = NodeReport { gpu_memory: u64::MAX, memory_beyond_requests: u64::MAX, ..report };
    assert_eq!(most_memory(&reported(on(guarded(), &[]), absurd))[0].0, 0);
}

#[test]
fn a_gpu_pod_no_cpu_keeps_its_even_share_from_new_backfill_and_evicts_none() {
    let most_cpu = |gpus| {
        let ledger = on(guarded(), &[gpu("g", 0, gpus).limit("memory", "1Gi")]);
        [evictable, protected].map(|pod| {
            (1..).find_map(|cpu| Some((cpu - 1, judge(&ledger, &pod("p", cpu)).err()?))).unwrap()
        })
    };
    assert_eq!(most_cpu(1), [(12, Reason::GpuPodsShare); 2]);
    assert_eq!(most_cpu(4), [(1, Reason::GpuPodsShare); 2]);
    assert_eq!(due(&on(guarded(), &[gpu("g", 0, 4), evictable("e", 16)])), [""; 0]);
    assert!(judge(&on(guarded(), &[gpu("g", 0, 3)]), &gpu("p", 16, 1)).is_ok());
}

#[test]
fn a_node_whose_kubelet_would_misread_idle_borrows_nothing_and_the_status_says_so() {
    let report = NodeReport { misreads_idle: true, ..NodeReport::default() };
    let said = |ledger: Ledger| {
        let status = status::of(&ledger, ledger.policies().next().unwrap(), None, None, now());
        let condition = status.conditions.into_iter().find(|c| c.type_ == "CpuNotBorrowed");
        (ledger.node("n").unwrap().borrows(), condition.unwrap().status)
    };
    assert_eq!(said(on(guarded(), &[])), (true, "False".into()));
    assert_eq!(said(reported(on(guarded(), &[]), report)), (false, "True".into()));
}
