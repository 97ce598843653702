//! Bounds how many records a flood of refusals makes, and still counts every one.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::AuditRecord;

pub(super) const SUMMARY_INTERVAL: Duration = Duration::from_secs(60);
/// How many different refusals of one principal at one address are told in full in an interval. So one client's flood
/// hides no other's refusals.
const MAX_KINDS_PER_SOURCE: usize = 20;
const MAX_KINDS: usize = 200;
const MAX_SOURCES: usize = 200;
/// Stands for the fields in which a summary's events differ.
const VARIOUS: &str = "*";

/// An outcome, a principal and an address.
type Source = (i32, String, String);
/// An action, a resource and an error.
type Kind = (String, String, String);

/// The refusals of one interval.
#[derive(Debug, Default)]
pub(super) struct Summarizer {
    sources: BTreeMap<Source, Refusals>,
    kinds: usize,
}

/// Each summary is the latest record that was held back, with the count of all.
#[derive(Debug, Default)]
struct Refusals {
    repeats: BTreeMap<Kind, Option<AuditRecord>>,
    others: Option<AuditRecord>,
}

impl Summarizer {
    /// Gives the record back if it is the first of its kind, and there is room for that. Otherwise it is counted.
    pub(super) fn admit(&mut self, mut record: AuditRecord) -> Option<AuditRecord> {
        let source_of =
            |record: &AuditRecord| (record.outcome, record.principal.clone(), record.address.clone());
        let has_own_source =
            self.sources.len() < MAX_SOURCES || self.sources.contains_key(&source_of(&record));
        if !has_own_source {
            blur([&mut record.principal, &mut record.login, &mut record.address]);
        }
        let refusals = self.sources.entry(source_of(&record)).or_default();
        let kind = (record.action.clone(), record.resource.clone(), record.error.clone());
        let has_room =
            has_own_source && self.kinds < MAX_KINDS && refusals.repeats.len() < MAX_KINDS_PER_SOURCE;
        let summary = match refusals.repeats.get_mut(&kind) {
            Some(summary) => summary,
            None if has_room => {
                refusals.repeats.insert(kind, None);
                self.kinds += 1;
                return Some(record);
            }
            None => {
                blur([&mut record.action, &mut record.resource, &mut record.error, &mut record.client_id]);
                record.details.clear();
                &mut refusals.others
            }
        };
        *summary = Some(summary.take().into_iter().fold(record, merge));
        None
    }

    /// The summaries of what was counted. The next refusal of each kind is told in full again.
    pub(super) fn end_interval(&mut self) -> Vec<AuditRecord> {
        let sources = std::mem::take(self).sources.into_values();
        sources
            .flat_map(|Refusals { repeats, others }| repeats.into_values().chain([others]))
            .flatten()
            .collect()
    }
}

fn merge(mut latest: AuditRecord, earlier: AuditRecord) -> AuditRecord {
    latest.count += earlier.count;
    for (field, before) in [(&mut latest.client_id, earlier.client_id), (&mut latest.login, earlier.login)] {
        if *field != before {
            blur([field]);
        }
    }
    if latest.details != earlier.details {
        latest.details = vec![VARIOUS.to_owned()];
    }
    latest
}

fn blur<const N: usize>(fields: [&mut String; N]) {
    fields.into_iter().for_each(|field| *field = VARIOUS.to_owned());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn denial(principal: impl ToString, resource: impl ToString) -> AuditRecord {
        AuditRecord {
            principal: principal.to_string(),
            resource: resource.to_string(),
            count: 1,
            ..AuditRecord::default()
        }
    }

    #[test]
    fn the_first_is_told_at_once_and_its_repeats_at_the_end_of_the_interval() {
        let mut summarizer = Summarizer::default();
        let told = (0..1000).filter_map(|_| summarizer.admit(denial("ann", "orders")));
        assert_eq!(told.count(), 1);
        assert_eq!(summarizer.end_interval(), [AuditRecord { count: 999, ..denial("ann", "orders") }]);
        assert!(summarizer.admit(denial("ann", "orders")).is_some());
        assert_eq!(summarizer.end_interval(), []);
    }

    #[test]
    fn a_summary_names_only_what_its_events_share() {
        let mut summarizer = Summarizer::default();
        for name in ["a", "b", "c"] {
            let details = vec![name.to_owned()];
            summarizer.admit(AuditRecord { client_id: name.into(), details, ..denial("ann", "orders") });
        }
        let details = vec![VARIOUS.to_owned()];
        let expected =
            AuditRecord { client_id: VARIOUS.into(), details, count: 2, ..denial("ann", "orders") };
        assert_eq!(summarizer.end_interval(), [expected]);
    }

    #[test]
    fn one_clients_flood_hides_no_other_clients_denial() {
        let mut summarizer = Summarizer::default();
        let told = (0..10_000).filter_map(|topic| summarizer.admit(denial("ann", topic)));
        assert_eq!(told.count(), MAX_KINDS_PER_SOURCE);
        assert!(summarizer.admit(denial("bob", "wages")).is_some());
        let [summary] = &summarizer.end_interval()[..] else { panic!("one summary was expected") };
        assert_eq!((&*summary.principal, &*summary.resource, summary.count), ("ann", VARIOUS, 9980));
    }

    #[test]
    fn any_flood_makes_few_records_whose_counts_add_up() {
        for (principals, resources) in [(1, 7), (13, 31), (997, 3), (19_997, 19_993)] {
            let mut summarizer = Summarizer::default();
            let flood = (0..20_000).map(|number| denial(number % principals, number % resources));
            let mut told: Vec<_> = flood.filter_map(|record| summarizer.admit(record)).collect();
            told.extend(summarizer.end_interval());
            assert!(told.len() <= 2 * MAX_KINDS + MAX_SOURCES + 1);
            assert_eq!(told.iter().map(|record| record.count).sum::<u64>(), 20_000);
        }
    }
}
