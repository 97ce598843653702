//! A share group with `share.order=key`, and its checks. One producer writes numbered jobs, some of them delayed. Four
//! workers accept most, and release or reject the others.
//!
//! An answer may be held up for any time, so that a record arrives does not show that it is locked. A renewal that
//! succeeds does, for some moment after it was sent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anabranch_client::{Client, ConfigChange, ConfigScope, NewTopic};
use anabranch_consumer::{ShareConsumer, ShareRecord};
use anabranch_producer::{Producer, Record};
use anabranch_record::DELIVER_AT_HEADER;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::ledger::PARTITIONS;
use super::load::WRITE_INTERVAL;
use super::rig::Rig;
use crate::support::{number, read_all};

const JOBS: &str = "jobs";
const DEAD_LETTERS: &str = "dlq.jobs";
const GROUP: &str = "workers";
/// A job's key is the remainder of its number by this, and its partition follows from its key.
const KEYS: i32 = 4 * PARTITIONS;
const DELAY_MS: i64 = 700;

#[derive(Default)]
pub(super) struct Queue {
    jobs: Mutex<Vec<Job>>,
    ends: AtomicBool,
    has_ended: AtomicBool,
}

#[derive(Default)]
struct Job {
    deliver_at_ms: Option<i64>,
    first_delivered: Option<Instant>,
    /// When the last renewal that succeeded was sent.
    last_locked: Option<Instant>,
    first_accept_sent: Option<Instant>,
    first_accept_confirmed: Option<Instant>,
}

fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

pub(super) async fn start(rig: &mut Rig) -> Arc<Queue> {
    let admin = &rig.admins[0];
    let topic = |name| NewTopic::new(name).partitions(PARTITIONS).replication_factor(3);
    admin.create_topic(topic(JOBS).config("segment.bytes", "16384")).await.unwrap();
    admin
        .create_topic(topic(DEAD_LETTERS).config("errors.deadletterqueue.group.enable", "true"))
        .await
        .unwrap();
    // Short enough for a fault to outlast.
    let locks = ConfigChange::new(ConfigScope::Cluster).set("group.share.record.lock.duration.ms", "2000");
    admin.alter_configs(locks).await.unwrap();
    let configs = ConfigChange::new(ConfigScope::Group(GROUP.into()))
        .set("share.order", "key")
        .set("share.auto.offset.reset", "earliest")
        .set("share.retry.backoff.ms", "10")
        .set("errors.deadletterqueue.topic.name", DEAD_LETTERS)
        .set("errors.deadletterqueue.copy.record.enable", "true");
    admin.alter_configs(configs).await.unwrap();

    let queue = Arc::new(Queue::default());
    let writer = rig.client_at(1).await;
    rig.tasks.spawn(queue.clone().write(writer));
    for site in [1, 2, 1, 2] {
        let client = rig.client_at(site).await;
        rig.tasks.spawn(queue.clone().work(client));
    }
    queue
}

impl Queue {
    async fn write(self: Arc<Self>, client: Client) {
        let producer = Producer::builder(&client).build().unwrap();
        for number in (0..).take_while(|_| !self.ends.load(Relaxed)) {
            let deliver_at_ms = (number % 11 == 0).then(|| now_ms() + DELAY_MS);
            self.jobs.lock().push(Job { deliver_at_ms, ..Job::default() });
            let key = i32::to_string(&(number % KEYS));
            let value = number.to_string();
            let header = deliver_at_ms.map(|at_ms| at_ms.to_string());
            let record = Record::new(JOBS).partition(number % PARTITIONS).key(&key).value(&value);
            let record = header.iter().fold(record, |record, at_ms| record.header(DELIVER_AT_HEADER, at_ms));
            producer.send(record).await.unwrap().await.unwrap();
            sleep(WRITE_INTERVAL).await;
        }
        self.has_ended.store(true, Relaxed);
    }

