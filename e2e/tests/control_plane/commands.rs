//! The demo, the fill and the benchmarks, run as a user runs them.

use std::process::Command;

use anyhow::Result;
use gpu_backfill_e2e::{process::run, scratch::Scratch};

fn e2e() -> Command {
    Command::new(env!("CARGO_BIN_EXE_gpu-backfill-e2e"))
}

#[test]
fn the_demo_shows_backfill_an_eviction_a_refusal_and_squeezed_scavengers() -> Result<()> {
    let output = run(e2e().arg("demo"))?;
    let idle = format!("····   {}", "·".repeat(32));
    let filled = format!("····   {}····", "▒".repeat(28));
    let evicting = format!("····   {}{}····", "▒".repeat(20), "x".repeat(8));
    let shared = format!("██··   {}{}", "█".repeat(12), "▒".repeat(20));
    let scavenged = format!("██··   {}{}", "█".repeat(12), "░".repeat(20));
    let squeezed = format!("████   {}{}", "█".repeat(24), "░".repeat(8));
    let (quick_start, mut rest) =
        output.split_once("The next step is a reserve").unwrap_or_default();
    assert!(quick_start.contains("0.8 of 64 cpu lent. 7 of 8 GPUs free"), "{output}");
    for picture in
        [&idle, &filled, &evicting, &shared, "1 × greedy", "in reserve", &scavenged, &squeezed]
    {
        rest = rest.split_once(picture).unwrap_or_else(|| panic!("no {picture} in\n{output}")).1;
    }
    Ok(())
}

fn on_a_small_trace(scratch: &Scratch, args: &[&str]) -> Result<Command> {
    let nodes = "sn,cpu_milli,memory_mib,gpu,model\n\
                 a,64000,262144,8,T4\nskipped,1000,1024,0,\nb,64000,262144,4,T4\n";
    let pods = "name,cpu_milli,memory_mib,num_gpu,creation_time,deletion_time\n\
                gpu,4000,8192,1,0,1\ncpu,1000,1024,0,0,1\n";
    let mut command = e2e();
    command.args(args).arg("--nodes").arg(scratch.write("nodes.csv", nodes)?);
    command.arg("--pods").arg(scratch.write("pods.csv", pods)?);
    Ok(command)
}

#[test]
fn the_fill_allocates_every_gpu_where_all_demand_fits() -> Result<()> {
    let scratch = Scratch::new()?;
    let output = run(&mut on_a_small_trace(&scratch, &["fill", "--every=2"])?)?;
    assert!(output.starts_with("2 nodes with 12 GPUs"), "{output}");
    let row: Vec<_> = output.lines().last().unwrap_or_default().split_whitespace().collect();
    assert_eq!(row[..3], ["gpu-backfill", "100.00%", "100.00%"], "{output}");
    Ok(())
}

#[test]
fn a_measure_that_fails_is_reported_and_the_next_still_gets_its_verdict() -> Result<()> {
    let scratch = Scratch::new()?;
    let args = ["bench", "--only=churn,fill", "--repeats=1"];
    let output = on_a_small_trace(&scratch, &args)?.output()?;
    let table = String::from_utf8(output.stdout)?;
    for row in [
        "| Churn |  | FAILED: the pod list ends before",
        "GPUs allocated | 100 | at least 100: met |",
    ] {
        assert!(table.contains(row), "{table}{}", String::from_utf8_lossy(&output.stderr));
    }
    assert!(!output.status.success());
    Ok(())
}
