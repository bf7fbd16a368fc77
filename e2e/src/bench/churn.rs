//! The trace's GPU pods, replayed with time compressed under an endless queue of CPU pods.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use gpu_backfill_cli::trace;
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use tokio::time::{Instant, sleep_until};

use super::{
    Trace,
    report::{Report, Target},
};
use crate::{
    Cluster,
    census::{Census, Fate},
    contender::Contender,
    samples::percentile,
};

/// Model, GPUs per node and count: 56 GPUs, which the busy part of the trace loads to 75%.
const NODES: [(&str, u64, usize); 3] = [("G2", 8, 4), ("G3", 8, 2), ("T4", 2, 4)];
const BUSY_FROM: u64 = 9_936_000;
const COMPRESSION: f64 = 1000.0;
const RUN_TIME: Duration = Duration::from_secs(120);
const QUEUE_LENGTH: usize = 20;

/// Times are from the start of the run.
#[derive(Clone)]
struct Job<'a> {
    pod: &'a trace::Pod,
    arrival: Duration,
    run_time: Duration,
}

#[derive(Default)]
struct Outcome {
    gpu_seconds: f64,
    gpu_waits: Vec<f64>,
    finished_core_seconds: f64,
    lost_core_seconds: f64,
}

pub async fn run(trace: &Trace, seeds: &[u64], report: &mut Report) -> Result<()> {
    let of_shape = |(model, gpus, count)| {
        trace.nodes.iter().filter(move |node| node.model == model && node.gpus == gpus).take(count)
    };
    let nodes: Vec<_> = NODES.into_iter().flat_map(of_shape).cloned().collect();
    let capacity = nodes.iter().map(|node| node.gpus as f64).sum::<f64>() * RUN_TIME.as_secs_f64();
    for seed in seeds {
        let gpu_jobs = window(&trace.pods, capacity, *seed)?;
        // In turn: side by side they saturate a small machine, and the figures then measure that.
        let outcome = async |contender: Contender| {
            let arena = contender.start(&nodes).await?;
            replay(contender, &arena.cluster, &gpu_jobs, &trace.pods, *seed).await
        };
        let tainted = outcome(Contender::Tainted).await?;
        let tuned = outcome(Contender::Tuned).await?;
        let ours = outcome(Contender::GpuBackfill).await?;
        let p95 = |outcome: &Outcome| percentile(&outcome.gpu_waits, 0.95);
        for (name, outcome) in [("tainted", &tainted), ("tuned", &tuned), ("ours", &ours)] {
            report.value(
                format!("Churn, % of GPUs allocated: {name}"),
                100.0 * outcome.gpu_seconds / capacity,
            );
            report.value(format!("Churn, p95 GPU wait, s: {name}"), p95(outcome));
            report.value(
                format!("Churn, core-seconds finished: {name}"),
                outcome.finished_core_seconds,
            );
            report.value(format!("Churn, core-seconds lost: {name}"), outcome.lost_core_seconds);
        }
        report
            .ratio("Churn GPU allocation, ours ÷ tainted", ours.gpu_seconds, tainted.gpu_seconds)
            .target(Target::AtLeast(1.0));
        report
            .value("Churn p95 GPU wait, ours − tainted, s", p95(&ours) - p95(&tainted))
            .target(Target::AtMost(2.0));
        report
            .ratio(
                "Churn CPU work finished, ours ÷ tuned",
                ours.finished_core_seconds,
                tuned.finished_core_seconds,
            )
            .target(Target::AtLeast(0.95));
        report
            .ratio(
                "Churn CPU work lost, ours ÷ tuned",
                ours.lost_core_seconds,
                tuned.lost_core_seconds,
            )
            .target(Target::AtMost(0.5));
    }
    Ok(())
}

/// The pod's life from second `from` of the trace on.
fn job(pod: &trace::Pod, from: u64) -> Job<'_> {
    let compressed = |seconds: u64| Duration::from_secs_f64(seconds as f64 / COMPRESSION);
    let start = pod.created.max(from);
    let run_time = pod.deleted.map_or(RUN_TIME * 2, |end| compressed(end.saturating_sub(start)));
    Job { pod, arrival: compressed(start - from), run_time }
}

