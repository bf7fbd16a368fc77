//! Measures the pods' use of CPU, for the operator's report and for the metrics that show harm.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpu_backfill_policy::{
    PodKind,
    model::cpu_report::{CpuReport, PodCpu},
};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::{
    cluster::{Announcer, GpuPod, NodeView, Reporter},
    cores::UseWindow,
    gpus::Gpu,
    kubelet::Assignments,
    machine::{CpuClocks, started},
    metrics::Metrics,
    options::Options,
};

const SAMPLES_IN_A_WINDOW: u32 = 48;
/// A shorter sample would mostly show the kernel's own rounding.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(900);
/// A report outlasts the loss of the next one.
const REPORTS_IN_A_LIFE: u32 = 3;
const SHORTEST_LIFE: Duration = Duration::from_secs(30);
const LONGEST_REPORT_PERIOD: Duration = Duration::from_secs(90);
/// A counter is kept for this long after its last rise, so that several scrapes see its final value.
const COUNTER_LIFE: Duration = Duration::from_secs(600);
const TOPIC: &str = "cpu-report";

struct History {
    used_so_far: Duration,
    window: UseWindow,
}

pub struct Meter {
    mount: PathBuf,
    clocks: Option<CpuClocks>,
    window: Duration,
    metrics: Arc<Metrics>,
    reporter: Reporter,
    /// By UID.
    pods: HashMap<String, History>,
    /// When each namespace last had backfill here, under each policy.
    users: HashMap<[String; 2], Instant>,
    first_sampled: Option<Instant>,
    sampled: Option<Instant>,
    reported: Option<Instant>,
}

impl Meter {
    pub fn new(options: &Options, metrics: &Arc<Metrics>, reporter: Reporter) -> Self {
        Self {
            mount: options.cgroups.clone(),
            clocks: None,
            window: Duration::from_secs(options.cpu_window_seconds),
            metrics: metrics.clone(),
            reporter,
            pods: HashMap::new(),
            users: HashMap::new(),
            first_sampled: None,
            sampled: None,
            reported: None,
        }
    }

    pub fn update(
        &mut self,
        view: &NodeView,
        assignments: &Assignments,
        gpus: &[Gpu],
        announcer: &mut Announcer,
    ) {
        let period = (self.window / SAMPLES_IN_A_WINDOW).max(SHORTEST_SAMPLE);
        if self.sampled.is_some_and(|at| at.elapsed() < period) {
            return;
        }
        let sampled = self.sample(view);
        self.show_backfill(view);
        self.show_gpu_pods(view, assignments, gpus);
        if sampled.is_ok() {
            self.report(view, assignments);
        }
        match sampled.and(self.reporter.outcome().transpose()) {
            Ok(None) => {}
            Ok(Some(())) => announcer.resolved(TOPIC, "CpuReported", "CPU use is reported again"),
            Err(error) => {
                let message =
                    format!("Scavengers cannot borrow unused CPU on this node: {error:#}");
                announcer.problem(TOPIC, "CpuReportFailed", message);
            }
        }
    }

    fn sample(&mut self, view: &NodeView) -> Result<()> {
        let now = Instant::now();
        let span = self.sampled.replace(now).map(|last| now - last).unwrap_or_default();
        let clocks = started(&mut self.clocks, || CpuClocks::find(&self.mount))?;
        let is_first = *self.first_sampled.get_or_insert(now) == now;
        let mut known = std::mem::take(&mut self.pods);
        for pod in &view.pods {
            let Some(used_so_far) = clocks.used(&pod.uid) else { continue };
            if pod.kind.is_backfill() {
                let before = known.get(&pod.uid).map(|history| history.used_so_far);
                // An earlier process has counted what the pods used before this one began.
                let before = before.unwrap_or(if is_first { used_so_far } else { Duration::ZERO });
                let counter = self.metrics.backfill_core_seconds.with([&pod.key.0, &view.policy]);
                counter.inc_by(used_so_far.saturating_sub(before).as_secs_f64());
                self.users.insert([pod.key.0.clone(), view.policy.clone()], now);
            }
            // A count that falls belongs to a new cgroup.
            let continued = known.remove(&pod.uid).and_then(|mut history| {
                history.window.add(span, used_so_far.checked_sub(history.used_so_far)?);
                Some(history.window)
            });
            let window = continued.unwrap_or_else(|| UseWindow::new(self.window));
            self.pods.insert(pod.uid.clone(), History { used_so_far, window });
        }
        for ([namespace, policy], _) in self.users.extract_if(|_, at| now - *at > COUNTER_LIFE) {
            self.metrics.backfill_core_seconds.remove([&namespace, &policy]);
        }
        Ok(())
    }

