//! The audit records of changes to the metadata, from their commit until they are in the audit topic.

use std::sync::Arc;

use anabranch_api::internal::AuditRecord;
use imbl::Vector;
use prost::Message;

use super::{Image, Topic};
use crate::names::{AUDIT_TOPIC, SCHEMAS_TOPIC};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PendingAudit {
    /// Oldest first.
    records: Vector<Arc<AuditRecord>>,
    bytes: usize,
}

impl PendingAudit {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &AuditRecord> {
        self.records.iter().map(|record| &**record)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn push(&mut self, record: &AuditRecord) {
        self.bytes += record.encoded_len();
        self.records.push_back(Arc::new(record.clone()));
    }

    /// Does nothing if no record has this id.
    pub(super) fn remove_through(&mut self, id: &str) {
        let Some(last) = self.iter().position(|record| record.id == id) else { return };
        let removed = self.records.slice(..=last);
        self.bytes -= removed.iter().map(|record| record.encoded_len()).sum::<usize>();
    }
}

impl Topic {
    /// A cluster of the first release may have a topic of its own under that name.
    pub fn is_audit_topic(&self) -> bool {
        self.internal && self.name == AUDIT_TOPIC
    }

    /// Only an ACL that names it opens it, so no pattern is taken to mean it.
    pub fn is_guarded(&self) -> bool {
        self.is_audit_topic() || self.internal && self.name == SCHEMAS_TOPIC
    }
}

impl Image {
    /// Whether the cluster's version has the audit topic. Until then the trail is only in the brokers' logs.
    pub fn keeps_audit_trail(&self) -> bool {
        self.cluster_version() >= 2
    }
}
