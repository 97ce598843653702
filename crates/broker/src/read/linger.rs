//! Spaces out the responses to a reader that has caught up with its lanes (`lanes.fetch.interval.ms`).
//!
//! One append makes one response to a reader of the partition, but one for each of its lanes, and a response costs more
//! than its bytes. So a reader that has just caught up pauses, and then gets all that came meanwhile at once. A reader
//! that is behind, or has been idle, never waits.
//!
//! The pauses of one partition's readers end together, so that one wake-up and one read of the log serve them all.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Sleep, sleep_until};

use super::lanes::Lane;

/// One connection's pause between fetch responses.
#[derive(Debug, Default)]
pub struct FetchLinger(Option<Pin<Box<Sleep>>>);

impl FetchLinger {
    /// Starts the pause, if it is enabled and has not started yet. Returns whether the reader is paused.
    pub(super) fn start(&mut self, lane: &Lane) -> bool {
        if self.0.is_none() {
            self.0 = lane.join_pause().map(|end| Box::pin(sleep_until(end)));
        }
        self.0.is_some()
    }

    pub(super) fn poll_over(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(timer) = &mut self.0 {
            ready!(timer.as_mut().poll(cx));
            self.0 = None;
        }
        Poll::Ready(())
    }
}
