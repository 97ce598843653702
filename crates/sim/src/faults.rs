//! What goes wrong, and what operators do meanwhile.
//!
//! Any number of crashes, pauses and partitions may overlap. A fault that destroys what a broker had acknowledged
//! comes only once the cluster has recovered from the last such one, since that is all that replicas promise.

use std::io::IoSlice;

use anabranch_api::NodeId;
use anabranch_api::internal::TrimRequest;
use anabranch_api::internal::alter_request::Request;
use anabranch_api::v1::config_resource::Resource;
use anabranch_api::v1::{AlterConfigsRequest, ConfigResource, ReplicaMove};
use anabranch_broker::log_id;
use anabranch_log::Disk;
use anabranch_record::{Offset, batches};

use crate::cases::Case;
use crate::checks::read_all;
use crate::member::GROUP;
use crate::net::{Address, Message};
use crate::world::World;

/// Past the default retention, and the time for which a log remembers a producer.
const JUMP_MS: i64 = 8 * 86_400_000;
/// Where a batch has its leader epoch.
const LEADER_EPOCH_BYTES: std::ops::Range<u64> = 12..16;

impl World {
    fn any_broker(&mut self) -> usize {
        // Leaders are the more interesting victims.
        let partition = self.net.random.choice(self.checks.logs.partitions()).expect("there are partitions");
        let leader = self.metadata.image.topics[&partition.topic].partitions[partition.index as usize].leader;
        leader
            .filter(|_| self.net.random.bool())
            .map_or_else(|| self.net.random.usize(..self.brokers.len()), |id| id.0 as usize)
    }

    fn any_node(&mut self) -> Address {
        match self.net.random.u8(..8) {
            0 => Address::Metadata,
            1 => Address::Coordinator(self.net.random.usize(..self.coordinators.len())),
            2 => Address::Member(self.net.random.usize(..self.members.len())),
            _ => Address::Broker(self.any_broker()),
        }
    }

    /// Whether a broker's data may be destroyed now. If so, no other's may be until this one has recovered.
    fn may_destroy(&mut self, id: usize) -> bool {
        let image = &self.metadata.image;
        let has_recovered = |victim: usize| {
            let process = self.brokers[victim].process.as_ref();
            let is_back = process.is_some_and(|it| image.is_current(NodeId(victim as i32), it.session.epoch));
            is_back
                && !self.brokers[victim].fails_next_sync
                && process.is_some_and(|it| it.store.logs().iter().all(|log| log.offline_reason().is_none()))
                && self.is_replicated()
        };
        // With two replicas one commits alone, and may have asked to already.
        let only = [NodeId(id as i32)];
        let mut partitions = image.topics.values().flat_map(|topic| topic.partitions.iter());
        let is_alone = partitions.any(|one| {
            one.min_in_sync(None) == 1
                && (one.in_sync_replicas.len() < 2 && one.leader_candidates().any(|id| only == [id]))
        });
        let may = self.victim.is_none_or(has_recovered) && !is_alone;
        self.victim = if may { Some(id) } else { self.victim };
        may
    }

    pub(crate) fn switch_width(&mut self) {
        let lanes = self.net.random.choice(["off", "auto", "2", "4", "8"]).expect("there is a choice");
        self.net.note(format_args!("asking for lanes={lanes}"));
        let resource = Some(ConfigResource { resource: Some(Resource::Group(GROUP.to_owned())) });
        let set = [("lanes".to_owned(), lanes.to_owned())].into();
        let request = Request::AlterConfigs(AlterConfigsRequest { resource, set, ..Default::default() });
        self.metadata.alter(&mut self.net, request).transpose().expect("the config is valid");
    }

