//! The device plugin: it advertises GPUs and reserved CPU shares to the kubelet, keeps backfill
//! pods off the CPUs of GPU pods, reports what CPU pods use, ends backfill before the node runs out
//! of memory, process IDs or disk, and throttles backfill that would slow a GPU pod.

mod agent;
mod backstop;
mod cluster;
mod cores;
mod gpus;
mod inspect;
mod isolation;
mod kubelet;
mod machine;
mod metrics;
mod offer;
mod options;
mod shortage;
mod speed;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use options::{Command, CommandLine};
use tracing_subscriber::EnvFilter;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(CommandLine::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command_line: CommandLine) -> Result<()> {
    match command_line.command {
        Some(Command::Inspect { reserve_per_gpu, hardware }) => {
            inspect::inspect(&hardware, reserve_per_gpu, &mut io::stdout())
        }
        Some(Command::DescribeMetrics) => Ok(serde_json::to_writer_pretty(
            io::stdout(),
            metrics::Metrics::new("").descriptions(),
        )?),
        Some(Command::DropCache { force_empty }) => machine::drop_cache(&force_empty),
        None => {
            let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
            tracing_subscriber::fmt()
                .with_env_filter(filter)
                .with_ansi(false)
                .with_writer(io::stderr)
                .init();
            agent::run(command_line.serve).await
        }
    }
}
