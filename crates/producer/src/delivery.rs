//! The future of one record, and the outcome that all of a batch's records share.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use crate::{Error, ErrorCode, Result};

/// Where a record was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivered {
    /// Its partition.
    pub partition: i32,
    /// Its offset; `None` with [`Acks::None`](crate::Acks::None).
    pub offset: Option<i64>,
    /// Its timestamp, which is the broker's on a topic with `LogAppendTime`.
    pub timestamp_ms: i64,
}

/// Resolves once a record is delivered or has failed. Dropping it does not stop the record.
///
/// After [`ErrorCode::TimedOut`] the record may or may not have been written. After any other error from a
/// broker, it was not.
#[derive(Debug)]
pub struct Delivery {
    /// Absent if the producer does not wait for the broker.
    outcome: Option<Arc<Outcome>>,
    index_in_batch: u32,
    waker_slot: Option<usize>,
    partition: i32,
    timestamp_ms: i64,
}

impl Delivery {
    #[inline]
    pub(crate) fn new(
        outcome: Option<Arc<Outcome>>,
        index_in_batch: u32,
        partition: i32,
        timestamp_ms: i64,
    ) -> Self {
        Self { outcome, index_in_batch, waker_slot: None, partition, timestamp_ms }
    }

    /// Whether awaiting it would return at once.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.outcome.as_ref().is_none_or(|outcome| outcome.result.get().is_some())
    }
}

impl Future for Delivery {
    type Output = Result<Delivered>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { outcome, index_in_batch, waker_slot, partition, timestamp_ms } = self.get_mut();
        let mut delivered = Delivered { partition: *partition, offset: None, timestamp_ms: *timestamp_ms };
        if let Some(outcome) = outcome {
            let stored = std::task::ready!(outcome.poll(waker_slot, cx))?;
            delivered.offset = Some(stored.base_offset + i64::from(*index_in_batch));
            delivered.timestamp_ms = stored.log_append_time_ms.unwrap_or(delivered.timestamp_ms);
        }
        Poll::Ready(Ok(delivered))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    pub(crate) base_offset: i64,
    pub(crate) log_append_time_ms: Option<i64>,
}

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    result: OnceLock<Result<Stored>>,
    wakers: Mutex<Vec<Waker>>,
}

impl Outcome {
    #[inline]
    fn poll(&self, slot: &mut Option<usize>, cx: &Context<'_>) -> Poll<Result<Stored>> {
        if self.result.get().is_none() {
            let mut wakers = self.wakers.lock();
            if self.result.get().is_none() {
                match *slot {
                    Some(slot) => wakers[slot].clone_from(cx.waker()),
                    None => {
                        *slot = Some(wakers.len());
                        wakers.push(cx.waker().clone());
                    }
                }
            }
        }
        self.result.get().map_or(Poll::Pending, |result| Poll::Ready(result.clone()))
    }

    pub(crate) async fn wait(&self) -> Result<Stored> {
        let mut slot = None;
        std::future::poll_fn(|cx| self.poll(&mut slot, cx)).await
    }
}

/// The right to set a batch's outcome. If it is dropped unused, as when the runtime stops, the batch fails.
#[derive(Debug, Default)]
pub(crate) struct Promise(Arc<Outcome>);

impl Promise {
    #[inline]
    pub(crate) fn outcome(&self) -> Arc<Outcome> {
        self.0.clone()
    }

    pub(crate) fn complete(&self, result: Result<Stored>) {
        if self.0.result.set(result).is_ok() {
            let wakers = std::mem::take(&mut *self.0.wakers.lock());
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if self.0.result.get().is_none() {
            self.complete(Err(Error::new(
                ErrorCode::Closed,
                "the producer stopped before the broker answered",
            )));
        }
    }
}
