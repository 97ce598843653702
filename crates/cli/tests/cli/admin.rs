//! `anabranch topics` and `anabranch configs`.

use anabranch_testkit::{Node, eventually};
use serde_json::json;

use crate::harness::Cli;

#[tokio::test]
async fn topics_are_created_grown_trimmed_and_deleted() {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic log-a --config retention.ms=86400000").await;
    cli.ok("topics --create --topic log-b").await;
    cli.run("topics --create --topic log-b").await.fails_with(&["log-b", "already exists"]);
    assert_eq!(cli.ok("topics --create --topic log-b --if-not-exists").await, "");
    cli.run("topics --create --topic no/slash").await.fails_with(&["no/slash"]);
    cli.run("topics --create --topic wide --replication-factor 3").await.fails_with(&["3"]);

    let overridden = cli.ok("topics --describe --topics-with-overrides --exclude-internal").await;
    assert!(
        overridden.lines().count() == 1 && overridden.ends_with("Configs: retention.ms=86400000\n"),
        "{overridden}"
    );

    cli.produce("a\nb\nc\n", "--topic log-a").await;
    let trimmed = cli.ok("topics --delete-records --topic log-a --partition 0 --before-offset 2").await;
    assert_eq!(trimmed, "partition: log-a-0\tlow_watermark: 2\n");
    assert_eq!(cli.read_all("--topic log-a").await.stdout(), "c\n");

    cli.ok("topics --alter --topic log-.* --partitions 3").await;
    let described = cli.run("topics --describe --topic log-a,log-b --output json").await.json();
    assert_eq!([&described[0]["partition_count"], &described[1]["partition_count"]], [3, 3]);
    cli.run("topics --alter --topic log-a --partitions 2").await.fails_with(&["log-a", "3"]);

    let deleted = cli.run("topics --delete --topic log-.* --output json").await.json();
    assert_eq!(deleted, json!({ "deleted": ["log-a", "log-b"] }));
    for action in ["--describe", "--delete", "--alter --partitions 9"] {
        cli.run(&format!("topics {action} --topic log-a")).await.fails_with(&["'log-a' does not exist"]);
        assert_eq!(cli.ok(&format!("topics {action} --topic log-a --if-exists")).await, "");
    }
}

#[tokio::test]
async fn the_filters_find_the_partitions_of_a_broker_that_is_down() {
    let mut cli = Cli::start_with(|builder| builder.brokers(2)).await;
    cli.ok("topics --create --topic t --partitions 2 --replication-factor 1").await;
    assert_eq!(cli.ok("topics --describe --unavailable-partitions --under-replicated-partitions").await, "");
    assert_eq!(cli.ok("topics --describe --topic t --at-min-isr-partitions").await.lines().count(), 2);

    cli.cluster.process(Node::Broker(2)).terminate().await;
    let unavailable = async || cli.ok("topics --describe --topic t --unavailable-partitions").await;
    let text = eventually("a partition without a leader", unavailable, |text| !text.is_empty()).await;
    assert!(text.lines().count() == 1 && text.contains("\tLeader: none\tReplicas: 2\t"), "{text}");
}

#[tokio::test]
async fn configs_are_set_shown_and_deleted() {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic t").await;
    let set = "configs --alter --entity-type topics --entity-name t --add-config cleanup.policy=[compact,delete],segment.ms=5000";
    assert_eq!(cli.ok(set).await, "Completed updating config for topic t.\n");
    cli.save("more", "\u{feff}retention.ms = 1000 \r\n\r\n");
    cli.ok("configs --alter --topic t --add-config-file more --delete-config segment.ms,cleanup.policy")
        .await;
    assert_eq!(
        cli.ok("configs --describe --topic t").await,
        "Dynamic configs for topic t are:\n  retention.ms=1000 sensitive=false \
         synonyms={DYNAMIC_TOPIC_CONFIG:retention.ms=1000, DEFAULT_CONFIG:log.retention.ms=604800000}\n"
    );
    assert!(cli.ok("configs --describe --topic t --all").await.contains("\n  cleanup.policy=delete "));
    cli.run("configs --alter --topic t --add-config retention.ms=soon")
        .await
        .fails_with(&["retention.ms", "soon"]);
    cli.run("configs --alter --topic t --add-config colour=red").await.fails_with(&["colour"]);
    cli.run("configs --describe --topic typo").await.fails_with(&["typo"]);

    cli.ok("configs --alter --entity-type brokers --entity-default --add-config num.partitions=4").await;
    let settings = cli.run("configs --describe --broker-defaults --output json").await.json();
    assert_eq!(settings[0]["configs"][0]["value"], "4");
    cli.ok("topics --create --topic wide").await;
    assert!(cli.ok("topics --describe --topic wide").await.contains("PartitionCount: 4"));
}

#[tokio::test]
async fn groups_and_brokers_have_configs_of_their_own() {
    let cli = Cli::start().await;
    let set = "configs --alter --group billing --add-config consumer.session.timeout.ms=50000";
    assert_eq!(cli.ok(set).await, "Completed updating config for group billing.\n");
    assert_eq!(
        cli.ok("configs --describe --entity-type groups --entity-name billing").await,
        "Dynamic configs for group billing are:\n  consumer.session.timeout.ms=50000 sensitive=false \
         synonyms={DYNAMIC_GROUP_CONFIG:consumer.session.timeout.ms=50000, \
         DEFAULT_CONFIG:group.consumer.session.timeout.ms=45000}\n"
    );
    let all = cli.ok("configs --describe --group billing --all").await;
    assert!(all.contains("\n  consumer.heartbeat.interval.ms=5000 "), "{all}");
    cli.run("configs --alter --group billing --add-config retention.ms=1")
        .await
        .fails_with(&["group config"]);

    cli.ok("configs --alter --entity-type brokers --entity-name 1 --add-config log.retention.hours=2").await;
    let own = cli.ok("configs --describe --broker 1").await;
    assert!(
        own.contains("\n  log.retention.ms=7200000 ") && own.contains("\n  log.retention.hours=2 "),
        "{own}"
    );
    cli.run("configs --describe --broker 9").await.fails_with(&["no broker 9"]);
}
