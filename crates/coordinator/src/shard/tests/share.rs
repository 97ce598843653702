//! Share groups' members, and what keeps them apart from groups of the other types.

use anabranch_api::internal::{
    CheckLaneConfigsRequest, CommitKafkaOffsetsRequest, ImportOffsetsRequest, ShareHeartbeatRequest,
    ShareHeartbeatResponse, TopicNames,
};
use anabranch_api::v1::{DeleteGroupRequest, GroupState};

use super::*;

const SESSION_TIMEOUT_MS: i64 = 45_000;

impl Rig {
    /// A rig whose cluster version allows share groups.
    pub(super) fn for_share_groups(topics: &[(&str, usize)]) -> Self {
        let mut rig = Self::new(topics);
        rig.image.cluster =
            Some(anabranch_api::internal::ClusterInfo { cluster_version: 2, ..Default::default() });
        rig.publish();
        rig
    }

    pub(super) fn share_beat(
        &mut self,
        member: &str,
        member_epoch: i32,
        topics: Option<&[&str]>,
    ) -> Result<ShareHeartbeatResponse, ErrorCode> {
        let topics =
            topics.map(|names| TopicNames { names: names.iter().map(ToString::to_string).collect() });
        let request = ShareHeartbeatRequest {
            group: GROUP.into(),
            member_id: member.into(),
            member_epoch,
            rack: None,
            topics,
        };
        self.with(|shard, now| shard.share_heartbeat(request, "app", "127.0.0.9", now))
            .map_err(|error| error.code())
    }

    pub(super) fn share_join(&mut self, member: &str, topics: &[&str]) -> ShareHeartbeatResponse {
        self.share_beat(member, 0, Some(topics)).unwrap()
    }

    pub(super) fn share_leave(&mut self, member: &str) {
        assert_eq!(self.share_beat(member, -1, None).unwrap().member_epoch, -1);
    }

    pub(super) fn delete_share_group(&mut self) -> Result<(), ErrorCode> {
        let request = DeleteGroupRequest { group: GROUP.into(), request_id: String::new() };
        self.with(|shard, now| shard.delete_group(&request, now)).map_err(|error| error.code())
    }
}

/// Such as `t0 t1`, if the response has an assignment.
fn assigned(response: &ShareHeartbeatResponse) -> Option<String> {
    let topics = response.assignment.as_ref()?.topics.iter();
    let names = topics.flat_map(|of| of.partitions.iter().map(|index| format!("{}{index}", of.topic)));
    Some(names.collect::<Vec<_>>().join(" "))
}

#[test]
fn a_member_hears_of_its_assignment_until_it_has_confirmed_it() {
    let mut rig = Rig::for_share_groups(&[("t", 2)]);
    let first = rig.share_join("a", &["t"]);
    assert_eq!(assigned(&first).unwrap(), "t0 t1");
    assert_eq!(assigned(&rig.share_join("b", &["t"])).unwrap(), "t1");

    let lost = rig.share_beat("a", first.member_epoch, None).unwrap();
    assert_eq!(assigned(&lost).unwrap(), "t0");
    assert_eq!(rig.share_beat("a", first.member_epoch, None).unwrap(), lost);
    let written = rig.log.len();
    assert_eq!(assigned(&rig.share_beat("a", lost.member_epoch, None).unwrap()), None);
    assert_eq!(rig.log.len(), written, "a plain heartbeat stores nothing");

    assert_eq!(rig.share_beat("a", lost.member_epoch + 1, None), Err(ErrorCode::StaleMemberEpoch));
    assert_eq!(rig.share_beat("c", 1, None), Err(ErrorCode::MemberFenced));
}

#[test]
fn a_silent_member_goes_after_its_session_timeout_which_a_failover_restarts() {
    let mut rig = Rig::for_share_groups(&[("t", 2)]);
    rig.share_join("a", &["t"]);
    let epoch = rig.share_join("b", &["t"]).member_epoch;
    rig.pass(SESSION_TIMEOUT_MS - 1);
    rig.fail_over();
    rig.pass(SESSION_TIMEOUT_MS - 1);
    assert_eq!(assigned(&rig.share_beat("b", epoch, None).unwrap()), None);
    rig.pass(1);
    assert_eq!(rig.cause(), "member a missed its session timeout");
    assert_eq!(assigned(&rig.share_beat("b", epoch, None).unwrap()).unwrap(), "t0 t1");
}

#[test]
fn assignments_follow_the_topics_with_or_without_a_coordinator() {
    let mut rig = Rig::for_share_groups(&[]);
    let epoch = rig.share_join("a", &["t", "u"]).member_epoch;
    let now_reads = |rig: &mut Rig| assigned(&rig.share_beat("a", epoch, None).unwrap()).unwrap();
    rig.put_topic("t", 1);
    assert_eq!(now_reads(&mut rig), "t0");
    put_topic(&mut rig.image, "u", 2);
    rig.fail_over();
    assert_eq!(now_reads(&mut rig), "t0 u0 u1");
    rig.delete_topic("u");
    assert_eq!(now_reads(&mut rig), "t0");
}

#[test]
fn a_full_group_takes_back_only_its_own_members() {
    let mut rig = Rig::for_share_groups(&[("t", 1)]);
    rig.image.settings = Arc::new([("group.share.max.size".to_owned(), "1".to_owned())].into());
    rig.publish();
    rig.share_join("a", &["t"]);
    assert_eq!(rig.share_beat("b", 0, Some(&["t"])), Err(ErrorCode::GroupFull));
    assert_eq!(assigned(&rig.share_join("a", &["t"])).unwrap(), "t0");
}

#[test]
fn share_groups_wait_for_cluster_version_2() {
    let mut rig = Rig::new(&[("t", 1)]);
    assert_eq!(rig.share_beat("a", 0, Some(&["t"])), Err(ErrorCode::Unsupported));
    assert_eq!(rig.log, []);
}

#[test]
fn an_empty_share_group_keeps_its_name_from_other_types_until_it_is_deleted() {
    let mut rig = Rig::for_share_groups(&[("t", 1)]);
    rig.share_join("a", &["t"]);
    assert_eq!(rig.delete_share_group(), Err(ErrorCode::GroupNotEmpty));
    rig.share_leave("a");
    rig.pass(30 * 24 * 3_600_000);
    rig.fail_over();
    assert_eq!(rig.describe().state(), GroupState::Empty);

    let group = || GROUP.to_owned();
    let from_outside = CommitKafkaOffsetsRequest { group: group(), generation: -1, ..Default::default() };
    let import = ImportOffsetsRequest { group: group(), ..Default::default() };
    let lanes = CheckLaneConfigsRequest { group: group(), asks_for_lanes: true, client_ids: None };
    for refusal in [
        rig.join(join("n", &["t"])).err(),
        rig.with(|shard, now| shard.commit(commit("", 0, "t", 0, 5), now)).err(),
        rig.with(|shard, now| shard.commit_kafka_offsets(from_outside, now)).err(),
        rig.with(|shard, now| shard.import_offsets(import, now)).err(),
        rig.with(|shard, now| shard.set_paused(GROUP, true, now)).err(),
        rig.with(|shard, now| shard.check_lane_configs(lanes, now)).err(),
    ] {
        let refusal = refusal.unwrap();
        assert!(refusal.message().contains("is a share group"), "{refusal}");
    }

    assert_eq!(rig.delete_share_group(), Ok(()));
    assert_eq!(rig.commit(commit("", 0, "t", 0, 5)), Ok(()));
    assert_eq!(rig.share_beat("a", 0, Some(&["t"])), Err(ErrorCode::UnknownGroup));
}
