//! Batch reads and writes, which this broker serves itself or relays whole. These name partitions by
//! id and refuse them one at a time, so each protocol asks the authorizer as it resolves them.

use anabranch_api::internal::{Inspected, Inspection, Role};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_broker::{Appender, Fetch, Reader, Usage, Wanted};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, PartitionId};
use tonic::transport::Channel;

use super::Gateway;

impl Gateway {
    pub fn appender(&self, _: &Caller) -> Appender {
        self.broker.appender()
    }

    /// Reports a batch that a protocol refused by itself, so that its producer's next batch cannot overtake it.
    pub fn note_refused(&self, partition: PartitionId, batch: &[u8], is_retriable: bool) {
        self.broker.note_refused(partition, batch, is_retriable);
    }

    /// The same, for a batch that was refused because no topic had this name.
    pub fn note_refused_for_unknown_topic(&self, topic: &str, index: i32, batch: &[u8]) {
        self.broker.note_refused_for_unknown_topic(topic, index, batch);
    }

    pub(crate) fn reader(&self, _: &Caller) -> Reader {
        self.broker.reader()
    }

    pub fn fetch(&self, _: &Caller, wanted: impl IntoIterator<Item = Wanted>, max_bytes: usize) -> Fetch {
        self.broker.fetch(wanted, max_bytes)
    }

    /// Asks about partitions that this broker leads.
    pub async fn inspect(&self, _: &Caller, inspections: Vec<Inspection>) -> Result<Vec<Inspected>> {
        self.broker.inspect(inspections).await
    }

    pub async fn disk_usage(&self, caller: &Caller) -> Result<Usage> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        self.broker.usage().await
    }

    /// The connection on which to relay a stream that is meant for `broker`, or `None` if that is us.
    pub(crate) fn relay_to(&self, broker: NodeId) -> Result<Option<Channel>> {
        if broker == self.broker.id() {
            return Ok(None);
        }
        let image = self.broker.image();
        let down = || Error::new(ErrorCode::LeaderNotAvailable, format!("broker {broker} is down"));
        self.bulk_peers
            .channel(&image.live_node(Role::Broker, broker).ok_or_else(down)?.internal_address)
            .map(Some)
    }
}
