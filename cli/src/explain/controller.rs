//! A Job or another controller: its pods summed up, with one example of each kind of trouble.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use gpu_backfill_policy::PodKind;
use gpu_backfill_policy::PodRecord;
use gpu_backfill_policy::api::objects::{Lenient, PodObject};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::Serialize;

use super::inquiry::Inquiry;
use super::neighbours;
use super::report::{Cause, Explanation, State};
use super::{events, history, pod};
use crate::cluster::installation::Seen;
use crate::output::{BOLD, DIM, Page, Report, count};

const MOST_EXAMPLES: usize = 6;
const ALIASES: [(&str, &str); 5] = [
    ("cj", "cronjob"),
    ("deploy", "deployment"),
    ("ds", "daemonset"),
    ("rs", "replicaset"),
    ("sts", "statefulset"),
];

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    namespace: String,
    controller: String,
    /// By state. Evicted ones count for as long as their events last.
    pods: BTreeMap<State, usize>,
    causes: Vec<Cause>,
    examples: Vec<Example>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Example {
    /// How many pods it stands for.
    pods: usize,
    explanation: Explanation,
}

/// As kubectl takes it: `job`, `Jobs`, `job.batch`.
struct Controller<'a> {
    kind: String,
    name: &'a str,
}

impl<'a> Controller<'a> {
    fn new(typed: &str, name: &'a str) -> Self {
        let typed = typed.split('.').next().unwrap_or_default().to_ascii_lowercase();
        let alias = ALIASES.into_iter().find(|(short, _)| *short == typed);
        let kind = alias.map_or(typed.strip_suffix('s').unwrap_or(&typed), |(_, kind)| kind);
        Self { kind: kind.into(), name }
    }

    /// Whether that is this controller, or a child that it made and named. A tenant may have no
    /// right to read the child.
    fn stands_behind(&self, kind: &str, name: &str) -> bool {
        let suffix = name.rsplit_once('-').filter(|(stem, _)| *stem == self.name);
        match (self.kind.as_str(), kind, suffix) {
            ("deployment", "ReplicaSet", Some(_)) => true,
            ("cronjob", "Job", Some((_, minute))) => minute.parse::<u64>().is_ok(),
            _ => kind.eq_ignore_ascii_case(&self.kind) && name == self.name,
        }
    }

    fn owns(&self, pod: &PodObject) -> bool {
        let is_it = |owner: &OwnerReference| self.stands_behind(&owner.kind, &owner.name);
        pod.owner_references().iter().any(is_it)
    }
}

/// Pods that agree in this get the same explanation.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness(State, String);

impl Likeness {
    fn of(pod: &PodObject, record: &PodRecord) -> Self {
        let state = match pod.status.phase.as_str() {
            "Succeeded" => State::Finished,
            _ if record.disruption.is_some()
                && (pod.is_finished() || record.deletion.is_some()) =>
            {
                State::Evicted
            }
            "Failed" => State::Finished,
            _ if record.deletion.is_some() => State::Terminating,
            _ if record.node.is_none() => State::Waiting,
            "Running" => State::Running,
            _ => State::Starting,
        };
        let attempt = pod.status.conditions.iter().find(|one| one.kind == "PodScheduled");
        let details = match state {
            State::Waiting => {
                format!("{:?}", (record.demand(), record.gpus, attempt.map(|one| &one.reason)))
            }
            State::Finished => pod.status.phase.clone(),
            _ => String::new(),
        };
        Self(state, details)
    }
}

