//! Committing, fetching and deleting offsets.

use anabranch_testkit::wire::requests::{decoded, fetched, now_ms};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};

use super::*;

const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
const GROUP_SUBSCRIBED_TO_TOPIC: i16 = 86;

/// Partition, offset, leader epoch and metadata.
type Row = (i32, i64, i32, String);

/// The offsets of the topic's partitions 0 and 1, or with `all` whichever the group has.
async fn rows(scene: &mut Scene, version: i16, all: bool) -> Vec<Row> {
    macro_rules! rows {
        ($of:expr) => {{
            assert_eq!($of.error_code, 0);
            let partitions = $of.topics.iter().flat_map(|topic| &topic.partitions);
            let rows = partitions.inspect(|p| assert_eq!(p.error_code, 0)).map(|p| {
                let metadata = p.metadata.as_ref().expect("metadata is never null").to_string();
                (p.partition_index, p.committed_offset, p.committed_leader_epoch, metadata)
            });
            rows.collect()
        }};
    }
    let name = scene.topic.name.clone();
    if version < 8 {
        let topic = OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(vec![0, 1]);
        let response =
            scene.wire.call(version, &scene.fetch_request().with_topics((!all).then(|| vec![topic]))).await;
        return rows!(response);
    }
    let topic = OffsetFetchRequestTopics::default().with_name(name).with_partition_indexes(vec![0, 1]);
    let group = OffsetFetchRequestGroup::default().with_group_id(scene.group.clone());
    let request =
        OffsetFetchRequest::default().with_groups(vec![group.with_topics((!all).then(|| vec![topic]))]);
    let response = scene.wire.call(version, &request).await;
    rows!(response.groups[0])
}

/// The error of the whole, and then that of each partition.
async fn delete_offsets(scene: &mut Scene, topic: &Topic, partitions: &[i32]) -> Vec<i16> {
    let partition = |index: &i32| OffsetDeleteRequestPartition::default().with_partition_index(*index);
    let topic = OffsetDeleteRequestTopic::default().with_name(topic.name.clone());
    let topics = vec![topic.with_partitions(partitions.iter().map(partition).collect())];
    let request = OffsetDeleteRequest::default().with_group_id(scene.group.clone()).with_topics(topics);
    let response = scene.wire.call(0, &request).await;
    let mut partitions: Vec<_> = response.topics.into_iter().flat_map(|topic| topic.partitions).collect();
    partitions.sort_by_key(|partition| partition.partition_index);
    [response.error_code].into_iter().chain(partitions.iter().map(|partition| partition.error_code)).collect()
}

#[tokio::test]
async fn in_every_version_no_commit_is_minus_one_with_empty_metadata_and_a_null_list_means_all() {
    let mut scene = Scene::start().await;
    for version in 1..=9 {
        scene.next_group();
        let none = |index| (index, -1, -1, String::new());
        assert_eq!(rows(&mut scene, version, false).await, [none(0), none(1)]);

        let mut commit = scene.commit_request(&StrBytes::new(), -1, 1, 40);
        let partition = &mut commit.topics[0].partitions[0];
        partition.committed_metadata = Some("zoë".into());
        partition.committed_leader_epoch = 0;
        assert_eq!(scene.wire.call(version.max(2), &commit).await.topics[0].partitions[0].error_code, 0);
        let stored = (1, 40, if version >= 6 { 0 } else { -1 }, "zoë".to_owned());
        assert_eq!(rows(&mut scene, version, false).await, [none(0), stored.clone()]);
        if version >= 2 {
            assert_eq!(rows(&mut scene, version, true).await, [stored]);
        }
    }
    let nothing = scene.fetch_request().with_topics(Some(vec![]));
    assert_eq!(scene.wire.call(7, &nothing).await.topics, []);
}

