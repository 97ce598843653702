//! Offsets that transactions hold.

use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::{HoldOffsetsRequest, SettleOffsetsRequest, TransactionMarker};

use super::*;

impl Rig {
    pub(super) fn commit_in_transaction(
        &mut self,
        (producer_id, transaction): (i64, i32),
        commit: CommitOffsetsRequest,
    ) -> Result<(), ErrorCode> {
        let request = HoldOffsetsRequest { producer_id, transaction, commit: Some(Commit::Native(commit)) };
        self.with(|shard, now| shard.commit_transactional_offsets(request, now))
            .map(drop)
            .map_err(|error| error.code())
    }

    pub(super) fn complete_transaction(&mut self, (producer_id, number): (i64, i32), commit: bool) {
        let marker =
            Some(TransactionMarker { producer_id, number: Some(number), commit, ..Default::default() });
        self.with(|shard, now| {
            shard.complete_transaction(&SettleOffsetsRequest { group: GROUP.into(), marker }, now)
        })
        .unwrap();
    }
}

fn outside(offset: i64) -> CommitOffsetsRequest {
    commit("", 0, "t", 0, offset)
}

#[test]
fn a_partition_goes_to_nobody_until_the_transaction_with_its_offset_has_ended() {
    for (instance_id, commits) in [("", true), ("", false), ("static", true)] {
        let mut rig = Rig::new(&[("t", 1)]);
        let as_instance = |id| Join { instance_id: instance_id.into(), ..join(id, &["t"]) };
        rig.join(as_instance("a")).unwrap();
        let epoch = rig.epoch("a");
        rig.commit_in_transaction((7, 1), commit("a", epoch, "t", 0, 5)).unwrap();
        rig.leave("a", false);
        rig.fail_over();
        rig.join(as_instance("b")).unwrap();
        assert!(rig.reads("b").is_empty() && rig.assignments["b"].more_to_come);
        let fenced = if instance_id.is_empty() { ErrorCode::MemberFenced } else { ErrorCode::InstanceFenced };
        assert_eq!(rig.commit_in_transaction((7, 1), commit("a", epoch, "t", 0, 6)), Err(fenced));
        let stable = FetchOffsetsRequest { group: GROUP.into(), topics: vec![], require_stable: true };
        assert_eq!(rig.shard.fetch_offsets(&stable).unwrap_err().code(), ErrorCode::OffsetsPending);

        rig.complete_transaction((7, 1), commits);
        assert_eq!(rig.assignments["b"].topics[0].partitions[0].committed_offset, commits.then_some(5));
        rig.check_replay(&mut fastrand::Rng::with_seed(0));
    }
}

#[test]
fn a_member_that_dropped_its_partitions_gets_them_back_as_a_new_owner_would() {
    let mut rig = Rig::new(&[("t", 2)]);
    rig.join(join("a", &["t"])).unwrap();
    let epoch = rig.epoch("a");
    rig.commit_in_transaction((7, 1), commit("a", epoch, "t", 0, 5)).unwrap();
    rig.fail_over();
    let back = Join { member_epoch: epoch, dropped_partitions: true, ..join("a", &["t"]) };
    rig.join(back.clone()).unwrap();
    assert_eq!((&*rig.reads("a"), rig.assignments["a"].more_to_come), ("t1", true));
    for partition in 0..2 {
        assert_eq!(
            rig.commit_in_transaction((7, 1), commit("a", epoch, "t", partition, 6)),
            Err(ErrorCode::PartitionNotOwned)
        );
    }

    rig.complete_transaction((7, 1), true);
    let reconciled = rig.assignments["a"].clone();
    assert_eq!((&*rig.reads("a"), reconciled.topics[0].partitions[0].committed_offset), ("t0 t1", Some(5)));
    rig.join(back).unwrap();
    assert_eq!(rig.assignments["a"], reconciled, "a join that comes late takes nothing away");
    rig.check_replay(&mut fastrand::Rng::with_seed(0));
}

#[test]
fn a_members_epoch_rises_though_all_that_it_dropped_must_wait() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.join(join("a", &["t"])).unwrap();
    let epoch = rig.epoch("a");
    rig.commit_in_transaction((7, 1), commit("a", epoch, "t", 0, 5)).unwrap();
    rig.join(Join { member_epoch: epoch, dropped_partitions: true, ..join("a", &["t"]) }).unwrap();
    assert!(rig.reads("a").is_empty() && rig.epoch("a") > epoch);
}

#[test]
fn offsets_or_a_marker_that_come_late_change_nothing() {
    let mut rig = Rig::new(&[("t", 1)]);
    rig.complete_transaction((7, 1), false);
    assert_eq!(rig.commit_in_transaction((7, 1), outside(5)), Err(ErrorCode::NotInTransaction));
    rig.commit_in_transaction((7, 2), CommitOffsetsRequest { sequence: 2, ..outside(7) }).unwrap();
    assert_eq!(
        rig.commit_in_transaction((7, 2), CommitOffsetsRequest { sequence: 1, ..outside(6) }),
        Err(ErrorCode::TimedOut)
    );
    rig.complete_transaction((7, 1), true);
    assert_eq!(rig.offsets(), [0; 0]);
    rig.complete_transaction((7, 2), true);
    assert_eq!(rig.offsets(), [7]);
}

#[test]
fn of_two_offsets_that_both_commit_the_one_written_later_stands() {
    let mut rig = Rig::new(&[("t", 1)]);
    for (number, later_commits, expected) in [(1, true, 20), (2, false, 10)] {
        rig.commit_in_transaction((7, number), outside(10)).unwrap();
        rig.commit_in_transaction((8, number), outside(20)).unwrap();
        rig.complete_transaction((8, number), later_commits);
        rig.complete_transaction((7, number), true);
        assert_eq!(rig.offsets(), [expected]);
    }
    rig.commit_in_transaction((7, 3), outside(30)).unwrap();
    rig.commit(outside(40)).unwrap();
    rig.complete_transaction((7, 3), true);
    assert_eq!(rig.offsets(), [40]);
}
