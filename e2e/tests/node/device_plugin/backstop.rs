//! The memory backstop, with no operator. Pods have about 1 GiB in all, and 384 MiB of it is the margin.

use std::fs;

use anyhow::{Context, Result, ensure};
use gpu_backfill_e2e::{
    gpu_node::{GpuNode, LOAD_IMAGE, container_id, scavenger_on},
    node_tier::{NODE, NodeTier},
    objects::{PodBuilder, merged, pod},
    wait,
};
use gpu_backfill_policy::api::names::MEMORY_BACKSTOP;
use serde_json::{Value, json};

use super::{backstop_finding, with_logs};

const SCAVENGER_MIB: &str = "260";
/// It fits alone, but not beside two scavengers, and beside one it leaves less than the margin.
const GPU_POD_MIB: &str = "600";

#[tokio::test(flavor = "multi_thread")]
async fn a_gpu_pod_that_allocates_fast_outlives_scavengers_only_with_the_backstop() -> Result<()> {
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let total_kib: u64 = meminfo.split_whitespace().nth(1).context("no MemTotal")?.parse()?;
    let reserved = json!({"memory": format!("{}Ki", total_kib - (1 << 20))});
    let kubelet = json!({"nodeStatusUpdateFrequency": "500ms", "systemReserved": reserved});
    let Some(node) = GpuNode::start(kubelet).await? else { return Ok(()) };
    let outcome = async {
        node.nvml.add_gpus(&["0", "1"])?;
        node.inject_nvml().await?;
        node.import_load().await?;
        let cgroup_v1 = !node.node_path("/sys/fs/cgroup/cgroup.controllers")?.exists();
        if cgroup_v1 {
            node.install_plugin(0, json!({"hostPID": false})).await?;
            node.wait_metric(r#"memory_backstop_state{state="unsupported"} 1"#).await?;
            node.wait_safeguard(NODE, MEMORY_BACKSTOP, false).await?;
            node.apply_example("backfill-idle-cores.yaml").await?;
            let advice = backstop_finding(&node).await?["nextStep"].take();
            assert_eq!(advice, "Upgrade the chart with --set devicePlugin.hostPID=true.");
            node.kubectl(&["delete", "backfillpolicies", "--all"]).await?;
        }
        let values = json!({"advertiseGpus": true});
        let trial = Trial { tier: &node, node: NODE, values };
        trial.begin().await?;
        trial.the_gpu_pod_survives(20).await?;
        trial.without_an_api_server_a_killed_scavenger_is_not_let_back().await?;
        trial.without_the_backstop_the_gpu_pod_is_killed().await
    };
    with_logs(&node, outcome.await).await
}

pub struct Trial<'a> {
    pub tier: &'a NodeTier,
    pub node: &'a str,
    /// Under `devicePlugin`.
    pub values: Value,
}

