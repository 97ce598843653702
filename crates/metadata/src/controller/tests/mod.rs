//! The controller in virtual time.

mod audit;
mod authentication;
mod auto_moves;
mod bucket;
mod group_lanes;
mod mirrors;
mod nodes;
mod operations;
mod replicas;
mod reports;
mod restore;
mod rollbacks;
mod topics;
mod unclean;

use std::collections::BTreeMap;

use anabranch_api::NodeId;
use anabranch_api::internal::{
    HeartbeatRequest, NodeDetails, NodeKey, RegisterRequest, RegisterResponse, Role,
};
use anabranch_api::v1::{CreateTopicRequest, DeleteTopicRequest};
use anabranch_cluster::PartitionId;

use super::*;

const SESSION: Duration = Duration::from_secs(3);

struct Cluster {
    controller: Controller,
    image: Image,
    now: Duration,
    random: fastrand::Rng,
}

fn registration(role: Role, id: Option<i32>, incarnation: &str) -> RegisterRequest {
    let details = NodeDetails {
        incarnation: incarnation.into(),
        directory_id: if role == Role::Broker { format!("directory {id:?}") } else { String::new() },
        internal_address: "127.0.0.1:0".into(),
        min_version: 1,
        max_version: anabranch_cluster::MAX_CLUSTER_VERSION,
        ..NodeDetails::default()
    };
    RegisterRequest { role: role.into(), id, details: Some(details), ..RegisterRequest::default() }
}

fn topic(name: &str, partitions: i32) -> CreateTopicRequest {
    CreateTopicRequest {
        name: name.into(),
        partitions: Some(partitions),
        replication_factor: Some(1),
        ..CreateTopicRequest::default()
    }
}

fn deletion(name: &str, request_id: &str) -> Request {
    Request::DeleteTopic(DeleteTopicRequest {
        name: name.into(),
        request_id: request_id.into(),
        ..Default::default()
    })
}

impl Cluster {
    fn new(min_brokers: usize) -> Self {
        let controller = Controller::new(Settings { min_brokers, session_timeout: SESSION });
        let random = fastrand::Rng::with_seed(1);
        let mut cluster = Self { controller, image: Image::default(), now: Duration::ZERO, random };
        cluster.tick();
        cluster
    }

    /// Runs a handler and commits its delta, checking what must hold after every change.
    fn change<T>(&mut self, handler: impl FnOnce(&mut Controller, &mut Draft) -> Result<T>) -> Result<T> {
        let mut draft = Draft::new(&self.image, self.random.u128(..));
        let reply = handler(&mut self.controller, &mut draft)?;
        if let Some(delta) = draft.finish() {
            let before = self.image.clone();
            self.image.apply(&delta).unwrap();
            self.controller.committed(&before, &delta);
            self.check(&before);
        }
        Ok(reply)
    }

    fn check(&mut self, before: &Image) {
        let mut rebuilt = ReplicaIndex::default();
        rebuilt.catch_up(&self.image);
        self.controller.replica_index.catch_up(&self.image);
        assert_eq!(self.controller.replica_index, rebuilt);

        for topic in self.image.topics.values() {
            let has_grown_under_lanes = topic.group_lanes.has_shown
                && before
                    .topics
                    .get(&topic.id)
                    .is_some_and(|old| old.partitions.len() < topic.partitions.len());
            for (index, partition) in topic.indexed() {
                let session = |image: &Image, id: Option<NodeId>| Some(image.brokers.get(&id?)?.epoch);
                assert!(partition.in_sync_replicas.iter().all(|id| self.is_live(id.0)));
                assert_eq!(
                    partition.leader.is_some(),
                    partition.in_sync_replicas.iter().any(|id| Some(*id) == partition.leader)
                );
                assert!(
                    partition.leader.is_some()
                        || partition.eligible_replicas.iter().all(|id| !self.is_live(id.0))
                );
                assert!(
                    partition.leader_candidates().all(|id| partition.replicas.contains(&id))
                        && partition.leader_candidates().count() > 0
                );
                if let Some(old) = before.topics.get(&topic.id).and_then(|topic| topic.partition(index).ok())
                {
                    let same_session = session(before, old.leader) == session(&self.image, partition.leader);
                    assert!(if old.former_replicas.iter().any(|id| partition.replicas.contains(id)) {
                        partition.leader_epoch > old.leader_epoch
                    } else if old.leader.is_none() && partition.leader.is_none() || has_grown_under_lanes {
                        partition.leader_epoch >= old.leader_epoch
                    } else if same_session {
                        partition.leader_epoch == old.leader_epoch
                    } else {
                        partition.leader_epoch > old.leader_epoch
                    });
                }
            }
        }
        for (key, shard) in &self.image.shards {
            let session = |image: &Image, id: Option<NodeId>| image.coordinators.get(&id?).cloned();
            let owner = session(&self.image, shard.coordinator);
            assert_eq!(owner.is_none(), self.image.coordinators.is_empty());
            if let Some(old) = before.shards.get(key) {
                let same_session = session(before, old.coordinator) == owner;
                assert!(if same_session { shard.epoch == old.epoch } else { shard.epoch > old.epoch });
            }
        }
    }