/// The GPU pods of a stretch, picked by the seed, that asks for 70 to 80% of `capacity` GPU-seconds.
fn window(pods: &[trace::Pod], capacity: f64, seed: u64) -> Result<Vec<Job<'_>>> {
    let length = (RUN_TIME.as_secs_f64() * COMPRESSION) as u64;
    let last = pods.iter().map(|pod| pod.created).max().unwrap_or(0).saturating_sub(length);
    ensure!(last > BUSY_FROM, "the pod list ends before second {}", BUSY_FROM + length);
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let fitting = (0..1000).find_map(|_| {
        let from = random.random_range(BUSY_FROM..last);
        let alive = pods.iter().filter(|pod| {
            pod.gpus > 0 && pod.created < from + length && pod.deleted.is_none_or(|end| end > from)
        });
        let mut jobs: Vec<_> = alive.map(|pod| job(pod, from)).collect();
        jobs.sort_by_key(|job| job.arrival);
        let demand: f64 = jobs
            .iter()
            .map(|job| job.pod.gpus as f64 * job.run_time.min(RUN_TIME - job.arrival).as_secs_f64())
            .sum();
        (0.7..0.8).contains(&(demand / capacity)).then_some(jobs)
    });
    fitting.context("no stretch of the pod list loads the nodes to 75%")
}

async fn replay(
    contender: Contender,
    cluster: &Cluster,
    gpu_jobs: &[Job<'_>],
    pods: &[trace::Pod],
    seed: u64,
) -> Result<Outcome> {
    let cpu_pods: Vec<_> = pods.iter().filter(|pod| pod.gpus == 0).collect();
    let (mut random, mut census) = (ChaCha8Rng::seed_from_u64(seed), Census::of(cluster));
    let (mut arrivals, mut creations) =
        (VecDeque::from(gpu_jobs.to_vec()), FuturesUnordered::new());
    let mut live: HashMap<String, (Job, Option<Duration>)> = HashMap::new();
    let (mut queued, mut outcome, mut count, start) =
        (HashSet::new(), Outcome::default(), 0, Instant::now());
    while start.elapsed() < RUN_TIME {
        let now = start.elapsed();
        let due = match arrivals.pop_front_if(|job| job.arrival <= now) {
            None if queued.len() < QUEUE_LENGTH => {
                cpu_pods.choose(&mut random).map(|pod| job(pod, pod.created))
            }
            due => due,
        };
        if let Some(job) = due {
            count += 1;
            let name = format!("pod-{count}");
            creations
                .push(cluster.create_all([contender.pod(&name, job.pod)?.runs_for(job.run_time)]));
            queued.extend((job.pod.gpus == 0).then(|| name.clone()));
            live.insert(name, (job, None));
            continue;
        }
        let (name, fate) = tokio::select! {
            change = census.next_change() => change,
            Some(created) = creations.next() => { created?; continue }
            () = sleep_until(start + arrivals.front().map_or(RUN_TIME, |job| job.arrival)) => continue,
        };
        match (fate, live.get_mut(&name)) {
            (Fate::Bound, Some((_, bound))) => {
                *bound = Some(start.elapsed());
                queued.remove(&name);
            }
            (Fate::Succeeded | Fate::Gone, Some((job, bound))) => {
                outcome.count(job, *bound, start.elapsed(), fate);
                live.remove(&name);
            }
            _ => {}
        }
    }
    live.values().for_each(|(job, bound)| outcome.count(job, *bound, RUN_TIME, Fate::Bound));
    Ok(outcome)
}

impl Outcome {
    fn count(&mut self, job: &Job, bound: Option<Duration>, end: Duration, fate: Fate) {
        let bound = bound.unwrap_or(end);
        // Time that the control plane takes to notice the end is not work.
        let ran = end.saturating_sub(bound).min(job.run_time).as_secs_f64();
        let core_seconds = job.pod.cpu_milli as f64 / 1000.0 * ran;
        if job.pod.gpus > 0 {
            self.gpu_seconds += job.pod.gpus as f64 * ran;
            self.gpu_waits.push(bound.saturating_sub(job.arrival).as_secs_f64());
        } else if fate == Fate::Succeeded {
            self.finished_core_seconds += core_seconds;
        } else if fate == Fate::Gone {
            self.lost_core_seconds += core_seconds;
        }
    }
}
