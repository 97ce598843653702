//! A share group's start offsets and lag.

use super::*;

#[tokio::test]
async fn the_start_is_the_first_unfinished_record_and_the_lag_counts_only_unfinished_ones() {
    let mut scene = scene_with(&["a", "b", "c", "d"]).await;
    assert_eq!(progress(&mut scene.wire, &scene.group, &scene.topic, 0).await, (-1, -1));
    let mut one = member(&scene).await;
    one.acquire_through(3).await;
    assert_eq!(one.acknowledge(&[(0, 0, &[ACCEPT]), (2, 2, &[REJECT])]).await, 0);
    scene.topic.write(&mut scene.wire, 0, batch(&["e"])).await;
    let seen = async || progress(&mut scene.wire, &scene.group, &scene.topic, 0).await;
    eventually("the progress", seen, |seen| *seen == (1, 3)).await;

    let mut all =
        scene.wire.call(0, &describe_offsets_request(&scene.group, None)).await.groups.remove(0).topics;
    all[0].partitions.sort_by_key(|partition| partition.partition_index);
    assert_eq!(all[0].topic_id, scene.topic.id);
    assert_eq!(
        Vec::from_iter(all[0].partitions.iter().map(|partition| partition.start_offset)),
        [1, -1, -1, -1]
    );
}

#[tokio::test]
async fn an_empty_group_is_given_its_records_again_from_an_altered_offset() {
    let mut scene = scene_with(&["a", "b", "c"]).await;
    let mut one = member(&scene).await;
    one.acquire_through(2).await;
    assert_eq!(one.acknowledge(&[(0, 2, &[ACCEPT])]).await, 0);
    assert_eq!(alter_offset(&mut scene.wire, &scene.group, &scene.topic, 0, 1).await, NON_EMPTY_GROUP);
    assert_eq!(delete_offsets(&mut scene.wire, &scene.group, &scene.topic).await, NON_EMPTY_GROUP);
    one.close_session().await;
    one.leave().await;
    drop(one);

    assert_eq!(
        alter_offset(&mut scene.wire, &scene.group, &scene.topic, 4, 1).await,
        UNKNOWN_TOPIC_OR_PARTITION
    );
    assert_eq!(alter_offset(&mut scene.wire, &scene.group, &scene.topic, 0, 1).await, 0);
    assert_eq!(progress(&mut scene.wire, &scene.group, &scene.topic, 0).await, (1, 2));
    assert_eq!(member(&scene).await.acquire_through(2).await, [(1, 1), (2, 1)]);
}

#[tokio::test]
async fn altering_creates_a_group_and_deleting_its_offsets_has_it_begin_anew() {
    let mut scene = scene_with(&["a", "b"]).await;
    assert_eq!(delete_offsets(&mut scene.wire, &scene.group, &scene.topic).await, GROUP_ID_NOT_FOUND);
    assert_eq!(alter_offset(&mut scene.wire, &scene.group, &scene.topic, 0, 2).await, 0);
    assert_eq!(&*describe(&mut scene.wire, &scene.group).await.group_state, "Empty");

    assert_eq!(delete_offsets(&mut scene.wire, &scene.group, &scene.topic).await, 0);
    assert_eq!(delete_offsets(&mut scene.wire, &scene.group, &scene.topic).await, UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(member(&scene).await.acquire_through(1).await, [(0, 1), (1, 1)]);
}

#[tokio::test]
async fn a_partition_that_is_added_is_read_from_its_first_record_whatever_the_reset_policy() {
    let mut scene = Scene::start().await;
    let mut one = member(&scene).await;
    let grown =
        create_partitions_request::CreatePartitionsTopic::default().with_name(scene.topic.name.clone());
    let grow =
        CreatePartitionsRequest::default().with_topics(vec![grown.with_count(5).with_assignments(None)]);
    assert_eq!(scene.wire.call(3, &grow.with_timeout_ms(30_000)).await.results[0].error_code, 0);
    let write = async || scene.topic.write(&mut scene.wire, 4, batch(&["a"])).await.error_code;
    eventually("the new partition", write, |code| *code == 0).await;

    one.beat_until(|assigned| assigned.len() == 5).await;
    one.partition = 4;
    assert_eq!(one.acquire_through(0).await, [(0, 1)]);
}
