//! A fetch that stays open: the client opens cursors, and the broker sends what they read.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_broker::CursorReader;
use anabranch_cluster::Caller;

use super::leadership_check::LeadershipCheck;
use super::{Chunk, Cursor, FetchOptions, FetchSession, Locality, Reads};
use crate::partition_check::PartitionCheck;
use crate::{Gateway, TopicRef};

const REFUSALS_PER_RESPONSE: usize = 1024;

#[derive(Debug)]
pub struct FetchStream {
    session: FetchSession,
    caller: Caller,
    cursors: Cursors,
    leadership_check: LeadershipCheck,
}

#[derive(Debug)]
struct Cursors {
    reader: CursorReader,
    /// The cursors that the gateway has ended, of which the client has yet to be told.
    refused: Vec<Chunk>,
    /// The response that is being filled.
    chunks: Vec<Chunk>,
}

impl FetchStream {
    pub fn new(gateway: Arc<Gateway>, caller: Caller, options: FetchOptions) -> Self {
        let reader = gateway.broker.cursor_reader();
        Self {
            session: FetchSession::new(gateway, options),
            caller,
            cursors: Cursors { reader, refused: Vec::new(), chunks: Vec::new() },
            leadership_check: LeadershipCheck::default(),
        }
    }

    /// While this is false, the client's requests must wait, so that what is held for it has a bound.
    pub fn takes_requests(&self) -> bool {
        self.cursors.refused.is_empty() && !self.leadership_check.is_full()
    }

    pub fn locality(&self, rack: &str) -> Locality {
        let gateway = &self.session.gateway;
        Locality::of(&gateway.image(), gateway.broker_id(), rack)
    }

    /// The cursor's first chunk tells of its partition, or of why it cannot be read. An error ends the stream.
    pub fn open(&mut self, cursor: Cursor) -> Result<()> {
        match self.authorize(&cursor) {
            Ok(()) if self.cursors.reader.is_past_end(&cursor) => self.leadership_check.add(cursor),
            authorized => self.open_or_refuse(cursor, authorized)?,
        }
        Ok(())
    }

    fn authorize(&self, cursor: &Cursor) -> Result<()> {
        let check = self.session.check(&self.caller);
        let topic = cursor.partition.topic;
        check.topic(&TopicRef::Id(topic)).map(drop).map_err(|_| check.explain(topic))
    }

    fn open_or_refuse(&mut self, cursor: Cursor, checked: Result<()>) -> Result<()> {
        if let Err(error) = checked {
            self.cursors.refused.push(Chunk { cursor: cursor.id, result: Err(error) });
            return Ok(());
        }
        self.cursors.reader.open(cursor)
    }

    pub fn close(&mut self, cursors: &[u64]) {
        self.cursors.reader.close(cursors);
        for id in cursors {
            self.leadership_check.close(*id);
        }
    }

    /// Ready when [`read`](Self::read) has something to do.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>, has_credit: bool) -> Poll<Result<()>> {
        while let Poll::Ready((cursors, is_confirmed)) =
            self.leadership_check.poll_checked(&self.session.gateway, cx)
        {
            for cursor in cursors {
                let checked = if is_confirmed || !self.cursors.reader.is_past_end(&cursor) {
                    self.authorize(&cursor)
                } else {
                    Err(unconfirmed(&cursor))
                };
                self.open_or_refuse(cursor, checked)?;
            }
        }
        if !self.cursors.refused.is_empty() {
            return Poll::Ready(Ok(()));
        }
        self.cursors.reader.poll_ready(cx, has_credit).map(Ok)
    }

    /// Reads up to `max_bytes`, which one batch may overdraw. If it is cancelled, the stream must be dropped.
    pub async fn read(&mut self, max_bytes: usize) -> Result<Vec<Chunk>> {
        let refused = &mut self.cursors.refused;
        if !refused.is_empty() {
            return Ok(refused.split_off(refused.len().saturating_sub(REFUSALS_PER_RESPONSE)));
        }
        let throttle = self.session.fetch(&self.caller, 0, max_bytes, &mut self.cursors).await?;
        assert!(throttle.is_over(), "a stream has no way to tell its client to pause");
        Ok(std::mem::take(&mut self.cursors.chunks))
    }
}

fn unconfirmed(cursor: &Cursor) -> Error {
    let message = format!(
        "this broker's log ends before offset {}, and it cannot confirm that it is still the leader",
        cursor.offset
    );
    Error::new(ErrorCode::NotLeader, message)
}

impl Reads for Cursors {
    async fn read(&mut self, max_bytes: usize) -> Result<()> {
        self.chunks = self.reader.read(max_bytes).await?;
        Ok(())
    }

    fn revoke(&mut self, check: &PartitionCheck<'_>) {
        let revoked: HashMap<_, _> = self
            .reader
            .open_cursors()
            .filter(|(_, topic)| check.topic(&TopicRef::Id(*topic)).is_err())
            .collect();
        self.reader.close(&Vec::from_iter(revoked.keys().copied()));
        self.chunks.retain(|chunk| !revoked.contains_key(&chunk.cursor));
        for (cursor, topic) in revoked {
            self.refused.push(Chunk { cursor, result: Err(check.explain(topic)) });
        }
    }

    fn bytes(&self) -> usize {
        self.chunks.iter().flat_map(|chunk| &chunk.result).map(|fetched| fetched.batches.len()).sum()
    }
}
