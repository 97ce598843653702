//! The classic protocol's waits, limits and stored state. The tests on the wire cover its answers.

use anabranch_api::internal::{
    ClassicProtocol, CommitKafkaOffsetsRequest, HeartbeatClassicRequest, JoinClassicRequest,
    JoinClassicResponse, LeaveClassicRequest, MemberIdentity, SyncClassicRequest,
};
use anabranch_api::v1::GroupState;
use anabranch_api::v1::GroupType;
use bytes::Bytes;

use super::*;

pub(super) const SESSION_MS: i64 = 10_000;
pub(super) const REBALANCE_MS: i64 = 60_000;
const READS_T: &[u8] = b"\0\0\0\0\0\x01\0\x01t";
const OWNS_T1: &[u8] = b"\0\0\0\0\0\x01\0\x01t\0\0\0\x02\0\0\0\x01\0\0\0\x09";

pub(super) fn who(member: &str, instance: &str) -> Option<MemberIdentity> {
    Some(MemberIdentity { member_id: member.into(), instance_id: instance.into() })
}

pub(super) fn request(member: &str, instance: &str, protocols: &[&str]) -> JoinClassicRequest {
    let protocol =
        |name: &&str| ClassicProtocol { name: (*name).into(), metadata: Bytes::from_static(READS_T) };
    JoinClassicRequest {
        group: GROUP.into(),
        member: who(member, instance),
        session_timeout_ms: SESSION_MS as i32,
        rebalance_timeout_ms: REBALANCE_MS as i32,
        protocol_type: "consumer".into(),
        protocols: protocols.iter().map(protocol).collect(),
        ..JoinClassicRequest::default()
    }
}

impl Rig {
    fn wait(&mut self, handler: impl FnOnce(&mut Shard, CallId, Time) -> Result<()>) -> CallId {
        self.calls += 1;
        let call_id = CallId(self.calls);
        if let Err(error) = self.with(|shard, now| handler(shard, call_id, now)) {
            assert!(self.answers.insert(call_id, Err(error)).is_none(), "a call that fails does not wait");
        }
        call_id
    }

    pub(super) fn join_classic(&mut self, request: JoinClassicRequest) -> CallId {
        let origin = self.origin();
        self.wait(|shard, call_id, now| {
            shard.join_classic(call_id, ClassicJoiner::checked(request, origin)?, now)
        })
    }

    pub(super) fn sync(&mut self, joined: &JoinClassicResponse, assign: impl Fn(&str) -> Bytes) -> CallId {
        let request = SyncClassicRequest {
            group: GROUP.into(),
            member: who(&joined.member_id, ""),
            generation: joined.generation,
            assignments: joined.members.iter().map(|m| (m.member_id.clone(), assign(&m.member_id))).collect(),
            ..SyncClassicRequest::default()
        };
        self.wait(|shard, call_id, now| shard.sync_classic(call_id, request, now))
    }

    pub(super) fn beat_classic(&mut self, joined: &JoinClassicResponse) -> Result<(), ErrorCode> {
        let member = who(&joined.member_id, "");
        let generation = joined.generation;
        let request = HeartbeatClassicRequest { group: GROUP.into(), member, generation };
        self.with(|shard, now| shard.heartbeat_classic(request, now)).map_err(|error| error.code())
    }

    pub(super) fn leave_classic(&mut self, member: &str) {
        let request =
            LeaveClassicRequest { group: GROUP.into(), members: who(member, "").into_iter().collect() };
        self.with(|shard, now| shard.leave_classic(&request, now)).unwrap();
    }

    pub(super) fn commit_kafka(
        &mut self,
        member: &str,
        generation: i32,
        topic: &str,
        partition: i32,
    ) -> Result<(), ErrorCode> {
        let request = CommitKafkaOffsetsRequest {
            group: GROUP.into(),
            member: who(member, ""),
            generation,
            offsets: commit("", 0, topic, partition, 5).offsets,
            knows_epochs: true,
        };
        let response =
            self.with(|shard, now| shard.commit_kafka_offsets(request, now)).map_err(|e| e.code())?;
        response.get_refused(0).map_or(Ok(()), Err)
    }

    pub(super) fn joined(&self, call_id: CallId) -> JoinClassicResponse {
        match &self.answers[&call_id] {
            Ok(Answer::Joined(joined)) => joined.clone(),
            other => panic!("a join got {other:?}"),
        }
    }

