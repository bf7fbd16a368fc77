//! Binds are written side by side, so etcd may store them in another order than they were decided in.

use std::{cmp::Reverse, iter::once};

use super::{
    pod::{Kind, Pod, Resource},
    rule::Load,
};

/// How many writes to etcd can come between two binds that were in flight together.
pub const OVERTAKING: u64 = 64;

impl<'a> Load<'a> {
    /// Whether the pod is admitted last, or else it and then each pod that may have overtaken it.
    pub fn admits_in_some_order(&self, pod: &'a Pod, resource: Resource) -> bool {
        if self.admits(pod, resource) {
            return true;
        }
        // kube-scheduler counts the requests of the pods that it is binding, whatever their order.
        let requested = self.sum(Kind::ALL, |pod| pod.request(resource)) + pod.request(resource);
        let (mut later, pods): (Vec<&Pod>, _) = self.pods.iter().partition(|it| overtook(it, pod));
        later.sort_by_key(|it| (Reverse(it.kind), it.bound));
        let mut replay = Load { node: self.node, pods };
        requested <= resource.allocatable()
            && once(pod).chain(later).all(|next| {
                let is_admitted = replay.admits(next, resource);
                replay.pods.push(next);
                is_admitted
            })
    }
}

/// The order matters only where the rule asks less of the other pod's kind.
fn overtook(other: &Pod, pod: &Pod) -> bool {
    other.kind < pod.kind && other.bound > pod.created && pod.bound - other.bound <= OVERTAKING
}
