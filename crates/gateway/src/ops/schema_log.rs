//! The schema registry's topic, which registries read and append to, and which this broker reads for itself.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anabranch_api::internal::{AppendRequest, ReadRequest};
use anabranch_api::v1::offset_spec::Spec;
use anabranch_api::{Error, ErrorCode, Result, SCHEMAS_TOPIC, v1};
use anabranch_catalog::{Chunk, Log, Snapshot, StoredEntry};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image, PartitionId, Proof};
use anabranch_record::{BatchBuilder, Compression, MAX_BATCH_BYTES, Records, batches};
use bytes::Bytes;

use super::offsets::WRITE_TIMEOUT;
use super::{Gateway, METADATA_TIMEOUT, invalid};
use crate::audit::Action;

const READ_BYTES: i32 = 1 << 20;
/// A change to a subject with many versions is told by its first entries.
const MAX_AUDITED_ENTRIES: usize = 100;

/// The topic as this broker reads it, in its own name.
struct OwnLog<'a>(&'a Arc<Gateway>);

impl Log for OwnLog<'_> {
    async fn read(&self, offset: i64) -> Result<Chunk> {
        self.0.read_entries(offset).await
    }
}

fn schemas_topic(image: &Image) -> Result<Option<&Topic>> {
    match image.topic(SCHEMAS_TOPIC) {
        Some(topic) if !topic.internal => {
            let message = format!("a topic of your own has the name {SCHEMAS_TOPIC}; delete that one");
            Err(Error::new(ErrorCode::TopicExists, message))
        }
        topic => Ok(topic.map(|topic| &**topic)),
    }
}

impl Gateway {
    pub(crate) fn has_schemas_topic(&self) -> bool {
        self.image().topic(SCHEMAS_TOPIC).is_some()
    }

    /// The registry's state, with every change that was answered before this call.
    pub(crate) async fn latest_schemas(self: &Arc<Self>) -> Result<Arc<Snapshot>> {
        self.schemas.refresh(&OwnLog(self)).await.map_err(|error| error.context("cannot read the schemas"))
    }

    pub(crate) async fn read_schema_entries(self: &Arc<Self>, caller: &Caller, offset: i64) -> Result<Chunk> {
        self.authorize(caller, Operation::Read, Resource::Topic(SCHEMAS_TOPIC))?;
        self.read_entries(offset).await
    }

    async fn read_entries(self: &Arc<Self>, offset: i64) -> Result<Chunk> {
        if !self.has_schemas_topic() {
            // It may just have been created. If the metadata service is down, no client waits for it any longer.
            let _ = self.clone().catch_up().await;
        }
        let image = self.image();
        let Some(topic) = schemas_topic(&image)? else { return Ok(Chunk::default()) };
        let end_offset = self.end_of_schemas().await?;
        let generation = format!("{}/{}", topic.id, topic.partition(0)?.leader_epoch);
        let mut chunk = Chunk { entries: Vec::new(), next_offset: offset, end_offset, generation };
        if offset >= end_offset {
            return Ok(chunk);
        }
        let request = ReadRequest {
            partition: Some(PartitionId::new(topic.id, 0).into()),
            offset,
            max_bytes: READ_BYTES,
        };
        let leader = image.leader_of(topic, 0)?;
        let read = self
            .call_leader(leader, METADATA_TIMEOUT, |mut stub| async move { stub.read(request).await })
            .await?;
        if read.next_offset <= offset {
            return Err(Error::new(
                ErrorCode::OffsetNotAvailable,
                format!("{SCHEMAS_TOPIC} is changing its leader"),
            ));
        }
        chunk.next_offset = read.next_offset;
        chunk.entries = entries_in(&read.batches)
            .map_err(|error| Error::new(ErrorCode::CorruptBatch, format!("{SCHEMAS_TOPIC}: {error}")))?;
        chunk.entries.retain(|entry| entry.offset >= offset);
        Ok(chunk)
    }

