//! Pods that do not wait for a node: placed, evicted or finished.

use gpu_backfill_policy::PodKind;
use gpu_backfill_policy::api::names;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod, PodCondition};

use super::inquiry::{Inquiry, Subject};
use super::report::{Explanation, State};
use super::{events, preemptor};
use crate::output::age;

const REPLACED: &str =
    "Its controller, if it has one, makes a new pod. A bare pod has to be created again.";
const RAISE_LIMIT: &str =
    "Raise its memory limit. Backfill that states none gets one equal to its request.";
const TELL_ADMINISTRATOR: &str = "Compare its memory request and limit with what it uses. If the node was short, have an administrator run kubectl backfill doctor.";
const USE_LESS: &str = "Make it use less. For disk space, request the ephemeral-storage that it needs, or use a volume.";

const BY_US: (&str, &str) = ("evicted_by_gpu_backfill", "By gpu-backfill");
const TAINT_EVENT: &str = "TaintManagerEviction";

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

pub fn since(time: Timestamp) -> String {
    age(Timestamp::now().duration_since(time).as_secs())
}

/// The cause and the evictor behind an event's reason or a `DisruptionTarget` condition's.
fn evictor(reason: &str) -> Option<(&'static str, &'static str)> {
    Some(match reason {
        names::EVICTED_EVENT | names::KILLED_EVENT | names::BACKSTOP_DISRUPTION => BY_US,
        "Preempted" | "PreemptionByScheduler" => {
            ("preempted", "By the scheduler, for a pod of higher priority")
        }
        "Evicted" | "Preempting" | "TerminationByKubelet" => {
            ("evicted_by_kubelet", "By the kubelet")
        }
        "DeletionByTaintManager" | TAINT_EVENT => {
            ("evicted_by_taint", "By a NoExecute taint on its node")
        }
        "EvictionByEvictionAPI" => ("evicted_by_request", "On request, as in a node drain"),
        "DeletionByPodGC" => ("node_gone", "With its node, which no longer exists"),
        _ => return None,
    })
}

pub fn is_eviction(event: &Event) -> bool {
    let reason = event.reason.as_deref().unwrap_or_default();
    // The taint manager gives the same reason when it calls an eviction off.
    let is_called_off = reason == TAINT_EVENT
        && !event.message.as_deref().is_some_and(|text| text.starts_with("Marking"));
    evictor(reason).is_some() && !is_called_off
}

pub fn is_our_eviction(event: &Event) -> bool {
    event.reason.as_deref().and_then(evictor) == Some(BY_US)
}

/// Returns whether anything says that the pod was evicted.
pub async fn explain_eviction(
    inquiry: &Inquiry,
    pod: Option<&Pod>,
    events: &[Event],
    explanation: &mut Explanation,
) -> bool {
    // Our own event knows why; the condition says only that the Eviction API was used.
    let ours = events.iter().filter(|e| e.reason.as_deref() == Some(names::EVICTED_EVENT));
    let event = ours.chain(events).find(|event| is_eviction(event));
    let by_event = event.and_then(|event| {
        Some((evictor(event.reason.as_deref()?)?, event.message.clone(), events::time(event)))
    });
    let by_condition = || {
        let target = condition(pod?, "DisruptionTarget").filter(|c| c.status == "True")?;
        let evictor =
            evictor(target.reason.as_deref()?).unwrap_or(("disrupted", "By another controller"));
        Some((evictor, target.message.clone(), target.last_transition_time.as_ref().map(|t| t.0)))
    };
    let Some(((cause, who), message, when)) = by_event.or_else(by_condition) else { return false };
    explanation.state = State::Evicted;
    explanation.summary =
        when.map_or("was evicted.".into(), |when| format!("was evicted {} ago.", since(when)));
    let related = event.and_then(|event| event.related.as_ref());
    let message = match message {
        Some(text) => format!("{who}: {}", preemptor::named(inquiry, &text, related).await),
        None => format!("{who}."),
    };
    explanation.add(cause, message, REPLACED);
    true
}

