//! The control-plane tier: etcd, kube-apiserver, kube-controller-manager and kube-scheduler on
//! loopback, with a stand-in for the kubelets. It needs no root.

pub mod credentials;
pub mod kubelet;

use std::{ops::Deref, path::PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    Cluster,
    objects::merged,
    ports::Port,
    process::{Launch, Process},
    scratch::Scratch,
    tools, wait,
};
use credentials::Credentials;
use kubelet::Kubelets;

/// Trades memory for less time spent collecting garbage, in every Kubernetes program alike.
pub const GOGC: &str = "400";

/// Those that workloads need. The node controller would give up on nodes that send no heartbeats.
const CONTROLLERS: &str = "clusterrole-aggregation,cronjob,daemonset,deployment,disruption,\
    garbagecollector,job,namespace,podgc,replicaset,resourceclaim-controller,resourcequota,\
    root-ca-cert-publisher,serviceaccount,statefulset,validatingadmissionpolicy-status-controller";

/// A running cluster with no nodes yet. It is also the administrator's [`Cluster`] handle.
/// Dropping it ends every process and removes every file.
pub struct ControlPlane {
    cluster: Cluster,
    kubelets: Option<Kubelets>,
    /// The cluster's default scheduler.
    pub scheduler: Process,
    pub controller_manager: Process,
    pub api_server: Process,
    pub etcd: Process,
    api_port: Port,
    etcd_ports: [Port; 2],
    credentials: Credentials,
    scratch: Scratch,
}

impl ControlPlane {
    pub async fn start() -> Result<Self> {
        Self::with_default_scheduler(json!({})).await
    }

    /// `configuration` is merged into the default scheduler's `KubeSchedulerConfiguration`.
    pub async fn with_default_scheduler(configuration: Value) -> Result<Self> {
        let scratch = Scratch::new()?;
        let credentials = Credentials::generate(&scratch, &["127.0.0.1", "localhost"])?;
        let (api_port, etcd_ports) = (Port::reserve()?, [Port::reserve()?, Port::reserve()?]);
        let identity = |file, token| {
            scratch.write(file, credentials.kubeconfig(&format!("https://{api_port}"), token))
        };
        let kubeconfig = identity("kubeconfig", &credentials.admin_token)?;
        let as_scheduler = identity("default-scheduler.kubeconfig", &credentials.scheduler_token)?;
        let kubernetes = |program: &str| -> Result<Launch> {
            let log = scratch.join(&format!("{program}.log"));
            Ok(Launch::new(tools::kubernetes(program)?, log).env("GOGC", GOGC))
        };

        let etcd = etcd(&scratch, &etcd_ports)?.start()?;
        let api_server = api_server(&scratch, &credentials, &etcd_ports[0], &api_port)?.start()?;
        let cluster = Cluster::connect(&kubeconfig).await?;
        wait_ready(&cluster, &api_server).await.map_err(|e| e.context(etcd.log_tail(5)))?;

        let controller_manager = kubernetes("kube-controller-manager")?
            .path_flag("kubeconfig", &kubeconfig)
            .path_flag("root-ca-file", &credentials.ca)
            .args(["--leader-elect=false", "--secure-port=0"])
            .args(["--kube-api-qps=500", "--kube-api-burst=1000"])
            .arg(format!("--controllers={CONTROLLERS}"))
            .start()?;
        let defaults = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": as_scheduler},
            "leaderElection": {"leaderElect": false},
        });
        let configuration = merged(defaults, configuration).to_string();
        let scheduler = kubernetes("kube-scheduler")?
            .path_flag("config", scratch.write("default-scheduler.json", configuration)?)
            .arg("--secure-port=0")
            .start()?;
        let default_namespace = cluster.create_namespace("default", json!({})).await;
        default_namespace.map_err(|error| error.context(controller_manager.log_tail(20)))?;
        scheduler.check_running()?;

        Ok(Self {
            kubelets: Some(Kubelets::start(cluster.client())),
            cluster,
            scheduler,
            controller_manager,
            api_server,
            etcd,
            api_port,
            etcd_ports,
            credentials,
            scratch,
        })
    }

    /// Kills the API server if it is running, starts it again and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.api_server.restart()?;
        wait_ready(&self.cluster, &self.api_server).await
    }

    /// From now on bound pods stay Pending, and deleted ones never finish terminating.
    pub fn stop_kubelets(&mut self) {
        self.kubelets.take();
    }

    /// Starts a second API server on the same etcd. It has no watch cache, so its watches miss
    /// nothing while the first one restarts.
    pub async fn start_witness(&self) -> Result<(Cluster, Process, Port)> {
        let port = Port::reserve()?;
        let launch = api_server(&self.scratch, &self.credentials, &self.etcd_ports[0], &port)?;
        let process = launch.arg("--watch-cache=false").start()?;
        let kubeconfig = self.write_kubeconfig(
            "witness",
            &format!("https://{port}"),
            &self.credentials.admin_token,
        )?;
        let cluster = Cluster::connect(&kubeconfig).await?;
        wait_ready(&cluster, &process).await?;
        Ok((cluster, process, port))
    }

    /// The folder of the cluster's keys and logs.
    pub fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    pub fn server_url(&self) -> String {
        format!("https://{}", self.api_port)
    }

    /// Writes a kubeconfig for another identity or address, and returns its path.
    pub fn write_kubeconfig(&self, name: &str, server: &str, token: &str) -> Result<PathBuf> {
        self.scratch.write(name, self.credentials.kubeconfig(server, token))
    }

    /// A real token of a service account, good for a day.
    pub async fn service_account_token(&self, namespace: &str, name: &str) -> Result<String> {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let body = json!({"spec": {"expirationSeconds": 86_400}}).to_string().into_bytes();
        let request = http::Request::post(path).header("content-type", "application/json");
        let reply: Value = self.client().request(request.body(body)?).await?;
        Ok(serde_json::from_value(reply["status"]["token"].clone())?)
    }
}

