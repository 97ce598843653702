//! Producer ids. The broker keeps some in hand, so that new producers can start while the metadata service is away.

use std::collections::VecDeque;
use std::sync::Arc;

use anabranch_api::internal::AllocateProducerIdsRequest;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Caller;
use anabranch_cluster::security::Resource;
use anabranch_record::ProducerId;
use anabranch_transport::Backoff;
use tokio::sync::watch;

use super::{Gateway, METADATA_TIMEOUT};

const IN_HAND: usize = 1000;

#[derive(Debug, Default)]
pub(super) struct ProducerIds(watch::Sender<VecDeque<i64>>);

impl Gateway {
    pub async fn init_producer(&self, caller: &Caller) -> Result<ProducerId> {
        if !self.broker.image().allows_some_write(caller) {
            let message = format!("{} lacks Write on every topic; see `anabranch acls`", caller.principal);
            let denial = Error::new(ErrorCode::ClusterNotAuthorized, message);
            return Err(self.admission.audit_trail.note_denial(caller, Resource::Cluster, denial));
        }
        self.take_producer_id().await
    }

    pub(super) async fn take_producer_id(&self) -> Result<ProducerId> {
        let ids = &self.producer_ids.0;
        let mut taken = None;
        let take = async {
            while taken.is_none() {
                let _ = ids.subscribe().wait_for(|ids| !ids.is_empty()).await.is_ok();
                let image = self.broker.image();
                let min_id = image.cluster.as_ref().map_or(0, |cluster| cluster.min_producer_id);
                ids.send_modify(|ids| {
                    while ids.pop_front_if(|id| *id < min_id).is_some() {}
                    taken = ids.pop_front();
                });
            }
        };
        let _ = tokio::time::timeout(METADATA_TIMEOUT, take).await;
        let message = "this broker has run out of producer ids, and the metadata service gives it no more";
        taken.map(ProducerId).ok_or_else(|| Error::new(ErrorCode::Unavailable, message))
    }

    /// Runs for good.
    pub async fn keep_producer_ids(self: Arc<Self>) -> Result<()> {
        let ids = &self.producer_ids.0;
        let mut backoff = Backoff::default();
        loop {
            let _ = ids.subscribe().wait_for(|ids| ids.len() < IN_HAND / 2).await.is_ok();
            let request = &AllocateProducerIdsRequest { seen: Some(self.broker.membership().position()) };
            match self
                .metadata
                .call(METADATA_TIMEOUT, |mut stub| async move {
                    stub.allocate_producer_ids(request.clone()).await
                })
                .await
            {
                Ok(block) => {
                    // Otherwise nobody might notice a metadata service that went back, and gave the block out again.
                    self.broker.membership().stored(block.version).await;
                    ids.send_modify(|ids| ids.extend(block.first..block.first + block.count));
                }
                Err(_) => backoff.wait().await,
            }
        }
    }
}
