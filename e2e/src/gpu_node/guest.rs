//! A second node in a virtual machine, for what the host cannot show: Debian's kernel with either
//! cgroup version, systemd, two NUMA nodes and hyperthreads. It runs a real kubelet and containerd.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{METRICS_PORT, NVML_STATE, load_image, nvml::StandInNvml, with_nvml};
use crate::{
    node_tier::{
        GPU_NODE_LABEL, Image, NODE_ADDRESS, NodeTier, PRODUCT_REPOSITORY, WORKLOAD_IMAGE,
    },
    objects::merged,
    process::{run, spawn_tied},
    scratch::Scratch,
    tools, wait,
};

/// The name of the node.
pub const GUEST: &str = "guest";
/// The CPUs of each NUMA node, each of which has one GPU. CPUs `2n` and `2n + 1` are siblings.
pub const NUMA_NODES: [&str; 2] = ["0-3", "4-7"];

/// What qemu's private network gives its first machine. `guest.sh` has it too.
const ADDRESS: &str = "10.0.2.15";
const SUBNET: &str = "10.0.2.0/24";
const KUBELET_PORT: u16 = 10251;
/// The last part of the addresses that pods get, which are used again when all have been.
const POD_ADDRESSES: [u8; 2] = [100, 131];
const KERNEL_PACKAGE: &str = "linux-image-cloud-amd64";
/// Each after those that it needs.
const MODULES: [&str; 14] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "virtio_blk",
    "failover",
    "net_failover",
    "virtio_net",
    "llc",
    "stp",
    "bridge",
    "veth",
    "overlay",
];
const BOOT_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
pub enum Hardware {
    /// Eight CPUs on the two [`NUMA_NODES`], with 1 GiB each.
    TwoSockets,
    /// Two CPUs and 4 GiB.
    Plain,
    /// The same, with a disk of 50 MiB a second, which is slower than the emulated CPUs.
    SlowDisk,
    /// Two CPUs with 2 GiB, and 1 GiB more on a NUMA node without CPUs, as a GH200 shows its GPU's.
    WithGpuMemory,
}

impl Hardware {
    fn qemu_flags(self) -> Vec<String> {
        let (smp, nodes): (_, &[_]) = match self {
            Self::TwoSockets => (
                "sockets=2,cores=2,threads=2",
                &[(Some(NUMA_NODES[0]), 1), (Some(NUMA_NODES[1]), 1)],
            ),
            Self::Plain | Self::SlowDisk => ("2", &[(Some("0-1"), 4)]),
            Self::WithGpuMemory => ("2", &[(Some("0-1"), 2), (None, 1)]),
        };
        let total: u32 = nodes.iter().map(|(_, gibibytes)| gibibytes).sum();
        let mut flags = format!("-smp {smp} -m {total}G");
        for (id, (cpus, gibibytes)) in nodes.iter().enumerate() {
            let cpus = cpus.map(|cpus| format!("cpus={cpus},")).unwrap_or_default();
            flags += &format!(" -object memory-backend-ram,id=memory{id},size={gibibytes}G");
            flags += &format!(" -numa node,{cpus}memdev=memory{id}");
        }
        flags.split(' ').map(str::to_owned).collect()
    }
}

/// The machine lives inside the tier's namespaces, and ends with them.
pub struct Guest {
    files: Scratch,
}

