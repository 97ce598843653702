//! Readiness, metrics and logs, and what the shipped dashboard and alerts expect of them.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use anabranch_client::{ConfigChange, ConfigScope, NewTopic, OffsetReset, Promotion, ResetTarget, Selection};
use anabranch_testkit::wire::requests::text;
use anabranch_testkit::{
    Authority, Cluster, Cut, Held, Issued, Node, Party, Wire, eventually, http_get, in_repository,
};
use kafka_protocol::messages::AlterShareGroupOffsetsRequest;
use kafka_protocol::messages::alter_share_group_offsets_request::AlterShareGroupOffsetsRequestTopic;

use crate::lanes::crowd::{configure, settled};
use crate::mirrors::MIRROR;
use crate::servers::dev;
use crate::support::binary;
use crate::support::*;

pub(crate) async fn readiness(cluster: &Cluster, node: Node) -> String {
    let answer = http_get(&cluster.http_address(node), "/readyz").await;
    answer.split_once("\r\n\r\n").unwrap().1.trim().to_owned()
}

pub(crate) async fn becomes_ready(cluster: &Cluster, node: Node) {
    eventually("readiness", async || readiness(cluster, node).await, |answer| answer == "ready").await;
}

/// The sum of the samples whose name and labels begin with `series`, over all of `nodes`.
pub(crate) async fn total(cluster: &Cluster, nodes: &[Node], series: &str) -> f64 {
    let mut sum = 0.0;
    for node in nodes {
        let metrics = cluster.metrics(*node).await;
        let samples =
            metrics.lines().filter_map(|line| line.strip_prefix("anabranch_")?.strip_prefix(series));
        sum += samples.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>();
    }
    sum
}

