//! What a ShareFetch or a ShareAcknowledge asks for, in one form.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_gateway::share::{AcknowledgeType, Acknowledgement, ShareFetchParams};
use kafka_protocol::messages::{ShareAcknowledgeRequest, ShareFetchRequest};
use uuid::Uuid;

const FIRST_VERSION_WITH_RENEWAL: i16 = 2;
/// The `ShareAcquireMode` of KIP-1206.
const RECORD_LIMIT_MODE: i8 = 1;

#[derive(Debug)]
pub(super) struct ShareRequest {
    pub(super) group: Option<Arc<str>>,
    pub(super) member_id: Arc<str>,
    /// Of the share session.
    pub(super) epoch: i32,
    /// It may renew locks, and so fetches nothing (KIP-1222).
    pub(super) is_renewal: bool,
    pub(super) params: ShareFetchParams,
    min_bytes: i32,
    pub(super) partitions: BTreeMap<PartitionId, Asked>,
    /// What leaves the session. Absent in a ShareAcknowledge, which neither adds to the session nor fetches.
    pub(super) forgotten: Option<Vec<PartitionId>>,
}

/// One partition's part of a request.
#[derive(Debug, Default)]
pub(super) struct Asked {
    /// Empty if they are malformed.
    pub(super) acknowledgements: Vec<Acknowledgement>,
    /// What is malformed in them.
    pub(super) fault: Option<&'static str>,
    /// The client waits to hear about its acknowledgements.
    pub(super) acknowledges: bool,
    pub(super) fetches: bool,
}

impl ShareRequest {
    pub(super) fn of_fetch(request: ShareFetchRequest, version: i16) -> Self {
        let may_renew = version >= FIRST_VERSION_WITH_RENEWAL && request.is_renew_ack;
        let mut partitions = BTreeMap::<_, Asked>::new();
        for topic in &request.topics {
            for partition in &topic.partitions {
                let asked =
                    partitions.entry(partition_id(topic.topic_id, partition.partition_index)).or_default();
                for batch in &partition.acknowledgement_batches {
                    asked.add(batch.first_offset, batch.last_offset, &batch.acknowledge_types, may_renew);
                }
            }
        }
        let forgotten = request.forgotten_topics_data.iter();
        let forgotten = forgotten
            .flat_map(|topic| topic.partitions.iter().map(|index| partition_id(topic.topic_id, *index)));
        Self {
            group: request.group_id.as_ref().map(|group| group.as_str().into()),
            member_id: request.member_id.as_deref().unwrap_or_default().into(),
            epoch: request.share_session_epoch,
            is_renewal: may_renew,
            params: ShareFetchParams {
                max_records: request.max_records.max(0) as usize,
                is_record_limit: request.share_acquire_mode == RECORD_LIMIT_MODE,
                max_bytes: request.max_bytes.max(0) as usize,
                max_wait: Duration::from_millis(request.max_wait_ms.max(0) as u64),
            },
            min_bytes: request.min_bytes,
            partitions,
            forgotten: Some(forgotten.collect()),
        }
    }

    pub(super) fn of_acknowledge(request: ShareAcknowledgeRequest, version: i16) -> Self {
        let may_renew = version >= FIRST_VERSION_WITH_RENEWAL && request.is_renew_ack;
        let mut partitions = BTreeMap::<_, Asked>::new();
        for topic in &request.topics {
            for partition in &topic.partitions {
                let asked =
                    partitions.entry(partition_id(topic.topic_id, partition.partition_index)).or_default();
                asked.acknowledges = true;
                for batch in &partition.acknowledgement_batches {
                    asked.add(batch.first_offset, batch.last_offset, &batch.acknowledge_types, may_renew);
                }
            }
        }
        Self {
            group: request.group_id.as_ref().map(|group| group.as_str().into()),
            member_id: request.member_id.as_deref().unwrap_or_default().into(),
            epoch: request.share_session_epoch,
            is_renewal: may_renew,
            params: ShareFetchParams {
                max_records: 0,
                is_record_limit: false,
                max_bytes: 0,
                max_wait: Duration::ZERO,
            },
            min_bytes: 0,
            partitions,
            forgotten: None,
        }
    }

