//! Runs isolation when there is something to do, and reports how it is going.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpu_backfill_policy::units::CpuSet;
use tracing::info;

use super::Devices;
use crate::{
    cluster::{Announcer, NodePod, NodeView},
    isolation::{Isolator, Outcome, Situation},
    kubelet::{Assignments, PodResources},
    metrics::Metrics,
    options::Options,
};

const STATES: [&str; 6] = ["off", "waiting", "idle", "active", "crowded", "failed"];
/// With nothing to confine, a pass only finds out whether isolation could work.
const IDLE_PERIOD: Duration = Duration::from_secs(10);
/// A burst of pod events must stay below the kubelet's limit of 100 calls a second.
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);
/// Longer than a kubelet's restart.
const KUBELET_PATIENCE: Duration = Duration::from_secs(30);
/// The kubelet can list a pod before it has assigned the pod's CPUs and devices.
const ADMISSION_TIME: Duration = Duration::from_secs(15);
/// For asking the kubelet, and for reading every pod's cgroups, at other times.
const SETTLED_PERIOD: Duration = Duration::from_secs(5);

pub struct Guard {
    /// `None` when isolation is switched off.
    isolator: Option<Isolator>,
    metrics: Arc<Metrics>,
    pod_resources: PodResources,
    assignments: Option<Assignments>,
    kubelet_answered: Instant,
    /// The pods, and the last time that they changed or the kubelet's answer was in doubt.
    pods: Vec<NodePod>,
    unsettled: Instant,
    last_pass: Option<Instant>,
    kept: CpuSet,
    is_working: bool,
}

impl Guard {
    pub fn new(options: &Options, metrics: &Arc<Metrics>) -> Self {
        metrics
            .isolation_state
            .set_state(&STATES, if options.isolation { "waiting" } else { "off" });
        Self {
            isolator: options.isolation.then(|| Isolator::new(options.mounts())),
            metrics: metrics.clone(),
            pod_resources: PodResources::new(&options.kubelet_dir),
            assignments: None,
            kubelet_answered: Instant::now(),
            pods: Vec::new(),
            unsettled: Instant::now(),
            last_pass: None,
            kept: CpuSet::default(),
            is_working: false,
        }
    }

    /// Whether the last pass succeeded.
    pub fn is_working(&self) -> bool {
        self.is_working
    }

    pub fn misreads_idle(&self) -> bool {
        self.isolator.as_ref().is_some_and(Isolator::misreads_idle)
    }

    /// What the kubelet last said. `None` until it has, and while isolation is switched off.
    pub fn assignments(&self) -> Option<&Assignments> {
        self.assignments.as_ref()
    }

    pub async fn update(
        &mut self,
        view: Option<&NodeView>,
        devices: &Devices,
        announcer: &mut Announcer,
    ) {
        let (Some(view), Some(isolator)) = (view, &self.isolator) else { return };
        let busy = !self.is_working
            || isolator.is_engaged()
            || !view.gpu_pods.is_empty()
            || view.scavengers().next().is_some()
            || (isolator.confines_memory() && view.backfill_pods().next().is_some())
            || !self.kept.is_empty();
        let since_last = self.last_pass.map_or(Duration::MAX, |at| at.elapsed());
        if !busy && since_last < IDLE_PERIOD {
            return;
        }
        tokio::time::sleep(SHORTEST_PERIOD.saturating_sub(since_last)).await;
        self.last_pass = Some(Instant::now());

        let is_settled = self.is_settled(view);
        let refreshed = if is_settled { Ok(()) } else { self.refresh_assignments(view).await };
        let outcome = match (&mut self.isolator, &self.assignments) {
            (Some(isolator), Some(assignments)) => {
                let (gpus, offer) = (devices.gpus(), &devices.offer());
                Some(isolator.reconcile(&Situation { view, assignments, gpus, offer, is_settled }))
            }
            _ => {
                self.last_pass = None;
                None
            }
        };
        match refreshed.and(outcome.transpose()) {
            Ok(None) => {}
            Ok(Some(outcome)) => {
                self.report(outcome, view.backfill_pods().next().is_some(), announcer)
            }
            Err(error) => {
                self.is_working = false;
                self.metrics.isolation_state.set_state(&STATES, "failed");
                self.metrics.kept_cpus.set(0);
                self.metrics.confined_pods.set(0);
                self.metrics.idle_pods.set(0);
                let message = format!("Backfill may slow GPU pods on this node: {error:#}");
                announcer.problem("isolation", "IsolationFailed", message);
            }
        }
    }

    pub fn undo(self) -> Result<()> {
        self.isolator.map_or(Ok(()), Isolator::undo)
    }

    fn is_settled(&mut self, view: &NodeView) -> bool {
        let is_listed =
            |pod: &NodePod| self.assignments().is_some_and(|a| a.contains_key(&pod.key));
        if view.is_stale || self.pods != view.pods || !view.pods.iter().all(is_listed) {
            self.pods.clone_from(&view.pods);
            self.unsettled = Instant::now();
        }
        self.unsettled.elapsed() > ADMISSION_TIME
            && self.kubelet_answered.elapsed() < SETTLED_PERIOD
    }

    async fn refresh_assignments(&mut self, view: &NodeView) -> Result<()> {
        let answer = self.pod_resources.assignments().await;
        if answer.is_err() {
            self.unsettled = Instant::now();
        }
        match answer {
            Ok(listed) => {
                // A kubelet that has just restarted lists no pods at first, though they run on.
                let known = self.assignments.get_or_insert_default();
                let live: HashSet<_> = view.pods.iter().map(|pod| &pod.key).collect();
                known.retain(|key, _| live.contains(key));
                known.extend(listed);
                self.kubelet_answered = Instant::now();
                Ok(())
            }
            Err(_) if self.kubelet_answered.elapsed() < KUBELET_PATIENCE => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn report(&mut self, outcome: Outcome, has_backfill: bool, announcer: &mut Announcer) {
        let Outcome { split, confined_pods, idle_pods } = outcome;
        self.is_working = true;
        let state = match split.kept.is_empty() {
            _ if split.crowded && has_backfill => "crowded",
            true => "idle",
            false => "active",
        };
        self.metrics.isolation_state.set_state(&STATES, state);
        self.metrics.kept_cpus.set(split.kept.len() as i64);
        self.metrics.confined_pods.set(confined_pods as i64);
        self.metrics.idle_pods.set(idle_pods as i64);
        announcer.resolved(
            "isolation",
            "IsolationWorking",
            "Backfill is kept off GPU pods' CPUs again",
        );
        if split.kept != self.kept {
            info!("backfill may use CPUs {}", split.backfill);
            self.kept = split.kept;
        }
    }
}
