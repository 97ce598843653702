//! A group that is timed until it is balanced: its members' hooks show every partition owned, in counts that differ by
//! one at most. Each member has its own connections, and commits as it reads.
//!
//! | Verb | Further words |
//! |---|---|
//! | `gather` | partitions, members, records of 1 KiB a second to keep them busy, and Kafka's protocol: `classic` or `consumer` |
//! | `admit` | (one more member joins, which is timed, and then leaves) |
//! | `widen` | lanes for each partition (timed from the first revocation) |
//! | `disperse` | (the count is of the records that were read) |

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anabranch_client::{ConfigChange, ConfigScope};
use anabranch_consumer::{Consumer, Handle, RebalanceHooks, StartFrom, TopicPartition};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{RECORDS_PER_POLL, connect, crowd};
use crate::Result;
use crate::driver::Answer;

const PAUSE: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(300);

/// How many partitions a member owns.
#[derive(Clone, Default)]
struct AssignedCount(Arc<AtomicUsize>);

impl RebalanceHooks for AssignedCount {
    async fn assigned(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.0.fetch_add(partitions.len(), Relaxed);
    }

    async fn revoked(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.0.fetch_sub(partitions.len(), Relaxed);
    }

    async fn lost(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        self.0.fetch_sub(partitions.len(), Relaxed);
    }
}

pub(super) struct Group {
    address: String,
    topic: String,
    partitions: usize,
    /// A member leaves when its sender is dropped.
    members: Vec<(AssignedCount, oneshot::Sender<()>)>,
    read: Arc<AtomicU64>,
    tasks: JoinSet<Result<()>>,
}

impl Group {
    pub(super) fn new(address: &str, topic: &str, partitions: usize) -> Self {
        Self {
            address: address.to_owned(),
            topic: topic.to_owned(),
            partitions,
            members: Default::default(),
            read: Default::default(),
            tasks: Default::default(),
        }
    }

    pub(super) async fn gather(&mut self, members: usize, per_second: u64) -> Result<Answer> {
        let start = Instant::now();
        (0..members).for_each(|_| self.add());
        self.until(Self::is_balanced).await?;
        let elapsed = start.elapsed();
        if per_second > 0 {
            let client = connect(&self.address).await?;
            let topic = self.topic.clone();
            self.tasks.spawn(async move {
                crowd::feed(&client, &topic, u64::MAX, 1024, per_second).await.map(drop)
            });
            self.until(|group| group.read.load(Relaxed) > 0).await?;
        }
        Ok(Answer { elapsed, ..Answer::default() })
    }

    pub(super) async fn admit(&mut self) -> Result<Answer> {
        let start = Instant::now();
        self.add();
        self.until(Self::is_balanced).await?;
        let elapsed = start.elapsed();
        self.members.pop();
        self.until(Self::is_balanced).await?;
        Ok(Answer { elapsed, ..Answer::default() })
    }

    pub(super) async fn widen(&mut self, width: usize) -> Result<Answer> {
        let client = connect(&self.address).await?;
        let change =
            ConfigChange::new(ConfigScope::Group(self.topic.clone())).set("lanes", width.to_string());
        self.tasks.spawn(async move { Ok(client.alter_configs(change).await?) });
        // The time is of the last look before the revocation, so that a late look cannot shorten the pause.
        let mut whole_at = Instant::now();
        self.until(|group| {
            let is_whole = group.is_balanced();
            whole_at = if is_whole { Instant::now() } else { whole_at };
            !is_whole
        })
        .await?;
        self.partitions *= width;
        self.until(Self::is_balanced).await?;
        Ok(Answer { elapsed: whole_at.elapsed(), ..Answer::default() })
    }

    pub(super) async fn disperse(mut self) -> Result<Answer> {
        self.until(|_| true).await?;
        self.tasks.shutdown().await;
        Ok(Answer { count: self.read.load(Relaxed), ..Answer::default() })
    }

    fn add(&mut self) {
        let address = self.address.clone();
        let topic = self.topic.clone();
        let read = self.read.clone();
        let assigned = AssignedCount::default();
        let (stay, mut dismissed) = oneshot::channel();
        self.members.push((assigned.clone(), stay));
        self.tasks.spawn(async move {
            let builder = Consumer::builder(&connect(&address).await?).group(&topic).hooks(assigned);
            let mut consumer = builder.start_from(StartFrom::Earliest).subscribe([topic]).await?;
            loop {
                tokio::select! {
                    batch = consumer.recv_batch(RECORDS_PER_POLL) => read.fetch_add(batch?.len() as u64, Relaxed),
                    _ = &mut dismissed => return Ok(consumer.close().await?),
                };
            }
        });
    }

    fn is_balanced(&self) -> bool {
        let fair = self.partitions / self.members.len()..=self.partitions.div_ceil(self.members.len());
        let counts = self.members.iter().map(|(assigned, _)| assigned.0.load(Relaxed));
        counts.map(|assigned| fair.contains(&assigned).then_some(assigned)).sum::<Option<usize>>()
            == Some(self.partitions)
    }

    /// Fails if a member or the producer has.
    async fn until(&mut self, mut is_so: impl FnMut(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < TIMEOUT {
            while let Some(ended) = self.tasks.try_join_next() {
                ended??;
            }
            if is_so(self) {
                return Ok(());
            }
            sleep(PAUSE).await;
        }
        Err(format!("the group has not settled after {TIMEOUT:?}").into())
    }
}
