//! The node tier with stand-in GPUs, for the device plugin.

pub mod growth;
pub mod guest;
pub mod nvml;

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_backfill_policy::api::names::{REQUESTS, RESERVED_CPU, SCAVENGER_CLASS};
use gpu_backfill_policy::model::cpu_report::{CpuReport, PodCpu};
use gpu_backfill_policy::units::CpuSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::ListParams;
use nvml::StandInNvml;
use serde_json::{Value, json};

use crate::cluster::PodFacts;
use crate::node_tier::{Image, NODE, NodeTier, RELEASE};
use crate::objects::{EVICTABLE_CLASS, GPU, PodBuilder, merged, pod, policy};
use crate::process::run;
use crate::{Cluster, tools, wait};

/// Busybox and the program `load`.
pub const LOAD_IMAGE: &str = "localhost/load:1";
/// The plugin's pod has this folder mounted at the same path.
const NVML_STATE: &str = "/var/lib/kubelet/pod-resources/stand-in-nvml";
const METRICS_PORT: u16 = 8080;

/// A labelled and tainted GPU node whose driver has no GPUs yet.
pub struct GpuNode {
    pub nvml: StandInNvml,
    tier: NodeTier,
}

impl GpuNode {
    /// `None` without root. `kubelet` is merged into the `KubeletConfiguration`.
    pub async fn start(kubelet: Value) -> Result<Option<Self>> {
        let Some(tier) = NodeTier::with_kubelet(kubelet).await? else { return Ok(None) };
        Self::on(tier).await.map(Some)
    }

    pub async fn on(tier: NodeTier) -> Result<Self> {
        tier.label_gpu_node(NODE).await?;
        tier.kubectl(&["taint", "node", NODE, &format!("{GPU}=present:NoSchedule")]).await?;
        let nvml = StandInNvml::new(&tier.node_path(NVML_STATE)?, Path::new(NVML_STATE))?;
        Ok(Self { nvml, tier })
    }

    /// Runs the GPU pod `trainer`, whose progress is the activity of GPU 0. Returns its address.
    pub async fn run_trainer(&self) -> Result<String> {
        self.nvml.set_busy_seconds(0, 0.)?;
        let trainer = pod("trainer").cpu("500m").gpus(1).bound_to(NODE);
        let trainer = trainer.running(LOAD_IMAGE, &["load", "train", "/gpus/0.busy"]);
        let volume = json!({"name": "gpus", "hostPath": {"path": NVML_STATE}});
        let mount = json!({"volumeMounts": [{"name": "gpus", "mountPath": "/gpus"}]});
        self.run(trainer.spec(json!({"volumes": [volume]})).container(mount)).await?;
        self.pods()
            .get("trainer")
            .await?
            .status
            .and_then(|it| it.pod_ip)
            .context("it has no address")
    }

    /// Puts NVML where the NVIDIA runtime would: in the container's own library folder.
    pub async fn inject_nvml(&self) -> Result<()> {
        let root = tempfile::tempdir()?;
        self.import(with_nvml(Image::product()?, &self.nvml.install(root.path())?)).await
    }
}

impl NodeTier {
    pub async fn import_load(&self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        self.import(load_image(folder.path())?).await
    }

    /// Installs or upgrades the chart with these `devicePlugin` values and so many operators, and
    /// waits until the plugin's pod is the new one.
    pub async fn install_plugin(&self, operators: u32, values: Value) -> Result<()> {
        let quick = json!({"gpuPollSeconds": 1, "xidRecoverySeconds": 3});
        self.install(json!({"replicas": operators, "devicePlugin": merged(quick, values)})).await?;
        let daemon_set = format!("daemonset/{RELEASE}-device-plugin");
        let rollout = ["rollout", "status", "--timeout=5m", &daemon_set];
        self.in_namespace(RELEASE).kubectl(&rollout).await.map(drop)
    }

    pub async fn set_reserve(&self, cpu: &str) -> Result<()> {
        let spec = json!({"reservePerGpu": {"cpu": cpu}, "backfill": {"limit": {"cpu": "100%"}}});
        self.apply(policy("default", spec)).await.map(drop)
    }