    /// What the other pods leave: by their recent use where the node borrows, or else by their charges.
    pub fn millicpus_for_scavengers(&self, view: &NodeView) -> i64 {
        let others = view.pods.iter().filter(|pod| pod.kind != PodKind::Scavenger);
        let used = others.map(|pod| self.pods.get(&pod.uid)?.window.latest().map(i64::from));
        let used = view.borrows.then(|| used.flatten().sum::<i64>());
        used.map_or(view.millicpus_for_scavengers, |used| {
            (view.allocatable_millicpus - used).max(0)
        })
    }

    /// The last process's report stands until this one has a full window. A node that does not
    /// borrow reports less often, since only people read that.
    fn report(&mut self, view: &NodeView, assignments: &Assignments) {
        let period = (self.window / if view.borrows { 8 } else { 3 }).min(LONGEST_REPORT_PERIOD);
        let is_full = self.sampled >= self.first_sampled.map(|first| first + self.window);
        if !is_full || self.reported.is_some_and(|at| at.elapsed() < period) {
            return;
        }
        self.reported = Some(Instant::now());
        let others = view.pods.iter().filter(|pod| pod.kind != PodKind::Scavenger);
        let figures = others.filter_map(|pod| {
            let used = self.pods.get(&pod.uid)?.window.high()?;
            let held = u32::try_from(assignments.get(&pod.key)?.held_cpus().len() * 1000).ok()?;
            Some((pod.uid.as_str().into(), PodCpu::new(used, held)))
        });
        let life = (period * REPORTS_IN_A_LIFE).max(SHORTEST_LIFE);
        let life = SignedDuration::try_from(life).unwrap_or_default();
        let report = CpuReport::new(Timestamp::now(), life, figures.collect());
        self.reporter.send(|node| report.to_lease(node), &view.node_uid);
    }

    fn show_backfill(&self, view: &NodeView) {
        self.metrics.backfill_cpu.clear();
        let kinds = PodKind::ALL.into_iter().filter(|kind| kind.is_backfill());
        for kind in kinds.filter(|_| self.clocks.is_some()) {
            let pods = view.pods.iter().filter(|pod| pod.kind == kind);
            let used = pods.filter_map(|pod| self.pods.get(&pod.uid)?.window.latest());
            let millicores: u64 = used.map(u64::from).sum();
            self.metrics.backfill_cpu.with([kind.name()]).set(millicores as f64 / 1000.);
        }
    }

    fn show_gpu_pods(&self, view: &NodeView, assignments: &Assignments, gpus: &[Gpu]) {
        self.metrics.gpu_pod_cpu_wait.clear();
        self.metrics.gpu_pod_utilization.clear();
        for pod in view.pods.iter().filter(|pod| pod.kind == PodKind::Gpu) {
            let labels = [&*pod.key.0, &*pod.key.1];
            if let Some(waited) = self.clocks.as_ref().and_then(|clocks| clocks.waited(&pod.uid)) {
                self.metrics.gpu_pod_cpu_wait.with(labels).inc_by(waited.as_secs_f64());
            }
        }
        for pod in &view.gpu_pods {
            if let Some(ratio) = utilization(pod, assignments, gpus) {
                self.metrics.gpu_pod_utilization.with([&*pod.key.0, &*pod.key.1]).set(ratio);
            }
        }
    }
}

/// The mean over a pod's GPUs. `None` unless each of them reports one.
fn utilization(pod: &GpuPod, assignments: &Assignments, gpus: &[Gpu]) -> Option<f64> {
    let of = |id: &String| gpus.iter().find(|gpu| gpu.goes_by(id))?.utilization_percent();
    let total: u32 = pod.gpu_ids(assignments).map(of).sum::<Option<_>>()?;
    let count = pod.gpu_ids(assignments).count();
    (count > 0).then(|| f64::from(total) / 100. / count as f64)
}