    fn refusal(&mut self, request: JoinClassicRequest) -> ErrorCode {
        let call_id = self.join_classic(request);
        self.answers[&call_id].as_ref().unwrap_err().code()
    }

    /// A stable group of one, which owns `t1`.
    fn alone(request: JoinClassicRequest) -> (Self, JoinClassicResponse) {
        let mut rig = Self::new(&[("t", 2), ("u", 1)]);
        let call_id = rig.join_classic(request);
        let joined = rig.joined(call_id);
        rig.sync(&joined, |_| Bytes::from_static(OWNS_T1));
        (rig, joined)
    }

    fn pass_beating(&mut self, ms: i64, member: &JoinClassicResponse) {
        for _ in 0..ms / 1000 {
            _ = self.beat_classic(member);
            self.pass(1000);
        }
    }
}

fn newcomer() -> JoinClassicRequest {
    request("", "", &["range"])
}

#[test]
fn the_initial_delay_is_renewed_while_members_keep_coming_but_not_past_the_rebalance_timeout() {
    for (rebalance_timeout_ms, expected_ms) in [(60_000, 9000), (7000, 7000)] {
        let mut rig = Rig::new(&[]);
        rig.settings.initial_rebalance_delay_ms = 3000;
        rig.fail_over();
        let mut call_ids = Vec::new();
        for _ in 0..3 {
            call_ids.push(rig.join_classic(JoinClassicRequest { rebalance_timeout_ms, ..newcomer() }));
            rig.pass(2000);
        }
        rig.pass(expected_ms - 6001);
        assert!(rig.answers.is_empty());
        rig.pass(1);
        let first = rig.joined(call_ids[0]);
        assert_eq!((first.generation, first.members.len(), &first.leader), (1, 3, &first.member_id));
    }
}

#[test]
fn a_join_outlasts_its_session_timeout_and_ends_when_the_rebalance_timeout_does() {
    let (mut rig, a) = Rig::alone(JoinClassicRequest { rebalance_timeout_ms: 900_000, ..newcomer() });
    let b = rig.join_classic(newcomer());
    rig.pass_beating(899_000, &a);
    assert!(!rig.answers.contains_key(&b));
    rig.pass(1000);
    assert_eq!(rig.joined(b).members.len(), 1);
    assert_eq!(rig.beat_classic(&a), Err(ErrorCode::MemberFenced));
}

#[test]
fn a_silent_member_and_an_unused_id_hold_up_a_rebalance_only_for_their_sessions() {
    let (mut rig, _) = Rig::alone(newcomer());
    rig.pass(1000);
    let pending_members = rig.join_classic(JoinClassicRequest { takes_id_first: true, ..newcomer() });
    let b = rig.join_classic(newcomer());
    rig.pass(SESSION_MS - 1);
    assert!(!rig.answers.contains_key(&b) && rig.describe().members.len() == 1);
    rig.pass(1);
    assert_eq!(rig.joined(b).generation, 2);
    let late = request(&rig.joined(pending_members).member_id, "", &["range"]);
    assert_eq!(rig.refusal(late), ErrorCode::MemberFenced);
}

#[test]
fn a_static_member_that_misses_a_rebalance_stays_but_does_not_lead() {
    let (mut rig, a) = Rig::alone(request("", "host-1", &["range"]));
    let b = rig.join_classic(newcomer());
    rig.pass_beating(REBALANCE_MS, &a);
    let b = rig.joined(b);
    assert_eq!((b.members.len(), &b.leader), (2, &b.member_id));
    assert_eq!(rig.beat_classic(&a), Err(ErrorCode::StaleGeneration));
}

#[test]
fn a_new_coordinator_takes_up_each_phase() {
    let (mut rig, a) = Rig::alone(newcomer());
    rig.fail_over();
    assert_eq!(rig.beat_classic(&a), Ok(()));

    let b = rig.join_classic(JoinClassicRequest { takes_id_first: true, ..newcomer() });
    let rejoins = [a.member_id.clone(), rig.joined(b).member_id].map(|id| request(&id, "", &["range"]));
    rig.join_classic(rejoins[1].clone());
    rig.fail_over();
    assert_eq!(rig.beat_classic(&a), Err(ErrorCode::RebalanceInProgress));
    let [a, b] = rejoins.map(|request| rig.join_classic(request)).map(|call_id| rig.joined(call_id));

    rig.fail_over();
    let call_id = rig.sync(&b, |_| Bytes::new());
    rig.sync(&a, |id| id.to_owned().into());
    assert!(matches!(&rig.answers[&call_id], Ok(Answer::Synced(synced)) if synced.assignment == b.member_id));

    rig.fail_over();
    rig.pass(SESSION_MS);
    assert_eq!(rig.describe().state(), GroupState::Empty);
}

