//! The Helm chart: that it agrees with Kustomize, what its schema refuses, and its releases on a real cluster.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::single_node::{Namespace, SingleNode, kustomize, offline};
use crate::tools::*;

const CHART: &str =
    "anabranch deploy/kubernetes --set image.repository=anabranch-test,image.tag=prebuilt --values -";

fn template(values: &Value) -> Result<String, String> {
    offline(&format!("helm template -n events {CHART}")).attempt(&values.to_string())
}

/// By kind and name, and without what each tool does in a way of its own.
fn objects(manifests: &str) -> BTreeMap<String, Value> {
    let mut text = offline("kubectl annotate --local -f - none- -o json").feed(manifests);
    text = text.replace("anabranch-zones-events", "anabranch-zones");
    let parse =
        |text: &str| Vec::from_iter(serde_json::Deserializer::from_str(text).into_iter().map(Result::unwrap));
    let generated: Vec<Value> = parse(&text);
    for map in generated.iter().filter(|object| object["kind"] == "ConfigMap") {
        let name = map["metadata"]["name"].as_str().unwrap();
        let own = ["anabranch-console", "anabranch-registry"].into_iter().find(|own| name.starts_with(own));
        let usual = own.unwrap_or("anabranch");
        text = text.replace(&format!("\"{name}\""), &format!("\"{usual}\""));
    }
    let objects = parse(&text).into_iter().filter(|object| object["kind"] != "Namespace");
    let key = |object: &Value| format!("{} {}", object["kind"], object["metadata"]["name"]);
    objects.map(|object| (key(&object), normalised(object))).collect()
}

/// Kustomize puts a new mount or volume first, and the chart last.
fn normalised(value: Value) -> Value {
    let Value::Object(fields) = value else {
        return value
            .as_array()
            .map_or(value.clone(), |items| items.iter().cloned().map(normalised).collect());
    };
    let fields = fields.into_iter().map(|(key, field)| {
        let mut field = normalised(field);
        if let ("volumes" | "volumeMounts", Some(items)) = (key.as_str(), field.as_array_mut()) {
            items.sort_by_key(|item| item["name"].to_string());
        }
        (key, field)
    });
    let is_the_charts = |key: &str| matches!(key, "checksum/variables" | "imagePullPolicy");
    fields.filter(|(key, field)| !is_the_charts(key) && *field != json!({})).collect()
}

#[test]
fn the_chart_makes_the_same_objects_as_kustomize() {
    let json_logs = json!({ "ANABRANCH_LOG_FORMAT": "json" });
    let resources =
        |cpu, memory| json!({ "requests": { "cpu": cpu, "memory": memory }, "limits": { "memory": memory } });
    let production = json!({
        "env": { "ANABRANCH_LOG_FORMAT": "json", "ANABRANCH_MIN_FREE_BYTES": "2147483648" },
        "console": { "env": json_logs },
        "registry": { "env": json_logs },
        "metadata": { "onePerNode": true, "storage": { "size": "10Gi" }, "resources": resources("500m", "2Gi") },
        "broker": { "onePerNode": true, "storage": { "size": "200Gi" }, "resources": resources("2", "8Gi") },
        "coordinator": { "resources": resources("500m", "2Gi") },
    });
    let everything = json!({
        "security": { "enabled": true, "httpTls": { "enabled": true } },
        "external": { "enabled": true, "domain": "anabranch.example" },
        "bucket": { "credentialsSecret": "anabranch-bucket" },
        "monitoring": { "podMonitor": true },
    });
    let components = ["security", "http-tls", "bucket", "monitoring", "monitoring-login", "monitoring-tls"];
    for (values, resource, components) in [
        (json!({}), "base", &[][..]),
        (production, "overlays/production", &[]),
        (everything, "overlays/external", &components),
    ] {
        let from_chart = objects(&template(&values).unwrap());
        let from_kustomize = objects(&kustomize("events", resource, components, json!([])));
        assert_eq!(Vec::from_iter(from_chart.keys()), Vec::from_iter(from_kustomize.keys()), "{resource}");
        for (name, object) in from_chart {
            assert_eq!(object, from_kustomize[&name], "{name} of {resource}");
        }
    }
}

#[test]
fn the_schema_refuses_values_that_cannot_work() {
    let issuer = "https://login.example";
    for (values, named) in [
        (json!({ "metadata": { "replicas": 2 } }), "replicas"),
        (json!({ "brokers": { "replicas": 3 } }), "brokers"),
        (json!({ "env": { "ANABRANCH_MIN_FREE_BYTES": 2_147_483_648_u64 } }), "ANABRANCH_MIN_FREE_BYTES"),
        (json!({ "external": { "enabled": true } }), "domain"),
        (json!({ "bucket": { "url": "my-bucket" } }), "url"),
        (json!({ "security": { "oidc": { "issuer": issuer, "audience": "events" } } }), "enabled"),
        (json!({ "security": { "enabled": true, "oidc": { "issuer": issuer } } }), "audience"),
        (json!({ "security": { "oidc": { "consoleClientId": "console" } } }), "publicUrl"),
    ] {
        let refusal = template(&values).unwrap_err();
        let (_, faults) = refusal.split_once("schema").expect(&refusal);
        assert!(faults.contains(named), "{values}: {refusal}");
    }
}

