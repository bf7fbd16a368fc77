//! With default values, a GPU pod gets the memory that it turns out to need, and nobody ends for nothing.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpu_backfill_e2e::{
    cluster::{PodFacts, client_config},
    gpu_node::growth::{Growth, NODE_MIB, Qos, Trial, with_empty_dir},
    node_tier::{NODE, NodeTier, PRODUCT_REPOSITORY, RELEASE},
    process::run_async,
    repository_path, wait,
};
use gpu_backfill_policy::{api::names, model::refusal::Reason};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch},
};
use serde_json::json;

use super::{ask, backstop_finding, exhaustion, with_logs};

const HEAP: Trial = Trial { qos: Qos::Burstable, rate: 100, is_scavenger: false, is_shared: false };

#[tokio::test(flavor = "multi_thread")]
async fn with_default_values_backfill_neither_kills_a_gpu_pod_nor_keeps_it_out() -> Result<()> {
    let Some(tier) = NodeTier::small(NODE_MIB).await? else { return Ok(()) };
    let outcome = async {
        tier.import_load().await?;
        the_readmes_commands_run_backfill_beside_a_gpu_pod(&tier).await?;
        let mut growth = Growth::begin(&tier, NODE).await?;
        exhaustion::every_case(&growth).await?;
        a_plugin_may_end_only_the_backfill_of_its_own_node(&growth).await?;
        every_case(&mut growth).await?;
        a_fast_pod_waits_for_a_slow_kubelet_to_free_shared_memory(&growth)
            .await
            .context("the brake")
    };
    with_logs(&tier, outcome.await).await
}

pub async fn every_case(growth: &mut Growth<'_>) -> Result<()> {
    an_evictable_job_gives_way_gracefully_at_no_cost(growth).await.context("a Job")?;
    nobody_ends_within_their_requests_or_for_cache(growth).await.context("cache")?;
    a_death_beside_backfill_is_reported(growth).await.context("a death")?;
    let unrequested = Trial { qos: Qos::BestEffort, is_scavenger: true, rate: 400, ..HEAP };
    growth.survives("upgraded", unrequested, true).await.context("an upgrade")?;
    growth.set_operator(false).await?;
    shared_memory_comes_back_without_the_operator(growth).await.context("shared memory")
}

/// Only for the node tier's own node. The kubelet is stopped for long enough that a pod without a
/// brake would reach the node's end.
async fn a_fast_pod_waits_for_a_slow_kubelet_to_free_shared_memory(
    growth: &Growth<'_>,
) -> Result<()> {
    let stall = "for _ in $(seq 1200); do pidof load && break; sleep 0.1; done
        kubelet=$(pidof kubelet); kill -STOP $kubelet; sleep 5; kill -CONT $kubelet";
    let fast = Trial { rate: 1024, is_shared: true, ..HEAP };
    tokio::try_join!(growth.survives("outrun", fast, false), growth.tier.shell(stall)).map(drop)
}

async fn the_readmes_commands_run_backfill_beside_a_gpu_pod(tier: &NodeTier) -> Result<()> {
    tier.label_gpu_node(NODE).await?;
    let mut helm = tier.helm()?;
    helm.args(["install", RELEASE]).arg(repository_path("charts/gpu-backfill"));
    helm.args(["--create-namespace", "--wait", "--timeout=3m", "--set"]);
    helm.arg(format!("image.repository={PRODUCT_REPOSITORY}"));
    run_async(helm).await?;
    tier.offer_gpus(2).await?;
    tier.apply_example("backfill-idle-cores.yaml").await?;
    tier.wait_routed().await?;
    tier.wait_safeguard(NODE, names::MEMORY_BACKSTOP, true).await?;
    assert_eq!(backstop_finding(tier).await?["status"], "ok");
    let pod = gpu_backfill_e2e::objects::pod;
    tier.create(pod("batch").cpu("100m").evictable().job(2)).await?;
    tier.wait_group("batch", 2, 0).await?;
    tier.run(pod("training").cpu("100m").gpus(1)).await?;
    tier.wait_group("batch", 2, 0).await?;
    tier.kubectl(&["delete", "job/batch", "pod/training", "--cascade=foreground"]).await.map(drop)
}

async fn an_evictable_job_gives_way_gracefully_at_no_cost(growth: &Growth<'_>) -> Result<()> {
    let tier = growth.tier;
    let mut job = growth.holder("job", HEAP).job(1);
    job["spec"]["backoffLimit"] = 0.into();
    tier.create(job.clone()).await?;
    let first = tier.wait_group("job", 1, 0).await?.remove(0).name_any();
    growth.wait_said(&first).await?;
    let rate = growth.grow(HEAP).await?;
    ensure!(rate.is_ok(), "the GPU pod died: {rate:?}");

    // Its replacement would only meet the same end.
    tier.wait_group("job", 0, 1).await?;
    let replacement = tier.group("job").await?.remove(0).name_any();
    tier.wait_refused(&replacement, Reason::MemoryMargin.message()).await?;
    let endings = growth.endings("job").await?;
    // Whether it exits before the second stage depends on the machine's speed, so the benchmark counts that.
    ensure!(endings.iter().any(|one| one.starts_with("Evicted because")), "{endings:?}");
    let status = tier.get(&job).await?["status"].take();
    ensure!(status["failed"].is_null() && status["succeeded"].is_null(), "{status}");
    tier.delete_pod("trainer").await?;
    tier.wait_running(&replacement).await?;
    growth.clear().await
}

