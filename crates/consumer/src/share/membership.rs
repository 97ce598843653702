//! The task that keeps a member in its share group, and learns which partitions it is to fetch from.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::v1::share_service_client::ShareServiceClient;
use anabranch_api::v1::{ShareHeartbeatRequest, ShareHeartbeatResponse};
use anabranch_api::{TopicId, message};
use anabranch_client::routing::{QUICK_CALL_TIMEOUT, RetryLog, unique_id};
use anabranch_transport::{Backoff, sized};
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::Shared;
use super::acknowledgements::PartitionId;
use crate::{Error, ErrorCode, Result, TopicPartition};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(10);

/// A topic's partitions are together.
pub(super) type Assignment = Arc<[(PartitionId, TopicPartition)]>;

pub(super) struct Membership {
    shared: Arc<Shared>,
    topics: Vec<String>,
    member_id: String,
    member_epoch: i32,
    heartbeat_interval: Duration,
    assignment: watch::Sender<Assignment>,
}

impl Membership {
    pub(super) async fn join(shared: Arc<Shared>, topics: Vec<String>) -> Result<Self> {
        let mut this = Self {
            shared,
            topics,
            member_id: unique_id(),
            member_epoch: JOIN_EPOCH,
            heartbeat_interval: MIN_HEARTBEAT_INTERVAL,
            assignment: watch::Sender::default(),
        };
        let response = this.shared.client.call(|channel| this.send(channel)).await?;
        this.on_response(response)?;
        Ok(this)
    }

    pub(super) fn assignment(&self) -> watch::Receiver<Assignment> {
        self.assignment.subscribe()
    }

    /// Runs until the consumer is closing and has left, or can no longer be in the group.
    pub(super) async fn run(mut self, mut is_closing: watch::Receiver<bool>) {
        tokio::select! {
            error = self.stay() => return self.shared.inbox.end(error),
            _ = is_closing.changed() => {}
        }
        self.member_epoch = LEAVE_EPOCH;
        if let Err(error) = self.send_once().await {
            tracing::debug!("could not leave the group, which will wait for the session's end: {error}");
        }
    }

    async fn stay(&mut self) -> Error {
        let mut backoff = Backoff::default();
        let mut retry_log = RetryLog::default();
        let mut has_failed = false;
        loop {
            // A new group's partitions are assigned only once their state has been stored.
            if has_failed || self.assignment.borrow().is_empty() {
                sleep(backoff.next_pause().min(self.heartbeat_interval)).await;
            } else {
                backoff.reset();
                sleep(self.heartbeat_interval).await;
            }
            let outcome = self.send_once().await.and_then(|response| self.on_response(response));
            has_failed = outcome.is_err();
            match outcome {
                Ok(()) => retry_log.clear(),
                Err(error) if is_fenced(&error) => self.member_epoch = JOIN_EPOCH,
                Err(error) if error.is_retriable() => retry_log.report(&error),
                Err(error) => return error,
            }
        }
    }

    async fn send_once(&self) -> Result<ShareHeartbeatResponse> {
        self.shared.client.call_once(QUICK_CALL_TIMEOUT, |channel| self.send(channel)).await
    }

    /// The subscription is in every heartbeat, so that an assignment whose response was lost is sent again.
    async fn send(&self, channel: Channel) -> Result<Response<ShareHeartbeatResponse>, Status> {
        let request = message!(ShareHeartbeatRequest {
            group: self.shared.group.clone(),
            member_id: self.member_id.clone(),
            member_epoch: self.member_epoch,
            topics: self.topics.clone(),
        });
        sized!(ShareServiceClient::new(channel)).share_heartbeat(self.shared.client.request(request)).await
    }

    fn on_response(&mut self, response: ShareHeartbeatResponse) -> Result<()> {
        self.member_epoch = response.member_epoch;
        let interval = Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64);
        self.heartbeat_interval = interval.max(MIN_HEARTBEAT_INTERVAL);
        let Some(assignment) = response.assignment else { return Ok(()) };
        let mut partitions = Vec::new();
        for topic in assignment.topics {
            let topic_id = TopicId::try_from(&topic.topic_id)?;
            let named = |index: &i32| ((topic_id, *index), TopicPartition::new(&topic.topic, *index));
            partitions.extend(topic.partitions.iter().map(named));
        }
        if **self.assignment.borrow() != partitions {
            self.assignment.send_replace(partitions.into());
        }
        Ok(())
    }
}

fn is_fenced(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::MemberFenced | ErrorCode::StaleMemberEpoch | ErrorCode::UnknownGroup)
}