#[tokio::test]
async fn each_partition_of_a_commit_succeeds_or_fails_alone() {
    let mut scene = Scene::start().await;
    assert_eq!(scene.commit_from_outside(2, 9).await, 0);
    let mut commit = scene.commit_request(&StrBytes::new(), -1, 0, 5);
    let good = commit.topics[0].partitions[0].clone().with_committed_metadata(None);
    commit.topics.push(commit.topics[0].clone().with_name(text(&scene.target.name("absent")).into()));
    commit.topics[0].partitions = vec![
        good.clone(),
        good.clone().with_partition_index(1).with_committed_metadata(Some(text(&"x".repeat(4097)))),
        good.clone().with_partition_index(2).with_committed_offset(-1),
        good.with_partition_index(4),
    ];
    let response = scene.wire.call(8, &commit).await;
    let code = |topic: usize, index| {
        let answered =
            response.topics.iter().find(|answered| answered.name == commit.topics[topic].name).unwrap();
        answered.partitions.iter().find(|partition| partition.partition_index == index).unwrap().error_code
    };
    assert_eq!([code(0, 0), code(0, 1), code(0, 2)], [0, 12, 0]);
    assert_eq!([code(0, 4), code(1, 0)], [UNKNOWN_TOPIC_OR_PARTITION; 2]);
    assert_eq!(scene.offsets().await, [5, -1, -1, -1]);
    assert_eq!(rows(&mut scene, 7, false).await[0].3, "");
}

#[tokio::test]
async fn generation_minus_one_commits_only_to_an_empty_group() {
    let mut scene = Scene::start().await;
    for (version, code) in [(8, ILLEGAL_GENERATION), (9, GROUP_ID_NOT_FOUND)] {
        let commit = scene.commit_request(&"m".into(), 1, 0, 1);
        assert_eq!(scene.wire.call(version, &commit).await.topics[0].partitions[0].error_code, code);
    }
    assert_eq!(scene.commit_from_outside(0, 1).await, 0);
    let mut member = scene.alone().await;
    assert_eq!(scene.commit_from_outside(0, 2).await, UNKNOWN_MEMBER_ID);
    member.leave().await;
    assert_eq!(scene.commit(&member.id(), 1, 0, 3).await, UNKNOWN_MEMBER_ID);
    assert_eq!(scene.commit_from_outside(1, 4).await, 0);
    assert_eq!(scene.offsets().await, [1, 4, -1, -1]);
}

#[tokio::test]
async fn offsets_are_deleted_unless_a_member_of_either_type_subscribes_to_their_topic() {
    let mut scene = Scene::start().await;
    let read = scene.topic.clone();
    let unread = scene.other_topic("unread").await;
    assert_eq!(delete_offsets(&mut scene, &read, &[0]).await, [GROUP_ID_NOT_FOUND]);
    for partition in 0..2 {
        assert_eq!(scene.commit_from_outside(partition, 5).await, 0);
    }

    let mut classic = scene.alone().await;
    assert_eq!(
        delete_offsets(&mut scene, &read, &[0, 9]).await,
        [0, GROUP_SUBSCRIBED_TO_TOPIC, UNKNOWN_TOPIC_OR_PARTITION]
    );
    assert_eq!(delete_offsets(&mut scene, &unread, &[0]).await, [0, 0]);
    classic.leave().await;

    let mut worker = scene.classic().await;
    worker.request.protocol_type = "connect".into();
    worker.join_and_sync_alone(Bytes::new()).await;
    assert_eq!(delete_offsets(&mut scene, &unread, &[0]).await, [NON_EMPTY_GROUP]);
    worker.leave().await;

    let mut poller = scene.poller().await;
    poller.beat_until(4).await;
    assert_eq!(delete_offsets(&mut scene, &read, &[0]).await, [0, GROUP_SUBSCRIBED_TO_TOPIC]);
    poller.leave(-1).await;
    assert_eq!(delete_offsets(&mut scene, &read, &[0, 2]).await, [0, 0, 0]);
    assert_eq!(scene.offsets().await, [-1, 5, -1, -1]);
}

#[tokio::test]
async fn a_negative_offset_reads_back_as_it_was_committed() {
    let mut scene = Scene::start().await;
    for (partition, offset) in [(0, 6), (0, -2), (1, -7), (2, 3)] {
        assert_eq!(scene.commit_from_outside(partition, offset).await, 0);
    }
    assert_eq!(scene.offsets().await, [-2, -7, 3, -1]);
}

