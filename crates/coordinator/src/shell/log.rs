//! A shard's partition, through its leader: claiming it, replaying it and appending to it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::internal::{AppendRequest, PartitionKey, ReadRequest};
use anabranch_api::transport::{MAX_BATCH_BYTES, MAX_EXPANDED_BATCH_BYTES};
use anabranch_api::{Error, ErrorCode, Result, TopicId, sized};
use anabranch_record::{BatchBuilder, Compression, Offset, ProducerStamp, Records, batches};
use anabranch_service::{Image, Peers, names, now_ms};
use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::unavailable;
use crate::shard::Replay;
use crate::store::{self, Record};

const CALL_PATIENCE: Duration = Duration::from_secs(15);
const READ_BYTES: i32 = 1 << 20;
/// A batch takes no further handler's records once it would pass this size.
const FULL_BATCH_BYTES: usize = 1 << 20;
/// More than the format adds to a key and value.
const RECORD_FRAMING_BYTES: usize = 24;

/// Records that wait to be appended.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    batches: Vec<BatchBuilder>,
    pub(super) bytes: usize,
}

impl Backlog {
    /// Keeps one handler's records in one batch. Only expiry or deletion on a vast scale can outgrow a
    /// batch, and whatever part of that is lost is done again.
    pub(super) fn push(&mut self, records: &[Record], time_ms: i64) {
        let bytes: usize = records.iter().map(|record| record.size() + RECORD_FRAMING_BYTES).sum();
        let mut has_room = self.batches.last().is_some_and(|batch| batch.len() + bytes <= FULL_BATCH_BYTES);
        for Record { key, value } in records {
            let last = self.batches.last_mut().filter(|_| has_room);
            if !last.is_some_and(|batch| {
                batch.try_push(MAX_BATCH_BYTES, time_ms, Some(key), value.as_deref(), &[])
            }) {
                let mut batch = BatchBuilder::with_capacity(bytes.min(MAX_BATCH_BYTES));
                batch.push(time_ms, Some(key), value.as_deref(), &[]);
                self.batches.push(batch);
            }
            has_room = true;
        }
        self.bytes += bytes;
    }
}

#[derive(Debug)]
pub(super) struct ShardLog {
    key: PartitionKey,
    topic: TopicId,
    epoch: i32,
    pub(super) images: watch::Receiver<Arc<Image>>,
    peers: Peers,
}

impl fmt::Display for ShardLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", names::OFFSETS_TOPIC, self.key.partition)
    }
}

/// Why a shard did not load.
#[derive(Debug)]
pub(super) enum LoadError {
    Broker(Error),
    /// Trying again cannot help.
    Unreadable(Error),
}

impl ShardLog {
    pub(super) fn new(
        topic: TopicId,
        index: i32,
        epoch: i32,
        images: watch::Receiver<Arc<Image>>,
        peers: Peers,
    ) -> Self {
        Self {
            key: PartitionKey { topic_id: topic.to_bytes(), partition: index },
            topic,
            epoch,
            images,
            peers,
        }
    }

    /// Claims the partition and reads all that came before the claim. Also returns the offset after it.
    pub(super) async fn load(&self) -> Result<(Replay, Offset), LoadError> {
        let (Record { key, value }, mut claim) = (Record::claim(), BatchBuilder::with_capacity(0));
        claim.push(now_ms(), Some(&key), value.as_deref(), &[]);
        let claim = claim.finish(Compression::None, Some(ProducerStamp::writer_claim(self.epoch)));
        let claimed = self.append(claim, None).await.map_err(LoadError::Broker)?;

        let (mut replay, mut next) = (Replay::default(), Offset::ZERO);
        while next < claimed {
            let request =
                ReadRequest { partition: Some(self.key.clone()), offset: next.0, max_bytes: READ_BYTES };
            let read = self
                .call(|mut stub| async move { stub.read(request).await })
                .await
                .map_err(LoadError::Broker)?;
            if read.next_offset <= next.0 {
                return Err(LoadError::Broker(unavailable(format!(
                    "its leader has nothing at offset {next} yet"
                ))));
            }
            replay_batches(&mut replay, &read.batches, next..claimed).map_err(LoadError::Unreadable)?;
            next = Offset(read.next_offset);
        }
        Ok((replay, claimed + 1))
    }

    /// Appends at `next`, and returns the offset after. A batch that was given up on names an offset that
    /// the next claim is at or past, so it cannot land later behind our back.
    pub(super) async fn write(&self, backlog: Backlog, mut next: Offset) -> Result<Offset> {
        for batch in backlog.batches {
            let count = batch.record_count() as i64;
            next = self.append(batch.finish(Compression::None, None), Some(next)).await? + count;
        }
        Ok(next)
    }

    async fn append(&self, batch: Bytes, expected: Option<Offset>) -> Result<Offset> {
        let request = AppendRequest {
            partition: Some(self.key.clone()),
            batch,
            writer_epoch: Some(self.epoch),
            expected_offset: expected.map(|offset| offset.0),
        };
        Ok(Offset(self.call(|mut stub| async move { stub.append(request).await }).await?.base_offset))
    }

    fn leader(&self, image: &Image) -> Result<String> {
        let topic = image.topics.get(&self.topic).ok_or_else(|| unavailable("its topic is gone"))?;
        Ok(image.leader_of(topic, self.key.partition)?.1.to_owned())
    }

    /// Calls the leader, and gives up as soon as another takes its place.
    async fn call<T, F>(&self, call: impl FnOnce(PartitionServiceClient<Channel>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut images = self.images.clone();
        let address = self.leader(&images.borrow())?;
        let answer = call(sized!(PartitionServiceClient::new(self.peers.channel(&address)?)));
        let deposed =
            async { images.wait_for(|image| self.leader(image).as_ref() != Ok(&address)).await.is_ok() };
        tokio::select! {
            answer = timeout(CALL_PATIENCE, answer) => match answer {
                Ok(answer) => Ok(answer?.into_inner()),
                Err(_) => Err(Error::new(ErrorCode::TimedOut, format!("no answer from {address} in {CALL_PATIENCE:?}"))),
            },
            true = deposed => Err(Error::new(ErrorCode::NotLeader, format!("{address} no longer leads it"))),
        }
    }
}

fn replay_batches(replay: &mut Replay, bytes: &Bytes, wanted: std::ops::Range<Offset>) -> Result<()> {
    for batch in batches(bytes) {
        let batch = batch.and_then(|batch| batch.verify_crc().map(|()| batch)).map_err(store::unreadable)?;
        let records = Records::decode(bytes.slice_ref(batch.as_bytes()), MAX_EXPANDED_BATCH_BYTES);
        for record in records.map_err(store::unreadable)?.iter() {
            let record = record.map_err(store::unreadable)?;
            if wanted.contains(&record.offset) {
                let applied = replay.apply(record.key.unwrap_or_default(), record.value);
                applied.map_err(|error| error.context(format!("at offset {}", record.offset)))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handlers_share_a_batch_and_none_is_split() {
        let records = |count| vec![Record { key: vec![1], value: Some(vec![0; 100_000]) }; count];
        let mut backlog = Backlog::default();
        [2, 3, 20, 0, 1].into_iter().for_each(|count| backlog.push(&records(count), 0));
        assert_eq!(backlog.batches.iter().map(BatchBuilder::record_count).collect::<Vec<_>>(), [5, 20, 1]);
    }
}