    pub(super) fn acknowledges(&self) -> bool {
        self.partitions.values().any(|asked| asked.acknowledges)
    }

    pub(super) fn check_renewal(&self) -> Result<()> {
        let ShareFetchParams { max_records, max_bytes, max_wait, .. } = self.params;
        let asks_for_records =
            max_records != 0 || max_bytes != 0 || self.min_bytes != 0 || !max_wait.is_zero();
        if self.is_renewal && asks_for_records {
            return Err(invalid("with IsRenewAck, MaxRecords, MaxBytes, MinBytes and MaxWaitMs must be 0"));
        }
        Ok(())
    }
}

impl Asked {
    /// Takes one acknowledgement batch, which has one type for all its offsets, or one for each.
    fn add(&mut self, first: i64, last: i64, types: &[i8], may_renew: bool) {
        self.acknowledges = true;
        if self.fault.is_none() {
            self.fault = self.try_add(first, last, types, may_renew).err();
        }
        if self.fault.is_some() {
            self.acknowledgements.clear();
        }
    }

    fn try_add(&mut self, first: i64, last: i64, types: &[i8], may_renew: bool) -> Result<(), &'static str> {
        if first < 0 || last < first {
            return Err("an acknowledgement batch has no offsets, or a negative one");
        }
        if let [only] = types {
            self.acknowledgements
                .push(Acknowledgement { offsets: first..=last, kind: kind_of(*only, may_renew)? });
            return Ok(());
        }
        if last - first != types.len() as i64 - 1 {
            return Err("an acknowledgement batch needs one type, or one for each offset");
        }
        let mut done = 0;
        for run in types.chunk_by(|a, b| a == b) {
            let run_first = first + done;
            done += run.len() as i64;
            let offsets = run_first..=first + (done - 1);
            self.acknowledgements.push(Acknowledgement { offsets, kind: kind_of(run[0], may_renew)? });
        }
        Ok(())
    }
}

fn kind_of(code: i8, may_renew: bool) -> Result<AcknowledgeType, &'static str> {
    match code {
        0 => Ok(AcknowledgeType::Gap),
        1 => Ok(AcknowledgeType::Accept),
        2 => Ok(AcknowledgeType::Release),
        3 => Ok(AcknowledgeType::Reject),
        4 if may_renew => Ok(AcknowledgeType::Renew),
        4 => Err("only a request with IsRenewAck may renew a lock"),
        _ => Err("an acknowledgement has an unknown type"),
    }
}

fn partition_id(topic: Uuid, index: i32) -> PartitionId {
    PartitionId::new(TopicId(topic.into_bytes()), index)
}

pub(super) fn invalid(message: &str) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_for_each_offset_becomes_runs_even_at_the_last_possible_offset() {
        let mut asked = Asked::default();
        asked.add(i64::MAX - 3, i64::MAX, &[1, 1, 2, 1], false);
        let runs: Vec<_> = asked.acknowledgements.iter().map(|run| run.offsets.clone()).collect();
        assert_eq!(runs, [i64::MAX - 3..=i64::MAX - 2, i64::MAX - 1..=i64::MAX - 1, i64::MAX..=i64::MAX]);
    }

    #[test]
    fn one_malformed_batch_voids_the_partitions_others() {
        let malformed: [(i64, i64, &[i8]); 6] = [
            (5, 4, &[1]),
            (i64::MIN, i64::MAX, &[1, 1]),
            (5, 5, &[]),
            (5, 7, &[1, 1]),
            (5, 5, &[4]),
            (5, 5, &[-1]),
        ];
        for (first, last, types) in malformed {
            let mut asked = Asked::default();
            asked.add(0, 1, &[1], false);
            asked.add(first, last, types, false);
            asked.add(8, 9, &[1], false);
            assert!(asked.fault.is_some() && asked.acknowledgements.is_empty(), "{asked:?}");
        }
    }
}
