//! Calls to the metadata service, which find its leader.

use std::time::Duration;

use anabranch_api::internal::DescribeNodeRequest;
use anabranch_api::internal::metadata_service_client::MetadataServiceClient;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_transport::{Backoff, sized};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::Peers;
use crate::metadata_nodes::MetadataNodes;

/// One connection to each metadata node. Clones share them.
#[derive(Clone, Debug)]
pub struct MetadataClient {
    channels: Peers,
    pub(crate) nodes: watch::Sender<MetadataNodes>,
    /// The address of the node that answered last.
    leader: watch::Sender<String>,
}

impl MetadataClient {
    pub fn new(addresses: &[String]) -> Result<Self> {
        let Some(first) = addresses.first() else {
            return Err(Error::new(ErrorCode::InvalidRequest, "--metadata needs at least one address"));
        };
        let nodes = watch::Sender::new(MetadataNodes::new(addresses));
        Self { channels: Peers::default(), nodes, leader: watch::Sender::new(first.clone()) }
            .with_new_connections()
    }

    /// A client with connections of its own, which shares what this one learns of the quorum and its leader.
    pub fn with_new_connections(&self) -> Result<Self> {
        let channels = Peers::default();
        for address in self.addresses() {
            channels.channel(&address)?;
        }
        Ok(Self { channels, ..self.clone() })
    }

    /// Every address at which there may be a metadata node.
    pub fn addresses(&self) -> Vec<String> {
        self.nodes.borrow().addresses()
    }

    /// Resolves once a call is answered by another node than the last one was.
    pub(crate) async fn leader_changed(&self) {
        let _ = self.leader.subscribe().changed().await;
    }

    /// Tries each node in turn, from the last known leader, giving each `time_limit`. Where all fail, an
    /// answer from a node is preferred to the news that another cannot be reached.
    pub async fn call_once<T, F>(
        &self,
        time_limit: Duration,
        call: impl Fn(MetadataServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut addresses = self.addresses();
        let leader = self.leader.borrow().clone();
        match addresses.iter().position(|address| *address == leader) {
            Some(index) => addresses.rotate_left(index),
            None => addresses.insert(0, leader),
        }
        let known = addresses.len();
        let mut failure: Option<Error> = None;
        let mut follower = None;
        let mut tried = 0;
        while let Some(address) = addresses.get(tried).cloned() {
            let error = match self.call_at(&address, time_limit, &call).await {
                Ok(response) => {
                    self.leader
                        .send_if_modified(|leader| std::mem::replace(leader, address.clone()) != address);
                    return Ok(response);
                }
                Err(error) if finds_no_leader(&error) => error,
                Err(error) => return Err(error),
            };
            if error.code() == ErrorCode::NotMetadataLeader {
                follower = Some(address.clone());
            }
            if failure.is_none() || error.code() == ErrorCode::NotMetadataLeader {
                failure = Some(error.context(format_args!("the metadata service at {address}")));
            }
            tried += 1;
            // The leader may be a node that was added since these addresses were given.
            if let Some(follower) = follower.as_ref().filter(|_| tried == known) {
                let mut peers = self.peers_of(follower, time_limit).await;
                peers.retain(|peer| !addresses.contains(peer));
                addresses.extend(peers);
            }
        }
        let failure = failure.expect("there is at least one node");
        Err(Error::new(ErrorCode::Unavailable, failure.message()))
    }

    async fn peers_of(&self, address: &str, time_limit: Duration) -> Vec<String> {
        let describe = |mut stub: MetadataServiceClient<Channel>| async move {
            stub.describe_node(DescribeNodeRequest {}).await
        };
        let description = self.call_at(address, time_limit, describe).await;
        description.map(|node| node.peers.into_values().collect()).unwrap_or_default()
    }

    async fn call_at<T, F>(
        &self,
        address: &str,
        time_limit: Duration,
        call: impl Fn(MetadataServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let channel = self.channels.channel(address)?;
        match timeout(time_limit, call(sized!(MetadataServiceClient::new(channel)))).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            // A stale DNS answer can lead to another service, and that passes.
            Ok(Err(status)) if status.code() == tonic::Code::Unimplemented && status.message().is_empty() => {
                Err(Error::new(ErrorCode::Unavailable, "it is no metadata node, or too old for this call"))
            }
            Ok(Err(status)) => Err(Error::from(status)),
            Err(_) => Err(Error::new(ErrorCode::TimedOut, format!("no answer within {time_limit:?}"))),
        }
    }

    /// Calls the leader, waiting up to `time_limit` for there to be one.
    pub async fn call<T, F>(
        &self,
        time_limit: Duration,
        call: impl Fn(MetadataServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let deadline = Instant::now() + time_limit;
        let mut backoff = Backoff::default();
        loop {
            match self.call_once(time_limit, &call).await {
                Err(error) if finds_no_leader(&error) && Instant::now() < deadline => backoff.wait().await,
                outcome => return outcome,
            }
        }
    }
}

fn finds_no_leader(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::NotMetadataLeader | ErrorCode::Unavailable | ErrorCode::TimedOut)
}