#[test]
fn the_chart_has_a_service_for_each_broker_and_the_shipped_alerts() {
    let values = json!({
        "broker": { "replicas": 4 },
        "external": { "enabled": true, "domain": "events.example", "annotations": { "host": "{broker}.events.example" } },
        "monitoring": { "alerts": true, "labels": { "release": "prometheus" } },
    });
    let objects = objects(&template(&values).unwrap());
    let last = &objects[r#""Service" "anabranch-broker-3""#];
    assert_eq!(last["metadata"]["annotations"]["host"], "anabranch-broker-3.events.example");
    assert_eq!(last["spec"]["selector"]["statefulset.kubernetes.io/pod-name"], "anabranch-broker-3");
    let rule = &objects[r#""PrometheusRule" "anabranch""#];
    assert_eq!(rule["metadata"]["labels"]["release"], "prometheus");
    assert_eq!(rule["spec"]["groups"][0]["rules"][0]["alert"], "AnabranchClusterGone");
}

/// A namespace with the restricted profile, which the chart leaves to its user.
fn restricted(node: &SingleNode) -> Namespace<'_> {
    let cluster = node.namespace("events");
    cluster.kubectl("create namespace events").run();
    cluster.kubectl("label namespace events pod-security.kubernetes.io/enforce=restricted").run();
    cluster
}

async fn release(cluster: &Namespace<'_>, values: &Value, pods: usize) {
    cluster.helm(&format!("upgrade --install {CHART}")).feed(&values.to_string());
    until("the rollout", async || cluster.is_rolled_out(), |is_done| *is_done).await;
    cluster.ready(pods).await;
}

/// Asks the console for its login page, and each server for its metrics as the PodMonitor says to.
async fn serves_https(cluster: &Namespace<'_>, secrets: &Path) {
    let password = std::fs::read_to_string(secrets.join("anabranch-monitoring/password")).unwrap();
    cluster.exec("anabranch users --create monitoring").feed(&password);
    cluster
        .exec("anabranch acls --add --allow-principal User:monitoring --operation Describe --cluster")
        .run();
    let pods = cluster.list("pods");
    for (name, path, text) in [
        ("anabranch-console", "/login", "single sign-on"),
        ("anabranch-metadata", "/metrics", "anabranch_metadata_nodes 1"),
        ("anabranch-broker", "/metrics", r#"topic="orders""#),
        ("anabranch-coordinator", "/metrics", r#"group="billing""#),
    ] {
        let pod =
            pods.iter().find(|pod| pod["metadata"]["name"].as_str().unwrap().starts_with(name)).unwrap();
        let address = pod["status"]["podIP"].as_str().unwrap();
        let curl = format!(
            "curl --noproxy * -sS -m 10 --cacert {}/anabranch-http-tls/ca.crt --user monitoring:{password} \
             --connect-to ::{address}: --header Host:{address}:9080 https://anabranch:9080{path}",
            secrets.display()
        );
        until(name, async || cluster.node.inside(&curl).run(), |page| page.contains(text)).await;
    }
}

#[tokio::test]
async fn a_secured_release_with_a_bucket_grows_its_quorum_and_shrinks_it() {
    let node = SingleNode::start();
    let cluster = restricted(&node);
    let secrets = cluster.make_secrets();
    cluster.kubectl("create secret generic anabranch-oidc --from-literal client-secret=not-a-secret").run();
    let patch = |name, spec| json!({ "kind": "StatefulSet", "metadata": { "name": name }, "spec": spec });
    let directory = json!({ "spec": {
        "containers": [{ "name": "broker", "volumeMounts": [{ "name": "bucket", "mountPath": "/bucket" }] }],
        "volumes": [{ "name": "bucket", "persistentVolumeClaim": { "claimName": "bucket" } }],
    } });
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "bucket" },
        "spec": { "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } },
    });
    cluster.apply(&claim.to_string());
    let mut values = json!({
        "metadata": { "replicas": 1 }, "broker": { "replicas": 1 }, "coordinator": { "replicas": 1 },
        "registry": { "replicas": 1 },
        // No provider runs, and passwords work all the same.
        "security": { "enabled": true, "httpTls": { "enabled": true }, "oidc": {
            "issuer": "https://localhost:1", "audience": "events", "caSecret": "anabranch-tls", "consoleClientId": "console",
        } },
        "console": { "publicUrl": "https://console.example" },
        "bucket": { "url": "file:///bucket/events" },
        "patches": [
            patch("anabranch-metadata", json!({ "minReadySeconds": 5 })),
            patch("anabranch-broker", json!({ "minReadySeconds": 5, "template": directory })),
        ],
    });
    release(&cluster, &values, 6).await;
    cluster.passes_a_record();
    cluster.exec("anabranch cluster flush --timeout-ms 60000").run();
    serves_https(&cluster, &secrets).await;
    for (line, input) in registry_user(&secrets) {
        cluster.exec(line).feed(&input);
    }
    let admin = std::fs::read_to_string(secrets.join("anabranch-admin/password")).unwrap();
    let login = format!("--cacert {}/anabranch-tls/ca.crt --user admin:{admin}", secrets.display());
    cluster.registers_a_schema("https://anabranch-registry", &login).await;

    values["metadata"]["replicas"] = 3.into();
    release(&cluster, &values, 8).await;
    assert!(cluster.exec("anabranch cluster add-metadata 1 2").run().contains("0, 1, 2"));
    cluster.exec("anabranch cluster wait --timeout-ms 60000").run();

    cluster.exec("anabranch cluster remove-metadata 1 2").run();
    values["metadata"]["replicas"] = 1.into();
    release(&cluster, &values, 6).await;
    let read = cluster.exec("anabranch consume --topic orders --from-beginning --max-messages 1").run();
    assert_eq!(read, "apples\n");
}
