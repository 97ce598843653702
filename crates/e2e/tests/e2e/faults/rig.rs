//! The cluster with its load: starting them, finding who has which role, waiting for progress, and the final check.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::v1;
use anabranch_client::{Client, NewTopic};
use anabranch_testkit::history::{History, Outcome, Partition};
use anabranch_testkit::{Cluster, DEADLINE, Node};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::disks::{self, SmallDisk, ThinDisk};
use super::ledger::{Duty, Frontier, Ledger, PARTITIONS, decode};
use super::mirrors::{INCOMING, OtherSite};
use super::queue::Queue;
use super::transactions::Book;
use super::{load, transactions};
use crate::support::{cluster, read_all};

pub(super) const BROKERS: u32 = 4;
/// One for each broker, so that they bind no placement.
pub(super) const RACKS: [&str; BROKERS as usize] = ["a", "b", "c", "d"];
pub(super) const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// These have replicas to compare, and no part in the ledger.
const OTHER_TOPICS: [&str; 4] =
    [OFFSETS_TOPIC, "__transaction_state", transactions::TOPICS[0], transactions::TOPICS[1]];
/// More records than can be stored in a partition and not yet known to any client, so progress takes new writes.
const MARGIN: i64 = 8;
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// How a cluster differs from the plain one. The disks need root.
#[derive(Default)]
pub(super) struct Setup {
    pub(super) small_disks: Vec<Node>,
    pub(super) thin_disks: Vec<Node>,
    /// The release that founds the cluster, if not this one.
    pub(super) binary: Option<PathBuf>,
    pub(super) variables: Vec<(String, String)>,
    /// The last broker is left for the test to start.
    pub(super) has_spare_broker: bool,
}

pub(super) struct Rig {
    pub(super) tasks: JoinSet<()>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) book: Arc<Book>,
    pub(super) small_disks: BTreeMap<Node, SmallDisk>,
    pub(super) thin_disks: BTreeMap<Node, ThinDisk>,
    pub(super) cluster: Cluster,
    /// The nodes that may have ended. Any other that does has crashed.
    pub(super) down: BTreeSet<Node>,
    /// One for each broker, past the proxies.
    pub(super) admins: Vec<Client>,
    pub(super) topics: Vec<&'static str>,
    /// Their replicas are not compared, since each keeps what its own segments hold.
    pub(super) tiered_topics: Vec<&'static str>,
    pub(super) other_site: Option<OtherSite>,
    pub(super) queue: Option<Arc<Queue>>,
}

impl Rig {
    /// Our SDKs are at sites 1 and 2.
    pub(super) const KAFKA_SITE: u32 = 3;

    /// Returns with our SDKs' load running.
    pub(super) async fn start(setup: Setup) -> Self {
        let builder = cluster().metadata_nodes(3).brokers(BROKERS).coordinators(2).variables(setup.variables);
        let builder = builder.racks(&RACKS).coordinator_flags(&["--initial-rebalance-delay-ms", "0"]);
        let spare_brokers = u32::from(setup.has_spare_broker);
        let mut cluster =
            builder.spare_brokers(spare_brokers).proxied(Self::KAFKA_SITE).keep_evidence().prepare();
        let small_disks = setup.small_disks.into_iter();
        let small_disks = small_disks.map(|node| (node, SmallDisk::mount(&cluster.data_dir(node)))).collect();
        let thin_disks = setup.thin_disks.into_iter();
        let thin_disks = thin_disks.map(|node| (node, ThinDisk::mount(&cluster.data_dir(node)))).collect();
        if let Some(binary) = &setup.binary {
            cluster.nodes().into_iter().for_each(|node| cluster.set_binary(node, binary));
        }
        cluster.start_all().await;
        let mut admins = Vec::new();
        for broker in 1..=BROKERS - spare_brokers {
            admins.push(connect(cluster.broker_address(broker)).await);
        }
        let ledger = Arc::new(Ledger::new());
        let mut rig = Self {
            tasks: Default::default(),
            ledger,
            book: Default::default(),
            small_disks,
            thin_disks,
            cluster,
            down: BTreeSet::from_iter(setup.has_spare_broker.then_some(Node::Broker(BROKERS))),
            admins,
            topics: Default::default(),
            tiered_topics: Vec::new(),
            other_site: None,
            queue: None,
        };
        load::start(&mut rig).await;
        let clients =
            [rig.client_at(1).await, rig.client_at(2).await, rig.client_at(1).await, rig.client_at(2).await];
        transactions::start(&rig.book, &mut rig.tasks, clients).await;
        rig
    }

    pub(super) async fn create_topic(&mut self, name: &'static str, write_caching: bool) {
        let topic = NewTopic::new(name).partitions(PARTITIONS).replication_factor(3);
        let topic = topic.config("segment.bytes", "65536").config("write.caching", write_caching.to_string());
        self.admins[0].create_topic(topic).await.unwrap();
        self.topics.push(name);
    }

