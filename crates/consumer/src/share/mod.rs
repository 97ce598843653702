//! A member of a share group (KIP-932), which acknowledges each record by itself.
//!
//! `membership` sends heartbeats. `fetcher` turns the application's demand into fetches at the partitions' leaders, and
//! puts what they acquire in the `inbox`. A `link` is the stream to one leader. It owns the locks of the records that
//! came over it, so their acknowledgements go straight back to it.

mod acknowledgements;
mod demand;
mod fetcher;
mod inbox;
mod link;
mod membership;
mod record;
mod unanswered;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use self::demand::ReadAhead;
use self::fetcher::Fetcher;
use self::inbox::Inbox;
use self::membership::Membership;
pub use self::record::{Confirmation, ShareRecord};
use self::unanswered::Unanswered;
use crate::{Client, Error, ErrorCode, Result};

/// What a consumer's tasks share.
struct Shared {
    client: Client,
    group: String,
    inbox: Inbox,
    unanswered: Arc<Unanswered>,
    /// The application has said that it works on no record any more.
    has_stopped_work: AtomicBool,
}

/// A member of a share group: a worker on a queue. Any number of members take records from the same partitions.
///
/// ```no_run
/// use anabranch_consumer::{Client, ShareConsumer};
///
/// # async fn send_email(_: Option<&[u8]>) -> std::io::Result<()> { Ok(()) }
/// # async fn example() -> anabranch_consumer::Result<()> {
/// let client = Client::connect("localhost:9092").await?;
/// let mut consumer = ShareConsumer::subscribe(&client, "mailers", ["emails"]).await?;
/// loop {
///     let record = consumer.recv().await?;
///     match send_email(record.value()).await {
///         Ok(()) => record.accept(),
///         Err(_) => record.release(),
///     };
/// }
/// # }
/// ```
///
/// The group's configs say where it starts, how long a lock lasts, how often a record is tried, whether each key stays
/// in order, and where dead letters go.
///
/// A record's lock runs from when it is fetched, so the consumer fetches only while the application waits for records.
/// It renews the locks of the few that arrive beyond that. To the group, a consumer that is dropped without
/// [closing](Self::close) has lost its connection.
pub struct ShareConsumer {
    shared: Arc<Shared>,
    read_ahead: ReadAhead,
    is_closing: watch::Sender<bool>,
    tasks: JoinSet<()>,
}

impl ShareConsumer {
    /// Joins `group`, to receive the records of `topics`. They need not exist yet.
    pub async fn subscribe(
        client: &Client,
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self> {
        let topics: Vec<String> = topics.into_iter().map(Into::into).collect();
        if topics.is_empty() {
            return Err(Error::new(ErrorCode::InvalidRequest, "a subscription needs at least one topic"));
        }
        let shared = Arc::new(Shared {
            client: client.clone(),
            group: group.into(),
            inbox: Inbox::default(),
            unanswered: Arc::default(),
            has_stopped_work: AtomicBool::new(false),
        });
        let membership = Membership::join(shared.clone(), topics).await?;
        let is_closing = watch::Sender::new(false);
        let mut tasks = JoinSet::new();
        tasks.spawn(Fetcher::run(shared.clone(), membership.assignment(), is_closing.subscribe()));
        tasks.spawn(membership.run(is_closing.subscribe()));
        Ok(Self { shared, read_ahead: ReadAhead::default(), is_closing, tasks })
    }

    /// Waits for the next record. For an application that is quick, it fetches a tenth of a second's work at a time.
    ///
    /// It is cancel safe. What can pass, such as a change of leader, is retried and is no error.
    pub async fn recv(&mut self) -> Result<ShareRecord> {
        if let Some(record) = self.shared.inbox.take(1)?.pop() {
            return Ok(record);
        }
        let wanted = self.read_ahead.next_size(Instant::now());
        let mut records = self.shared.inbox.wait(wanted, 1).await?;
        self.read_ahead.note_arrival(1 + self.shared.inbox.len(), Instant::now());
        Ok(records.remove(0))
    }

    /// Waits for at least one record, and fetches and returns up to `max_records`. It is cancel safe.
    pub async fn recv_batch(&mut self, max_records: usize) -> Result<Vec<ShareRecord>> {
        let max_records = max_records.max(1);
        self.shared.inbox.wait(max_records, max_records).await
    }

    /// Waits until every acknowledgement so far has been answered. It fails if any has failed since the last flush;
    /// each one's [`Confirmation`] says which.
    pub async fn flush(&self) -> Result<()> {
        self.shared.unanswered.flush().await
    }

    /// [Flushes](Self::flush), releases the records that are not acknowledged, and leaves the group.
    pub async fn close(self) -> Result<()> {
        self.shared.has_stopped_work.store(true, Ordering::Relaxed);
        self.abandon().await
    }

    /// As [`close`](Self::close), for when work on the records may go on. With `share.order=key` they stay locked.
    #[doc(hidden)]
    pub async fn abandon(mut self) -> Result<()> {
        self.shared.inbox.give_all_back();
        self.is_closing.send_replace(true);
        let time_limit = self.shared.client.request_timeout();
        let ended = async { while self.tasks.join_next().await.is_some() {} };
        let _ = timeout(time_limit, ended).await;
        // What is still unanswered fails now.
        self.tasks.shutdown().await;
        self.flush().await
    }
}

impl fmt::Debug for ShareConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareConsumer").field("group", &self.shared.group).finish_non_exhaustive()
    }
}
