//! Puts administrative changes in the audit trail, and the trail in its topic. Denials and failed logins are recorded
//! where they are decided.

mod actions;
mod delivery;

use std::sync::Arc;

use anabranch_api::internal::{AuditOutcome, AuditRecord};
use anabranch_api::{ErrorCode, Result};
use anabranch_cluster::Caller;
use anabranch_server::audit::{self, AuditTrail};

pub(crate) use self::actions::Action;
use crate::Gateway;

/// A change with more details gets several records, so that none of them is left out.
const DETAIL_BYTES_PER_RECORD: usize = 16 << 10;

/// A change that has been authorized, and is under way. If it is dropped, as when its caller hangs up, its outcome is
/// recorded as unknown.
#[derive(Debug)]
pub(crate) struct Attempt {
    trail: Arc<AuditTrail>,
    /// As they are if it succeeds. Empty for a dry run, and once the outcome is recorded.
    records: Vec<AuditRecord>,
    has_unchecked_values: bool,
    cluster_keeps_trail: bool,
}

impl Gateway {
    /// With no action, nothing is recorded.
    pub(crate) fn attempt(&self, caller: &Caller, action: impl Into<Option<Action>>) -> Attempt {
        let trail = self.admission.audit_trail.clone();
        let cluster_keeps_trail = self.image().keeps_audit_trail();
        let mut attempt =
            Attempt { trail, records: Vec::new(), has_unchecked_values: false, cluster_keeps_trail };
        let Some(Action { name, resource, details, has_unchecked_values }) = action.into() else {
            return attempt;
        };
        attempt.has_unchecked_values = has_unchecked_values;
        for details in split(details) {
            let record = attempt.trail.new_record(caller, name, resource.clone());
            attempt.records.push(AuditRecord { details, outcome: AuditOutcome::Succeeded.into(), ..record });
        }
        attempt
    }
}

/// There is always at least one part.
fn split(details: Vec<String>) -> Vec<Vec<String>> {
    let mut parts = vec![Vec::new()];
    let mut bytes = 0;
    for mut detail in details {
        detail.truncate(detail.floor_char_boundary(DETAIL_BYTES_PER_RECORD));
        if bytes + detail.len() > DETAIL_BYTES_PER_RECORD {
            parts.push(Vec::new());
            bytes = 0;
        }
        bytes += detail.len();
        parts.last_mut().expect("there is one").push(detail);
    }
    parts
}

impl Attempt {
    /// For the metadata service to commit with the change.
    pub(crate) fn records(&self) -> Vec<AuditRecord> {
        self.records.clone()
    }

    /// For a change outside the metadata.
    pub(crate) fn finish<T>(mut self, outcome: Result<T>) -> Result<T> {
        if outcome.is_ok() {
            self.records.drain(..).for_each(|record| self.trail.record(record));
        }
        self.finish_committed(outcome)
    }

    /// For a change that was sent with its [`records`](Self::records).
    pub(crate) fn finish_committed<T>(mut self, outcome: Result<T>) -> Result<T> {
        use ErrorCode::*;
        match outcome.as_ref().map_err(|error| (error.code(), error.message())) {
            Ok(_) if !self.cluster_keeps_trail => self.records.iter().for_each(audit::log),
            // The authorizer has recorded a denial.
            Ok(_)
            | Err((
                ClusterNotAuthorized | GroupNotAuthorized | TopicNotAuthorized | TransactionalIdNotAuthorized,
                _,
            )) => {}
            Err((Unavailable | TimedOut | CoordinatorNotAvailable | LeaderNotAvailable, cause)) => {
                self.record_without_success(AuditOutcome::Unspecified, cause);
            }
            Err((_, cause)) => self.record_without_success(AuditOutcome::Failed, cause),
        }
        self.records.clear();
        outcome
    }

    fn record_without_success(&mut self, outcome: AuditOutcome, cause: &str) {
        let Some(mut record) = self.records.drain(..).next() else { return };
        // A value that was not taken may be a secret in the wrong place.
        for detail in record.details.iter_mut().filter(|_| self.has_unchecked_values) {
            detail.truncate(detail.find('=').unwrap_or(detail.len()));
        }
        // The record that may have been committed has the id.
        record.id = anabranch_server::unique_id();
        self.trail.record_refusal(record, outcome, cause);
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.record_without_success(AuditOutcome::Unspecified, "the caller did not wait for the answer");
    }
}
