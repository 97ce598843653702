//! A member of the share group, which fetches from one partition and does every thing with its records.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::{ShareHeartbeatRequest, TopicNames};
use anabranch_cluster::{Image, PartitionId};
use anabranch_share::AcknowledgeType::{Accept, Reject, Release, Renew};
use anabranch_share::{Acknowledgement, AcquireLimits};

use super::ShareFetch;
use super::check::Ledger;
use crate::checks::Checks;
use crate::net::{Address, Call, Message, Net, coordinator_of, leader_of};

#[derive(Debug)]
pub(super) struct Worker {
    address: Address,
    group: String,
    id: String,
    partition: PartitionId,
    leader: Option<Address>,
    holds: BTreeSet<i64>,
    /// The fetches that have no answer: when each was sent, and what it accepts.
    sent: BTreeMap<Call, (u64, Vec<i64>)>,
    pub(super) works: bool,
}

impl Worker {
    pub(super) fn new(net: &mut Net, index: usize, group: &str, partition: PartitionId) -> Self {
        let address = Address::Worker(index);
        net.remind(address, 0, Message::Tick);
        Self {
            address,
            group: group.to_owned(),
            id: format!("worker-{index}"),
            partition,
            leader: None,
            holds: BTreeSet::new(),
            sent: BTreeMap::new(),
            works: true,
        }
    }

    pub(super) fn handle(
        &mut self,
        net: &mut Net,
        image: &Image,
        checks: &Checks,
        ledger: &mut Ledger,
        message: Message,
    ) {
        match message {
            Message::Tick if self.works => self.tick(net, image, ledger),
            Message::Tick => {}
            Message::ShareFetched(call, fetched) => {
                let Some((sent_ms, accepted)) = self.sent.remove(&call) else { return };
                ledger.check_delivery(checks, self.partition, sent_ms, net.now_ms, &fetched);
                if fetched.acknowledged.is_ok() {
                    ledger.note_accepted(self.partition, &accepted, net.now_ms);
                }
                self.holds.extend(fetched.records.iter().map(|record| record.offset));
            }
            other => unreachable!("a worker got {other:?}"),
        }
    }

    fn tick(&mut self, net: &mut Net, image: &Image, ledger: &mut Ledger) {
        // Now and then it outlasts its locks.
        let after_ms = if net.happens(30) { 2500 } else { net.random.u64(1..500) };
        net.remind(self.address, after_ms, Message::Tick);
        // It is slow to hear of a new leader, and goes on with the old one meanwhile.
        if self.leader.is_none() || net.happens(200) {
            self.leader = leader_of(image, self.partition).or(self.leader);
            self.join(net, image);
        }
        let Some(leader) = self.leader else { return };
        let mut acknowledgements = Vec::new();
        for offset in std::mem::take(&mut self.holds) {
            let kind = match net.random.u8(..20) {
                0 => Reject,
                1..3 => Renew,
                3..7 => Release,
                // Some records always fail.
                _ if offset % 37 == 0 => Release,
                _ => Accept,
            };
            if kind == Renew {
                self.holds.insert(offset);
            }
            ledger.note_sent(self.partition, offset, kind);
            acknowledgements.push(Acknowledgement { offsets: offset..=offset, kind });
        }
        let accepted =
            acknowledgements.iter().filter(|one| one.kind == Accept).map(|one| *one.offsets.start());
        let call = net.unique();
        self.sent.insert(call, (net.now_ms, accepted.collect()));
        let limits = AcquireLimits {
            max_records: net.random.usize(1..8),
            is_record_limit: net.random.bool(),
            max_bytes: net.random.usize(..2000),
            is_first: true,
        };
        let fetch = ShareFetch {
            partition: self.partition,
            member: self.id.as_str().into(),
            acknowledgements,
            limits,
        };
        net.send(self.address, leader, Message::ShareFetch(call, fetch));
    }

    fn join(&self, net: &mut Net, image: &Image) {
        let Some(coordinator) = coordinator_of(image, image.shard_of_group(&self.group)) else { return };
        let request = ShareHeartbeatRequest {
            group: self.group.clone(),
            member_id: self.id.clone(),
            topics: Some(TopicNames { names: vec![image.topics[&self.partition.topic].name.clone()] }),
            ..Default::default()
        };
        net.send(self.address, coordinator, Message::ShareHeartbeat(request));
    }
}