    pub async fn plugin_pod(&self) -> Result<Pod> {
        let plugins = ListParams::default().labels("app.kubernetes.io/component=device-plugin");
        let pods = self.in_namespace(RELEASE).pods().list(&plugins).await?;
        pods.into_iter().find(Pod::is_running).context("no device plugin runs")
    }

    pub async fn plugin_metrics(&self) -> Result<String> {
        let pod = self.plugin_pod().await?.name_any();
        let path = format!("/api/v1/namespaces/{RELEASE}/pods/{pod}:{METRICS_PORT}/proxy/metrics");
        // One call that hangs must not use up the deadline of a wait.
        let (client, request) = (self.client(), http::Request::get(path).body(Vec::new())?);
        Ok(tokio::time::timeout(Duration::from_secs(10), client.request_text(request)).await??)
    }

    /// The plugin's resident MiB, and the cores that it uses over `period`.
    pub(crate) async fn plugin_cost(&self, period: Duration) -> Result<(f64, f64)> {
        let id = container_id(self.plugin_pod().await?)?;
        let process = format!(
            "/proc/$(cat /run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}/init.pid)"
        );
        let sum = async |program: &str, file: &str| -> Result<f64> {
            let script = format!("awk '{program} END {{ printf \"%.0f\", sum }}' {process}/{file}");
            Ok(self.shell(&script).await?.parse()?)
        };
        let seconds_run =
            async || anyhow::Ok(sum("{ sum += $1 }", "task/*/schedstat").await? / 1e9);
        let (before, start) = (seconds_run().await?, Instant::now());
        tokio::time::sleep(period).await;
        let cores = (seconds_run().await? - before) / start.elapsed().as_secs_f64();
        Ok((sum("/^VmRSS/ { sum = $2 }", "status").await? / 1024.0, cores))
    }

    /// Each named as for [`Self::wait_metric`].
    pub async fn plugin_samples(&self) -> Result<Vec<String>> {
        let (node, page) = (self.plugin_pod().await?.spec, self.plugin_metrics().await?);
        let label = format!("node={:?}", node.and_then(|spec| spec.node_name).unwrap_or_default());
        let page = page.replace(&format!("{{{label}}}"), "").replace(&format!("{label},"), "");
        Ok(page.lines().filter_map(|l| l.strip_prefix("gpu_backfill_")).map(Into::into).collect())
    }

    /// The value of a series, named as for [`Self::wait_metric`].
    pub async fn plugin_metric(&self, series: &str) -> Result<Option<f64>> {
        let samples = self.plugin_samples().await?;
        Ok(samples.iter().find_map(|sample| sample.strip_prefix(series)?.trim().parse().ok()))
    }

    /// Waits for a sample, given without its prefix and its `node` label: `gpu_healthy{gpu="a"} 1`.
    pub async fn wait_metric(&self, sample: &str) -> Result<()> {
        wait::until(&format!("the plugin reports {sample}"), async || {
            let samples = self.plugin_samples().await?;
            ensure!(samples.iter().any(|found| found == sample), "it reports {samples:#?}");
            Ok(())
        })
        .await
    }
}

impl Deref for GpuNode {
    type Target = NodeTier;

    fn deref(&self) -> &NodeTier {
        &self.tier
    }
}

/// An evictable pod that needs no operator.
pub fn backfill_on(node: &str, name: &str) -> PodBuilder {
    pod(name).cpu("100m").priority_class(EVICTABLE_CLASS).bound_to(node)
}

/// An evictable pod that keeps a core busy, and costs the trainer at `address` that `part` of its CPU time.
pub fn pest(address: &str, part: f64) -> PodBuilder {
    backfill_on(NODE, "pest")
        .cpu(1)
        .running(LOAD_IMAGE, &["load", "pester", address, &part.to_string()])
}

/// A scavenger as the webhook leaves it, which needs no operator.
pub fn scavenger_on(node: &str, name: &str, memory: &str) -> PodBuilder {
    let asked = json!({"cpu": "1", "memory": memory}).to_string();
    let pod = pod(name).cpu(0).memory(0).limit("memory", memory).annotation(REQUESTS, &asked);
    let pod = pod.spec(json!({"terminationGracePeriodSeconds": 1}));
    pod.priority_class(SCAVENGER_CLASS).bound_to(node)
}

