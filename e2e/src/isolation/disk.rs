//! How much of the disk's speed a GPU pod keeps beside backfill, and how much backfill gets without one.

use std::time::Duration;

use anyhow::{Context, Result};
use gpu_backfill_policy::api::names::ISOLATION;
use serde_json::json;
use tokio::time::sleep;

use super::alternate::{self, Turns};
use crate::{
    bench::report::{Report, Target},
    gpu_node::guest::{GUEST, Guest, Hardware},
    gpu_node::{LOAD_IMAGE, backfill_on, growth::with_empty_dir, scavenger_on},
    node_tier::{NODE, NodeTier},
    objects::pod,
};

const THREADS: u32 = 4;
/// Between the starts of the two. The speed is taken from two seconds after the GPU pod's.
const HEAD_START: Duration = Duration::from_millis(500);
/// The guard takes this long to give the disk back.
const GIVEN_BACK: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    Guarded,
    Unguarded,
    /// On cgroup v2 and a file system with a journal, under qemu.
    InGuest,
}

pub async fn run(setting: Setting, turns: Turns, report: &mut Report) -> Result<()> {
    let seconds = turns.seconds;
    let tier = NodeTier::quiet(json!({})).await?.context("the benchmark needs root")?;
    let (node, _guest) = match setting {
        Setting::InGuest => {
            let kubelet = json!({"cgroupDriver": "systemd"});
            (GUEST, Some(Guest::boot(&tier, Hardware::SlowDisk, true, kubelet).await?))
        }
        _ => (NODE, tier.import_load().await.map(|()| None)?),
    };
    let is_guarded = setting != Setting::Unguarded;
    tier.label_gpu_node(node).await?;
    tier.offer_gpus_on(node, 1).await?;
    tier.install(json!({"replicas": 0, "devicePlugin": {"isolation": is_guarded}})).await?;
    tier.wait_safeguard(node, ISOLATION, is_guarded).await?;

    let speed = async |pod: &str, mode: &str, seconds: f64, threads: u32| {
        let [seconds, threads] = [seconds.to_string(), threads.to_string()];
        let printed = tier.kubectl(&["exec", pod, "--", "load", mode, &seconds, &threads]).await?;
        anyhow::Ok(printed.trim().parse::<f64>()?)
    };
    for (name, pod) in [
        ("evictable", backfill_on(node, "evictable").limit("memory", "512Mi")),
        ("scavenger", scavenger_on(node, "scavenger", "512Mi")),
        ("gpu", pod("gpu").cpu(1).memory("512Mi").gpus(1).bound_to(node)),
        ("ordinary", pod("ordinary").cpu("100m").bound_to(node)),
    ] {
        tier.run(with_empty_dir(pod.running(LOAD_IMAGE, &["sleep", "9999999"]), "")).await?;
        speed(name, "read", 0., 0).await?;
    }
    // A command takes longer to start under qemu.
    let (neighbours, suffix, overlap) = match setting {
        Setting::Guarded => (2, "", 1.),
        Setting::Unguarded => (1, ", isolation off", 1.),
        Setting::InGuest => (2, ", cgroup v2", 2.),
    };
    if is_guarded {
        sleep(GIVEN_BACK).await;
        let name = format!("Backfill's speed on a disk that the GPU pod leaves alone{suffix}");
        let ordinary = async || speed("ordinary", "read", seconds, THREADS).await;
        let backfill = async |_| speed("evictable", "read", seconds, THREADS).await;
        alternate::ratio(report, name, turns, ordinary, backfill)
            .await?
            .target(Target::AtLeast(0.9));
    }
    for (own, what) in [("read", "Reading"), ("write", "Saving")] {
        for (theirs, whom) in
            [("write", "writers"), ("read", "readers")].into_iter().take(neighbours)
        {
            let alone = async || speed("gpu", own, seconds, 1).await;
            // In each run the neighbour starts with no limit: it is the other one, or has rested.
            let beside = async |run: usize| {
                let (other, is_first) =
                    (["scavenger", "evictable"][run.div_ceil(2) % 2], run.is_multiple_of(2));
                if is_first && is_guarded {
                    sleep(GIVEN_BACK).await;
                }
                let after = async |waits: bool| sleep(HEAD_START * u32::from(waits)).await;
                let gpu_pod = async {
                    after(is_first).await;
                    speed("gpu", own, seconds, 1).await
                };
                let neighbour = async {
                    after(!is_first).await;
                    speed(other, theirs, seconds + overlap, THREADS).await
                };
                Ok(tokio::try_join!(gpu_pod, neighbour)?.0)
            };
            let name = format!("{what} beside {whom}{suffix}");
            alternate::ratio(report, name, turns, alone, beside).await?.target =
                is_guarded.then_some(Target::AtLeast(0.9));
        }
    }
    Ok(())
}
