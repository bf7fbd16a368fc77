//! Benchmarks against stock Kubernetes. Each repeat runs the baselines and ours on the same input.

mod calls;
mod churn;
mod fills;
mod plot;
mod plugin;
mod preemption;
mod report;
mod scale;
mod throughput;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use tokio::time::timeout;

use crate::{
    census::{Census, Fate},
    trace_files::{Trace, TraceFiles},
    wait::PATIENCE,
};
use report::Report;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Measure {
    /// Pods bound per second onto 1,500 nodes
    Throughput,
    /// Filter and webhook latency and the operator's memory, with 5,000 nodes and 50,000 pods
    Scale,
    /// The device plugin's memory and CPU at rest, on a real kubelet; needs root
    Plugin,
    /// From a GPU pod's creation to its bind, on a node full of backfill
    Preemption,
    /// GPUs allocated when pods are drawn until they ask for all of them
    Fill,
    /// The trace's GPU pods replayed under an endless queue of CPU pods
    Churn,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    trace: TraceFiles,
    /// The seed of the first repeat; each further repeat takes the next
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..100))]
    repeats: u64,
    /// Run only these
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "throughput,scale,plugin,preemption,churn,fill"
    )]
    only: Vec<Measure>,
    /// Draw the ratios in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        let trace = self.trace.read()?;
        let mut report = Report::default();
        let outcome = self.measure(&trace, &mut report).await;
        print!("{report}");
        if let Some(path) = &self.svg {
            fs::write(path, plot::svg(&report)?)
                .with_context(|| format!("writing {}", path.display()))?;
        }
        outcome
    }

    async fn measure(&self, trace: &Trace, report: &mut Report) -> Result<()> {
        let seeds = (0..self.repeats).map(|repeat| self.seed.wrapping_add(repeat));
        for measure in &self.only {
            eprintln!("{measure:?}");
            let seeds = seeds.clone().collect::<Vec<_>>();
            match measure {
                Measure::Throughput => throughput::run(trace, &seeds, report).await?,
                Measure::Scale => scale::run(trace, self.repeats, report).await?,
                Measure::Plugin => plugin::run(self.repeats, report).await?,
                Measure::Preemption => preemption::run(self.repeats, report).await?,
                Measure::Fill => fills::run(trace, &seeds, report).await?,
                Measure::Churn => churn::run(trace, &seeds, report).await?,
            }
        }
        Ok(())
    }
}

async fn next_change(census: &mut Census) -> Result<(String, Fate)> {
    timeout(PATIENCE, census.next_change())
        .await
        .map_err(|_| anyhow!("no pod changed in {PATIENCE:?}"))
}
