//! A pod as the checker reads it.

use serde_json::Value;

use crate::objects::RUN_SECONDS;

/// From the kind that the rule asks least of to the one that it asks most of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Gpu,
    Protected,
    Evictable,
    Scavenger,
}

impl Kind {
    pub const FIRM: &[Self] = &[Self::Gpu, Self::Protected];
    pub const BORROWERS: &[Self] = &[Self::Evictable, Self::Scavenger];
    pub const ALL: &[Self] = &[Self::Gpu, Self::Protected, Self::Evictable, Self::Scavenger];
}

/// Counted in whole cores and whole gibibytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    Memory,
}

impl Resource {
    pub const BOTH: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn pick(self, cpu: i64, memory: i64) -> i64 {
        if self == Self::Cpu { cpu } else { memory }
    }

    pub fn allocatable(self) -> i64 {
        self.pick(32, 128)
    }

    /// For each free GPU.
    pub fn reserve(self) -> i64 {
        self.pick(4, 16)
    }

    pub fn limit(self) -> i64 {
        self.pick(24, 96)
    }
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub kind: Kind,
    cpu: i64,
    memory: i64,
    memory_limit: i64,
    /// What a scavenger asked for.
    hidden_cpu: i64,
    pub gpus: i64,
    pub node: Option<String>,
    /// It finishes by itself.
    pub ends: bool,
    /// The version at which it was created, and at which it was bound.
    pub created: u64,
    pub bound: u64,
    /// Since it was bound, its node has at some time had a reason to evict scavengers.
    pub was_in_the_way: bool,
}

impl Pod {
    pub fn read(pod: &Value, version: u64) -> Self {
        let resources = &pod["spec"]["containers"][0]["resources"];
        let (requests, annotations) = (&resources["requests"], &pod["metadata"]["annotations"]);
        let asked = annotations["gpu-backfill.io/requests"].as_str();
        let asked: Value = asked.and_then(|text| text.parse().ok()).unwrap_or_default();
        let gpus = amount(&requests["nvidia.com/gpu"]);
        let kind = match pod["spec"]["priorityClassName"].as_str() {
            _ if gpus > 0 => Kind::Gpu,
            Some("gpu-backfill-evictable") => Kind::Evictable,
            Some("gpu-backfill-scavenger") => Kind::Scavenger,
            _ => Kind::Protected,
        };
        Self {
            name: pod["metadata"]["name"].as_str().unwrap_or_default().to_owned(),
            kind,
            cpu: amount(&requests["cpu"]),
            memory: amount(&requests["memory"]),
            memory_limit: amount(&resources["limits"]["memory"]),
            hidden_cpu: amount(&asked["cpu"]),
            gpus,
            node: pod["spec"]["nodeName"].as_str().map(str::to_owned),
            ends: annotations[RUN_SECONDS].is_string(),
            created: version,
            bound: version,
            was_in_the_way: false,
        }
    }

    /// What kube-scheduler sees.
    pub fn request(&self, resource: Resource) -> i64 {
        resource.pick(self.cpu, self.memory)
    }

    /// What the rule counts.
    pub fn charge(&self, resource: Resource) -> i64 {
        match (self.kind, self.request(resource)) {
            (Kind::Gpu, 0) => self.gpus * resource.reserve(),
            (Kind::Gpu, request) => request,
            (_, request) => request.max(resource.pick(self.hidden_cpu, self.memory_limit)),
        }
    }

    /// The memory that a GPU pod can reach: its limit, or else its GPUs' part of the node.
    pub fn reach(&self, gpus_of_node: i64) -> i64 {
        let share = self.gpus * Resource::Memory.allocatable() / gpus_of_node;
        if self.memory_limit > 0 { self.memory_limit } else { self.memory.max(share) }
    }

    pub fn is_best_effort(&self) -> bool {
        self.cpu + self.memory + self.memory_limit == 0
    }
}

fn amount(quantity: &Value) -> i64 {
    quantity.as_str().and_then(|text| text.trim_end_matches("Gi").parse().ok()).unwrap_or(0)
}
