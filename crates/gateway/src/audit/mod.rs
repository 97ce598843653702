//! Puts administrative changes in the audit trail, and the trail in its topic. Denials and failed logins are recorded
//! where they are decided.

mod actions;
mod delivery;

use std::sync::Arc;

use anabranch_api::internal::{AuditOutcome, AuditRecord};
use anabranch_api::{Error, ErrorCode, Result};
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
        match &outcome {
            Ok(_) if !self.cluster_keeps_trail => self.records.iter().for_each(audit::log),
            Ok(_) => {}
            Err(error) => self.record_error(error),
        }
        self.records.clear();
        outcome
    }

    /// For a try that changed nothing, and that the client makes again by itself.
    pub(crate) fn discard(mut self) {
        self.records.clear();
    }

    /// Passes on the outcome of a check that comes before the change. If that has failed, so has the attempt.
    pub(crate) fn check(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| self.record_error(error))
    }

    fn record_error(&mut self, error: &Error) {
        use ErrorCode::*;
        // A message may quote the value that it refuses.
        let cause = if self.has_unchecked_values { error.code().name() } else { error.message() };
        match error.code() {
            // The authorizer has recorded the denial.
            ClusterNotAuthorized | GroupNotAuthorized | TopicNotAuthorized | TransactionalIdNotAuthorized => {
                self.records.clear();
            }
            Unavailable | TimedOut | CoordinatorNotAvailable | LeaderNotAvailable => {
                self.record_unknown(cause)
            }
            _ => {
                if let Some(first) = self.take_records().into_iter().next() {
                    self.trail.record_refusal(first, AuditOutcome::Failed, cause);
                }
            }
        }
    }

    /// The change may have been made, so it is told in full, and never summarised.
    fn record_unknown(&mut self, cause: &str) {
        for record in self.take_records() {
            let outcome = AuditOutcome::Unspecified.into();
            self.trail.record(AuditRecord { outcome, error: cause.to_owned(), ..record });
        }
    }

    /// For an outcome other than success.
    fn take_records(&mut self) -> Vec<AuditRecord> {
        let mut records = std::mem::take(&mut self.records);
        for record in &mut records {
            // The record that may have been committed has the id.
            record.id = anabranch_server::unique_id();
            // A value that was not taken may be a secret in the wrong place.
            for detail in record.details.iter_mut().filter(|_| self.has_unchecked_values) {
                detail.truncate(detail.find('=').unwrap_or(detail.len()));
            }
        }
        records
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.record_unknown("the caller did not wait for the answer");
    }
}

#[cfg(test)]
mod tests {
    use anabranch_api::NodeId;

    use super::*;

    #[test]
    fn changes_whose_callers_hang_up_are_each_recorded_in_full() {
        let trail = Arc::new(AuditTrail::of_broker(NodeId(1)));
        let details = |offset| vec![format!("before-offset={offset}")];
        for offset in 0..30 {
            let records = vec![AuditRecord { details: details(offset), ..AuditRecord::default() }];
            drop(Attempt {
                trail: trail.clone(),
                records,
                has_unchecked_values: false,
                cluster_keeps_trail: true,
            });
        }
        let recorded = trail.oldest().into_iter().map(|record| (record.outcome(), record.details));
        assert!(recorded.eq((0..30).map(|offset| (AuditOutcome::Unspecified, details(offset)))));
    }
}
