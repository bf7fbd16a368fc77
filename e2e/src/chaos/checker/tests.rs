//! Hand-made histories, which show that the checker can fail.

use serde_json::json;

use super::{order::OVERTAKING, *};
use crate::objects::{GPU, PodBuilder, pod};

fn firm(name: &str, cpu: i64, memory: i64) -> PodBuilder {
    pod(name).cpu(cpu).memory(format!("{memory}Gi"))
}

fn gpu(name: &str, cpu: i64, memory: i64, gpus: i64) -> PodBuilder {
    firm(name, cpu, memory).container(json!({"resources": {"requests": {GPU: gpus.to_string()}}}))
}

fn evictable(name: &str, cpu: i64, memory: i64) -> PodBuilder {
    firm(name, cpu, memory).priority_class("gpu-backfill-evictable")
}

fn scavenger(name: &str, cpu: i64, memory: i64) -> PodBuilder {
    firm(name, 0, 0)
        .priority_class("gpu-backfill-scavenger")
        .limit("memory", format!("{memory}Gi"))
        .annotation("gpu-backfill.io/requests", &json!({"cpu": cpu.to_string()}).to_string())
}

fn node(name: &str) -> Node {
    Node { name: name.into(), gpus: 4, pod_slots: 110, has_plugin: true }
}

fn without_plugin() -> Node {
    Node { has_plugin: false, ..node("n") }
}

/// Binds the pods in turn.
fn history(node: Node, pods: &[PodBuilder]) -> Checker {
    let mut checker = Checker::new(vec![node]);
    for (version, pod) in (1..).zip(pods) {
        checker.observe(&pod.clone().bound_to("n").into(), version, false);
    }
    checker
}

#[track_caller]
fn assert_violations(checker: &Checker, expected: &[&str]) {
    let found = &checker.violations;
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    assert!(found.iter().zip(expected).all(|(found, part)| found.contains(part)), "{found:#?}");
}

/// The last pod passes at the size `most`, and is a violation at one more.
#[track_caller]
fn assert_bound(node: Node, most: i64, cause: &str, pods: impl Fn(i64) -> Vec<PodBuilder>) {
    assert_violations(&history(node.clone(), &pods(most)), &[]);
    assert_violations(&history(node, &pods(most + 1)), &[&format!("by {cause}")]);
}

#[track_caller]
fn assert_unsettled(checker: &Checker, part: &str) {
    let found = checker.unsettled();
    assert!(found.as_ref().is_some_and(|fault| fault.contains(part)), "{found:?}");
}

#[test]
fn the_checker_finds_each_kind_of_fault() {
    let mut checker = Checker::new(vec![node("n"), node("m")]);
    checker.observe(&evictable("full", 24, 1).bound_to("n").into(), 1, false);
    checker.observe(&gpu("waits", 20, 1, 1).into(), 2, false);
    assert_unsettled(&checker, "waits, though n has room");
    assert!(checker.violations.is_empty());
    checker.observe(&evictable("over", 1, 1).bound_to("n").into(), 3, false);
    checker.observe(&gpu("greedy", 21, 1, 1).bound_to("m").into(), 4, false);
    checker.observe(&gpu("greedy", 21, 1, 1).bound_to("m").into(), 5, true);
    assert_violations(&checker, &["\"over\"", "\"greedy\"", "the firm pod greedy was evicted"]);
}

#[test]
fn each_bound_on_memory_is_exact() {
    assert_bound(node("n"), 96, "Memory", |size| vec![evictable("a", 1, size)]);
    assert_bound(node("n"), 80, "Memory", |size| vec![gpu("a", 4, size, 1)]);
    assert_bound(node("n"), 64, "Memory", |size| vec![firm("a", 1, size)]);
    assert_bound(node("n"), 40, "Memory", |size| vec![gpu("a", 4, 80, 1), evictable("b", 1, size)]);
}

#[test]
fn backfill_is_charged_its_memory_limit() {
    let bursting = |pod: PodBuilder, size| vec![pod.limit("memory", format!("{size}Gi"))];
    assert_bound(node("n"), 96, "Memory", |size| bursting(evictable("a", 1, 1), size));
    assert_bound(node("n"), 64, "Memory", |size| bursting(firm("a", 1, 1), size));
}

#[test]
fn a_gpu_pod_that_requests_no_memory_is_charged_its_reserve() {
    assert_bound(node("n"), 56, "Memory", |size| vec![gpu("a", 16, 0, 4), evictable("b", 1, size)]);
    let late = history(node("n"), &[evictable("a", 1, 57), gpu("b", 16, 0, 4)]);
    assert_violations(&late, &[]);
    assert_unsettled(&late, "excess backfill, by memory");
}

#[test]
fn a_pod_may_wait_for_memory_alone() {
    let waiting = |size| {
        let mut checker = history(node("n"), &[evictable("a", 1, 90)]);
        checker.observe(&evictable("b", 1, size).into(), 2, false);
        checker
    };
    assert_unsettled(&waiting(6), "waits, though n has room");
    assert_eq!(waiting(7).unsettled(), None);
}

