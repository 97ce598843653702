//! Batch reads and writes, which this broker serves itself or relays whole. These name partitions by
//! id and refuse them one at a time, so each protocol asks the authorizer as it resolves them.

use anabranch_api::internal::{Inspected, Inspection, Role};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_broker::{Appender, Fetch, Reader, Usage, Wanted};
use anabranch_service::Caller;
use anabranch_service::security::{Operation, Resource};
use tonic::transport::Channel;

use super::Gateway;

impl Gateway {
    pub fn appender(&self, _: &Caller) -> Appender {
        self.broker.appender()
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
