//! Searches the audit trail, from its newest record back.

use std::collections::HashSet;
use std::ops::Range;

use anabranch_api::AUDIT_TOPIC;
use anabranch_client::{Client, Error, ErrorCode, OffsetSpec, Result};
use anabranch_consumer::{Consumer, Seek, StartFrom, TopicPartition};
use serde::{Deserialize, Serialize};

use crate::time::datetime_ms;

pub const OUTCOMES: [&str; 5] = ["succeeded", "failed", "unknown", "denied", "unauthenticated"];
/// A record is written after its event. This much is allowed for the clocks of two brokers.
const CLOCK_SKEW_MS: i64 = 60_000;
/// How many records are read at a time.
const WINDOW: i64 = 2000;

/// A record of the audit topic. `docs/operate/audit.md` describes the fields.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct AuditEvent {
    pub id: String,
    pub time: String,
    pub principal: String,
    pub login: String,
    pub address: String,
    pub client_id: String,
    pub broker: Option<i32>,
    pub action: String,
    pub resource: String,
    pub details: Vec<String>,
    pub outcome: String,
    pub error: String,
    pub count: u64,
}

impl AuditEvent {
    pub fn time_ms(&self) -> i64 {
        datetime_ms(&self.time).unwrap_or(0)
    }

    /// Its details and its error, on one line.
    pub fn summary(&self) -> String {
        let count = (self.count > 1).then(|| format!("{} times", self.count));
        let error = Some(&self.error).filter(|error| !error.is_empty());
        Vec::from_iter(count.iter().chain(&self.details).chain(error).map(String::as_str)).join("; ")
    }
}

/// An event must pass each part that is given. Text is found anywhere in its field, in either case.
#[derive(Debug, Default)]
pub struct AuditFilter {
    pub since_ms: Option<i64>,
    pub until_ms: Option<i64>,
    pub principal: String,
    pub action: String,
    pub resource: String,
    pub outcome: String,
    /// In any field.
    pub text: String,
}

impl AuditFilter {
    fn passes(&self, event: &AuditEvent) -> bool {
        let has = |field: &String, text: &str| {
            text.is_empty() || field.to_lowercase().contains(&text.to_lowercase())
        };
        let AuditEvent {
            id,
            principal,
            address,
            client_id,
            action,
            resource,
            details,
            outcome,
            error,
            login,
            ..
        } = event;
        let mut fields = [id, principal, address, client_id, action, resource, error, outcome, login]
            .into_iter()
            .chain(details);
        (self.outcome.is_empty() || *outcome == self.outcome)
            && has(principal, &self.principal)
            && has(action, &self.action)
            && has(resource, &self.resource)
            && fields.any(|field| has(field, &self.text))
            && self.since_ms.is_none_or(|since| event.time_ms() >= since)
            && self.until_ms.is_none_or(|until| event.time_ms() < until)
    }
}

#[derive(Debug)]
pub struct AuditSearch<'a> {
    client: &'a Client,
    filter: &'a AuditFilter,
    unread: Range<i64>,
    /// A record that was written twice is found once.
    found: HashSet<String>,
}

impl<'a> AuditSearch<'a> {
    /// It covers the records before the offset `before`, or all.
    pub async fn begin(client: &'a Client, filter: &'a AuditFilter, before: Option<i64>) -> Result<Self> {
        let from = filter
            .since_ms
            .map_or(OffsetSpec::Earliest, |ms| OffsetSpec::Timestamp((ms - CLOCK_SKEW_MS).max(0)));
        let end = offset_of(client, OffsetSpec::Latest).await?.unwrap_or(0);
        let start = offset_of(client, from).await?.unwrap_or(end);
        Ok(Self { client, filter, unread: start..end.min(before.unwrap_or(end)), found: HashSet::new() })
    }

    /// Where a later search can go on, unless this one has read all.
    pub fn rest(&self) -> Option<i64> {
        (!self.unread.is_empty()).then_some(self.unread.end)
    }

    /// Reads a bounded number of records, and returns up to `limit` matches, newest first. There may be none.
    pub async fn step(&mut self, limit: usize) -> Result<Vec<AuditEvent>> {
        let window = self.unread.start.max(self.unread.end - WINDOW)..self.unread.end;
        let slow =
            |_| Error::new(ErrorCode::TimedOut, format!("the records of {AUDIT_TOPIC} did not come in time"));
        let reading = tokio::time::timeout(2 * self.client.request_timeout(), self.read(window.clone()));
        let mut events = reading.await.map_err(slow)??;
        let mut matches = Vec::new();
        while matches.len() < limit {
            let Some((offset, event)) = events.pop() else {
                self.unread.end = window.start;
                break;
            };
            self.unread.end = offset;
            if self.found.insert(event.id.clone()) {
                matches.push(event);
            }
        }
        Ok(matches)
    }

    /// The events that pass, with their offsets.
    async fn read(&self, window: Range<i64>) -> Result<Vec<(i64, AuditEvent)>> {
        let mut events = Vec::new();
        if window.is_empty() {
            return Ok(events);
        }
        let builder = Consumer::builder(self.client).start_from(StartFrom::Earliest).stop_at_end(true);
        let start = (TopicPartition::new(AUDIT_TOPIC, 0), Seek::Offset(window.start));
        let mut consumer = builder.prefetch_bytes(1 << 20).assign_at([start]).await?;
        while let Some(record) = consumer.recv().await?.filter(|record| record.offset() < window.end) {
            let offset = record.offset();
            let event = serde_json::from_slice(record.value().unwrap_or_default()).map_err(|error| {
                Error::new(
                    ErrorCode::InvalidRecord,
                    format!("offset {offset} of {AUDIT_TOPIC} is no audit record: {error}"),
                )
            })?;
            if self.filter.passes(&event) {
                events.push((offset, event));
            }
        }
        consumer.abandon().await.map(|()| events)
    }
}

async fn offset_of(client: &Client, spec: OffsetSpec) -> Result<Option<i64>> {
    match client.list_offsets(AUDIT_TOPIC, &[0], spec).await {
        Ok(found) => Ok(found.first().and_then(|found| found.offset)),
        Err(error) if error.code() == ErrorCode::UnknownTopic => Err(error.context(
            "the audit topic needs cluster version 2; until then the trail is in the brokers' logs",
        )),
        Err(error) => Err(error),
    }
}
