//! Where Kafka's clients are told to start in a partition that was added under their group.

use anabranch_api::internal::JoinClassicResponse;
use anabranch_api::v1::offset_reset::Target;
use anabranch_api::v1::{DeleteOffsetsRequest, OffsetReset, ResetOffsetsRequest, TopicPartitions};
use bytes::Bytes;

use super::classic::request;
use super::*;
use crate::shard::ResetPlan;

impl Rig {
    /// The partitions of `t` that a Kafka client is told to read from the start.
    fn added(&self) -> Vec<i32> {
        self.added_if_the_broker_knows(0)
    }

    fn added_if_the_broker_knows(&self, partitions: i32) -> Vec<i32> {
        let topics = [TopicPartitions { topic: "t".into(), partitions: (-1..6).collect() }];
        let added =
            self.shard.added_partition_offsets(GROUP, &topics, &[("t".to_owned(), partitions)].into());
        added.iter().map(|added| added.partition).collect()
    }

    fn join_as_classic_reader_of_t(&mut self) -> JoinClassicResponse {
        let call_id = self.join_classic(request("", "", &["range"]));
        let joined = self.joined(call_id);
        self.sync(&joined, |_| Bytes::new());
        joined
    }
}

#[test]
fn a_classic_group_that_has_yet_to_commit_starts_added_partitions_at_their_first_record() {
    let mut rig = Rig::new(&[("t", 1)]);
    let member = rig.join_as_classic_reader_of_t();
    assert_eq!(rig.added(), [0; 0]);
    rig.put_topic("t", 3);
    rig.fail_over();
    assert_eq!(rig.added(), [1, 2]);

    rig.commit_kafka(&member.member_id, member.generation, "t", 1).unwrap();
    assert_eq!(rig.added(), [2]);
}

#[test]
fn a_topic_that_is_created_under_a_classic_group_is_read_from_its_start() {
    let mut rig = Rig::new(&[]);
    rig.join_as_classic_reader_of_t();
    rig.put_topic("t", 2);
    assert_eq!(rig.added(), [0, 1]);
}

#[test]
fn a_classic_group_that_empties_without_a_commit_no_longer_reads_the_topic() {
    let mut rig = Rig::new(&[("t", 1)]);
    let member = rig.join_as_classic_reader_of_t();
    rig.leave_classic(&member.member_id);
    rig.put_topic("t", 2);
    assert_eq!(rig.added(), [0; 0]);
}

#[test]
fn a_partition_that_was_added_under_an_empty_group_is_described_and_reset_with_the_rest() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.commit(commit("", 0, "t", 0, 7)).unwrap();
    rig.put_topic("t", 2);
    let offsets: Vec<_> = rig.describe().partitions.iter().map(|row| row.committed_offset).collect();
    assert_eq!(offsets, [Some(7), Some(0)]);

    let resets = vec![OffsetReset { partitions: None, target: Some(Target::Offset(0)) }];
    let request = ResetOffsetsRequest { group: GROUP.into(), resets, ..Default::default() };
    let plan = rig.with(|shard, now| shard.plan_reset(&request, now)).unwrap();
    assert!(matches!(plan, ResetPlan::Inspect(partitions) if partitions.len() == 2));
}

#[test]
fn a_partition_that_only_the_broker_has_heard_of_counts_as_added() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.join(join("a", &["t"])).unwrap();
    assert_eq!(rig.added_if_the_broker_knows(2), [1]);
}

#[test]
fn an_added_partition_whose_offset_was_deleted_follows_the_reset_policy() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.commit(commit("", 0, "t", 0, 7)).unwrap();
    rig.put_topic("t", 4);
    rig.commit(commit("", 0, "t", 2, 8)).unwrap();

    let topics = vec![TopicPartitions { topic: "t".into(), partitions: vec![2] }];
    let request = DeleteOffsetsRequest { group: GROUP.into(), topics };
    rig.with(|shard, now| shard.delete_offsets(&request, now)).unwrap();
    assert_eq!(rig.added(), [3]);
    assert_eq!(rig.offsets(), [7, 0], "partition 1 is still read from its start");
}
