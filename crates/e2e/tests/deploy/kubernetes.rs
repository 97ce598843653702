//! The Kustomize files, on a real Kubernetes cluster.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::demo::Log;
use crate::single_node::{Namespace, SingleNode, kustomize};
use crate::tools::*;

const RESTART: &str = "rollout restart statefulset/anabranch-metadata statefulset/anabranch-broker";

fn patch(kind: &str, name: &str, operations: Value) -> Value {
    json!({ "target": { "kind": kind, "name": name }, "patch": operations.to_string() })
}

/// This cluster's DNS keeps an answer for 5 seconds, and not for 30.
fn shorter_wait() -> Value {
    patch("StatefulSet", ".*", json!([{ "op": "replace", "path": "/spec/minReadySeconds", "value": 5 }]))
}

/// Applies an overlay in a namespace of its name.
fn apply<'a>(node: &'a SingleNode, overlay: &'static str, patches: Value) -> Namespace<'a> {
    let namespace = node.namespace(overlay);
    namespace.apply(&kustomize(overlay, &format!("overlays/{overlay}"), &[], patches));
    namespace
}

async fn serves(cluster: &Namespace<'_>, pods: usize) {
    cluster.ready(pods).await;
    cluster.passes_a_record();
    cluster.console_shows("/topics/orders/records", "apples").await;
    cluster.registers_a_schema(&format!("http://anabranch-registry.{}.svc", cluster.name), "").await;
    let status: Value = serde_json::from_str(&cluster.exec("anabranch cluster --output json").run()).unwrap();
    assert!(
        status["brokers"].as_array().unwrap().iter().all(|broker| broker["rack"] == "zone-a"),
        "{status}"
    );
}

/// The uids of the metadata nodes' and brokers' pods that are ready.
fn ready_servers(cluster: &Namespace<'_>) -> BTreeMap<String, String> {
    let is_server =
        |name: &str| name.starts_with("anabranch-metadata") || name.starts_with("anabranch-broker");
    let pods = cluster.pods().into_iter();
    pods.filter(|(name, pod)| is_server(name) && pod.is_ready).map(|(name, pod)| (name, pod.uid)).collect()
}

async fn rollout_waits_for(cluster: &Namespace<'_>, reason: &str) {
    let events = async || cluster.kubectl("get events --field-selector reason=RolloutWaiting").run();
    until(&format!("the rollout to say that {reason}"), events, |events| events.contains(reason)).await;
}

#[tokio::test]
async fn each_overlay_is_admitted_and_the_small_one_serves_and_rolls_only_when_healthy() {
    let node = SingleNode::start();
    // With no pods, which would not all fit on the node. The API server checks their templates all the same.
    for overlay in ["production", "external", "secured", "demo"] {
        let idle = patch(
            "StatefulSet|Deployment",
            ".*",
            json!([{ "op": "add", "path": "/spec/replicas", "value": 0 }]),
        );
        apply(&node, overlay, json!([idle]));
    }

    // It is first applied as the first release had it, with the default RollingUpdate.
    let rolling = patch("StatefulSet", ".*", json!([{ "op": "remove", "path": "/spec/updateStrategy" }]));
    apply(&node, "small", json!([shorter_wait(), rolling]));
    let cluster = apply(&node, "small", json!([shorter_wait()]));
    let unrestricted = cluster.kubectl("run root --image none --dry-run=server").attempt("");
    assert!(unrestricted.unwrap_err().contains("violates PodSecurity \"restricted"));
    serves(&cluster, 6).await;

    let before = ready_servers(&cluster);
    cluster.kubectl("scale deployment anabranch-coordinator --replicas 0").run();
    cluster.ready(5).await;
    cluster.kubectl("rollout restart statefulset/anabranch-broker").run();
    rollout_waits_for(&cluster, "no coordinator is running").await;
    assert_eq!(ready_servers(&cluster), before);
    cluster.kubectl("scale deployment anabranch-coordinator --replicas 1").run();
    until("the rollout", async || cluster.is_rolled_out(), |is_done| *is_done).await;
    assert_ne!(ready_servers(&cluster), before);

    // KEDA's own kinds are unknown to this API server, so this shows only that the component fits its overlay.
    assert!(kustomize("demo", "overlays/demo", &["keda"], json!([])).contains("kind: ScaledObject"));
}