/// What the device plugin has said of the pod's end. Returns whether it has said anything.
pub fn explain_death(events: &[Event], explanation: &mut Explanation) -> bool {
    let findings = [
        (names::GPU_POD_ENDED_EVENT, "ended_beside_backfill", TELL_ADMINISTRATOR),
        (names::EXCESS_EVENT, "own_excess", USE_LESS),
    ];
    let before = explanation.causes.len();
    for (reason, cause, next) in findings {
        if let Some(message) = events::said(events, reason) {
            explanation.add(cause, format!("{message}."), next);
        }
    }
    explanation.causes.len() > before
}

/// A victim that should have gone by now.
pub fn explain_lingering(subject: &Subject, explanation: &mut Explanation) {
    if events::said(&subject.events, names::OVERDUE_EVENT).is_some() {
        let next = match subject.full.metadata.finalizers.as_deref().unwrap_or_default() {
            [] => "Look at its volumes and at its node's kubelet.".into(),
            finalizers => format!("Find out what holds its finalizers: {}", finalizers.join(", ")),
        };
        explanation.add(
            "overdue",
            "It is overdue to exit, and held room that a GPU pod needed.",
            next,
        );
    }
}

pub fn explain_placed(subject: &Subject, explanation: &mut Explanation) {
    let (pod, phase) = (&subject.record, subject.object.status.phase.as_str());
    let place = pod.node.as_ref().map_or("without a node".into(), |node| format!("on {node}"));
    let status = subject.full.status.clone().unwrap_or_default();
    let describe = format!("kubectl -n {} describe pod {}", pod.namespace, pod.name);
    let containers = [&status.init_container_statuses, &status.container_statuses];
    let states = containers.into_iter().flatten().flatten();
    let states = states.filter_map(|container| Some((&container.name, container.state.as_ref()?)));
    let stuck: Vec<_> =
        states.clone().filter_map(|(name, state)| Some((name, state.waiting.as_ref()?))).collect();

    (explanation.state, explanation.summary) = if subject.object.is_finished() {
        if let Some(reason) = &status.reason {
            let message = format!("{reason}: {}", status.message.as_deref().unwrap_or_default());
            explanation.add("failed", message, REPLACED);
        }
        let ended = states.filter_map(|(name, state)| Some((name, state.terminated.as_ref()?)));
        for (name, end) in ended.filter(|(_, end)| phase == "Failed" && end.exit_code != 0) {
            let reason = end.reason.as_deref().unwrap_or("Error");
            let message =
                format!("Container {name} ended with exit code {}: {reason}.", end.exit_code);
            let next = match reason {
                "OOMKilled" if pod.kind.is_backfill() => RAISE_LIMIT.into(),
                _ => format!("kubectl -n {} logs {} -c {name}", pod.namespace, pod.name),
            };
            explanation.add("container_failed", message, next);
        }
        (State::Finished, format!("has ended {place}: {phase}."))
    } else if pod.deletion.is_some() {
        (State::Terminating, format!("is being deleted {place}; nothing says it was evicted."))
    } else if phase != "Running" || !stuck.is_empty() {
        for (name, waiting) in &stuck {
            let why = [&waiting.reason, &waiting.message].into_iter().flatten().cloned();
            let message = format!("Container {name} waits: {}", Vec::from_iter(why).join(": "));
            explanation.add("container_waiting", message, &describe);
        }
        if stuck.is_empty() {
            explanation.add("not_started", "The node's kubelet has not started it.", &describe);
        }
        (State::Starting, format!("has its place {place}, but is not running."))
    } else {
        explanation.notes.extend(match pod.kind {
            PodKind::Evictable => Some(
                "On a GPU node it is evicted when a GPU pod needs the room, or as the node's policy says.".into(),
            ),
            PodKind::Scavenger => Some(
                "It runs on the CPU that other pods leave, and is evicted when they need its memory, or as the node's policy says.".into(),
            ),
            PodKind::Protected => Some("gpu-backfill never evicts it.".into()),
            PodKind::Gpu | PodKind::Other => None,
        });
        let started = pod.started.unwrap_or(pod.created);
        (State::Running, format!("has been running {place} for {}.", since(started)))
    };
}
