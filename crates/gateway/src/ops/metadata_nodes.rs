//! Asking the metadata nodes how far they are, which shows whether this broker is up to date.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::metadata_service_client::MetadataServiceClient;
use anabranch_api::internal::{DescribeNodeRequest, DescribeNodeResponse};
use futures_util::future::join_all;
use tokio::time::timeout;

use super::Gateway;

const PATIENCE: Duration = Duration::from_secs(2);

/// What the metadata nodes said, each with the address at which it was asked.
pub(super) type Answers = BTreeMap<i32, (String, DescribeNodeResponse)>;

pub(super) struct MetadataSurvey {
    pub(super) answers: Answers,
    /// Every node that an answer names, with its address.
    pub(super) peers: BTreeMap<i32, String>,
    /// The version of the leader's image, if a leader answered.
    pub(super) latest: Option<u64>,
}

impl Gateway {
    /// Waits until this broker has acted on all that the metadata's leader has now, and says whether it got there.
    pub(crate) async fn catch_up(&self) -> bool {
        let Some(latest) = self.survey_metadata().await.latest else { return false };
        self.reaches_version(latest).await
    }

    pub(super) async fn reaches_version(&self, version: u64) -> bool {
        timeout(PATIENCE, self.broker.image_at(version)).await.is_ok_and(|image| image.is_ok())
    }

    pub(super) async fn survey_metadata(&self) -> MetadataSurvey {
        let mut answers = self.ask_metadata_nodes(self.metadata_addresses.iter()).await;
        let peers: BTreeMap<_, _> = answers.values().flat_map(|(_, answer)| answer.peers.clone()).collect();
        let unasked = peers
            .iter()
            .filter(|(id, address)| !answers.contains_key(id) && !self.metadata_addresses.contains(address));
        let unasked: Vec<_> = unasked.map(|(_, address)| address.clone()).collect();
        answers.extend(self.ask_metadata_nodes(unasked.iter()).await);
        let latest =
            answers.values().filter(|(_, answer)| answer.leads).map(|(_, answer)| answer.image_version).max();
        MetadataSurvey { answers, peers, latest }
    }

    async fn ask_metadata_nodes(&self, addresses: std::slice::Iter<'_, String>) -> Answers {
        let answers = join_all(addresses.map(|address| self.ask_metadata_node(address))).await;
        answers.into_iter().flatten().map(|(address, answer)| (answer.id, (address, answer))).collect()
    }

    async fn ask_metadata_node(&self, address: &str) -> Option<(String, DescribeNodeResponse)> {
        let mut stub = MetadataServiceClient::new(self.peers.channel(address).ok()?);
        let answer = timeout(PATIENCE, stub.describe_node(DescribeNodeRequest {})).await.ok()?.ok()?;
        Some((address.to_owned(), answer.into_inner()))
    }
}
