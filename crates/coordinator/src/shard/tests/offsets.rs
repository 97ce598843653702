//! Commits, expiry, resets and deletions.

use anabranch_api::internal::Inspection;
use anabranch_api::internal::inspection::Query;
use anabranch_api::v1::offset_reset::{Current, Target};
use anabranch_api::v1::offset_spec::{Earliest, Latest, Spec};
use anabranch_api::v1::{
    DeleteGroupRequest, DeleteOffsetsRequest, OffsetReset, OffsetSpec, ResetOffsetsRequest, TopicPartitions,
};

use super::*;

fn whole(topic: &str) -> TopicPartitions {
    TopicPartitions { topic: topic.into(), partitions: vec![] }
}

/// Resets topic `t`, whose partitions run from 10 to 50, and returns the first new offset.
pub(super) fn reset(rig: &mut Rig, target: Target, dry_run: bool, id: &str) -> Result<i64, ErrorCode> {
    let resets = vec![OffsetReset { partitions: Some(whole("t")), target: Some(target) }];
    let request =
        ResetOffsetsRequest { share: false, group: GROUP.into(), resets, dry_run, request_id: id.into() };
    let response = rig.with(|shard, now| match shard.plan_reset(&request, now)? {
        ResetPlan::Done(response) => Ok(response),
        ResetPlan::Inspect(needed) => {
            let answer = |inspection: Inspection| {
                let found = match inspection.query {
                    Some(Query::TimestampMs(time)) if time < 99 => Some((30, time)),
                    _ => None,
                };
                (inspection, PartitionOffsets { start: 10, stable: 15, end: 50, found, ..Default::default() })
            };
            shard.reset(&request, needed.into_iter().map(answer).collect(), now)
        }
    });
    response.map(|response| response.offsets[0].new_offset).map_err(|error: Error| error.code())
}

#[test]
fn only_the_owner_commits_and_only_for_its_present_tenure() {
    let mut rig = Rig::pair(join("a", &["t"]));
    let epoch = rig.epoch("a");
    assert_eq!(rig.commit(commit("a", epoch, "t", 1, 1)), Err(ErrorCode::PartitionNotOwned));
    assert_eq!(rig.commit(commit("", 0, "t", 0, 1)), Err(ErrorCode::GroupNotEmpty));
    rig.leave("b", false);
    assert_eq!(rig.commit(commit("b", 1, "t", 1, 1)), Err(ErrorCode::MemberFenced));
    assert_eq!(rig.commit(commit("a", epoch, "t", 1, 1)), Err(ErrorCode::PartitionNotOwned));
    assert_eq!(rig.commit(commit("a", epoch, "t", 0, 1)), Ok(()));
    assert_eq!(rig.commit(commit("a", rig.epoch("a"), "t", 1, 2)), Ok(()));
    assert_eq!(rig.offsets(), [1, 2]);
}

#[test]
fn a_delayed_commit_cannot_undo_a_later_one_even_after_a_failover() {
    let mut rig = Rig::pair(join("a", &["t"]));
    let numbered = |sequence| CommitOffsetsRequest { sequence, ..commit("a", 1, "t", 0, sequence as i64) };
    rig.commit(numbered(2)).unwrap();
    rig.fail_over();
    assert_eq!((rig.commit(numbered(2)), rig.commit(numbered(1))), (Ok(()), Err(ErrorCode::TimedOut)));
    rig.pass(40);
    assert_eq!((rig.offsets(), rig.describe().members[0].since_last_commit_ms), (vec![2], Some(40)));
}

#[test]
fn a_bad_offset_is_refused_and_creates_no_group() {
    let mut rig = Rig::new(&[("t", 1)]);
    let mut stale = commit("", 0, "t", 0, 1);
    let mut wordy = commit("", 0, "t", 0, 1);
    stale.offsets[0].topic_id = TopicId([9; 16]).to_bytes();
    wordy.offsets[0].metadata = "x".repeat(4097);
    assert_eq!(rig.commit(stale), Err(ErrorCode::UnknownTopic));
    assert_eq!(rig.commit(wordy), Err(ErrorCode::OffsetMetadataTooLarge));
    assert_eq!(rig.commit(commit("", 0, "t", -1, 1)), Err(ErrorCode::UnknownPartition));
    assert_eq!(rig.commit(commit("", 0, "t", 0, -1)), Err(ErrorCode::InvalidRequest));
    assert_eq!(rig.shard.describe(GROUP, rig.now).unwrap_err().code(), ErrorCode::UnknownGroup);
}

