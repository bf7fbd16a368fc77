//! The node tier: a cluster of one real node, with kubelet, containerd and kube-proxy, in private
//! namespaces. It needs root.

mod image;
mod programs;
mod sandbox;
mod small;

use std::{
    env,
    ffi::OsStr,
    fmt::Write as _,
    fs,
    io::{self, Write as _},
    ops::Deref,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use anyhow::{Context, Result, ensure};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

pub use image::{Image, PRODUCT_REPOSITORY, WORKLOAD_IMAGE};
pub(crate) use sandbox::NODE_ADDRESS;
use sandbox::{Relay, Sandbox};

use crate::{
    Cluster,
    control_plane::Progress,
    control_plane::credentials::Credentials,
    objects::{GPU, merged},
    ports::Port,
    process::{is_root, run_async},
    repository_path,
    scratch::Scratch,
    tools, wait,
};

/// The name of the one node.
pub const NODE: &str = "node";
pub const GPU_NODE_LABEL: &str = "nvidia.com/gpu.present=true";
/// The name and the namespace of the release that [`NodeTier::install`] makes.
pub const RELEASE: &str = "gpu-backfill";

/// The node's own folders. It shares the rest of the file system with the host.
const PRIVATE_FOLDERS: [&str; 4] = ["/run/", "/var/lib/", "/var/log/", "/sys/fs/cgroup/"];

/// A running cluster of one node. It is also the administrator's [`Cluster`] handle, whose
/// kubeconfig works both inside and outside. Dropping it ends every process and removes every file.
pub struct NodeTier {
    cluster: Cluster,
    api_server: AtomicU32,
    api_server_flags: Vec<String>,
    kubelet: AtomicU32,
    kubelet_flags: Vec<String>,
    _relay: Relay,
    sandbox: Sandbox,
    _api_port: Port,
    scratch: Scratch,
}

impl NodeTier {
    /// `None` without root, when the test should return. With `CI` set, that is an error instead.
    pub async fn start() -> Result<Option<Self>> {
        Self::with_kubelet(json!({})).await
    }

    /// `configuration` is merged into the `KubeletConfiguration`.
    pub async fn with_kubelet(configuration: Value) -> Result<Option<Self>> {
        Self::prepared(Progress::Often, |_| Ok(configuration)).await
    }

    /// The same for measuring speed, with a control plane that idles as a real one does.
    pub async fn quiet(configuration: Value) -> Result<Option<Self>> {
        Self::prepared(Progress::Usual, |_| Ok(configuration)).await
    }

    /// A node that pods can exhaust without harm to the machine: they have `mebibytes` of memory and
    /// 1,200 processes, its disk has 2 GiB, and its kubelet has the default eviction thresholds.
    pub async fn small(mebibytes: u64) -> Result<Option<Self>> {
        Self::prepared(Progress::Often, |sandbox| small::shrink(sandbox, mebibytes)).await
    }

    /// `prepare` runs before any program, and gives what is merged into the `KubeletConfiguration`.
    async fn prepared(
        progress: Progress,
        prepare: impl FnOnce(&Sandbox) -> Result<Value>,
    ) -> Result<Option<Self>> {
        if !is_root() {
            let in_ci = env::var_os("CI").is_some_and(|value| !value.is_empty());
            ensure!(!in_ci, "the node tier needs root, and with CI set it may not be skipped");
            // The test runner would swallow what eprintln! writes.
            let test = thread::current().name().unwrap_or_default().to_owned();
            writeln!(io::stderr(), "SKIPPED {test}: the node tier needs root")?;
            return Ok(None);
        }
        let scratch = Scratch::new()?;
        let names = ["127.0.0.1", NODE_ADDRESS, "10.96.0.1", "kubernetes.default.svc"];
        let credentials = Credentials::generate(&scratch, &names)?;
        let port = Port::reserve()?;
        let admin = credentials.kubeconfig(&format!("https://{port}"), &credentials.admin_token);
        let kubeconfig = scratch.write("kubeconfig", admin)?;
        let sandbox = Sandbox::open(&scratch)?;
        let configuration = prepare(&sandbox)?;
        programs::start_containerd(&sandbox, &scratch)?;
        programs::start_etcd(&sandbox, progress)?;
        let api_server_flags = programs::api_server_flags(&credentials, port.number());
        let api_server = sandbox.start(&tools::kubernetes("kube-apiserver")?, &api_server_flags)?;
        let tier = Self {
            cluster: Cluster::connect(&kubeconfig).await?,
            api_server: api_server.into(),
            api_server_flags,
            kubelet: AtomicU32::default(),
            kubelet_flags: programs::kubelet_flags(&scratch, &kubeconfig, configuration)?,
            _relay: sandbox.relay(port.number())?,
            sandbox,
            _api_port: port,
            scratch,
        };
        match tier.finish_starting(&credentials).await {
            Ok(()) => Ok(Some(tier)),
            Err(error) => Err(error.context(tier.program_logs())),
        }
    }

    async fn finish_starting(&self, credentials: &Credentials) -> Result<()> {
        wait::until("containerd answers", async || self.ctr(&["version"]).await).await?;
        for image in [Image::workload()?, Image::scheduler()?, Image::product()?] {
            self.import(image).await?;
        }
        self.wait_api_server().await?;
        programs::start_controllers(&self.sandbox, self.kubeconfig(), &credentials.ca)?;
        self.start_kubelet().await?;
        self.create_namespace("default", json!({})).await.map(drop)
    }

    /// Runs `helm upgrade --install --wait` of the chart. `values` are merged into ones that suit
    /// this node: the local image, small requests, and a toleration of the GPU taint.
    pub async fn install(&self, values: Value) -> Result<()> {
        let small = json!({"resources": {"requests": {"cpu": "25m", "memory": "64Mi"}}});
        let defaults = json!({
            "image": {"repository": PRODUCT_REPOSITORY},
            "tolerations": [{"key": GPU, "operator": "Exists"}],
            "operator": small,
            "scheduler": small,
        });
        let values = self.scratch.write("values.json", merged(defaults, values).to_string())?;
        let mut helm = self.helm()?;
        helm.args([
            "upgrade",
            "--install",
            "--create-namespace",
            "--wait",
            "--timeout=3m",
            RELEASE,
        ]);
        helm.arg(repository_path("charts/gpu-backfill")).arg("--values").arg(values);
        match run_async(helm).await {
            Ok(_) => Ok(()),
            Err(error) => Err(error.context(self.describe().await)),
        }
    }

    /// Runs `helm uninstall --wait`, and waits for the release's pods to end.
    pub async fn uninstall(&self) -> Result<()> {
        self.uninstall_with(&[]).await
    }

    /// The hook evicts backfill, and with it whatever the plugin has left on its cgroups.
    pub async fn uninstall_without_hook(&self) -> Result<()> {
        self.uninstall_with(&["--no-hooks"]).await
    }

    async fn uninstall_with(&self, flags: &[&str]) -> Result<()> {
        let mut helm = self.helm()?;
        helm.args(["uninstall", "--wait", RELEASE]).args(flags);
        run_async(helm).await?;
        self.wait_release_pods_gone().await
    }

    pub async fn wait_release_pods_gone(&self) -> Result<()> {
        wait::until("the release's pods are gone", async || {
            let left = self.in_namespace(RELEASE).pods().list(&Default::default()).await?.items;
            ensure!(left.is_empty(), "{} are left", left.len());
            Ok(())
        })
        .await
    }

    pub fn helm(&self) -> Result<Command> {
        let mut helm = self.command(tools::helm()?);
        helm.env("HOME", self.scratch.path()).args(["--namespace", RELEASE]);
        Ok(helm)
    }

    /// Labels the node so that the chart runs the device plugin on it.
    pub async fn label_gpu_node(&self, node: &str) -> Result<()> {
        self.kubectl(&["label", "--overwrite", "node", node, GPU_NODE_LABEL]).await.map(drop)
    }

    /// Gives the node GPUs with no device plugin behind them, and the GPU taint.
    pub async fn offer_gpus(&self, count: u32) -> Result<()> {
        self.offer_gpus_on(NODE, count).await
    }

    pub async fn offer_gpus_on(&self, node: &str, count: u32) -> Result<()> {
        let gpus = json!({GPU: count.to_string()});
        let status = Patch::Merge(json!({"status": {"capacity": gpus, "allocatable": gpus}}));
        self.nodes().patch_status(node, &PatchParams::default(), &status).await?;
        self.kubectl(&["taint", "--overwrite", "node", node, &format!("{GPU}=present:NoSchedule")])
            .await
            .map(drop)
    }

    /// Makes an image available to pods.
    pub async fn import(&self, image: Image) -> Result<()> {
        let folder = tempfile::tempdir_in(self.scratch.path())?;
        let path = folder.path().to_owned();
        let archive = tokio::task::spawn_blocking(move || image.save(&path)).await??;
        self.ctr(&["images", "import", &archive.to_string_lossy()]).await.map(drop)
    }

    /// Runs containerd's client on the kubelet's containers and images.
    pub async fn ctr(&self, args: &[&str]) -> Result<String> {
        let mut ctr = self.node_command(tools::debian("ctr", "containerd")?);
        ctr.arg("--namespace=k8s.io").args(args);
        run_async(ctr).await
    }

    /// A command that runs on the node as root, where it sees the node's processes and pods' addresses.
    pub fn node_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.sandbox.command(program);
        command.env("KUBECONFIG", self.kubeconfig());
        command
    }

    /// Runs a shell script on the node and returns what it printed.
    pub async fn shell(&self, script: &str) -> Result<String> {
        let mut shell = self.node_command("sh");
        shell.args(["-ec", script]);
        run_async(shell).await
    }

    /// Where the test can reach a path under the node's `/run`, `/var/lib`, `/var/log` or cgroups.
    pub fn node_path(&self, path: &str) -> Result<PathBuf> {
        let private = PRIVATE_FOLDERS.iter().any(|folder| path.starts_with(folder));
        ensure!(private, "{path} is shared with the host: use one of {PRIVATE_FOLDERS:?}");
        Ok(self.sandbox.host_path(path))
    }

    /// Writes a file at a [`Self::node_path`], and makes its folder.
    pub fn write_file(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let file = self.node_path(path)?;
        fs::create_dir_all(file.parent().unwrap_or(&file))?;
        fs::write(file, content).with_context(|| format!("writing {path} on the node"))
    }

    /// Kills the kubelet, starts it again, and waits until it is healthy and the node ready.
    pub async fn restart_kubelet(&self) -> Result<()> {
        self.kill(&self.kubelet).await?;
        self.start_kubelet().await
    }

    pub async fn stop_api_server(&self) -> Result<()> {
        self.kill(&self.api_server).await
    }

    pub async fn start_api_server(&self) -> Result<()> {
        let id =
            self.sandbox.start(&tools::kubernetes("kube-apiserver")?, &self.api_server_flags)?;
        self.api_server.store(id, Ordering::Relaxed);
        self.wait_api_server().await
    }

    async fn wait_api_server(&self) -> Result<()> {
        wait::within(wait::PATIENCE * 2, "the API server is ready", async || {
            self.client().request_text(http::Request::get("/readyz").body(Vec::new())?).await?;
            Ok(())
        })
        .await
    }

    async fn kill(&self, program: &AtomicU32) -> Result<()> {
        let id = program.load(Ordering::Relaxed);
        self.shell(&format!("kill -KILL {id}")).await?;
        let gone = format!("test ! -e /proc/{id}");
        wait::until("the program has ended", async || self.shell(&gone).await).await.map(drop)
    }

    async fn start_kubelet(&self) -> Result<()> {
        let id = self.sandbox.start(&tools::kubernetes("kubelet")?, &self.kubelet_flags)?;
        self.kubelet.store(id, Ordering::Relaxed);
        wait::until("the node is ready", async || {
            let health = http::Request::get(format!("/api/v1/nodes/{NODE}/proxy/healthz"));
            self.client().request_text(health.body(Vec::new())?).await?;
            let conditions = self.nodes().get(NODE).await?.status.and_then(|node| node.conditions);
            let ready = conditions.into_iter().flatten().find(|found| found.type_ == "Ready");
            ensure!(ready.as_ref().is_some_and(|ready| ready.status == "True"), "{ready:?}");
            Ok(())
        })
        .await
    }

    /// The pods, the warnings and the end of the product's logs, to print when a test fails.
    pub async fn describe(&self) -> String {
        let selector = format!("--selector=app.kubernetes.io/instance={RELEASE}");
        let views: [&[&str]; 3] = [
            &["get", "pods", "--all-namespaces"],
            &["get", "events", "--all-namespaces", "--field-selector=type=Warning"],
            &["logs", &selector, "--all-containers", "--prefix", "--tail=15", "--ignore-errors"],
        ];
        let mut text = String::new();
        for view in views {
            let shown = self.in_namespace(RELEASE).kubectl(view).await;
            text += &shown.unwrap_or_else(|error| format!("{error}\n"));
        }
        text
    }

    fn program_logs(&self) -> String {
        let mut text = String::new();
        for program in ["containerd", "etcd", "kube-apiserver", "kubelet"] {
            let log = fs::read_to_string(self.scratch.join(&format!("{program}.log")));
            let lines: Vec<_> = log.as_deref().unwrap_or_default().lines().collect();
            let tail = lines[lines.len().saturating_sub(8)..].join("\n");
            let _ = writeln!(text, "--- end of {program}.log\n{tail}");
        }
        text
    }
}

impl Deref for NodeTier {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