    async fn work(self: Arc<Self>, client: Client) {
        let mut consumer = ShareConsumer::subscribe(&client, GROUP, [JOBS]).await.unwrap();
        loop {
            let records = consumer.recv_batch(KEYS as usize).await.unwrap();
            join_all(records.into_iter().map(|record| self.handle(record))).await;
        }
    }

    async fn handle(&self, record: ShareRecord) {
        let number = number(&record) as usize;
        let note = |event: fn(&mut Job) -> &mut Option<Instant>| {
            event(&mut self.jobs.lock()[number]).get_or_insert_with(Instant::now);
        };
        let deliver_at_ms = self.jobs.lock()[number].deliver_at_ms;
        assert!(deliver_at_ms <= Some(now_ms()), "job {number} is early");
        note(|job| &mut job.first_delivered);

        let renewing = Instant::now();
        if record.renew().await.is_err() {
            return;
        }
        {
            let job = &mut self.jobs.lock()[number];
            job.last_locked = job.last_locked.max(Some(renewing));
        }
        // So that faults find it locked.
        sleep(WRITE_INTERVAL).await;
        if number.is_multiple_of(31) {
            _ = record.reject().await;
        } else if number.is_multiple_of(29) || (number.is_multiple_of(5) && record.delivery_count() == 1) {
            _ = record.release().await;
        } else {
            note(|job| &mut job.first_accept_sent);
            if record.accept().await.is_ok() {
                note(|job| &mut job.first_accept_confirmed);
            }
        }
    }

    pub(super) fn next_number(&self) -> usize {
        self.jobs.lock().len()
    }

    /// The partitions in which no job from `number` on has been accepted.
    pub(super) fn behind(&self, number: usize) -> Vec<String> {
        let jobs = self.jobs.lock();
        let accepted = (number..jobs.len()).filter(|number| jobs[*number].first_accept_confirmed.is_some());
        let partitions: BTreeSet<_> = accepted.map(|number| number as i32 % PARTITIONS).collect();
        (0..PARTITIONS)
            .filter(|index| !partitions.contains(index))
            .map(|index| format!("{JOBS}-{index}"))
            .collect()
    }

    /// Ends the writes, and returns what the group has yet to finish.
    pub(super) async fn wind_down(&self, admin: &Client) -> Vec<String> {
        self.ends.store(true, Relaxed);
        if !self.has_ended.load(Relaxed) {
            return vec!["the last job".to_owned()];
        }
        let partitions = admin.describe_group(GROUP).await.unwrap().partitions;
        partitions.iter().filter(|lag| lag.lag != Some(0)).map(|lag| format!("{lag:?}")).collect()
    }

    /// Returns how many jobs there were, and how many were dead-lettered.
    pub(super) async fn check(&self, admin: &Client) -> (usize, usize) {
        let letters = read_all(admin, DEAD_LETTERS).await;
        let dead: BTreeSet<_> = letters.iter().map(|letter| number(letter) as usize).collect();
        let jobs = self.jobs.lock();
        // For each key, the first delivery of any job after the one at hand.
        let mut later_delivered = BTreeMap::<usize, Instant>::new();
        for (number, job) in jobs.iter().enumerate().rev() {
            let key = number % KEYS as usize;
            let overtaken = later_delivered.get(&key).copied();
            let was_accepted_in_time =
                job.first_accept_sent.is_some_and(|sent| overtaken.is_none_or(|at| sent < at));
            assert!(
                was_accepted_in_time || dead.contains(&number),
                "job {number} was not finished before its key went on"
            );
            let is_locked_after = |at: Option<Instant>| at.is_some() && job.last_locked > at;
            assert!(
                !is_locked_after(job.first_accept_confirmed),
                "job {number} was locked after it was accepted"
            );
            assert!(!is_locked_after(overtaken), "job {number} was locked after a later one of its key");
            later_delivered
                .extend(job.first_delivered.into_iter().chain(overtaken).min().map(|at| (key, at)));
        }
        (jobs.len(), dead.len())
    }
}
