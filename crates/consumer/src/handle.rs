//! Committing, seeking and pausing, from the application or from a hook.

use std::sync::Arc;

use anabranch_client::{OffsetSpec, TopicId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::buffer::{Buffer, Place, Position, Signals, Slot, not_owned};
use crate::builder::Settings;
use crate::committer::{Item, items};
use crate::{Client, Error, ErrorCode, Record, Result, TopicPartition};

/// Where to go on reading a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seek {
    /// The first record still stored.
    Earliest,
    /// The end.
    Latest,
    /// This offset. One that the partition does not have is refused with [`ErrorCode::OffsetOutOfRange`].
    Offset(i64),
    /// The first record at or after this time, in milliseconds since 1970, or else the end.
    Timestamp(i64),
}

impl Seek {
    /// Asks the leader. An offset is checked here, or an automatic commit could store one that does not exist.
    pub(crate) async fn resolve(self, shared: &Shared, partition: &TopicPartition) -> Result<i64> {
        let find = |spec| async move {
            let found = shared.client.list_offsets(partition.topic(), &[partition.partition()], spec).await?;
            Ok::<_, Error>(found.first().and_then(|found| found.offset))
        };
        let missing = || Error::new(ErrorCode::Internal, "the broker gave no offset");
        // The end is read first, so that no record comes unseen between it and a lookup by time.
        let end = if matches!(self, Self::Offset(_)) {
            OffsetSpec::Latest
        } else {
            shared.settings.isolation.end()
        };
        let end = find(end).await?.ok_or_else(missing)?;
        let offset = match self {
            Self::Latest => return Ok(end),
            Self::Timestamp(ms) => return Ok(find(OffsetSpec::Timestamp(ms)).await?.unwrap_or(end)),
            Self::Earliest => return find(OffsetSpec::Earliest).await?.ok_or_else(missing),
            Self::Offset(offset) => offset,
        };
        let start = find(OffsetSpec::Earliest).await?.ok_or_else(missing)?;
        // A mirror may have yet to copy it, and then the fetch waits.
        let may_come =
            offset > end && !shared.client.describe_topic(partition.topic()).await?.mirror.is_empty();
        if !(start..=end).contains(&offset) && !may_come {
            let message = format!(
                "{partition}: offset {offset} is out of range: the log starts at {start} and ends at {end}"
            );
            return Err(Error::new(ErrorCode::OffsetOutOfRange, message));
        }
        Ok(offset)
    }

    pub(crate) fn position(self) -> Position {
        match self {
            Self::Earliest => Position::Seeking(OffsetSpec::Earliest),
            Self::Latest => Position::Seeking(OffsetSpec::Latest),
            Self::Offset(offset) => Position::At(Place::new(offset)),
            Self::Timestamp(ms) => Position::Seeking(OffsetSpec::Timestamp(ms)),
        }
    }
}

/// Where one assigned partition stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The partition.
    pub partition: TopicPartition,
    /// The offset from which the next record comes; `None` while that is being looked up.
    pub position: Option<i64>,
    /// The partition's end under the consumer's [`Isolation`](crate::Isolation), as the broker last gave it.
    pub high_watermark: Option<i64>,
    /// Whether the application has paused it.
    pub paused: bool,
}

/// Steers a [`Consumer`](crate::Consumer), which dereferences to its own. Clones are cheap, and work from any task.
#[derive(Clone, Debug)]
pub struct Handle(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) client: Client,
    pub(crate) settings: Settings,
    buffer: Mutex<Buffer>,
    pub(crate) wake_fetcher: Notify,
    progress: Notify,
    /// The sequence of the last commit. Holding it keeps commits in order.
    pub(crate) commits: tokio::sync::Mutex<u64>,
}

impl Shared {
    pub(crate) fn new(client: Client, settings: Settings) -> Arc<Self> {
        let buffer = Mutex::new(Buffer::new(settings.stop_at_end));
        let wake_fetcher = Notify::new();
        let progress = Notify::new();
        Arc::new(Self { client, settings, buffer, wake_fetcher, progress, commits: Default::default() })
    }

    /// Uses the buffer, and then wakes whoever that concerns.
    #[inline]
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Buffer) -> T) -> T {
        let mut buffer = self.buffer.lock();
        let result = action(&mut buffer);
        let Signals { application, fetcher, progress } = std::mem::take(&mut buffer.signals);
        drop(buffer);
        if let Some(application) = application {
            application.wake();
        }
        if fetcher {
            self.wake_fetcher.notify_one();
        }
        if progress {
            self.progress.notify_waiters();
        }
        result
    }

    /// Waits for a condition on positions, or on records being finished.
    pub(crate) async fn until(&self, condition: impl Fn(&Buffer) -> bool) {
        loop {
            let progress = self.progress.notified();
            if condition(&self.buffer.lock()) {
                return;
            }
            progress.await;
        }
    }
}

