//! The producer's handle: `send`, `flush` and `close`.

use std::sync::Arc;

use anabranch_record::{ProducerEpoch, ProducerId};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::accumulator::{Accumulator, Refusal};
use crate::builder::Settings;
use crate::driver::{Command, Driver};
use crate::{Client, Delivery, Error, ErrorCode, ProducerBuilder, Record, Result};

const WAITING_ORDERS: usize = 64;

/// Batches records and delivers them in the background. Clones are cheap, and share their batches and order.
///
/// If the last clone is dropped without [`close`](Self::close), what it holds is still delivered for as long
/// as the runtime runs, and nobody hears of a failure.
#[derive(Clone, Debug)]
pub struct Producer {
    shared: Arc<Shared>,
    orders: mpsc::Sender<Command>,
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) client: Client,
    pub(crate) settings: Settings,
    pub(crate) accumulator: Mutex<Accumulator>,
    pub(crate) wake_driver: Notify,
    pub(crate) memory_freed: Notify,
    /// The first failure that no flush has reported yet.
    pub(crate) failure: Mutex<Option<Error>>,
    /// Senders that wait for memory queue here, so that small records cannot starve a large one.
    memory_queue: tokio::sync::Mutex<()>,
}

impl Producer {
    /// Settings for a producer that uses `client`'s connections.
    pub fn builder(client: &Client) -> ProducerBuilder {
        ProducerBuilder::new(client.clone())
    }

    pub(crate) fn start(client: Client, settings: Settings, runtime: &tokio::runtime::Handle) -> Self {
        let shared = Arc::new(Shared {
            client,
            accumulator: Mutex::new(Accumulator::new(settings.clone())),
            settings,
            wake_driver: Notify::new(),
            memory_freed: Notify::new(),
            failure: Mutex::new(None),
            memory_queue: tokio::sync::Mutex::new(()),
        });
        let (orders, requests) = mpsc::channel(WAITING_ORDERS);
        runtime.spawn(Driver::new(shared.clone()).run(requests));
        Self { shared, orders }
    }

    /// Copies a record into a batch, and returns the future of its delivery.
    ///
    /// It waits while the buffer is full, and to look a topic up on first use. It is cancel-safe: a call that
    /// has not returned has sent nothing. An error here means the same, and affects no other record.
    #[inline]
    pub async fn send(&self, record: Record<'_>) -> Result<Delivery> {
        // A sender that never waits must still let the driver run.
        tokio::task::coop::consume_budget().await;
        let timestamp_ms = record.timestamp_ms.unwrap_or_else(now_ms);
        match self.shared.append(&record, timestamp_ms, false) {
            Ok(delivery) => Ok(delivery),
            Err(refusal) => Box::pin(self.send_slowly(&record, timestamp_ms, refusal)).await,
        }
    }

    async fn send_slowly(
        &self,
        record: &Record<'_>,
        timestamp_ms: i64,
        mut refusal: Refusal,
    ) -> Result<Delivery> {
        let shared = &*self.shared;
        let mut route_is_fresh = false;
        loop {
            let outcome = match refusal {
                Refusal::Invalid(error) => return Err(error),
                Refusal::OffRoute(error) if route_is_fresh => return Err(error),
                Refusal::NoRoute | Refusal::OffRoute(_) => {
                    let route = shared.client.route(record.topic, shared.settings.create_topics).await?;
                    shared.accumulator.lock().set_route(record.topic, route);
                    route_is_fresh = true;
                    shared.append(record, timestamp_ms, false)
                }
                Refusal::NoMemory => shared.append_when_there_is_memory(record, timestamp_ms).await,
            };
            match outcome {
                Ok(delivery) => return Ok(delivery),
                Err(next) => refusal = next,
            }
        }
    }

    /// Sends every record taken so far without lingering, and waits until each is delivered or has failed.
    /// It returns the first failure since the last flush, if there was one.
    pub async fn flush(&self) -> Result<()> {
        let mut first_failure = None;
        for outcome in self.order(Command::Flush).await? {
            first_failure = first_failure.or(outcome.wait().await.err());
        }
        self.shared.failure.lock().take().or(first_failure).map_or(Ok(()), Err)
    }

    /// Fails whatever is undelivered, forgets every failure, and writes under this identity from now on.
    pub(crate) async fn restart(&self, id: ProducerId, epoch: ProducerEpoch) -> Result<()> {
        self.order(|done| Command::Restart(id, epoch, done)).await
    }

    async fn order<T>(&self, order: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let stopped = || Error::new(ErrorCode::Closed, "the producer's runtime has stopped");
        self.orders.send(order(reply)).await.map_err(|_| stopped())?;
        answer.await.map_err(|_| stopped())
    }

    /// Refuses further records, from clones too, and then flushes.
    pub async fn close(self) -> Result<()> {
        self.shared.accumulator.lock().stopped = true;
        self.shared.memory_freed.notify_one();
        self.flush().await
    }
}

impl Shared {
    #[inline]
    fn append(
        &self,
        record: &Record<'_>,
        timestamp_ms: i64,
        first_in_queue: bool,
    ) -> Result<Delivery, Refusal> {
        let mut accumulator = self.accumulator.lock();
        if accumulator.starved > 0 && !first_in_queue {
            return Err(Refusal::NoMemory);
        }
        let outcome = accumulator.append(record, timestamp_ms);
        let news = std::mem::take(&mut accumulator.news);
        drop(accumulator);
        if news {
            self.wake_driver.notify_one();
        }
        outcome
    }

    /// Every batch is completed within the delivery timeout, so this wait has a bound.
    async fn append_when_there_is_memory(
        &self,
        record: &Record<'_>,
        timestamp_ms: i64,
    ) -> Result<Delivery, Refusal> {
        struct Starved<'a>(&'a Shared);

        impl Drop for Starved<'_> {
            fn drop(&mut self) {
                self.0.accumulator.lock().starved -= 1;
            }
        }

        self.accumulator.lock().starved += 1;
        let _starved = Starved(self);
        let _turn = self.memory_queue.lock().await;
        loop {
            match self.append(record, timestamp_ms, true) {
                Err(Refusal::NoMemory) => {
                    self.wake_driver.notify_one();
                    self.memory_freed.notified().await;
                }
                outcome => return outcome,
            }
        }
    }
}

/// `SystemTime` and its conversions cost a twentieth of a small record's time.
#[cfg(target_os = "linux")]
#[inline]
fn now_ms() -> i64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
    now.tv_sec * 1000 + now.tv_nsec / 1_000_000
}

#[cfg(not(target_os = "linux"))]
fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}
