//! One partition on this broker: its log, its replica's state, and the readers that wait at its end.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anabranch_api::internal::PartitionKey;
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_log::{Appended, Log, LogId};
use anabranch_record::{LeaderEpoch, Offset};
use anabranch_service::config::TopicConfig;
use parking_lot::Mutex;

use crate::appender::{Acks, Reply, Stored};
use crate::inbox::{Inbox, Wakers};
use crate::replica::{Leadership, Progress, Replica};

/// A partition of a topic, by the topic's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

impl From<PartitionId> for LogId {
    fn from(id: PartitionId) -> Self {
        Self { topic: id.topic.0, partition: id.index as u32 }
    }
}

impl From<PartitionId> for PartitionKey {
    fn from(id: PartitionId) -> Self {
        Self { topic_id: id.topic.to_bytes(), partition: id.index }
    }
}

impl TryFrom<Option<PartitionKey>> for PartitionId {
    type Error = Error;

    fn try_from(key: Option<PartitionKey>) -> Result<Self> {
        let key =
            key.ok_or_else(|| Error::new(ErrorCode::InvalidRequest, "the request names no partition"))?;
        Ok(Self { topic: TopicId::try_from(&key.topic_id)?, index: key.partition })
    }
}

pub(crate) struct Partition {
    pub(crate) id: PartitionId,
    /// As in `orders-3`.
    name: String,
    broker: NodeId,
    pub(crate) internal: bool,
    pub(crate) log: Arc<Log>,
    /// It is in the sync thread's queue.
    pub(crate) sync_queued: AtomicBool,
    state: Mutex<State>,
}

struct State {
    replica: Replica<(Reply, Stored)>,
    config: Arc<TopicConfig>,
    /// Each is told once, by its cursor's id, when the high watermark moves or the replica stops leading.
    watchers: BTreeMap<WatchKey, Arc<Inbox<u64>>>,
}

/// A reader and one of its cursors.
pub(crate) type WatchKey = (u64, u64);

/// The first half of a [`WatchKey`], which no other reader has.
pub(crate) fn next_watcher_id() -> u64 {
    static WATCHERS: AtomicU64 = AtomicU64::new(0);
    WATCHERS.fetch_add(1, Ordering::Relaxed)
}

/// A partition as its leader sees it at one moment.
pub(crate) struct Leading {
    pub(crate) leadership: Leadership,
    pub(crate) high_watermark: Offset,
    pub(crate) config: Arc<TopicConfig>,
}

impl Partition {
    pub(crate) fn new(
        id: PartitionId,
        topic: &str,
        internal: bool,
        broker: NodeId,
        log: Arc<Log>,
        config: Arc<TopicConfig>,
    ) -> Self {
        let state = State { replica: Replica::new(log.high_watermark()), config, watchers: BTreeMap::new() };
        let name = format!("{topic}-{}", id.index);
        Self {
            id,
            name,
            broker,
            internal,
            log,
            sync_queued: AtomicBool::new(false),
            state: Mutex::new(state),
        }
    }

    pub(crate) fn leading(&self) -> Result<Leading> {
        let state = self.state.lock();
        let Some(leadership) = state.replica.leadership() else {
            return Err(Error::new(
                ErrorCode::NotLeader,
                format!("broker {} does not lead {self}", self.broker),
            ));
        };
        Ok(Leading {
            leadership,
            high_watermark: state.replica.high_watermark(),
            config: state.config.clone(),
        })
    }

    /// As [`leading`](Self::leading), and its log is in working order.
    pub(crate) fn serving(&self) -> Result<Leading> {
        let leading = self.leading()?;
        match self.log.offline_reason() {
            Some(reason) => {
                Err(self
                    .explain(Error::new(ErrorCode::StorageFailed, format!("the log is offline: {reason}"))))
            }
            None => Ok(leading),
        }
    }

