//! The moves that the cluster makes by itself, in the runs that have racks: a broker joins late, and another is lost.

use std::collections::BTreeSet;

use anabranch_api::NodeId;
use anabranch_api::internal::alter_request::Request;
use anabranch_api::internal::{AutoMoveState, Node};
use anabranch_api::v1::config_resource::{Cluster, Resource};
use anabranch_api::v1::{AlterConfigsRequest, ConfigResource, MoveReason};
use anabranch_cluster::Image;
use anabranch_cluster::image::Partition;

use crate::broker::Broker;
use crate::cases::Case;
use crate::net::Net;
use crate::world::World;

/// The broker that joins late is in its rack, unless another is already.
const LOST_BROKER: usize = 0;

impl World {
    /// The delays are short enough for moves to start among the faults.
    pub(crate) fn add_broker(&mut self) {
        let set = [
            ("auto.replica.balance.delay.ms", self.net.random.u32(..1000)),
            ("auto.replica.rebuild.delay.ms", self.net.random.u32(1000..3000)),
            ("auto.replica.max.moves", self.net.random.u32(4..40)),
        ];
        let request = AlterConfigsRequest {
            resource: Some(ConfigResource { resource: Some(Resource::Cluster(Cluster {})) }),
            set: set.map(|(name, value)| (name.to_owned(), value.to_string())).into(),
            ..Default::default()
        };
        assert_eq!(self.metadata.alter(&mut self.net, Request::AlterConfigs(request)), Some(Ok(())));
        let mut broker = Broker::new(&mut self.net, self.brokers.len());
        broker.start(&mut self.net);
        self.brokers.push(broker);
        // The faults begin before its moves, among them, or among those of a rebuild.
        if self.net.happens(300) {
            self.lose_a_broker();
            self.until("a rebuild to begin", |world| {
                world.lost_broker().auto_move_state() == AutoMoveState::Rebuilding
            });
        } else {
            let head_start_ms = self.net.random.u64(..6000);
            self.pass(head_start_ms);
        }
    }

    /// With no other fault, a broker that is down must be rebuilt, and be given a share when it returns.
    pub(crate) fn rebuild_a_broker(&mut self) {
        self.lose_a_broker();
        self.until("the lost broker to be rebuilt", |world| {
            world.lost_broker().draining && world.is_replicated()
        });
        self.brokers[LOST_BROKER].start(&mut self.net);
        self.until_shares_are_given();
    }

    fn lose_a_broker(&mut self) {
        // A rebuild would give way to an operator who moves a replica to that broker.
        self.mirror.iter_mut().for_each(|mirror| mirror.is_moved = false);
        self.until_shares_are_given();
        self.net.note(format_args!("broker {LOST_BROKER} is lost"));
        self.brokers[LOST_BROKER].kill(&mut self.net);
    }

    fn lost_broker(&self) -> &Node {
        &self.metadata.image.brokers[&NodeId(LOST_BROKER as i32)]
    }

    fn until_shares_are_given(&mut self) {
        self.until("every broker to have its share", |world| {
            let brokers = &world.metadata.image.brokers;
            brokers.len() == world.brokers.len()
                && brokers
                    .values()
                    .all(|broker| broker.live && broker.auto_move_state() == AutoMoveState::Unspecified)
                && world.is_replicated()
        });
    }
}

/// Checks a change to a partition, if it starts an automatic move. `before` is the image that it was decided on.
pub(crate) fn check_change(net: &mut Net, before: &Image, old: &Partition, new: &Partition) {
    let is_interrupted = new.is_moving() && new.in_sync_replicas.len() < old.in_sync_replicas.len();
    match old.move_reason {
        MoveReason::Balance if is_interrupted => net.reach(Case::BalanceInterrupted),
        MoveReason::Rebuild if is_interrupted => net.reach(Case::RebuildInterrupted),
        _ => {}
    }
    if new.move_reason == MoveReason::Unspecified || old.target_replicas().eq(new.target_replicas()) {
        return;
    }
    let racks =
        |one: &Partition| BTreeSet::from_iter(one.target_replicas().map(|id| before.rack_of(id))).len();
    assert!(racks(new) >= racks(old), "{old:?} would be in fewer racks as {new:?}");
    assert_eq!(new.target_replicas().count(), old.target_replicas().count(), "{old:?} became {new:?}");
    assert!(old.leader.is_some(), "{old:?} has nothing to copy from");
    assert!(old.leader_candidates().all(|id| new.replicas.contains(&id)), "{old:?} lost a copy as {new:?}");
    let partitions = before.topics.values().flat_map(|topic| topic.partitions.iter());
    let holders = partitions.flat_map(|one| &one.replicas);
    let down: BTreeSet<_> = holders.filter(|id| !before.brokers[*id].live).collect();
    if new.move_reason == MoveReason::Balance {
        assert!(down.is_empty() && !old.is_pinned, "{old:?} is moved while {down:?} are down");
    } else {
        assert!(
            down.len() == 1 && down.iter().all(|id| new.removing_replicas.contains(id)),
            "{down:?}: {new:?}"
        );
    }
}
