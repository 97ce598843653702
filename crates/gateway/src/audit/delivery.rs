//! Writes audit records to their topic: each broker its own, and one broker those that wait in the metadata. A record
//! is forgotten only once it is acknowledged, so after a failure it can be in the topic twice, under one id.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::{AppendRequest, AuditRecord, RemoveAuditRecordsRequest};
use anabranch_api::{AUDIT_TOPIC, Error, ErrorCode, Result};
use anabranch_client::routing::RetryLog;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{BatchBuilder, Compression};
use anabranch_server::Running;
use anabranch_server::audit::{first_batch, outcome_name};
use anabranch_server::metrics::{self, Collecting, Collector, Scrape};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::Gateway;
use crate::ops::{METADATA_TIMEOUT, WRITE_TIMEOUT};

/// Between writes, so that a run of changes shares them.
const LINGER: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a broker that is stopping tries to write what it has.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

impl Gateway {
    pub(crate) fn start_auditing(self: &Arc<Self>, running: &mut Running) {
        running.spawn_until_shutdown(self.admission.audit_trail.clone().keep_summarizing());
        running.spawn_until_shutdown(self.clone().deliver_own_records());
        running.spawn_until_shutdown(self.clone().deliver_committed_records());
        metrics::include_while(AuditCollector(self.clone()), running);
    }

    /// For a controlled shutdown, while the internal port still serves.
    pub async fn flush_audit_trail(&self) {
        let trail = &self.admission.audit_trail;
        trail.summarize();
        let emptied = async {
            while self.image().keeps_audit_trail() && trail.backlog().0 > 0 {
                sleep(LINGER / 10).await;
            }
        };
        let _ = timeout(LAST_WRITE_TIMEOUT, emptied).await;
    }

    async fn deliver_own_records(self: Arc<Self>) -> Result<()> {
        let trail = &self.admission.audit_trail;
        let mut retry_log = RetryLog::default();
        loop {
            trail.until_queued().await;
            let records = trail.oldest();
            let written = if self.image().keeps_audit_trail() { self.write(&records).await } else { Ok(()) };
            pause_after(written.map(|()| trail.remove_oldest(records.len())), &mut retry_log).await;
        }
    }

    async fn deliver_committed_records(self: Arc<Self>) -> Result<()> {
        let is_due =
            |image: &Image| image.pending_audit.bytes() > 0 && image.supervisor() == Some(self.broker_id());
        let mut retry_log = RetryLog::default();
        // The last record that this broker has written. It is not written again because its removal failed.
        let mut written = None;
        loop {
            // It fails only as the broker stops.
            let Ok(image) = self.broker.image_where(is_due).await else { return Ok(()) };
            let delivered = async {
                let is_written =
                    image.pending_audit.iter().any(|record| Some(&record.id) == written.as_ref());
                if !is_written {
                    let mut records = first_batch(image.pending_audit.iter());
                    self.write(&records).await?;
                    written = records.pop().map(|last| last.id);
                }
                self.remove_from_metadata(written.clone().unwrap_or_default()).await
            };
            pause_after(delivered.await, &mut retry_log).await;
        }
    }

    async fn write(&self, records: &[AuditRecord]) -> Result<()> {
        let image = self.image();
        let topic = image.require_topic(AUDIT_TOPIC)?;
        if !topic.is_audit_topic() {
            return Err(Error::new(
                ErrorCode::TopicExists,
                "a topic of your own has its name; delete that one",
            ));
        }
        let now_ms = self.broker.now_ms();
        let mut batch = BatchBuilder::with_capacity(0);
        for record in records {
            batch.push(now_ms, Some(record.id.as_bytes()), Some(to_json(record).as_bytes()), &[]);
        }
        let request = AppendRequest {
            partition: Some(PartitionId::new(topic.id, 0).into()),
            batch: batch.finish(Compression::None, None),
            // Only services can give one. Nobody claims this topic, so they all share the first.
            writer_epoch: Some(0),
            ..AppendRequest::default()
        };
        let leader = image.leader_of(topic, 0)?;
        self.call_leader(leader, WRITE_TIMEOUT, |mut stub| async move { stub.append(request).await })
            .await
            .map(drop)
    }

    async fn remove_from_metadata(&self, through_id: String) -> Result<()> {
        let request = &RemoveAuditRecordsRequest { through_id };
        let removed = self.metadata.call(METADATA_TIMEOUT, |mut stub| async move {
            stub.remove_audit_records(request.clone()).await
        });
        self.image_showing(removed.await?.version).await.map(drop)
    }
}

async fn pause_after(outcome: Result<()>, retry_log: &mut RetryLog) {
    match outcome {
        Ok(()) => {
            retry_log.clear();
            sleep(LINGER).await;
        }
        Err(error) => {
            retry_log.report(&error.context(format_args!("audit records wait for {AUDIT_TOPIC}")));
            sleep(RETRY_INTERVAL).await;
        }
    }
}

fn to_json(record: &AuditRecord) -> String {
    let object = json!({
        "id": record.id,
        "time": format!("{:.3}", Timestamp::from_millisecond(record.time_ms).unwrap_or_default()),
        "principal": record.principal,
        "login": record.login,
        "address": record.address,
        "client_id": record.client_id,
        "broker": record.broker,
        "action": record.action,
        "resource": record.resource,
        "details": record.details,
        "outcome": outcome_name(record.outcome()),
        "error": record.error,
        "count": record.count,
    });
    object.to_string()
}

struct AuditCollector(Arc<Gateway>);

impl Collector for AuditCollector {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        let broker = self.0.broker_id();
        let image = self.0.image();
        let (own, dropped) = self.0.admission.audit_trail.backlog();
        let committed = if image.supervisor() == Some(broker) { image.pending_audit.iter().len() } else { 0 };
        let waiting =
            scrape.gauge("audit_records_waiting", "Those that this broker has yet to write to their topic");
        waiting.set(&[("broker", &broker)], (own + committed) as f64);
        let lost =
            scrape.counter("audit_records_dropped", "Those that are only in its log, since too many waited");
        lost.set(&[("broker", &broker)], dropped as f64);
        Box::pin(std::future::ready(()))
    }
}