    pub(super) async fn client_at(&self, site: u32) -> Client {
        connect(self.cluster.site_bootstrap(site)).await
    }

    /// Runs a client, which is to carry out `duty` in every partition of `topics`.
    pub(super) fn spawn(
        &mut self,
        duty: Duty,
        topics: &[&'static str],
        client: impl Future<Output = ()> + Send + 'static,
    ) {
        self.ledger.expect(duty, topics);
        self.tasks.spawn(client);
    }

    pub(super) fn say(&self, what: impl std::fmt::Display) {
        // As in the nodes' own output.
        let time = std::time::UNIX_EPOCH.elapsed().unwrap();
        let seconds = time.as_secs();
        let ms = time.subsec_millis();
        let clock =
            format!("{:02}:{:02}:{:02}.{ms:03}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        println!("{clock} {:7.2?} {what}", self.ledger.now());
    }

    /// Waits until nothing is `lacking`, and returns how long that took. A client or a node that fails meanwhile
    /// fails the test.
    pub(super) async fn until(
        &mut self,
        what: &str,
        limit: Duration,
        mut lacking: impl AsyncFnMut(&mut Self) -> Vec<String>,
    ) -> Duration {
        let began = Instant::now();
        let mut last = Vec::new();
        loop {
            while let Some(ended) = self.tasks.try_join_next() {
                ended.expect("a client failed");
            }
            for node in self.cluster.nodes().into_iter().filter(|node| !self.down.contains(node)) {
                let process = self.cluster.process(node);
                assert!(!process.has_ended(), "{node:?} crashed, with {}", process.wait().await);
            }
            let now = lacking(self).await;
            if now.is_empty() {
                if began.elapsed() > Duration::from_secs(2) && !last.is_empty() {
                    last.truncate(3);
                    self.say(format!(
                        "  waited {:.1?} for {what}; last for {}",
                        began.elapsed(),
                        last.join(", ")
                    ));
                }
                return began.elapsed();
            }
            assert!(began.elapsed() < limit, "waited over {limit:?} for {what}, and still for {now:#?}");
            last = now;
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// Waits until new records are written, read and committed in every partition, by all but an `excused` site.
    pub(super) async fn expect_progress(&mut self, limit: Duration, excused: Option<u32>) -> Duration {
        self.expect_frontier(self.ledger.frontier(MARGIN), limit, excused).await
    }

    async fn expect_frontier(
        &mut self,
        frontier: Frontier,
        limit: Duration,
        excused: Option<u32>,
    ) -> Duration {
        self.until("progress", limit, async |rig| rig.ledger.behind(&frontier, excused)).await
    }

    /// Waits until clients make progress, and every broker sees every replica in sync. Returns how long our SDKs
    /// took.
    pub(super) async fn expect_recovery(&mut self) -> Duration {
        let frontier = self.ledger.frontier(MARGIN);
        let number = self.book.next_number();
        let next_job = self.queue.clone().map(|queue| (queue.next_number(), queue));
        let pause = self.expect_frontier(frontier.clone(), DEADLINE, Some(Self::KAFKA_SITE)).await;
        self.expect_frontier(frontier, DEADLINE, None).await;
        self.until("transactions", DEADLINE, async |rig| rig.book.behind(number)).await;
        if let Some((job, queue)) = next_job {
            self.until("the queue", DEADLINE, async |_| queue.behind(job)).await;
        }
        if let Some(other) = &self.other_site {
            let ends = other.ends(&self.admins[0]).await;
            let behind =
                async |rig: &mut Self| rig.other_site.as_ref().unwrap().behind(&rig.admins[0], &ends).await;
            self.until("the mirrors", DEADLINE, behind).await;
        }
        self.until("replicas in sync", DEADLINE, async |rig| rig.out_of_sync().await).await;
        pause
    }

    /// What `anabranch cluster wait` waits for.
    pub(super) async fn expect_health(&mut self) {
        self.until("health", DEADLINE, async |rig| rig.problems().await).await;
    }

    pub(super) async fn problems(&self) -> Vec<String> {
        self.admins[0].cluster_status().await.unwrap().problems
    }

    fn replicated_topics(&self) -> impl Iterator<Item = &'static str> {
        self.topics.iter().copied().chain(OTHER_TOPICS).chain(self.other_site.as_ref().map(|_| INCOMING))
    }

    async fn out_of_sync(&self) -> Vec<String> {
        let mut found = Vec::new();
        for admin in &self.admins {
            for topic in self.replicated_topics() {
                let partitions = admin.describe_topic(topic).await.unwrap().partitions;
                let short = partitions.iter().filter(|p| p.in_sync_replicas.len() < 3 || p.leader.is_none());
                found.extend(short.map(|p| format!("{topic}-{} {:?}", p.index, p.in_sync_replicas)));
            }
            if !found.is_empty() {
                break;
            }
        }
        found
    }

    pub(super) async fn describe(&self, topic: &str) -> Vec<v1::Partition> {
        self.admins[0].describe_topic(topic).await.unwrap().partitions
    }

    pub(super) async fn coordinator(&self) -> Node {
        Node::Coordinator(self.admins[0].describe_group(load::GROUP).await.unwrap().coordinator_id as u32)
    }

    pub(super) async fn metadata_leader(&mut self) -> Node {
        let mut leader = None;
        let look = async |rig: &mut Self| {
            leader = (1..=3).map(Node::Metadata).find(|node| leads_metadata(&mut rig.cluster, *node));
            Vec::from_iter(leader.is_none().then(|| "an election".to_owned()))
        };
        self.until("a metadata leader", DEADLINE, look).await;
        leader.unwrap()
    }

    /// Ends the writes, lets the readers catch up, and checks the history against what the cluster holds.
    pub(super) async fn finish(mut self) -> History {
        self.ledger.end_writes();
        let writing = async |rig: &mut Self| rig.ledger.writers();
        self.until("the last writes", DEADLINE, writing).await;
        self.expect_frontier(self.ledger.frontier(0), DEADLINE, None).await;
        self.until("the last copies", DEADLINE, async |rig| rig.book.wind_down()).await;
        if let Some(queue) = self.queue.clone() {
            self.until("the last jobs", DEADLINE, async |rig| queue.wind_down(&rig.admins[0]).await).await;
            let (jobs, dead_lettered) = queue.check(&self.admins[0]).await;
            println!("checked {jobs} jobs of a queue, of which {dead_lettered} were dead-lettered");
        }
        self.tasks.shutdown().await;
        self.until("transactions to end", DEADLINE, async |rig| transactions::unstable(&rig.admins[0]).await)
            .await;
        let (committed, aborted) = self.book.check(&self.admins[0]).await;
        println!(
            "checked {committed} committed and {aborted} aborted transactions, and their copies through {} switches of width",
            self.book.switches()
        );

        if let Some(other) = &self.other_site {
            println!("checked {} offsets of two mirrors", other.check(&self.admins[0]).await);
        }

        let mut outcomes = BTreeMap::<Partition, Outcome>::new();
        for topic in &self.topics {
            for record in read_all(&self.admins[0], topic).await {
                let outcome = outcomes.entry(Partition { topic, index: record.partition() }).or_default();
                outcome.records.push((record.offset(), decode(record.value())));
            }
        }
        // With the coordinators gone nothing writes, and whatever they sent last has only to reach the followers.
        for node in [Node::Coordinator(1), Node::Coordinator(2)] {
            self.cluster.kill(node);
            self.down.insert(node);
        }
        let unequal = async |rig: &mut Self| {
            let differs = |replicas: &BTreeMap<u32, Vec<u8>>| {
                replicas.values().map(Vec::len).collect::<BTreeSet<_>>().len() > 1
            };
            let mut unequal = Vec::new();
            for (partition, replicas) in rig.replicas().await {
                unequal.extend(differs(&replicas).then(|| partition.to_string()));
                outcomes.entry(partition).or_default().replicas = replicas;
            }
            unequal
        };
        self.until("replicas of one length", DEADLINE, unequal).await;

        let history = self.ledger.history();
        let violations: Vec<_> = history.check(&outcomes).iter().map(ToString::to_string).collect();
        let shown = violations[..violations.len().min(30)].join("\n");
        assert!(violations.is_empty(), "{} violations:\n{shown}", violations.len());
        history
    }

    async fn replicas(&self) -> BTreeMap<Partition, BTreeMap<u32, Vec<u8>>> {
        let mut all = BTreeMap::new();
        for topic in self.replicated_topics().filter(|topic| !self.tiered_topics.contains(topic)) {
            for described in self.describe(topic).await {
                let partition = Partition { topic, index: described.index };
                let stored = |broker: &i32| {
                    let data_dir = self.cluster.data_dir(Node::Broker(*broker as u32));
                    (*broker as u32, disks::segment_bytes(&data_dir, partition))
                };
                all.insert(partition, described.replicas.iter().map(stored).collect());
            }
        }
        all
    }
}

/// Whether that is the node's last word on the matter.
pub(super) fn leads_metadata(cluster: &mut Cluster, node: Node) -> bool {
    let output = cluster.process(node).output();
    output.rfind("this node leads the metadata service") > output.rfind("no longer leading")
}

async fn connect(bootstrap: String) -> Client {
    Client::builder(bootstrap).connect_timeout(DEADLINE).connect().await.unwrap()
}
