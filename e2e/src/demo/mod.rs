//! The `demo` command: the README's quick start, and then how backfill fills idle GPU nodes, and gives way to GPU pods.

mod picture;

use std::{
    io::{IsTerminal, stdout},
    time::Duration,
};

use anyhow::{Result, ensure};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::{Value, json};
use tokio::{signal::ctrl_c, time::sleep};

use crate::{
    Cluster, ControlPlane, Product,
    objects::{node, pod},
    process::run_async,
    tools, wait,
};

const POLICY: &str = "backfill-idle-cores.yaml";
/// Time to read a picture, on a terminal.
const PAUSE: Duration = Duration::from_secs(3);
const GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// Keep the cluster up for kubectl until Ctrl-C
    #[arg(long)]
    stay: bool,
}

impl Arguments {
    pub async fn run(self) -> Result<()> {
        println!(
            "Starting a real Kubernetes control plane, with gpu-backfill and simulated nodes."
        );
        let cluster = ControlPlane::start().await?;
        let product = Product::install(&cluster, json!({})).await?;
        cluster.create(node("cpu-1").cpu(8)).await?;
        cluster.create_all(["gpu-1", "gpu-2"].map(|name| node(name).cpu(32).gpus(4))).await?;
        tell_the_quick_start(&cluster, &product).await?;
        let policies = cluster.apply_example(POLICY).await?;
        product.wait_caught_up(&cluster).await?;
        tell_of_evictable_pods(&cluster).await?;
        tell_of_scavengers(&cluster, &product, &policies[0]).await?;
        if !self.stay {
            println!("To explore this cluster with kubectl, run: make demo STAY=1");
            return Ok(());
        }
        let kubectl = tools::kubernetes("kubectl")?;
        let plugin = tools::product_binary("kubectl-backfill")?;
        let [kubectl, plugin] = [&kubectl, &plugin].map(|path| path.parent().unwrap_or(path));
        println!("The cluster stays up until Ctrl-C. In another terminal:\n");
        println!("  export KUBECONFIG='{}'", cluster.kubeconfig().display());
        println!("  export PATH='{}:{}':\"$PATH\"", kubectl.display(), plugin.display());
        println!("  kubectl get backfillpolicies");
        println!("  kubectl backfill explain greedy");
        Ok(ctrl_c().await?)
    }
}

/// The README's steps. It leaves the cluster as it was.
async fn tell_the_quick_start(cluster: &Cluster, product: &Product) -> Result<()> {
    println!(
        "\nThe quick start: a policy that needs no figure, a GPU pod and a Job of scavengers.\n"
    );
    let mut applied = Vec::new();
    for file in ["first-policy.yaml", "gpu-pod.yaml", "scavenger-job.yaml"] {
        println!("$ kubectl apply -f examples/{file}");
        applied.extend(cluster.apply_example(file).await?);
        product.wait_caught_up(cluster).await?;
    }
    cluster.wait_group("scavengers", 4, 0).await?;
    cluster.wait_running("training").await?;
    let mut top = cluster.command(tools::product_binary("kubectl-backfill")?);
    top.arg("top");
    println!("$ kubectl backfill top\n{}", run_async(top).await?);
    pause().await;

    println!("The next step is a reserve for each free GPU, which `kubectl backfill recommend`");
    println!("works out from your GPU pods. The rest of this demo starts afresh with one.");
    for object in applied.iter().rev() {
        cluster.delete(object).await?;
    }
    wait::until("their pods are gone", async || {
        let left = cluster.pods().list(&Default::default()).await?.items.len();
        ensure!(left == 0, "{left} are left");
        Ok(())
    })
    .await
}

async fn tell_of_evictable_pods(cluster: &Cluster) -> Result<()> {
    println!("\n1. Two GPU nodes are idle, and their taint keeps ordinary pods off.");
    println!("   The policy (examples/{POLICY}) keeps 4 CPUs for each free GPU,");
    println!("   and lends up to 90% of a node.");
    show(cluster).await?;

    println!("2. 34 pods of 2 CPUs arrive, annotated gpu-backfill.io/intent: evictable.");
    println!("   They fill the CPU node, then the GPU nodes up to the limit.");
    let batch = pod("batch").cpu(2).evictable().exits_after(GRACE_PERIOD);
    cluster.create_all(batch.copies(34)).await?;
    let before = cluster.wait_group("batch", 32, 2).await?;
    show(cluster).await?;

    println!("3. A pod arrives that needs 2 GPUs and 12 CPUs. No node has 12 CPUs free, so");
    println!("   just enough backfill is told to leave.");
    cluster.create(pod("training").cpu(12).gpus(2)).await?;
    let evicted = wait::until("backfill is evicted", async || {
        let after = cluster.running("batch").await?;
        let left = before.iter().filter(|pod| !after.iter().any(|stays| stays.uid() == pod.uid()));
        let names: Vec<_> = left.map(ResourceExt::name_any).collect();
        ensure!(names.len() == 4, "{names:?} have left");
        Ok(names)
    })
    .await?;
    show(cluster).await?;

    // The victims have lingered for the picture's sake, and now exit.
    exit(cluster, &evicted).await?;
    let node = cluster.wait_running("training").await?;
    println!("4. The GPU pod runs on {node}. Evicted: {}.", evicted.join(", "));
    show(cluster).await?;

    println!("5. A greedy pod asks for 1 GPU and 24 CPUs. That would leave 8 CPUs for three free");
    println!("   GPUs, which need 12. It is refused, and nobody is evicted for it.");
    cluster.refused(pod("greedy").cpu(24).gpus(1), "").await?;
    show(cluster).await?;

    println!(
        "6. The batch ends. The greedy pod would fit now, and the reserve still keeps it out."
    );
    let batch: Vec<_> = cluster.group("batch").await?.iter().map(ResourceExt::name_any).collect();
    exit(cluster, &batch).await?;
    cluster.wait_refused("greedy", "GPU node(s) kept that CPU or memory in reserve").await?;
    show(cluster).await
}

async fn tell_of_scavengers(cluster: &Cluster, product: &Product, policy: &Value) -> Result<()> {
    println!("7. The policy enables scavengers, and 24 pods of 2 CPUs arrive with that intent.");
    println!(
        "   They hold no requests, so to every scheduler their nodes look as empty as before."
    );
    cluster.patch(policy, json!({"spec": {"scavengers": {"enabled": true}}})).await?;
    product.wait_caught_up(cluster).await?;
    cluster.create_all(pod("scavenger").cpu(2).scavenger().copies(24)).await?;
    cluster.wait_group("scavenger", 24, 0).await?;
    show(cluster).await?;

    let node = cluster.run(pod("tuning").cpu(12).gpus(2)).await?;
    cluster.wait_group("scavenger", 24, 0).await?;
    println!("8. Another pod needs 2 GPUs and 12 CPUs. It starts at once on {node}, and nobody is");
    println!("   evicted: the scavengers there go on with the CPUs that are left.");
    show(cluster).await
}

async fn exit(cluster: &Cluster, pods: &[String]) -> Result<()> {
    for name in pods {
        cluster.pods().delete_opt(name, &DeleteParams::default().grace_period(0)).await?;
    }
    Ok(())
}

async fn show(cluster: &Cluster) -> Result<()> {
    println!("\n{}", picture::draw(cluster).await?);
    pause().await;
    Ok(())
}

async fn pause() {
    if stdout().is_terminal() {
        sleep(PAUSE).await;
    }
}
