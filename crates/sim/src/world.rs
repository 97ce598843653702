//! One seed's cluster: set up, run under faults, and then required to recover.

use anabranch_api::NodeId;
use anabranch_api::internal::RegisterRequest;
use anabranch_api::internal::alter_request::Request;
use anabranch_api::v1::config_resource::{Cluster, Resource};
use anabranch_api::v1::{AlterConfigsRequest, ConfigResource, CreateTopicRequest, LaneView};
use anabranch_broker::log_id;
use anabranch_cluster::{Image, PartitionId};

use crate::broker::Broker;
use crate::bucket::{self, Bucket};
use crate::cases::{Case, Reached};
use crate::checks::{Checks, Logs, Switches};
use crate::coordinator::Coordinator;
use crate::member::Member;
use crate::metadata::Metadata;
use crate::mirror::Mirror;
use crate::net::{Address, Event, Message, Net, Weather};
use crate::producer::Producer;
use crate::queue::Queue;
use crate::reader::Reader;
use crate::summary::Summary;
use crate::transactor::{IDS, Transactor};

pub(crate) const LOG_TOPIC: &str = "log";
const LANE_TOPIC: &str = "log-lanes";
const TABLE_TOPIC: &str = "table";
const FAULTS_MS: u64 = 30_000;
/// How long each stage of recovery may take.
const TIMEOUT_MS: u64 = 120_000;

#[derive(Debug)]
pub(crate) struct World {
    pub(crate) net: Net,
    pub(crate) metadata: Metadata,
    pub(crate) brokers: Vec<Broker>,
    pub(crate) coordinators: Vec<Coordinator>,
    pub(crate) members: Vec<Member>,
    producers: Vec<Producer>,
    readers: Vec<Reader>,
    /// Empty in a run without transactions.
    transactors: Vec<Transactor>,
    has_transactions: bool,
    /// Present in one run of four.
    pub(crate) mirror: Option<Mirror>,
    /// Present in one run of four, too.
    bucket: Option<Bucket>,
    /// And so is this.
    queue: Option<Queue>,
    pub(crate) checks: Checks,
    pub(crate) write_caching: bool,
    pub(crate) replication_factor: usize,
    seed: u64,
    /// The broker whose data was destroyed last.
    pub(crate) victim: Option<usize>,
    steps: u64,
}

impl World {
    pub(crate) fn new(seed: u64, trace: bool, has_transactions: bool) -> Self {
        let mut net = Net::new(seed, trace);
        net.has_racks = [7, 12, 13, 14].contains(&(seed % 16));
        net.has_queue = [1, 5, 8, 14].contains(&(seed % 16));
        let brokers = (0..net.random.usize(3..6)).map(|id| Broker::new(&mut net, id)).collect();
        Self {
            metadata: Metadata::new(&mut net),
            brokers,
            coordinators: (0..2).map(|id| Coordinator::new(&mut net, id, has_transactions)).collect(),
            members: (0..3).map(|index| Member::new(&mut net, index)).collect(),
            producers: Vec::new(),
            readers: Vec::new(),
            transactors: Vec::new(),
            has_transactions,
            mirror: None,
            bucket: None,
            queue: None,
            checks: Checks::default(),
            write_caching: net.happens(300),
            replication_factor: if net.happens(250) { 2 } else { 3 },
            seed,
            victim: None,
            steps: 0,
            net,
        }
    }

    pub(crate) fn run(mut self) -> Summary {
        self.set_up();
        if [2, 5].contains(&(self.seed % 8)) {
            self.mirror = Some(Mirror::create(&mut self.net, &mut self.metadata, self.replication_factor));
        }
        if [4, 5, 7, 12].contains(&(self.seed % 16)) {
            self.add_bucket();
        }
        if self.net.has_racks {
            self.add_broker();
        }
        let random = &mut self.net.random;
        let mut share = || [0, 0, 3, 20][random.usize(..4)];
        self.net.weather = Weather { lost: share(), repeated: share(), delayed: share() / 2 };
        self.net.note(format_args!("{:?}, write.caching={}", self.net.weather, self.write_caching));
        let mut faults = 0;
        let end_ms = self.net.now_ms + FAULTS_MS;
        let pace_ms = self.net.random.u64(200..1500);
        while self.net.now_ms < end_ms {
            let pause_ms = self.net.random.u64(..pace_ms);
            self.pass(pause_ms);
            faults += u64::from(self.disturb());
            if let Some(bucket) = &mut self.bucket {
                faults += u64::from(bucket.disturb(&mut self.net));
            }
            if self.checks.switches.is_some() && self.net.happens(200) {
                self.switch_width();
            }
        }
        self.recover();
        self.checks.check_switches();
        let commits = self.checks.commits.acknowledged.values().sum();
        Summary {
            steps: self.steps,
            faults,
            elections: self.metadata.elections,
            batches: self.checks.logs.batches(),
            records_read: self.readers.iter().map(|reader| reader.records).sum(),
            mirrored_records: self.mirror.map_or(0, |mirror| mirror.records_read),
            queued_records: self.queue.map_or(0, |queue| queue.finished_records()),
            commits,
            transactions: self.checks.transactions.counted(),
            reached: Reached::by_seed(self.seed, self.net.reached),
        }
    }

