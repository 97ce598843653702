//! Calls to the metadata service, which find its leader.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::metadata_service_client::MetadataServiceClient;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_transport::{Backoff, sized};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

/// One connection to each metadata node. Clones share them.
#[derive(Clone, Debug)]
pub struct MetadataClient {
    nodes: Arc<[(String, Channel)]>,
    /// The node that answered last.
    leader: watch::Sender<usize>,
}

impl MetadataClient {
    pub fn new(addresses: &[String]) -> Result<Self> {
        if addresses.is_empty() {
            return Err(Error::new(ErrorCode::InvalidRequest, "--metadata needs at least one address"));
        }
        let nodes =
            addresses.iter().map(|address| Ok((address.clone(), anabranch_transport::channel(address)?)));
        Ok(Self { nodes: nodes.collect::<Result<_>>()?, leader: watch::Sender::new(0) })
    }

    /// A client with connections of its own, which shares what this one learns of the leader.
    pub(crate) fn with_new_connections(&self) -> Result<Self> {
        let addresses: Vec<_> = self.nodes.iter().map(|(address, _)| address.clone()).collect();
        Ok(Self { leader: self.leader.clone(), ..Self::new(&addresses)? })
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
        let first = *self.leader.borrow();
        let mut failure: Option<Error> = None;
        for index in (0..self.nodes.len()).map(|step| (first + step) % self.nodes.len()) {
            let (address, channel) = &self.nodes[index];
            let error =
                match timeout(time_limit, call(sized!(MetadataServiceClient::new(channel.clone())))).await {
                    Ok(Ok(response)) => {
                        self.leader.send_if_modified(|leader| std::mem::replace(leader, index) != index);
                        return Ok(response.into_inner());
                    }
                    // A stale DNS answer can lead to another service, and that passes.
                    Ok(Err(status))
                        if status.code() == tonic::Code::Unimplemented && status.message().is_empty() =>
                    {
                        Error::new(ErrorCode::Unavailable, "it is no metadata node, or too old for this call")
                    }
                    Ok(Err(status)) => Error::from(status),
                    Err(_) => Error::new(ErrorCode::TimedOut, format!("no answer within {time_limit:?}")),
                };
            if !finds_no_leader(&error) {
                return Err(error);
            }
            if failure.is_none() || error.code() == ErrorCode::NotMetadataLeader {
                failure = Some(error.context(format_args!("the metadata service at {address}")));
            }
        }
        let failure = failure.expect("there is at least one node");
        Err(Error::new(ErrorCode::Unavailable, failure.message()))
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
