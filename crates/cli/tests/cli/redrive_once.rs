//! `anabranch redrive` sends each letter once, whatever is refused and wherever a run ends.

use anabranch_api::message;
use anabranch_api::v1::{CommitOffsetsRequest, CommittedOffset};
use anabranch_client::{GroupOffsets, OffsetSpec};
use anabranch_consumer::{Consumer, Isolation, StartFrom};
use anabranch_testkit::{eventually, within_deadline};

use crate::harness::Cli;
use crate::redrive::{letter, start, write};

/// Letter `n` has the value `n`, and goes to partition `n % 2` of `orders`. Those in `keyless` have no key.
async fn write_numbers(cli: &Cli, count: usize, keyless: &[usize]) {
    let values = Vec::from_iter((0..count).map(|number| number.to_string()));
    let letters = values.iter().enumerate().map(|(number, value)| {
        let letter = letter("orders", number as i32 % 2, value);
        if keyless.contains(&number) { letter } else { letter.key(value) }
    });
    write(cli, letters).await;
}

/// What each partition of `orders` holds, committed or not.
async fn stored(cli: &Cli) -> [Vec<usize>; 2] {
    let builder = Consumer::builder(&cli.cluster.client().await).isolation(Isolation::ReadUncommitted);
    let builder = builder.start_from(StartFrom::Earliest).stop_at_end(true);
    let mut consumer = builder.assign_topic("orders").await.unwrap();
    let mut partitions = [Vec::new(), Vec::new()];
    while let Some(record) = within_deadline("a record", consumer.recv()).await.unwrap() {
        let number = str::from_utf8(record.value().unwrap()).unwrap().parse().unwrap();
        partitions[record.partition() as usize].push(number);
    }
    partitions
}

fn each_once_in_order(count: usize, left_out: &[usize]) -> [Vec<usize>; 2] {
    [0, 1].map(|first| (first..count).step_by(2).filter(|number| !left_out.contains(number)).collect())
}

/// Puts the group back to offset 0 with these marks, as a run leaves it that is killed between its two commits.
async fn leave_unconfirmed(cli: &Cli, producer_id: i64, hours_ago: i64, marks: &str) {
    let began_ms = jiff::Timestamp::now().as_millisecond() - hours_ago * 3_600_000;
    let metadata = format!("redrive/1 {producer_id} {began_ms} 0 {marks}");
    let offsets = vec![message!(CommittedOffset { topic: "dead".into(), metadata })];
    let commit = GroupOffsets(message!(CommitOffsetsRequest { group: "redrive.dead".into(), offsets }));
    cli.cluster.client().await.commit_offsets(&commit).await.unwrap();
}

async fn only_producer(cli: &Cli) -> i64 {
    let producers = cli.cluster.client().await.list_producers("orders", 0).await.unwrap();
    assert_eq!(producers.len(), 1);
    producers[0].producer_id
}

#[tokio::test]
async fn a_refused_letter_is_named_and_repeats_no_other() {
    const KEYLESS: [usize; 4] = [700, 701, 1500, 2999];
    let cli = start().await;
    cli.ok("configs --alter --topic orders --add-config cleanup.policy=compact").await;
    write_numbers(&cli, 3000, &KEYLESS).await;
    for _ in 0..2 {
        let refused = cli.run("redrive --topic dead").await;
        refused.fails_with(&["cannot send dead-0 offset 700 to orders-0", "--pass-over 0:700"]);
        assert_eq!(stored(&cli).await, each_once_in_order(700, &[]));
    }
    cli.run("redrive --topic dead --pass-over 0:700").await.fails_with(&["dead-0 offset 701 to orders-1"]);
    cli.run("redrive --topic dead --skip-invalid").await.fails_with(&["--skip-refused"]);
    assert_eq!(cli.run("redrive --topic dead --skip-refused --output json").await.json()["skipped"], 3);
    assert_eq!(stored(&cli).await, each_once_in_order(3000, &KEYLESS));
    assert_eq!(cli.describe("redrive.dead", "LAG").await, ["0"]);
}

#[tokio::test]
async fn stepping_the_group_over_a_refused_letter_repeats_none_behind_it() {
    let cli = start().await;
    cli.ok("configs --alter --topic orders --add-config cleanup.policy=compact").await;
    write_numbers(&cli, 9, &[2]).await;
    let refused = cli.run("redrive --topic dead --pass-over 7:99").await;
    refused.fails_with(&["offset 2"]);
    assert!(refused.stderr().contains("--pass-over 7:99 did nothing"), "{refused:?}");
    assert_eq!(stored(&cli).await, each_once_in_order(9, &[2, 4, 6, 8]));
    cli.ok("groups --skip --group redrive.dead --topic dead:0").await;
    cli.ok("redrive --topic dead").await;
    assert_eq!(stored(&cli).await, each_once_in_order(9, &[2]));
}

