//! The SDK's rebalance hooks, as events for the session.

use anabranch_consumer::{Handle, RebalanceHooks, TopicPartition};
use tokio::sync::{mpsc, oneshot};

/// What the SDK's hooks tell the session. A hook returns when its event is dropped.
pub(super) struct Event {
    pub(super) kind: Kind,
    /// In order.
    pub(super) partitions: Vec<TopicPartition>,
    _done: oneshot::Sender<()>,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Assigned,
    Revoked,
    Lost,
}

pub(super) struct Hooks(pub(super) mpsc::Sender<Event>);

impl Hooks {
    async fn tell(&self, kind: Kind, partitions: &[TopicPartition]) {
        let (_done, done) = oneshot::channel();
        let sent = self.0.send(Event { kind, partitions: partitions.to_vec(), _done }).await;
        // The session starts only after the first assignment, so that one cannot wait for it.
        if sent.is_ok() && !matches!(kind, Kind::Assigned) {
            let _ = done.await;
        }
    }
}

impl RebalanceHooks for Hooks {
    async fn assigned(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.tell(Kind::Assigned, partitions).await;
    }

    async fn revoked(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.tell(Kind::Revoked, partitions).await;
    }

    async fn lost(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.tell(Kind::Lost, partitions).await;
    }
}
