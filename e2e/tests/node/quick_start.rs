//! The README's way from a fresh cluster to a scavenger beside a GPU pod.

use anyhow::{Context, Result, ensure};
use gpu_backfill_e2e::{
    node_tier::{NODE, NodeTier, PRODUCT_REPOSITORY, WORKLOAD_IMAGE},
    objects::{GPU, SCAVENGER_CLASS, SCHEDULER, pod},
    wait,
};
use serde_json::json;

use crate::manual;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Tests pull nothing and build nothing, so these two only say what they were asked to do.
const STAND_INS: &str = r#"docker() { echo "docker $*"; }; cargo() { echo "cargo $*"; }"#;

#[tokio::test(flavor = "multi_thread")]
async fn the_readmes_commands_lead_to_a_scavenger_beside_a_gpu_pod() -> Result<()> {
    let Some(node) = NodeTier::start().await? else { return Ok(()) };
    match quick_start(&node).await {
        Ok(()) => Ok(()),
        Err(error) => Err(error.context(node.describe().await)),
    }
}

async fn quick_start(node: &NodeTier) -> Result<()> {
    // It is the only node, so it must take the release's own pods too.
    node.offer_gpus(2).await?;
    node.kubectl(&["taint", "node", NODE, &format!("{GPU}-")]).await?;
    node.label_gpu_node(NODE).await?;
    let image = format!("registry.example.com/gpu-backfill:{VERSION}");
    node.ctr(&["images", "tag", &format!("{PRODUCT_REPOSITORY}:{VERSION}"), &image]).await?;
    node.ctr(&["images", "tag", WORKLOAD_IMAGE, "docker.io/library/busybox:1.37"]).await?;

    let blocks = manual::commands("README.md", "Quick start")?;
    let [install, run, ..] = &blocks[..] else { anyhow::bail!("the README has {blocks:?}") };
    let printed = manual::follow(node, &format!("{STAND_INS}\n{install}")).await?;
    for asked in [format!("docker build -t {image} ."), format!("docker push {image}")] {
        assert!(printed.contains(&asked), "{printed}");
    }
    // The time that `cargo install` takes is more than the API server needs to reach the webhook.
    wait::until("the webhook is called", async || {
        let admitted = node.dry_run(pod("probe").scavenger()).await?;
        ensure!(admitted["spec"]["priorityClassName"] == SCAVENGER_CLASS, "it is not");
        Ok(())
    })
    .await?;
    let top = manual::follow(node, run).await?;

    assert_eq!(node.wait_running("training").await?, NODE);
    let scavengers = node.running("scavengers").await?;
    let classes = scavengers.iter().map(|pod| json!(pod.spec)["priorityClassName"].take());
    assert_eq!(Vec::from_iter(classes), [SCAVENGER_CLASS; 4]);
    let bar = top.lines().find(|line| line.starts_with(NODE)).context("no row")?;
    assert!(bar.contains('█') && bar.contains('▄'), "{top}");

    // Beside the release's own pods it leaves the other GPU almost no CPU, which a reserve would refuse.
    node.delete_pod("training").await?;
    let most = node.allocatable(NODE).await?.cpu - 700;
    let greedy = node.create(pod("greedy").gpus(1).cpu(format!("{most}m"))).await?;
    assert_eq!(greedy["spec"]["schedulerName"], SCHEDULER);
    node.wait_running("greedy").await.map(drop)
}
