//! The chart as an archive, on a machine that has no checkout.

use anyhow::Result;
use gpu_backfill_e2e::{
    ControlPlane,
    cluster::{parse_manifests, read_example},
    process::run_async,
};

use crate::helm::{self, IMAGE, RELEASE};

#[tokio::test(flavor = "multi_thread")]
async fn a_package_fits_a_platform_with_one_flag_and_its_notes_hold_the_quick_start() -> Result<()>
{
    let control_plane = ControlPlane::start().await?;
    let (cluster, folder) = (control_plane.in_namespace(RELEASE), tempfile::tempdir()?);
    let [_, helm] = helm::both()?;
    let run = async |args: &[&str]| {
        let mut command = helm.command();
        command.current_dir(&folder).env("KUBECONFIG", cluster.kubeconfig()).args(args);
        run_async(command).await
    };
    run(&["package", &helm::chart().to_string_lossy()]).await?;
    let archive = format!("gpu-backfill-{}.tgz", env!("CARGO_PKG_VERSION"));
    let install = ["install", RELEASE, &archive, "--create-namespace", IMAGE, "--set=platform=gke"];
    let notes = run(&install).await?;

    let driver = r#"--output=jsonpath={..volumes[?(@.name=="driver")].hostPath.path}"#;
    let found = cluster.kubectl(&["get", "daemonset/gpu-backfill-device-plugin", driver]).await?;
    assert_eq!(found, "/home/kubernetes/bin/nvidia");

    let documents = notes.split("<<EOF\n").skip(1).filter_map(|rest| rest.split("\nEOF").next());
    let in_notes = documents.map(parse_manifests).collect::<Result<Vec<_>>>()?;
    let examples = ["first-policy.yaml", "gpu-pod.yaml", "scavenger-job.yaml"].map(read_example);
    assert_eq!(in_notes.concat(), examples.into_iter().collect::<Result<Vec<_>>>()?.concat());
    Ok(())
}
