//! The cluster's nodes and health, from this broker's image and from each metadata node that answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch_api::internal::metadata_service_client::MetadataServiceClient;
use anabranch_api::internal::{DescribeNodeRequest, DescribeNodeResponse, Node};
use anabranch_api::v1::{self, MetadataNodeState as State};
use anabranch_api::{NodeId, Result};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image};
use futures_util::future::join_all;
use tokio::time::timeout;

use super::ailing::{self, Ailing};
use super::{Gateway, Network};

const TIMEOUT: Duration = Duration::from_secs(2);
/// A follower hears of a commit a moment after its leader, so a few deltas are no lag.
const MAX_FOLLOWER_LAG_DELTAS: u64 = 16;

/// What the metadata nodes said, each with the address at which it was asked.
type Answers = BTreeMap<i32, (String, DescribeNodeResponse)>;

/// The metadata service, as its nodes describe themselves.
#[derive(Debug)]
pub struct Quorum {
    pub answers: Answers,
    /// The addresses of the nodes that those know of, whether they answered or not.
    peers: BTreeMap<i32, String>,
    /// Nodes that answered, and are outside the quorum.
    non_members: Answers,
}

impl Quorum {
    /// Every node's address, by id.
    pub fn addresses(&self) -> BTreeMap<i32, &str> {
        let answered = self.answers.iter().map(|(id, (address, _))| (id, address));
        self.peers.iter().chain(answered).map(|(id, address)| (*id, address.as_str())).collect()
    }
}

impl Gateway {
    pub(crate) async fn describe_status(
        &self,
        caller: &Caller,
        network: &Network,
        skipped_partitions: Option<u32>,
    ) -> Result<v1::DescribeStatusResponse> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        let Quorum { answers, peers, non_members } = self.ask_quorum().await;

        // A view from before a restart would call the cluster healthy, and let the next node be stopped.
        let latest =
            answers.values().filter(|(_, answer)| answer.leads).map(|(_, answer)| answer.image_version).max();
        let is_current = timeout(TIMEOUT, self.broker.image_at(latest.unwrap_or(0))).await.is_ok();
        let image = self.broker.image();
        let mut status = status_from_image(&image, network, skipped_partitions);
        status.broker_id = self.broker.id().0;
        status.metadata_nodes = metadata_nodes(&answers, peers, latest.unwrap_or(0));
        status.metadata_nodes.extend(non_members.values().map(|answer| answered(answer, State::NonMember)));
        status.metadata_nodes.sort_by_key(|node| node.id);
        if answers.is_empty() {
            let addresses = self.metadata.addresses();
            status.metadata_nodes.extend(addresses.into_iter().map(|address| unreachable(None, address)));
        }
        if latest.is_none() {
            let id = status.broker_id;
            status
                .problems
                .push(format!("the metadata service has no leader, so this is what broker {id} last heard"));
        } else if !is_current {
            status.problems.push(format!("broker {} is behind the metadata service", status.broker_id));
        }
        status.problems.extend(problems(&status));
        self.describe_bucket(&image, &mut status).await;
        for (_, answer) in answers.into_values() {
            status.problems.extend(answer.node_problems);
            status.automatic_moves.extend(answer.automatic_moves);
        }
        status.healthy = status.problems.is_empty();
        Ok(status)
    }

    pub async fn describe_quorum(&self, caller: &Caller) -> Result<Quorum> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        Ok(self.ask_quorum().await)
    }

    async fn ask_quorum(&self) -> Quorum {
        let addresses = self.metadata.addresses();
        let mut answers = self.ask_metadata_nodes(addresses.iter()).await;
        let mut peers: BTreeMap<_, _> =
            answers.values().flat_map(|(_, answer)| answer.peers.clone()).collect();
        let unasked =
            peers.iter().filter(|(id, address)| !answers.contains_key(id) && !addresses.contains(address));
        let unasked: Vec<_> = unasked.map(|(_, address)| address.clone()).collect();
        answers.extend(self.ask_metadata_nodes(unasked.iter()).await);

        // A node that was removed, or has yet to be added, has another idea of the quorum.
        let nodes = answers.values().map(|(_, answer)| answer);
        let best_informed = nodes.max_by_key(|node| (node.leads, node.term, node.logged_entries));
        let members: BTreeSet<_> = best_informed.into_iter().flat_map(members).collect();
        peers.retain(|id, _| members.contains(id));
        let (answers, non_members) = answers.into_iter().partition(|(id, _)| members.contains(id));
        Quorum { answers, peers, non_members }
    }

    async fn ask_metadata_nodes(&self, addresses: std::slice::Iter<'_, String>) -> Answers {
        let answers = join_all(addresses.map(|address| self.ask_metadata_node(address))).await;
        answers.into_iter().flatten().map(|(address, answer)| (answer.id, (address, answer))).collect()
    }

    async fn ask_metadata_node(&self, address: &str) -> Option<(String, DescribeNodeResponse)> {
        let mut stub = MetadataServiceClient::new(self.peers.channel(address).ok()?);
        let answer = timeout(TIMEOUT, stub.describe_node(DescribeNodeRequest {})).await.ok()?.ok()?;
        Some((address.to_owned(), answer.into_inner()))
    }
}

fn members(node: &DescribeNodeResponse) -> impl Iterator<Item = i32> {
    node.peers.keys().copied().chain([node.id]).filter(|id| !node.non_members.contains(id))
}

