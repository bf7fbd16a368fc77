//! `explain` for someone who can read only their own namespace, and for controllers.

use anyhow::{Result, ensure};
use gpu_backfill_e2e::objects::{merged, node, pod, policy};
use gpu_backfill_e2e::{stage, wait};
use kube::ResourceExt;
use serde_json::json;

use super::{Plugin, assert_says, causes};

#[test]
fn a_victim_learns_who_took_its_room_unless_that_is_another_tenants_secret() -> Result<()> {
    stage::test(async |stage| {
        let admin = Plugin::reader(&stage.control_plane, stage).await?;
        let tenant = Plugin::tenant(&stage.control_plane, stage).await?;
        let other = stage.new_namespace(json!({})).await?;
        stage.add_nodes(node("gpu").gpus(1).copies(2)).await?;
        stage.set_policy(policy("all", json!({}))).await?;
        for (victim, node, owner, taker) in
            [("first", "gpu-0", &**stage, "ours"), ("second", "gpu-1", &other, "secret")]
        {
            stage.run(pod(victim).evictable().cpu(12).only_on(node)).await?;
            owner.run(pod(taker).gpus(1).cpu(8).only_on(node)).await?;
            stage.wait_event(victim, "Preempted").await?;
        }
        let ours = format!("pod {}/ours on node gpu-0", stage.namespace());
        assert_says(&tenant.text(&["explain", "first"]).await?, &ours);
        let secret = format!("pod {}/secret on node gpu-1", other.namespace());
        assert_says(&admin.text(&["explain", "second"]).await?, &secret);
        let hidden = tenant.explain("second").await?.to_string();
        assert_says(&hidden, "you may not see");
        assert!(!hidden.contains("secret") && !hidden.contains(other.namespace()), "{hidden}");
        Ok(())
    })
}

#[test]
fn a_tenant_gets_a_controllers_pods_summed_up_with_causes_and_next_steps() -> Result<()> {
    stage::test(async |stage| {
        let tenant = Plugin::tenant(&stage.control_plane, stage).await?;
        stage.add_nodes([node("gpu").gpus(1)]).await?;
        let all = policy("all", json!({"backfill": {"limit": {"cpu": 8}}}));
        stage.set_policy(all.clone()).await?;
        stage.create(pod("sweep").evictable().cpu(4).job(5)).await?;
        stage.wait_group("sweep", 2, 3).await?;

        let sweep = tenant.explain("job/sweep").await?;
        assert_eq!(sweep["pods"], json!({"waiting": 3, "running": 2}));
        let waiting = &sweep["examples"][0];
        assert_eq!(waiting["pods"], 3);
        assert_eq!(causes(&waiting["explanation"]), ["backfill_limit", "nodes_not_examined"]);
        let text = tenant.text(&["explain", "jobs.batch/sweep"]).await?;
        assert_says(&text, "job/sweep has 5 pods: 3 waiting, 2 running.");
        assert_says(&text, "Request less, or wait for pods to finish.");

        stage.set_policy(merged(all, json!({"spec": {"mode": "Drain"}}))).await?;
        let replaced = wait::until("the victims are replaced", async || {
            let sweep = tenant.explain("job/sweep").await?;
            ensure!(sweep["pods"] == json!({"waiting": 5, "evicted": 2}), "{sweep:#}");
            Ok(sweep)
        })
        .await?;
        assert_eq!(causes(&replaced), [""; 0]);
        assert_says(&replaced.to_string(), "the policy is in Drain mode");

        // The Job counts these as failed, and waits 80 seconds after the fourth.
        for pod in stage.group("sweep").await?.iter().take(4) {
            stage.pods().delete(&pod.name_any(), &Default::default()).await?;
        }
        wait::until("the Job controller backs off", async || {
            let sweep = tenant.explain("job/sweep").await?;
            ensure!(causes(&sweep) == ["job_backoff"], "{sweep:#}");
            Ok(())
        })
        .await?;

        let template = pod("web").spec(json!({"restartPolicy": "Always"})).template();
        let deployment = |name| {
            json!({
                "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
                "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template},
            })
        };
        stage.create_all([deployment("web"), deployment("web-two")]).await?;
        stage.wait_group("web", 0, 2).await?;
        let web = tenant.explain("deploy/web").await?;
        assert_eq!(web["pods"], json!({"waiting": 1}), "web-two is another's");
        assert_says(&web.to_string(), "recreate it with the annotation gpu-backfill.io/intent");
        let first = stage.group("web").await?[0].name_any();
        assert_eq!(causes(&tenant.explain(&first).await?)[0], "taint");
        stage.kubectl(&["delete", "deployments", "--all"]).await?;

        stage.create(pod("wrong").intent("evictible").job(1)).await?;
        stage.wait_event("wrong", "FailedCreate").await?;
        assert_eq!(causes(&tenant.explain("job/wrong").await?), ["cannot_create_pods"]);
        assert_says(&tenant.run(&["explain", "job/none"]).await?.stderr, "belongs to job/none");
        Ok(())
    })
}
