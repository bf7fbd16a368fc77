//! A GPU pod that grows into the memory that backfill holds, on a node whose pods have 2,560 MiB.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpu_backfill_policy::api::names::{EVICTED_EVENT, KILLED_EVENT, MEMORY_BACKSTOP};
use kube::api::{DeleteParams, ListParams};
use serde_json::json;

use super::{LOAD_IMAGE, backfill_on, scavenger_on};
use crate::{
    cluster::PodFacts,
    node_tier::{NodeTier, RELEASE},
    objects::{PodBuilder, pod},
    wait,
};

pub const NODE_MIB: u64 = 2560;
/// The limit of the backfill pod, and a little more than it holds.
const BACKFILL_MIB: u32 = 1400;
const GPU_POD_MIB: u32 = 1700;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qos {
    BestEffort,
    Burstable,
    Guaranteed,
}

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub qos: Qos,
    /// In MiB a second.
    pub rate: u32,
    pub is_scavenger: bool,
    /// Backfill fills a memory-backed `emptyDir` in place of its heap, and is always restarted.
    pub is_shared: bool,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// The MiB a second at which the GPU pod grew, or how it died.
    pub rate: Result<f64, String>,
    /// The messages of the events on backfill's end.
    pub endings: Vec<String>,
    /// Whether the backfill pod is gone.
    pub is_ended: bool,
}

impl Outcome {
    pub fn was_killed(&self) -> bool {
        self.endings.iter().any(|message| message.starts_with("Killed"))
    }
}

pub struct Growth<'a> {
    pub tier: &'a NodeTier,
    pub node: &'a str,
    has_operator: bool,
}

impl<'a> Growth<'a> {
    /// Makes `node` a GPU node, and installs the chart with the device plugin's default values.
    pub async fn begin(tier: &'a NodeTier, node: &'a str) -> Result<Self> {
        tier.label_gpu_node(node).await?;
        tier.offer_gpus_on(node, 2).await?;
        let mut growth = Self { tier, node, has_operator: true };
        growth.set_operator(true).await?;
        tier.apply_example("backfill-idle-cores.yaml").await?;
        let open = r#"{"spec": {"scavengers": {"enabled": true}}}"#;
        let patch =
            ["patch", "backfillpolicy/backfill-idle-cores", "--type=merge", "--patch", open];
        tier.kubectl(&patch).await?;
        tier.wait_routed().await?;
        tier.wait_safeguard(node, MEMORY_BACKSTOP, true).await?;
        Ok(growth)
    }

    pub async fn set_operator(&mut self, runs: bool) -> Result<()> {
        self.has_operator = runs;
        self.upgrade(json!({})).await
    }

    /// Replaces the device plugin's pod.
    pub async fn upgrade_plugin(&self) -> Result<()> {
        let revision = k8s_openapi::jiff::Timestamp::now().to_string();
        self.upgrade(json!({"podAnnotations": {"revision": revision}})).await
    }