impl Cluster {
    /// Writes a node's report of the millicores that pods use, by UID, as its device plugin would.
    pub async fn report_cpu(&self, node: &str, used: &[(&str, u32)], seconds: i64) -> Result<()> {
        let pods = used.iter().map(|&(uid, used)| (uid.into(), PodCpu::new(used, 0))).collect();
        let report = CpuReport::new(Timestamp::now(), SignedDuration::from_secs(seconds), pods);
        self.in_namespace(RELEASE).apply(json!(report.to_lease(node))).await.map(drop)
    }

    /// Waits until the kubelet counts the one device of a safeguard as healthy, or does not.
    pub async fn wait_safeguard(&self, node: &str, resource: &str, works: bool) -> Result<()> {
        wait::until(&format!("{resource} is allocatable: {works}"), async || {
            let status = self.nodes().get(node).await?.status;
            let allocatable = status.and_then(|status| status.allocatable).unwrap_or_default();
            let found = allocatable.get(resource).map_or("0", |quantity| &quantity.0);
            ensure!(found == u8::from(works).to_string(), "it is {found}");
            Ok(())
        })
        .await
    }

    pub async fn wait_allocatable(&self, node: &str, gpus: usize, shares: usize) -> Result<()> {
        wait::until(&format!("{gpus} GPUs and {shares} shares are allocatable"), async || {
            let status = self.nodes().get(node).await?.status;
            let allocatable = status.and_then(|status| status.allocatable).unwrap_or_default();
            let count = |name| allocatable.get(name).map_or("0", |quantity| &quantity.0);
            let found = [count(GPU), count(RESERVED_CPU)];
            ensure!(found == [gpus.to_string(), shares.to_string()], "they are {found:?}");
            Ok(())
        })
        .await
    }

    /// The CPUs that the kernel lets a pod's processes use.
    pub async fn allowed_cpus(&self, pod: &str) -> Result<CpuSet> {
        let status = self.kubectl(&["exec", pod, "--", "cat", "/proc/self/status"]).await?;
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Ok(list.context("no Cpus_allowed_list")?.parse()?)
    }

    pub async fn wait_allowed_cpus(&self, pod: &str, expected: &CpuSet) -> Result<()> {
        wait::until(&format!("pod {pod} may use CPUs {expected}"), async || {
            let allowed = self.allowed_cpus(pod).await?;
            ensure!(allowed == *expected, "it may use {allowed}");
            Ok(())
        })
        .await
    }

    /// An environment variable of a running pod.
    pub async fn variable(&self, pod: &str, name: &str) -> Result<String> {
        let script = format!("printf %s \"${name}\"");
        self.kubectl(&["exec", pod, "--", "sh", "-c", &script]).await
    }
}

/// What containerd calls the pod's first container.
pub fn container_id(pod: Pod) -> Result<String> {
    let statuses = pod.status.and_then(|status| status.container_statuses).unwrap_or_default();
    let id = statuses.into_iter().find_map(|status| status.container_id).context("no container")?;
    Ok(id.trim_start_matches("containerd://").to_owned())
}

/// The image lasts as long as `folder`.
fn load_image(folder: &Path) -> Result<Image> {
    compile_c(include_str!("load.c"), &[], &folder.join("load"))?;
    Image::new(LOAD_IMAGE).busybox()?.program(&folder.join("load"))
}

fn with_nvml(image: Image, library: &Path) -> Image {
    image.file(&Path::new("/").join(nvml::LIBRARY), library)
}

/// `output` appears whole or not at all.
fn compile_c(source: &str, flags: &[&str], output: &Path) -> Result<()> {
    let folder = output.parent().context("no folder to compile into")?;
    fs::create_dir_all(folder)?;
    let draft = tempfile::tempdir_in(folder)?;
    let [source_file, built]: [PathBuf; 2] =
        ["source.c", "built"].map(|name| draft.path().join(name));
    fs::write(&source_file, source)?;
    let mut cc = Command::new(tools::debian("cc", "gcc")?);
    run(cc.args(["-O1", "-Wall", "-pthread"]).args(flags).arg(source_file).arg("-o").arg(&built))?;
    Ok(fs::rename(built, output)?)
}
