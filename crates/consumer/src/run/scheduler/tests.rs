use anabranch_record::{BatchBuilder, Compression};
use proptest::prelude::*;

use super::*;
use crate::ErrorCode;
use crate::buffer::Chunk;
use crate::buffer::tests::{CURSOR, add, at, finished};
use crate::credit::Credit;

const MS: Duration = Duration::from_millis(1);
const KEYLESS: u8 = b'-';

/// A partition and an offset.
type Name = (usize, i64);

fn name(job: &Job) -> Name {
    (job.record.partition() as usize, job.record.offset())
}

/// A scheduler on a real buffer, in virtual time.
struct Rig {
    scheduler: Scheduler,
    buffer: Buffer,
    slots: Vec<SlotId>,
    ends: Vec<i64>,
    now: Instant,
    running: Vec<Job>,
    actions: Actions,
}

impl Rig {
    fn new(partitions: usize, limits: Limits) -> Self {
        let mut buffer = Buffer::new(false);
        let now = Instant::now();
        let slots = (0..partitions).map(|partition| add(&mut buffer, partition as i32, 0)).collect();
        buffer.hand_to_scheduler();
        let scheduler = Scheduler::new(limits, Duration::from_secs(300), now);
        Self {
            scheduler,
            buffer,
            slots,
            ends: vec![0; partitions],
            now,
            running: Vec::new(),
            actions: Actions::default(),
        }
    }

    /// Delivers the next offsets of a partition: for each byte a record with that key, or for a space none.
    fn deliver(&mut self, partition: usize, keys: &str) -> Vec<Name> {
        let mut batches = Vec::new();
        for key in keys.bytes() {
            if key != b' ' {
                let mut builder = BatchBuilder::with_capacity(0);
                builder.push(0, (key != KEYLESS).then_some(&[key]), Some(&[0; 100]), &[]);
                batches.extend(at(self.ends[partition], builder.finish(Compression::None, None)));
            }
            self.ends[partition] += 1;
        }
        let next_offset = self.ends[partition];
        let chunk = Chunk { loan: Credit::new(1).lend(batches.len()), batches: batches.into(), next_offset };
        self.buffer.receive(self.slots[partition], CURSOR, chunk, next_offset);
        self.step(None)
    }

    /// Returns the records that it started.
    fn step(&mut self, ended: Option<(RecordId, Outcome)>) -> Vec<Name> {
        self.scheduler.step(&mut self.buffer, self.now, ended, &mut self.actions);
        let started = self.actions.start.iter().map(name).collect();
        self.running.append(&mut self.actions.start);
        started
    }

    fn end(&mut self, record: Name, outcome: Outcome) -> Vec<Name> {
        let job = self.running.remove(self.running.iter().position(|job| name(job) == record).unwrap());
        self.step(Some((job.record_id, outcome)))
    }

    fn finish(&mut self, record: Name) -> Vec<Name> {
        self.end(record, Outcome::Finished)
    }

    fn wait(&mut self, time: Duration) -> Vec<Name> {
        self.now += time;
        self.step(None)
    }

    fn revoke(&mut self, partition: usize) -> Vec<Name> {
        self.buffer.restart(self.slots[partition], |slot| slot.suspended = true);
        self.step(None)
    }

    fn slot(&self, partition: usize) -> &Slot {
        &self.buffer.slots[&self.slots[partition]]
    }

    fn committable(&self, partition: usize) -> i64 {
        finished(&self.buffer, self.slots[partition])
    }
}

#[test]
fn a_key_runs_in_order_within_its_partition_and_all_else_at_once() {
    let mut rig = Rig::new(2, Limits::default());
    assert_eq!(rig.deliver(0, "aab--a"), [(0, 0), (0, 2), (0, 3), (0, 4)]);
    assert_eq!(rig.deliver(1, "a"), [(1, 0)]);
    assert_eq!(rig.finish((0, 0)), [(0, 1)]);
    assert_eq!(rig.finish((0, 1)), [(0, 5)]);
}

#[test]
fn partitions_take_turns_at_the_concurrency_limit() {
    let mut rig = Rig::new(2, Limits { concurrency: 1, ..Limits::default() });
    assert_eq!((rig.deliver(0, "----"), rig.deliver(1, "----")), (vec![(0, 0)], vec![]));
    let order: Vec<_> = (0..4).flat_map(|_| rig.finish(name(&rig.running[0]))).collect();
    assert_eq!(order, [(0, 1), (1, 0), (0, 2), (1, 1)]);
}

#[test]
fn only_the_finished_prefix_is_committable_and_it_passes_gaps() {
    let mut rig = Rig::new(1, Limits::default());
    rig.deliver(0, "a b c  ");
    rig.finish((0, 2));
    assert_eq!(rig.committable(0), 0);
    rig.finish((0, 0));
    assert_eq!(rig.committable(0), 4);
    rig.finish((0, 4));
    assert_eq!(rig.committable(0), 7);
    rig.deliver(0, "   ");
    assert_eq!(rig.committable(0), 10);
}

