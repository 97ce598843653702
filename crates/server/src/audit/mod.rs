//! The audit records that one server makes: each is logged at once, and queued for the audit topic.
//!
//! The record of a change to the metadata takes another way. It is committed with the change.

mod summary;

use std::collections::VecDeque;
use std::sync::Arc;

use anabranch_api::internal::{AuditOutcome, AuditRecord};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image, Proof};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;

use self::summary::{SUMMARY_INTERVAL, Summarizer};

/// While the topic is out of reach, records beyond this are only logged.
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// Of a name or a message in a refusal. They are the client's own words.
const MAX_REFUSAL_TEXT_BYTES: usize = 1024;

#[derive(Debug, Default)]
pub struct AuditTrail {
    /// Absent on another server, whose records are only logged.
    broker: Option<NodeId>,
    summarizer: Mutex<Summarizer>,
    queue: Mutex<Queue>,
    queued: Notify,
}

#[derive(Debug, Default)]
struct Queue {
    records: VecDeque<AuditRecord>,
    bytes: usize,
    dropped: u64,
}

impl AuditTrail {
    pub fn of_broker(id: NodeId) -> Self {
        Self { broker: Some(id), ..Self::default() }
    }

    /// A record of this moment. Its outcome is yet to be set.
    pub fn new_record(&self, caller: &Caller, action: &str, resource: String) -> AuditRecord {
        let login = match caller.proof {
            Proof::NotNeeded | Proof::Missing => "none",
            Proof::Certificate => "certificate",
            Proof::Token => "token",
            Proof::Password { .. } => "password",
        };
        AuditRecord {
            id: crate::unique_id(),
            time_ms: crate::now_ms(),
            principal: caller.principal.to_string(),
            login: login.to_owned(),
            address: caller.address.to_string(),
            client_id: caller.client_id.to_string(),
            broker: self.broker.map(|id| id.0),
            action: action.to_owned(),
            resource,
            count: 1,
            ..AuditRecord::default()
        }
    }

    pub fn record(&self, record: AuditRecord) {
        log(&record);
        if self.broker.is_none() {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.bytes >= MAX_QUEUED_BYTES {
            queue.dropped += 1;
            return;
        }
        queue.bytes += record.encoded_len();
        queue.records.push_back(record);
        self.queued.notify_one();
    }

    /// For what changed nothing, which a client can repeat without end. A flood of those is summarised.
    pub fn record_refusal(&self, mut record: AuditRecord, outcome: AuditOutcome, cause: &str) {
        record.set_outcome(outcome);
        record.error = cause.to_owned();
        for text in [&mut record.action, &mut record.resource, &mut record.error] {
            text.truncate(text.floor_char_boundary(MAX_REFUSAL_TEXT_BYTES));
        }
        let first = self.summarizer.lock().admit(record);
        first.into_iter().for_each(|record| self.record(record));
    }

    /// Records the authorizer's refusal, and gives it back.
    pub fn note_denial(&self, caller: &Caller, resource: Resource<'_>, error: Error) -> Error {
        let record = self.new_record(caller, &caller.api, resource_name(resource));
        let outcome = match error.code() {
            ErrorCode::Unauthenticated => AuditOutcome::Unauthenticated,
            _ => AuditOutcome::Denied,
        };
        self.record_refusal(record, outcome, error.message().trim_end_matches("; see `anabranch acls`"));
        error
    }

    /// As [`Image::authorize`], and it records a denial.
    pub fn authorize(
        &self,
        image: &Image,
        caller: &Caller,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Result<()> {
        image
            .authorize(caller, operation, resource)
            .map_err(|error| self.note_denial(caller, resource, error))
    }

    pub fn record_failed_login(&self, caller: &Caller, cause: &str) {
        let record = self.new_record(caller, "Login", String::new());
        self.record_refusal(record, AuditOutcome::Unauthenticated, cause);
    }

    /// Records how many refusals were held back since the last call.
    pub fn summarize(&self) {
        let summaries = self.summarizer.lock().end_interval();
        summaries.into_iter().for_each(|record| self.record(record));
    }

    /// Runs for good, and summarises once more when it is dropped.
    pub async fn keep_summarizing(self: Arc<Self>) -> Result<()> {
        let trail = SummarizeOnDrop(self);
        loop {
            tokio::time::sleep(SUMMARY_INTERVAL).await;
            trail.0.summarize();
        }
    }

    /// Waits until some records are queued. Only one task may wait.
    pub async fn until_queued(&self) {
        while self.queue.lock().records.is_empty() {
            self.queued.notified().await;
        }
    }

    /// A batch of the oldest, which stay queued until they are [removed](Self::remove_oldest).
    pub fn oldest(&self) -> Vec<AuditRecord> {
        first_batch(&self.queue.lock().records)
    }

    pub fn remove_oldest(&self, count: usize) {
        let mut queue = self.queue.lock();
        let removed: usize = queue.records.drain(..count).map(|record| record.encoded_len()).sum();
        queue.bytes -= removed;
    }

    /// How many records are queued, and how many there was no room for.
    pub fn backlog(&self) -> (usize, u64) {
        let queue = self.queue.lock();
        (queue.records.len(), queue.dropped)
    }
}

struct SummarizeOnDrop(Arc<AuditTrail>);

impl Drop for SummarizeOnDrop {
    fn drop(&mut self) {
        self.0.summarize();
    }
}

/// As many of the first as make one write.
pub fn first_batch<'a>(records: impl IntoIterator<Item = &'a AuditRecord>) -> Vec<AuditRecord> {
    const BATCH_BYTES: usize = 256 << 10;
    let mut bytes = 0;
    let has_room = |record: &&AuditRecord| {
        let before = bytes;
        bytes += record.encoded_len();
        before < BATCH_BYTES
    };
    records.into_iter().take_while(has_room).cloned().collect()
}

/// As a record has it.
pub fn resource_name(resource: Resource<'_>) -> String {
    match resource {
        Resource::Topic(name) => format!("Topic:{name}"),
        Resource::Group(name) => format!("Group:{name}"),
        Resource::TransactionalId(id) => format!("TransactionalId:{id}"),
        Resource::Cluster => "Cluster".to_owned(),
    }
}

/// As the topic and the log have it.
pub fn outcome_name(outcome: AuditOutcome) -> &'static str {
    match outcome {
        AuditOutcome::Unspecified => "unknown",
        AuditOutcome::Succeeded => "succeeded",
        AuditOutcome::Failed => "failed",
        AuditOutcome::Denied => "denied",
        AuditOutcome::Unauthenticated => "unauthenticated",
    }
}

/// Every line has the message `audit`, and what is empty is left out.
pub fn log(record: &AuditRecord) {
    let AuditRecord {
        id, principal, login, address, client_id, action, resource, details, error, count, ..
    } = record;
    let details = details.join("; ");
    let [principal, login, address, client_id, resource, details, error] =
        [principal, login, address, client_id, resource, &details, error]
            .map(|text| Some(text.as_str()).filter(|text| !text.is_empty()));
    let outcome = outcome_name(record.outcome());
    let count = Some(*count).filter(|count| *count != 1);
    macro_rules! emit {
        ($level:ident) => {
            tracing::$level!(
                outcome, action, resource, principal, login, address, client_id, details, error, count, id,
                "audit"
            )
        };
    }
    match record.outcome() {
        AuditOutcome::Denied | AuditOutcome::Unauthenticated => emit!(warn),
        _ => emit!(info),
    }
}