#[test]
fn a_description_reads_the_consumers_bytes_and_skips_partitions_that_do_not_exist() {
    let (mut rig, a) = Rig::alone(newcomer());
    let group = rig.describe();
    assert_eq!(
        (group.r#type(), group.state(), &*group.assignor),
        (GroupType::Classic, GroupState::Stable, "range")
    );
    assert_eq!(group.members[0].subscription.as_ref().unwrap().topics, ["t"]);
    let rows: Vec<_> = group.partitions.iter().map(|row| (row.partition, &row.member_id)).collect();
    assert_eq!(rows, [(1, &a.member_id)]);

    rig.join_classic(JoinClassicRequest { reason: "starting\n".into(), ..newcomer() });
    assert!(rig.describe().assignor.is_empty() && rig.cause().ends_with("joined: starting"));
}

#[test]
fn offsets_expire_unless_a_classic_member_subscribes_or_may() {
    for (protocol_type, kept) in [("consumer", 1), ("connect", 2)] {
        let long = JoinClassicRequest {
            session_timeout_ms: 1_800_000,
            protocol_type: protocol_type.into(),
            ..newcomer()
        };
        let (mut rig, a) = Rig::alone(long);
        ["t", "u"].into_iter().for_each(|topic| rig.commit_kafka(&a.member_id, 1, topic, 0).unwrap());
        let retention_ms = rig.shard.context.retention_ms;
        for _ in 0..=retention_ms / 1_000_000 {
            rig.beat_classic(&a).unwrap();
            rig.pass(1_000_000);
        }
        assert_eq!(rig.offsets().len(), kept);
        rig.leave_classic(&a.member_id);
        rig.pass(retention_ms - 1000);
        assert_eq!(rig.offsets().len(), kept);
        rig.pass(2000);
        assert!(rig.shard.groups.is_empty() && rig.shard.next_deadline_ms().is_none());
    }
}

#[test]
fn what_members_can_make_a_group_hold_is_bounded() {
    let heavy = || {
        let protocols = vec![ClassicProtocol { name: "range".into(), metadata: vec![0; 9 << 20].into() }];
        JoinClassicRequest { protocols, ..newcomer() }
    };
    let (mut rig, _) = Rig::alone(heavy());
    assert_eq!(rig.refusal(heavy()), ErrorCode::GroupFull);
    assert_eq!(rig.refusal(request("", "", &["range"; 101])), ErrorCode::InvalidRequest);

    let mut rig = Rig::new(&[]);
    let asks_for_id = || JoinClassicRequest { takes_id_first: true, ..newcomer() };
    (0..crate::limits::MAX_MEMBERS_PER_GROUP).for_each(|_| _ = rig.join_classic(asks_for_id()));
    assert_eq!(rig.refusal(asks_for_id()), ErrorCode::GroupFull);
    rig.pass(SESSION_MS);
    assert!(rig.shard.groups.is_empty() && rig.log.is_empty());
}

#[test]
fn the_two_types_take_turns_and_share_the_offsets() {
    let (mut rig, a) = Rig::alone(newcomer());
    rig.commit_kafka(&a.member_id, 1, "t", 1).unwrap();
    assert_eq!(rig.join(join("n", &["t"])).unwrap_err().code(), ErrorCode::InconsistentGroupProtocol);
    assert_eq!(rig.commit(commit("", 0, "t", 0, 1)), Err(ErrorCode::GroupNotEmpty));
    rig.leave_classic(&a.member_id);

    rig.join(join("n", &["t"])).unwrap();
    assert_eq!(rig.assignments["n"].topics[0].partitions[1].committed_offset, Some(5));
    assert_eq!(rig.describe().r#type(), GroupType::Consumer);
    assert_eq!(rig.refusal(newcomer()), ErrorCode::InconsistentGroupProtocol);
    rig.leave("n", true);

    let call_id = rig.join_classic(newcomer());
    assert!(rig.joined(call_id).generation > a.generation && rig.offsets() == [5]);
}
