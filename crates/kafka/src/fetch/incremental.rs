//! Incremental fetch sessions (KIP-227), in which a client names only the partitions that changed, and hears only of those
//! with news.
//!
//! A connection has at most one, which ends with it. Clients begin a new session on a new connection anyway.

use std::sync::atomic::{AtomicU32, Ordering};

use anabranch_gateway::TopicRef;
use anabranch_gateway::fetch::LogOffsets;
use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

use crate::call::topic_ref;
use crate::shape::MAX_ITEMS;

const NO_SESSION: i32 = 0;
const OPENING_EPOCH: i32 = 0;
const CLOSING_EPOCH: i32 = -1;
const MAX_NAME_BYTES: usize = 249;

/// What the client last asked of a partition.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Entry {
    pub(super) offset: i64,
    pub(super) max_bytes: usize,
    pub(super) leader_epoch: i32,
    pub(super) last_fetched_epoch: i32,
    /// What the client has heard.
    pub(super) told: Option<LogOffsets>,
}

#[derive(Debug)]
pub(super) struct IncrementalSession {
    /// `NO_SESSION` if it lasts for one request.
    pub(super) id: i32,
    next_epoch: i32,
    by_id: bool,
    /// In the order of their turns.
    pub(super) entries: IndexMap<(TopicRef, i32), Entry>,
}

impl IncrementalSession {
    /// The session that `request` is in, taken out of `kept` or new, with the request's changes.
    pub(super) fn resume(
        kept: &mut Option<Self>,
        request: &FetchRequest,
        version: i16,
    ) -> Result<Self, ResponseError> {
        let by_id = version >= 13;
        let is_named = |session: &mut Self| session.id == request.session_id;
        let is_full = matches!(request.session_epoch, OPENING_EPOCH | CLOSING_EPOCH);
        let mut session = match kept {
            _ if is_full => {
                kept.take_if(is_named);
                let id = if request.session_epoch == OPENING_EPOCH { new_id() } else { NO_SESSION };
                Self { id, next_epoch: OPENING_EPOCH, by_id, entries: IndexMap::new() }
            }
            Some(session)
                if session.id == request.session_id && session.next_epoch != request.session_epoch =>
            {
                return Err(ResponseError::InvalidFetchSessionEpoch);
            }
            Some(session) if session.id == request.session_id && session.by_id != by_id => {
                return Err(ResponseError::FetchSessionTopicIdError);
            }
            _ => kept.take_if(is_named).ok_or(ResponseError::FetchSessionIdNotFound)?,
        };
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.apply(request, is_full);

        let long_names = request.topics.iter().any(|topic| topic.topic.len() > MAX_NAME_BYTES);
        let too_large = long_names || session.entries.len() > MAX_ITEMS;
        if too_large && !is_full {
            return Err(ResponseError::FetchSessionIdNotFound);
        }
        if too_large || session.entries.is_empty() {
            session.id = NO_SESSION;
        }
        Ok(session)
    }

    fn apply(&mut self, request: &FetchRequest, is_full: bool) {
        for topic in &request.topics {
            let name = topic_ref(self.by_id, &topic.topic, topic.topic_id);
            for asked in &topic.partitions {
                let entry = self.entries.entry((name.clone(), asked.partition)).or_default();
                *entry = Entry {
                    offset: asked.fetch_offset,
                    max_bytes: asked.partition_max_bytes.max(0) as usize,
                    leader_epoch: asked.current_leader_epoch,
                    last_fetched_epoch: asked.last_fetched_epoch,
                    told: entry.told,
                };
            }
        }
        for topic in request.forgotten_topics_data.iter().filter(|_| !is_full) {
            let name = topic_ref(self.by_id, &topic.topic, topic.topic_id);
            for index in &topic.partitions {
                self.entries.swap_remove(&(name.clone(), *index));
            }
        }
    }

    /// Puts the session back for the next request. The partitions that were `served`, by their places in rising
    /// order, go last, so that a limit on the response starves none of the others.
    pub(super) fn keep(mut self, served: &[usize], kept: &mut Option<Self>) {
        if self.id == NO_SESSION {
            return;
        }
        if let Some(&first) = served.first().filter(|first| *first + served.len() < self.entries.len()) {
            let later = self.entries.split_off(first).into_iter().zip(first..);
            let (last, next): (Vec<_>, Vec<_>) =
                later.partition(|(_, place)| served.binary_search(place).is_ok());
            self.entries.extend(next.into_iter().chain(last).map(|(entry, _)| entry));
        }
        *kept = Some(self);
    }
}

fn new_id() -> i32 {
    static SESSIONS: AtomicU32 = AtomicU32::new(0);
    (SESSIONS.fetch_add(1, Ordering::Relaxed) % i32::MAX as u32) as i32 + 1
}