#[test]
fn a_failing_record_holds_its_key_for_a_pause_that_doubles_up_to_a_limit() {
    let limits = Limits { first_backoff: 10 * MS, longest_backoff: 30 * MS, ..Limits::default() };
    let mut rig = Rig::new(1, limits);
    rig.deliver(0, "aa");
    for (pause, attempt) in [(10, 2), (20, 3), (30, 4)] {
        assert_eq!(rig.end((0, 0), Outcome::Retry), []);
        assert_eq!(rig.scheduler.wake_at(), rig.now + pause * MS);
        assert_eq!((rig.wait((pause - 1) * MS), rig.wait(MS)), (vec![], vec![(0, 0)]));
        assert_eq!(rig.running[0].attempt, attempt);
    }
    assert_eq!(rig.finish((0, 0)), [(0, 1)]);
    assert_eq!(limits.backoff(u32::MAX), 30 * MS);
}

#[test]
fn a_stuck_record_lets_its_partition_go_on_for_its_share_of_the_window() {
    let by_records = Limits { window_records: 6, ..Limits::default() };
    for limits in [by_records, Limits { window_bytes: 600, ..Limits::default() }] {
        let mut rig = Rig::new(2, limits);
        assert_eq!(rig.deliver(0, "abcde").len(), 3);
        assert_eq!((rig.finish((0, 1)), rig.finish((0, 2))), (vec![], vec![]));
        assert_eq!(rig.deliver(1, "a"), [(1, 0)]);
        assert_eq!(rig.finish((0, 0)), [(0, 3), (0, 4)]);
    }
}

#[test]
fn a_full_partition_gives_its_credit_back_until_half_of_its_share_is_free() {
    let mut rig = Rig::new(2, Limits { window_records: 8, ..Limits::default() });
    rig.deliver(0, "aaaa");
    assert!(rig.slot(0).uses_credit());
    rig.wait(REVIEW_INTERVAL);
    assert!(!rig.slot(0).uses_credit());
    for offset in 0..3 {
        assert_eq!(rig.slot(0).wants_cursor_at(), None);
        rig.finish((0, offset));
    }
    assert_eq!(rig.slot(0).wants_cursor_at(), Some(4));
}

#[test]
fn a_drain_fills_the_gaps_before_the_last_started_record_and_starts_nothing_past_it() {
    let mut rig = Rig::new(2, Limits::default());
    rig.deliver(0, "aaba");
    assert_eq!((rig.revoke(0), rig.deliver(1, "a")), (vec![], vec![(1, 0)]));
    assert_eq!((rig.finish((0, 0)), rig.finish((0, 1))), (vec![(0, 1)], vec![]));
    assert!(rig.slot(0).held);
    rig.finish((0, 2));
    assert_eq!((rig.slot(0).held, rig.committable(0)), (false, 3));
    assert!(rig.actions.cancel.is_empty() && rig.actions.end.is_none());
}

#[test]
fn a_drain_cancels_what_outlasts_half_of_the_progress_timeout() {
    let mut rig = Rig::new(1, Limits { drain_timeout: Duration::MAX, ..Limits::default() });
    rig.deliver(0, "ab");
    rig.revoke(0);
    rig.finish((0, 0));
    rig.wait(Duration::from_secs(149));
    assert!(rig.slot(0).held);
    rig.wait(Duration::from_secs(1));
    assert!(!rig.slot(0).held && rig.actions.cancel.contains(&rig.slots[0]));
    rig.finish((0, 1));
    assert_eq!(rig.committable(0), 1);
}

#[test]
fn a_drain_does_not_wait_for_a_retry_that_would_come_too_late() {
    let mut rig = Rig::new(2, Limits { drain_timeout: 50 * MS, ..Limits::default() });
    rig.deliver(0, "a");
    rig.deliver(1, "a");
    rig.end((0, 0), Outcome::Retry);
    rig.scheduler.stop();
    rig.end((1, 0), Outcome::Retry);
    rig.step(None);
    assert_eq!((rig.actions.end.take(), rig.committable(0), rig.committable(1)), (Some(Ok(())), 0, 0));
}

#[test]
fn a_lost_partition_is_cancelled_and_nothing_more_of_it_is_finished() {
    let mut rig = Rig::new(1, Limits::default());
    rig.deliver(0, "aab");
    let chunk = Chunk { batches: Default::default(), next_offset: 9, loan: Credit::new(1).lend(0) };
    rig.buffer.receive(rig.slots[0], CURSOR, chunk, 9);
    rig.buffer.suspend_all();
    assert_eq!(rig.finish((0, 0)), []);
    assert!(rig.actions.cancel.contains(&rig.slots[0]));
    rig.end((0, 2), Outcome::Fatal(Error::new(ErrorCode::Internal, "cancelled")));
    assert_eq!((rig.committable(0), rig.actions.end.take()), (0, None));
}