impl Deref for ControlPlane {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// How often etcd reports progress. Version 3.4 does so only on a timer, and consistent reads wait for it.
#[derive(Clone, Copy)]
pub enum Progress {
    /// It costs an idle control plane a tenth of a core.
    Often,
    /// As under kubeadm.
    Usual,
}

impl Progress {
    pub fn flag(self) -> &'static str {
        match self {
            Self::Often => "--experimental-watch-progress-notify-interval=250ms",
            Self::Usual => "--experimental-watch-progress-notify-interval=5s",
        }
    }
}

/// An etcd that keeps its data in `scratch` and listens on the first port.
pub fn etcd(scratch: &Scratch, [clients, peers]: &[Port; 2]) -> Result<Launch> {
    Ok(Launch::new(tools::etcd()?, scratch.join("etcd.log"))
        .path_flag("data-dir", scratch.join("etcd"))
        .args([
            &format!("--listen-client-urls=http://{clients}"),
            &format!("--advertise-client-urls=http://{clients}"),
            &format!("--listen-peer-urls=http://{peers}"),
            &format!("--initial-advertise-peer-urls=http://{peers}"),
            &format!("--initial-cluster=default=http://{peers}"),
            "--unsafe-no-fsync",
            "--quota-backend-bytes=4000000000",
            Progress::Often.flag(),
        ]))
}

fn api_server(
    scratch: &Scratch,
    credentials: &Credentials,
    etcd: &Port,
    port: &Port,
) -> Result<Launch> {
    let log = scratch.join(&format!("kube-apiserver-{}.log", port.number()));
    Ok(Launch::new(tools::kubernetes("kube-apiserver")?, log)
        .env("GOGC", GOGC)
        .args(credentials.api_server_flags())
        .args([
            &format!("--etcd-servers=http://{etcd}"),
            &format!("--secure-port={}", port.number()),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--allow-privileged",
            "--delete-collection-workers=16",
            // It taints new nodes as not ready, and no node controller is here to undo that.
            "--disable-admission-plugins=TaintNodesByCondition",
        ]))
}

async fn wait_ready(cluster: &Cluster, api_server: &Process) -> Result<()> {
    let ready = wait::within(wait::PATIENCE * 2, "the API server is ready", async || {
        if api_server.is_running() {
            cluster.client().request_text(http::Request::get("/readyz").body(Vec::new())?).await?;
        }
        Ok(())
    });
    ready.await.map_err(|error| error.context(api_server.log_tail(20)))?;
    api_server.check_running()
}