    pub(crate) fn set_up(&mut self) {
        self.repair(1000);
        self.until("the brokers to register", |world| {
            world.metadata.image.brokers.len() == world.brokers.len()
        });
        let pairs = |pairs: &[(&str, &str)]| {
            pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
        };
        let lag_ms = self.net.random.u32(500..5000).to_string();
        let caching = self.write_caching.to_string();
        let settings = [
            ("replica.lag.time.max.ms", &*lag_ms),
            ("log.write.caching", &caching),
            ("log.segment.bytes", "1024"),
            ("leader.replication.throttled.rate", "10000"),
        ];
        let table = [
            ("cleanup.policy", "compact"),
            ("delete.retention.ms", "500"),
            ("min.cleanable.dirty.ratio", "0.1"),
        ];
        let resource = Some(ConfigResource { resource: Some(Resource::Cluster(Cluster {})) });
        let replication_factor = Some(self.replication_factor as i32);
        let create = |name: &str, partitions, configs| {
            Request::CreateTopic(CreateTopicRequest {
                name: name.into(),
                partitions: Some(partitions),
                replication_factor,
                configs,
                ..Default::default()
            })
        };
        for request in [
            Request::AlterConfigs(AlterConfigsRequest {
                resource,
                set: pairs(&settings),
                ..Default::default()
            }),
            create(LOG_TOPIC, 2, pairs(&[])),
            create(TABLE_TOPIC, 1, pairs(&table)),
            Request::CreateTopic(CreateTopicRequest {
                name: LANE_TOPIC.into(),
                lanes: Some(LaneView { source: LOG_TOPIC.into(), lanes_per_partition: 2 }),
                ..Default::default()
            }),
        ] {
            assert_eq!(self.metadata.alter(&mut self.net, request), Some(Ok(())));
        }
        self.checks.logs = Logs::new(&self.metadata.image, self.has_transactions);
        // In one run of four, the group switches widths.
        let read = self.metadata.image.topic(LOG_TOPIC).expect("it was created");
        self.checks.switches = (self.seed % 4 == 3).then(|| Switches::new(read));
        let mut partitions = self.checks.logs.partitions();
        partitions.retain(|id| !self.metadata.image.topics[&id.topic].internal);
        for index in (0..IDS.len()).filter(|_| self.has_transactions) {
            self.transactors.push(Transactor::new(&mut self.net, index, partitions.clone()));
        }
        if self.net.has_queue {
            self.queue = Some(Queue::create(&mut self.net, &mut self.metadata, &partitions));
        }
        for partition in partitions {
            for pace_ms in [300, 3000] {
                self.producers.push(Producer::new(&mut self.net, self.producers.len(), partition, pace_ms));
            }
        }
        let image = &self.metadata.image;
        for topic in [LOG_TOPIC, LANE_TOPIC].map(|name| image.topic(name).expect("it was created")) {
            for (index, _) in image.shown(topic) {
                let partition = PartitionId::new(topic.id, index);
                self.readers.push(Reader::new(&mut self.net, self.readers.len(), image, partition));
            }
        }
    }

    /// Everything is backed up, and a replica of [`LOG_TOPIC`] keeps only its last few records.
    fn add_bucket(&mut self) {
        let cluster = [("remote.storage.url", bucket::URL), ("remote.upload.interval.ms", "500")];
        let topic = [("remote.storage.enable", "true"), ("local.retention.bytes", "1")];
        for (resource, set) in
            [(Resource::Cluster(Cluster {}), cluster), (Resource::Topic(LOG_TOPIC.into()), topic)]
        {
            let request = AlterConfigsRequest {
                resource: Some(ConfigResource { resource: Some(resource) }),
                set: set.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
                ..Default::default()
            };
            assert_eq!(self.metadata.alter(&mut self.net, Request::AlterConfigs(request)), Some(Ok(())));
        }
        self.bucket = Some(Bucket::default());
    }

