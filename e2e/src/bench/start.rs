//! From a GPU pod's creation until it runs on a real kubelet, beside scavengers and on an empty node.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_backfill_policy::api::names::{DEFAULT_SCHEDULER, MEMORY_BACKSTOP};
use kube::{
    api::{DeleteParams, ListParams},
    runtime::wait::{await_condition, conditions::is_pod_running},
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    Plan,
    report::{Report, Target},
};
use crate::{
    node_tier::{NODE, NodeTier},
    objects::{SCHEDULER, pod},
    samples::mean,
    wait::{self, PATIENCE},
};

/// For each scheduler. The seeds have nothing to vary here.
const TRIALS: usize = 8;
const SCAVENGERS: usize = 4;
/// The kubelet looks at its containers this often, so the trials start at even steps across it.
const RELIST_PERIOD: Duration = Duration::from_secs(1);

pub async fn run(plan: &Plan, report: &mut Report) -> Result<()> {
    let node = NodeTier::start().await?.context("it needs root")?;
    node.label_gpu_node(NODE).await?;
    node.offer_gpus(1).await?;
    // Not routed, a GPU pod goes to the scheduler that it names.
    let (webhook, policies) =
        (json!({"routeGpuPods": false}), json!({"all": {"scavengers": {"enabled": true}}}));
    node.install(json!({"replicas": 1, "webhook": webhook, "policies": policies})).await?;
    // Without it the GPU pod could reach all memory, and every scavenger would go.
    node.wait_safeguard(NODE, MEMORY_BACKSTOP, true).await?;
    wait::until("the webhook makes scavengers", async || {
        let admitted = node.dry_run(pod("probe").scavenger()).await?;
        ensure!(admitted["spec"]["priority"] != 0, "the pod is left as it was");
        Ok(())
    })
    .await?;
    // The first container of an image is slower.
    time_to_run(&node, SCHEDULER, 0, Duration::ZERO).await?;

    let trials = plan.size(TRIALS) as u32;
    for (name, scheduler) in [("our scheduler", SCHEDULER), ("stock", DEFAULT_SCHEDULER)] {
        let (mut empty, mut beside) = (Vec::new(), Vec::new());
        for trial in 0..trials {
            let pause = RELIST_PERIOD * trial / trials;
            empty.push(time_to_run(&node, scheduler, 0, pause).await?);
            beside.push(time_to_run(&node, scheduler, SCAVENGERS, pause).await?);
        }
        eprintln!("  empty {empty:.2?}, beside scavengers {beside:.2?}");
        let (empty, beside) = (mean(empty), mean(beside));
        report.value(format!("GPU pod created to Running, {name}, s: empty node"), empty);
        report.value(format!("GPU pod created to Running, {name}, s: scavengers"), beside);
        report
            .ratio(format!("GPU pod created to Running, {name}, scavengers ÷ empty"), beside, empty)
            .target(Target::AtMost(1.1));
    }
    Ok(())
}

/// Each scavenger holds a fifth of the node and the GPU pod takes half, so two of four must go.
async fn time_to_run(
    node: &NodeTier,
    scheduler: &str,
    scavengers: usize,
    pause: Duration,
) -> Result<f64> {
    let size = node.allocatable(NODE).await?;
    let part =
        |name, parts| pod(name).cpu(format!("{}m", size.cpu / parts)).memory(size.memory / parts);
    let pods = node.pods();
    let runs = async |name: &str| {
        let running = await_condition(pods.clone(), name, is_pod_running());
        timeout(PATIENCE, running).await.with_context(|| format!("{name} does not run"))??;
        anyhow::Ok(())
    };
    node.create_all(part("scavenger", 5).scavenger().ignoring_sigterm().copies(scavengers)).await?;
    for index in 0..scavengers {
        runs(&format!("scavenger-{index}")).await?;
    }
    sleep(pause).await;

    let start = Instant::now();
    node.create(part("gpu", 2).gpus(1).tolerating_gpu_taint().scheduler(scheduler)).await?;
    runs("gpu").await?;
    let seconds = start.elapsed().as_secs_f64();

    wait::until("the scavengers in the way are told to go", async || {
        let staying = node.running("scavenger").await?.len();
        ensure!(staying == scavengers / 2, "{staying} stay");
        Ok(())
    })
    .await?;
    let all = ListParams::default();
    pods.delete_collection(&DeleteParams::default().grace_period(1), &all).await?;
    wait::until("the node is empty", async || {
        ensure!(pods.list_metadata(&all).await?.items.is_empty(), "it is not");
        Ok(())
    })
    .await?;
    Ok(seconds)
}
