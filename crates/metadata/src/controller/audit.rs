//! Commits audit records with the changes that they tell of, and keeps them until they are in the audit topic.

use anabranch_api::Error;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{AuditOutcome, AuditRecord, RemoveAuditRecordsResponse};
use anabranch_cluster::CLUSTER_PRINCIPAL;
use anabranch_cluster::security::Resource;
use anabranch_server::audit::resource_name;
use prost::Message;

use super::{Controller, Draft};

/// Every node holds the records that wait. Past this, the oldest are dropped, since a repair must never be refused
/// because the audit topic is offline.
pub(super) const MAX_PENDING_BYTES: usize = 32 << 20;

pub(super) fn commit(draft: &mut Draft, records: Vec<AuditRecord>) {
    if !draft.image().keeps_audit_trail() {
        return;
    }
    for record in records {
        draft.push(Kind::AuditRecord(record));
    }
    if draft.image().pending_audit.bytes() > MAX_PENDING_BYTES {
        drop_oldest(draft);
    }
}

/// For a change that the cluster makes by itself.
pub(super) fn commit_own(draft: &mut Draft, action: &str, details: Vec<String>) {
    let record = own_record(draft, action, details);
    commit(draft, vec![record]);
}

/// For a change that was accepted and recorded, and that the cluster has later had to give up.
pub(super) fn commit_abandoned(draft: &mut Draft, action: &str, topic: &str, error: &Error) {
    let record = AuditRecord {
        resource: resource_name(Resource::Topic(topic)),
        outcome: AuditOutcome::Failed.into(),
        error: error.to_string(),
        ..own_record(draft, action, Vec::new())
    };
    commit(draft, vec![record]);
}

fn own_record(draft: &mut Draft, action: &str, details: Vec<String>) -> AuditRecord {
    AuditRecord {
        id: draft.fresh_id().to_string(),
        principal: CLUSTER_PRINCIPAL.to_owned(),
        action: action.to_owned(),
        resource: resource_name(Resource::Cluster),
        details,
        outcome: AuditOutcome::Succeeded.into(),
        count: 1,
        ..AuditRecord::default()
    }
}

/// Leaves room for many more, and a record of the loss.
fn drop_oldest(draft: &mut Draft) {
    let pending = draft.image().pending_audit.clone();
    let mut left = pending.bytes();
    let is_too_much = |record: &&AuditRecord| {
        let before = left;
        left -= record.encoded_len();
        before > MAX_PENDING_BYTES / 4 * 3
    };
    let dropped: Vec<_> = pending.iter().take_while(is_too_much).collect();
    let Some(last) = dropped.last() else { return };
    draft.push(Kind::AuditRecordsRemoved(last.id.clone()));
    let detail = "the audit topic was out of reach, so these are only in the metadata nodes' logs".to_owned();
    let loss = own_record(draft, "DropAuditRecords", vec![detail]);
    draft.push(Kind::AuditRecord(AuditRecord {
        count: dropped.iter().map(|record| record.count).sum(),
        ..loss
    }));
}

impl Controller {
    /// Forgets the record with this id and all before it, unless that is done.
    pub fn remove_audit_records(&self, draft: &mut Draft, through_id: String) -> RemoveAuditRecordsResponse {
        if draft.image().pending_audit.iter().any(|record| record.id == through_id) {
            draft.push(Kind::AuditRecordsRemoved(through_id));
        }
        RemoveAuditRecordsResponse { version: draft.version_so_far() }
    }
}
