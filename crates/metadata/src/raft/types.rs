//! The types with which openraft is instantiated.

use std::fmt;

use bytes::Bytes;
use openraft::type_config::alias;

openraft::declare_raft_types!(
    /// The reply to a proposal says whether it was applied.
    pub(crate) Types: D = Proposal, R = bool, Node = Store
);

pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;
pub(crate) type Membership = openraft::Membership<u64, Store>;
pub(crate) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
/// A snapshot's data is the whole content of its file.
pub(crate) type Snapshot = alias::SnapshotOf<Types, Bytes>;

/// An encoded delta. It stays encoded so that a node stores fields that it does not know.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Proposal(pub(crate) Bytes);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a delta of {} bytes", self.0.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Identifies a node's data directory, so that an emptied one is not taken for the member it was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Store(pub(crate) u64);
