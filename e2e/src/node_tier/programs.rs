//! How each program of the node tier is configured and started.

use std::{fs, path::Path};

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    NODE, WORKLOAD_IMAGE,
    sandbox::{NODE_ADDRESS, POD_RANGE, SERVICE_RANGE, Sandbox},
};
use crate::{
    control_plane::{Progress, credentials::Credentials},
    objects::merged,
    scratch::Scratch,
    tools,
};

pub fn start_etcd(sandbox: &Sandbox, progress: Progress) -> Result<u32> {
    sandbox.start(&tools::etcd()?, &["--data-dir=/run/etcd", progress.flag()])
}

pub fn api_server_flags(credentials: &Credentials, port: u16) -> Vec<String> {
    let mut flags = credentials.api_server_flags();
    flags.extend([
        format!("--secure-port={port}"),
        format!("--advertise-address={NODE_ADDRESS}"),
        format!("--service-cluster-ip-range={SERVICE_RANGE}"),
        "--etcd-servers=http://127.0.0.1:2379".to_owned(),
        "--kubelet-preferred-address-types=InternalIP".to_owned(),
        "--allow-privileged".to_owned(),
        "--disable-admission-plugins=TaintNodesByCondition".to_owned(),
    ]);
    flags
}

/// The controller manager, the default scheduler and kube-proxy. Returns the ids of the first two.
pub fn start_controllers(sandbox: &Sandbox, kubeconfig: &Path, ca: &Path) -> Result<()> {
    let start = |program, flags: &[&str]| {
        let kubeconfig = format!("--kubeconfig={}", kubeconfig.display());
        sandbox.start(&tools::kubernetes(program)?, &[&[kubeconfig.as_str()], flags].concat())
    };
    let alone = ["--leader-elect=false", "--secure-port=0"];
    let controllers = [
        &format!("--root-ca-file={}", ca.display()),
        "--kube-api-qps=200",
        "--kube-api-burst=400",
        "--controllers=*,-nodelifecycle,-serviceaccount-token",
    ];
    start("kube-controller-manager", &[&alone[..], &controllers].concat())?;
    start("kube-scheduler", &alone)?;
    let proxy = [
        &format!("--hostname-override={NODE}"),
        "--masquerade-all",
        "--oom-score-adj=0",
        // Zero leaves these machine-wide settings alone.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    ];
    start("kube-proxy", &proxy)?;
    Ok(())
}

pub fn start_containerd(sandbox: &Sandbox, scratch: &Scratch) -> Result<()> {
    let bridge = tools::debian("/usr/lib/cni/bridge", "containernetworking-plugins")?;
    let network = json!({
        "cniVersion": "0.4.0",
        "name": "pods",
        "type": "bridge",
        "bridge": "pods",
        "isDefaultGateway": true,
        "hairpinMode": true,
        "ipam": {"type": "host-local", "subnet": POD_RANGE},
    });
    fs::create_dir(scratch.join("cni"))?;
    scratch.write("cni/pods.conf", network.to_string())?;
    let config = format!(
        r#"version = 2
        plugins."io.containerd.internal.v1.opt".path = "/run/containerd-opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{WORKLOAD_IMAGE}"
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni.bin_dir = {:?}
        cni.conf_dir = {:?}"#,
        bridge.parent().unwrap_or(&bridge),
        scratch.join("cni"),
    );
    let config = format!("--config={}", scratch.write("containerd.toml", config)?.display());
    sandbox.start(&tools::debian("containerd", "containerd")?, &[config]).map(drop)
}

/// Writes the kubelet's configuration, with `extra` merged in, and returns its flags.
pub fn kubelet_flags(scratch: &Scratch, kubeconfig: &Path, extra: Value) -> Result<Vec<String>> {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "resolvConf": "",
        "oomScoreAdj": 0,
        "failSwapOn": false,
        // The host's disk may be nearly full, and no image could be pulled again.
        "evictionHard": {"imagefs.available": "0%", "nodefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        // Only the sandbox can reach it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
    });
    let config = scratch.write("kubelet.json", merged(config, extra).to_string())?;
    Ok(vec![
        format!("--config={}", config.display()),
        format!("--kubeconfig={}", kubeconfig.display()),
        format!("--hostname-override={NODE}"),
        format!("--node-ip={NODE_ADDRESS}"),
    ])
}
