//! The steps that write and read records.

use anabranch_record::{ProducerEpoch, ProducerId, ProducerStamp, Records, crc32c};
use anabranch_testkit::eventually;
use anabranch_testkit::wire::requests::{decoded, fetched, written};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{DeleteRecordsRequest, InitProducerIdRequest};

use super::side::{Answer, Producer, Side, answer};
use super::step::{At, Batch, Timestamp, Writer};

impl Side<'_> {
    async fn idempotent(&mut self, number: u8) -> &mut Producer {
        if !self.idempotent.contains_key(&number) {
            let request = InitProducerIdRequest::default().with_transactional_id(None);
            let ask = async || self.wire.call(4, &request).await;
            let id = eventually("a producer id", ask, |given| given.error_code == 0).await.producer_id.0;
            self.idempotent.insert(number, Producer { id, ..Producer::default() });
        }
        self.idempotent.get_mut(&number).unwrap()
    }

    pub(super) async fn produce(
        &mut self,
        at: At,
        batch: &Batch,
        writer: Writer,
        acks: i16,
        version: i16,
    ) -> Answer {
        let mut stamp = None;
        let bytes = match writer {
            Writer::Plain => self.encode(batch, None, false),
            Writer::Idempotent { producer, epoch, skips } => {
                let producer = self.idempotent(producer).await;
                let base_sequence = producer.next_sequences.get(&(at, epoch)).unwrap_or(&0) + skips;
                stamp = Some(ProducerStamp {
                    id: ProducerId(producer.id),
                    epoch: ProducerEpoch(epoch),
                    base_sequence,
                });
                self.encode(batch, stamp, false)
            }
            Writer::Retry { producer, back } => {
                let stored = self.idempotent(producer).await.stored_batches.get(&at);
                let Some(bytes) = stored.and_then(|stored| stored.iter().rev().nth(back)) else {
                    return answer! {};
                };
                bytes.clone()
            }
        };
        let request = self.topic(at.topic).produce(at.partition, bytes.clone()).with_acks(acks);
        let result = written(self.wire.call(version, &request).await);
        if let (Writer::Idempotent { producer, epoch, .. }, Some(stamp), 0) =
            (writer, stamp, result.error_code)
        {
            let producer = self.idempotent(producer).await;
            let count = anabranch_record::BatchHeader::parse(&bytes).unwrap().record_count;
            producer.next_sequences.insert((at, epoch), stamp.base_sequence + count);
            producer.stored_batches.entry(at).or_default().push(bytes);
        }
        self.show_written(&result, matches!(writer, Writer::Retry { .. }))
    }

    /// For a retry Kafka gives the batch's maximum timestamp as its append time, whatever the topic's type.
    pub(super) fn show_written(&self, result: &PartitionProduceResponse, is_retry: bool) -> Answer {
        let is_stored = result.error_code == 0;
        answer! {
            "error": result.error_code,
            "base offset": result.base_offset,
            "append time": (!is_retry).then(|| self.show_time(result.log_append_time_ms)),
            "log start": is_stored.then_some(result.log_start_offset),
            "bad records": Vec::from_iter(result.record_errors.iter().map(|error| error.batch_index)),
        }
    }

    fn show_batch(&self, batch: &Records) -> String {
        let header = batch.header();
        let records = batch.iter().map(Result::unwrap).map(|record| {
            // A marker's value has the coordinator's epoch.
            let value =
                record.value.filter(|_| !header.is_control()).map(|value| (value.len(), crc32c(value)));
            let headers = Vec::from_iter(record.headers().map(|header| (header.key, header.value)));
            format!("{:?}", (self.show_time(record.timestamp), record.key, value, headers))
        });
        format!(
            "\n      {}..={} attributes {:#b} leader epoch {} max time {} by {} epoch {} sequence {}: {}",
            header.base_offset,
            header.last_offset(),
            header.attributes,
            header.leader_epoch.0,
            self.show_time(header.max_timestamp),
            self.show_producer(header.producer_id.0),
            header.producer_epoch.0,
            if header.is_control() { 0 } else { header.base_sequence },
            records.collect::<String>(),
        )
    }

    pub(super) async fn fetch(
        &mut self,
        at: At,
        offset: i64,
        read_committed: bool,
        max_bytes: i32,
        version: i16,
    ) -> Answer {
        let mut request =
            self.topic(at.topic).fetch(&[(at.partition, offset)]).with_isolation_level(read_committed.into());
        request.topics[0].partitions[0].partition_max_bytes = max_bytes;
        let partition = fetched(self.wire.call(version, &request).await).remove(0);
        if partition.error_code != 0 {
            return answer! { "error": partition.error_code };
        }
        let batches = decoded(&partition);
        // Kafka may also list transactions that begin after the last batch.
        let end = batches.last().map_or(0, |last| last.header().next_offset().0);
        let aborted = partition.aborted_transactions.iter().flatten().filter(|one| one.first_offset < end);
        let aborted = aborted.map(|one| (one.first_offset, self.show_producer(one.producer_id.0)));
        let markers = batches.iter().map(Records::header).filter(|header| header.is_control());
        let offsets = batches.iter().flat_map(Records::iter).map(|record| record.unwrap().offset.0);
        let mut answer = answer! {
            "error": 0,
            "high watermark": partition.high_watermark,
            "last stable offset": partition.last_stable_offset,
            "log start": partition.log_start_offset,
            "aborted": super::side::sorted(aborted),
            "record offsets": Vec::from_iter(offsets),
            "marker sequences": Vec::from_iter(markers.map(|marker| marker.base_sequence)),
        };
        answer.insert("batches".into(), batches.iter().map(|batch| self.show_batch(batch)).collect());
        answer
    }

    pub(super) async fn fetch_compacted(&mut self, at: At) -> Answer {
        let topic = self.topic(at.topic);
        let keys = async || {
            let batches = decoded(&topic.read(&mut self.wire, at.partition, 0).await);
            Vec::from_iter(
                batches.iter().flat_map(Records::iter).map(|record| record.unwrap().key.map(<[u8]>::len)),
            )
        };
        let is_compacted =
            |keys: &Vec<Option<usize>>| keys.iter().filter(|key| **key == Some(0)).count() == 1;
        let keys = eventually("compaction", keys, is_compacted).await;
        answer! { "records with no key": keys.iter().filter(|key| key.is_none()).count() }
    }

    pub(super) async fn list_offsets(
        &mut self,
        at: At,
        time: i64,
        read_committed: bool,
        version: i16,
    ) -> Answer {
        let asked = u8::try_from(time).map_or(time, |ms| self.time_of(Timestamp::Past(ms)));
        let request = self
            .topic(at.topic)
            .list_offsets(at.partition, asked)
            .with_isolation_level(read_committed.into());
        let found = self.wire.call(version, &request).await.topics.remove(0).partitions.remove(0);
        // Which of two appends in one millisecond has the highest timestamp is chance.
        let is_chance = time == -3 && self.is_recent(found.timestamp);
        answer! {
            "error": found.error_code,
            "found": ((!is_chance).then_some(found.offset), self.show_time(found.timestamp), found.leader_epoch),
        }
    }

    pub(super) async fn delete_records(&mut self, at: At, before: i64) -> Answer {
        let partition =
            DeleteRecordsPartition::default().with_partition_index(at.partition).with_offset(before);
        let topic = DeleteRecordsTopic::default()
            .with_name(self.topic(at.topic).name)
            .with_partitions(vec![partition]);
        let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000);
        let result = self.wire.call(2, &request).await.topics.remove(0).partitions.remove(0);
        answer! { "error": result.error_code, "low watermark": result.low_watermark }
    }
}
