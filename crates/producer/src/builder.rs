//! A producer's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anabranch_client::routing::bounded;
use anabranch_record::MAX_BATCH_BYTES;

use crate::{Client, Error, ErrorCode, KeyHash, Partitioner, Producer, Result, TransactionalProducer};

/// When a record counts as delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acks {
    /// At once, with no offset. A record that may have reached the broker is not sent again.
    None,
    /// Once the leader has written it. It waits for a sync only with one replica, or with `flush.messages`.
    Leader,
    /// Once every in-sync replica has it on disk, or in memory if the topic has `write.caching=true`.
    #[default]
    All,
}

/// How batches are compressed. The broker stores them as they are sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Compression {
    fn codec(self) -> anabranch_record::Compression {
        use anabranch_record::Compression as Codec;
        match self {
            Self::None => Codec::None,
            Self::Gzip => Codec::Gzip,
            Self::Snappy => Codec::Snappy,
            Self::Lz4 => Codec::Lz4,
            Self::Zstd => Codec::Zstd,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) acks: Acks,
    pub(crate) idempotent: bool,
    pub(crate) compression: anabranch_record::Compression,
    pub(crate) linger: Duration,
    pub(crate) batch_bytes: usize,
    pub(crate) buffer_bytes: usize,
    pub(crate) delivery_timeout: Duration,
    pub(crate) wait_for_disk_space: bool,
    pub(crate) create_topics: bool,
    pub(crate) partitioner: Arc<dyn Partitioner>,
    pub(crate) transactional_id: Option<Arc<str>>,
    pub(crate) transaction_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            acks: Acks::All,
            idempotent: true,
            compression: anabranch_record::Compression::None,
            linger: Duration::from_millis(1),
            batch_bytes: 256 << 10,
            buffer_bytes: 32 << 20,
            delivery_timeout: Duration::from_secs(120),
            wait_for_disk_space: true,
            create_topics: true,
            partitioner: Arc::new(KeyHash),
            transactional_id: None,
            transaction_timeout: Duration::from_secs(60),
        }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("acks", &self.acks)
            .field("linger", &self.linger)
            .finish_non_exhaustive()
    }
}

/// Settings for a [`Producer`]. Start from [`Producer::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    settings: Settings,
}

impl ProducerBuilder {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, settings: Settings::default() }
    }

    /// When a record counts as delivered. The default is [`Acks::All`].
    pub fn acks(mut self, acks: Acks) -> Self {
        self.settings.acks = acks;
        self
    }

    /// Whether the broker drops a batch that a retry sent twice. It is on by default, except with [`Acks::None`].
    pub fn idempotent(mut self, idempotent: bool) -> Self {
        self.settings.idempotent = idempotent;
        self
    }

    /// The default is none.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.settings.compression = compression.codec();
        self
    }

    /// How long a batch that is not full waits for more records. The default is 1 ms. A batch also goes on
    /// filling while its partition is busy. While answers are due, small full batches may wait as long to share
    /// a request.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.settings.linger = bounded(linger);
        self
    }

    /// The size at which a batch is full, before compression. The default is 256 KiB. A larger record gets a
    /// batch to itself.
    pub fn batch_bytes(mut self, bytes: usize) -> Self {
        self.settings.batch_bytes = bytes.min(MAX_BATCH_BYTES);
        self
    }

    /// The most memory that undelivered batches take; past it, [`Producer::send`] waits. The default is 32 MiB.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.settings.buffer_bytes = bytes;
        self
    }

    /// How long a record may take from `send` to delivery, retries included. The default is 2 minutes.
    pub fn delivery_timeout(mut self, timeout: Duration) -> Self {
        self.settings.delivery_timeout = bounded(timeout);
        self
    }

    /// Whether records that meet a full disk are retried until the delivery timeout, which is the default,
    /// or fail at once.
    pub fn wait_for_disk_space(mut self, wait: bool) -> Self {
        self.settings.wait_for_disk_space = wait;
        self
    }

    /// Whether to create a topic that is missing, where the cluster allows that. It is on by default.
    pub fn create_topics(mut self, create: bool) -> Self {
        self.settings.create_topics = create;
        self
    }

    /// The default is [`KeyHash`].
    pub fn partitioner(mut self, partitioner: impl Partitioner) -> Self {
        self.settings.partitioner = Arc::new(partitioner);
        self
    }

    /// How long after its first write a transaction is aborted. The default is 1 minute. Readers of committed records
    /// wait this long for a producer that died, unless its successor starts sooner.
    pub fn transaction_timeout(mut self, timeout: Duration) -> Self {
        self.settings.transaction_timeout = timeout.max(Duration::from_millis(1));
        self
    }

    /// Starts a producer that writes in transactions. It fences any earlier producer with this id, and aborts what
    /// that one left open. So give each instance of a program an id of its own, and the same one when it restarts.
    pub async fn transactional(mut self, transactional_id: &str) -> Result<TransactionalProducer> {
        if self.settings.acks != Acks::All || !self.settings.idempotent {
            let message = "a transactional producer needs Acks::All, and must be idempotent";
            return Err(Error::new(ErrorCode::InvalidRequest, message));
        }
        self.settings.transactional_id = Some(transactional_id.into());
        let client = self.client.clone();
        let timeout = self.settings.transaction_timeout;
        TransactionalProducer::start(client, self.build()?, transactional_id, timeout).await
    }

    /// Starts the producer's background task on the current tokio runtime.
    pub fn build(mut self) -> Result<Producer> {
        let invalid = |message: &str| Err(Error::new(ErrorCode::InvalidRequest, message));
        let Settings { acks, linger, batch_bytes, buffer_bytes, delivery_timeout, .. } = self.settings;
        if buffer_bytes < batch_bytes {
            return invalid(&format!(
                "buffer_bytes ({buffer_bytes}) is less than batch_bytes ({batch_bytes})"
            ));
        }
        if delivery_timeout <= linger {
            return invalid(&format!(
                "delivery_timeout ({delivery_timeout:?}) must exceed linger ({linger:?})"
            ));
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return invalid("a producer must be built inside a tokio runtime");
        };
        self.settings.idempotent &= acks != Acks::None;
        Ok(Producer::start(self.client, self.settings, &runtime))
    }
}
