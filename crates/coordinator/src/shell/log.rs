//! A shard's partition, through its leader: claiming it, replaying it and appending to it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::internal::{AppendRequest, AppendResponse, PartitionKey, ReadRequest};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{Compression, Offset};
use anabranch_server::clock::Clock;
use anabranch_server::{CallStreams, MetadataClient, Peers};
use anabranch_transport::sized;
use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::unavailable;
use crate::batches::{Backlog, Replayed, claim, replay_batches};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const READ_BYTES: i32 = 1 << 20;

#[derive(Debug)]
pub(super) struct ShardLog {
    key: PartitionKey,
    topic: TopicId,
    topic_name: &'static str,
    appends: CallStreams<AppendRequest, AppendResponse>,
    pub(super) epoch: i32,
    pub(super) images: watch::Receiver<Arc<Image>>,
    pub(super) peers: Peers,
    pub(super) metadata: MetadataClient,
    pub(super) clock: Arc<Clock>,
}

impl fmt::Display for ShardLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic_name, self.key.partition)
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
        (topic, topic_name): (TopicId, &'static str),
        index: i32,
        epoch: i32,
        images: watch::Receiver<Arc<Image>>,
        peers: Peers,
        metadata: MetadataClient,
        clock: Arc<Clock>,
    ) -> Self {
        Self {
            key: PartitionKey { topic_id: topic.to_bytes(), partition: index },
            topic,
            topic_name,
            appends: CallStreams::default(),
            epoch,
            images,
            peers,
            metadata,
            clock,
        }
    }

    pub(super) fn id(&self) -> PartitionId {
        PartitionId::new(self.topic, self.key.partition)
    }

    /// Claims the partition and reads all that came before the claim. Also returns the offset after it.
    pub(super) async fn load<R: Replayed>(&self) -> Result<(R, Offset), LoadError> {
        let claimed = self
            .append(claim::<R>(self.epoch, self.clock.now_ms()), None)
            .await
            .map_err(LoadError::Broker)?;

        let mut replay = R::default();
        let mut next = Offset::ZERO;
        while next < claimed {
            let request =
                ReadRequest { partition: Some(self.key.clone()), offset: next.0, max_bytes: READ_BYTES };
            let read = self
                .call(|_, mut stub| async move { stub.read(request).await })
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
            ..AppendRequest::default()
        };
        // Most shards write nothing but their claim, and keep no stream for that.
        let uses_stream = expected.is_some() && self.images.borrow().cluster_version() >= 2;
        let appended = self.call(|address, mut stub| async move {
            if uses_stream {
                self.appends.call(&address, request, |requests| stub.append_each(requests)).await
            } else {
                stub.append(request).await
            }
        });
        Ok(Offset(appended.await?.base_offset))
    }

    fn leader(&self, image: &Image) -> Result<String> {
        let topic = image.topics.get(&self.topic).ok_or_else(|| unavailable("its topic is gone"))?;
        Ok(image.leader_of(topic, self.key.partition)?.1.to_owned())
    }

    /// Calls the leader, and gives up as soon as another takes its place.
    async fn call<T, F>(&self, call: impl FnOnce(String, PartitionServiceClient<Channel>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let address = self.leader(&self.images.borrow())?;
        let answer =
            call(address.clone(), sized!(PartitionServiceClient::new(self.peers.channel(&address)?)));
        call_while(self.images.clone(), &address, |image| self.leader(image).as_ref() == Ok(&address), answer)
            .await
    }
}

/// Waits for a peer's answer, for as long as the metadata says that it is the one to ask.
pub(super) async fn call_while<T>(
    mut images: watch::Receiver<Arc<Image>>,
    address: &str,
    is_in_charge: impl Fn(&Image) -> bool,
    answer: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    let deposed = async { images.wait_for(|image| !is_in_charge(image)).await.is_ok() };
    tokio::select! {
        answer = timeout(CALL_TIMEOUT, answer) => match answer {
            Ok(answer) => Ok(answer?.into_inner()),
            Err(_) => Err(Error::new(ErrorCode::TimedOut, format!("no answer from {address} in {CALL_TIMEOUT:?}"))),
        },
        true = deposed => Err(Error::new(ErrorCode::NotLeader, format!("{address} no longer leads it"))),
    }
}
