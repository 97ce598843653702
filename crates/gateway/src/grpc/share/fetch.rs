//! `ShareFetch`: one stream's fetches and acknowledgements, which run side by side, and the release of its locks.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::v1::share_fetch_request::{
    Acknowledge, AcknowledgedPartition, AcknowledgedRange, Fetch, Request,
};
use anabranch_api::v1::share_fetch_response::{
    Acknowledged, AcquiredRange, Fetched, FetchedPartition, Outcome, Response,
};
use anabranch_api::v1::{self, ShareFetchRequest, SharePartition};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::Caller;
use anabranch_cluster::security::Operation;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use crate::fetch::{FetchOptions, MemoryPolicy, Throttling};
use crate::grpc::invalid;
use crate::ops::refusal_without_name;
use crate::share::{
    AcknowledgeType, Acknowledgement, AcquiredRecords, Departure, ShareFetchParams, ShareFetches,
    ShareMember, SharePartitionRequest, ShareRecords,
};
use crate::{Gateway, LeaderCheck, PartitionError, PartitionRef, Rejection, TopicRef};

const OPTIONS: FetchOptions = FetchOptions {
    leader_check: LeaderCheck::Metadata,
    memory: MemoryPolicy::TakeSpare,
    throttling: Throttling::BeforeResponse,
};
/// How much one response holds, unless a single batch is larger.
const RESPONSE_BYTES: usize = 1 << 20;
const MAX_WAIT_MS: i32 = 30_000;
const ACKNOWLEDGE_ONLY: ShareFetchParams =
    ShareFetchParams { max_records: 0, is_record_limit: true, max_bytes: 0, max_wait: Duration::ZERO };

pub(super) struct FetchCall {
    pub(super) gateway: Arc<Gateway>,
    pub(super) caller: Caller,
    pub(super) member: ShareMember,
    pub(super) responses: mpsc::Sender<Result<v1::ShareFetchResponse>>,
    /// It is cancelled once no more requests are taken.
    pub(super) ending: CancellationToken,
}

impl FetchCall {
    pub(super) async fn run(self, requests: Streaming<ShareFetchRequest>) {
        let (fetches, to_fetch) = mpsc::channel(1);
        let (acknowledgements, to_acknowledge) = mpsc::channel(1);
        let reading = async {
            let outcome = tokio::select! {
                outcome = sort(requests, fetches, acknowledgements) => outcome,
                () = self.ending.cancelled() => Ok(Departure::Disconnected),
                () = self.responses.closed() => Ok(Departure::Disconnected),
            };
            self.ending.cancel();
            outcome
        };
        let (read, fetched, acknowledged) =
            tokio::join!(reading, self.answer(to_fetch), self.answer(to_acknowledge));
        let outcome = fetched.and(acknowledged).and(read);
        let departure = outcome.clone().unwrap_or(Departure::Disconnected);
        self.gateway.release_share_locks(&self.member, departure).await;
        if let Err(error) = outcome {
            let _ = self.responses.send(Err(error)).await;
        }
    }

    /// Answers requests in order. A failure ends the call.
    async fn answer(&self, mut requests: mpsc::Receiver<Request>) -> Result<()> {
        let _ends_the_call = self.ending.clone().drop_guard();
        let mut fetches = ShareFetches::new(self.gateway.clone(), OPTIONS);
        while let Some(request) = requests.recv().await {
            let response = match request {
                Request::Fetch(fetch) => Response::Fetched(self.fetch(&mut fetches, fetch).await?),
                Request::Acknowledge(acknowledge) => {
                    Response::Acknowledged(self.acknowledge(&mut fetches, acknowledge).await?)
                }
                Request::Start(_) | Request::Close(_) => {
                    return Err(invalid("only the first request may be `start`"));
                }
            };
            let _ = self.responses.send(Ok(v1::ShareFetchResponse { response: Some(response) })).await;
        }
        Ok(())
    }

