//! Brokers that send heartbeats with loads, and whose replicas catch up at once.

use std::ops::{Deref, DerefMut};

use anabranch_api::internal::proposal::Change;
use anabranch_api::internal::{
    BrokerSession, ClockReading, InSyncChange, LoadReport, PartitionLoad, Proposal, ProposeRequest,
};
use anabranch_api::v1::config_resource::{self, Resource};
use anabranch_api::v1::{AlterConfigsRequest, AutomaticMoves, ConfigResource};
use anabranch_cluster::image::Partition;

use super::super::*;

pub(super) const BALANCE_DELAY: u64 = 20;
pub(super) const REBUILD_DELAY: u64 = 60;

/// A partition's size, and what is written to it in each round of reports.
type Weigh = fn(&str, i32) -> (u64, u64);

pub(super) struct Fleet {
    cluster: Cluster,
    /// Of the brokers that run.
    pub(super) sessions: BTreeMap<i32, HeartbeatRequest>,
    coordinator: HeartbeatRequest,
    pub(super) weigh: Weigh,
    pub(super) capacity_bytes: u64,
    /// Otherwise no replica joins an ISR.
    pub(super) replicates: bool,
    /// How many moves have finished.
    pub(super) finished: usize,
}

impl Deref for Fleet {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Fleet {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Fleet {
    /// A broker in each of these racks, from broker 1, and topic `t` with 12 partitions of three replicas.
    pub(super) fn new(racks: &[&str]) -> Self {
        let mut cluster = Cluster::new(racks.len());
        let coordinator = cluster.join(Role::Coordinator, Some(1), "first");
        let mut fleet = Self {
            cluster,
            sessions: BTreeMap::new(),
            coordinator,
            weigh: |_, _| (0, 0),
            capacity_bytes: u64::MAX,
            replicates: true,
            finished: 0,
        };
        (1..).zip(racks).for_each(|(id, rack)| fleet.start(id, rack));
        fleet.create_replicated("t", 12, 3);
        fleet.set("auto.replica.balance.delay.ms", 1000 * BALANCE_DELAY);
        fleet.set("auto.replica.rebuild.delay.ms", 1000 * REBUILD_DELAY);
        fleet
    }

    pub(super) fn set(&mut self, name: &str, value: impl ToString) {
        let resource =
            Some(ConfigResource { resource: Some(Resource::Cluster(config_resource::Cluster {})) });
        let set = [(name.to_owned(), value.to_string())].into();
        self.alter(Request::AlterConfigs(AlterConfigsRequest { resource, set, ..Default::default() }))
            .unwrap();
    }

    /// After a clean stop, if it has run before.
    pub(super) fn start(&mut self, id: i32, rack: &str) {
        let incarnation = self.image.version.to_string();
        let mut request = registration(Role::Broker, Some(id), &incarnation);
        request.details.as_mut().unwrap().rack = rack.into();
        request.intact_since_epoch = self.image.brokers.get(&NodeId(id)).map_or(0, |known| known.epoch);
        request.stored_version = Some(self.image.version);
        let epoch = self.register(request).unwrap().epoch;
        let node = Some(NodeKey { role: Role::Broker.into(), id });
        self.sessions.insert(id, HeartbeatRequest { node, epoch, incarnation, ..Default::default() });
    }

    pub(super) fn kill(&mut self, id: i32) {
        self.sessions.remove(&id);
        self.fence(id);
    }

    pub(super) fn partitions(&self) -> Vec<(PartitionId, Partition)> {
        let topics = self.image.topics.values();
        let of_topic = |topic: &anabranch_cluster::image::Topic| {
            Vec::from_iter(
                topic.indexed().map(|(index, one)| (PartitionId::new(topic.id, index), one.clone())),
            )
        };
        topics.flat_map(|topic| of_topic(topic)).collect()
    }

    pub(super) fn moving(&self) -> usize {
        self.partitions().iter().filter(|(_, one)| one.is_moving()).count()
    }

    /// A broker's replicas, preferred leaderships, bytes and traffic.
    pub(super) fn load(&self, id: i32) -> [u64; 4] {
        let mut load = [0; 4];
        for (key, one) in self.partitions().iter().filter(|(_, one)| one.replicas.contains(&NodeId(id))) {
            let (size, traffic) = (self.weigh)(&self.image.topics[&key.topic].name, key.index);
            let own = [1, u64::from(one.replicas[0] == NodeId(id)), size, traffic];
            load.iter_mut().zip(own).for_each(|(total, own)| *total += own);
        }
        load
    }

    /// The only entry of the status.
    pub(super) fn status(&self) -> AutomaticMoves {
        let [only] = self.controller.automatic_moves() else {
            panic!("{:?}", self.controller.automatic_moves())
        };
        only.clone()
    }

    pub(super) fn wait(&mut self, seconds: u64) {
        for _ in 0..2 * seconds {
            self.now += Duration::from_millis(500);
            let coordinator = self.coordinator.clone();
            self.beat(&coordinator).unwrap();
            for (id, session) in self.sessions.clone() {
                self.beat(&session).unwrap();
                let request = HeartbeatRequest { loads: Some(self.report(id)), ..session };
                let now = self.now;
                self.controller.answer(request, ClockReading::default(), now);
            }
            self.tick();
            if self.replicates {
                self.replicate();
            }
        }
    }

    fn report(&self, broker: i32) -> LoadReport {
        let led = self.partitions().into_iter().filter(|(_, one)| one.leader == Some(NodeId(broker)));
        let load = |(id, _): (PartitionId, _)| {
            let (size, written_bytes) = (self.weigh)(&self.image.topics[&id.topic].name, id.index);
            PartitionLoad { partition: Some(id.into()), size_bytes: Some(size), written_bytes, read_bytes: 0 }
        };
        LoadReport { partitions: led.map(load).collect(), capacity_bytes: Some(self.capacity_bytes) }
    }

    /// Each leader proposes its next step.
    fn replicate(&mut self) {
        let moving = self.moving();
        let session = |id: &NodeId| Some(BrokerSession { id: id.0, epoch: self.sessions.get(&id.0)?.epoch });
        let mut requests = BTreeMap::<_, ProposeRequest>::new();
        for (id, one) in self.partitions() {
            let Some(leader) = one.leader else { continue };
            let outside = one.replicas.iter().filter(|id| !one.in_sync_replicas.contains(id));
            let joining: Vec<_> = outside.filter_map(session).collect();
            let change = if !joining.is_empty() {
                Change::InSync(InSyncChange { joining, leaving: Vec::new() })
            } else if one.removing_replicas.contains(&leader) {
                Change::Successor(one.replicas[0].0)
            } else {
                continue;
            };
            let request = requests.entry(leader).or_default();
            request.broker = session(&leader);
            let partition_epoch = one.partition_epoch;
            request.proposals.push(Proposal {
                partition: Some(id.into()),
                partition_epoch,
                change: Some(change),
            });
        }
        requests.into_values().for_each(|request| self.send(request));
        self.finished += moving - self.moving();
    }
}