impl Handle {
    /// The partitions that this consumer has, in order.
    pub fn assignment(&self) -> Vec<PartitionStatus> {
        self.0.with(|buffer| {
            let slots = buffer.ids.values().map(|id| &buffer.slots[id]);
            let statuses = slots.map(|slot| PartitionStatus {
                partition: slot.partition.clone(),
                position: slot.place().map(|place| place.offset),
                high_watermark: slot.high_watermark,
                paused: slot.paused,
            });
            statuses.collect()
        })
    }

    /// Commits every record handed out so far, finished or not, and returns once that is durable.
    pub async fn commit(&self) -> Result<()> {
        self.0.commit(|buffer| items(buffer, Slot::place)).await
    }

    /// Commits only the [finished](crate#what-counts-as-finished) records. Use this in a hook or from another task,
    /// while the application may be partway through a record.
    pub async fn commit_finished(&self) -> Result<()> {
        self.0.commit(|buffer| items(buffer, |slot| slot.finished)).await
    }

    /// Commits this record and all before it in its partition. It is refused if the partition has been taken away
    /// since the record was read, even if it has come back.
    pub async fn commit_record(&self, record: &Record) -> Result<()> {
        let place = Place { offset: record.offset() + 1, leader_epoch: Some(record.leader_epoch()) };
        self.0.commit(|_| vec![(record.topic_partition().clone(), Some(record.slot()), place)]).await
    }

    /// Commits, for each partition, the offset of the next record to read. One that this consumer does not own is
    /// reported as [`ErrorCode::PartitionNotOwned`], and the others are committed all the same.
    pub async fn commit_offsets(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, i64)>,
    ) -> Result<()> {
        let chosen = self.choose(offsets, |_, offset| offset);
        self.0.commit(|_| chosen).await
    }

    /// As [`commit_offsets`](Self::commit_offsets), for a caller that never seeks, and returns the partitions that were
    /// refused. A late ack for a record from before a reset does not undo the start that the reset committed.
    #[doc(hidden)]
    pub async fn commit_acknowledged(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, i64)>,
    ) -> Result<Vec<(TopicPartition, Error)>> {
        let chosen = self.choose(offsets, |slot, offset| offset.max(slot.anchor));
        self.0.commit_each(|_| chosen).await
    }

    fn choose(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, i64)>,
        adjust: fn(&Slot, i64) -> i64,
    ) -> Vec<Item> {
        let offsets: Vec<_> = offsets.into_iter().collect();
        self.0.with(|buffer| {
            let item = |(partition, offset)| {
                let slot = buffer.ids.get(&partition).map(|id| &buffer.slots[id]);
                let place = Place::new(slot.map_or(offset, |slot| adjust(slot, offset)));
                (partition, slot.map(|slot| slot.id), place)
            };
            offsets.into_iter().map(item).collect()
        })
    }

    /// Moves a partition's position, and returns the offset from which its next record comes.
    pub async fn seek(&self, partition: &TopicPartition, to: Seek) -> Result<i64> {
        let id = self.0.with(|buffer| buffer.id_of(partition))?;
        let offset = to.resolve(&self.0, partition).await?;
        self.0.with(|buffer| {
            buffer.slots.get(&id).ok_or_else(|| not_owned(partition))?;
            buffer.restart(id, |slot| {
                slot.position = Position::At(Place::new(offset));
                slot.failed = false;
                slot.unanchored = false;
            });
            Ok(offset)
        })
    }

    /// Gives a consumer that is in no group one more partition, to read from its start. It does nothing if the consumer
    /// has the partition.
    #[doc(hidden)]
    pub fn assign_from_start(&self, partition: TopicPartition, topic_id: TopicId) {
        self.0.with(|buffer| {
            if !buffer.ids.contains_key(&partition) {
                buffer.start(Slot::new(partition, topic_id, Seek::Earliest.position()), &self.0.settings);
            }
        });
    }

    /// Stops a partition's records from coming. The consumer keeps the partition.
    pub fn pause(&self, partition: &TopicPartition) -> Result<()> {
        self.set_paused(partition, true)
    }

    /// Goes on with a paused partition from where it stopped.
    pub fn resume(&self, partition: &TopicPartition) -> Result<()> {
        self.set_paused(partition, false)
    }

    fn set_paused(&self, partition: &TopicPartition, paused: bool) -> Result<()> {
        self.0.with(|buffer| {
            let id = buffer.id_of(partition)?;
            if buffer.slots[&id].paused != paused {
                buffer.restart(id, |slot| slot.paused = paused);
            }
            Ok(())
        })
    }
}
