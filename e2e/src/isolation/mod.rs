//! `make bench-isolation`: what backfill and the device plugin cost GPU pods, on a real kubelet.

mod alternate;
mod borrowing;
mod container;
mod disk;
mod footprint;
mod probes;
mod slowdown;
mod speed;
mod survival;

use std::{path::PathBuf, time::Duration};

use alternate::Turns;
use anyhow::{Context, Result};
use clap::ValueEnum;
use disk::Setting;
use serde_json::{Value, json};

use crate::{
    bench::{report::Report, runner::Runner},
    gpu_node::GpuNode,
    node_tier::{NODE, NodeTier},
    objects::{merged, policy},
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Measure {
    /// A GPU pod's speed beside backfill
    Isolated,
    /// The same with isolation off
    Unisolated,
    /// A GPU pod's speed on a disk that backfill uses too
    Disk,
    /// The same with isolation off
    UnguardedDisk,
    /// The same with isolation on cgroup v2, in a virtual machine
    DiskV2,
    /// How soon maxSlowdown tames a harmful neighbour, and what it costs a harmless one
    Slowdown,
    /// Which probes a squeezed scavenger answers
    Probes,
    /// What scavengers get of an idle GPU pod's CPU, and how fast it gets that back
    Borrowing,
    /// The device plugin's memory and CPU with 110 pods
    Footprint,
    /// Whether a GPU pod that grows survives beside backfill
    Survival,
    /// The same on cgroup v2, in a virtual machine
    SurvivalV2,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Make only these measurements
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Measure>,
    /// How often a measurement is made, unless it goes on until it is known to 3%
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// How long each one lasts
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// How long the runs for one ratio may alternate. After that it has whatever margin it has
    #[arg(long, default_value_t = 600)]
    seconds_for_a_ratio: u64,
    /// How long probed scavengers are squeezed
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u32).range(1..))]
    squeeze_seconds: u32,
    /// How many GPU pods grow beside backfill
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    trials: u32,
    /// What those trials are drawn from
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Write each measure's table into its place in this Markdown page
    #[arg(long, value_name = "FILE")]
    page: Option<PathBuf>,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        // Runs that alternate until a figure is known take as long as many repeats.
        let mut runner = Runner::new(self.page.clone(), self.repeats.max(self.trials / 3).max(16));
        let is_wanted = |measure: &&Measure| self.only.is_empty() || self.only.contains(measure);
        for measure in Measure::value_variants().iter().filter(is_wanted) {
            let name = format!("{measure:?}");
            runner.run(&name, async |report| self.measure(*measure, report).await).await;
        }
        runner.finish()
    }

    async fn measure(&self, measure: Measure, report: &mut Report) -> Result<()> {
        let (repeats, seconds) = (self.repeats, f64::from(self.seconds));
        let turns = Turns { seconds, longest: Duration::from_secs(self.seconds_for_a_ratio) };
        match measure {
            Measure::Isolated => speed::run(&start().await?, true, repeats, turns, report).await,
            Measure::Unisolated => speed::run(&start().await?, false, repeats, turns, report).await,
            Measure::Disk => disk::run(Setting::Guarded, turns, report).await,
            Measure::UnguardedDisk => disk::run(Setting::Unguarded, turns, report).await,
            Measure::DiskV2 => disk::run(Setting::InGuest, turns, report).await,
            Measure::Slowdown => slowdown::run(&start().await?, report).await,
            Measure::Probes => {
                probes::run(&start().await?, self.squeeze_seconds.into(), report).await
            }
            Measure::Borrowing => borrowing::run(&start().await?, repeats, seconds, report).await,
            Measure::Footprint => footprint::run(&start().await?, repeats, report).await,
            Measure::Survival => survival::run(false, self.trials, self.seed, report).await,
            Measure::SurvivalV2 => survival::run(true, self.trials, self.seed, report).await,
        }
    }
}

async fn start() -> Result<GpuNode> {
    let kubelet = json!({"maxPods": 120, "nodeStatusUpdateFrequency": "2s"});
    let tier = NodeTier::quiet(kubelet).await?.context("the benchmark needs root")?;
    let node = GpuNode::on(tier).await?;
    node.import_load().await?;
    node.inject_nvml().await?;
    Ok(node)
}

/// `values` are under `devicePlugin`.
async fn install(node: &GpuNode, gpus: usize, operators: u32, values: Value) -> Result<()> {
    node.nvml.add_gpus(&vec!["0-1"; gpus])?;
    let usual = json!({"advertiseGpus": true, "gpuPollSeconds": 30});
    node.install_plugin(operators, merged(usual, values)).await?;
    node.wait_allocatable(NODE, gpus, 0).await
}

async fn set_borrowing(node: &GpuNode, is_on: bool) -> Result<()> {
    let scavengers = json!({"enabled": true, "borrowUnusedCpu": is_on});
    node.apply(policy("default", json!({"scavengers": scavengers}))).await.map(drop)
}
