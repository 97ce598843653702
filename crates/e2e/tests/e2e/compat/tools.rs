//! Kafka's own command-line tools.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use anabranch_testkit::{Process, eventually, in_repository, within_deadline};
use tokio::io::AsyncWriteExt;
use tokio::process::Child;

use super::libraries::java;
use super::stage::Stage;
use crate::support::Target;

/// The command of a line such as `topics --list`, which starts with our CLI's name for the tool, if it has one.
pub(super) fn kafka_tool(stage: &Stage, line: &str) -> Command {
    let (tool, flags) = line.split_once(' ').unwrap();
    let class = match tool {
        "topics" => "TopicCommand",
        "produce" => "ConsoleProducer",
        "consume" => "consumer.ConsoleConsumer",
        "groups" => "consumer.group.ConsumerGroupCommand",
        "share-consume" => "consumer.ConsoleShareConsumer",
        "share-groups" => "consumer.group.ShareGroupCommand",
        "configs" => "ConfigCommand",
        "transactions" => "TransactionsCommand",
        "features" => "FeatureCommand",
        "metadata-quorum" => "MetadataQuorumCommand",
        "get-offsets" => "GetOffsetShell",
        "producer-perf-test" => "ProducerPerformance",
        "consumer-perf-test" => "ConsumerPerformance",
        _ => panic!("there is no tool {tool}"),
    };
    let mut command = java(in_repository("target/kafka/libs/*").to_str().unwrap());
    command.arg(format!("org.apache.kafka.tools.{class}"));
    command.args(["--bootstrap-server", &stage.target.bootstrap()]).args(flags.split_whitespace());
    command
}

#[derive(Debug)]
pub(super) struct Printed {
    pub(super) succeeded: bool,
    pub(super) stdout: String,
    pub(super) stderr: String,
}