#[test]
fn offsets_expire_from_their_commit_if_unread_and_else_from_when_the_group_emptied() {
    let mut rig = Rig::new(&[("t", 1), ("u", 1)]);
    let retention_ms = rig.image.cluster_settings().offsets_retention_ms;
    rig.commit(commit("", 0, "t", 0, 1)).unwrap();
    rig.commit(commit("", 0, "u", 0, 2)).unwrap();
    rig.pass(retention_ms - 1);
    rig.join(join("a", &["t"])).unwrap();
    assert_eq!(rig.offsets(), [1, 2]);
    rig.pass(2000);
    assert_eq!(rig.offsets(), [1]);
    rig.leave("a", false);
    rig.pass(retention_ms - 1);
    rig.fail_over();
    assert_eq!(rig.offsets(), [1]);
    rig.pass(1000);
    assert!(rig.shard.groups.is_empty() && rig.shard.next_deadline_ms().is_none());
}

#[test]
fn a_redrive_keeps_its_offsets_in_the_dead_letter_topic() {
    let mut rig = Rig::new(&[("t", 1), ("u", 1)]);
    for topic in ["t", "u"] {
        rig.commit(CommitOffsetsRequest { group: "redrive.t".into(), ..commit("", 0, topic, 0, 1) }).unwrap();
    }
    rig.pass(2 * rig.image.cluster_settings().offsets_retention_ms);
    let request = FetchOffsetsRequest { group: "redrive.t".into(), ..Default::default() };
    let kept = rig.shard.fetch_offsets(&request).unwrap().offsets;
    assert_eq!(kept.iter().map(|committed| &committed.topic).collect::<Vec<_>>(), ["t"]);
}

#[test]
fn no_offset_expires_by_a_clock_that_is_doubted() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.commit(commit("", 0, "t", 0, 1)).unwrap();
    rig.now.wall_is_doubted = true;
    rig.now.wall_ms += rig.image.cluster_settings().offsets_retention_ms;
    rig.fail_over();
    rig.pass(5000);
    assert_eq!(rig.offsets(), [1]);
    rig.now.wall_is_doubted = false;
    rig.pass(1000);
    assert!(rig.shard.groups.is_empty());
}

#[test]
fn every_reset_mode_lands_within_the_partition() {
    let mut rig = Rig::new(&[("t", 1)]);
    let spec = |spec| Target::Spec(OffsetSpec { spec: Some(spec) });
    assert_eq!(reset(&mut rig, Target::ShiftBy(1), false, ""), Err(ErrorCode::NoCommittedOffset));
    assert_eq!((reset(&mut rig, Target::Current(Current {}), true, "dry"), rig.log.len()), (Ok(50), 0));
    for (target, expected) in [
        (spec(Spec::Earliest(Earliest {})), 10),
        (spec(Spec::Latest(Latest {})), 50),
        (spec(Spec::TimestampMs(5)), 30),
        (Target::Current(Current {}), 30),
        (spec(Spec::TimestampMs(99)), 50),
        (Target::ShiftBy(-2), 48),
        (Target::ShiftBy(i64::MAX), 50),
        (Target::Offset(-4), 10),
    ] {
        assert_eq!((reset(&mut rig, target, false, ""), rig.offsets()), (Ok(expected), vec![expected]));
    }
    rig.join(join("a", &["t"])).unwrap();
    assert_eq!(reset(&mut rig, Target::Offset(20), true, ""), Ok(20));
    assert_eq!(rig.offsets(), [10], "a dry run stores nothing");
}

#[test]
fn a_retried_shift_moves_once() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.commit(commit("", 0, "t", 0, 20)).unwrap();
    assert_eq!(reset(&mut rig, Target::ShiftBy(-2), false, "r"), Ok(18));
    rig.fail_over();
    assert_eq!((reset(&mut rig, Target::ShiftBy(-2), false, "r"), rig.offsets()), (Ok(18), vec![18]));
}

#[test]
fn only_what_no_member_uses_can_be_deleted() {
    let mut rig = Rig::new(&[("t", 1), ("u", 1)]);
    let forget = |rig: &mut Rig, topic| {
        let request = DeleteOffsetsRequest { group: GROUP.into(), topics: vec![whole(topic)] };
        rig.with(|shard, now| shard.delete_offsets(&request, now)).map(drop).map_err(|error| error.code())
    };
    let delete = |rig: &mut Rig, id: &str| {
        let request = DeleteGroupRequest { group: GROUP.into(), request_id: id.into() };
        rig.with(|shard, now| shard.delete_group(&request, now)).map_err(|error| error.code())
    };
    rig.commit(commit("", 0, "t", 0, 1)).unwrap();
    rig.commit(commit("", 0, "u", 0, 2)).unwrap();
    rig.join(join("a", &["t"])).unwrap();
    assert_eq!([forget(&mut rig, "t"), delete(&mut rig, "d")], [Err(ErrorCode::GroupNotEmpty); 2]);
    assert_eq!((forget(&mut rig, "u"), rig.offsets()), (Ok(()), vec![1]));

    rig.leave("a", false);
    assert_eq!(delete(&mut rig, "d"), Ok(()));
    rig.fail_over();
    assert_eq!([delete(&mut rig, "d"), delete(&mut rig, "e")], [Ok(()), Err(ErrorCode::UnknownGroup)]);
    assert!(rig.shard.list().is_empty() && rig.offsets().is_empty());
}