    /// Does one thing, and says whether it was a fault.
    pub(crate) fn disturb(&mut self) -> bool {
        let id = self.any_broker();
        let node = self.any_node();
        let other = self.any_node();
        let until_ms = self.net.now_ms + self.net.random.u64(..6000);
        let what = match self.net.random.u8(..38) {
            0..2 => {
                self.brokers[id].kill(&mut self.net);
                "kill"
            }
            2..5 if !self.write_caching || self.may_destroy(id) => {
                self.brokers[id].cut_power(&mut self.net);
                "power cut"
            }
            5 if !self.write_caching => {
                self.brokers.iter_mut().for_each(|broker| broker.cut_power(&mut self.net));
                "power cut everywhere"
            }
            5 => {
                self.brokers.iter_mut().for_each(|broker| broker.kill(&mut self.net));
                "kill everywhere"
            }
            6 if self.may_destroy(id) => {
                self.brokers[id].wipe(&mut self.net);
                "wipe"
            }
            7 if self.brokers[id].process.is_some() && self.may_destroy(id) => self.flip_bit(id),
            8 => {
                self.brokers[id].stop(&mut self.net);
                "clean stop"
            }
            9..11 => {
                self.net
                    .paused
                    .entry(node)
                    .and_modify(|at_ms| *at_ms = until_ms.max(*at_ms))
                    .or_insert(until_ms);
                "pause of the node"
            }
            11..13 => {
                self.net.cuts.insert((node, other));
                "one-way partition from the node to the other"
            }
            13 => {
                let brokers = (0..self.brokers.len()).map(Address::Broker);
                let others = brokers.chain([Address::Metadata]).filter(|_| self.net.random.u8(..4) > 0);
                self.net.cuts.extend(others.flat_map(|other| [(node, other), (other, node)]));
                "isolation of the node"
            }
            14..16 => {
                self.brokers[id]
                    .process
                    .iter()
                    .for_each(|process| self.net.stall(process.session.watch, until_ms));
                "frozen metadata"
            }
            16 => {
                self.metadata.stop(&mut self.net);
                "loss of the metadata leader"
            }
            17 => {
                let index = self.net.random.usize(..self.coordinators.len());
                self.coordinators[index].kill(&mut self.net);
                "kill of a coordinator"
            }
            18 => {
                let index = self.net.random.usize(..self.members.len());
                let leaves = self.net.random.bool();
                self.members[index].restart(&mut self.net, leaves);
                "restart of a member"
            }
            19..21 => return self.operate(),
            21 => {
                self.metadata.elect_preferred_leaders(&mut self.net);
                return false;
            }
            22..24 if !self.brokers[id].has_snapshot() => {
                self.net.note(format_args!("taking a snapshot of broker {id}"));
                self.brokers[id].take_snapshot(&mut self.net);
                return false;
            }
            22..25 if self.brokers[id].has_snapshot() && self.may_destroy(id) => {
                // With the others down too, it may be the first to start.
                if self.net.random.bool() {
                    self.brokers.iter_mut().for_each(|broker| broker.kill(&mut self.net));
                }
                self.brokers[id].put_snapshot_back(&mut self.net);
                "snapshot put back"
            }
            25 if self.brokers.iter().all(|broker| broker.clock.error_ms() == 0) => {
                self.brokers[id].clock.set_error_ms(if self.net.happens(700) { JUMP_MS } else { -JUMP_MS });
                "jump of the clock"
            }
            // The broker reports its logs as damaged, and they are no longer counted on.
            27 if self.may_destroy(id) => {
                self.brokers[id].fails_next_sync = true;
                "failed sync"
            }
            26 => {
                self.brokers[id].fill_disk();
                "full disk"
            }
            _ => {
                self.repair(400);
                return false;
            }
        };
        self.net.note(format_args!("FAULT {what}: broker {id}, node {node:?}, other {other:?}"));
        self.repair(150);
        true
    }