pub(super) fn spawn(command: Command) -> Child {
    let mut command = tokio::process::Command::from(command);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

async fn type_in(child: &mut Child, input: &str) {
    child.stdin.as_mut().unwrap().write_all(input.as_bytes()).await.unwrap();
}

pub(super) async fn finish(child: Child) -> Printed {
    let output = within_deadline("a tool to end", child.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Printed { succeeded: output.status.success(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// Runs a command that must succeed, and returns its standard output.
pub(super) async fn run(command: Command, input: &str) -> String {
    let description = format!("{:?}", command.get_args());
    let mut child = spawn(command);
    type_in(&mut child, input).await;
    let printed = finish(child).await;
    // Some of Kafka's tools print an exception and still exit with 0.
    let threw = [&printed.stdout, &printed.stderr].iter().any(|text| text.contains("Exception"));
    assert!(printed.succeeded && !threw, "{description} failed:\n{}{}", printed.stdout, printed.stderr);
    printed.stdout
}

pub(super) async fn tool(stage: &Stage, line: &str) -> String {
    run(kafka_tool(stage, line), "").await
}

/// A column of the table that `groups` prints, in order of partition.
fn column(text: &str, title: &str) -> Vec<i64> {
    let mut rows = text.lines().skip_while(|line| !line.starts_with("GROUP")).map(str::split_whitespace);
    let titles: Vec<_> = rows.next().unwrap_or_else(|| panic!("there is no table in:\n{text}")).collect();
    let cell = |row: &[&str], title| {
        row[titles.iter().position(|each| *each == title).unwrap()].parse::<i64>().unwrap()
    };
    let rows = rows.map(Vec::from_iter).filter(|row| !row.is_empty());
    BTreeMap::from_iter(rows.map(|row| (cell(&row, "PARTITION"), cell(&row, title)))).into_values().collect()
}

fn payments(records: &[(u32, u32)]) -> String {
    records.iter().map(|(atm, id)| format!("{atm}:{{\"atmid\": {atm}, \"transid\": {id}}}\n")).collect()
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// A common tutorial, with its flags unchanged.
#[tokio::test]
async fn keys_lag_and_rewinding() {
    let stage = &Stage::on(Target::start(1).await);
    let Stage { topic, group, .. } = stage;
    let created =
        tool(stage, &format!("topics --create --topic {topic} --partitions 2 --replication-factor 1")).await;
    assert_eq!(created, format!("Created topic {topic}.\n"));
    assert!(tool(stage, "topics --list").await.lines().any(|name| name == topic));
    let described = tool(stage, &format!("topics --describe --topic {topic}")).await;
    assert!(described.contains("\tPartitionCount: 2\tReplicationFactor: 1\t"), "{described}");
    for partition in 0..2 {
        let line = format!("\tTopic: {topic}\tPartition: {partition}\tLeader: 1\tReplicas: 1\tIsr: 1\t");
        assert!(described.contains(&line), "{described}");
    }

    // Lines are sent as they are typed: they are read while the producer still runs.
    let mut producer = spawn(kafka_tool(stage, &format!("produce --topic {topic}")));
    type_in(&mut producer, "a\nb\nc\nd\ne\n").await;
    let read = tool(stage, &format!("consume --topic {topic} --from-beginning --max-messages 5")).await;
    assert_eq!(sorted(&read), ["a", "b", "c", "d", "e"]);
    assert!(finish(producer).await.succeeded);

    let keyed = format!("produce --topic {topic} --property parse.key=true --property key.separator=:");
    run(kafka_tool(stage, &keyed), &payments(&[(1, 102), (1, 103), (2, 202), (2, 203), (1, 104)])).await;
    let with_keys = "--property print.key=true --property key.separator=: --property print.partition=true";
    let all =
        tool(stage, &format!("consume --topic {topic} --from-beginning --max-messages 10 {with_keys}")).await;
    let of_key = |partition: &str, key: &str| -> String {
        let lines = all.split_inclusive('\n').filter_map(|line| line.strip_prefix(partition));
        lines.filter(|line| line.starts_with(key)).collect()
    };
    assert_eq!(of_key("Partition:1:", "1:"), payments(&[(1, 102), (1, 103), (1, 104)]));
    assert_eq!(of_key("Partition:0:", "2:"), payments(&[(2, 202), (2, 203)]));
    let keyless = of_key("Partition:0:", "null:") + &of_key("Partition:1:", "null:");
    assert_eq!(sorted(&keyless), ["null:a", "null:b", "null:c", "null:d", "null:e"]);

    // A new group starts at the end, and commits that although it reads nothing.
    let log = tempfile::NamedTempFile::new().unwrap();
    let reset = format!("groups --group {group} --topic {topic} --reset-offsets");
    let consume =
        format!("consume --topic {topic} --group {group} --command-property auto.commit.interval.ms=200");
    let mut member = Process::spawn(&mut kafka_tool(stage, &consume), log.path());
    eventually("its positions", async || stage.committed().await, |offsets| offsets.len() == 2).await;
    let refused = finish(spawn(kafka_tool(stage, &format!("{reset} --to-earliest --execute")))).await;
    assert!(format!("{refused:?}").contains("can only be reset if the group"), "{refused:?}");
    member.terminate().await;
    assert!(member.output().contains("Processed a total of 0 messages"), "{}", member.output());
    let describe = async || tool(stage, &format!("groups --describe --group {group}")).await;
    let table = describe().await;
    let mut ends = column(&table, "LOG-END-OFFSET");
    assert_eq!((column(&table, "CURRENT-OFFSET"), column(&table, "LAG")), (ends.clone(), vec![0, 0]));
    assert_eq!(ends.iter().sum::<i64>(), 10);

    run(kafka_tool(stage, &keyed), &payments(&[(1, 105), (2, 204)])).await;
    ends.iter_mut().for_each(|end| *end += 1);
    assert_eq!(column(&describe().await, "LAG"), [1, 1]);
    let read = async |count| {
        let values =
            tool(stage, &format!("consume --topic {topic} --group {group} --max-messages {count}")).await;
        assert_eq!(values.lines().count(), count);
        assert!(stage.committed().await.values().eq(&ends), "it left records unread");
        values
    };
    assert_eq!(
        sorted(&read(2).await),
        [r#"{"atmid": 1, "transid": 105}"#, r#"{"atmid": 2, "transid": 204}"#]
    );

    assert_eq!(column(&tool(stage, &format!("{reset} --to-earliest")).await, "NEW-OFFSET"), [0, 0]);
    assert!(stage.committed().await.values().eq(&ends), "a rehearsal changed the offsets");
    tool(stage, &format!("{reset} --to-earliest --execute")).await;
    read(12).await;
    tool(stage, &format!("{reset} --shift-by -2 --execute")).await;
    read(4).await;

    assert!(tool(stage, "groups --list").await.lines().any(|name| name == group));
    assert!(tool(stage, &format!("groups --delete --group {group}")).await.contains("was successful"));
    assert_eq!(stage.committed().await, [].into());
    tool(stage, &format!("topics --delete --topic {topic}")).await;
    stage.has_partitions(0).await;
}

#[tokio::test]
async fn configs_are_set_described_and_deleted() {
    let stage = &Stage::with_topic(1).await;
    let configs = async |flags| tool(stage, &format!("configs --topic {} {flags}", stage.topic)).await;
    configs("--alter --add-config retention.ms=3600000,cleanup.policy=[compact,delete]").await;
    let described = configs("--describe").await;
    for set in ["retention.ms=3600000", "cleanup.policy=compact,delete"] {
        let line = format!("  {set} sensitive=false synonyms={{DYNAMIC_TOPIC_CONFIG:{set}");
        assert!(described.contains(&line), "{described}");
    }
    assert_eq!(described.lines().count(), 3, "{described}");

    configs("--alter --delete-config retention.ms").await;
    let all = configs("--describe --all").await;
    assert!(
        all.contains("  retention.ms=604800000 ") && all.contains("  cleanup.policy=compact,delete "),
        "{all}"
    );
    let broker = tool(stage, "configs --describe --all --entity-type brokers --entity-name 1").await;
    assert!(broker.contains("  num.partitions=1 "), "{broker}");

    let unknown = format!("configs --topic {} --alter --add-config no.such.config=1", stage.topic);
    let refused = finish(spawn(kafka_tool(stage, &unknown))).await;
    assert!(!refused.succeeded && format!("{refused:?}").contains("no.such.config"), "{refused:?}");
}

#[tokio::test]
async fn the_perf_tests_move_every_record_and_get_offsets_finds_them() {
    let stage = &Stage::with_topic(1).await;
    let topic = &stage.topic;
    let load = format!("--topic {topic} --num-records 20000");
    let produced = tool(stage, &format!("producer-perf-test {load} --record-size 100 --throughput -1")).await;
    assert!(produced.lines().last().unwrap().starts_with("20000 records sent"), "{produced}");
    let consumed = tool(stage, &format!("consumer-perf-test {load} --timeout 60000")).await;
    let [titles, values] =
        consumed.lines().map(|line| line.split(", ")).collect::<Vec<_>>().try_into().unwrap();
    assert!(titles.zip(values).any(|cell| cell == ("data.consumed.in.nMsg", "20000")), "{consumed}");

    for (time, offset) in [("earliest", 0), ("latest", 20000), ("1000", 0)] {
        let found = tool(stage, &format!("get-offsets --topic {topic} --time {time}")).await;
        assert_eq!(found, format!("{topic}:0:{offset}\n"));
    }
}

#[tokio::test]
async fn the_tools_for_group_and_broker_configs_features_and_the_quorum_run() {
    let stage = &Stage::with_topic(1).await;
    let group = format!("--entity-type groups --entity-name {}", stage.group);
    for (entity, config, listing) in [
        (&*group, "consumer.session.timeout.ms=50000", "--entity-type groups"),
        ("--entity-type brokers --entity-name 1", "log.cleaner.threads=2", "--entity-type brokers"),
    ] {
        tool(stage, &format!("configs --alter {entity} --add-config {config}")).await;
        let describe = async || tool(stage, &format!("configs --describe {listing}")).await;
        eventually("the config", describe, |described| described.contains(&format!("  {config} "))).await;
    }
    let features = tool(stage, "features describe").await;
    assert!(
        features.contains("Feature: metadata.version") && features.contains("FinalizedVersionLevel: 4."),
        "{features}"
    );
    let status = tool(stage, "metadata-quorum describe --status").await;
    assert!(status.lines().any(|line| line.split_whitespace().eq(["LeaderId:", "1"])), "{status}");
    assert!(tool(stage, "metadata-quorum describe --replication").await.contains("Leader"));
}

#[tokio::test]
async fn kafkas_formatter_reads_commits_from_the_offsets_topic() {
    let stage = &Stage::on(Target::anabranch(1).await).create_topic(1).await;
    let Stage { topic, group, .. } = stage;
    run(kafka_tool(stage, &format!("produce --topic {topic}")), "a\nb\nc\n").await;
    tool(stage, &format!("consume --topic {topic} --group {group} --from-beginning --max-messages 3")).await;
    let formatter = "--formatter org.apache.kafka.tools.consumer.OffsetsMessageFormatter";
    let printed = tool(
        stage,
        &format!("consume --topic __consumer_offsets --from-beginning --max-messages 1 {formatter}"),
    )
    .await;
    let commit: serde_json::Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(commit["key"]["data"], serde_json::json!({ "group": group, "topic": topic, "partition": 0 }));
    assert!(commit["value"]["data"]["offset"].as_i64().is_some_and(|offset| offset <= 3), "{printed}");
}
