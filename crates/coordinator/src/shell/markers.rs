//! Brings a decided transaction's marker to its partitions and groups, for as long as that takes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::coordinator_service_client::CoordinatorServiceClient;
use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::internal::{PartitionKey, SettleOffsetsRequest, TransactionMarker, WriteMarkersRequest};
use anabranch_api::{Error, Result};
use anabranch_cluster::{Image, PartitionId};
use anabranch_server::Peers;
use anabranch_transport::{Backoff, sized};
use futures_util::future::{join, join_all};
use tokio::sync::watch;
use tokio::time::Instant;

use super::log::{ShardLog, call_while};
use crate::transactions::Delivery;

/// Failures are logged once they have held a transaction up for this long, which a failover does not.
const QUIET_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(super) struct MarkerSender {
    images: watch::Receiver<Arc<Image>>,
    peers: Peers,
    epoch: i32,
}

/// Where a partition's leader is, or `None` if its topic was deleted.
fn leader_of(image: &Image, partition: PartitionId) -> Option<Result<&str>> {
    Some(image.leader_of(image.topics.get(&partition.topic)?, partition.index).map(|(_, address)| address))
}

fn coordinator_of<'a>(image: &'a Image, group: &str) -> Result<&'a str> {
    Ok(image.coordinator_of(image.shard_of_group(group)?)?.1)
}

impl MarkerSender {
    pub(super) fn new(log: &ShardLog) -> Self {
        Self { images: log.images.clone(), peers: log.peers.clone(), epoch: log.epoch }
    }

    pub(super) async fn deliver(&self, delivery: &Delivery) {
        let marker = TransactionMarker { coordinator_epoch: self.epoch, ..delivery.marker };
        let mut partitions: Vec<_> = delivery.partitions.iter().flat_map(PartitionId::try_from).collect();
        let mut groups = Vec::from_iter(&delivery.groups);
        let mut backoff = Backoff::default();
        let mut warn_at = Some(Instant::now() + QUIET_TIME);
        loop {
            let group_calls = groups.iter().map(async |group| {
                self.send_to_group(marker, group).await.err().map(|error| (*group, error))
            });
            let (failed_partitions, failed_groups) =
                join(self.send_to_partitions(marker, &partitions), join_all(group_calls)).await;
            let failed_groups: Vec<_> = failed_groups.into_iter().flatten().collect();
            let Some(error) = failed_partitions
                .first()
                .map(|(_, error)| error)
                .or(failed_groups.first().map(|(_, error)| error))
            else {
                return;
            };
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                tracing::warn!(
                    transactional_id = &*delivery.transactional_id,
                    "a transaction cannot end yet: {error}"
                );
            }
            partitions = failed_partitions.into_iter().map(|(partition, _)| partition).collect();
            groups = failed_groups.into_iter().map(|(group, _)| group).collect();
            backoff.wait().await;
        }
    }

    /// One call to each leader, all at once. Returns the partitions that may lack the marker.
    async fn send_to_partitions(
        &self,
        marker: TransactionMarker,
        partitions: &[PartitionId],
    ) -> Vec<(PartitionId, Error)> {
        let image = self.images.borrow().clone();
        let mut failed = Vec::new();
        let mut by_leader = BTreeMap::<&str, Vec<PartitionId>>::new();
        for &partition in partitions {
            match leader_of(&image, partition) {
                Some(Ok(address)) => by_leader.entry(address).or_default().push(partition),
                Some(Err(error)) => failed.push((partition, error)),
                None => {}
            }
        }
        let answers =
            join_all(by_leader.iter().map(|(address, led)| self.send_to_leader(address, marker, led))).await;
        for (led, answer) in by_leader.values().zip(answers) {
            failed.extend(led.iter().zip(0..).filter_map(|(partition, place)| match &answer {
                Ok(failed) => Some((*partition, failed.get(&place)?.clone())),
                Err(error) => Some((*partition, error.clone())),
            }));
        }
        failed
    }

    async fn send_to_leader(
        &self,
        address: &str,
        marker: TransactionMarker,
        led: &[PartitionId],
    ) -> Result<BTreeMap<u32, Error>> {
        let partitions = led.iter().copied().map(PartitionKey::from).collect();
        let request = WriteMarkersRequest { marker: Some(marker), partitions };
        let mut stub = sized!(PartitionServiceClient::new(self.peers.channel(address)?));
        let leads =
            |image: &Image| led.iter().all(|partition| leader_of(image, *partition) == Some(Ok(address)));
        let response = call_while(self.images.clone(), address, leads, stub.write_markers(request)).await?;
        Ok(response.failed.into_iter().map(|(place, error)| (place, error.into())).collect())
    }

    async fn send_to_group(&self, marker: TransactionMarker, group: &str) -> Result<()> {
        let image = self.images.borrow().clone();
        let address = coordinator_of(&image, group)?;
        let mut stub = sized!(CoordinatorServiceClient::new(self.peers.channel(address)?));
        let call =
            stub.settle_offsets(SettleOffsetsRequest { group: group.to_owned(), marker: Some(marker) });
        let coordinates = |image: &Image| coordinator_of(image, group) == Ok(address);
        call_while(self.images.clone(), address, coordinates, call).await.map(drop)
    }
}
