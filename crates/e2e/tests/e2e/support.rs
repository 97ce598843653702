//! What the tests share: clusters, short ways to write and read, and group members that run by themselves.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anabranch_client::{Client, GroupDescription, GroupState, NewTopic};
use anabranch_consumer::{Consumer, ConsumerBuilder, Handle, Record, StartFrom};
use anabranch_producer::Producer;
use anabranch_testkit::{Backend, Cluster, ClusterBuilder, eventually, within_deadline};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

pub(crate) const TOPIC: &str = "orders";

/// The `anabranch` command. Cargo builds it before it runs these tests, so it cannot be stale.
pub(crate) fn binary() -> PathBuf {
    // The command shows its own file name in its messages.
    static LINK: LazyLock<PathBuf> = LazyLock::new(|| {
        let built = Path::new(env!("CARGO_BIN_EXE_e2e-anabranch"));
        let dir = built.with_file_name("e2e-bin");
        std::fs::create_dir_all(&dir).unwrap();
        let link = dir.join("anabranch");
        // An earlier run may have made it.
        let _ = std::os::unix::fs::symlink("../e2e-anabranch", &link);
        assert_eq!(link.canonicalize().unwrap(), built.canonicalize().unwrap());
        link
    });
    LINK.clone()
}

pub(crate) type Target = anabranch_testkit::Target<Processes>;

/// The cluster behind a [`Target`].
#[derive(Debug)]
pub(crate) struct Processes(Cluster);

impl Backend for Processes {
    async fn start(brokers: u32) -> Self {
        Self(
            cluster()
                .coordinator_flags(&["--initial-rebalance-delay-ms", "0"])
                .brokers(brokers)
                .start()
                .await,
        )
    }

    fn broker_address(&self, id: u32) -> String {
        self.0.broker_address(id)
    }
}

impl Deref for Processes {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.0
    }
}

impl DerefMut for Processes {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.0
    }
}

pub(crate) fn cluster() -> ClusterBuilder {
    Cluster::builder(binary())
}

/// [`TOPIC`], with no retention to remove the records that tests give old timestamps.
pub(crate) fn topic(partitions: i32) -> NewTopic {
    NewTopic::new(TOPIC).partitions(partitions).config("retention.ms", "-1")
}

/// One process of each service, and [`TOPIC`].
pub(crate) async fn with_topic(partitions: i32) -> (Cluster, Client) {
    start_with(cluster(), topic(partitions)).await
}

pub(crate) async fn start_with(cluster: ClusterBuilder, topic: NewTopic) -> (Cluster, Client) {
    let cluster = cluster.start().await;
    let client = cluster.client().await;
    client.create_topic(topic).await.unwrap();
    (cluster, client)
}

pub(crate) fn producer(client: &Client) -> Producer {
    Producer::builder(client).build().unwrap()
}

/// Writes each number as text, to the partition that is its remainder by `partitions`.
pub(crate) async fn send(client: &Client, numbers: std::ops::Range<i32>, partitions: i32) {
    let producer = producer(client);
    for number in numbers {
        let value = number.to_string();
        producer
            .send(anabranch_producer::Record::new(TOPIC).value(&value).partition(number % partitions))
            .await
            .unwrap();
    }
    producer.close().await.unwrap();
}

pub(crate) fn number(record: &Record) -> i32 {
    str::from_utf8(record.value().unwrap()).unwrap().parse().unwrap()
}

pub(crate) fn sorted_numbers(records: &[Record]) -> Vec<i32> {
    let mut numbers: Vec<_> = records.iter().map(number).collect();
    numbers.sort_unstable();
    numbers
}

pub(crate) fn in_group(client: &Client, group: &str) -> ConsumerBuilder {
    Consumer::builder(client).group(group)
}

pub(crate) fn from_start(client: &Client, group: &str) -> ConsumerBuilder {
    in_group(client, group).start_from(StartFrom::Earliest)
}

