//! One record: its page, and its whole value as a file.

use std::sync::Arc;

use anabranch_client::Topic;
use anabranch_consumer::{Consumer, Record, Seek, TopicPartition};
use askama::Template;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use tokio::sync::SemaphorePermit;

use super::content::{ALONE, Shown};
use super::ranges;
use crate::page::{Answer, Failure};
use crate::params::Link;
use crate::topics::Subject;
use crate::{Console, format};

/// The topic, the partition and the offset.
type Address = Path<(String, String, String)>;

#[derive(Template)]
#[template(path = "topic/one.html")]
struct One<'a> {
    topic: &'a Topic,
    record: Shown,
}

pub(crate) async fn show(State(console): State<Arc<Console>>, subject: Subject, address: Address) -> Answer {
    let (record, _turn) = read(&console, &subject, address).await?;
    let record = Shown::decode(console.decoder(&subject.client), record, ALONE).await?;
    subject.page("Records", &One { topic: &subject.topic, record }).answer()
}

pub(crate) async fn download(
    State(console): State<Arc<Console>>,
    subject: Subject,
    address: Address,
) -> Answer {
    let (record, _) = read(&console, &subject, address).await?;
    let value = record.value_bytes();
    let value = value.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "The record's value is null."))?;
    // A topic's name has no character that needs quoting.
    let file = format!("attachment; filename=\"{}-{}.bin\"", record.topic_partition(), record.offset());
    let headers = [(header::CONTENT_TYPE, "application/octet-stream"), (header::CONTENT_DISPOSITION, &file)];
    Ok((headers, value).into_response())
}

/// With the turn that it was read in, which also bounds the memory for decoding it.
async fn read<'a>(
    console: &'a Console,
    subject: &Subject,
    address: Address,
) -> Result<(Record, SemaphorePermit<'a>), Failure> {
    let missing = || {
        let message = "There is no such record. It may have been deleted, compacted away or never committed.";
        Failure::new(StatusCode::NOT_FOUND, message)
    };
    let Path((topic, partition, offset)) = address;
    let partition: i32 = partition.parse().map_err(|_| missing())?;
    let offset: i64 = offset.parse().map_err(|_| missing())?;
    let ranges = ranges(subject, &[partition]).await?;
    ranges.get(&partition).filter(|one| (one.start..one.end).contains(&offset)).ok_or_else(missing)?;
    let turn = console.turn_to_read().await?;
    let reading = async {
        let builder = Consumer::builder(&subject.client).stop_at_end(true).prefetch_bytes(1 << 20);
        builder.assign_at([(TopicPartition::new(topic, partition), Seek::Offset(offset))]).await?.recv().await
    };
    let slow = |_| Failure::new(StatusCode::BAD_GATEWAY, "The record did not come in time.");
    let record =
        tokio::time::timeout(2 * subject.client.request_timeout(), reading).await.map_err(slow)??;
    Ok((record.filter(|record| record.offset() == offset).ok_or_else(missing)?, turn))
}
