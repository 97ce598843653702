//! Switches of width, and resets of a group that has members.

use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::{
    CheckLaneConfigsRequest, ClusterInfo, CommitKafkaOffsetsRequest, HoldOffsetsRequest, JoinClassicResponse,
};
use anabranch_api::v1::TopicPartitions;
use anabranch_api::v1::offset_reset::Target;
use anabranch_cluster::names::OFFSETS_TOPIC;
use bytes::Bytes;

use super::classic::{request, who};
use super::offsets::reset;
use super::*;
use crate::shard::classic::consumer_protocol;

const OWNS_T0: &[u8] = b"\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0";

fn commit_of(joined: &JoinClassicResponse, offsets: &[(i32, i64)]) -> CommitKafkaOffsetsRequest {
    CommitKafkaOffsetsRequest {
        group: GROUP.into(),
        member: who(&joined.member_id, ""),
        generation: joined.generation,
        offsets: offsets
            .iter()
            .flat_map(|&(index, offset)| commit("", 0, "t", index, offset).offsets)
            .collect(),
        knows_epochs: true,
    }
}

impl Rig {
    pub(super) fn at_version_2(partitions: usize) -> Self {
        let mut rig = Self::new(&[("t", partitions)]);
        rig.image.cluster = Some(ClusterInfo { cluster_version: 2, ..ClusterInfo::default() });
        // A shard takes over the shown lanes only of the groups that are its own.
        rig.image.topic_ids.insert(OFFSETS_TOPIC.into(), SHARD.topic);
        rig.put_topic(OFFSETS_TOPIC, 1);
        rig
    }