#[tokio::test]
async fn the_production_external_and_secured_overlays_serve() {
    let node = SingleNode::start();
    let one_node = [
        patch("StatefulSet", ".*", json!([{ "op": "remove", "path": "/spec/template/spec/affinity" }])),
        patch(
            "StatefulSet|Deployment",
            ".*",
            json!([{ "op": "replace", "path": "/spec/template/spec/containers/0/resources/requests",
                "value": { "cpu": "10m", "memory": "32Mi" } }]),
        ),
    ];
    let cluster = apply(&node, "production", json!(one_node));
    serves(&cluster, 12).await;
    let allowed = async || {
        let budgets = cluster.list("poddisruptionbudgets");
        Vec::from_iter(budgets.iter().map(|budget| budget["status"]["disruptionsAllowed"].as_i64()))
    };
    until("each budget to cover its pods", allowed, |allowed| *allowed == [Some(1); 4]).await;
    cluster.remove();

    // No load balancer runs here, so each name leads to its Service's own address.
    let cluster = apply(&node, "external", json!([]));
    let names = (0..3).map(|id| format!("anabranch-broker-{id}"));
    let hosts = names.clone().map(|name| format!("{} {name}.anabranch.example\n", cluster.address_of(&name)));
    std::fs::write(node.dir().join("hosts"), String::from_iter(hosts)).unwrap();
    serves(&cluster, 12).await;
    let outside = "--bootstrap-server anabranch-broker-0.anabranch.example:9094";
    let read = format!("anabranch consume --topic orders --from-beginning --max-messages 1 {outside}");
    assert_eq!(cluster.exec(&read).run(), "apples\n");
    let status = cluster.exec(&format!("anabranch cluster --output json {outside}")).run();
    for name in names {
        assert!(status.contains(&format!("{name}.anabranch.example:9094")), "{status}");
    }
    cluster.remove();

    // Security is turned on in a running cluster, as `docs/operate/security.md` says.
    let cluster = node.namespace("secured");
    cluster.apply(&kustomize("secured", "base", &[], json!([])));
    cluster.ready(12).await;
    cluster.exec("anabranch cluster wait --timeout-ms 60000").run();
    cluster.exec("anabranch produce --topic earlier").feed("pears\n");
    apply(&node, "secured", json!([]));
    cluster.make_secrets();
    cluster.kubectl("delete pod -l").arg("app.kubernetes.io/component in (metadata,broker)").run();
    cluster.ready(12).await;
    cluster.passes_a_record();
    let earlier = "anabranch consume --topic earlier --from-beginning --max-messages 1";
    assert_eq!(cluster.exec(earlier).run(), "pears\n");
    assert!(
        cluster
            .exec(&format!("{earlier} --user stranger"))
            .attempt("")
            .unwrap_err()
            .contains("wrong user name")
    );
    cluster.console_shows("/topics", "location: /login").await;
}

fn demo_log(cluster: &Namespace<'_>) -> Log {
    let logs = "logs --timestamps --tail -1 --selector app.kubernetes.io/name=anabranch-demo";
    Log(cluster.kubectl(logs).run())
}

#[tokio::test]
async fn a_rollout_under_load_stops_no_pod_while_another_is_down_and_loses_nothing() {
    let node = SingleNode::start();
    let set = |index, value| json!({ "op": "replace", "path": format!("/spec/template/spec/containers/0/env/{index}/value"), "value": value });
    let producer = patch("Deployment", "producer", json!([set(3, "20"), set(4, "10")]));
    let consumer = patch("Deployment", "consumer", json!([set(3, "0")]));
    let cluster = apply(&node, "demo", json!([shorter_wait(), producer, consumer]));
    cluster.kubectl("scale deployment consumer --replicas 3").run();
    serves(&cluster, 16).await;
    let original = ready_servers(&cluster);

    // The first broker has nowhere to run, as when its node is lost.
    cluster.kubectl("cordon node").run();
    cluster.kubectl("delete pod anabranch-broker-0").run();
    let others = ready_servers(&cluster);
    cluster.kubectl(RESTART).run();
    rollout_waits_for(&cluster, "anabranch-broker-0 is not ready").await;
    assert!(others.len() == 5 && ready_servers(&cluster) == others, "{others:?}");

    cluster.kubectl("uncordon node").run();
    let roll = async || {
        let ready = ready_servers(&cluster);
        assert!(ready.len() >= 5, "{ready:?}");
        cluster.is_rolled_out()
    };
    until("the rollout", roll, |is_done| *is_done).await;
    assert!(ready_servers(&cluster).iter().all(|(name, uid)| original[name] != *uid));
    let log = cluster.kubectl("logs deployment/anabranch-rollout").run();
    let replaced =
        log.lines().filter_map(|line| line.split_once("replacing anabranch-")?.1.split('-').next());
    assert_eq!(
        Vec::from_iter(replaced).join(" "),
        "broker metadata metadata metadata broker broker",
        "{log}"
    );

    cluster.kubectl("rollout restart deployment/anabranch-coordinator").run();
    cluster.kubectl("rollout status deployment/anabranch-coordinator --timeout 3m").run();
    cluster.ready(16).await;
    let wanted = demo_log(&cluster).sent() + 20;
    until("every record", async || demo_log(&cluster).missing(wanted), Vec::is_empty).await;
    assert_eq!(demo_log(&cluster).assert_keys_in_order(), 10);
    let members = cluster.exec("anabranch groups --describe --group demo --members").run();
    assert_eq!(members.matches("consumer-").count(), 6, "{members}");
}
