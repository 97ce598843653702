//! A record that a share group's member holds, and the answer to its acknowledgement.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anabranch_api::TopicId;
use anabranch_api::v1::AcknowledgeType;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};

use super::acknowledgements::{Acknowledgement, Lock};
use super::unanswered::{Reply, Unanswered, stream_ended};
use crate::{Error, ErrorCode, Record, Result};

/// What the records of one partition in one fetch have in common.
#[derive(Debug)]
pub(super) struct Acquisition {
    pub(super) topic_id: TopicId,
    /// The fetch's number on its link.
    pub(super) fetch: u64,
    pub(super) lock_duration: Duration,
    pub(super) link: mpsc::Sender<Acknowledgement>,
    pub(super) unanswered: Arc<Unanswered>,
}

/// A [`Record`] that is locked for this member. It may be sent to another task, and be acknowledged there.
///
/// Acknowledgements are sent at once, in the background. Dropping a record releases it.
pub struct ShareRecord {
    record: Record,
    delivery_count: u32,
    acquisition: Arc<Acquisition>,
    /// What dropping it does.
    unless_acknowledged: Option<AcknowledgeType>,
}

impl ShareRecord {
    pub(super) fn new(record: Record, delivery_count: u32, acquisition: Arc<Acquisition>) -> Self {
        Self { record, delivery_count, acquisition, unless_acknowledged: Some(AcknowledgeType::GiveBack) }
    }

    /// 1 the first time that the group gets this record.
    pub fn delivery_count(&self) -> u32 {
        self.delivery_count
    }

    /// How long a lock lasts. At least three quarters of that are left when the application gets the record.
    pub fn lock_duration(&self) -> Duration {
        self.acquisition.lock_duration
    }

    /// The record is done. Once that is confirmed, the group never gets it again.
    pub fn accept(self) -> Confirmation {
        self.finish(AcknowledgeType::Accept)
    }

    /// It is to be delivered again, to any member. At the group's `share.delivery.count.limit` it is rejected instead.
    pub fn release(self) -> Confirmation {
        self.finish(AcknowledgeType::Release)
    }

    /// It can never succeed. It goes to the group's dead-letter topic, if there is one.
    pub fn reject(self) -> Confirmation {
        self.finish(AcknowledgeType::Reject)
    }

    /// No work on it has begun. It is available again at once, and this delivery is not counted.
    pub fn give_back(self) -> Confirmation {
        self.finish(AcknowledgeType::GiveBack)
    }

    /// Starts the lock's time again (KIP-1222).
    pub fn renew(&self) -> Confirmation {
        self.acknowledge(AcknowledgeType::Renew)
    }

    /// It is the application's from now on, so dropping it counts as an attempt.
    pub(super) fn handed_over(mut self) -> Self {
        self.unless_acknowledged = Some(AcknowledgeType::Release);
        self
    }

    pub(super) fn lock(&self) -> Lock {
        Lock {
            partition: (self.acquisition.topic_id, self.partition()),
            offset: self.offset(),
            fetch: self.acquisition.fetch,
        }
    }

    pub(super) fn has_lost_its_link(&self) -> bool {
        self.acquisition.link.is_closed()
    }

    /// No flush waits for it, or reports its failure.
    pub(super) fn acknowledge_quietly(&self, kind: AcknowledgeType) -> Confirmation {
        let (reply, answer) = Reply::uncounted();
        self.send(kind, reply);
        Confirmation(answer)
    }

    fn finish(mut self, kind: AcknowledgeType) -> Confirmation {
        self.unless_acknowledged = None;
        self.acknowledge(kind)
    }

    fn acknowledge(&self, kind: AcknowledgeType) -> Confirmation {
        let (reply, answer) = self.acquisition.unanswered.add();
        self.send(kind, reply);
        Confirmation(answer)
    }

    fn send(&self, kind: AcknowledgeType, reply: Reply) {
        let sent = self.acquisition.link.try_send(Acknowledgement { lock: self.lock(), kind, reply });
        if let Err(TrySendError::Full(unsent)) = sent {
            let message = "too many acknowledgements are waiting for the broker";
            unsent.reply.send(Err(Error::new(ErrorCode::Unavailable, message)));
        }
    }
}

impl Deref for ShareRecord {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

impl Drop for ShareRecord {
    fn drop(&mut self) {
        if let Some(kind) = self.unless_acknowledged {
            self.acknowledge_quietly(kind);
        }
    }
}

impl fmt::Debug for ShareRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("ShareRecord").field("record", &self.record))
            .field("delivery_count", &self.delivery_count)
            .finish_non_exhaustive()
    }
}

/// Resolves once an acknowledgement is durable, or has failed. It need not be awaited.
///
/// After a failure the record may be delivered again. [`ErrorCode::InvalidRecordState`] means that its lock had ended.
#[derive(Debug)]
pub struct Confirmation(oneshot::Receiver<Result<()>>);

impl Future for Confirmation {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll(cx).map(|answer| answer.unwrap_or_else(|_| Err(stream_ended())))
    }
}

impl Confirmation {
    pub(super) fn try_take(&mut self) -> Option<Result<()>> {
        self.0.try_recv().ok()
    }
}