#[tokio::test]
async fn metadata_that_is_not_utf_8_is_stored_as_java_reads_it_and_its_length_counts_as_in_java() {
    let mut scene = Scene::start().await;
    for version in [2, 8] {
        let mut commit = scene.commit_request(&StrBytes::new(), -1, 0, 7);
        commit.topics[0].partitions[0].committed_metadata = Some("a~b".into());
        let (mut frame, pending) = scene.wire.encode(version, &commit);
        *frame.iter_mut().rfind(|byte| **byte == b'~').unwrap() = 0xff;
        scene.wire.send_raw(&frame).await;
        assert_eq!(scene.wire.receive(pending).await.topics[0].partitions[0].error_code, 0);
        assert_eq!(rows(&mut scene, 7, true).await, [(0, 7, -1, "a\u{fffd}b".to_owned())]);
    }
    for (metadata, code) in [("é".repeat(4096), 0), ("😀".repeat(2048), 0), ("😀".repeat(2049), 12)] {
        let mut commit = scene.commit_request(&StrBytes::new(), -1, 0, 7);
        commit.topics[0].partitions[0].committed_metadata = Some(metadata.into());
        assert_eq!(scene.wire.call(8, &commit).await.topics[0].partitions[0].error_code, code);
    }
}

#[tokio::test]
async fn the_empty_group_id_and_a_long_one_hold_offsets_through_a_restart() {
    let mut scene = Scene::on(Target::anabranch(1).await).await;
    let groups = [String::new(), "g".repeat(32_767)].map(|name| GroupId(name.into()));
    for group in &groups {
        scene.group = group.clone();
        assert_eq!(scene.commit_from_outside(1, 5).await, 0);
        assert_eq!(scene.offsets().await, [-1, 5, -1, -1]);
    }
    scene.target.cluster_mut().unwrap().restart().await;
    scene.wire = scene.target.wire().await;
    for group in &groups {
        scene.group = group.clone();
        let request = scene.fetch_request();
        eventually("the offsets", async || scene.wire.call(7, &request).await.error_code, |code| *code == 0)
            .await;
        assert_eq!(scene.offsets().await, [-1, 5, -1, -1]);
        assert_eq!(scene.describe_classic(5).await.group_state.as_str(), "Empty");
    }
    scene.group = GroupId::default();
    let mut member = scene.classic().await;
    assert_eq!(member.wire.call(9, &member.request).await.error_code, 24);
}

#[tokio::test]
async fn the_offsets_topic_shows_commits_and_deletions_in_kafkas_format() {
    let mut scene = Scene::on(Target::anabranch(1).await).await;
    scene.alone().await.leave().await;
    assert_eq!(scene.commit_from_outside(2, 41).await, 0);
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![scene.group.clone()]);
    assert_eq!(scene.wire.call(2, &delete).await.results[0].error_code, 0);

    let internal = Topic { name: text("__consumer_offsets").into(), id: uuid::Uuid::nil() };
    let mut records = Vec::new();
    for partition in 0..16 {
        // One batch at a time, so that those with nothing to show must move the reader too.
        let mut offset = 0;
        while offset < internal.offset(&mut scene.wire, partition, -1).await.offset {
            let mut request = internal.fetch(&[(partition, offset)]);
            request.topics[0].partitions[0].partition_max_bytes = 1;
            let batches = decoded(&fetched(scene.wire.call(12, &request).await)[0]);
            offset = batches[0].header().next_offset().0;
            let read = batches[0].iter().map(Result::unwrap);
            records
                .extend(read.map(|record| (record.key.unwrap().to_vec(), record.value.map(<[u8]>::to_vec))));
        }
    }
    let string = |text: &str| [&(text.len() as i16).to_be_bytes()[..], text.as_bytes()].concat();
    let offset_key = [&[0, 1][..], &string(&scene.group), &string(&scene.topic.name), &[0, 0, 0, 2]].concat();
    let group_key = [&[0, 2][..], &string(&scene.group)].concat();
    let [(key, Some(value)), deletions @ ..] = &records[..] else { panic!("{records:?}") };
    assert_eq!((key, deletions), (&offset_key, &[(offset_key.clone(), None), (group_key, None)][..]));
    let (fields, time) = value.split_last_chunk().unwrap();
    assert_eq!(fields, [&[0, 3][..], &41_i64.to_be_bytes(), &[0xff; 4], &[0, 0]].concat());
    assert!(i64::from_be_bytes(*time).abs_diff(now_ms()) < 3_600_000);
}