async fn nobody_ends_within_their_requests_or_for_cache(growth: &Growth<'_>) -> Result<()> {
    let tier = growth.tier;
    let trainer = growth.gpu_pod("steady", &["load", "hold", "1070"]).cpu("100m").memory("1100Mi");
    tier.create(with_empty_dir(trainer, "")).await?;
    growth.wait_said("steady").await?;
    let as_large = growth.backfill("as-large", true, 1100, "true");
    tier.refused(as_large, Reason::MemoryMargin.message()).await?;
    tier.delete_pod("as-large").await?;
    tier.create(growth.backfill("fitting", true, 800, "load hold 780")).await?;
    growth.wait_said("fitting").await?;

    let stays = async || {
        wait::throughout(Duration::from_secs(2), "both pods run", async || {
            for name in ["steady", "fitting"] {
                ensure!(tier.pods().get(name).await?.is_running(), "{name} does not");
            }
            Ok(())
        })
        .await
    };
    let run = async |script| tier.kubectl(&["exec", "steady", "--", "sh", "-ec", script]).await;
    run("load look-up 1800000").await?;
    stays().await.context("after looking up names")?;
    run("dd if=/dev/zero of=data bs=1M count=560 conv=fsync; cat data data data >/dev/null")
        .await?;
    stays().await.context("after reading a file again and again")?;
    // The kubelet evicts when this is under 100 MiB.
    let path =
        format!("/api/v1/nodes/{}/proxy/stats/summary?only_cpu_and_memory=true", growth.node);
    let summary: serde_json::Value = tier.kubectl(&["get", "--raw", &path]).await?.parse()?;
    let mut groups = summary["node"]["systemContainers"].as_array().into_iter().flatten();
    let pods = groups.find(|group| group["name"] == "pods").context("no figures of all pods")?;
    ensure!(pods["memory"]["availableBytes"].as_u64() > Some(100 << 20), "{pods}");
    growth.clear().await
}

async fn a_death_beside_backfill_is_reported(growth: &Growth<'_>) -> Result<()> {
    let tier = growth.tier;
    tier.run(growth.backfill("bystander", true, 32, "true")).await?;
    let doomed = growth.gpu_pod("doomed", &["load", "grow", "200", "100"]).limit("memory", "64Mi");
    tier.create(doomed).await?;
    tier.wait_event("doomed", names::GPU_POD_ENDED_EVENT).await?;
    tier.wait_metric(r#"gpu_pod_deaths_beside_backfill_total{cause="oom_killed"} 1"#).await?;
    let explained = ask(tier, &["explain", "doomed"]).await?;
    let mut causes = explained["causes"].as_array().into_iter().flatten();
    ensure!(causes.any(|one| one["cause"] == "ended_beside_backfill"), "{explained}");
    growth.clear().await
}

async fn shared_memory_comes_back_without_the_operator(growth: &Growth<'_>) -> Result<()> {
    let trial = Trial { qos: Qos::Guaranteed, is_scavenger: true, is_shared: true, ..HEAP };
    growth.tier.create(growth.holder("shared", trial)).await?;
    growth.wait_said("shared").await?;
    growth.tier.create(growth.backfill("unrelated", true, 64, "load hold 50")).await?;
    growth.wait_said("unrelated").await?;
    let rate = growth.grow(trial).await?;
    ensure!(rate.is_ok(), "the GPU pod died: {rate:?}");
    growth.tier.wait_gone("shared").await?;
    let endings = growth.endings("shared").await?;
    ensure!(endings.iter().any(|message| message.contains("held 138")), "{endings:?}");
    ensure!(growth.tier.pods().get("unrelated").await?.is_running(), "another pod ended too");
    growth.clear().await
}

async fn a_plugin_may_end_only_the_backfill_of_its_own_node(growth: &Growth<'_>) -> Result<()> {
    let tier = growth.tier;
    let backfill = |name| growth.backfill(name, false, 32, "true");
    tier.run(backfill("own")).await?;
    tier.create(backfill("unplaced").only_on("nowhere")).await?;
    tier.create(growth.gpu_pod("firm", &["sleep", "9999"]).bound_to(NODE)).await?;

    let own_pod = format!("--bound-object-name={}", tier.plugin_pod().await?.name_any());
    let account = format!("{RELEASE}-device-plugin");
    let create = ["create", "token", &account, "--bound-object-kind=Pod", &own_pod];
    let mut config = client_config(tier.kubeconfig()).await?;
    config.auth_info.token = Some(tier.in_namespace(RELEASE).kubectl(&create).await?.trim().into());
    let pods = Api::<Pod>::namespaced(config.try_into()?, "default");
    for name in ["unplaced", "firm"] {
        let refusal = pods.delete(name, &DeleteParams::default()).await.err().context(name)?;
        ensure!(refusal.to_string().contains("may end only the evictable pods"), "{refusal}");
    }
    let image = json!({"spec": {"containers": [{"name": "main", "image": "other"}]}});
    for change in [image, json!({"metadata": {"labels": {"a": "b"}}})] {
        let refusal = pods.patch("own", &Default::default(), &Patch::Strategic(change)).await;
        let refusal = refusal.err().context("the change was made")?;
        ensure!(refusal.to_string().contains("may only mark a pod as disrupted"), "{refusal}");
    }
    pods.delete("own", &DeleteParams::default()).await?;
    growth.clear().await
}
