//! Counts the application's acknowledgements until each has its answer, for a flush to wait on.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::{oneshot, watch};

use crate::{Error, ErrorCode, Result};

#[derive(Debug, Default)]
struct State {
    next_number: u64,
    waiting: BTreeSet<u64>,
    /// Since the last flush: the first failure, and how many there were.
    failed: Option<(Error, u64)>,
}

#[derive(Debug, Default)]
pub(super) struct Unanswered(watch::Sender<State>);

impl Unanswered {
    pub(super) fn add(self: &Arc<Self>) -> (Reply, oneshot::Receiver<Result<()>>) {
        let mut number = 0;
        self.0.send_if_modified(|state| {
            number = state.next_number;
            state.next_number += 1;
            state.waiting.insert(number);
            false
        });
        let (mut reply, receiver) = Reply::uncounted();
        reply.counted = Some((self.clone(), number));
        (reply, receiver)
    }

    pub(super) async fn flush(&self) -> Result<()> {
        let end = self.0.borrow().next_number;
        let is_answered = |state: &State| state.waiting.first().is_none_or(|first| *first >= end);
        // The sender is ours, so the channel is open.
        drop(self.0.subscribe().wait_for(is_answered).await);
        let mut failed = None;
        self.0.send_modify(|state| failed = state.failed.take());
        match failed {
            None => Ok(()),
            Some((error, 1)) => Err(error),
            Some((error, count)) => {
                Err(error.context(format_args!("{count} acknowledgements failed, the first so")))
            }
        }
    }

    fn remove(&self, number: u64, outcome: &Result<()>) {
        self.0.send_modify(|state| {
            state.waiting.remove(&number);
            if let Err(error) = outcome {
                let (_, count) = state.failed.get_or_insert_with(|| (error.clone(), 0));
                *count += 1;
            }
        });
    }
}

/// Takes the answer to one acknowledgement. If it is dropped without one, the acknowledgement has failed.
#[derive(Debug)]
pub(super) struct Reply {
    sender: Option<oneshot::Sender<Result<()>>>,
    counted: Option<(Arc<Unanswered>, u64)>,
}

impl Reply {
    /// For an acknowledgement of the consumer's own, which no flush reports.
    pub(super) fn uncounted() -> (Self, oneshot::Receiver<Result<()>>) {
        let (sender, receiver) = oneshot::channel();
        (Self { sender: Some(sender), counted: None }, receiver)
    }

    pub(super) fn send(mut self, outcome: Result<()>) {
        self.complete(outcome);
    }

    fn complete(&mut self, outcome: Result<()>) {
        if let Some((unanswered, number)) = self.counted.take() {
            unanswered.remove(number, &outcome);
        }
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(outcome);
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if self.sender.is_some() {
            self.complete(Err(stream_ended()));
        }
    }
}

pub(super) fn stream_ended() -> Error {
    let message = "the stream that held the record's lock has ended, so the record may be delivered again";
    Error::new(ErrorCode::InvalidRecordState, message)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flush_waits_only_for_what_came_before_it_and_reports_a_failure_once() {
        let unanswered = Arc::<Unanswered>::default();
        let (earlier, _) = unanswered.add();
        let mut flush = Box::pin(unanswered.flush());
        assert_eq!(flush.as_mut().now_or_never(), None);

        let (later, _) = unanswered.add();
        drop(earlier);
        assert_eq!(flush.now_or_never(), Some(Err(stream_ended())));
        later.send(Ok(()));
        assert_eq!(unanswered.flush().now_or_never(), Some(Ok(())));
    }
}
