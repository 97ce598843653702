//! What a test of Kafka's protocol runs against: Anabranch, or Apache Kafka when `TEST_AGAINST=kafka` is set.

use std::env::{self, VarError};
use std::sync::atomic::{AtomicU32, Ordering};

use anabranch_client::{Client, ConfigChange, ConfigScope};

use crate::{DEADLINE, ReplicatedKafka, Wire, kafka};

/// A way to run an Anabranch cluster: as processes, or inside the test's own.
pub trait Backend: Sized {
    /// Brokers have the ids 1 to `brokers`, and a new group does not wait for more members.
    fn start(brokers: u32) -> impl Future<Output = Self>;

    fn broker_address(&self, id: u32) -> String;
}

/// An Anabranch cluster belongs to one test. A Kafka cluster is shared by all the tests of a process, so a test
/// takes its names from [`name`](Self::name), and expects to see other tests' topics and groups.
#[derive(Debug)]
pub struct Target<B> {
    addresses: Vec<String>,
    cluster: Option<B>,
}

impl<B: Backend> Target<B> {
    /// Brokers have the ids 1 to `brokers`. A new group does not wait for more members, and a KIP-848 member
    /// has 10 seconds for its session and 500 ms between heartbeats.
    pub async fn start(brokers: u32) -> Self {
        if Self::kafka_is_chosen() { Self::kafka(brokers).await } else { Self::anabranch(brokers).await }
    }

    /// Kafka whatever the switch says, for what needs both.
    pub async fn kafka(brokers: u32) -> Self {
        Self { addresses: kafka::shared(brokers).await, cluster: None }
    }

    /// A Kafka cluster that is the test's own.
    pub fn of_kafka(kafka: &ReplicatedKafka) -> Self {
        Self { addresses: kafka.addresses(), cluster: None }
    }

    /// Anabranch whatever the switch says, for what Kafka cannot do.
    pub async fn anabranch(brokers: u32) -> Self {
        let cluster = B::start(brokers).await;
        let addresses = (1..=brokers).map(|id| cluster.broker_address(id)).collect();
        let target = Self { addresses, cluster: Some(cluster) };
        let session = ConfigChange::new(ConfigScope::Cluster)
            .set("group.consumer.session.timeout.ms", "10000")
            .set("group.consumer.heartbeat.interval.ms", "500");
        target.client().await.alter_configs(session).await.expect("the cluster takes the setting");
        target
    }

    /// Our own client, which only Anabranch serves.
    pub async fn client(&self) -> Client {
        let builder = Client::builder(self.bootstrap()).connect_timeout(DEADLINE);
        builder.connect().await.expect("the cluster answers")
    }

    fn kafka_is_chosen() -> bool {
        match env::var("TEST_AGAINST").as_deref() {
            Ok("kafka") => true,
            Ok("anabranch" | "") | Err(VarError::NotPresent) => false,
            other => panic!("TEST_AGAINST is {other:?}; set it to `anabranch` or `kafka`"),
        }
    }

    pub fn is_kafka(&self) -> bool {
        self.cluster.is_none()
    }

    /// Every broker's address, with commas between.
    pub fn bootstrap(&self) -> String {
        self.addresses.join(",")
    }

    pub fn broker_address(&self, id: u32) -> String {
        self.addresses[id as usize - 1].clone()
    }

    /// The cluster, unless it is Kafka.
    pub fn cluster(&self) -> Option<&B> {
        self.cluster.as_ref()
    }

    pub fn cluster_mut(&mut self) -> Option<&mut B> {
        self.cluster.as_mut()
    }

    /// A name for a topic or a group that no other call returns, such as `orders-0007`.
    pub fn name(&self, stem: &str) -> String {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        format!("{stem}-{:04}", TAKEN.fetch_add(1, Ordering::Relaxed))
    }

    /// A new connection to broker 1.
    pub async fn wire(&self) -> Wire {
        Wire::connect(&self.addresses[0]).await
    }
}
