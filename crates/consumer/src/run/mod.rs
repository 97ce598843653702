//! [`Consumer::run`] and its settings.

mod attempt;
mod driver;
mod error;
mod scheduler;

use std::fmt;
use std::time::Duration;

use anabranch_client::routing::bounded;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use self::attempt::{Handler, Policy};
pub use self::error::HandlerError;
use self::scheduler::Limits;
use crate::{Consumer, Record, Result};

impl Consumer {
    /// Calls `handler` for every record, many at once, and then closes the consumer. Set its limits on the [`Run`]
    /// that this returns, and await that.
    ///
    /// ```no_run
    /// use anabranch_consumer::{Client, Consumer};
    ///
    /// # async fn charge(_: &str) -> std::io::Result<()> { Ok(()) }
    /// # async fn example() -> anabranch_consumer::Result<()> {
    /// let client = Client::connect("localhost:9092").await?;
    /// let consumer = Consumer::builder(&client).group("billing").subscribe(["orders"]).await?;
    /// consumer
    ///     .run(|record| async move {
    ///         let order = str::from_utf8(record.value().unwrap_or_default())?;
    ///         charge(order).await?;
    ///         Ok(())
    ///     })
    ///     .concurrency(1000)
    ///     .dead_letter_topic("orders.dead")
    ///     .until(tokio::signal::ctrl_c())
    ///     .await
    /// # }
    /// ```
    ///
    /// Records of one partition that have the same key run one after another, in offset order. All others, keyless
    /// ones included, may run at once, each as a task of its own. A partition is committed only up to its first
    /// unfinished record, so after a crash the records from there on come again, finished or not.
    ///
    /// An attempt fails if the handler returns an error, panics, or takes longer than the consumer's
    /// [`progress_timeout`](crate::ConsumerBuilder::progress_timeout). The record is then tried again, and only its
    /// own key waits for it. After the last attempt it goes to the [dead-letter topic](Run::dead_letter_topic). With
    /// none, the run ends with [`ErrorCode::HandlerFailed`](crate::ErrorCode::HandlerFailed) and a message that names
    /// the record, and the group stays before it.
    ///
    /// A partition that is revoked is [drained](Run::drain_timeout) first. The handlers of one that is lost are
    /// cancelled, since another member may have their records already.
    pub fn run<F>(self, handler: impl Fn(Record) -> F + Send + Sync + 'static) -> Run
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        Run {
            consumer: self,
            handler: Box::new(move |record| handler(record).boxed()),
            limits: Limits::default(),
            policy: Policy { max_attempts: 5, dead_letter_topic: None },
            stop: std::future::pending().boxed(),
        }
    }
}

/// A consumer with a handler, from [`Consumer::run`]. Awaiting it runs it; to spawn it, call `into_future`.
///
/// It ends when it is [told to](Self::until), at the end of a consumer that
/// [stops there](crate::ConsumerBuilder::stop_at_end), or with the first error of a record or of the consumer. Each
/// way, it drains, commits and leaves the group. Dropping it cancels the handlers, and does the rest in the background.
///
/// A [`Handle`](crate::Handle) taken beforehand still works. A seek or a pause applies to the records that have not
/// yet entered the [window](Self::window_records). With [automatic commits](crate::ConsumerBuilder::auto_commit) off,
/// the run commits nothing, and [`Handle::commit_finished`](crate::Handle::commit_finished) does that.
#[must_use = "it does nothing until it is awaited"]
pub struct Run {
    consumer: Consumer,
    handler: Handler,
    limits: Limits,
    policy: Policy,
    stop: BoxFuture<'static, ()>,
}

impl Run {
    /// How many records are handled at once, over all partitions. The default is 64.
    pub fn concurrency(mut self, records: usize) -> Self {
        self.limits.concurrency = records.max(1);
        self
    }

    /// How often the handler is called for one record, the first time included. The default is 5. A partition's next
    /// owner counts afresh.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.policy.max_attempts = attempts.max(1);
        self
    }

    /// The pause after a record's first failure, which doubles after each further one up to `longest`. The defaults
    /// are 100 ms and 10 seconds. A record that is pausing does not count towards the concurrency.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.limits.first_backoff = first;
        self.limits.longest_backoff = bounded(longest);
        self
    }

    /// Where a record goes after its last attempt, as a [`DeadLetter`](crate::DeadLetter). It is finished once that
    /// write is acknowledged, and then its key goes on. If the write fails, the run ends with that error.
    ///
    /// The topic is created at the start if it is missing and the cluster allows that. Its `max.message.bytes` should
    /// be 2 KiB above that of the topics being read, to leave room for the added headers.
    pub fn dead_letter_topic(mut self, topic: impl Into<String>) -> Self {
        self.policy.dead_letter_topic = Some(topic.into());
        self
    }

    /// How far the partitions may get ahead of their first unfinished records, in all. The default is 50,000.
    ///
    /// Each has an equal share, of at least one record. One that has used its share waits, and the others go on.
    pub fn window_records(mut self, records: usize) -> Self {
        self.limits.window_records = records;
        self
    }

    /// The [window](Self::window_records) in bytes of uncompressed records. The default is 64 MiB. A larger record
    /// still gets through.
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.limits.window_bytes = bytes;
        self
    }

    /// How long a partition gets, when it is revoked or the run ends, to finish every record up to the last one that
    /// has started. Its next owner then repeats nothing. Handlers that are still running after this time are
    /// cancelled, and their records come again.
    ///
    /// The default is 30 seconds. It is at most half of the consumer's
    /// [`progress_timeout`](crate::ConsumerBuilder::progress_timeout), after which the group stops waiting.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.limits.drain_timeout = timeout;
        self
    }

    /// Ends the run cleanly once `stop` resolves, whatever its output.
    pub fn until(mut self, stop: impl Future + Send + 'static) -> Self {
        self.stop = stop.map(drop).boxed();
        self
    }
}

impl IntoFuture for Run {
    type Output = Result<()>;
    type IntoFuture = std::pin::Pin<Box<dyn Future<Output = Result<()>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(driver::run(self))
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("limits", &self.limits)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
