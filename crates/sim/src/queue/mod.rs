//! A share group. `leader` is its part of a broker, `worker` a member, and `check` its guarantees.

mod check;
mod leader;
mod worker;

use std::sync::Arc;

use anabranch_api::Result;
use anabranch_api::internal::alter_request::Request;
use anabranch_api::v1::config_resource::{Cluster, Resource};
use anabranch_api::v1::{AlterConfigsRequest, ConfigResource};
use anabranch_cluster::{Image, PartitionId};
use anabranch_share::{Acknowledgement, AcquireLimits, AcquiredRecord};
use bytes::Bytes;

use self::check::Ledger;
pub(crate) use self::leader::Leaders;
use self::worker::Worker;
use crate::checks::Checks;
use crate::member::GROUP;
use crate::metadata::Metadata;
use crate::net::{Address, Message, Net, Outcome};

const WORKERS_PER_PARTITION: usize = 3;
const LOCK_MS: u64 = 1500;

#[derive(Clone, Debug)]
pub(crate) struct ShareFetch {
    partition: PartitionId,
    member: Arc<str>,
    acknowledgements: Vec<Acknowledgement>,
    limits: AcquireLimits,
}

#[derive(Clone, Debug)]
pub(crate) struct ShareFetched {
    acknowledged: Result<()>,
    batches: Bytes,
    records: Vec<AcquiredRecord>,
    /// The load of the share-partition that granted the locks, and when.
    writer_id: u64,
    granted_ms: u64,
}

/// The group's members, and its dead-letter topic.
#[derive(Debug)]
pub(crate) struct Queue {
    workers: Vec<Worker>,
    ledger: Ledger,
}

/// It is in the one shard that is simulated.
fn group(image: &Image) -> String {
    let names = (0..).map(|number| format!("queue-{number}"));
    let mut in_shard = names.filter(|name| image.shard_of_group(name) == image.shard_of_group(GROUP));
    in_shard.next().expect("the names have no end")
}

impl Queue {
    pub(crate) fn create(net: &mut Net, metadata: &mut Metadata, partitions: &[PartitionId]) -> Self {
        let random = &mut net.random;
        let isolation = if random.bool() { "read_committed" } else { "read_uncommitted" };
        let set = [
            ("group.share.order", if random.u8(..4) > 0 { "key" } else { "none" }),
            ("group.share.isolation.level", isolation),
            ("group.share.auto.offset.reset", "earliest"),
            ("group.share.record.lock.duration.ms", &LOCK_MS.to_string()),
            ("group.share.retry.backoff.ms", if random.bool() { "200" } else { "0" }),
            ("group.share.partition.max.waiting.records", "100"),
            ("group.errors.deadletterqueue.topic.name", "dlq.queue"),
        ];
        let request = AlterConfigsRequest {
            resource: Some(ConfigResource { resource: Some(Resource::Cluster(Cluster {})) }),
            set: set.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
            ..Default::default()
        };
        assert_eq!(metadata.alter(net, Request::AlterConfigs(request)), Some(Ok(())));
        let group = group(&metadata.image);
        let assigned = partitions.iter().flat_map(|partition| [*partition; WORKERS_PER_PARTITION]);
        let workers =
            assigned.enumerate().map(|(index, partition)| Worker::new(net, index, &group, partition));
        Self { workers: workers.collect(), ledger: Ledger::new(&metadata.image, &group, partitions) }
    }

    pub(crate) fn handle(
        &mut self,
        net: &mut Net,
        image: &Image,
        checks: &Checks,
        (from, to): (Address, Address),
        message: Message,
    ) {
        match (to, message) {
            (Address::Worker(index), message) => {
                self.workers[index].handle(net, image, checks, &mut self.ledger, message)
            }
            (_, Message::DeadLetters(call, partition, offsets)) => {
                self.ledger.note_dead_letters(net, partition, &offsets);
                net.send(to, from, Message::Done(call, Ok(Outcome::Nothing)));
            }
            (_, other) => unreachable!("the dead-letter topic got {other:?}"),
        }
    }

    /// Whether every record is acknowledged or dead-lettered.
    pub(crate) fn is_done(&self, checks: &Checks) -> bool {
        self.ledger.is_finished(checks)
    }

    pub(crate) fn stop(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.works = false);
    }

    pub(crate) fn finished_records(&self) -> u64 {
        self.ledger.finished_records()
    }
}
