//! Offsets inside transactions.

use super::*;
use crate::transactions::Transactor;

const UNSTABLE_OFFSET_COMMIT: i16 = 88;

/// The error and offset of partition 0.
async fn stable_offset(scene: &mut Scene) -> (i16, i64) {
    let response = scene.wire.call(7, &scene.fetch_request().with_require_stable(true)).await;
    let found = response.topics[0].partitions.iter().find(|one| one.partition_index == 0).unwrap();
    (found.error_code, found.committed_offset)
}

#[tokio::test]
async fn an_offset_is_held_back_until_its_transaction_ends() {
    let mut scene = Scene::start().await;
    for mut producer in Transactor::in_each_flow(&scene.target).await {
        scene.next_group();
        assert_eq!(scene.commit_from_outside(0, 1).await, 0);
        for (commits, expected) in [(false, 1), (true, 5)] {
            assert_eq!(producer.commit_offset((&scene.group, StrBytes::new(), -1), &scene.topic, 5).await, 0);
            assert_eq!(
                (stable_offset(&mut scene).await, scene.offsets().await[0]),
                ((UNSTABLE_OFFSET_COMMIT, -1), 1)
            );
            assert_eq!(producer.end(commits).await, 0);
            let stable =
                eventually("the marker", async || stable_offset(&mut scene).await, |(code, _)| *code == 0)
                    .await;
            assert_eq!(stable.1, expected);
        }
    }
}

#[tokio::test]
async fn a_transactions_offsets_are_fenced_by_the_groups_generation_or_the_members_epoch() {
    let mut scene = Scene::start().await;
    for mut producer in Transactor::in_each_flow(&scene.target).await {
        scene.next_group();
        let classic = scene.alone().await;
        let classic_group = scene.group.clone();
        let generation = classic.beat_request().generation_id;
        scene.next_group();
        let mut poller = scene.poller().await;
        poller.beat_until(4).await;
        for (group, id, current) in
            [(&classic_group, classic.id(), generation), (&scene.group, poller.id(), poller.epoch)]
        {
            let attempts = [
                (id.clone(), current + 1, ILLEGAL_GENERATION),
                (text("stranger"), current, UNKNOWN_MEMBER_ID),
                (id, current, 0),
                // As from a producer older than KIP-447.
                (StrBytes::new(), -1, 0),
            ];
            for (member, generation, code) in attempts {
                assert_eq!(producer.commit_offset((group, member, generation), &scene.topic, 5).await, code);
            }
        }
    }
}