impl Guest {
    /// Returns once the node is ready. `kubelet` is merged into the `KubeletConfiguration`.
    pub async fn boot(
        tier: &NodeTier,
        hardware: Hardware,
        cgroup_v2: bool,
        kubelet: Value,
    ) -> Result<Self> {
        wait::allow_for_emulation();
        let files = Scratch::new()?;
        let kernel = fetch_kernel(&files)?;
        make_initramfs(&files)?;
        make_disk(&files, tier, kubelet)?;
        // The API server reaches the kubelet and the plugin's metrics only if qemu forwards them.
        let mut nic = "user,model=virtio-net-pci,ipv6=off".to_owned();
        tier.shell(&format!("ip route add local {SUBNET} dev lo src {NODE_ADDRESS}")).await?;
        let pods = POD_ADDRESSES[0]..=POD_ADDRESSES[1];
        let metrics = pods.map(|last| (pod_address(last), METRICS_PORT));
        for (address, port) in metrics.chain([(ADDRESS.to_owned(), KUBELET_PORT)]) {
            nic += &format!(",hostfwd=tcp:{address}:{port}-{address}:{port}");
        }

        let mut qemu = tier.node_command(tools::debian("qemu-system-x86_64", "qemu-system-x86")?);
        qemu.args(["-accel", "tcg", "-cpu", "Nehalem", "-nodefaults", "-display", "none"]);
        qemu.arg("-no-reboot").args(hardware.qemu_flags());
        qemu.args(["-nic", &nic]);
        let disk = files.join("disk");
        let speed = if matches!(hardware, Hardware::SlowDisk) { 50 << 20 } else { 0 };
        qemu.args([
            "-drive",
            &format!(
                "if=virtio,format=raw,cache=unsafe,throttling.bps-total={speed},file={}",
                disk.display()
            ),
        ]);
        qemu.args(["-serial", &format!("file:{}", files.join("console.log").display())]);
        qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(files.join("initramfs.cpio"));
        let hierarchy = format!("systemd.unified_cgroup_hierarchy={cgroup_v2}");
        qemu.args([
            "-append",
            &format!("console=ttyS0 quiet panic=-1 mitigations=off schedstats=enable {hierarchy}"),
        ]);
        let mut qemu = spawn_tied(qemu)?;

        let guest = Self { files };
        let ready =
            wait::within(BOOT_PATIENCE, "the virtual machine's node is ready", async || {
                if qemu.try_wait()?.is_none() {
                    let node = format!("node/{GUEST}");
                    tier.kubectl(&["wait", "--for=condition=Ready", "--timeout=5s", &node]).await?;
                }
                Ok(())
            });
        ready.await.with_context(|| guest.console())?;
        ensure!(qemu.try_wait()?.is_none(), "qemu has ended\n{}", guest.console());
        Ok(guest)
    }

    /// A machine with cgroup v2 and systemd, whose pods have about `mebibytes` of memory.
    pub async fn small(tier: &NodeTier, mebibytes: u64) -> Result<Self> {
        // Its kernel keeps the rest of the 4 GiB.
        let reserved = json!({"memory": format!("{}Mi", 3924 - mebibytes)});
        let kubelet = json!({
            "cgroupDriver": "systemd", "nodeStatusUpdateFrequency": "2s", "systemReserved": reserved,
        });
        Self::boot(tier, Hardware::Plain, true, kubelet).await
    }

