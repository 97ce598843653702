//! A cluster too large to run: the real controller and image, timed by the real clock, while one broker fails and returns.
//!
//! The brokers are only their requests. Raft and the network are left out, so the bytes are counted and not sent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anabranch_api::internal::alter_request::Request;
use anabranch_api::internal::proposal::Change;
use anabranch_api::internal::{
    AlterRequest, BrokerSession, Delta, HeartbeatRequest, InSyncChange, NodeDetails, NodeKey, PartitionKey,
    Proposal, ProposeRequest, RegisterRequest, Role,
};
use anabranch_api::v1::CreateTopicRequest;
use anabranch_api::{NodeId, Result};
use anabranch_cluster::Image;
use anabranch_cluster::image::Partition;
use anabranch_metadata::controller::{Controller, Draft, Settings};
use prost::Message;

const SETTINGS: Settings = Settings { min_brokers: 3, session_timeout: Duration::from_secs(3) };
const PARTITIONS_PER_TOPIC: u32 = 1000;
const REPLICAS: usize = 3;
const VICTIM: NodeId = NodeId(1);

/// What one step took.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    /// Deciding, encoding and applying, on the metadata leader.
    controller: Duration,
    /// Decoding and applying, on each broker.
    follower: Duration,
    changes: usize,
    /// To all the live brokers together.
    bytes_sent: usize,
}

struct Cluster {
    controller: Controller,
    image: Image,
    /// One broker's copy, which shares nothing with the controller's.
    followed: Image,
    now: Duration,
    cost: Cost,
}

impl Cluster {
    fn change<T>(&mut self, handler: impl FnOnce(&mut Controller, &mut Draft) -> Result<T>) {
        let started = Instant::now();
        let mut draft = Draft::new(&self.image, u128::from(self.image.version) << 64);
        handler(&mut self.controller, &mut draft).expect("the controller accepts the request");
        let encoded = draft.finish().map(|delta| {
            let before = self.image.clone();
            self.image.apply(&delta).expect("a delta applies");
            self.controller.committed(&before, &delta);
            delta.encode_to_vec()
        });
        self.cost.controller += started.elapsed();

        let Some(encoded) = encoded else { return };
        let started = Instant::now();
        let delta = Delta::decode(&*encoded).expect("a delta decodes");
        self.followed.apply(&delta).expect("a delta applies");
        self.cost.follower += started.elapsed();
        self.cost.changes += delta.changes.len();
        self.cost.bytes_sent +=
            encoded.len() * self.image.brokers.values().filter(|broker| broker.live).count();
    }

    /// A broker that starts is sent the whole image.
    fn send_snapshot(&mut self) {
        let started = Instant::now();
        let encoded =
            Delta { version: self.image.version, changes: self.image.snapshot().collect() }.encode_to_vec();
        self.cost.controller += started.elapsed();

        let started = Instant::now();
        let mut image = Image::default();
        let whole = Delta::decode(&*encoded).expect("a snapshot decodes");
        image.load(whole.version, &whole.changes).expect("a snapshot loads");
        self.cost.follower += started.elapsed();
        self.cost.changes += whole.changes.len();
        self.cost.bytes_sent += encoded.len();
        assert!(image == self.image && image == self.followed, "the images differ");
    }

    fn register(&mut self, id: NodeId) {
        let details = NodeDetails {
            incarnation: self.image.version.to_string(),
            directory_id: format!("directory-{id}"),
            internal_address: format!("broker-{id}:9093"),
            min_version: 1,
            max_version: anabranch_cluster::MAX_CLUSTER_VERSION,
            ..NodeDetails::default()
        };
        let request = RegisterRequest {
            role: Role::Broker.into(),
            id: Some(id.0),
            details: Some(details),
            ..Default::default()
        };
        self.change(|controller, draft| controller.register(draft, request));
    }

    /// Lets a tick pass, before which every live broker but `silent` is heard from.
    fn tick(&mut self, silent: Option<NodeId>) {
        self.now += SETTINGS.tick_interval();
        let now = self.now;
        let started = Instant::now();
        for (id, broker) in
            self.image.brokers.iter().filter(|(id, broker)| broker.live && Some(**id) != silent)
        {
            let request = HeartbeatRequest {
                node: Some(NodeKey { role: broker.role, id: id.0 }),
                epoch: broker.epoch,
                applied_version: self.image.version,
                incarnation: broker
                    .details
                    .as_ref()
                    .map(|details| details.incarnation.clone())
                    .unwrap_or_default(),
                ..HeartbeatRequest::default()
            };
            self.controller.heartbeat(&self.image, &request, now).expect("the session is alive");
        }
        self.cost.controller += started.elapsed();
        self.change(|controller, draft| controller.tick(draft, now));
    }