    async fn upgrade(&self, plugin: serde_json::Value) -> Result<()> {
        let (replicas, release) = (u8::from(self.has_operator), self.tier.in_namespace(RELEASE));
        let on_host = json!({"kubernetes.io/hostname": crate::node_tier::NODE});
        let values = json!({"replicas": replicas, "nodeSelector": on_host, "devicePlugin": plugin});
        self.tier.install(values).await?;
        let daemon_set = format!("daemonset/{RELEASE}-device-plugin");
        release.kubectl(&["rollout", "status", "--timeout=5m", &daemon_set]).await?;
        wait::until("only the release's new pods are left", async || {
            let pods = release.pods().list(&ListParams::default()).await?.items;
            ensure!(pods.len() == usize::from(replicas) + 1, "there are {}", pods.len());
            Ok(())
        })
        .await?;
        self.tier.wait_metric(r#"memory_backstop_state{state="watching"} 1"#).await
    }

    /// It runs this script, and exits with 0 on SIGTERM.
    pub fn backfill(
        &self,
        name: &str,
        is_scavenger: bool,
        mebibytes: u32,
        script: &str,
    ) -> PodBuilder {
        let memory = format!("{mebibytes}Mi");
        let plain = pod(name).cpu("10m").memory(&memory).only_on(self.node);
        let pod = match (self.has_operator, is_scavenger) {
            (true, true) => plain.scavenger(),
            (true, false) => plain.evictable(),
            (false, true) => scavenger_on(self.node, name, &memory),
            (false, false) => backfill_on(self.node, name).memory(&memory).limit("memory", &memory),
        };
        let script = format!("trap 'exit 0' TERM; ({script}; sleep 9999999) & wait");
        let pod = pod.spec(json!({"terminationGracePeriodSeconds": 30}));
        pod.running(LOAD_IMAGE, &["sh", "-c", &script])
    }

    pub fn holder(&self, name: &str, trial: Trial) -> PodBuilder {
        let held = BACKFILL_MIB - 20;
        if !trial.is_shared {
            return self.backfill(
                name,
                trial.is_scavenger,
                BACKFILL_MIB,
                &format!("load hold {held}"),
            );
        }
        let script = format!("dd if=/dev/zero of=/work/file bs=1M count={held} 2>&-; echo 1");
        let pod = self.backfill(name, trial.is_scavenger, BACKFILL_MIB, &script);
        with_empty_dir(pod, "Memory").spec(json!({"restartPolicy": "Always"}))
    }

    /// Any scheduler can place it.
    pub fn gpu_pod(&self, name: &str, command: &[&str]) -> PodBuilder {
        let pod = pod(name).no_resources().gpus(1).tolerating_gpu_taint().only_on(self.node);
        pod.spec(json!({"terminationGracePeriodSeconds": 1})).running(LOAD_IMAGE, command)
    }

    /// Waits until the pod has printed a number, and returns it.
    pub async fn wait_said(&self, name: &str) -> Result<f64> {
        wait::until(&format!("pod {name} has done its work"), async || self.said(name).await).await
    }

    /// The last number that the pod has printed.
    pub async fn said(&self, name: &str) -> Result<f64> {
        let log = self.tier.pods().logs(name, &Default::default()).await?;
        log.lines().last().and_then(|line| line.parse().ok()).context(log)
    }

    /// Runs the GPU pod `trainer` to its full size, and leaves it running. Returns how fast it grew,
    /// or how it died.
    pub async fn grow(&self, trial: Trial) -> Result<Result<f64, String>> {
        let [size, rate] = [GPU_POD_MIB, trial.rate].map(|number| number.to_string());
        let pod = self.gpu_pod("trainer", &["load", "grow", &size, &rate]);
        let pod = match trial.qos {
            Qos::BestEffort => pod,
            Qos::Burstable => pod.cpu("100m").memory("512Mi").limit("memory", "2000Mi"),
            Qos::Guaranteed => pod.limit("cpu", "1").limit("memory", "2000Mi"),
        };
        self.tier.create(pod).await?;
        let death = async || {
            let pod = self.tier.pods().get("trainer").await?;
            let status = json!(pod.status);
            let end = [&status["reason"], &status["containerStatuses"][0]["state"]];
            anyhow::Ok((pod.phase() == "Failed").then(|| json!(end).to_string()))
        };
        let grown = wait::until("the GPU pod has grown or died", async || match death().await? {
            Some(how) => Ok(Err(how)),
            None => Ok(Ok(self.said("trainer").await?)),
        });
        let grown = grown.await?;
        // A death takes the kubelet up to a second to notice.
        tokio::time::sleep(Duration::from_secs(2)).await;
        Ok(death().await?.map_or(grown, Err))
    }

    /// What the operator and the device plugin have said of the ends of the pods with this prefix.
    pub async fn endings(&self, prefix: &str) -> Result<Vec<String>> {
        let mut events = self.tier.events(EVICTED_EVENT).await?;
        events.extend(self.tier.events(KILLED_EVENT).await?);
        events.retain(|(pod, _)| pod.starts_with(prefix));
        Ok(events.into_iter().map(|(_, message)| message).collect())
    }

    /// Starts backfill, calls `between`, lets the GPU pod grow, and removes both.
    pub async fn run(
        &self,
        name: &str,
        trial: Trial,
        between: impl AsyncFnOnce() -> Result<()>,
    ) -> Result<Outcome> {
        self.tier.create(self.holder(name, trial)).await?;
        self.wait_said(name).await?;
        between().await?;
        self.tier.wait_running(name).await?;
        let rate = self.grow(trial).await?;
        let is_ended = !self.tier.pods().get_opt(name).await?.is_some_and(|pod| pod.is_running());
        let endings = self.endings(name).await?;
        self.clear().await?;
        Ok(Outcome { rate, endings, is_ended })
    }

    /// Fails unless the GPU pod survives at the cost of the backfill pod.
    pub async fn survives(&self, name: &str, trial: Trial, upgrades: bool) -> Result<Outcome> {
        let between = async || if upgrades { self.upgrade_plugin().await } else { Ok(()) };
        match self.run(name, trial, between).await? {
            outcome @ Outcome { rate: Ok(_), is_ended: true, .. } => Ok(outcome),
            outcome => bail!("{trial:?} came to {outcome:?}"),
        }
    }

    /// Removes the namespace's Jobs and pods.
    pub async fn clear(&self) -> Result<()> {
        self.tier.kubectl(&["delete", "jobs", "--all"]).await?;
        let (pods, all) = (self.tier.pods(), ListParams::default());
        pods.delete_collection(&DeleteParams::default().grace_period(1), &all).await?;
        wait::until("the namespace has no pod", async || {
            ensure!(pods.list(&all).await?.items.is_empty(), "it has some");
            Ok(())
        })
        .await
    }
}

/// Its working folder is an `emptyDir` of this medium, at `/work`.
pub fn with_empty_dir(pod: PodBuilder, medium: &str) -> PodBuilder {
    let mounts = json!([{"name": "work", "mountPath": "/work"}]);
    pod.spec(json!({"volumes": [{"name": "work", "emptyDir": {"medium": medium}}]}))
        .container(json!({"volumeMounts": mounts, "workingDir": "/work"}))
}
