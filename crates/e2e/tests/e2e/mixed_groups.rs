//! What Apache Kafka cannot be the reference for: native members, our refusals, and our coordinator's life.

use std::time::{Duration, Instant};

use anabranch_client::{Client, ErrorCode, GroupType};
use anabranch_testkit::wire::groups::*;
use anabranch_testkit::wire::requests::{Topic, creatable, text};
use anabranch_testkit::{Node, Wire, eventually};
use bytes::Bytes;
use kafka_protocol::messages::*;

use crate::servers::{dev, ready_field};
use crate::support::{
    Member, Processes, TOPIC, Target, binary, committed, from_start, received, send, stable, take,
};

type Scene = GroupFixture<Processes>;

const COORDINATOR: Node = Node::Coordinator(1);
/// Loading, not available, and not the coordinator.
const ASK_AGAIN: std::ops::RangeInclusive<i16> = 14..=16;

/// A scene whose topic is the one that native members read.
async fn start() -> (Scene, Client) {
    let mut scene = Scene::on(Target::anabranch(1).await).await;
    scene.topic = Topic::create(&scene.target, creatable(TOPIC, 4, &[])).await;
    let client = scene.target.cluster().unwrap().client().await;
    (scene, client)
}

#[tokio::test]
async fn a_native_member_and_a_kip_848_member_share_a_group() {
    let (mut scene, client) = start().await;
    let mut poller = scene.poller().await;
    let group = scene.group.to_string();
    send(&client, 0..12, 4).await;
    poller.beat_until(4).await;
    for partition in 0..4 {
        assert_eq!(scene.commit(&poller.id(), poller.epoch, partition, 2).await, 0);
    }

    let native = Member::join(from_start(&client, &group)).await;
    poller.beat_until(2).await;
    poller.beat().await;
    stable(&client, &group, &[2, 2]).await;
    let records = received(&[&native], 2).await;
    assert!(
        records.iter().all(|r| r.offset() == 2 && !poller.owned.contains(&(scene.topic.id, r.partition())))
    );
    assert_eq!(scene.describe_consumer(1).await.members.len(), 2);
    assert_eq!(scene.commit(&poller.id(), poller.epoch, records[0].partition(), 0).await, STALE_MEMBER_EPOCH);

    native.leave().await;
    poller.beat_until(4).await;
    assert_eq!(scene.offsets().await.iter().sum::<i64>(), 10);
}

