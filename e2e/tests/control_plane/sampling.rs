//! Backfill under the profile that looks at a sample of the nodes.

use anyhow::{Result, ensure};
use gpu_backfill_e2e::{
    ControlPlane, Product,
    objects::{node, pod, policy},
    wait,
};
use gpu_backfill_policy::api::names::{SAMPLING_SCHEDULER, SCHEDULER};
use serde_json::json;

use crate::scene::{PROMPTLY, settles};

/// A sample is 100 nodes, so it misses a given one three times in four.
const NODES: usize = 400;

#[tokio::test(flavor = "multi_thread")]
async fn no_pod_waits_or_borrows_a_reserve_beside_room_that_its_sample_missed() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    // With no periodic retry, only a wake can place a pod that was refused.
    let values = json!({"scheduler": {"sampleFromNodes": NODES, "retryWaitingPodsAfter": "1h"}});
    let product = Product::install(&cluster, values).await?;
    cluster.create_all(node("gpu").cpu(4).gpus(1).copies(NODES)).await?;
    cluster.create(node("cpu").cpu(8)).await?;
    let limit = json!({"limit": {"cpu": 8}});
    cluster.apply(policy("all", json!({"reservePerGpu": {"cpu": 4}, "backfill": limit}))).await?;
    product.wait_caught_up(&cluster).await?;

    let sampled = |name| pod(name).cpu(1).evictable().scheduler(SAMPLING_SCHEDULER);
    let all_run_on = async |group: &str, count: usize, node: &str| {
        let running = async || {
            let running = cluster.running(group).await?;
            ensure!(running.len() == count, "{} do", running.len());
            Ok(running)
        };
        for pod in wait::within(PROMPTLY, &format!("{count} of {group} run"), running).await? {
            let spec = pod.spec.unwrap_or_default();
            assert_eq!(spec.node_name.as_deref(), Some(node));
            assert_eq!(spec.scheduler_name.as_deref(), Some(SAMPLING_SCHEDULER));
        }
        anyhow::Ok(())
    };
    cluster.create_all(sampled("first").copies(8)).await?;
    all_run_on("first", 8, "cpu").await?;

    cluster.apply(policy("all", json!({"mode": "Observe"}))).await?;
    // Only now, since a sample that has it and lacks the CPU node would rightly do for the first pods.
    cluster.create(node("lent").cpu(16).gpus(1).label("pool", "lent")).await?;
    product.wait_caught_up(&cluster).await?;
    cluster.create_all(sampled("later").copies(10)).await?;
    settles(&cluster, "later", 0, 10).await?;
    let one_node = json!({"matchLabels": {"pool": "lent"}});
    cluster.apply(policy("all", json!({"nodeSelector": one_node, "backfill": limit}))).await?;
    all_run_on("later", 8, "lent").await?;
    settles(&cluster, "later", 8, 2).await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn pods_are_sampled_only_while_the_scheduler_is_behind() -> Result<()> {
    let cluster = ControlPlane::start().await?;
    let product = Product::install(&cluster, json!({"scheduler": {"sampleFromNodes": 1}})).await?;
    cluster.create_all([node("cpu").cpu(96)]).await?;
    product.wait_caught_up(&cluster).await?;
    let scheduler = &product.leader().await?.scheduler;
    scheduler.terminate();
    wait::until("the scheduler stops", async || {
        ensure!(!scheduler.is_running(), "it runs");
        Ok(())
    })
    .await?;

    let new_pods_name = async |profile: &str| {
        wait::until(&format!("new pods name {profile}"), async || {
            let admitted = cluster.dry_run(pod("probe").cpu(1).evictable()).await?;
            ensure!(admitted["spec"]["schedulerName"] == profile, "they do not");
            Ok(())
        })
        .await
    };
    new_pods_name(SCHEDULER).await?;
    cluster.create_all(pod("burst").cpu(1).evictable().copies(64)).await?;
    new_pods_name(SAMPLING_SCHEDULER).await?;
    scheduler.restart()?;
    cluster.wait_group("burst", 64, 0).await?;
    new_pods_name(SCHEDULER).await
}
