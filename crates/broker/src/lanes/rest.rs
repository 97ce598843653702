//! Spaces out the answers to a reader at the end of its lanes.
//!
//! An append is one answer to a reader of the partition, and one for each of its lanes. Answers cost more than their
//! bytes, so a reader that has just caught up rests, and then gets all that came meanwhile at once. One that is behind,
//! or has been idle, never waits.

use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use super::Lane;

/// One connection's rest.
#[derive(Debug, Default)]
pub struct Rest(Option<Pin<Box<Sleep>>>);

impl Rest {
    /// Begins one, unless one is going on or the cluster has them turned off. Says whether one is going on.
    pub(crate) fn begin(&mut self, lane: &Lane) -> bool {
        let length = Duration::from_millis(lane.view.rest_ms.load(Ordering::Relaxed));
        if self.0.is_none() && !length.is_zero() {
            self.0 = Some(Box::pin(sleep(length)));
        }
        self.0.is_some()
    }

    pub(crate) fn poll_over(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(timer) = &mut self.0 {
            ready!(timer.as_mut().poll(cx));
            self.0 = None;
        }
        Poll::Ready(())
    }
}
