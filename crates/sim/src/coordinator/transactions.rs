//! The shard of transactional ids, and the markers that it sends until each is acknowledged.

use std::collections::BTreeMap;

use anabranch_api::Result;
use anabranch_api::internal::{PartitionKey, SettleOffsetsRequest, TransactionMarker, WriteMarkersRequest};
use anabranch_cluster::{Image, PartitionId};
use anabranch_coordinator::machine::{self, Delivery, Record, TransactionReplay};
use anabranch_record::Offset;

use super::load::{Place, Served};
use crate::net::{Call, Message, Outcome, coordinator_of, leader_of};
use crate::transactor::IDS;

#[derive(Debug)]
pub(super) struct Transactions {
    shard: machine::Transactions,
    held: Vec<Delivery>,
    /// Each with the places that have yet to acknowledge its marker.
    deliveries: Vec<(Delivery, BTreeMap<Call, Destination>)>,
}

#[derive(Debug)]
enum Destination {
    Partition(PartitionKey),
    Group(String),
}

fn send(at: &mut Place<'_>, marker: TransactionMarker, awaited: &BTreeMap<Call, Destination>) {
    let image = &at.session.image;
    let marker = Some(TransactionMarker { coordinator_epoch: at.epoch, ..marker });
    for (&call, destination) in awaited {
        let (to, message) = match destination {
            Destination::Partition(key) => {
                let partition = PartitionId::try_from(Some(key.clone())).expect("the partition was checked");
                (
                    leader_of(image, partition),
                    Message::Mark(call, WriteMarkersRequest { marker, partitions: vec![key.clone()] }),
                )
            }
            Destination::Group(group) => {
                let request = SettleOffsetsRequest { group: group.clone(), marker };
                (coordinator_of(image, image.shard_of_group(group)), Message::CompleteOffsets(call, request))
            }
        };
        to.into_iter().for_each(|to| at.net.send(at.address, to, message.clone()));
    }
}

impl Served for Transactions {
    type Replay = TransactionReplay;

    fn shard(image: &Image) -> Result<PartitionId> {
        image.shard_of_transaction(IDS[0])
    }

    fn start(replay: TransactionReplay, at: &Place<'_>) -> Self {
        Self {
            shard: replay.finish(at.session.image.clone(), at.time()),
            held: Vec::new(),
            deliveries: Vec::new(),
        }
    }

    fn tick(&mut self, at: &mut Place<'_>) {
        self.shard.tick(at.time());
        self.deliveries.iter().for_each(|(delivery, awaited)| send(at, delivery.marker, awaited));
    }

    fn handle(&mut self, at: &mut Place<'_>, message: &Message) -> Option<(Call, Result<Outcome>)> {
        let now = at.time();
        let identity = |given: Option<_>| Outcome::Identity(given.unwrap_or_default());
        match message {
            Message::Init(call, request) => {
                Some((*call, self.shard.init(request, now).map(|it| identity(it.producer))))
            }
            Message::AddPartitions(call, request) => {
                Some((*call, self.shard.add_partitions(request, now).map(|it| Outcome::Number(it.number))))
            }
            Message::End(call, request) => {
                Some((*call, self.shard.end(request, now).map(|it| identity(it.producer))))
            }
            Message::Done(call, Ok(_)) => {
                self.deliveries.iter_mut().for_each(|(_, awaited)| _ = awaited.remove(call));
                for (delivery, _) in self.deliveries.extract_if(.., |(_, awaited)| awaited.is_empty()) {
                    self.shard.delivered(&delivery, now);
                }
                None
            }
            _ => None,
        }
    }

    fn take_records(&mut self, at: &Place<'_>) -> Vec<Record> {
        self.shard.set_image(at.session.image.clone(), at.time());
        self.shard.take_records()
    }

    fn hold(&mut self) {
        self.held = self.shard.take_deliveries();
    }

    fn release(&mut self, at: &mut Place<'_>, _: Offset) {
        for delivery in std::mem::take(&mut self.held) {
            let partitions = delivery.partitions.iter().map(|one| {
                Destination::Partition(PartitionKey {
                    topic_id: one.topic_id.clone(),
                    partition: one.partition,
                })
            });
            let destinations = partitions.chain(delivery.groups.iter().cloned().map(Destination::Group));
            let awaited = destinations.map(|destination| (at.net.unique(), destination)).collect();
            send(at, delivery.marker, &awaited);
            self.deliveries.push((delivery, awaited));
        }
    }
}
