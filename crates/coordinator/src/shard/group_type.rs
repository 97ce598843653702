//! A group's type, which says whose rules its members follow.

use std::fmt;

use anabranch_api::internal::StoredGroup;
use anabranch_api::v1;

use super::group::Group;

/// Kafka's `GroupType`. Match on it with no wildcard, so that a new type shows every rule that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GroupType {
    /// One of the members assigns, through `JoinGroup` and `SyncGroup`.
    Classic,
    /// The coordinator assigns, to KIP-848 members and native members alike.
    Consumer,
    /// Members share partitions, and acknowledge records one by one (KIP-932).
    Share,
}

impl Group {
    /// The type of the group's members, or of its last ones. As in Kafka, a group that never had a member is classic.
    ///
    /// Only a share group's type is stored. Otherwise a first member is written before the group's own record, so the members decide.
    pub(super) fn group_type(&self) -> GroupType {
        if self.is_share() {
            return GroupType::Share;
        }
        if !self.members.is_empty() {
            return GroupType::Consumer;
        }
        if !self.classic.members.is_empty() {
            return GroupType::Classic;
        }
        match &self.info {
            Some(StoredGroup { classic: None, epoch: 1.., .. }) => GroupType::Consumer,
            _ => GroupType::Classic,
        }
    }

    /// The type that a member must have to join. An empty group has none, and takes the type of its next member,
    /// unless it is a share group.
    pub(super) fn active_type(&self) -> Option<GroupType> {
        (self.member_count() > 0 || self.is_share()).then(|| self.group_type())
    }
}

impl fmt::Display for GroupType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
            Self::Share => "share",
        })
    }
}

impl From<GroupType> for v1::GroupType {
    fn from(group_type: GroupType) -> Self {
        match group_type {
            GroupType::Classic => Self::Classic,
            GroupType::Consumer => Self::Consumer,
            GroupType::Share => Self::Share,
        }
    }
}
