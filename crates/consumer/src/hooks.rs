//! What an application can do when its partitions change.

use futures_util::future::BoxFuture;

use crate::{Handle, TopicPartition};

/// Called in the background, one call at a time, as a group member's partitions change. Records of its other
/// partitions flow meanwhile. Each call names at least one partition.
///
/// ```
/// use anabranch_consumer::{Handle, RebalanceHooks, TopicPartition};
///
/// struct Announce;
///
/// impl RebalanceHooks for Announce {
///     async fn assigned(&mut self, _: &Handle, partitions: &[TopicPartition]) {
///         println!("now also reading {partitions:?}");
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait RebalanceHooks: Send + 'static {
    /// The member now owns these too. None of their records comes until this returns, so it may seek.
    fn assigned(
        &mut self,
        consumer: &Handle,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// The member is about to give these up, in a rebalance or because it is closing. Their records are
    /// finished and no more will come. It owns them until this returns, so it may call
    /// [`Handle::commit_finished`].
    fn revoked(
        &mut self,
        consumer: &Handle,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// The member no longer owns these, and another may already be reading them. It is too late to commit.
    fn lost(&mut self, consumer: &Handle, partitions: &[TopicPartition]) -> impl Future<Output = ()> + Send {
        async {}
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    Assigned,
    Revoked,
    Lost,
}

/// [`RebalanceHooks`] in a form that can be boxed.
pub(crate) trait BoxedHooks: Send {
    fn call<'a>(
        &'a mut self,
        change: Change,
        consumer: &'a Handle,
        partitions: &'a [TopicPartition],
    ) -> BoxFuture<'a, ()>;
}

impl<H: RebalanceHooks> BoxedHooks for H {
    fn call<'a>(
        &'a mut self,
        change: Change,
        consumer: &'a Handle,
        partitions: &'a [TopicPartition],
    ) -> BoxFuture<'a, ()> {
        match change {
            Change::Assigned => Box::pin(self.assigned(consumer, partitions)),
            Change::Revoked => Box::pin(self.revoked(consumer, partitions)),
            Change::Lost => Box::pin(self.lost(consumer, partitions)),
        }
    }
}
