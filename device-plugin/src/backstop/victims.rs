//! The pods that the backstop has ended, until they are gone.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpu_backfill_policy::PodRecord;
use tokio::sync::mpsc::UnboundedSender;

use super::Occupants;
use crate::{
    machine::{Hurry, Killer, Weights, started},
    shortage::{Ending, Manner, memory::NEGLIGIBLE},
};

/// A pod that has not gone by then is stuck, and others end in its place.
pub(super) const PATIENCE: Duration = Duration::from_secs(12);

struct Victim {
    ending: Ending,
    since: Instant,
    hurry: Option<Hurry>,
}

pub struct Victims {
    mount: PathBuf,
    removals: UnboundedSender<Ending>,
    /// `None` until the cgroups have been found. There may be no way to kill.
    tools: Option<(Option<Killer>, Weights)>,
    may_hurry: bool,
    by_uid: HashMap<Arc<str>, Victim>,
    /// The pods that no earlier process has left hurried.
    cleared: HashSet<Arc<str>>,
    endings: Vec<Ending>,
    failure: Option<anyhow::Error>,
}

impl Victims {
    /// `mount` is the node's `/sys/fs/cgroup`.
    pub fn new(mount: PathBuf, removals: UnboundedSender<Ending>) -> Self {
        let (tools, may_hurry, by_uid, cleared, endings, failure) = Default::default();
        Self { mount, removals, tools, may_hurry, by_uid, cleared, endings, failure }
    }

    /// Sees to those that were ended earlier.
    pub fn begin(&mut self, occupants: &Occupants, now: Instant) -> Result<()> {
        self.may_hurry = !occupants.kubelet_reads_weights;
        let mut overdue = Vec::new();
        self.by_uid.retain(|uid, Victim { ending, since, .. }| {
            let pod = occupants.backfill.iter().find(|pod| pod.uid == *uid);
            let is_evicted = ending.manner == Manner::Evicted;
            match pod {
                // Its volumes can outlast the pod in the API server.
                _ if now - *since < PATIENCE => true,
                None => false,
                // The eviction was not carried out, and may no longer be needed.
                Some(pod) if is_evicted && pod.deletion.is_none() => false,
                Some(_) => {
                    overdue.extend(is_evicted.then(|| ending.clone()));
                    true
                }
            }
        });
        let find = || anyhow::Ok((Killer::find(&self.mount)?, Weights::find(&self.mount)?));
        let (killer, weights) = started(&mut self.tools, find)?;
        // Until the API server has deleted a pod, the kubelet may restart its containers.
        let killed = self.by_uid.iter().filter(|(_, it)| it.ending.manner >= Manner::Killed);
        let mut outcomes = Vec::from_iter(
            killed.filter_map(|(uid, _)| Some(killer.as_ref()?.kill(uid, NEGLIGIBLE))),
        );
        let known = std::mem::take(&mut self.cleared);
        for pod in occupants.borrowers() {
            let is_new = !known.contains(&pod.uid);
            outcomes.extend(is_new.then(|| weights.clear_hurry(&pod.uid, pod.request.cpu)));
            self.cleared.insert(pod.uid.clone());
        }
        self.end(overdue.into_iter().map(|it| Ending { manner: Manner::Killed, ..it }), now);
        outcomes.into_iter().collect()
    }

    pub fn end(&mut self, endings: impl IntoIterator<Item = Ending>, now: Instant) {
        for mut ending in endings {
            let tools = self.tools.as_ref().and_then(|(killer, it)| Some((killer.as_ref()?, it)));
            // A pod that is only deleted can exit with 0, which its Job must not take for success.
            if tools.is_none() {
                ending.manner = Manner::Evicted;
            }
            let uid = ending.pod.uid.clone();
            if self.manner(&uid) >= Some(ending.manner.min(Manner::Killed)) {
                continue;
            }
            // First, so that the pod is out of its Job's count before the kubelet reports its end.
            let _ = self.removals.send(ending.clone());
            let mut hurry = None;
            if let Some((killer, weights)) = tools.filter(|_| ending.manner >= Manner::Killed) {
                self.failure = killer.kill(&uid, 0).err().or(self.failure.take());
                hurry = weights.hurry(&uid).filter(|_| self.may_hurry);
            }
            self.endings.push(ending.clone());
            self.by_uid.insert(uid, Victim { ending, since: now, hurry });
        }
    }

    /// A killed process frees its memory on its own CPU time, of which backfill may get none.
    pub fn hurry(&mut self, uid: &str, is_on: bool) {
        let hurry = self.by_uid.get_mut(uid).and_then(|victim| victim.hurry.as_mut());
        self.failure = hurry.and_then(|hurry| hurry.set(is_on).err()).or(self.failure.take());
    }

    pub fn manner(&self, uid: &str) -> Option<Manner> {
        self.by_uid.get(uid).map(|victim| victim.ending.manner)
    }

    /// Those whose room can be counted on.
    pub fn leaving(&self, now: Instant) -> impl Iterator<Item = (&PodRecord, Manner)> {
        let recent = self.by_uid.values().filter(move |victim| now - victim.since < PATIENCE);
        recent.map(|victim| (&victim.ending.pod, victim.ending.manner))
    }

    pub fn killed(&self) -> usize {
        let killed = self.by_uid.iter().filter(|(_, it)| it.ending.manner >= Manner::Killed);
        killed.filter(|(uid, _)| self.cleared.contains(*uid)).count()
    }

    pub fn can_kill(&self) -> bool {
        self.tools.as_ref().is_some_and(|(killer, _)| killer.is_some())
    }

    /// Those since the last call.
    pub fn take_endings(&mut self) -> Vec<Ending> {
        std::mem::take(&mut self.endings)
    }

    pub fn take_failure(&mut self) -> Option<anyhow::Error> {
        self.failure.take()
    }
}
