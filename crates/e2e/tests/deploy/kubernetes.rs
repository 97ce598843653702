//! Each overlay, applied to a real control plane and then run by [`Node`].

use std::collections::BTreeMap;

use serde_json::Value;

use crate::control_plane::ControlPlane;
use crate::node::{EXTERNAL_DOMAIN, Node};
use crate::tools::*;

const CONSUME: &str = "anabranch consume --topic orders --group billing --from-beginning --max-messages 1";

async fn ready(node: &mut Node<'_>, pods: usize) {
    let all_ready =
        |found: &BTreeMap<String, bool>| found.len() == pods && found.values().all(|ready| *ready);
    until(&format!("{pods} ready pods"), async || node.sync(), all_ready).await;
}

fn console(node: &Node<'_>) -> String {
    let pod = node.history.iter().find(|pod| pod.name.starts_with("anabranch-console")).unwrap();
    format!("{}:9080", pod.address)
}

/// Applies an overlay, starts it cold, and passes a record through it with a CLI that is given no address.
async fn start<'a>(plane: &'a ControlPlane, overlay: &'static str, pods: usize) -> Node<'a> {
    plane.apply(overlay);
    // They must all be there before any is ready.
    let admitted = async || plane.list(overlay, "pods").len();
    until(&format!("the pods of {overlay} to be admitted"), admitted, |count| *count == pods).await;
    let mut node = Node::new(plane, overlay);
    ready(&mut node, pods).await;
    node.exec("anabranch-metadata", "anabranch produce --topic orders").feed("apples\n");
    assert_eq!(node.exec("anabranch-broker", CONSUME).run(), "apples\n");
    node.exec("anabranch-coordinator", "anabranch cluster wait --timeout-ms 60000").run();
    console_shows(&console(&node), "/topics/orders/records", "apples").await;
    node.assert_none_crashed();
    node
}

#[tokio::test]
async fn each_overlay_is_admitted_and_its_pods_make_a_cluster() {
    let plane = ControlPlane::start().await;
    start(&plane, "small", 4).await;
    let unrestricted = plane.kubectl("-n small run root --image none --dry-run=server").attempt("");
    assert!(unrestricted.unwrap_err().contains("violates PodSecurity \"restricted"));

    start(&plane, "production", 9).await;
    let allowed = async || {
        let budgets = plane.list("production", "poddisruptionbudgets");
        Vec::from_iter(budgets.iter().map(|budget| budget["status"]["disruptionsAllowed"].as_i64()))
    };
    until("each budget to cover its pods", allowed, |allowed| *allowed == [Some(1); 3]).await;

    let node = start(&plane, "external", 9).await;
    let outside = format!("--bootstrap-server anabranch-broker-0.{EXTERNAL_DOMAIN}:9094");
    let read = format!("anabranch consume --topic orders --from-beginning --max-messages 1 {outside}");
    assert_eq!(node.exec("anabranch-coordinator", &read).run(), "apples\n");
    let status =
        node.exec("anabranch-coordinator", &format!("anabranch cluster --output json {outside}")).run();
    for id in 0..3 {
        assert!(status.contains(&format!("anabranch-broker-{id}.{EXTERNAL_DOMAIN}:9094")), "{status}");
    }

    drop(node);

    plane.apply("secured");
    let mut node = Node::new(&plane, "secured");
    command("deploy/make-secrets.sh").arg(node.secrets.path()).arg("*.anabranch-broker.secured.svc").run();
    ready(&mut node, 9).await;
    node.exec("anabranch-broker-0", "anabranch produce --topic orders").feed("apples\n");
    assert_eq!(node.exec("anabranch-broker-1", CONSUME).run(), "apples\n");
    console_shows(&console(&node), "/topics", "location: /login").await;

    // KEDA's own kinds are unknown to this API server, so this shows only that the component fits its overlay.
    assert!(plane.render("demo", &["keda"]).contains("kind: ScaledObject"));
    assert!(plane.render("production", &["bucket"]).contains("name: anabranch-bucket"));
}

#[tokio::test]
async fn the_demo_scales_and_loses_nothing_while_every_server_moves_to_a_new_address() {
    let plane = ControlPlane::start().await;
    let mut node = start(&plane, "demo", 11).await;
    let kubectl = |arguments| plane.kubectl(&format!("-n demo {arguments}")).run();
    kubectl("set env deployment/producer RATE=20 KEYS=10");
    kubectl("set env deployment/consumer MESSAGE_PROCESSING_TIME=0");
    kubectl("scale deployment consumer --replicas 3");
    ready(&mut node, 13).await;

    // Docker's DNS has no cache to wait out.
    kubectl(
        r#"patch statefulset anabranch-metadata anabranch-broker --patch {"spec":{"minReadySeconds":5}}"#,
    );
    // The real controllers do this, one pod of each kind at a time, by the readiness that the node reports.
    kubectl(
        "rollout restart statefulset/anabranch-metadata statefulset/anabranch-broker deployment/anabranch-coordinator",
    );
    let is_done = |one: &Value| {
        let status = &one["status"];
        let wanted = &one["spec"]["replicas"];
        status["observedGeneration"] == one["metadata"]["generation"]
            && ["replicas", "updatedReplicas", "readyReplicas"].iter().all(|count| status[count] == *wanted)
    };
    let roll = async || {
        let pods = node.sync();
        for kind in ["anabranch-metadata", "anabranch-broker"] {
            let ready = pods.iter().filter(|(name, ready)| name.starts_with(kind) && **ready);
            assert!(ready.count() >= 2, "{pods:?}");
        }
        (plane.list("demo", "statefulsets,deployments").iter().all(is_done), pods)
    };
    until("the rolling update", roll, |(done, _)| *done).await;
    ready(&mut node, 13).await;
    for name in (0..3).flat_map(|id| [format!("anabranch-metadata-{id}"), format!("anabranch-broker-{id}")]) {
        let addresses =
            Vec::from_iter(node.history.iter().filter(|pod| pod.name == name).map(|pod| &pod.address));
        assert!(addresses.len() == 2 && addresses[0] != addresses[1], "{name} had {addresses:?}");
    }
    node.exec("anabranch-broker", "anabranch cluster wait --timeout-ms 60000").run();

    let wanted = node.log().sent() + 20;
    until("every record", async || node.log().missing(wanted), Vec::is_empty).await;
    assert_eq!(node.log().assert_keys_in_order(), 10);
    let members = node.exec("consumer", "anabranch groups --describe --group demo --members").run();
    assert_eq!(members.matches("consumer-").count(), 6, "{members}");
    node.assert_none_crashed();
}