pub(crate) async fn take(consumer: &mut Consumer, count: usize) -> Vec<Record> {
    let mut records = Vec::new();
    while records.len() < count {
        records.push(within_deadline("a record", consumer.recv()).await.unwrap().unwrap());
    }
    records
}

/// Reads until the stream ends, and closes the consumer.
pub(crate) async fn drain(mut consumer: Consumer) -> Vec<Record> {
    let mut records = Vec::new();
    while let Some(record) = within_deadline("a record or the end", consumer.recv()).await.unwrap() {
        records.push(record);
    }
    consumer.close().await.unwrap();
    records
}

/// Everything that a topic holds.
pub(crate) async fn read_all(client: &Client, topic: &str) -> Vec<Record> {
    drain(
        Consumer::builder(client)
            .start_from(StartFrom::Earliest)
            .stop_at_end(true)
            .assign_topic(topic)
            .await
            .unwrap(),
    )
    .await
}

/// A group's offsets, in order of partition.
pub(crate) async fn committed(client: &Client, group: &str) -> Vec<i64> {
    client.committed_offsets(group).await.unwrap().iter().map(|offset| offset.offset).collect()
}

/// Waits until the group is stable with members that own this many partitions each, most first.
pub(crate) async fn stable(client: &Client, group: &str, assigned_counts: &[usize]) -> GroupDescription {
    let is_stable = |description: &anabranch_client::Result<GroupDescription>| {
        let Ok(description) = description else { return false };
        let assigned_count = |member: &anabranch_client::GroupMember| {
            member.assignment.iter().map(|topic| topic.partitions.len()).sum()
        };
        let mut found: Vec<usize> = description.members.iter().map(assigned_count).collect();
        found.sort_unstable_by(|a, b| b.cmp(a));
        description.state() == GroupState::Stable && found == assigned_counts
    };
    eventually("a stable group", async || client.describe_group(group).await, is_stable).await.unwrap()
}

/// A member that takes records as they come.
pub(crate) struct Member {
    pub(crate) handle: Handle,
    records: Arc<Mutex<Vec<Record>>>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Member {
    pub(crate) async fn join(builder: ConsumerBuilder) -> Self {
        Self::run(builder.subscribe([TOPIC]).await.unwrap())
    }

    pub(crate) fn run(mut consumer: Consumer) -> Self {
        let handle = consumer.handle();
        let records = Arc::<Mutex<Vec<_>>>::default();
        let (stop, mut stopped) = oneshot::channel();
        let taken = records.clone();
        let task = tokio::spawn(async move {
            loop {
                tokio::select! {
                    batch = consumer.recv_batch(100) => taken.lock().extend(batch.unwrap()),
                    stop = &mut stopped => return if stop.is_ok() { consumer.close().await.unwrap() },
                }
            }
        });
        Self { handle, records, stop, task }
    }

    pub(crate) fn records(&self) -> Vec<Record> {
        self.records.lock().clone()
    }

    pub(crate) fn partitions(&self) -> Vec<i32> {
        self.handle.assignment().iter().map(|status| status.partition.partition()).collect()
    }

    pub(crate) async fn leave(self) -> Vec<Record> {
        self.stop.send(()).unwrap();
        within_deadline("a member to leave", self.task).await.unwrap();
        self.records.lock().clone()
    }
}

/// Waits until the members know of these many partitions between them, and where each one starts.
pub(crate) async fn ready(members: &[&Member], partitions: usize) {
    let started = async || members.iter().flat_map(|member| member.handle.assignment()).collect::<Vec<_>>();
    eventually("positions", started, |all| {
        all.len() == partitions && all.iter().all(|status| status.position.is_some())
    })
    .await;
}

/// Waits until the members have at least `count` records between them, and returns them all.
pub(crate) async fn received(members: &[&Member], count: usize) -> Vec<Record> {
    let counted = async || members.iter().map(|member| member.records.lock().len()).sum::<usize>();
    eventually("records", counted, |found| *found >= count).await;
    members.iter().flat_map(|member| member.records()).collect()
}
