//! One call of the handler and, if it was the record's last, the dead letter that follows a failure.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::HandlerError;
use super::scheduler::Outcome;
use crate::handle::Shared;
use crate::{Error, ErrorCode, Record, Result, dead_letter};

pub(super) type Handler = Box<dyn Fn(Record) -> BoxFuture<'static, Result<(), HandlerError>> + Send + Sync>;

/// When to give up on a record, and what becomes of it then.
#[derive(Debug)]
pub(super) struct Policy {
    pub(super) max_attempts: u32,
    pub(super) dead_letter_topic: Option<String>,
}

/// What all attempts share.
pub(super) struct Attempts {
    pub(super) shared: Arc<Shared>,
    pub(super) handler: Handler,
    pub(super) policy: Policy,
}

impl Attempts {
    /// A dead-letter topic that cannot exist should stop the start, and not the first failure weeks later.
    pub(super) async fn prepare(&self) -> Result<()> {
        let Some(topic) = &self.policy.dead_letter_topic else { return Ok(()) };
        let check = async {
            self.shared.client.route(topic, true).await?;
            match self.shared.client.describe_topic(topic).await?.lanes {
                Some(_) => Err(Error::new(
                    ErrorCode::NotAllowed,
                    format!("{topic:?} is a lane topic, and read-only"),
                )),
                None => Ok(()),
            }
        };
        check.await.map_err(|error| error.context("cannot use the dead-letter topic"))
    }

    /// Makes the record's attempt with this number, counted from 1.
    pub(super) async fn make(self: Arc<Self>, record: Record, attempt: u32) -> Outcome {
        let Err(error) = self.call_handler(record.clone()).await else { return Outcome::Finished };
        if attempt < self.policy.max_attempts && !error.is_permanent() {
            let partition = record.topic_partition();
            let offset = record.offset();
            tracing::debug!("attempt {attempt} at {partition} offset {offset} failed: {error}");
            return Outcome::Retry;
        }
        // Boxed, or every task would carry the room for a gRPC call.
        Box::pin(self.give_up(&record, attempt, error.to_string()))
            .await
            .map_or_else(Outcome::Fatal, |()| Outcome::Finished)
    }

    async fn call_handler(&self, record: Record) -> Result<(), HandlerError> {
        let time_limit = self.shared.settings.progress_timeout;
        // The call is inside the future, because a handler can also panic before it has returned one.
        let call = AssertUnwindSafe(async { (self.handler)(record).await }).catch_unwind();
        match tokio::time::timeout(time_limit, call).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(panic)) => Err(format!("the handler panicked: {}", panic_message(&*panic)).into()),
            Err(_) => {
                Err(format!("the handler took longer than the progress timeout of {time_limit:?}").into())
            }
        }
    }

    async fn give_up(&self, record: &Record, attempts: u32, error: String) -> Result<()> {
        let partition = record.topic_partition();
        let offset = record.offset();
        let error = dead_letter::shortened(&error);
        let failure = format!("{partition} offset {offset} failed on attempt {attempts} ({error})");
        let stuck = |why| Err(Error::new(ErrorCode::HandlerFailed, format!("{failure}, and {why}")));
        let Some(topic) = &self.policy.dead_letter_topic else {
            return stuck("there is no dead-letter topic");
        };
        let unwritten = |refusal: Error| {
            refusal
                .context(format_args!("{failure}, and cannot be written to the dead-letter topic {topic:?}"))
        };
        let client = &self.shared.client;
        let group = self.shared.settings.group.as_deref();
        let origin = dead_letter::origin_of(client, record).await.map_err(unwritten)?;
        // It would be read, fail and be written again without end.
        if origin.topic() == topic {
            return stuck("it is in the dead-letter topic already");
        }
        let letter = dead_letter::compose(record, &origin, group, attempts, error);
        dead_letter::write(client, topic, letter).await.map_err(unwritten)?;
        tracing::warn!("{failure}, and is now in the dead-letter topic {topic:?}");
        Ok(())
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
