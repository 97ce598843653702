//! The plain produce call: records go through the producer SDK, or as one batch if they carry a sequence.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_api::internal::AppendRequest;
use anabranch_api::v1::{
    self, NewRecord, ProduceRequest, ProduceResponse, ProducerSequence, RecordPosition, TransactionalProducer,
};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_broker::{SchemaRule, off_async_thread};
use anabranch_cluster::config::{SchemaValidation, TopicConfig};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Direction, Operation, Resource};
use anabranch_cluster::{Caller, PartitionId};
use anabranch_producer::{Producer, Record};
use anabranch_record::{
    BatchBuilder, Compression, DELIVER_AT_HEADER, HEADER_LEN, Header, MAX_BATCH_BYTES, ProducerEpoch,
    ProducerId, ProducerStamp, RecordFault, parse_deliver_at,
};
use anabranch_schema::wire::VALUE_HEADER;
use anabranch_server::GrpcCaller;
use parking_lot::Mutex;

use super::offsets::WRITE_TIMEOUT;
use super::{Gateway, invalid};
use crate::produce::TransactionFlow;
use crate::produce::schema_check::Schemas;

const MAX_RECORDS: usize = 100_000;
const MAX_PRODUCERS: usize = 256;
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(15);

/// What a producer was made for. A change to the topic gets a new one, which has no stale view of it.
type ProducerKey = (Caller, TopicId, usize, usize);

/// The producers that were used last. Calls from one caller to one topic share a producer, and so its batches.
#[derive(Debug, Default)]
pub(super) struct Producers(Mutex<HashMap<ProducerKey, (Producer, Instant)>>);

impl Gateway {
    pub(crate) async fn produce(
        self: &Arc<Self>,
        caller: &Caller,
        request: ProduceRequest,
    ) -> Result<ProduceResponse> {
        let ProduceRequest { topic, records, partition, sequence } = request;
        self.authorize(caller, Operation::Write, Resource::Topic(&topic))?;
        if !(1..=MAX_RECORDS).contains(&records.len()) {
            return Err(invalid(format!(
                "a request holds 1 to {MAX_RECORDS} records, not {}",
                records.len()
            )));
        }
        let image = self.image_with(caller, &topic, true).await?;
        let topic = image.require_topic(&topic)?;
        if topic.internal {
            return Err(Error::new(
                ErrorCode::NotAllowed,
                format!("clients may not write to {}", topic.name),
            ));
        }
        image.refuse_lanes(topic, "write to")?;
        partition.map(|partition| topic.partition(partition)).transpose()?;
        // A bad record must not be found halfway, nor spoil a batch that it shares with another call.
        let config = image.topic_config_on(self.broker.id(), topic);
        let now_ms = self.broker.now_ms();
        for (index, record) in records.iter().enumerate() {
            check(record, &config, now_ms).map_err(|error| error.context(format_args!("record {index}")))?;
        }
        if let Some(level) = config.schema_validation {
            let checked = match check_values(&Schemas::as_last_read(self), &topic.name, level, &records) {
                Err((_, true)) => {
                    check_values(&Schemas::read_now(self.clone()).await?, &topic.name, level, &records)
                }
                checked => checked,
            };
            checked.map_err(|(error, _)| error)?;
        }
        let positions = match (sequence, partition) {
            (None, _) => self.send_each(caller, topic, &config, &records, partition, now_ms).await?,
            (Some(sequence), Some(partition)) => {
                let batch = sequenced_batch(&records, &sequence, now_ms)?;
                // Other records are counted at their leaders, which they reach by a stream.
                topic.check_partition(partition)?;
                self.charge_quota(caller, Direction::Produce, batch.len()).await;
                let id = PartitionId { topic: topic.id, index: partition };
                let transaction = self.transaction_for(caller, sequence, id).await?;
                let request = AppendRequest {
                    partition: Some(id.into()),
                    batch,
                    transaction,
                    is_new_epoch: true,
                    ..Default::default()
                };
                let leader = image.leader_of(topic, partition)?;
                let request = caller.request(request);
                let appended = self
                    .call_leader(leader, WRITE_TIMEOUT, |mut stub| async move { stub.append(request).await });
                let first = appended.await?.base_offset;
                (first..).take(records.len()).map(|offset| RecordPosition { partition, offset }).collect()
            }
            (Some(_), None) => return Err(invalid("a request with a sequence must name its partition")),
        };
        Ok(ProduceResponse { positions })
    }

    async fn send_each(
        &self,
        caller: &Caller,
        topic: &Topic,
        config: &TopicConfig,
        records: &[NewRecord],
        partition: Option<i32>,
        now_ms: i64,
    ) -> Result<Vec<RecordPosition>> {
        let producer =
            self.producer_for((caller.clone(), topic.id, topic.partitions.len(), config.max_batch_bytes))?;
        let mut deliveries = Vec::with_capacity(records.len());
        for new in records {
            let mut record = Record::new(&topic.name).timestamp_ms(new.timestamp_ms.unwrap_or(now_ms));
            record = partition.into_iter().fold(record, Record::partition);
            record = new.key.iter().fold(record, Record::key);
            record = new.value.iter().fold(record, Record::value);
            record = new.headers.iter().fold(record, |record, header| match &header.value {
                Some(value) => record.header(&header.name, value),
                None => record.null_header(&header.name),
            });
            deliveries.push(producer.send(record).await?);
        }
        let mut positions = Vec::with_capacity(records.len());
        for delivery in deliveries {
            let delivered = delivery.await?;
            let offset = delivered.offset.expect("the producer waits for acknowledgements");
            positions.push(RecordPosition { partition: delivered.partition, offset });
        }
        Ok(positions)
    }

