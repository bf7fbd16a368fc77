//! The device plugin's Prometheus metrics. Every series carries the label `node`.

mod catalogue;
mod server;

use std::sync::atomic::AtomicU64;

use catalogue::{Catalogue, Description, PREFIX, Series};
use gpu_backfill_policy::exposition;
use prometheus_client::{
    encoding::text,
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
pub use server::routes;

#[derive(Debug)]
pub struct Metrics {
    pub nvml_up: Gauge,
    pub gpu_healthy: Series<Gauge, 1>,
    pub gpu_utilization: Series<Gauge<f64, AtomicU64>, 1>,
    pub xid_errors: Series<Counter, 2>,
    pub advertising_state: Series<Gauge, 1>,
    pub shares: Series<Gauge, 1>,
    pub registrations: Series<Counter, 1>,
    pub isolation_state: Series<Gauge, 1>,
    pub kept_cpus: Gauge,
    pub confined_pods: Gauge,
    pub idle_pods: Gauge,
    pub backfill_cpu: Series<Gauge<f64, AtomicU64>, 1>,
    pub gpu_pod_utilization: Series<Gauge<f64, AtomicU64>, 2>,
    pub gpu_pod_cpu_wait: Series<Counter<f64, AtomicU64>, 2>,
    pub backstop_state: Series<Gauge, 1>,
    pub backstop_endings: Counter,
    pub backstop_caged_pods: Gauge,
    pub backstop_brake: Gauge,
    pub backstop_victims: Series<Counter, 2>,
    pub gpu_pod_deaths: Series<Counter, 1>,
    pub gpu_pod_died: Series<Gauge, 4>,
    pub gpu_pod_beside_backfill: Series<Gauge, 3>,
    pub gpu_pod_slowdown: Series<Gauge<f64, AtomicU64>, 5>,
    pub slowdown_alarms: Counter,
    pub backfill_core_seconds: Series<Counter<f64, AtomicU64>, 2>,
    pub disk_limit: Series<Gauge<f64, AtomicU64>, 1>,
    pub cpu_limit: Series<Gauge<f64, AtomicU64>, 0>,
    pub protected_cache: Gauge,
    pub synced: Gauge,
    catalogue: Catalogue,
}

impl Metrics {
    pub fn new(node: &str) -> Self {
        let node = [("node".into(), node.to_owned().into())];
        let registry = Registry::with_prefix_and_labels(PREFIX, node.into_iter());
        let mut catalogue = Catalogue { registry, descriptions: Vec::new() };
        Self {
            nvml_up: catalogue.gauge(
                "nvml_up",
                "1 if the device plugin's last attempt to read the node's GPUs through NVML \
                 succeeded, otherwise 0",
            ),
            gpu_healthy: catalogue.series(
                "gpu_healthy",
                ["gpu"],
                "1 for a healthy GPU, and 0 for one that is lost, needs a reset, failed to remap \
                 bad memory, had a critical Xid or was withdrawn by NVIDIA's plugin. gpu is its UUID",
            ),
            gpu_utilization: catalogue.series(
                "gpu_utilization_ratio",
                ["gpu"],
                "Share of NVML's last sample period in which the GPU ran a kernel, from 0 to 1. \
                 Absent where NVML does not report it",
            ),
            xid_errors: catalogue.series(
                "gpu_xid_errors",
                ["gpu", "severity"],
                "Xid errors, seen only while this plugin advertises the GPUs. severity is \
                 critical, which makes the GPU unhealthy, or application",
            ),
            advertising_state: catalogue.series(
                "gpu_advertising_state",
                ["state"],
                "1 for the current state of advertising nvidia.com/gpu: off, waiting (for a GPU \
                 or the API server), yielding (to NVIDIA's plugin) or advertising",
            ),
            shares: catalogue.series(
                "reserved_cpu_shares",
                ["health"],
                "Shares of gpu-backfill.io/reserved-cpu on the node. health is that of their GPU: \
                 healthy or unhealthy",
            ),
            registrations: catalogue.series(
                "kubelet_registrations",
                ["resource"],
                "Times that the device plugin has registered a resource with the kubelet",
            ),
            isolation_state: catalogue.series(
                "isolation_state",
                ["state"],
                "1 for the current state of isolation: off, waiting (for the API server), idle \
                 (no CPU to keep), active, crowded (GPU pods are owed every CPU, so backfill \
                 shares one) or failed (see the node's events)",
            ),
            kept_cpus: catalogue
                .gauge("isolation_kept_cpus", "CPUs that are kept for GPU pods, free of backfill"),
            confined_pods: catalogue.gauge(
                "isolation_confined_pods",
                "Backfill pods that are being kept off the CPUs of GPU pods",
            ),
            idle_pods: catalogue.gauge(
                "isolation_idle_pods",
                "Scavengers that have cpu.idle, and so stop the moment that another pod wants \
                 their CPU. Always 0 before Linux 5.15, and where the kubelet would misread it",
            ),
            backfill_cpu: catalogue.series(
                "backfill_used_cpu_cores",
                ["kind"],
                "CPU that the node's backfill really used in the last few seconds. kind is \
                 evictable, protected or scavenger",
            ),
            gpu_pod_utilization: catalogue.series(
                "gpu_pod_gpu_utilization_ratio",
                ["pod_namespace", "pod_name"],
                "The mean utilisation of a GPU pod's GPUs, from 0 to 1. Absent unless NVML \
                 reports it for each of them",
            ),
            gpu_pod_cpu_wait: catalogue.series(
                "gpu_pod_cpu_wait_seconds",
                ["pod_namespace", "pod_name"],
                "Time for which a GPU pod had work that waited for a CPU. Absent where the \
                 kernel does not tell",
            ),
            backstop_state: catalogue.series(
                "memory_backstop_state",
                ["state"],
                "1 for the current state of the memory backstop: off, waiting (for the API \
                 server), watching, unsupported (this node needs devicePlugin.hostPID) or failed \
                 (see the node's events)",
            ),
            backstop_endings: catalogue.counter(
                "memory_backstop_endings",
                "Evictable pods and scavengers that were killed because the node was running out of \
                 memory",
            ),
            backstop_caged_pods: catalogue.gauge(
                "memory_backstop_caged_pods",
                "Killed pods that the kubelet has yet to remove. Their restarted containers are \
                 killed too",
            ),
            backstop_brake: catalogue.gauge(
                "memory_backstop_brake_set",
                "1 while memory is so tight that the kernel is set to slow any pod that would \
                 outrun the backstop. On cgroup v1, only while a GPU pod is being slowed",
            ),
            backstop_victims: catalogue.series(
                "backstop_victims",
                ["shortage", "manner"],
                "Evictable pods and scavengers that the backstop ended. shortage is memory, pids, \
                 disk_space, inodes or slowdown. manner is evicted, killed, or failed for a pod's own \
                 excess. A pod that is evicted and then killed counts as both",
            ),
            gpu_pod_deaths: catalogue.series(
                "gpu_pod_deaths_beside_backfill",
                ["cause"],
                "Times that a GPU pod was killed for memory (oom_killed) or evicted by the kubelet \
                 (evicted) while the node ran backfill",
            ),
            gpu_pod_died: catalogue.series(
                "gpu_pod_died_beside_backfill",
                ["pod_namespace", "workload", "pod_name", "time"],
                "1 for ten minutes after each such death. workload is the pod's Job, JobSet, \
                 Deployment or other controller, or else the pod itself",
            ),
            gpu_pod_beside_backfill: catalogue.series(
                "gpu_pod_beside_backfill",
                ["pod_namespace", "workload", "pod_name"],
                "1 while a GPU pod has backfill on its node, otherwise 0",
            ),
            gpu_pod_slowdown: catalogue.series(
                "gpu_pod_slowdown_ratio",
                ["pod_namespace", "workload", "pod_name", "signal", "bound"],
                "How much backfill has slowed a GPU pod on average, under maxSlowdown. bound is \
                 estimate, or low or high for its 95% interval. signal is sm_activity, power or \
                 utilization. Absent while it is not known",
            ),
            slowdown_alarms: catalogue.counter(
                "slowdown_alarms",
                "Times that a GPU pod was shown to be slowed by more than maxSlowdown",
            ),
            backfill_core_seconds: catalogue.series(
                "backfill_used_core_seconds",
                ["pod_namespace", "policy"],
                "CPU time that backfill has really used",
            ),
            disk_limit: catalogue.series(
                "backfill_disk_limit_bytes_per_second",
                ["device"],
                "What backfill may read, and write, on a disk that GPU pods wait for. Absent \
                 while it has the whole disk",
            ),
            cpu_limit: catalogue.series(
                "backfill_cpu_limit_cores",
                [],
                "The CPU that backfill is throttled to under maxSlowdown. Absent while it is not",
            ),
            protected_cache: catalogue.gauge(
                "gpu_pod_protected_memory_bytes",
                "Memory of GPU pods, page cache included, that backfill's files cannot push out. \
                 Always 0 on cgroup v1, and while the node has no backfill",
            ),
            synced: catalogue.gauge(
                "device_plugin_synced",
                "1 while the device plugin's watches of the API server work, and 0 while it \
                 serves the last state that it knew",
            ),
            catalogue,
        }
    }

    pub fn descriptions(&self) -> &[Description] {
        &self.catalogue.descriptions
    }

    /// In Prometheus's text format.
    pub fn render(&self) -> Result<String, std::fmt::Error> {
        let mut page = String::new();
        text::encode(&mut page, &self.catalogue.registry)?;
        Ok(exposition::text_format(&page))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_is_served_as_it_is_described() {
        let metrics = Metrics::new("a");
        metrics.xid_errors.with(["GPU-1", "critical"]).inc();
        let served =
            r#"gpu_backfill_gpu_xid_errors_total{node="a",gpu="GPU-1",severity="critical"} 1"#;
        assert!(metrics.render().unwrap().lines().any(|line| line == served));

        let described =
            metrics.descriptions().iter().find(|d| served.starts_with(&d.name)).unwrap();
        assert_eq!(described.name, "gpu_backfill_gpu_xid_errors_total");
        assert_eq!(described.labels, ["node", "gpu", "severity"]);
    }
}