#[test]
fn a_gated_pod_waits_like_any_other() {
    let mut checker = Checker::new(vec![node("n")]);
    let gated = evictable("a", 1, 1).spec(json!({"schedulingGates": [{"name": "any"}]}));
    checker.observe(&gated.into(), 1, false);
    assert_unsettled(&checker, "waits, though n has room");
}

/// The first pod waits while the second is bound, and is bound itself that many writes later.
fn overtaken(node: Node, first: PodBuilder, second: PodBuilder, writes: u64) -> Checker {
    let mut checker = Checker::new(vec![node]);
    checker.observe(&first.clone().into(), 1, false);
    checker.observe(&second.bound_to("n").into(), 2, false);
    checker.observe(&first.bound_to("n").into(), 2 + writes, false);
    checker
}

#[test]
fn only_a_bind_that_was_in_flight_at_the_same_time_excuses_another() {
    let bursting = || evictable("a", 1, 1).limit("memory", "49Gi");
    let beside_gpu_pod = |pod, writes| overtaken(node("n"), pod, gpu("g", 20, 80, 1), writes);
    assert_violations(&beside_gpu_pod(bursting(), OVERTAKING), &[]);
    assert_violations(&beside_gpu_pod(bursting(), OVERTAKING + 1), &["by Memory"]);
    assert_violations(&beside_gpu_pod(evictable("a", 13, 1), 1), &["by Cpu"]);
}

#[test]
fn an_overtaken_pod_is_right_just_where_the_other_order_is() {
    // Each pair is wrong in the order in which it is stored.
    let protected = |size| firm("a", 1, 12).limit("memory", format!("{size}Gi"));
    for (node, first, second, is_right) in [
        (node("n"), protected(24), gpu("b", 24, 0, 4), true),
        (node("n"), protected(24), gpu("b", 24, 105, 4), false),
        (node("n"), evictable("a", 1, 41), gpu("b", 4, 80, 1), true),
        (without_plugin(), evictable("a", 1, 1), gpu("b", 16, 64, 4), true),
        (without_plugin(), scavenger("a", 1, 64), evictable("b", 1, 32), true),
        (without_plugin(), scavenger("a", 1, 64), evictable("b", 1, 33), false),
        (without_plugin(), scavenger("a", 1, 65), evictable("b", 1, 1), false),
    ] {
        assert_violations(&history(node.clone(), &[second.clone(), first.clone()]), &["by Memory"]);
        let expected: &[&str] = if is_right { &[] } else { &["by Memory"] };
        assert_violations(&overtaken(node, first, second, 2), expected);
    }
}

#[test]
fn scavengers_and_evictable_pods_share_one_limit_and_firm_pods_ignore_both() {
    assert_bound(node("n"), 4, "Cpu", |size| vec![scavenger("a", 20, 1), evictable("b", size, 1)]);
    assert_bound(node("n"), 4, "Cpu", |size| vec![evictable("a", 20, 1), scavenger("b", size, 1)]);
    assert_bound(node("n"), 6, "Memory", |size| {
        vec![evictable("a", 1, 90), scavenger("b", 1, size)]
    });
    assert_bound(node("n"), 20, "Cpu", |size| vec![scavenger("a", 24, 96), gpu("b", size, 80, 1)]);
}

#[test]
fn without_a_backstop_scavengers_get_none_of_the_memory_reserve() {
    assert_bound(node("n"), 96, "Memory", |size| vec![scavenger("a", 24, size)]);
    assert_bound(without_plugin(), 64, "Memory", |size| vec![scavenger("a", 24, size)]);
    assert_bound(without_plugin(), 96, "Memory", |size| vec![evictable("a", 24, size)]);
}

#[test]
fn every_free_gpu_keeps_a_pod_slot() {
    let small = || Node { pod_slots: 6, ..node("n") };
    assert_bound(small(), 2, "Cpu", |count| scavenger("a", 1, 1).copies(count as usize));
    let taken = history(small(), &[scavenger("a", 1, 1), scavenger("b", 1, 1), firm("c", 1, 1)]);
    assert_unsettled(&taken, "by pod slots");
}

#[test]
fn scavengers_go_for_memory_and_for_limits_but_not_for_cpu() {
    let victim = scavenger("a", 24, 32);
    let best_effort = gpu("b", 0, 0, 3);
    for (node, arrival, cause) in [
        (node("n"), gpu("b", 20, 88, 2), None),
        (node("n"), gpu("b", 4, 89, 2), Some("by memory")),
        (node("n"), firm("b", 1, 1), Some("by the CPU limit")),
        (node("n"), best_effort.clone(), None),
        (without_plugin(), best_effort, Some("by a BestEffort GPU pod's CPU")),
    ] {
        let mut checker = history(node, &[victim.clone(), arrival]);
        match cause {
            Some(cause) => assert_unsettled(&checker, cause),
            None => assert_eq!((checker.unsettled(), checker.squeezes), (None, 1)),
        }
        checker.observe(&victim.clone().bound_to("n").into(), 3, true);
        assert_violations(&checker, if cause.is_some() { &[] } else { &["for no cause"] });
    }
}