    /// The end of what the kernel, containerd and the kubelet have printed.
    pub fn console(&self) -> String {
        let log = fs::read(self.files.join("console.log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let tail: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(30)).collect();
        format!("--- end of the console\n{}", tail.join("\n"))
    }
}

fn pod_address(last: u8) -> String {
    format!("10.0.2.{last}")
}

fn shell_in(folder: &Path, script: &str) -> Result<String> {
    run(Command::new("sh").args(["-ec", script]).current_dir(folder))
}

/// Unpacks the kernel's package without installing it, and returns the kernel's path.
fn fetch_kernel(files: &Scratch) -> Result<PathBuf> {
    let script = format!(
        "apt-get -qq download $(apt-cache depends {KERNEL_PACKAGE} | grep -om1 'linux-image-[0-9].*')
         dpkg-deb --extract linux-image-*.deb kernel
         ls kernel/boot/vmlinuz-*"
    );
    let kernel =
        shell_in(files.path(), &script).context("the kernel comes from Debian's packages")?;
    Ok(files.join(kernel.trim()))
}

fn make_initramfs(files: &Scratch) -> Result<()> {
    let root = files.join("initramfs");
    let busybox = tools::debian("busybox", "busybox-static")?;
    put(&root, "init", include_str!("guest.sh"))?;
    put(&root, "bin/busybox", fs::read(&busybox)?)?;
    for (order, name) in MODULES.iter().enumerate() {
        // One that is not found is built into the kernel.
        let found = shell_in(files.path(), &format!("find kernel -name '{name}.ko*'"))?;
        if let Some(module) = found.lines().next() {
            put(&root, &format!("modules/{order:02}-{name}"), fs::read(files.join(module))?)?;
        }
    }
    shell_in(&root, &format!("find . | {busybox:?} cpio -o -H newc >../initramfs.cpio")).map(drop)
}

fn make_disk(files: &Scratch, tier: &NodeTier, kubelet: Value) -> Result<()> {
    let mut programs = Image::new(GUEST).busybox()?.program(&tools::kubernetes("kubelet")?)?;
    for (program, package) in [
        ("/lib/systemd/systemd", "systemd"),
        ("containerd", "containerd"),
        ("containerd-shim-runc-v2", "containerd"),
        ("ctr", "containerd"),
        ("runc", "runc"),
        ("mount", "mount"),
        ("/usr/lib/cni/bridge", "containernetworking-plugins"),
        ("/usr/lib/cni/host-local", "containernetworking-plugins"),
        ("/usr/lib/cni/loopback", "containernetworking-plugins"),
    ] {
        programs = programs.program(&tools::debian(program, package)?)?;
    }
    let root = files.join("root");
    save(files, "programs", &programs)?;
    shell_in(files.path(), "mkdir -p root/images && tar -C root -xf programs/layer.tar")?;

    let state = root.join(NVML_STATE.trim_start_matches('/'));
    let nvml = StandInNvml::new(&state, Path::new(NVML_STATE))?;
    nvml.add_gpus(&NUMA_NODES)?;
    // Without the operator, which would only take long to import.
    let product = Image::new(&format!("{PRODUCT_REPOSITORY}:{}", env!("CARGO_PKG_VERSION")))
        .program(&tools::product_binary("gpu-backfill-device-plugin")?)?;
    let product = with_nvml(product, &nvml.install(&files.join("driver"))?);
    let load = load_image(&files.join("compiled"))?;
    for (name, image) in [("workload", Image::workload()?), ("load", load), ("product", product)] {
        fs::rename(save(files, name, &image)?, root.join("images").join(name))?;
    }
    configure(&root, tier, kubelet)?;
    let mut mke2fs = Command::new(tools::debian("mke2fs", "e2fsprogs")?);
    run(mke2fs.args(["-q", "-t", "ext4", "-d"]).arg(root).arg(files.join("disk")).arg("4G"))
        .map(drop)
}

fn configure(root: &Path, tier: &NodeTier, kubelet: Value) -> Result<()> {
    let kubelet = merged(
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "port": KUBELET_PORT,
            "resolvConf": "",
            "makeIPTablesUtilChains": false,
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
        }),
        kubelet,
    );
    let containerd = format!(
        r#"version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{WORKLOAD_IMAGE}"
        cni.bin_dir = "/usr/local/bin"
        containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
        containerd.runtimes.runc.options.SystemdCgroup = {}"#,
        kubelet["cgroupDriver"] == "systemd"
    );
    let [first, last] = POD_ADDRESSES.map(pod_address);
    let range =
        json!({"subnet": SUBNET, "rangeStart": first, "rangeEnd": last, "gateway": "10.0.2.2"});
    let network = json!({
        "cniVersion": "0.4.0",
        "name": "pods",
        "type": "bridge",
        "bridge": "pods",
        "ipam": {"type": "host-local", "ranges": [[range]], "routes": [{"dst": "0.0.0.0/0"}]},
    });
    let kubeconfig = fs::read_to_string(tier.kubeconfig())?.replace("127.0.0.1", NODE_ADDRESS);
    let service = |command: &str| {
        format!(
            "[Unit]\nDefaultDependencies=no\n[Service]\nEnvironment=PATH=/usr/local/bin:/bin\n\
             Delegate=yes\nRestart=always\nStandardOutput=append:/dev/ttyS0\nExecStart=/bin/sh -ec '{command}'\n"
        )
    };
    let start_kubelet = format!(
        "until ctr version >/dev/null; do sleep 1; done; \
         for image in $$(find /images -type f); do ctr -n k8s.io images import $$image; rm $$image; done; \
         exec kubelet --config=/etc/kubelet.json --kubeconfig=/etc/kubeconfig \
         --hostname-override={GUEST} --node-ip={ADDRESS} --node-labels={GPU_NODE_LABEL}"
    );
    for (path, content) in [
        ("passwd", "root:x:0:0::/:/bin/sh\n".to_owned()),
        ("os-release", "ID=debian\n".to_owned()),
        ("machine-id", format!("{:032}\n", 1)),
        ("hosts", "127.0.0.1 localhost\n".to_owned()),
        ("resolv.conf", String::new()),
        ("kubeconfig", kubeconfig),
        ("kubelet.json", kubelet.to_string()),
        ("containerd/config.toml", containerd),
        ("cni/net.d/pods.conf", network.to_string()),
        ("systemd/system/containerd.service", service("exec containerd --log-level=warn")),
        ("systemd/system/kubelet.service", service(&start_kubelet)),
        ("systemd/system/node.target", "[Unit]\nWants=containerd.service kubelet.service\n".into()),
    ] {
        put(&root.join("etc"), path, content)?;
    }
    Ok(())
}

fn save(files: &Scratch, name: &str, image: &Image) -> Result<PathBuf> {
    fs::create_dir(files.join(name))?;
    image.save(&files.join(name))
}

fn put(root: &Path, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
    let file = root.join(path);
    fs::create_dir_all(file.parent().unwrap_or(root))?;
    fs::write(&file, content)?;
    Ok(fs::set_permissions(file, fs::Permissions::from_mode(0o755))?)
}