    /// Only a leader that is sure of it gives the end offset.
    async fn end_of_schemas(&self) -> Result<i64> {
        let request = v1::ListOffsetsRequest {
            topic: SCHEMAS_TOPIC.to_owned(),
            partitions: vec![0],
            spec: Some(v1::OffsetSpec { spec: Some(Spec::Latest(Default::default())) }),
        };
        let own = Caller::anonymous(Ipv4Addr::LOCALHOST.into(), b"anabranch-broker");
        let found = self.list_offsets(&own, request).await?.offsets.remove(0);
        found.error.map_or(Ok(found.offset.unwrap_or(0)), |error| Err(error.into()))
    }

    pub(crate) async fn append_schema_entries(
        &self,
        caller: &Caller,
        request: v1::AppendSchemaEntriesRequest,
    ) -> Result<()> {
        self.authorize(caller, Operation::Write, Resource::Topic(SCHEMAS_TOPIC))?;
        let v1::AppendSchemaEntriesRequest { expected_offset, entries, principal } = request;
        if entries.is_empty() {
            return Err(invalid("a change has at least one entry"));
        }
        let mut action = Action::on("ChangeSchemas", Resource::Topic(SCHEMAS_TOPIC)).with("for", principal);
        let mut batch = BatchBuilder::with_capacity(0);
        let now_ms = self.broker.now_ms();
        for (index, json) in entries.iter().enumerate() {
            // One that a reader could not decode would stop every registry.
            let entry =
                StoredEntry::decode(json).map_err(|fault| invalid(format!("entry {index}: {fault}")))?.entry;
            batch.push(now_ms, Some(entry.key().as_bytes()), Some(json.as_bytes()), &[]);
            action = action.with_details((index < MAX_AUDITED_ENTRIES).then(|| entry.to_string()));
        }
        let action =
            action.with_optional("entries", (entries.len() > MAX_AUDITED_ENTRIES).then_some(entries.len()));

        let image = self.image_with_schemas_topic(caller).await?;
        let topic = image.require_topic(SCHEMAS_TOPIC)?;
        let request = AppendRequest {
            partition: Some(PartitionId::new(topic.id, 0).into()),
            batch: batch.finish(Compression::None, None),
            // Only services can give one. Nobody claims this topic, so they all share the first.
            writer_epoch: Some(0),
            expected_offset: Some(expected_offset),
            ..AppendRequest::default()
        };
        let leader = image.leader_of(topic, 0)?;
        let attempt = self.attempt(caller, action);
        let appended = self
            .call_leader(leader, WRITE_TIMEOUT, |mut stub| async move { stub.append(request).await })
            .await;
        // It lost to another registry's write, and is decided again.
        if appended.as_ref().is_err_and(|error| error.code() == ErrorCode::UnexpectedOffset) {
            attempt.discard();
            return appended.map(drop);
        }
        attempt.finish(appended.map(drop))
    }

    async fn image_with_schemas_topic(&self, caller: &Caller) -> Result<Arc<Image>> {
        if schemas_topic(&self.image())?.is_none() {
            // The right to write to it is enough.
            let creator = Caller { proof: Proof::NotNeeded, ..caller.clone() };
            let request = v1::CreateTopicRequest { name: SCHEMAS_TOPIC.to_owned(), ..Default::default() };
            return self.create_unless_raced(&creator, request).await;
        }
        Ok(self.image())
    }
}

fn entries_in(bytes: &Bytes) -> Result<Vec<v1::SchemaEntry>, Box<dyn std::error::Error>> {
    let mut entries = Vec::new();
    for batch in batches(bytes) {
        let batch = batch?;
        batch.verify_crc()?;
        if batch.header().is_control() {
            continue;
        }
        for record in Records::decode(bytes.slice_ref(batch.as_bytes()), MAX_BATCH_BYTES)?.iter() {
            let record = record?;
            let json = str::from_utf8(record.value.unwrap_or_default())?.to_owned();
            entries.push(v1::SchemaEntry { offset: record.offset.0, json });
        }
    }
    Ok(entries)
}
