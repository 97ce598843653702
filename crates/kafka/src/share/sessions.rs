//! Share sessions: which partitions each member reads from this broker, and the epoch that orders its requests.
//!
//! A session is known by its group and member, so any connection may use it. It ends with the connection that opened it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anabranch_cluster::PartitionId;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

pub(super) const OPENING_EPOCH: i32 = 0;
pub(super) const CLOSING_EPOCH: i32 = -1;
const FIRST_EPOCH: i32 = 1;
/// Over all sessions. They then take about 40 MB.
const MAX_PARTITIONS: usize = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct SessionKey {
    pub(super) group: Arc<str>,
    pub(super) member_id: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ConnectionId(u64);

impl ConnectionId {
    pub(super) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Debug)]
struct Session {
    opened_by: ConnectionId,
    /// What the next request must have.
    epoch: i32,
    partitions: BTreeSet<PartitionId>,
    /// It ends a fetch that is waiting on another connection.
    ending: DropGuard,
}

/// The sessions of one listener.
#[derive(Debug, Default)]
pub(crate) struct Sessions(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    sessions: HashMap<SessionKey, Session>,
    partition_count: usize,
}

impl Table {
    fn remove(&mut self, key: &SessionKey) -> Option<Session> {
        let session = self.sessions.remove(key)?;
        self.partition_count -= session.partitions.len();
        Some(session)
    }

    /// Returns the session's partitions.
    fn insert(&mut self, key: &SessionKey, session: Session) -> Result<Vec<PartitionId>, ResponseError> {
        if self.partition_count + session.partitions.len() > MAX_PARTITIONS {
            return Err(ResponseError::ShareSessionLimitReached);
        }
        let partitions = Vec::from_iter(session.partitions.iter().copied());
        self.partition_count += partitions.len();
        self.sessions.insert(key.clone(), session);
        Ok(partitions)
    }
}

impl Sessions {
    /// Replaces any session that the member has, whose locks it keeps. Returns the session's partitions.
    pub(super) fn open(
        &self,
        key: &SessionKey,
        opened_by: ConnectionId,
        partitions: BTreeSet<PartitionId>,
        max_sessions: usize,
    ) -> Result<Vec<PartitionId>, ResponseError> {
        let mut table = self.0.lock();
        table.remove(key);
        if table.sessions.len() >= max_sessions {
            return Err(ResponseError::ShareSessionLimitReached);
        }
        let ending = CancellationToken::new().drop_guard();
        table.insert(key, Session { opened_by, epoch: FIRST_EPOCH, partitions, ending })
    }

    /// Takes a request with the session's epoch. Returns the session's partitions.
    pub(super) fn advance(
        &self,
        key: &SessionKey,
        epoch: i32,
        added: impl IntoIterator<Item = PartitionId>,
        forgotten: &[PartitionId],
    ) -> Result<Vec<PartitionId>, ResponseError> {
        let mut table = self.0.lock();
        if table.sessions.get(key).is_some_and(|session| session.epoch != epoch) {
            return Err(ResponseError::InvalidShareSessionEpoch);
        }
        let mut session = table.remove(key).ok_or(ResponseError::ShareSessionNotFound)?;
        session.epoch = epoch.checked_add(1).unwrap_or(FIRST_EPOCH);
        session.partitions.extend(added);
        for partition in forgotten {
            session.partitions.remove(partition);
        }
        table.insert(key, session)
    }

    /// Resolves once the session that the member has now is closed or replaced.
    pub(super) fn ended(&self, key: &SessionKey) -> impl Future<Output = ()> + use<> {
        let ending = self.0.lock().sessions.get(key).map(|session| session.ending.token().clone());
        async move {
            if let Some(ending) = ending {
                ending.cancelled().await;
            }
        }
    }

    pub(super) fn close(&self, key: &SessionKey) -> Result<(), ResponseError> {
        self.0.lock().remove(key).map(drop).ok_or(ResponseError::ShareSessionNotFound)
    }

    /// Ends the sessions that a connection opened, and returns their keys.
    pub(super) fn end_all_of(&self, connection: ConnectionId) -> Vec<SessionKey> {
        let mut table = self.0.lock();
        let opened = table.sessions.iter().filter(|(_, session)| session.opened_by == connection);
        let keys: Vec<_> = opened.map(|(key, _)| key.clone()).collect();
        for key in &keys {
            table.remove(key);
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use anabranch_api::TopicId;

    use super::*;

    fn key(member_id: &str) -> SessionKey {
        SessionKey { group: "g".into(), member_id: member_id.into() }
    }

    fn partitions(count: usize) -> BTreeSet<PartitionId> {
        (0..count as i32).map(|index| PartitionId::new(TopicId([1; 16]), index)).collect()
    }

    #[test]
    fn a_session_that_was_opened_again_outlives_its_first_connection() {
        let sessions = Sessions::default();
        let first = ConnectionId::unique();
        let second = ConnectionId::unique();
        sessions.open(&key("a"), first, partitions(1), 1).unwrap();
        sessions.open(&key("a"), second, partitions(2), 1).unwrap();
        assert_eq!(sessions.end_all_of(first), []);
        assert_eq!(sessions.advance(&key("a"), 1, [], &[]).unwrap().len(), 2);
        assert_eq!(sessions.end_all_of(second), [key("a")]);
    }

    #[test]
    fn sessions_and_their_partitions_are_bounded_until_some_end() {
        let sessions = Sessions::default();
        let connection = ConnectionId::unique();
        let full = Err(ResponseError::ShareSessionLimitReached);
        sessions.open(&key("a"), connection, partitions(MAX_PARTITIONS), 2).unwrap();
        assert_eq!(sessions.open(&key("b"), connection, partitions(0), 1), full);
        sessions.open(&key("b"), connection, partitions(0), 2).unwrap();
        assert_eq!(sessions.advance(&key("b"), 1, partitions(1), &[]), full);
        sessions.close(&key("a")).unwrap();
        assert!(sessions.open(&key("b"), connection, partitions(1), 1).is_ok());
    }
}