impl Trial<'_> {
    pub async fn begin(&self) -> Result<()> {
        self.tier.install_plugin(0, self.values.clone()).await?;
        self.tier.wait_safeguard(self.node, MEMORY_BACKSTOP, true).await?;
        self.tier.wait_allocatable(self.node, 2, 0).await?;
        self.tier.run(self.gpu_pod("trainer", &["sleep", "9999"])).await.map(drop)
    }

    fn gpu_pod(&self, name: &str, command: &[&str]) -> PodBuilder {
        let pod = pod(name).cpu("100m").memory("16Mi").gpus(1).running(LOAD_IMAGE, command);
        pod.spec(json!({"terminationGracePeriodSeconds": 1})).bound_to(self.node)
    }

    fn scavenger(&self, name: &str) -> PodBuilder {
        scavenger_on(self.node, name, "400Mi").running(LOAD_IMAGE, &["load", "hold", SCAVENGER_MIB])
    }

    /// Whether the pod's latest container has taken all its memory.
    async fn holds(&self, pod: &str) -> Result<bool> {
        let log = self.tier.pods().logs(pod, &Default::default()).await?;
        Ok(log.trim().parse::<f64>().is_ok())
    }

    async fn wait_holding(&self, pod: &str) -> Result<()> {
        wait::within(wait::PATIENCE * 3, &format!("pod {pod} holds its memory"), async || {
            ensure!(self.holds(pod).await?, "it has not said so");
            Ok(())
        })
        .await
    }

    async fn fill_with_scavengers(&self, group: &str) -> Result<()> {
        self.tier.create_all(self.scavenger(group).copies(2)).await?;
        self.wait_holding(&format!("{group}-0")).await?;
        self.wait_holding(&format!("{group}-1")).await
    }

    async fn allocate(&self) -> Result<String> {
        self.tier.kubectl(&["exec", "trainer", "--", "load", "grab", GPU_POD_MIB]).await
    }

    pub async fn the_gpu_pod_survives(&self, runs: u32) -> Result<()> {
        for run in 1..=runs {
            let group = format!("run-{run}");
            self.fill_with_scavengers(&group).await?;
            self.tier.wait_group(&group, 2, 0).await?;
            let seconds = self.allocate().await.with_context(|| format!("in run {run}"))?;
            eprintln!("run {run}: the GPU pod got its memory in {} s", seconds.trim());
            for scavenger in [format!("{group}-0"), format!("{group}-1")] {
                self.tier.wait_gone(&scavenger).await?;
            }
        }
        Ok(())
    }

    /// Only for the virtual machine: it stops the plugin there, until the GPU pod has been over the
    /// brake for several seconds.
    pub async fn the_kernel_holds_the_gpu_pod_back_while_the_plugin_is_stalled(
        &self,
    ) -> Result<()> {
        self.fill_with_scavengers("stalled").await?;
        let script = "plugin=$(pidof gpu-backfill-device-plugin)
            while grep -q max /pods/memory.high; do sleep 0.2; done
            kill -STOP $plugin; echo 1
            while grep -q '^high 0' /pods/memory.events; do sleep 0.2; done
            sleep 5; kill -CONT $plugin";
        let cgroup = json!({"name": "pods", "hostPath": {"path": "/sys/fs/cgroup/kubepods.slice"}});
        let staller = pod("staller").cpu("100m").running(LOAD_IMAGE, &["sh", "-ec", script]);
        let staller = staller
            .spec(json!({"hostPID": true, "volumes": [cgroup]}))
            .container(json!({"volumeMounts": [{"name": "pods", "mountPath": "/pods"}]}));
        self.tier.create(staller.bound_to(self.node)).await?;
        self.wait_holding("staller").await?;
        let seconds: f64 = self.allocate().await?.trim().parse()?;
        ensure!(seconds > 5.0, "it did not wait for the plugin, but took {seconds} s");
        Ok(())
    }

    /// Only for the node tier's own node.
    async fn without_an_api_server_a_killed_scavenger_is_not_let_back(&self) -> Result<()> {
        let tier = self.tier;
        tier.create(self.scavenger("stubborn").spec(json!({"restartPolicy": "Always"}))).await?;
        self.wait_holding("stubborn").await?;
        let trainer = container_id(tier.pods().get("trainer").await?)?;
        tier.stop_api_server().await?;
        // If the memory came straight back, the backstop might rightly find no need to kill.
        tier.ctr(&["task", "exec", "--exec-id=grab", &trainer, "load", "linger", GPU_POD_MIB])
            .await?;
        // The kubelet keeps one log for each run of a container.
        let restarted = "cd /var/log/pods; ls default_stubborn_*/main/1.log || { tail *plugin*/*/* >&2; false; }";
        wait::until("the scavenger is restarted", async || tier.shell(restarted).await).await?;
        let is_dead = "! cat /proc/[0-9]*/comm 2>&- | grep -qx load";
        wait::until("the scavenger is killed again", async || tier.shell(is_dead).await).await?;
        tier.start_api_server().await?;
        tier.wait_gone("stubborn").await
    }

    pub async fn without_the_backstop_the_gpu_pod_is_killed(&self) -> Result<()> {
        let off = merged(self.values.clone(), json!({"memoryBackstop": false}));
        self.tier.install_plugin(0, off).await?;
        self.tier.wait_safeguard(self.node, MEMORY_BACKSTOP, false).await?;
        self.fill_with_scavengers("unwatched").await?;
        let failure = self.allocate().await.err().context("the GPU pod survived")?;
        ensure!(format!("{failure:#}").contains("exit code 137"), "{failure:#}");
        Ok(())
    }
}