    fn tick(&mut self) {
        let now = self.now;
        self.change(|controller, draft| controller.tick(draft, now)).unwrap();
    }

    /// Lets time pass, in which only `beating` send heartbeats.
    fn pass(&mut self, time: Duration, beating: &[&HeartbeatRequest]) {
        let end = self.now + time;
        while self.now < end {
            self.now += self.controller.settings.tick_interval();
            for request in beating {
                self.beat(request).unwrap();
            }
            self.tick();
        }
    }

    fn beat(&mut self, request: &HeartbeatRequest) -> Result<bool> {
        self.controller.heartbeat(&self.image, request, self.now)
    }

    fn register(&mut self, request: RegisterRequest) -> Result<RegisterResponse> {
        self.change(|controller, draft| controller.register(draft, request))
    }

    /// Registers a node, and returns its heartbeat.
    fn join(&mut self, role: Role, id: Option<i32>, incarnation: &str) -> HeartbeatRequest {
        let granted = self.register(registration(role, id, incarnation)).unwrap();
        HeartbeatRequest {
            node: Some(NodeKey { role: role.into(), id: granted.id }),
            epoch: granted.epoch,
            incarnation: incarnation.into(),
            ..HeartbeatRequest::default()
        }
    }

    fn broker(&mut self, id: i32) -> HeartbeatRequest {
        self.join(Role::Broker, Some(id), "first")
    }

    fn stop(&mut self, session: &HeartbeatRequest) -> Result<()> {
        self.change(|controller, draft| controller.end_session(draft, session))
    }

    fn alter(&mut self, request: Request) -> Result<Altered> {
        self.alter_and_describe(request).map(|(altered, _)| altered)
    }

    fn alter_and_describe(&mut self, request: Request) -> Result<(Altered, Option<CreatedTopic>)> {
        self.change(|controller, draft| {
            controller.alter(draft, AlterRequest { request: Some(request), ..AlterRequest::default() })
        })
    }

    fn create(&mut self, request: CreateTopicRequest) -> Result<Altered> {
        self.alter(Request::CreateTopic(request))
    }

    fn fail_over(&mut self) {
        self.controller = Controller::new(self.controller.settings);
        self.now = Duration::ZERO;
    }

    fn is_live(&self, broker: i32) -> bool {
        self.image.live_node(Role::Broker, NodeId(broker)).is_some()
    }

    fn leaders(&self, topic: &str) -> Vec<Option<i32>> {
        self.image
            .topic(topic)
            .unwrap()
            .partitions
            .iter()
            .map(|partition| partition.leader.map(|id| id.0))
            .collect()
    }

    fn shard_counts(&self) -> Vec<usize> {
        let mut counts = BTreeMap::new();
        for owner in self.image.shards.values().filter_map(|shard| shard.coordinator) {
            *counts.entry(owner).or_default() += 1;
        }
        counts.into_values().collect()
    }
}

#[test]
fn a_broker_that_cannot_find_its_rack_out_keeps_its_last() {
    let mut cluster = Cluster::new(1);
    let mut racks = Vec::new();
    for (incarnation, rack, keeps_rack) in
        [("1", "", true), ("2", "a", false), ("3", "", true), ("4", "", false)]
    {
        let mut request = RegisterRequest { keeps_rack, ..registration(Role::Broker, Some(1), incarnation) };
        request.details.as_mut().unwrap().rack = rack.into();
        cluster.register(request).unwrap();
        racks.push(cluster.image.rack_of(NodeId(1)).to_owned());
        cluster.pass(Duration::from_secs(60), &[]);
    }
    assert_eq!(racks, ["", "a", "a", ""]);
}

#[test]
fn producer_id_blocks_never_overlap_across_leaders() {
    let mut cluster = Cluster::new(1);
    let first = cluster.change(|controller, draft| controller.allocate_producer_ids(draft)).unwrap();
    cluster.fail_over();
    let second = cluster.change(|controller, draft| controller.allocate_producer_ids(draft)).unwrap();
    assert!(first.count > 0 && second.first == first.first + first.count);
}

#[test]
fn under_random_events_the_invariants_hold_and_a_snapshot_rebuilds_the_image() {
    for seed in 0..20 {
        let mut cluster = Cluster::new(2);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sessions = Vec::new();
        for step in 0..200 {
            let id = random.i32(1..5);
            let name = format!("topic-{}", random.u8(..5));
            match random.u8(..8) {
                0 => sessions.push(cluster.join(Role::Broker, Some(id), &step.to_string())),
                1 => sessions.push(cluster.join(
                    Role::Coordinator,
                    random.bool().then_some(id),
                    &step.to_string(),
                )),
                2 => drop(random.choice(&sessions).map(|session| cluster.stop(session))),
                3 | 4 => drop(cluster.create(topic(&name, random.i32(1..9)))),
                5 => drop(cluster.alter(deletion(&name, ""))),
                6 => cluster.pass(SESSION / 2, &[]),
                _ => cluster.fail_over(),
            }
        }
        let mut rebuilt = Image::default();
        for part in crate::watch::snapshot_parts(&cluster.image) {
            rebuilt.load(part.version, &part.changes).unwrap();
        }
        assert_eq!(rebuilt, cluster.image, "seed {seed}");
    }
}