    /// Once the faults stop, everything must work again, the replicas must agree, and an idle cluster must be quiet.
    fn recover(&mut self) {
        self.net.note(format_args!("the faults stop"));
        self.net.weather = Weather::default();
        self.bucket.iter_mut().for_each(Bucket::repair);
        self.repair(1000);
        let acknowledged: Vec<_> = self.producers.iter().map(|producer| producer.acknowledged).collect();
        let committed = self.checks.commits.acknowledged.clone();
        self.until("new writes", |world| {
            world.producers.iter().zip(&acknowledged).all(|(now, before)| now.acknowledged > *before)
        });
        self.until("new commits", |world| {
            (0..2).all(|index| {
                world.checks.commits.acknowledged.get(&index) > committed.get(&index).or(Some(&0))
            })
        });
        let committed: Vec<_> = self.transactors.iter().map(|transactor| transactor.committed).collect();
        self.until("new transactions", |world| {
            world.transactors.iter().zip(&committed).all(|(now, before)| now.committed > *before)
        });
        if self.net.has_racks {
            self.rebuild_a_broker();
        }
        self.transactors.iter_mut().for_each(|transactor| transactor.begins = false);
        self.producers.iter_mut().for_each(|producer| producer.writes = false);
        self.members.iter_mut().for_each(|member| member.commits = false);
        self.mirror.iter_mut().for_each(|mirror| mirror.wind_down(&mut self.net));
        self.until("every write to be acknowledged", |world| world.producers.iter().all(Producer::is_done));
        self.until("every transaction to end", |world| {
            world.transactors.iter().all(Transactor::is_done) && world.checks.transactions.have_ended()
        });
        self.until("every record to be acknowledged or dead-lettered", |world| {
            world.queue.iter().all(|queue| queue.is_done(&world.checks))
        });
        self.queue.iter_mut().for_each(Queue::stop);
        self.until("full in-sync sets, and preferred leaders", |world| {
            let mut partitions =
                world.metadata.image.topics.values().flat_map(|topic| topic.partitions.iter());
            world.is_replicated()
                && partitions.all(|partition| partition.leader == partition.replicas.first().copied())
        });
        self.until("the replicas to agree", |world| {
            world.checks.logs.have_converged(
                &world.brokers,
                &world.metadata.image,
                &world.checks.transactions,
            )
        });
        if self.bucket.is_some() {
            self.readers.iter_mut().for_each(Reader::rewind);
        }
        self.until("every record to be read", |world| {
            world.readers.iter().all(|reader| reader.has_read_all(&world.checks))
        });
        self.until("the mirror to be promoted, written and read", |world| {
            world.mirror.iter().all(|mirror| mirror.is_done(&world.brokers, &world.metadata.image))
        });
        self.until("the bucket to have every record, and nothing that is not needed", |world| {
            world.bucket.iter().all(|bucket| bucket.is_settled(&world.metadata.image, &world.checks))
        });
        let mut last = (u64::MAX, 0);
        self.until("replication to fall silent", |world| {
            if last.0 != world.net.replication_messages {
                last = (world.net.replication_messages, world.net.now_ms);
            }
            world.net.now_ms >= last.1 + 2000
        });
    }

    pub(crate) fn is_replicated(&self) -> bool {
        let mut partitions = self.metadata.image.topics.values().flat_map(|topic| topic.partitions.iter());
        partitions.all(|partition| {
            !partition.is_moving() && partition.in_sync_replicas.len() == partition.replicas.len()
        })
    }

    pub(crate) fn until(&mut self, what: &str, mut is_done: impl FnMut(&Self) -> bool) {
        let deadline_ms = self.net.now_ms + TIMEOUT_MS;
        while !is_done(self) {
            assert!(
                self.net.now_ms < deadline_ms,
                "no progress: waited {TIMEOUT_MS} ms for {what}{}",
                self.describe_logs()
            );
            self.pass(250);
        }
    }

    fn describe_logs(&self) -> String {
        let bucket = self.metadata.image.bucket.iter();
        let mut text: String = bucket.map(|bucket| format!("\n{bucket:?}")).collect();
        for topic in self.metadata.image.topics.values() {
            for (index, broker) in (0..topic.partitions.len() as i32)
                .flat_map(|index| self.brokers.iter().map(move |one| (index, one)))
            {
                let id = PartitionId { topic: topic.id, index };
                let Some(log) = broker.process.as_ref().and_then(|process| process.store.get(log_id(id)))
                else {
                    continue;
                };
                let offsets = [log.log_start_offset(), log.high_watermark(), log.log_end_offset()]
                    .map(|offset| offset.0);
                let epoch = log.latest_epoch();
                let waits = log.awaits_checkpoint();
                let offline = log.offline_reason();
                text += &format!(
                    "\n{}-{index} on {}: offsets {offsets:?}, {epoch:?}, awaits a checkpoint: {waits}, offline: {offline:?}",
                    topic.name, broker.id
                );
            }
        }
        text
    }