#[tokio::test]
async fn an_unconfirmed_letter_that_is_passed_over_is_not_written() {
    let cli = start().await;
    write_numbers(&cli, 4, &[]).await;
    leave_unconfirmed(&cli, 1 << 40, 0, "????").await;
    let ran = cli.run("redrive --topic dead --pass-over 0:2").await;
    assert!(ran.stderr().contains("Sent 3 records back, and skipped 1"), "{ran:?}");
    assert_eq!(stored(&cli).await, each_once_in_order(4, &[2]));
}

#[tokio::test]
async fn letters_that_together_pass_the_size_limit_go_in_several_batches() {
    let cli = start().await;
    cli.ok("configs --alter --topic orders --add-config max.message.bytes=300").await;
    write_numbers(&cli, 200, &[]).await;
    cli.ok("redrive --topic dead").await;
    assert_eq!(stored(&cli).await, each_once_in_order(200, &[]));
}

#[tokio::test]
async fn the_next_run_writes_only_the_batches_that_a_killed_one_did_not() {
    let cli = start().await;
    write_numbers(&cli, 1, &[]).await;
    cli.ok("redrive --topic dead").await;
    let producer_id = only_producer(&cli).await;
    write(&cli, [letter("orders", 1, "1"), letter("orders", 0, "2")]).await;
    leave_unconfirmed(&cli, producer_id, 0, "??").await;
    cli.ok("redrive --topic dead").await;
    assert_eq!(stored(&cli).await, each_once_in_order(3, &[]));

    // The topic would now refuse what it has already taken.
    cli.ok("configs --alter --topic orders --add-config max.message.bytes=10").await;
    leave_unconfirmed(&cli, producer_id, 0, "??x").await;
    cli.ok("redrive --topic dead").await;
    assert_eq!(stored(&cli).await, each_once_in_order(3, &[]));
}

#[tokio::test]
async fn letters_left_in_doubt_for_days_are_sent_only_on_request() {
    let cli = start().await;
    write_numbers(&cli, 1, &[]).await;
    cli.ok("redrive --topic dead").await;
    write(&cli, [letter("orders", 1, "1")]).await;
    leave_unconfirmed(&cli, only_producer(&cli).await, 72, "??").await;
    let stopped = cli.run("redrive --topic dead").await;
    stopped.fails_with(&["cannot tell whether orders-1 has", "--resend-unconfirmed"]);
    cli.ok("redrive --topic dead --resend-unconfirmed").await;
    assert_eq!(stored(&cli).await, each_once_in_order(2, &[]));
}

#[tokio::test]
async fn runs_that_are_killed_or_start_together_repeat_nothing() {
    const LETTERS: usize = 30_000;
    let cli = start().await;
    write_numbers(&cli, LETTERS, &[]).await;
    let client = cli.cluster.client().await;
    let written = async || client.list_offsets("orders", &[0], OffsetSpec::Latest).await.unwrap()[0].offset;
    let mut killed = cli.spawn("redrive --topic dead", "redrive.log");
    eventually("a first batch", written, |end| *end > Some(0)).await;
    killed.kill();
    // One may lose the partition to the other, and then says so.
    let (one, other) = tokio::join!(cli.run("redrive --topic dead"), cli.run("redrive --topic dead"));
    assert!(one.0.status.success() || other.0.status.success(), "{one:?} {other:?}");
    assert_eq!(stored(&cli).await, each_once_in_order(LETTERS, &[]));
}

#[tokio::test]
async fn a_lane_topic_of_the_letters_and_a_default_of_lanes_change_nothing() {
    let cli = start().await;
    cli.ok("configs --alter --entity-type brokers --entity-default --add-config group.lanes=4").await;
    cli.ok("topics --create --topic lanes.dead --lanes-of dead --lanes 4").await;
    write_numbers(&cli, 20, &[]).await;
    for (topic, records) in [("lanes.dead", 20), ("dead", 0), ("lanes.dead", 0)] {
        assert_eq!(
            cli.run(&format!("redrive --topic {topic} --output json")).await.json()["records"],
            records
        );
    }
    assert_eq!(stored(&cli).await, each_once_in_order(20, &[]));
}