    async fn fetch(&self, fetches: &mut ShareFetches, fetch: Fetch) -> Result<Fetched> {
        if fetch.max_records < 1 || !(0..=MAX_WAIT_MS).contains(&fetch.max_wait_ms) {
            return Err(invalid(&format!(
                "max_records must be at least 1, and max_wait_ms from 0 to {MAX_WAIT_MS}"
            )));
        }
        let params = ShareFetchParams {
            max_records: fetch.max_records as usize,
            is_record_limit: true,
            max_bytes: RESPONSE_BYTES,
            max_wait: Duration::from_millis(fetch.max_wait_ms as u64),
        };
        let to_request = |partition| {
            Ok(SharePartitionRequest {
                partition: to_ref(partition)?,
                acknowledgements: Vec::new(),
                fetches: true,
            })
        };
        let requests = fetch.partitions.iter().map(to_request).collect::<Result<Vec<_>>>()?;
        let response =
            fetches.fetch(&self.caller, &self.member, params, &requests, self.ending.cancelled()).await?;
        let partitions = response.partitions.into_iter().map(|partition| match partition.fetched {
            Ok(records) => to_fetched(records),
            Err(error) => FetchedPartition { error: Some(self.explain(error)), ..Default::default() },
        });
        Ok(Fetched { partitions: partitions.collect(), lock_duration_ms: response.lock_duration_ms })
    }

    async fn acknowledge(
        &self,
        fetches: &mut ShareFetches,
        acknowledge: Acknowledge,
    ) -> Result<Acknowledged> {
        let to_request = |AcknowledgedPartition { partition, ranges }| {
            Ok(SharePartitionRequest {
                partition: to_ref(&partition.unwrap_or_default())?,
                acknowledgements: ranges.iter().map(to_acknowledgement).collect::<Result<_>>()?,
                fetches: false,
            })
        };
        let requests = acknowledge.partitions.into_iter().map(to_request).collect::<Result<Vec<_>>>()?;
        let client_gone = self.responses.closed();
        let response =
            fetches.fetch(&self.caller, &self.member, ACKNOWLEDGE_ONLY, &requests, client_gone).await?;
        let errors = response.partitions.into_iter().map(|partition| partition.acknowledged.err());
        Ok(Acknowledged {
            outcomes: errors.map(|error| Outcome { error: error.map(|error| self.explain(error)) }).collect(),
        })
    }

    fn explain(&self, error: PartitionError) -> v1::Error {
        let error = match error {
            PartitionError::Failed(error) => error,
            PartitionError::Rejected(Rejection::TopicAuthorizationFailed) => refusal_without_name(
                &self.caller,
                Operation::Read,
                format_args!("a topic of group {:?}", self.member.group),
            ),
            PartitionError::Rejected(_) => {
                let broker = self.gateway.broker_id();
                Error::new(ErrorCode::NotLeader, format!("broker {broker} does not lead the partition"))
            }
        };
        error.into()
    }
}

/// Passes each request on, until the client is done. A call that is cancelled looks like one whose side is closed.
async fn sort(
    mut requests: Streaming<ShareFetchRequest>,
    fetches: mpsc::Sender<Request>,
    acknowledgements: mpsc::Sender<Request>,
) -> Result<Departure> {
    while let Some(ShareFetchRequest { request }) = requests.message().await? {
        let request =
            request.ok_or_else(|| invalid("a request must be a `fetch`, an `acknowledge` or a `close`"))?;
        let queue = match request {
            Request::Close(_) => return Ok(Departure::Closed),
            Request::Fetch(_) => &fetches,
            _ => &acknowledgements,
        };
        // If its reader has failed, the call is ending.
        let _ = queue.send(request).await;
    }
    Ok(Departure::Disconnected)
}

fn to_ref(partition: &SharePartition) -> Result<PartitionRef> {
    let topic = TopicRef::Id(TopicId::try_from(&partition.topic_id)?);
    Ok(PartitionRef { topic, index: partition.partition, current_leader_epoch: None })
}

fn to_acknowledgement(range: &AcknowledgedRange) -> Result<Acknowledgement> {
    let kind = match range.r#type() {
        v1::AcknowledgeType::Accept => AcknowledgeType::Accept,
        v1::AcknowledgeType::Release => AcknowledgeType::Release,
        v1::AcknowledgeType::Reject => AcknowledgeType::Reject,
        v1::AcknowledgeType::Renew => AcknowledgeType::Renew,
        v1::AcknowledgeType::GiveBack => AcknowledgeType::GiveBack,
        v1::AcknowledgeType::Unspecified => {
            return Err(invalid("an acknowledgement needs a type that this broker knows"));
        }
    };
    Ok(Acknowledgement { offsets: range.first_offset..=range.last_offset, kind })
}

fn to_fetched(ShareRecords { batches, acquired }: ShareRecords) -> FetchedPartition {
    let to_range = |AcquiredRecords { offsets, delivery_count }| AcquiredRange {
        first_offset: *offsets.start(),
        last_offset: *offsets.end(),
        delivery_count: delivery_count.into(),
    };
    FetchedPartition { batches, acquired: acquired.into_iter().map(to_range).collect(), error: None }
}
