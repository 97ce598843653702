//! Turns one link's acknowledgements into requests, one at a time, and their responses into answers.

use std::collections::{BTreeMap, HashMap, VecDeque};

use anabranch_api::v1::share_fetch_request::{Acknowledge, AcknowledgedPartition, AcknowledgedRange};
use anabranch_api::v1::{AcknowledgeType, SharePartition};
use anabranch_api::{TopicId, message};

use super::unanswered::Reply;
use crate::{Error, ErrorCode, Result};

/// A topic's id, and a partition's number.
pub(super) type PartitionId = (TopicId, i32);

pub(super) fn to_message((topic_id, partition): PartitionId) -> SharePartition {
    message!(SharePartition { topic_id: topic_id.to_bytes(), partition })
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lock {
    pub(super) partition: PartitionId,
    pub(super) offset: i64,
    /// The fetch that acquired it.
    pub(super) fetch: u64,
}

#[derive(Debug)]
pub(super) struct Acknowledgement {
    pub(super) lock: Lock,
    pub(super) kind: AcknowledgeType,
    pub(super) reply: Reply,
}

/// Acknowledgements of one partition, by rising offset, which the broker takes or refuses together. It is never empty.
type Group = Vec<Acknowledgement>;

#[derive(Debug, Default)]
pub(super) struct Acknowledgements {
    /// The latest fetch to have acquired each record that is not finished. The broker cannot tell a late
    /// acknowledgement of an earlier delivery on this stream from one of the present delivery.
    held: HashMap<(PartitionId, i64), u64>,
    queued: VecDeque<Acknowledgement>,
    /// The halves of refused groups. They go first, one to a request.
    halves: Vec<Group>,
    sent: Vec<Group>,
}

impl Acknowledgements {
    pub(super) fn hold(&mut self, lock: Lock) {
        self.held.insert((lock.partition, lock.offset), lock.fetch);
    }

    pub(super) fn push(&mut self, acknowledgement: Acknowledgement) {
        self.queued.push_back(acknowledgement);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.sent.is_empty() && self.halves.is_empty() && self.queued.is_empty()
    }

    /// `None` while a request is unanswered, or if there is nothing to send.
    pub(super) fn next_request(&mut self) -> Option<Acknowledge> {
        if !self.sent.is_empty() {
            return None;
        }
        self.sent = match self.halves.pop() {
            Some(half) => vec![half],
            None => self.take_queued(),
        };
        let partitions: Vec<_> = self.sent.iter().map(|group| to_ranges(group)).collect();
        (!partitions.is_empty()).then(|| message!(Acknowledge { partitions }))
    }

    /// Takes an outcome for each partition of the last request. One lock that has ended fails its whole group, so
    /// a refused group is halved until the acknowledgement at fault is alone.
    pub(super) fn on_response(&mut self, outcomes: impl IntoIterator<Item = Result<()>>) {
        for (mut group, outcome) in std::mem::take(&mut self.sent).into_iter().zip(outcomes) {
            let is_about_a_record = outcome.as_ref().is_err_and(|error| {
                matches!(error.code(), ErrorCode::InvalidRecordState | ErrorCode::InvalidRequest)
            });
            if is_about_a_record && group.len() > 1 {
                self.halves.push(group.split_off(group.len() / 2));
                self.halves.push(group);
            } else {
                group.into_iter().for_each(|acknowledgement| acknowledgement.reply.send(outcome.clone()));
            }
        }
    }

    /// It stops before a record's second acknowledgement, as when it is renewed and then accepted.
    fn take_queued(&mut self) -> Vec<Group> {
        let mut partitions = BTreeMap::<PartitionId, BTreeMap<i64, Acknowledgement>>::new();
        while let Some(next) = self.queued.pop_front() {
            let Lock { partition, offset, fetch } = next.lock;
            if partitions.get(&partition).is_some_and(|group| group.contains_key(&offset)) {
                self.queued.push_front(next);
                break;
            }
            if self.held.get(&(partition, offset)) != Some(&fetch) {
                let message =
                    format!("the lock of offset {offset} ended, and the record was delivered again");
                next.reply.send(Err(Error::new(ErrorCode::InvalidRecordState, message)));
                continue;
            }
            if next.kind != AcknowledgeType::Renew {
                self.held.remove(&(partition, offset));
            }
            partitions.entry(partition).or_default().insert(offset, next);
        }
        partitions.into_values().map(|group| group.into_values().collect()).collect()
    }
}

fn to_ranges(group: &[Acknowledgement]) -> AcknowledgedPartition {
    let runs = group.chunk_by(|a, b| a.kind == b.kind && a.lock.offset + 1 == b.lock.offset);
    let ranges = runs.map(|run| {
        message!(AcknowledgedRange {
            first_offset: run[0].lock.offset,
            last_offset: run[run.len() - 1].lock.offset,
            r#type: run[0].kind.into(),
        })
    });
    message!(AcknowledgedPartition {
        partition: Some(to_message(group[0].lock.partition)),
        ranges: ranges.collect()
    })
}

#[cfg(test)]
mod tests {
    use AcknowledgeType::{Accept, Release, Renew};
    use tokio::sync::oneshot::Receiver;

    use super::*;

    fn lock(offset: i64, fetch: u64) -> Lock {
        Lock {
            partition: (TopicId::try_from(&bytes::Bytes::from_static(&[7; 16])).unwrap(), 0),
            offset,
            fetch,
        }
    }

    fn holding(offsets: std::ops::Range<i64>) -> Acknowledgements {
        let mut acknowledgements = Acknowledgements::default();
        offsets.for_each(|offset| acknowledgements.hold(lock(offset, 1)));
        acknowledgements
    }

    fn push(all: &mut Acknowledgements, lock: Lock, kind: AcknowledgeType) -> Receiver<Result<()>> {
        let (reply, answer) = Reply::uncounted();
        all.push(Acknowledgement { lock, kind, reply });
        answer
    }

    fn next_ranges(all: &mut Acknowledgements) -> Option<Vec<(i64, i64, AcknowledgeType)>> {
        let ranges = all.next_request()?.partitions.remove(0).ranges;
        Some(ranges.iter().map(|range| (range.first_offset, range.last_offset, range.r#type())).collect())
    }

    #[test]
    fn neighbours_share_a_range_and_a_record_is_named_once_in_a_request() {
        let mut all = holding(0..6);
        for (offset, kind) in [(1, Accept), (0, Accept), (2, Release), (5, Renew), (4, Release), (5, Accept)]
        {
            push(&mut all, lock(offset, 1), kind);
        }
        assert_eq!(
            next_ranges(&mut all).unwrap(),
            [(0, 1, Accept), (2, 2, Release), (4, 4, Release), (5, 5, Renew)]
        );
        assert_eq!(next_ranges(&mut all), None);
        all.on_response([Ok(())]);
        assert_eq!(next_ranges(&mut all).unwrap(), [(5, 5, Accept)]);
    }

    #[test]
    fn one_lock_that_has_ended_fails_only_its_own_record() {
        let mut all = holding(0..8);
        let answers: Vec<_> = (0..8).map(|offset| push(&mut all, lock(offset, 1), Accept)).collect();
        while let Some(ranges) = next_ranges(&mut all) {
            let has_ended = ranges.iter().any(|(first, last, _)| (*first..=*last).contains(&5));
            all.on_response([if has_ended {
                Err(Error::new(ErrorCode::InvalidRecordState, ""))
            } else {
                Ok(())
            }]);
        }
        let failed = answers.into_iter().map(|mut answer| answer.try_recv().unwrap().is_err());
        assert!(failed.eq((0..8).map(|offset| offset == 5)));
    }

    #[test]
    fn an_earlier_delivery_cannot_acknowledge_a_later_one() {
        let mut all = holding(0..1);
        all.hold(lock(0, 2));
        let mut late = push(&mut all, lock(0, 1), Release);
        push(&mut all, lock(0, 2), Accept);
        assert_eq!(next_ranges(&mut all).unwrap(), [(0, 0, Accept)]);
        assert_eq!(late.try_recv().unwrap().unwrap_err().code(), ErrorCode::InvalidRecordState);
    }
}
