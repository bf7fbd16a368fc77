//! Checks the rule from the API server's own history of pods. It shares no code with the product.

mod order;
mod pod;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use serde_json::Value;

use pod::Pod;
pub use pod::{Kind, Resource};
pub use rule::{Load, Node};

#[derive(Debug, Default)]
pub struct Checker {
    nodes: Vec<Node>,
    live: HashMap<String, Pod>,
    pub created: usize,
    pub binds: usize,
    pub evictions: usize,
    pub scavenger_binds: usize,
    pub scavenger_evictions: usize,
    /// Binds after which scavengers had less CPU than they asked for.
    pub squeezes: usize,
    pub violations: Vec<String>,
}

impl Checker {
    pub fn new(nodes: Vec<Node>) -> Self {
        Self { nodes, ..Self::default() }
    }

    pub fn live_pods(&self) -> usize {
        self.live.len()
    }

    pub fn has_passing_pods_waiting(&self) -> bool {
        self.live.values().any(|pod| pod.ends && pod.node.is_none())
    }

    pub fn is_quiet(&self) -> bool {
        !self.live.values().any(|pod| pod.ends && pod.node.is_some())
    }

    pub fn loads(&self) -> impl Iterator<Item = Load<'_>> {
        self.nodes.iter().map(|node| self.load(node))
    }

    fn load<'a>(&'a self, node: &'a Node) -> Load<'a> {
        let pods = self.live.values().filter(|pod| pod.node.as_ref() == Some(&node.name));
        Load { node, pods: pods.collect() }
    }

    /// Takes the events of a watch, in order and with none missing.
    pub fn observe(&mut self, object: &Value, version: u64, deleted: bool) {
        let mut pod = Pod::read(object, version);
        let before = self.live.remove(&pod.name);
        if object["status"]["phase"] == "Succeeded" {
            return;
        }
        if deleted {
            return self.check_eviction(&before.unwrap_or(pod));
        }
        match before {
            Some(before) if before.node.is_some() => {
                self.live.insert(pod.name, before);
            }
            before => {
                self.created += usize::from(before.is_none());
                pod.created = before.map_or(version, |before| before.created);
                self.add(pod);
            }
        }
    }

    fn add(&mut self, pod: Pod) {
        let node = self.nodes.iter().find(|node| pod.node.as_ref() == Some(&node.name)).cloned();
        if let Some(node) = &node {
            self.check_bind(&pod, node);
        }
        self.live.insert(pod.name.clone(), pod);
        let Some(node) = node else { return };
        let load = self.load(&node);
        let (squeezes, may_evict) = (load.squeezes_scavengers(), load.may_evict_scavengers());
        self.squeezes += usize::from(squeezes);
        for pod in self.live.values_mut().filter(|pod| pod.node.as_ref() == Some(&node.name)) {
            pod.was_in_the_way |= may_evict;
        }
    }

    fn check_bind(&mut self, pod: &Pod, node: &Node) {
        self.binds += 1;
        self.scavenger_binds += usize::from(pod.kind == Kind::Scavenger);
        let others = self.load(node);
        for resource in Resource::BOTH {
            if !others.admits_in_some_order(pod, resource) {
                let fault = format!("by {resource:?}, {pod:?} may not be bound beside {others:?}");
                return self.violations.push(fault);
            }
        }
    }

    /// Nothing but an eviction deletes a pod in this test.
    fn check_eviction(&mut self, pod: &Pod) {
        self.evictions += 1;
        self.scavenger_evictions += usize::from(pod.kind == Kind::Scavenger);
        let name = &pod.name;
        self.violations.extend(match pod.kind {
            Kind::Evictable => None,
            Kind::Scavenger if pod.was_in_the_way => None,
            Kind::Scavenger => Some(format!("the scavenger {name} was evicted for no cause")),
            Kind::Gpu | Kind::Protected => Some(format!("the firm pod {name} was evicted")),
        });
    }

    /// What should not be so once the cluster is quiet.
    pub fn unsettled(&self) -> Option<String> {
        let loads: Vec<_> = self.loads().collect();
        let waiting = self.live.values().filter(|pod| pod.node.is_none()).find_map(|pod| {
            let load = loads.iter().find(|load| load.has_room_for(pod))?;
            Some(format!("{pod:?} waits, though {} has room for it: {load:?}", load.node.name))
        });
        waiting.or_else(|| {
            let (load, cause) = loads.iter().find_map(|load| Some((load, load.excess()?)))?;
            Some(format!("{} has excess backfill, by {cause}: {load:?}", load.node.name))
        })
    }
}