    pub(crate) fn pass(&mut self, time_ms: u64) {
        let until_ms = self.net.now_ms + time_ms;
        while let Some(event) = self.net.next(until_ms) {
            self.steps += 1;
            self.step(event);
        }
    }

    fn step(&mut self, Event { from, to, message }: Event) {
        if matches!(from, Address::Transactor(index) if self.transactors[index].has_outlived(&message)) {
            return;
        }
        let net = &mut self.net;
        match to {
            Address::Metadata => {
                let sender = match from {
                    Address::Broker(id) => self.brokers[id].process.as_ref().map(|process| &process.session),
                    Address::Coordinator(id) => self.coordinators[id].session.as_ref(),
                    _ => None,
                };
                // The service drops a registration whose caller has gone.
                if let Message::Register(_, request) = &message
                    && request.details.as_ref().map(|details| &*details.incarnation)
                        != sender.map(|it| it.incarnation())
                {
                    return;
                }
                let before = self.metadata.image.clone();
                let registration = match (from, &message) {
                    (Address::Broker(id), Message::Register(_, request)) => Some((id, request.clone())),
                    _ => None,
                };
                self.metadata.handle(net, from, message);
                if self.metadata.image.version > before.version {
                    if let Some((id, request)) = registration {
                        note_registration(net, &before, &mut self.brokers[id], &request);
                    }
                    self.checks.logs.observe(
                        None,
                        &self.brokers,
                        &self.metadata.image,
                        &mut self.checks.transactions,
                    );
                    self.bucket
                        .iter_mut()
                        .for_each(|bucket| bucket.observe(&self.metadata.image, &self.checks));
                }
            }
            Address::Broker(id) => {
                let is_tick = matches!(message, Message::Tick);
                self.brokers[id].handle(net, from, message);
                self.mirror.iter_mut().for_each(|mirror| mirror.observe(net, &self.brokers[id]));
                if is_tick {
                    let partitions = self.checks.logs.partitions();
                    self.checks.leaders.observe(net, &self.brokers[id], &self.metadata, &partitions);
                }
                self.checks.logs.observe(
                    Some(id),
                    &self.brokers,
                    &self.metadata.image,
                    &mut self.checks.transactions,
                );
            }
            Address::Coordinator(id) => self.coordinators[id].handle(net, &mut self.checks, from, message),
            Address::Transactor(index) => {
                self.transactors[index].handle(net, &self.metadata.image, &mut self.checks, message)
            }
            Address::Producer(index) => {
                self.producers[index].handle(net, &self.metadata.image, &self.checks.logs, message)
            }
            Address::Reader(index) => {
                self.readers[index].handle(net, &self.metadata.image, &self.checks, from, message)
            }
            Address::Mirror => {
                let mirror = self.mirror.as_mut().expect("the run has a mirror");
                mirror.handle(net, &mut self.metadata, from, message)
            }
            Address::Bucket => {
                let bucket = self.bucket.as_mut().expect("the run has a bucket");
                bucket.handle(net, &self.metadata.image, &self.checks, from, message)
            }
            Address::Worker(_) | Address::DeadLetterTopic => {
                let queue = self.queue.as_mut().expect("the run has a share group");
                queue.handle(net, &self.metadata.image, &self.checks, (from, to), message)
            }
            Address::Member(index) => {
                self.members[index].handle(net, &self.metadata.image, &mut self.checks, message)
            }
        }
    }
}

fn note_registration(net: &mut Net, before: &Image, broker: &mut Broker, request: &RegisterRequest) {
    let id = NodeId(broker.id as i32);
    let Some(known) = before.brokers.get(&id) else { return };
    if request.intact_since_epoch == known.epoch
        && request.log_reports.iter().any(|log_report| log_report.cut)
    {
        net.reach(Case::CutAfterCleanStop);
    }
    let mut partitions = before.topics.values().flat_map(|topic| topic.partitions.iter());
    let is_counted_on = partitions.any(|one| one.leader.is_none() && one.eligible_replicas.contains(&id));
    match broker.restored_from_epoch.take().filter(|_| is_counted_on) {
        Some(epoch) if epoch == known.epoch => net.reach(Case::RunningSnapshotCountedOn),
        Some(_) => net.reach(Case::OlderCopyCountedOn),
        None => {}
    }
}
