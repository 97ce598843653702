//! Seeded histories of members, leaders and compaction, checked against what the members alone have seen.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_cluster::config::ShareConfig;
use anabranch_share::AcknowledgeType::{Accept, Reject, Release, Renew};
use anabranch_share::{AcquireLimits, Departure};
use fastrand::Rng;

use crate::rig::{Rig, dead_letters, defaults, limit};

const MEMBERS: [&str; 3] = ["a", "b", "c"];
const LOCK_MS: i64 = 1000;

struct History {
    rig: Rig,
    random: Rng,
    /// The records that are neither accepted nor dead-lettered, by key.
    open: BTreeSet<(Option<u64>, i64)>,
    /// Each locked record's member and deadline.
    locks: BTreeMap<i64, (&'static str, i64)>,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let config = ShareConfig {
            orders_by_key: random.bool(),
            lock_duration_ms: LOCK_MS,
            max_locks: random.usize(1..200),
            max_waiting: random.usize(1..2000),
            backoff_ms: random.i64(0..2) * 200,
            dead_letters: dead_letters(),
            ..defaults()
        };
        Self { rig: Rig::new(config), random, open: BTreeSet::new(), locks: BTreeMap::new() }
    }

    fn produce(&mut self) {
        let random = &mut self.random;
        let from = self.rig.log_end;
        let count = random.usize(1..60);
        let record =
            |_| (random.u64(..50).checked_sub(5), if random.u8(..10) == 0 { random.i64(0..5000) } else { 0 });
        self.rig.append((0..count).map(record));
        self.open.extend(self.rig.log.range(from..).map(|(offset, record)| (record.key_hash, *offset)));
        // As a transaction's marker does.
        self.rig.log_end += self.random.i64(0..2);
    }

    fn fetch(&mut self, member: &'static str) -> Vec<i64> {
        let limits = AcquireLimits { is_record_limit: self.random.bool(), ..limit(self.random.usize(1..80)) };
        let delivered = self.rig.fetch_with(member, limits);
        let now = self.rig.now;
        for one in &delivered {
            let record = self.rig.log[&one.offset];
            assert!(self.open.contains(&(record.key_hash, one.offset)), "{one:?} was finished");
            assert!(record.deliver_at_ms.is_none_or(|due_ms| due_ms <= now.wall_ms), "{one:?} is early");
            assert!(one.delivery_count <= 5);
            if self.rig.machine.config().orders_by_key && record.key_hash.is_some() {
                assert_eq!(
                    self.open.range((record.key_hash, 0)..).next(),
                    Some(&(record.key_hash, one.offset))
                );
            }
            let earlier = self.locks.insert(one.offset, (member, now.steady_ms + LOCK_MS));
            assert!(earlier.is_none_or(|(_, deadline_ms)| deadline_ms <= now.steady_ms), "{one:?} is locked");
        }
        delivered.iter().map(|one| one.offset).collect()
    }

    fn finish(&mut self, offset: i64) {
        assert!(self.open.remove(&(self.rig.log[&offset].key_hash, offset)), "{offset} is finished twice");
    }

    fn answer_some(&mut self) {
        for (offset, (member, deadline_ms)) in self.locks.clone() {
            let kind = [Accept, Accept, Accept, Release, Reject, Renew][self.random.usize(..6)];
            if self.random.bool() {
                continue;
            }
            self.locks.remove(&offset);
            if deadline_ms <= self.rig.now.steady_ms {
                assert!(self.rig.answer(member, &[offset], Renew).is_err());
                continue;
            }
            self.rig.answer(member, &[offset], kind).unwrap();
            match kind {
                Accept => self.finish(offset),
                Renew => _ = self.locks.insert(offset, (member, self.rig.now.steady_ms + LOCK_MS)),
                _ => {}
            }
        }
        self.rig.store();
    }

    fn write_dead_letters(&mut self) {
        let letters: Vec<_> = self.rig.machine.dead_letters().collect();
        letters.iter().for_each(|letter| self.finish(letter.offset));
        self.rig.machine.finish_dead_letters(&letters, true, self.rig.now);
        self.rig.store();
    }

    fn fail_over(&mut self) {
        self.locks.clear();
        self.rig.fail_over();
        if let Some((key, offset)) = self.random.choice(self.open.iter().copied()) {
            self.open.remove(&(key, offset));
            self.rig.log.remove(&offset);
        }
    }

    fn step(&mut self) {
        let member = MEMBERS[self.random.usize(..3)];
        match self.random.u8(..20) {
            0..3 => self.produce(),
            3..9 => _ = self.fetch(member),
            9..14 => self.answer_some(),
            14..17 => self.rig.pass(self.random.i64(0..600)),
            17 => self.write_dead_letters(),
            18 => self.fail_over(),
            _ => {
                self.rig.machine.release_all(member, Departure::Closed, self.rig.now);
                self.locks.retain(|_, (holder, _)| *holder != member);
            }
        }
    }

    fn drain(&mut self) {
        for _ in 0..20_000 {
            self.rig.pass(LOCK_MS);
            let offsets = self.fetch("a");
            self.rig.answer("a", &offsets, Accept).unwrap();
            offsets.into_iter().for_each(|offset| self.finish(offset));
            self.write_dead_letters();
            if self.rig.summary.start_offset == self.rig.log_end {
                return;
            }
        }
        panic!("it is stuck at {:?}", self.rig.summary);
    }
}

#[test]
fn each_record_is_finished_once_never_early_and_in_its_keys_order() {
    for seed in 0..100 {
        println!("seed {seed}");
        let mut history = History::new(seed);
        (0..600).for_each(|_| history.step());
        history.drain();
        assert_eq!(history.open, BTreeSet::new());
        assert!(history.rig.chunks.is_empty());
    }
}
