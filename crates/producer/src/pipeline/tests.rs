use std::time::Duration;

use anabranch_record::BatchHeader;
use futures_util::FutureExt;

use super::*;
use crate::accumulator::Key;

struct Rig {
    pipeline: Pipeline,
    settings: Settings,
    completions: Completions,
    now: Instant,
}

impl Rig {
    /// A pipeline with `count` batches of two records each.
    fn with_batches(count: usize) -> (Self, Vec<Arc<Outcome>>) {
        let mut pipeline = Pipeline::default();
        let now = Instant::now();
        pipeline.identify(ProducerId(7), ProducerEpoch(0));
        for _ in 0..count {
            let mut builder = BatchBuilder::with_capacity(0);
            (0..2).for_each(|_| builder.push(0, None, None, &[]));
            let key = Key { topic: 0, partition: 0 };
            pipeline.push(FilledBatch {
                key,
                builder,
                promise: Promise::default(),
                charged_bytes: 10,
                opened_at: now,
            });
            pipeline.seal_last(&Settings::default());
        }
        let outcomes = pipeline.outcomes().collect();
        (Self { pipeline, settings: Settings::default(), completions: Completions::default(), now }, outcomes)
    }

    /// Sends all that may go, and returns each one's attempt, epoch and sequence.
    fn send(&mut self) -> Vec<(u32, i16, i32)> {
        let mut sent = Vec::new();
        while self.pipeline.has_unsent() {
            let (attempt, bytes) = self.pipeline.send_next(&self.settings, self.now);
            let header = BatchHeader::parse(&bytes).unwrap();
            sent.push((attempt, header.producer_epoch.0, header.base_sequence));
        }
        sent
    }

    fn answer(&mut self, attempt: u32, result: Result<i64, ErrorCode>) {
        let result = result.map(|base_offset| Stored { base_offset, log_append_time_ms: None });
        let result = result.map_err(|code| Error::new(code, code.name()));
        self.pipeline.answer(attempt, result, &self.settings, self.now, &mut self.completions);
    }
}

fn result_of(outcome: &Outcome) -> Option<Result<i64, ErrorCode>> {
    Some(outcome.wait().now_or_never()?.map(|stored| stored.base_offset).map_err(|error| error.code()))
}

#[test]
fn no_more_are_in_flight_than_the_broker_remembers() {
    let (mut rig, _) = Rig::with_batches(40);
    assert_eq!(rig.send().len(), 32);
    rig.answer(1, Ok(0));
    assert_eq!(rig.send(), [(33, 0, 64)]);
}

#[test]
fn a_retry_waits_for_the_batches_behind_it_and_keeps_their_sequences() {
    let (mut rig, outcomes) = Rig::with_batches(3);
    rig.send();
    rig.answer(2, Err(ErrorCode::NotLeader));
    rig.answer(3, Err(ErrorCode::EarlierBatchFailed));
    assert_eq!(rig.send(), []);
    rig.answer(1, Ok(0));
    assert_eq!((rig.send(), rig.pipeline.round), (vec![(4, 0, 2), (5, 0, 4)], 1));
    assert_eq!((result_of(&outcomes[0]), result_of(&outcomes[1])), (Some(Ok(0)), None));
}

#[test]
fn the_gap_that_a_failed_batch_leaves_is_closed_under_a_new_epoch() {
    let (mut rig, outcomes) = Rig::with_batches(3);
    rig.send();
    rig.answer(1, Err(ErrorCode::RecordTooLarge));
    rig.answer(2, Err(ErrorCode::EarlierBatchFailed));
    rig.answer(3, Err(ErrorCode::EarlierBatchFailed));
    assert_eq!(rig.send(), [(4, 0, 2), (5, 0, 4)]);
    rig.answer(4, Err(ErrorCode::OutOfOrderSequence));
    rig.answer(5, Err(ErrorCode::EarlierBatchFailed));
    assert_eq!(rig.send(), [(6, 1, 0), (7, 1, 2)]);
    assert_eq!((result_of(&outcomes[0]), rig.completions.bytes), (Some(Err(ErrorCode::RecordTooLarge)), 10));
}

#[test]
fn a_timeout_says_whether_the_record_may_have_been_written() {
    for (broke, code) in [(false, ErrorCode::DiskFull), (true, ErrorCode::TimedOut)] {
        let (mut rig, outcomes) = Rig::with_batches(1);
        if broke {
            rig.send();
            let error = Error::new(ErrorCode::Unavailable, "reset");
            rig.pipeline.interrupt(&error, &rig.settings, rig.now, &mut rig.completions);
        }
        let (attempt, ..) = rig.send()[0];
        rig.answer(attempt, Err(ErrorCode::DiskFull));
        rig.pipeline.expire(&rig.settings, rig.now + Duration::from_secs(119), &mut rig.completions);
        assert_eq!(result_of(&outcomes[0]), None);
        rig.pipeline.expire(&rig.settings, rig.now + Duration::from_secs(120), &mut rig.completions);
        assert_eq!(result_of(&outcomes[0]), Some(Err(code)));
        assert!(rig.completions.failure.unwrap().message().contains("DISK_FULL"));
    }
}
