//! Our CLI and Kafka's tools print the same for the same cluster.

use std::collections::BTreeSet;
use std::process::Command;

use super::driver::EARLIEST;
use super::libraries::Client;
use super::record::Record;
use super::stage::Stage;
use super::tools::{kafka_tool, run};
use crate::support::{Target, binary};

fn ours(stage: &Stage, line: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(line.split_whitespace()).args(["--bootstrap-server", &stage.target.bootstrap()]);
    command
}

/// Runs each line with both programs, and compares what `view` makes of their output.
async fn compare<T: PartialEq>(stage: &Stage, lines: &[String], view: impl Fn(&str) -> T) {
    let mut differences = String::new();
    for line in lines {
        let theirs = run(kafka_tool(stage, line), "").await;
        let ours = run(ours(stage, line), "").await;
        assert!(!theirs.is_empty(), "`{line}` printed nothing");
        if view(&theirs) != view(&ours) {
            differences += &format!("=== {line}\n--- Kafka's\n{theirs}--- ours\n{ours}");
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

/// The cells of each line, whatever the padding and the order of lines, without our totals and our last column.
fn rows(text: &str) -> Vec<Vec<String>> {
    let rows = text.lines().map(|line| line.split_whitespace().map(str::to_owned).collect::<Vec<_>>());
    let mut rows: Vec<_> = rows.filter(|row| row.first().is_some_and(|first| first != "Total:")).collect();
    if text.contains("LAG-SECONDS") {
        rows.iter_mut().for_each(|row| drop(row.pop()));
    }
    rows.sort();
    rows
}

/// Kafka's tool describes topics, and lists each one's configs, in the order of a hash table.
fn with_configs_sorted(text: &str) -> Vec<(String, BTreeSet<String>)> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_by_key(|line| line.trim_start().strip_prefix("Topic: ")?.split('\t').next());
    let parts = lines.into_iter().map(|line| line.split_once("\tConfigs: ").unwrap_or((line, "")));
    parts
        .map(|(start, configs)| (start.to_owned(), configs.split(',').map(str::to_owned).collect()))
        .collect()
}

#[tokio::test]
async fn for_topics_and_configs() {
    let stage = &Stage::on(Target::anabranch(3).await).create_topic(3).await;
    let topic = &stage.topic;
    let create = "topics --create --topic tuned --replication-factor 1 --config retention.ms=5000 --config cleanup.policy=compact";
    run(kafka_tool(stage, create), "").await;
    let lines = [
        "topics --list".to_owned(),
        "topics --describe --exclude-internal".to_owned(),
        "topics --describe --topics-with-overrides --topic tuned".to_owned(),
        format!(
            "configs --alter --topic {topic} --add-config max.message.bytes=2000,cleanup.policy=[compact,delete]"
        ),
        "configs --alter --broker-defaults --add-config log.retention.ms=7200000".to_owned(),
        "configs --describe --broker-defaults".to_owned(),
        format!("configs --describe --entity-type topics --entity-name {topic}"),
        "configs --describe --all --topic tuned".to_owned(),
        format!("topics --describe --topic {topic}"),
    ];
    compare(stage, &lines, with_configs_sorted).await;
}

#[tokio::test]
async fn for_records() {
    let stage = &Stage::on(Target::anabranch(1).await).create_topic(1).await;
    let topic = &stage.topic;
    let input = "a:1,a:2,b:NULL\tkey\tvalue\twith a tab\nNULL\tNULL\tzoë\nempty:\t\t\nh:v\tkey\tNULL\n";
    let parsing = ["parse.key=true", "parse.headers=true", "null.marker=NULL"].join(" --reader-property ");
    let produce = format!("produce --topic {topic} --reader-property {parsing}");
    run(kafka_tool(stage, &produce), input).await;
    run(ours(stage, &produce), input).await;

    let consume = |properties: &[&str]| {
        let properties: String =
            properties.iter().map(|pair| format!(" --formatter-property {pair}")).collect();
        format!("consume --topic {topic} --partition 0 --offset earliest --max-messages 8{properties}")
    };
    // Not print.epoch: Kafka's console consumer drops the epoch before it formats a record, whatever the server.
    let fields =
        ["timestamp", "partition", "offset", "headers", "key"].map(|field| format!("print.{field}=true"));
    let separators =
        ["key.separator=|", "headers.separator=;", "null.literal=-", "print.key=true", "print.headers=true"];
    let lines = [consume(&[]), consume(&fields.each_ref().map(String::as_str)), consume(&separators)];
    compare(stage, &lines, str::to_owned).await;

    let both = run(ours(stage, &consume(&separators)), "").await;
    let both: Vec<_> = both.lines().collect();
    assert_eq!(both[..4], both[4..], "the two producers read their input differently");
}

async fn for_groups(client: Client) {
    let stage = &Stage::on(Target::anabranch(1).await).create_topic(3).await;
    let driver = stage.driver(client);
    let Stage { topic, group, .. } = stage;
    let join = async || driver.subscribe(topic, group, &[EARLIEST]).await;
    let members = [&join().await, &join().await];
    stage.stable(group, &members, &[2, 1]).await;
    let producer = driver.producer(&[]).await;
    producer.send(topic, &Record::numbered(0..8, 3)).await;
    stage.has_committed(&[3, 3, 2]).await;
    let describe = |flags| format!("groups --describe --group {group} {flags}");
    let live =
        ["groups --list --state --type".to_owned(), describe(""), describe("--members"), describe("--state")];
    compare(stage, &live, rows).await;

    for member in members {
        member.close().await;
    }
    producer.send(topic, &Record::numbered(8..10, 3)).await;
    let reset = format!("groups --reset-offsets --group {group} --topic {topic} --shift-by -1 --dry-run");
    compare(stage, &["groups --list".to_owned(), describe(""), describe("--state"), reset], rows).await;
}

cases! {
    for_groups: franz_go franz_go_kip848;
}
