//! `kafka-share-groups.sh` and `kafka-console-share-consumer.sh`.

use std::collections::BTreeMap;

use anabranch_testkit::eventually;

use super::member::Kind;
use super::{Queue, attempts, first_attempts, work};
use crate::compat::libraries::Client;
use crate::compat::stage::Stage;
use crate::compat::tools::{finish, kafka_tool, spawn, tool};

/// The rows of the table that `share-groups` prints for these flags, each by its columns' titles.
async fn table(stage: &Stage, flags: &str) -> Vec<BTreeMap<String, String>> {
    let text = tool(stage, &format!("share-groups {flags}")).await;
    // Of the titles and cells that hold a space, only a coordinator's id follows one.
    let cells = |line: &str| {
        Vec::from_iter(line.split_whitespace().filter(|cell| !cell.starts_with('(')).map(String::from))
    };
    let mut lines =
        text.lines().skip_while(|line| !line.starts_with("GROUP") && !line.starts_with("TOPIC")).map(cells);
    let titles = lines.next().unwrap_or_default();
    lines.filter(|row| !row.is_empty()).map(|row| titles.iter().cloned().zip(row).collect()).collect()
}

/// All that the tool prints, whether or not it succeeds.
async fn said(stage: &Stage, flags: &str) -> String {
    let printed = finish(spawn(kafka_tool(stage, &format!("share-groups {flags}")))).await;
    printed.stdout + &printed.stderr
}

async fn has_lag(stage: &Stage, lag: &str) {
    let offsets = async || table(stage, &format!("--describe --offsets --group {}", stage.group)).await;
    let rows = eventually("the lag", offsets, |rows| rows.len() == 1 && rows[0]["LAG"] == lag).await;
    assert_eq!([&rows[0]["TOPIC"], &rows[0]["PARTITION"]], [&stage.topic, "0"]);
}

#[tokio::test]
async fn a_group_with_members_is_described_and_not_changed() {
    let queue = Queue::start(Client::java4(), &[]).await;
    let stage @ Stage { topic, group, .. } = &queue.stage;
    queue.send_numbers(0..3).await;
    let member = queue.join_with(&["client.id=worker"]).await;
    work(&[&member], 3, |_| Kind::Accept).await;
    queue.send_numbers(3..5).await;
    has_lag(stage, "2").await;

    assert!(tool(stage, "share-groups --list").await.lines().any(|name| name == group));
    assert!(!tool(stage, "groups --list").await.lines().any(|name| name == group));
    let stable = table(stage, "--list --state stable").await;
    assert!(stable.iter().any(|row| row["GROUP"] == *group && row["STATE"] == "Stable"), "{stable:?}");
    let state = table(stage, &format!("--describe --state --group {group}")).await;
    assert_eq!([&state[0]["STATE"], &state[0]["#MEMBERS"]], ["Stable", "1"]);
    let members = table(stage, &format!("--describe --members --group {group}")).await;
    assert_eq!(members.len(), 1);
    assert_eq!([&members[0]["CLIENT-ID"], &members[0]["ASSIGNMENT"]], ["worker", &format!("{topic}:0")]);

    for change in [
        format!("--reset-offsets --topic {topic} --to-earliest --execute"),
        format!("--delete-offsets --topic {topic}"),
        "--delete".to_owned(),
    ] {
        let refusal = said(stage, &format!("{change} --group {group}")).await;
        let gives_the_cause =
            ["not empty", "has a member"].iter().any(|cause| refusal.to_lowercase().contains(cause));
        assert!(gives_the_cause, "`{change}` printed: {refusal}");
    }
}

#[tokio::test]
async fn an_empty_group_is_rewound_and_deleted() {
    let queue = Queue::start(Client::java4(), &[]).await;
    let stage @ Stage { topic, group, .. } = &queue.stage;
    let accept_all = async || {
        let member = queue.join().await;
        assert_eq!(attempts(&work(&[&member], 3, |_| Kind::Accept).await), first_attempts(0..3));
        member.close().await;
        has_lag(stage, "0").await;
    };
    queue.send_numbers(0..3).await;
    accept_all().await;

    let reset =
        table(stage, &format!("--reset-offsets --group {group} --topic {topic} --to-earliest --execute"))
            .await;
    assert_eq!(reset[0]["NEW-OFFSET"], "0");
    has_lag(stage, "3").await;
    accept_all().await;

    let deleted = table(stage, &format!("--delete-offsets --group {group} --topic {topic}")).await;
    assert_eq!([&deleted[0]["TOPIC"], &deleted[0]["STATUS"]], [topic, "Successful"]);
    assert_eq!(table(stage, &format!("--describe --offsets --group {group}")).await, []);
    accept_all().await;

    let deleted = tool(stage, &format!("share-groups --delete --group {group}")).await;
    assert!(deleted.contains("was successful"), "{deleted}");
    assert!(!tool(stage, "share-groups --list").await.lines().any(|name| name == group));
}

#[tokio::test]
async fn the_console_consumer_releases_and_accepts() {
    let queue = Queue::start(Client::java4(), &[]).await;
    let stage @ Stage { topic, group, .. } = &queue.stage;
    queue.send_numbers([7]).await;
    let consume = format!(
        "share-consume --topic {topic} --group {group} --max-messages 1 --formatter-property print.delivery=true"
    );
    assert_eq!(tool(stage, &format!("{consume} --release")).await, "Delivery:1\t7\n");
    assert_eq!(tool(stage, &consume).await, "Delivery:2\t7\n");
    queue.is_drained(&[&queue.join().await]).await;
}