#[test]
fn a_fatal_record_ends_the_run_once_those_before_it_are_finished() {
    let mut rig = Rig::new(1, Limits::default());
    let error = Error::new(ErrorCode::HandlerFailed, "no");
    rig.deliver(0, "aabbc");
    rig.finish((0, 4));
    assert_eq!(rig.end((0, 2), Outcome::Fatal(error.clone())), []);
    assert_eq!((rig.finish((0, 0)), rig.actions.end.take()), (vec![(0, 1)], None));
    rig.finish((0, 1));
    assert_eq!((rig.committable(0), rig.actions.end.take()), (2, Some(Err(error))));
}

#[derive(Clone, Debug)]
enum Event {
    Deliver(usize, String),
    Finish(prop::sample::Index),
    Fail(prop::sample::Index),
    Wait,
    Revoke(usize),
}

fn event() -> impl Strategy<Value = Event> {
    let keys = prop::collection::vec(prop::sample::select(vec!['a', 'b', 'c', '-', ' ']), 1..8);
    prop_oneof![
        20 => (0..2usize, keys).prop_map(|(partition, keys)| Event::Deliver(partition, String::from_iter(keys))),
        40 => any::<prop::sample::Index>().prop_map(Event::Finish),
        10 => any::<prop::sample::Index>().prop_map(Event::Fail),
        10 => Just(Event::Wait),
        1 => (0..2usize).prop_map(Event::Revoke),
    ]
}

/// A rig, with what each partition holds and what has been finished.
struct Model {
    rig: Rig,
    logs: [String; 2],
    done: BTreeSet<Name>,
}

impl Model {
    fn apply(&mut self, event: Event) {
        let running = |index: prop::sample::Index| name(index.get(&self.rig.running));
        match event {
            Event::Deliver(partition, keys) => self.logs[partition] += &keys,
            Event::Finish(_) | Event::Fail(_) if self.rig.running.is_empty() => {}
            Event::Finish(index) => {
                let record = running(index);
                assert!(self.done.insert(record), "{record:?} ran again after it had finished");
                self.rig.finish(record);
            }
            Event::Fail(index) => drop(self.rig.end(running(index), Outcome::Retry)),
            Event::Wait => drop(self.rig.wait(REVIEW_INTERVAL)),
            Event::Revoke(partition) => drop(self.rig.revoke(partition)),
        }
        (0..2).for_each(|partition| self.fetch(partition));
        self.check();
    }

    /// Does the fetcher's part, a new cursor after throttling included.
    fn fetch(&mut self, partition: usize) {
        let slot = self.rig.buffer.slots.get_mut(&self.rig.slots[partition]).unwrap();
        if let Some(offset) = slot.wants_cursor_at() {
            slot.cursor = Some(CURSOR);
            self.rig.ends[partition] = offset;
        }
        if slot.cursor.is_some() {
            self.rig.deliver(partition, &self.logs[partition][self.rig.ends[partition] as usize..]);
        }
    }

    /// The keys of a partition's unfinished records before an offset.
    fn unfinished(&self, (partition, end): Name) -> Vec<u8> {
        let records = (0..end).zip(self.logs[partition].bytes()).filter(|(_, key)| *key != b' ');
        records.filter(|(offset, _)| !self.done.contains(&(partition, *offset))).map(|(_, key)| key).collect()
    }

    fn check(&self) {
        let Limits { concurrency, window_records, .. } = self.rig.scheduler.limits;
        assert!(self.rig.running.len() <= concurrency);
        assert_eq!(BTreeSet::from_iter(self.rig.running.iter().map(name)).len(), self.rig.running.len());
        for job in &self.rig.running {
            let (partition, offset) = name(job);
            assert!(job.record.key().is_none_or(|key| !self.unfinished(name(job)).contains(&key[0])));
            let ahead = &self.logs[partition][self.rig.committable(partition) as usize..=offset as usize];
            assert!(ahead.replace(' ', "").len() <= (window_records / 2).max(1));
        }
        for partition in 0..2 {
            assert_eq!(self.unfinished((partition, self.rig.committable(partition))), [0_u8; 0]);
        }
    }
}

proptest! {
    #[test]
    fn any_history_keeps_order_and_limits_and_ends_with_all_that_ran_committable(
        concurrency in 1..8usize,
        window_records in 0..20usize,
        events in prop::collection::vec(event(), 0..120),
        last in any::<prop::sample::Index>(),
    ) {
        let limits = Limits { concurrency, window_records, longest_backoff: 100 * MS, ..Limits::default() };
        let mut model = Model { rig: Rig::new(2, limits), logs: Default::default(), done: BTreeSet::new() };
        events.into_iter().for_each(|event| model.apply(event));
        model.apply(Event::Wait);
        while !model.rig.running.is_empty() {
            model.apply(Event::Finish(last));
        }
        for partition in 0..2 {
let slot = model.rig.slot(partition);
let committable = model.rig.committable(partition);
            prop_assert!(!slot.held);
            prop_assert!(slot.suspended || committable == model.logs[partition].len() as i64);
            prop_assert_eq!(model.done.range((partition, committable)..(partition + 1, 0)).next(), None);
        }
    }
}