    /// The damage is found by a read, or by recovery.
    fn flip_bit(&mut self, id: usize) -> &'static str {
        let broker = &mut self.brokers[id];
        let random = &mut self.net.random;
        let mut logs = broker.process.iter().flat_map(|process| process.store.logs()).collect::<Vec<_>>();
        logs.retain(|log| log.size_bytes() > 0);
        let Some(log) = random.choice(logs) else { return "nothing to damage" };
        self.checks.logs.before_damage(&log);
        let mut segments = broker.directory.disk.list(log.dir()).unwrap_or_default();
        segments.retain(|file| file.name.ends_with(".log") && file.size > Some(0));
        let Some(segment) = random.choice(segments) else { return "nothing to damage" };
        let position = random.u64(..segment.size.unwrap_or(1));
        let file = broker.directory.disk.open(&log.dir().join(segment.name)).expect("the segment opens");
        let bytes = file.read_at(0, segment.size.unwrap_or(0) as usize).expect("the segment is readable");
        let last = batches(&bytes)
            .flatten()
            .last()
            .filter(|last| last.header().next_offset() == log.log_end_offset());
        let last_start = last.map(|last| (bytes.len() - last.as_bytes().len()) as u64);
        let is_in_last_epoch = last_start
            .and_then(|start| position.checked_sub(start))
            .is_some_and(|at| LEADER_EPOCH_BYTES.contains(&at));
        let byte = file.read_at(position, 1).expect("the segment is readable")[0] ^ 1 << random.u8(..8);
        file.write_at(position, &mut [IoSlice::new(&[byte])]).expect("the segment is writable");
        if random.bool() {
            broker.kill(&mut self.net);
            if is_in_last_epoch {
                self.net.reach(Case::LastEpochDamaged);
            }
            return "flipped bit and kill";
        }
        read_all(&log, Offset::ZERO, Offset::MAX, |_, _| ());
        "flipped bit"
    }

    /// Deletes some records, or moves a partition.
    fn operate(&mut self) -> bool {
        let id = self.net.random.choice(self.checks.logs.partitions()).expect("there are partitions");
        let topic = self.metadata.image.topics[&id.topic].clone();
        let leader = topic.partitions[id.index as usize]
            .leader
            .and_then(|leader| self.brokers[leader.0 as usize].process.as_ref());
        if let Some(leader) =
            leader.filter(|_| !self.metadata.image.topic_config(&topic).compact && self.net.random.bool())
        {
            let end = leader.store.get(log_id(id)).map_or(0, |log| log.high_watermark().0);
            let before = (end - self.net.random.i64(0..10)).max(0);
            self.checks.logs.allow_deleting(id, Offset(before));
            let request = TrimRequest { partition: Some(id.into()), before_offset: Some(before) };
            if let Ok(Some(edit)) = leader.replicas.edit_before_trim(&request) {
                self.net.send(
                    Address::Broker(leader.replicas.id().0 as usize),
                    Address::Metadata,
                    Message::EditBucket(0, edit),
                );
            }
            let trimmed = leader.replicas.trim(request);
            self.net.note(format_args!("deleting records of {}-{}: {trimmed:?}", topic.name, id.index));
        } else {
            let mut replicas: Vec<_> = (0..self.brokers.len() as i32).collect();
            self.net.random.shuffle(&mut replicas);
            replicas.truncate(if topic.internal { 3 } else { self.replication_factor });
            let wanted = ReplicaMove { topic: topic.name.clone(), partition: id.index, replicas };
            self.metadata.move_replicas(&mut self.net, wanted);
        }
        false
    }

    /// Undoes each thing that is wrong, with a chance in thousandths.
    pub(crate) fn repair(&mut self, chance: u32) {
        let net = &mut self.net;
        if net.happens(chance) {
            net.cuts.clear();
        }
        if net.happens(2 * chance) {
            self.metadata.start(net);
        }
        for broker in &mut self.brokers {
            if broker.clock.error_ms() != 0 && net.happens(chance) {
                broker.clock.set_error_ms(0);
            }
            broker.fails_next_sync &= chance < 1000;
            if broker.has_full_disk && net.happens(chance) {
                broker.free_disk();
            }
        }
        for broker in self.brokers.iter_mut().filter(|broker| broker.process.is_none()) {
            if net.happens(chance) {
                net.note(format_args!("starting broker {}", broker.id));
                broker.start(net);
            }
        }
        for coordinator in &mut self.coordinators {
            if net.happens(chance) {
                coordinator.start(net);
            }
        }
    }
}