    fn session(&self, id: NodeId) -> BrokerSession {
        BrokerSession { id: id.0, epoch: self.image.brokers[&id].epoch }
    }

    /// Each leader makes one request, with what `wanted` gives for its partitions.
    fn propose(&mut self, wanted: impl Fn(&Partition) -> Option<Change>) {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for topic in self.image.topics.values() {
            for (index, partition) in topic.indexed() {
                if let Some((leader, change)) = partition.leader.zip(wanted(partition)) {
                    by_leader.entry(leader).or_default().push(Proposal {
                        partition: Some(PartitionKey { topic_id: topic.id.to_bytes(), partition: index }),
                        partition_epoch: partition.partition_epoch,
                        change: Some(change),
                    });
                }
            }
        }
        for (leader, proposals) in by_leader {
            let request = ProposeRequest { broker: Some(self.session(leader)), proposals, stored_version: 0 };
            self.change(|controller, draft| controller.propose(draft, request));
        }
    }

    fn all(&self, is_so: impl Fn(&Partition) -> bool) -> bool {
        self.image.topics.values().all(|topic| topic.indexed().all(|(_, partition)| is_so(partition)))
    }
}

/// Gives each step's name and cost. It panics unless every partition is led as it should be after each.
pub(crate) fn run(brokers: u16, partitions: u32) -> Vec<(&'static str, Cost)> {
    let mut cluster = Cluster {
        controller: Controller::new(SETTINGS),
        image: Default::default(),
        followed: Default::default(),
        now: Default::default(),
        cost: Default::default(),
    };
    let mut costs = vec![];
    let mut step = |name, work: &dyn Fn(&mut Cluster)| {
        work(&mut cluster);
        costs.push((name, std::mem::take(&mut cluster.cost)));
    };
    step("the brokers register, and the topics are created", &|cluster| {
        cluster.tick(None);
        (1..=brokers).for_each(|id| cluster.register(NodeId(id.into())));
        for first in (0..partitions).step_by(PARTITIONS_PER_TOPIC as usize) {
            let request = Some(Request::CreateTopic(CreateTopicRequest {
                name: format!("topic-{first}"),
                partitions: Some(PARTITIONS_PER_TOPIC.min(partitions - first) as i32),
                ..Default::default()
            }));
            cluster.change(|controller, draft| {
                controller.alter(draft, AlterRequest { request, ..AlterRequest::default() })
            });
        }
    });
    step("a tick, with nothing to do", &|cluster| cluster.tick(None));
    step("a broker fails", &|cluster| {
        while cluster.image.brokers[&VICTIM].live {
            cluster.tick(Some(VICTIM));
        }
        assert!(cluster.all(|one| one.leader.is_some() && !one.in_sync_replicas.contains(&VICTIM)));
    });
    step("it starts again, and is sent the image", &|cluster| {
        cluster.register(VICTIM);
        cluster.send_snapshot();
    });
    step("it gets back in sync, and leads again", &|cluster| {
        let joining = InSyncChange { joining: vec![cluster.session(VICTIM)], leaving: vec![] };
        cluster.propose(|one| one.replicas.contains(&VICTIM).then(|| Change::InSync(joining.clone())));
        cluster.propose(|one| (one.replicas[0] == VICTIM).then_some(Change::Successor(VICTIM.0)));
        assert!(
            cluster.all(|one| one.leader == Some(one.replicas[0]) && one.in_sync_replicas.len() == REPLICAS)
        );
    });
    step("another metadata node takes over", &|cluster| {
        cluster.controller = Controller::new(SETTINGS);
        cluster.now = Duration::ZERO;
        cluster.tick(None);
    });
    costs
}

/// A step, a measure and a value on each line, with tabs between.
pub(crate) fn print(costs: &[(&str, Cost)]) {
    for (step, Cost { controller, follower, changes, bytes_sent }) in costs {
        println!("{step}\tController's time, ms\t{:.3}", 1e3 * controller.as_secs_f64());
        if *changes > 0 {
            println!("{step}\tA broker's time to update its image, ms\t{:.3}", 1e3 * follower.as_secs_f64());
            println!("{step}\tChange records\t{changes}");
            println!("{step}\tSent to all brokers, MB\t{:.3}", *bytes_sent as f64 / 1e6);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_changes_only_the_partitions_of_the_broker_that_failed() {
        let costs = BTreeMap::from_iter(run(20, 2_000));
        let held = 2_000 * REPLICAS / 20;
        let internal = 33;
        assert!((held..=held + internal + 1).contains(&costs["a broker fails"].changes), "{costs:?}");
        assert_eq!(costs["a tick, with nothing to do"].bytes_sent, 0);
        assert_eq!(costs["another metadata node takes over"].bytes_sent, 0);
    }
}