pub async fn explain(inquiry: &Inquiry, kind: &str, name: &str) -> Result<Summary> {
    let (connection, controller) = (&inquiry.connection, Controller::new(kind, name));
    let mut summary = Summary {
        namespace: inquiry.namespace().into(),
        controller: format!("{}/{name}", controller.kind),
        ..Summary::default()
    };
    let (mut groups, mut listed) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    let keep = |pod: PodObject| {
        listed.insert(pod.name_any());
        if controller.owns(&pod) {
            let record = PodRecord::new(&pod, &inquiry.config);
            let group = groups.entry(Likeness::of(&pod, &record)).or_default();
            group.push((record.created, pod.name_any()));
        }
    };
    let pods = Api::<PodObject>::default_namespaced(connection.client.clone());
    connection.each(pods, ListParams::default(), keep).await?;
    let mut groups: BTreeMap<_, Vec<_>> = (groups.into_iter())
        .map(|(likeness, mut pods)| {
            pods.sort();
            (likeness, pods.into_iter().map(|(_, name)| name).collect())
        })
        .collect();

    let all = events::list(connection, "", &mut summary.notes).await?;
    let is_own = |event: &&Event| {
        let about = &event.involved_object;
        let (kind, name) = (about.kind.as_deref(), about.name.as_deref());
        controller.stands_behind(kind.unwrap_or_default(), name.unwrap_or_default())
    };
    let own: Vec<_> = all.iter().filter(is_own).collect();
    for victim in lost_pods(&controller, &own, &all).filter(|victim| listed.insert(victim.clone()))
    {
        groups.entry(Likeness(State::Evicted, String::new())).or_default().insert(0, victim);
    }
    let evicted = groups.get(&Likeness(State::Evicted, String::new()));
    let has_counted_victim = evicted.into_iter().flatten().any(|pod| !is_our_victim(pod, &all));
    for (Likeness(state, _), pods) in &groups {
        *summary.pods.entry(*state).or_default() += pods.len();
    }

    let jobs = Api::<Lenient<Job>>::default_namespaced(connection.client.clone());
    let job = match controller.kind.as_str() {
        "job" => Seen::from_read(connection.request(jobs.get(name)).await.map(|job| Some(job.0)))?,
        _ => Seen::Absent,
    };
    ensure!(
        !(groups.is_empty() && own.is_empty() && job.present().is_none()),
        "no pod or event in namespace {} belongs to {}",
        summary.namespace,
        summary.controller
    );
    summary.explain_creation(&own);
    match &job {
        Seen::Present(job) => {
            summary.explain_job(job, has_counted_victim);
            if is_suspended_gpu_job(inquiry, job).await?
                && let Ok((snapshot, _)) = inquiry.cluster().await?
            {
                summary.causes.extend(neighbours::others_topology(&snapshot.ledger));
            }
        }
        Seen::Forbidden(why) => summary.notes.push(format!("The Job was not read: {why}")),
        Seen::Absent => {}
    }
    let telling = groups.iter().filter(|(Likeness(_, details), _)| details != "Succeeded");
    for (Likeness(state, _), pods) in telling.take(MOST_EXAMPLES) {
        // The pod that has waited longest, and the latest of any other state.
        let example = if *state == State::Waiting { pods.first() } else { pods.last() };
        match pod::by_name(inquiry, example.map_or("", String::as_str)).await {
            Ok(explanation) => summary.examples.push(Example { pods: pods.len(), explanation }),
            Err(error) => summary.notes.push(format!("One pod was not explained: {error:#}")),
        }
    }
    Ok(summary)
}

/// Its evicted pods, the latest first. Those that are gone are known by their generated names.
fn lost_pods<'a>(
    controller: &'a Controller,
    own: &'a [&Event],
    all: &'a [Event],
) -> impl Iterator<Item = String> {
    let makers = own.iter().filter_map(|event| event.involved_object.name.as_deref());
    let makers: BTreeSet<_> = makers.chain([controller.name]).collect();
    let victims = all.iter().filter(|event| history::is_eviction(event));
    victims.filter_map(|event| event.involved_object.name.clone()).filter(move |pod| {
        let Some((stem, _)) = pod.rsplit_once('-') else { return false };
        let indexed = stem.rsplit_once('-').filter(|(_, index)| index.parse::<u32>().is_ok());
        let is_job = controller.kind.ends_with("job");
        makers.contains(stem) || (is_job && indexed.is_some_and(|(job, _)| makers.contains(job)))
    })
}

/// A Job replaces such a pod within a second or so, and does not back off for it.
fn is_our_victim(pod: &str, all: &[Event]) -> bool {
    let mut own = all.iter().filter(|event| event.involved_object.name.as_deref() == Some(pod));
    own.any(history::is_our_eviction)
}

/// How many there are in a list such as `1,3-5`.
fn indexes_in(list: &str) -> i32 {
    let length = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        last.parse::<i32>().ok()?.checked_sub(first.parse().ok()?)?.checked_add(1)
    };
    list.split(',').filter_map(length).fold(0, |sum, length| sum.saturating_add(length.max(0)))
}

impl Summary {
    fn add(&mut self, cause: &'static str, message: impl Into<String>, next: &str) {
        self.causes.push(Cause { cause, message: message.into(), next_step: next.into() });
    }

    fn number(&self, states: &[State]) -> usize {
        states.iter().filter_map(|state| self.pods.get(state)).sum()
    }

    fn explain_creation(&mut self, own: &[&Event]) {
        let is = |event: &Event, reason| event.reason.as_deref() == Some(reason);
        let made = own.iter().find(|event| is(event, "SuccessfulCreate"));
        let failed = own.iter().find(|event| is(event, "FailedCreate"));
        let is_latest =
            |failed: &&&Event| Some(events::time(failed)) >= made.map(|e| events::time(e));
        if let Some(why) = failed.filter(is_latest).and_then(|event| event.message.as_ref()) {
            self.add("cannot_create_pods", why, "Correct that, or wait for the quota to free up.");
        }
    }