#[tokio::test]
async fn the_two_types_refuse_each_other_while_live_and_take_turns_on_the_same_offsets() {
    let (mut scene, client) = start().await;
    let group = scene.group.to_string();
    send(&client, 0..3, 1).await;
    let mut classic = scene.alone().await;
    assert_eq!(scene.commit(&classic.id(), 1, 0, 2).await, 0);
    let refusal = scene.poller().await.ask().await;
    assert!(
        refusal.error_code == GROUP_ID_NOT_FOUND
            && refusal.error_message.unwrap().contains("classic protocol")
    );
    let refusal = from_start(&client, &group).subscribe([TOPIC]).await.unwrap_err();
    assert_eq!((refusal.code(), classic.beat().await), (ErrorCode::InconsistentGroupProtocol, 0));

    let described = client.describe_group(&group).await.unwrap();
    assert_eq!((described.r#type(), &*described.assignor), (GroupType::Classic, "range"));
    let rows: Vec<_> = described.partitions.iter().map(|row| (row.lag, &*row.member_id)).collect();
    assert_eq!(rows, [(Some(1), &*classic.id()), (None, &*classic.id())]);
    classic.leave().await;

    let mut native = from_start(&client, &group).subscribe([TOPIC]).await.unwrap();
    assert_eq!(take(&mut native, 1).await[0].offset(), 2);
    let join = scene.classic().await.request;
    assert_eq!(scene.wire.call(9, &join).await.error_code, INCONSISTENT_GROUP_PROTOCOL);
    let log = scene.target.cluster_mut().unwrap().process(COORDINATOR).wait_for_line("refused a join").await;
    assert!(log.contains("group.protocol=consumer"), "{log}");
    native.close().await.unwrap();

    scene.alone().await;
    assert_eq!((scene.offsets().await[0], committed(&client, &group).await[0]), (3, 3));
}

#[tokio::test]
async fn our_tool_shows_a_classic_group_as_kafkas_does() {
    let (mut scene, _) = start().await;
    let member = scene.alone().await;
    let group = scene.group.to_string();
    let address = scene.target.bootstrap();
    let mut commit = scene.commit_request(&member.id(), 1, 0, 0);
    commit.topics[0].partitions[0].committed_leader_epoch = 7;
    scene.wire.call(9, &commit).await;
    scene.next_group();
    let mut worker = scene.classic().await;
    worker.request.protocol_type = "connect".into();
    worker.join().await;

    let id = member.id();
    let client = "/127.0.0.1 wire";
    for (flags, row) in [
        ("--list --type classic --state", "Classic Stable".to_owned()),
        ("--describe --all-groups --verbose", format!("orders 0 7 0 0 0 {id} {client} ")),
        ("--describe --all-groups --members --verbose", format!("{id} {client} 2 - orders:0,1 - - ")),
        ("--describe --all-groups --state --verbose", format!("{address} (1) range Stable - - 1 ")),
    ] {
        let mut command = tokio::process::Command::new(binary());
        let output = command.args(["groups", "--bootstrap-server", &address]).args(flags.split(' ')).output();
        let text = String::from_utf8(output.await.unwrap().stdout).unwrap();
        let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains(&format!("{group} {row}")) && !words.contains(scene.group.as_str()), "{text}");
    }
}

#[tokio::test]
async fn members_and_offsets_outlive_the_coordinator_and_no_offset_is_denied_meanwhile() {
    let (mut scene, _) = start().await;
    let mut poller = scene.poller().await;
    poller.beat_until(4).await;
    let epoch = poller.epoch;
    scene.next_group();
    let mut classic = scene.alone().await;
    assert_eq!(scene.commit(&classic.id(), 1, 0, 5).await, 0);

    let fetch = scene.fetch_request();
    scene.target.cluster_mut().unwrap().kill(COORDINATOR);
    let old = scene.wire.call(1, &fetch).await;
    assert!(old.topics[0].partitions.iter().all(|partition| ASK_AGAIN.contains(&partition.error_code)));
    assert!(ASK_AGAIN.contains(&scene.wire.call(5, &ListGroupsRequest::default()).await.error_code));
    scene.target.cluster_mut().unwrap().spawn(COORDINATOR);
    let answered = |response: &OffsetFetchResponse| !ASK_AGAIN.contains(&response.error_code);
    let fetched = eventually("offsets", async || scene.wire.call(7, &fetch).await, answered).await;
    assert_eq!(fetched.topics[0].partitions[0].committed_offset, 5);

    assert_eq!(classic.beat().await, 0);
    assert_eq!(classic.sync(&[]).await.assignment, consumer_bytes(&scene.topic, Some(&[0, 1])));
    assert_eq!((poller.beat().await, poller.epoch), (4, epoch));
}

#[tokio::test]
async fn a_join_that_waits_is_failed_with_the_coordinator_and_the_rebalance_goes_on() {
    let (mut scene, _) = start().await;
    let mut a = scene.alone().await;
    let mut b = scene.classic().await;
    let pending = b.begin_join().await;
    a.beat_until(REBALANCE_IN_PROGRESS).await;
    scene.target.cluster_mut().unwrap().restart(COORDINATOR).await;
    assert!(ASK_AGAIN.contains(&b.wire.receive(pending).await.error_code));
    a.beat_until(REBALANCE_IN_PROGRESS).await;
    let [leader, _] = a.admit(&mut b).await;
    assert_eq!((leader.generation_id, leader.members.len()), (2, 2));
}

#[tokio::test]
async fn a_groups_first_join_is_delayed_by_a_coordinator_but_not_by_dev() {
    let dir = tempfile::tempdir().unwrap();
    let delay = Duration::from_secs(3);
    let mut dev = dev(dir.path(), &["--ephemeral"]);
    let address = ready_field(&mut dev, "clients").await;
    let mut member = Classic::new(Wire::connect(&address).await, text("g").into(), Bytes::new());
    let pending = member.begin_join().await;
    let started = Instant::now();
    member.end_join(pending).await;
    assert!(started.elapsed() < delay);

    let cluster = crate::support::cluster().start().await;
    let mut member = Classic::new(Wire::connect(&cluster.bootstrap()).await, text("g").into(), Bytes::new());
    cluster.client().await.list_groups().await.unwrap();
    let started = Instant::now();
    member.join().await;
    assert!(started.elapsed() > delay - Duration::from_millis(10));
}

#[tokio::test]
async fn our_clients_start_at_the_first_record_after_a_commit_of_minus_two_and_take_any_other_negative_for_none()
 {
    let (mut scene, client) = start().await;
    let group = scene.group.to_string();
    send(&client, 0..12, 4).await;
    for (partition, offset) in [(0, 3), (0, -2), (1, -1), (2, 2)] {
        assert_eq!(scene.commit_from_outside(partition, offset).await, 0);
    }
    assert_eq!(committed(&client, &group).await, [0, 2]);
    let lags = client.describe_group(&group).await.unwrap().partitions.into_iter().map(|row| row.lag);
    assert_eq!(lags.collect::<Vec<_>>(), [Some(3), None, Some(1)]);

    let member = Member::join(crate::support::in_group(&client, &group)).await;
    crate::support::ready(&[&member], 4).await;
    received(&[&member], 4).await;
    assert_eq!(crate::support::sorted_numbers(&member.leave().await), [0, 4, 8, 10]);
}