fn answered((address, answer): &(String, DescribeNodeResponse), state: State) -> v1::MetadataNodeStatus {
    v1::MetadataNodeStatus {
        id: Some(answer.id),
        internal_address: address.clone(),
        state: state.into(),
        versions: answer.versions,
    }
}

fn unreachable(id: Option<i32>, internal_address: String) -> v1::MetadataNodeStatus {
    v1::MetadataNodeStatus { id, internal_address, state: State::Unreachable.into(), versions: None }
}

fn metadata_nodes(
    answers: &Answers,
    peers: BTreeMap<i32, String>,
    latest: u64,
) -> Vec<v1::MetadataNodeStatus> {
    let mut nodes: BTreeMap<_, _> =
        peers.into_iter().map(|(id, address)| (id, unreachable(Some(id), address))).collect();
    for (id, node @ (_, answer)) in answers {
        let state = if answer.leads {
            State::Leader
        } else if answer.empty {
            State::Empty
        } else if !answer.votes || answer.image_version + MAX_FOLLOWER_LAG_DELTAS < latest {
            State::CatchingUp
        } else {
            State::Follower
        };
        nodes.insert(*id, answered(node, state));
    }
    nodes.into_values().collect()
}

fn versions(node: &Node) -> Option<v1::VersionRange> {
    node.details
        .as_ref()
        .map(|details| v1::VersionRange { min: details.min_version, max: details.max_version })
}

/// All that the image shows.
fn status_from_image(
    image: &Image,
    network: &Network,
    skipped_partitions: Option<u32>,
) -> v1::DescribeStatusResponse {
    let broker = |node: &Node| v1::BrokerStatus {
        id: node.id,
        address: node.details.as_ref().and_then(|details| network.address_of(details)).unwrap_or_default(),
        rack: node.details.as_ref().map(|details| details.rack.clone()).unwrap_or_default(),
        live: node.live,
        draining: node.draining,
        versions: versions(node),
        ..Default::default()
    };
    let coordinator = |node: &Node| v1::CoordinatorStatus {
        id: node.id,
        internal_address: node
            .details
            .as_ref()
            .map(|details| details.internal_address.clone())
            .unwrap_or_default(),
        versions: versions(node),
        shards: image.shards.values().filter(|shard| shard.coordinator == Some(NodeId(node.id))).count()
            as i32,
    };
    let mut brokers: BTreeMap<_, _> = image.brokers.iter().map(|(id, node)| (*id, broker(node))).collect();
    let mut partitions = 0;
    let mut moving_partitions = 0;
    let mut ailing = Vec::new();
    for topic in image.topic_ids.values().map(|id| &image.topics[id]) {
        let configured = image.topic_config(topic).min_insync_replicas;
        for (index, partition) in topic.indexed() {
            partitions += 1;
            moving_partitions += i32::from(partition.is_moving() && !image.is_restoring());
            for (place, id) in partition.replicas.iter().enumerate() {
                let Some(broker) = brokers.get_mut(id) else { continue };
                broker.replicas += 1;
                broker.leaderships += i32::from(partition.leader == Some(*id));
                broker.preferred_leaderships += i32::from(place == 0);
                broker.leaving_replicas += i32::from(partition.removing_replicas.contains(id));
            }
            ailing.extend(Ailing::check(topic, index, partition, configured));
        }
    }
    let [offline, below_minimum, under_replicated] = ailing::list(image, ailing, skipped_partitions);
    v1::DescribeStatusResponse {
        cluster_id: image.cluster_id().to_owned(),
        cluster_version: image.cluster_version(),
        brokers: brokers.into_values().collect(),
        coordinators: image.coordinators.values().map(|node| coordinator(node)).collect(),
        partitions,
        offline: Some(offline),
        below_minimum: Some(below_minimum),
        under_replicated: Some(under_replicated),
        moving_partitions,
        restoring: image.is_restoring(),
        ..Default::default()
    }
}

fn problems(status: &v1::DescribeStatusResponse) -> Vec<String> {
    let mut problems = Vec::new();
    if status.restoring {
        let advice = "once every broker has started, run `anabranch cluster finish-restore`";
        problems.push(format!("the cluster is being restored; {advice}"));
    }
    for node in &status.metadata_nodes {
        let name = node.id.map_or_else(|| format!("at {}", node.internal_address), |id| id.to_string());
        let fault = match node.state() {
            State::Unreachable => "cannot be reached".to_owned(),
            State::CatchingUp => "is catching up".to_owned(),
            State::Empty => {
                format!("is empty; if it lost its disk, run `anabranch cluster replace-metadata {name}`")
            }
            State::Leader | State::Follower | State::NonMember | State::Unspecified => continue,
        };
        problems.push(format!("metadata node {name} {fault}"));
    }
    let is_missed = |broker: &&v1::BrokerStatus| !broker.live && (!broker.draining || broker.replicas > 0);
    problems.extend(
        status.brokers.iter().filter(is_missed).map(|broker| format!("broker {} is down", broker.id)),
    );
    if status.coordinators.is_empty() {
        problems.push("no coordinator is running".to_owned());
    }
    if status.partitions == 0 {
        problems.push("fewer brokers have registered than --min-brokers asks for".to_owned());
    }
    for (ailing, state) in [
        (&status.offline, "offline"),
        (&status.below_minimum, "below min.insync.replicas"),
        (&status.under_replicated, "under-replicated"),
    ] {
        match ailing.as_ref().map_or(0, |ailing| ailing.count) {
            0 => {}
            1 => problems.push(format!("1 partition is {state}")),
            count => problems.push(format!("{count} partitions are {state}")),
        }
    }
    problems
}