    fn explain_job(&mut self, job: &Job, has_counted_victim: bool) {
        let (spec, status) = (&job.spec, job.status.clone().unwrap_or_default());
        let holds = |kind| {
            status.conditions.iter().flatten().find(|one| one.type_ == kind && one.status == "True")
        };
        let Some(spec) = spec.as_ref().filter(|_| holds("Complete").is_none()) else { return };
        if let Some(failed) = holds("Failed") {
            let message =
                format!("It has failed: {}", failed.message.as_deref().unwrap_or_default());
            let next = "Correct what made its pods fail, and recreate it.";
            return self.add("job_failed", message, next);
        }
        if spec.suspend == Some(true) {
            let next = "Resume it, or ask its queue, such as Kueue, why it is not admitted.";
            return self.add("job_suspended", "It is suspended, so it has no pods.", next);
        }
        let succeeded = status.succeeded.unwrap_or(0);
        let over = succeeded.saturating_add(status.failed_indexes.as_deref().map_or(0, indexes_in));
        let open =
            spec.completions.map_or(if succeeded > 0 { 0 } else { i32::MAX }, |all| all - over);
        let wanted = usize::try_from(spec.parallelism.unwrap_or(1).min(open)).unwrap_or(0);
        let live = self.number(&[State::Waiting, State::Starting, State::Running]);
        // A Job may wait for a pod to exit before it replaces it, which is no back-off.
        let live = live + usize::try_from(status.terminating.unwrap_or(0)).unwrap_or(0);
        let has_lost_pods = has_counted_victim || status.failed > Some(0);
        if live < wanted && has_lost_pods && self.causes.is_empty() {
            let message = format!(
                "It lacks {}. The Job controller waits before it replaces a pod that failed, or that another scheduler or the kubelet evicted: 10 seconds, doubling up to 10 minutes.",
                count(wanted - live, "pod"),
            );
            let next = match spec.backoff_limit_per_index {
                Some(_) => "Wait. Only the indexes that lost a pod are held up.",
                None => {
                    "Wait. An Indexed Job with backoffLimitPerIndex counts that wait for each index, and keeps its pace."
                }
            };
            self.add("job_backoff", message, next);
        }
    }
}

async fn is_suspended_gpu_job(inquiry: &Inquiry, job: &Job) -> Result<bool> {
    let Some(spec) = job.spec.as_ref().filter(|spec| spec.suspend == Some(true)) else {
        return Ok(false);
    };
    let template = serde_json::from_value(serde_json::to_value(&spec.template)?)?;
    Ok(inquiry.record(&template).await?.kind == PodKind::Gpu)
}

impl Report for Summary {
    fn write(&self, page: &mut Page) {
        let tally = |(state, pods): (&State, &usize)| format!("{pods} {state:?}").to_lowercase();
        let pods = match Vec::from_iter(self.pods.iter().map(tally)).join(", ") {
            none if none.is_empty() => "has no pods.".into(),
            states => format!("has {}: {states}.", count(self.pods.values().sum::<usize>(), "pod")),
        };
        page.span(BOLD, format!("{}/{} ", self.namespace, self.controller)).line(pods);
        self.causes.iter().for_each(|cause| cause.write(page));
        for Example { pods, explanation } in &self.examples {
            page.end().span(DIM, format!("--- {} like this one", count(*pods, "pod"))).end();
            explanation.write(page);
        }
        for note in &self.notes {
            page.end().line(note);
        }
    }
}

#[cfg(test)]
mod tests {
    use gpu_backfill_policy::api::names::{EVICTED_EVENT, KILLED_EVENT};
    use serde_json::json;

    use super::*;

    #[test]
    fn an_index_that_has_failed_for_good_is_not_awaited() {
        let causes = |failed: &str| {
            let spec = json!({
                "completions": 6, "parallelism": 6, "backoffLimitPerIndex": 0, "template": {},
            });
            let status = json!({"succeeded": 1, "failed": 4, "failedIndexes": failed});
            let job = serde_json::from_value(json!({"spec": spec, "status": status})).unwrap();
            let mut summary = Summary { pods: [(State::Running, 1)].into(), ..Summary::default() };
            summary.explain_job(&job, false);
            Vec::from_iter(summary.causes.iter().map(|cause| cause.cause))
        };
        assert_eq!(causes("1,3-5"), [""; 0]);
        assert_eq!(causes("3-5"), ["job_backoff"]);
    }

    #[test]
    fn a_job_is_not_said_to_back_off_for_a_pod_that_gpu_backfill_evicted() {
        let backs_off = |reason: &str| {
            let event = json!({"metadata": {}, "involvedObject": {"name": "p"}, "reason": reason});
            let events = [serde_json::from_value(event).unwrap()];
            let job = serde_json::from_value(json!({"spec": {"template": {}}})).unwrap();
            let mut summary = Summary { pods: [(State::Evicted, 1)].into(), ..Summary::default() };
            summary.explain_job(&job, !is_our_victim("p", &events));
            summary.causes.iter().any(|cause| cause.cause == "job_backoff")
        };
        assert_eq!([EVICTED_EVENT, KILLED_EVENT, "Evicted"].map(backs_off), [false, false, true]);
    }
}
