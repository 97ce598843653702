//! What must hold of every change that a handler makes to a group.
//!
//! Replay is not checked: compaction can leave records in an order that no handler wrote them in.

use anabranch_cluster::PartitionId;

use super::group::Group;
use super::group_type::GroupType;
use crate::model::{MemberAssignment, MemberId};
use crate::store::Change;

impl Group {
    /// Panics if `change` would break an invariant. No request can cause that, only a bug.
    pub(super) fn assert_may_apply(&self, change: &Change) {
        match change {
            Change::Info(Some(info)) => {
                assert!(info.epoch >= self.epoch(), "a group's epoch never falls");
                assert!(self.info.is_none() || info.share == self.is_share(), "a share group stays one");
            }
            Change::Share(_) => assert!(self.is_share(), "only a share group has share state"),
            Change::Info(None) => {
                assert_eq!(self.member_count(), 0, "only an empty group is removed");
                assert!(self.offsets.is_empty(), "a group is removed after its offsets");
                assert!(self.share.is_empty(), "a share group is removed after its state");
            }
            Change::Member(_, Some(_)) => self.assert_may_join(GroupType::Consumer),
            Change::ClassicMember(_, Some(_)) => self.assert_may_join(GroupType::Classic),
            Change::Assignment(id, Some(assignment)) => self.assert_may_own(id, assignment),
            Change::LastCommit(id, Some(_)) => {
                assert!(self.members.contains_key(id), "only a member has a last commit")
            }
            Change::Offset(partition, Some(_)) => {
                assert!(self.info.is_some(), "an offset belongs to a group that exists");
                assert!(!self.is_share(), "a share group commits no offsets");
                assert!(self.baselines.contains_key(&partition.topic), "a topic with offsets has a baseline");
            }
            Change::Layout(topic, Some(_)) => assert!(
                self.owners.range(PartitionId::all_of(*topic)).next().is_none(),
                "a topic's width changes only while nobody owns any of it"
            ),
            Change::Transaction(_, Some(transaction)) => assert!(
                transaction.end_time_ms.is_none() || transaction.offsets.is_empty(),
                "a transaction that has ended holds no offsets"
            ),
            _ => {}
        }
    }

    fn assert_may_join(&self, member_type: GroupType) {
        assert!(
            self.active_type().is_none_or(|active| active == member_type),
            "a group's members are of one type"
        );
    }

    fn assert_may_own(&self, id: &MemberId, assignment: &MemberAssignment) {
        let member = self.members.get(id).expect("only a member has an assignment");
        assert!(assignment.epoch >= member.assignment.epoch, "a member's epoch never falls");
        assert!(assignment.target.is_sorted(), "a target is sorted");
        for (partition, ownership) in &assignment.owned {
            assert!(self.owners.get(partition).is_none_or(|owner| owner == id), "a partition has one owner");
            assert!(
                ownership.assigned <= assignment.epoch,
                "a partition is not assigned in an epoch to come"
            );
        }
    }
}