    fn producer_for(&self, key: ProducerKey) -> Result<Producer> {
        let mut producers = self.producers.0.lock();
        if let Some((producer, used_at)) = producers.get_mut(&key) {
            *used_at = Instant::now();
            return Ok(producer.clone());
        }
        if producers.len() >= MAX_PRODUCERS {
            let oldest = producers.values().map(|(_, used_at)| *used_at).min();
            producers.retain(|_, (_, used_at)| Some(*used_at) != oldest);
        }
        let producer = Producer::builder(&self.client_for(&key.0))
            .linger(Duration::ZERO)
            .buffer_bytes(MAX_BATCH_BYTES)
            .delivery_timeout(DELIVERY_TIMEOUT)
            .wait_for_disk_space(false)
            .create_topics(false)
            .build()?;
        producers.insert(key, (producer.clone(), Instant::now()));
        Ok(producer)
    }

    /// The number of the transaction that a request is in, once its partition is part of that.
    async fn transaction_for(
        &self,
        caller: &Caller,
        sequence: ProducerSequence,
        partition: PartitionId,
    ) -> Result<Option<i32>> {
        let ProducerSequence { transactional_id, producer_id, producer_epoch, .. } = sequence;
        if transactional_id.is_empty() {
            return Ok(None);
        }
        let producer = TransactionalProducer { transactional_id, producer_id, producer_epoch };
        Ok(Some(
            self.add_to_transaction(caller, &producer, &[partition], None, TransactionFlow::AddPartition)
                .await?
                .0,
        ))
    }
}

fn headers_of(record: &NewRecord) -> Vec<Header> {
    record
        .headers
        .iter()
        .map(|header| Header { key: header.name.clone().into(), value: header.value.clone() })
        .collect()
}

fn check(record: &NewRecord, config: &TopicConfig, now_ms: i64) -> Result<()> {
    let key = record.key.as_deref();
    let value = record.value.as_deref();
    let bytes = HEADER_LEN + BatchBuilder::with_capacity(0).record_len(0, key, value, &headers_of(record));
    let timestamp = record.timestamp_ms.unwrap_or(now_ms);
    let allowed = config.timestamp_range(now_ms);
    let (code, message) = if bytes > config.max_batch_bytes {
        let limit = config.max_batch_bytes;
        (
            ErrorCode::RecordTooLarge,
            format!("it takes {bytes} bytes, over the topic's max.message.bytes ({limit})"),
        )
    } else if config.compact && key.is_none() {
        (ErrorCode::InvalidRecord, "it has no key, which a compacted topic requires".to_owned())
    } else if record.headers.iter().any(is_unreadable_delay) {
        (ErrorCode::InvalidRecord, RecordFault::BadDelay.to_string())
    } else if !allowed.contains(&timestamp) {
        let (min, max) = allowed.into_inner();
        (
            ErrorCode::InvalidTimestamp,
            format!("its timestamp, {timestamp} ms, is outside the allowed {min} to {max}"),
        )
    } else {
        return Ok(());
    };
    Err(Error::new(code, message))
}

fn is_unreadable_delay(header: &v1::Header) -> bool {
    header.name == DELIVER_AT_HEADER && parse_deliver_at(header.value.as_deref()).is_none()
}

/// With the error comes whether newer schemas might admit the record.
fn check_values(
    schemas: &Schemas,
    topic: &str,
    level: SchemaValidation,
    records: &[NewRecord],
) -> Result<(), (Error, bool)> {
    off_async_thread(|| {
        let rule = schemas.subject_rule(topic, level);
        records.iter().enumerate().try_for_each(|(index, record)| {
            let Some(value) = &record.value else { return Ok(()) };
            let header = record.headers.iter().rfind(|header| header.name == VALUE_HEADER);
            rule.check_value(value, header.and_then(|header| header.value.as_deref())).map_err(|fault| {
                (Error::new(ErrorCode::InvalidRecord, format!("record {index}: {fault}")), rule.is_in_doubt())
            })
        })
    })
}

fn sequenced_batch(records: &[NewRecord], sequence: &ProducerSequence, now_ms: i64) -> Result<bytes::Bytes> {
    let ProducerSequence { producer_id, producer_epoch, first_sequence, .. } = *sequence;
    let (0.., Ok(epoch @ 0..), 0..) = (producer_id, i16::try_from(producer_epoch), first_sequence) else {
        return Err(invalid(
            "a sequence needs the id and epoch from InitProducer, and a first_sequence of 0 or more",
        ));
    };
    let mut builder = BatchBuilder::with_capacity(0);
    if !sequence.transactional_id.is_empty() {
        builder.set_transactional();
    }
    for record in records {
        builder.push(
            record.timestamp_ms.unwrap_or(now_ms),
            record.key.as_deref(),
            record.value.as_deref(),
            &headers_of(record),
        );
    }
    let stamp = ProducerStamp {
        id: ProducerId(producer_id),
        epoch: ProducerEpoch(epoch),
        base_sequence: first_sequence,
    };
    Ok(builder.finish(Compression::None, Some(stamp)))
}