fn run(arguments: &[&str], variable: (&str, &str)) -> (Option<i32>, String) {
    let Output { status, stdout, stderr } =
        Command::new(binary()).args(arguments).env(variable.0, variable.1).output().unwrap();
    (status.code(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[tokio::test]
async fn a_restarted_broker_is_not_ready_until_it_has_caught_up() {
    let (mut cluster, client) = start_with(cluster().brokers(3).proxied(1).serving_http(), topic(3)).await;
    let late = Node::Broker(3);
    let others = [Node::Broker(1), Node::Broker(2)];
    cluster.kill(late);
    send(&client, 0..30, 3).await;
    cluster
        .network()
        .cut(others.into_iter().flat_map(|one| Cut::both_ways(Party::Node(late), Party::Node(one))));
    cluster.restart(late).await;

    let probe = |cluster: &Cluster| run(&["probe"], ("ANABRANCH_HTTP_LISTEN", &cluster.http_address(late)));
    let (code, said) = probe(&cluster);
    assert!(code == Some(1) && said.contains("broker 3 is catching up on"), "{said}");
    assert_eq!(total(&cluster, &[late], "ready ").await, 0.0);
    assert!(total(&cluster, &others, "under_replicated_partitions").await >= 3.0);

    cluster.network().heal(Held::ArriveLate);
    becomes_ready(&cluster, late).await;
    assert_eq!(probe(&cluster), (Some(0), "ready\n".to_owned()));
    let lacking = async || total(&cluster, &others, "under_replicated_partitions").await;
    eventually("every replica", lacking, |count| *count == 0.0).await;
}

#[tokio::test]
async fn a_broker_that_starts_alone_is_ready_although_partitions_are_offline() {
    let (mut cluster, client) = start_with(cluster().brokers(3).serving_http(), topic(3)).await;
    send(&client, 0..3, 3).await;
    for id in 1..=3 {
        assert!(cluster.process(Node::Broker(id)).terminate().await.success());
    }
    cluster.restart(Node::Broker(1)).await;
    becomes_ready(&cluster, Node::Broker(1)).await;
    assert!(total(&cluster, &[Node::Metadata(1)], "offline_partitions").await >= 3.0);
    assert_eq!(total(&cluster, &[Node::Metadata(1)], "down_brokers").await, 2.0);
}

#[tokio::test]
async fn a_metadata_node_is_ready_once_it_follows_a_leader_with_a_majority() {
    let mut cluster = cluster().metadata_nodes(3).serving_http().prepare();
    let nodes = [1, 2, 3].map(Node::Metadata);
    cluster.restart(nodes[0]).await;
    assert!(readiness(&cluster, nodes[0]).await.contains("not a voting member"));
    for node in &nodes[1..] {
        cluster.restart(*node).await;
    }
    for node in &nodes {
        becomes_ready(&cluster, *node).await;
    }
    eventually("one leader", async || total(&cluster, &nodes, "metadata_leader").await, |sum| *sum == 1.0)
        .await;

    nodes.iter().for_each(|node| cluster.kill(*node));
    for node in &nodes {
        cluster.restart(*node).await;
        assert!(readiness(&cluster, *node).await.contains("no leader"), "{node:?}");
        cluster.kill(*node);
    }
    cluster.restart(nodes[0]).await;
    cluster.restart(nodes[1]).await;
    becomes_ready(&cluster, nodes[0]).await;
}

#[tokio::test]
async fn traffic_is_counted_and_a_backlog_is_measured_against_retention() {
    let (cluster, client) = start_with(cluster().serving_http(), topic(1)).await;
    let broker = [Node::Broker(1)];
    let coordinator = [Node::Coordinator(1)];
    send(&client, 0..100, 1).await;
    read_all(&client, TOPIC).await;
    let of_topic = async |name| total(&cluster, &broker, &format!("{name}_total{{topic=\"orders\"}}")).await;
    assert_eq!(of_topic("produced_records").await, 100.0);
    let bytes = of_topic("produced_bytes").await;
    assert_eq!(of_topic("consumed_bytes").await, bytes);
    assert_eq!(total(&cluster, &broker, r#"topic_size_bytes{broker="1",topic="orders"}"#).await, bytes);

    let reset = OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Offset(20));
    client.reset_offsets(reset).await.unwrap();
    assert!(!cluster.metrics(coordinator[0]).await.contains("group_retention_ratio{"));
    let limit =
        ConfigChange::new(ConfigScope::Topic(TOPIC.into())).set("retention.bytes", (2.0 * bytes).to_string());
    client.alter_configs(limit).await.unwrap();
    assert!((total(&cluster, &coordinator, "group_retention_ratio").await - 0.4).abs() < 1e-9);
    client.delete_records(TOPIC, 0, 50).await.unwrap();
    assert_eq!(total(&cluster, &coordinator, "group_retention_ratio").await, 1.0);
}

fn names_in(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("anabranch_") && *word != "anabranch_").map(str::to_owned).collect()
}

#[tokio::test]
async fn every_metric_that_is_shipped_or_documented_exists_and_every_one_is_documented() {
    let authority = Authority::new("services");
    let Issued { certificate, key, .. } = authority.issue_for("service", &[]);
    let tls = [
        "--internal-tls-cert",
        &certificate,
        "--internal-tls-key",
        &key,
        "--internal-tls-ca",
        &authority.certificate,
    ];
    let (cluster, client) =
        start_with(cluster().serving_http().service_flags(&tls), NewTopic::new(TOPIC)).await;
    send(&client, 0..3, 1).await;
    drain(from_start(&client, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap()).await;
    configure(&client, "lanes", "2").await;
    let _member = Member::join(in_group(&client, "g")).await;
    settled(&client, 1, 2 * client.describe_topic(TOPIC).await.unwrap().partitions.len()).await;
    let from_zero = AlterShareGroupOffsetsRequestTopic::default().with_topic_name(text(TOPIC).into());
    let queue = AlterShareGroupOffsetsRequest::default().with_group_id(text("queue").into());
    let queue = queue.with_topics(vec![from_zero.with_partitions(vec![Default::default()])]);
    Wire::connect(&cluster.bootstrap()).await.call(0, &queue).await;
    let tiny =
        ConfigChange::new(ConfigScope::Topic(TOPIC.into())).set("message.timestamp.before.max.ms", "1000");
    client.alter_configs(tiny).await.unwrap();
    let producer = producer(&client);
    let old = anabranch_producer::Record::new(TOPIC).timestamp_ms(1);
    producer.send(old).await.unwrap().await.unwrap_err();

    let source = crate::support::cluster().start().await;
    for name in ["copied", "promoted"] {
        source.client().await.create_topic(NewTopic::new(name)).await.unwrap();
    }
    crate::mirrors::mirror(&client, source.bootstrap(), "copied|promoted").await;
    crate::mirrors::promote(&client, Promotion::of(MIRROR).topics("promoted").force(true)).await;
    let metrics = async || cluster.metrics(Node::Broker(1)).await;
    eventually("a look at the source", metrics, |text| text.contains("\nanabranch_mirror_late_records"))
        .await;

    let bucket = tempfile::tempdir().unwrap();
    let url = format!("file://{}", bucket.path().display());
    crate::bucket::set(&client, ConfigScope::Cluster, "remote.storage.url", &url).await.unwrap();

    let mut scraped = String::new();
    for node in cluster.nodes() {
        scraped += &cluster.metrics(node).await;
    }
    let sampled =
        names_in(&String::from_iter(scraped.split_inclusive('\n').filter(|line| !line.starts_with('#'))));
    let read = |path| std::fs::read_to_string(in_repository(path)).unwrap();
    for path in [
        "deploy/monitoring/alerts.yml",
        "deploy/monitoring/dashboard.json",
        "deploy/kubernetes/components/keda/scaled-object.yaml",
    ] {
        let named = names_in(&read(path));
        assert!(!named.is_empty() && named.is_subset(&sampled), "{path}: {:?}", named.difference(&sampled));
    }

    let manual = read("docs/operate/monitoring.md");
    let family = |name: &String| {
        let mut ends = ["_bucket", "_sum", "_count"].into_iter().filter_map(|end| name.strip_suffix(end));
        ends.next().unwrap_or(name).to_owned()
    };
    let families = |names: &BTreeSet<String>| names.iter().map(family).collect::<BTreeSet<_>>();
    let documented = families(&names_in(&manual));
    let sampled = families(&sampled);
    assert_eq!(Vec::from_iter(documented.symmetric_difference(&sampled)), [""; 0]);
    for alert in read("deploy/monitoring/alerts.yml").lines().filter_map(|line| line.split_once("- alert: "))
    {
        assert!(manual.contains(&format!("\n### {}\n", alert.1)), "{} has no runbook", alert.1);
    }
}

#[tokio::test]
async fn a_json_log_has_nothing_but_objects_from_the_ready_line_to_a_fatal_error() {
    let dir = tempfile::tempdir().unwrap();
    let flags = ["--log-format", "json", "--log-level", "info", "--brokers", "2"];
    let mut running = dev(dir.path(), &flags);
    let ready = running.wait_for_line("is ready").await;
    let http = ready.split(' ').find_map(|field| field.strip_prefix("http=")).unwrap();
    // Two brokers share the process, and Prometheus refuses a metric that is declared twice.
    let metrics = http_get(http, "/metrics").await;
    assert_eq!(metrics.matches("# TYPE anabranch_replicas ").count(), 1, "{metrics}");
    assert_eq!(metrics.matches("\nanabranch_replicas{").count(), 2, "{metrics}");

    let mut refused = dev(dir.path(), &flags);
    assert_eq!(refused.wait().await.code(), Some(1));
    assert!(refused.output().contains("in use by another process") && running.terminate().await.success());
    for line in (running.output() + &refused.output()).lines() {
        let entry: serde_json::Value = serde_json::from_str(line).expect(line);
        assert!(["timestamp", "level", "message"].iter().all(|field| entry[field].is_string()), "{line}");
    }
}

#[test]
fn a_bad_variable_is_named_with_the_values_that_it_may_have() {
    for (command, name, value, allowed) in [
        ("dev", "ANABRANCH_LOG_FORMAT", "xml", "text, json"),
        ("dev", "ANABRANCH_BROKERS", "0", "1..=100"),
        ("dev", "ANABRANCH_EPHEMERAL", "yes", "true, false"),
        ("broker", "ANABRANCH_ID", "-1", "a whole number from 0"),
        ("coordinator", "ANABRANCH_METADATA", "nowhere", "HOST:PORT"),
    ] {
        let (code, said) = run(&[command], (name, value));
        assert!(
            code == Some(2) && said.starts_with(&format!("error: {name}: ")) && said.contains(allowed),
            "{said}"
        );
    }
    let (_, said) = run(&["dev", "--brokers", "0"], ("ANABRANCH_BROKERS", "1"));
    assert!(said.contains("--brokers") && !said.contains("ANABRANCH_BROKERS"), "{said}");
    let (_, said) = run(
        &[
            "dev",
            "--ephemeral",
            "--listen",
            "127.0.0.1:0",
            "--advertise",
            "x=localhost:1",
            "--http-listen",
            "127.0.0.1:0",
        ],
        ("ANABRANCH_LOGLEVEL", "debug"),
    );
    assert!(said.contains("did you mean ANABRANCH_LOG_LEVEL?"), "{said}");
}