    pub(super) fn set_lanes(&mut self, lanes: &str) {
        let configs = [("lanes", lanes), ("lanes.client.ids", "app")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        self.image.group_configs.insert(GROUP.into(), Arc::new(configs.into()));
        self.publish();
    }

    /// Has the brokers show what the shard has asked for.
    pub(super) fn show_lanes(&mut self) {
        for errand in self.shard.take_errands() {
            let Errand::Show(show) = errand else { continue };
            let topic = self.image.topics.get_mut(&self.image.topic_ids["t"]).unwrap();
            let lanes = &mut Arc::make_mut(topic).group_lanes;
            lanes.has_shown = true;
            lanes.shown.insert(GROUP.into(), Arc::new(show.lanes.clone()));
            lanes.shown = lanes.shown.clone().into_iter().filter(|(_, shown)| shown.width > 1).collect();
            self.publish();
            self.with(|shard, now| shard.shown(&show, Ok(()), now));
        }
    }

    fn assigned_offsets(&self, member: &str) -> Vec<Option<i64>> {
        self.assignments[member].topics[0].partitions.iter().map(|one| one.committed_offset).collect()
    }

    /// The one member of an eager classic group joins, and assigns itself `t0`.
    fn rejoin(&mut self, member: &str) -> (JoinClassicResponse, Vec<i32>) {
        let call = self.join_classic(request(member, "", &["range"]));
        let joined = self.joined(call);
        let call = self.sync(&joined, |_| Bytes::from_static(OWNS_T0));
        self.show_lanes();
        let Ok(Answer::Synced(synced)) = &self.answers[&call] else { panic!("{:?}", self.answers[&call]) };
        let topics: Vec<TopicPartitions> = consumer_protocol::assignment(&synced.assignment).unwrap();
        (joined, topics.into_iter().flat_map(|topic| topic.partitions).collect())
    }

    fn lane_offsets(&self) -> Vec<i64> {
        self.shard.groups[GROUP].lane_offsets.values().map(|stored| stored.offset).collect()
    }

    /// Returns the places of the offsets that were refused.
    fn commit_all(&mut self, request: CommitKafkaOffsetsRequest) -> Result<Vec<u32>, ErrorCode> {
        let response = self.with(|shard, now| shard.commit_kafka_offsets(request, now));
        Ok(response.map_err(|error| error.code())?.refused.into_keys().collect())
    }

    /// It joins again for as long as it is told to.
    fn settle(&mut self, member: &str) -> (JoinClassicResponse, Vec<i32>) {
        let mut last = self.rejoin(member);
        for _ in 0..3 {
            if self.beat_classic(&last.0).is_err() {
                last = self.rejoin(&last.0.member_id);
            }
        }
        assert_eq!(self.beat_classic(&last.0), Ok(()));
        last
    }
}

#[test]
fn a_switch_waits_for_the_brokers_the_owner_and_a_transaction_wherever_the_coordinator_changes() {
    for failover_step in 0..4 {
        let mut rig = Rig::at_version_2(2);
        let step = |rig: &mut Rig, step| {
            if step == failover_step {
                rig.fail_over();
                rig.join(Join { member_epoch: rig.epoch("a"), ..join("a", &["t"]) }).unwrap();
                rig.show_lanes();
            }
        };
        rig.join(join("a", &["t"])).unwrap();
        let old_epoch = rig.epoch("a");
        rig.commit_in_transaction((7, 1), commit("a", old_epoch, "t", 0, 5)).unwrap();
        rig.set_lanes("2");
        assert_eq!(rig.reads("a"), "t0 t1");
        step(&mut rig, 0);
        rig.show_lanes();
        assert_eq!(rig.reads("a"), "");
        step(&mut rig, 1);
        rig.acknowledge("a");
        step(&mut rig, 2);
        // A new coordinator may begin the switch again.
        rig.acknowledge("a");
        assert_eq!(rig.reads("a"), "");
        rig.complete_transaction((7, 1), true);
        step(&mut rig, 3);

        assert_eq!(rig.reads("a"), "t2 t3 t4 t5", "after a failover at step {failover_step}");
        assert_eq!(rig.assigned_offsets("a"), [Some(5), None, Some(5), None]);
        assert_eq!(rig.commit(commit("a", old_epoch, "t", 0, 9)), Err(ErrorCode::PartitionNotOwned));
        rig.commit(commit("a", rig.epoch("a"), "t", 4, 9)).unwrap();
        assert_eq!(rig.offsets(), [5], "the partition is as far as its slowest lane");
    }
}

#[test]
fn a_classic_member_that_joined_before_its_lanes_were_shown_joins_again() {
    let mut rig = Rig::at_version_2(1);
    rig.set_lanes("2");
    let (first, _) = rig.rejoin("");
    assert_eq!(rig.beat_classic(&first), Err(ErrorCode::RebalanceInProgress));
    let (second, lanes) = rig.rejoin(&first.member_id);
    assert_eq!((rig.beat_classic(&second), lanes), (Ok(()), vec![1, 2]));
}

#[test]
fn a_classic_group_keeps_its_lanes_with_a_new_coordinator() {
    let mut rig = Rig::at_version_2(1);
    rig.set_lanes("2");
    let (joined, _) = rig.settle("");
    rig.fail_over();
    rig.show_lanes();
    assert_eq!(rig.commit_kafka(&joined.member_id, joined.generation, "t", 2), Ok(()));
    assert_eq!(rig.settle(&joined.member_id).1, [1, 2]);
}

/// A group at width 4, whose topic has grown from 1 partition to 2. The indexes were 3 to 6, and are 6 to 13.
fn grown(commit_before: impl FnOnce(&mut Rig, &JoinClassicResponse)) -> (Rig, JoinClassicResponse) {
    let mut rig = Rig::at_version_2(1);
    rig.set_lanes("4");
    let (before, _) = rig.settle("");
    commit_before(&mut rig, &before);
    rig.put_topic("t", 2);
    rig.show_lanes();
    let (after, lanes) = rig.settle(&before.member_id);
    assert_eq!(lanes, Vec::from_iter(6..14));
    (rig, after)
}

#[test]
fn an_offset_that_is_sent_again_after_the_topic_has_grown_is_not_stored_for_another_lane() {
    for fails_over in [false, true] {
        let remembered = [(3, 10), (4, 20), (5, 30), (6, 40)];
        let (mut rig, member) =
            grown(|rig, member| _ = rig.commit_all(commit_of(member, &remembered)).unwrap());
        if fails_over {
            rig.fail_over();
        }
        for _ in 0..2 {
            assert_eq!(rig.commit_all(commit_of(&member, &remembered)), Ok(vec![]));
            assert_eq!(rig.lane_offsets(), [10, 20, 30, 40]);
        }
        assert_eq!(rig.commit_all(commit_of(&member, &[(3, 10), (6, 11), (8, 21)])), Ok(vec![]));
        assert_eq!(rig.lane_offsets(), [11, 21, 30, 40]);
    }
}

#[test]
fn a_transaction_with_offsets_from_before_the_topic_grew_is_refused() {
    let transact = |rig: &mut Rig, transaction, member: &JoinClassicResponse, offset| {
        let commit = Some(Commit::Kafka(commit_of(member, &[(6, offset)])));
        let request = HoldOffsetsRequest { producer_id: 7, transaction, commit };
        let held = rig.with(|shard, now| shard.commit_transactional_offsets(request, now));
        rig.complete_transaction((7, transaction), held.is_ok());
        held.map(drop).map_err(|error| error.code())
    };
    let (mut rig, member) = grown(|rig, member| transact(rig, 1, member, 40).unwrap());
    assert_eq!(transact(&mut rig, 2, &member, 40), Err(ErrorCode::StaleGeneration));
    assert_eq!(transact(&mut rig, 3, &member, 11), Ok(()));
    assert_eq!(rig.lane_offsets(), [11, 40]);
}

#[test]
fn a_cooperative_member_commits_the_lanes_that_it_owns_while_a_rebalance_ends() {
    const OWNS_LANE_1: &[u8] = b"\0\x01\0\0\0\x01\0\x01t\0\0\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x01";
    let mut rig = Rig::at_version_2(1);
    rig.set_lanes("2");
    let (before, _) = rig.settle("");
    let mut join = request(&before.member_id, "", &["range"]);
    join.protocols[0].metadata = Bytes::from_static(OWNS_LANE_1);
    let call = rig.join_classic(join);
    let after = rig.joined(call);
    assert_eq!(rig.commit_all(commit_of(&before, &[(1, 10)])), Ok(vec![]));
    assert_eq!(rig.commit_all(commit_of(&after, &[(1, 11)])), Ok(vec![]));
    assert_eq!(rig.commit_all(commit_of(&before, &[(2, 20)])), Err(ErrorCode::StaleGeneration));
    assert_eq!(rig.commit_all(commit_of(&after, &[(2, 20)])), Err(ErrorCode::RebalanceInProgress));
    let older = JoinClassicResponse { generation: before.generation - 1, ..before };
    assert_eq!(rig.commit_all(commit_of(&older, &[(1, 9)])), Err(ErrorCode::StaleGeneration));
    assert_eq!(rig.lane_offsets(), [11]);
}

#[test]
fn a_partition_that_is_reset_twice_in_a_row_comes_back_to_a_classic_group() {
    let mut rig = Rig::at_version_2(1);
    let (joined, _) = rig.settle("");
    reset(&mut rig, Target::Offset(20), false, "").unwrap();
    rig.commit_kafka(&joined.member_id, joined.generation, "t", 0).unwrap();
    assert_eq!(rig.rejoin(&joined.member_id).1, [0; 0]);
    reset(&mut rig, Target::Offset(30), false, "").unwrap();
    assert_eq!(rig.settle(&joined.member_id).1, [0]);
    assert_eq!(rig.offsets(), [30]);
}

#[test]
fn a_late_commit_does_not_undo_a_reset() {
    let mut rig = Rig::at_version_2(1);
    rig.join(join("a", &["t"])).unwrap();
    let epoch = rig.epoch("a");
    reset(&mut rig, Target::Offset(20), false, "").unwrap();
    rig.commit(commit("a", epoch, "t", 0, 40)).unwrap();
    rig.acknowledge("a");
    assert_eq!(rig.assigned_offsets("a"), [Some(20)]);
    assert_eq!(rig.commit(commit("a", epoch, "t", 0, 41)), Err(ErrorCode::PartitionNotOwned));
}

#[test]
fn a_step_forward_waits_for_an_open_transaction() {
    let mut rig = Rig::at_version_2(1);
    rig.join(join("a", &["t"])).unwrap();
    rig.commit(commit("a", rig.epoch("a"), "t", 0, 20)).unwrap();
    rig.commit_in_transaction((7, 1), commit("a", rig.epoch("a"), "t", 0, 30)).unwrap();
    assert_eq!(reset(&mut rig, Target::ShiftBy(1), true, ""), Ok(21));
    assert_eq!(reset(&mut rig, Target::ShiftBy(1), false, ""), Err(ErrorCode::OffsetsPending));
    rig.complete_transaction((7, 1), true);
    assert_eq!(reset(&mut rig, Target::ShiftBy(1), false, ""), Ok(31));
}

#[test]
fn a_streams_group_is_refused_lanes_and_gets_none_by_default() {
    let mut rig = Rig::at_version_2(1);
    rig.set_lanes("2");
    let call = rig.join_classic(request("", "", &["stream"]));
    let joined = rig.joined(call);
    rig.sync(&joined, |_| Bytes::from_static(OWNS_T0));
    assert!(rig.shard.take_errands().is_empty());
    assert_eq!(rig.beat_classic(&joined), Ok(()));
    let change = CheckLaneConfigsRequest { group: GROUP.into(), asks_for_lanes: true, client_ids: None };
    let refusal = rig.with(|shard, now| shard.check_lane_configs(change, now)).unwrap_err();
    assert!(refusal.message().contains("Kafka Streams"), "{refusal}");
}
