//! What this broker's share-partitions need from the rest of the cluster: their coordinators, and their dead-letter topics.

use std::sync::Arc;

use anabranch_api::internal::share_state_service_client::ShareStateServiceClient;
use anabranch_api::internal::{
    AppendRequest, DeadLetterCause, LoadShareStateRequest, LoadShareStateResponse, WriteShareStateRequest,
};
use anabranch_api::{Error, ErrorCode, Result, v1};
use anabranch_broker::share::{DeadLetter, ShareHost};
use anabranch_cluster::config::{DEAD_LETTER_TOPIC_ENABLE, DeadLetterConfig};
use anabranch_cluster::{Caller, Image, PartitionId};
use anabranch_record::{BatchBuilder, Compression, DELIVER_AT_HEADER, Header};
use anabranch_transport::sized;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::groups::answer_of;
use super::{Gateway, WRITE_TIMEOUT};

impl ShareHost for Gateway {
    async fn load_state(&self, request: LoadShareStateRequest) -> Result<LoadShareStateResponse> {
        let group = request.group.clone();
        self.call_share_state(&group, |_, mut stub| async move { stub.load_share_state(request).await }).await
    }

    async fn write_state(&self, request: WriteShareStateRequest) -> Result<()> {
        let group = request.group.clone();
        let written = self.call_share_state(&group, |address, mut stub| async move {
            self.share_writes.call(&address, request, |requests| stub.write_share_state(requests)).await
        });
        written.await.map(drop)
    }

    async fn write_dead_letters(
        &self,
        group: &str,
        origin: PartitionId,
        config: &DeadLetterConfig,
        letters: Vec<DeadLetter>,
    ) -> Result<usize> {
        let image = self.image_with_dead_letter_topic(config).await?;
        let topic = image.require_topic(&config.topic)?;
        image.refuse_lanes(topic, "send dead letters to")?;
        if !image.takes_dead_letters(topic) {
            let message = format!(
                "topic {:?} takes no dead letters; set {DEAD_LETTER_TOPIC_ENABLE}=true on it",
                topic.name
            );
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        let origin_topic =
            image.topics.get(&origin.topic).filter(|source| source.id != topic.id).ok_or_else(|| {
                Error::new(
                    ErrorCode::InvalidConfig,
                    "their topic is deleted, or is itself the group's dead-letter topic",
                )
            })?;
        let origin = Origin { group, topic: &origin_topic.name, partition: origin.index };
        let index = origin.partition % topic.partitions.len() as i32;
        let max_bytes = image.topic_config(topic).max_batch_bytes;
        let batch = origin.first_batch(&letters, max_bytes, self.broker.now_ms());
        let count = batch.record_count();
        let request = AppendRequest {
            partition: Some(PartitionId::new(topic.id, index).into()),
            batch: batch.finish(Compression::None, None),
            ..AppendRequest::default()
        };
        let leader = image.leader_of(topic, index)?;
        self.call_leader(leader, WRITE_TIMEOUT, |mut stub| async move { stub.append(request).await }).await?;
        Ok(count)
    }
}

impl Gateway {
    async fn call_share_state<T, F>(
        &self,
        group: &str,
        call: impl FnOnce(String, ShareStateServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let image = self.image();
        let shard = image.shard_of_group(group)?;
        let replaced = self.shard_moved(&image, shard);
        let (id, address) = image.coordinator_of(shard)?;
        let stub = sized!(ShareStateServiceClient::new(self.peers.channel(address)?));
        tokio::select! {
            biased;
            answer = answer_of(id, call(address.to_owned(), stub)) => answer,
            error = replaced => Err(error),
        }
    }

    async fn image_with_dead_letter_topic(&self, config: &DeadLetterConfig) -> Result<Arc<Image>> {
        let image = self.image();
        let name = &config.topic;
        if !name.starts_with(&config.required_prefix) {
            let message = format!(
                "the dead-letter topic {name:?} must begin with {:?}, the cluster's errors.deadletterqueue.topic.name.prefix",
                config.required_prefix
            );
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        if image.topic(name).is_some() {
            return Ok(image);
        }
        if !config.creates_topic {
            let message = format!(
                "the dead-letter topic {name:?} does not exist; create it with {DEAD_LETTER_TOPIC_ENABLE}=true"
            );
            return Err(Error::new(ErrorCode::UnknownTopic, message));
        }
        let configs = [(DEAD_LETTER_TOPIC_ENABLE, "true"), ("message.timestamp.type", "CreateTime")];
        let configs = configs.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let request = v1::CreateTopicRequest { name: name.clone(), configs, ..Default::default() };
        self.create_unless_raced(&Caller::cluster(), request).await
    }
}

/// Where some dead letters come from.
struct Origin<'a> {
    group: &'a str,
    topic: &'a str,
    partition: i32,
}

impl Origin<'_> {
    /// A letter that would not fit in a batch of its own has no copy of its record.
    fn first_batch(&self, letters: &[DeadLetter], max_bytes: usize, now_ms: i64) -> BatchBuilder {
        let mut batch = BatchBuilder::with_capacity(0);
        for letter in letters {
            let context = self.headers(letter);
            let headers = letter.copy.iter().flat_map(|copy| &copy.headers).chain(&context);
            // A letter is due at once, in a share group that reads the letters too.
            let headers: Vec<_> = headers.filter(|header| header.key != DELIVER_AT_HEADER).cloned().collect();
            let key = letter.copy.as_ref().and_then(|copy| copy.key.as_deref());
            let value = letter.copy.as_ref().and_then(|copy| copy.value.as_deref());
            if batch.try_push(max_bytes, now_ms, key, value, &headers) {
                continue;
            }
            if !batch.is_empty() {
                break;
            }
            batch.push(now_ms, None, None, &context);
        }
        batch
    }

    /// KIP-1191's headers, with Kafka's texts.
    fn headers(&self, letter: &DeadLetter) -> [Header; 6] {
        let message = match letter.cause {
            DeadLetterCause::Rejected => "Offset rejected by client.",
            _ => "Offset delivery count exceeded the threshold.",
        };
        [
            ("__dlq.errors.topic", self.topic.to_owned()),
            ("__dlq.errors.partition", self.partition.to_string()),
            ("__dlq.errors.offset", letter.offset.to_string()),
            ("__dlq.errors.group", self.group.to_owned()),
            ("__dlq.errors.delivery.count", letter.delivery_count.to_string()),
            ("__dlq.errors.message", message.to_owned()),
        ]
        .map(|(name, value)| Header { key: name.into(), value: Some(value.into()) })
    }
}