    /// Names this partition in an error from its log. A log that was deleted or closed under a caller has not
    /// failed: the partition has gone elsewhere.
    pub(crate) fn explain(&self, error: Error) -> Error {
        self.leading()
            .err()
            .filter(|_| error.code() == ErrorCode::StorageFailed)
            .unwrap_or_else(|| error.context(self))
    }

    pub(crate) fn set_role(&self, leadership: Option<Leadership>, config: Option<Arc<TopicConfig>>) {
        let mut wakers = Wakers::default();
        let mut state = self.state.lock();
        if let Some(config) = config {
            state.config = config;
        }
        if state.replica.leadership() != leadership {
            let abandoned = state.replica.set_leadership(leadership);
            abandoned.into_iter().for_each(|(reply, _)| reply.send(Err(self.deposed()), &mut wakers));
            state.tell_watchers(&mut wakers);
        }
        self.advance(&mut state, &mut wakers);
    }

    fn deposed(&self) -> Error {
        let message =
            format!("broker {} stopped leading {self} before the write was acknowledged", self.broker);
        Error::new(ErrorCode::TimedOut, message)
    }

    /// Takes batches that were just appended in `epoch`, and says whether the log now needs a sync.
    pub(crate) fn appended(
        &self,
        epoch: LeaderEpoch,
        appends: impl Iterator<Item = (Reply, Acks, Appended)>,
        wakers: &mut Wakers,
    ) -> bool {
        let mut state = self.state.lock();
        for (reply, acks, appended) in appends {
            let stored = Stored {
                base_offset: appended.base_offset,
                log_append_time_ms: appended.log_append_time,
                log_start_offset: self.log.start_offset(),
            };
            if acks == Acks::Leader && !state.config.syncs_every_ack {
                reply.send(Ok(stored), wakers);
            } else if let Err((reply, _)) =
                state.replica.wait(epoch, appended.last_offset + 1, (reply, stored))
            {
                reply.send(Err(self.deposed()), wakers);
            }
        }
        self.advance(&mut state, wakers);
        !state.config.write_caching
    }

    pub(crate) fn synced(&self, wakers: &mut Wakers) {
        self.advance(&mut self.state.lock(), wakers);
    }

    /// The log has gone offline, so nothing that waits on it will ever be answered.
    pub(crate) fn failed(&self, cause: &dyn fmt::Display, wakers: &mut Wakers) {
        let mut state = self.state.lock();
        let error = Error::new(ErrorCode::TimedOut, format!("{self}: the write may not be durable: {cause}"));
        state.replica.abandon().into_iter().for_each(|(reply, _)| reply.send(Err(error.clone()), wakers));
        state.tell_watchers(wakers);
    }

    fn advance(&self, state: &mut State, wakers: &mut Wakers) {
        let progress = Progress { written: self.log.end_offset(), synced: self.log.synced_offset() };
        if state.replica.advance(progress, state.config.write_caching) {
            self.log.set_high_watermark(state.replica.high_watermark());
            state.tell_watchers(wakers);
        }
        while let Some((reply, stored)) = state.replica.pop_committed() {
            reply.send(Ok(stored), wakers);
        }
    }

    /// Asks to be told when there is something at or after `offset`. Returns false, and asks nothing, if there
    /// is no need to wait.
    pub(crate) fn watch(&self, key: WatchKey, offset: Offset, inbox: &Arc<Inbox<u64>>) -> bool {
        let mut state = self.state.lock();
        let waits = state.replica.leadership().is_some() && state.replica.high_watermark() <= offset;
        if waits {
            state.watchers.insert(key, inbox.clone());
        }
        waits
    }

    pub(crate) fn unwatch(&self, key: WatchKey) {
        self.state.lock().watchers.remove(&key);
    }
}

impl State {
    fn tell_watchers(&mut self, wakers: &mut Wakers) {
        while let Some(((_, cursor), inbox)) = self.watchers.pop_first() {
            inbox.put(cursor, wakers);
        }
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Partition({self})")
    }
}
