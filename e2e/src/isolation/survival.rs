//! Whether a GPU pod that grows survives beside backfill, in seeded trials.

use anyhow::{Context, Result};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{
    bench::report::{Report, Target},
    gpu_node::growth::{Growth, NODE_MIB, Qos, Trial},
    gpu_node::guest::{GUEST, Guest},
    node_tier::{NODE, NodeTier},
};

/// The first half of the trials have an operator. `in_guest` runs them on cgroup v2, under qemu.
pub async fn run(in_guest: bool, trials: u32, seed: u64, report: &mut Report) -> Result<()> {
    let tier = if in_guest { NodeTier::start().await? } else { NodeTier::small(NODE_MIB).await? };
    let tier = tier.context("the benchmark needs root")?;
    let _guest = match in_guest {
        true => Some(Guest::small(&tier, NODE_MIB).await?),
        false => tier.import_load().await.map(|()| None)?,
    };
    let is_v2 = in_guest || tier.node_path("/sys/fs/cgroup/cgroup.controllers")?.exists();
    let mut growth = Growth::begin(&tier, if in_guest { GUEST } else { NODE }).await?;
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let (mut harmed, mut ended, mut graceful, mut fastest) = (0u32, 0u32, 0u32, 0f64);
    for index in 0..trials {
        if index == trials.div_ceil(2) {
            growth.set_operator(false).await?;
        }
        let (is_scavenger, is_shared): (bool, bool) = (random.random(), random.random());
        let qos = [Qos::BestEffort, Qos::Burstable, Qos::Guaranteed][random.random_range(0..3)];
        let rate = random.random_range(100..=1024);
        let trial = Trial { qos, rate, is_scavenger, is_shared };
        let outcome = growth.run(&format!("trial-{index}-pod"), trial, async || Ok(())).await?;
        eprintln!("  {trial:?}: {outcome:?}");
        if outcome.rate.is_err() {
            harmed += u32::from(growth.grow(trial).await?.is_ok());
            growth.clear().await?;
        }
        ended += u32::from(outcome.is_ended);
        graceful += u32::from(outcome.is_ended && !outcome.was_killed());
        fastest = fastest.max(outcome.rate.unwrap_or(0.));
    }
    let mut count = |what: &str, value: f64| {
        let name = format!("cgroup v{}, {what}", 1 + u8::from(is_v2));
        report.value(name, value).target = what.contains("died").then_some(Target::AtMost(0.));
    };
    count("trials", trials.into());
    count("GPU pods that died beside backfill and survived alone", harmed.into());
    count("backfill pods ended", ended.into());
    count("of those, gracefully", graceful.into());
    count("fastest growth reached, MiB a second", fastest.round());
    Ok(())
}
