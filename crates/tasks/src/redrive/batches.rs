//! Writes the batches of one attempt, and says of each whether it is stored.

use std::sync::Arc;
use std::time::Instant;

use anabranch_api::message;
use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_api::v1::{
    Acks, BatchResult, InitProducerRequest, ProduceBatchesRequest, ProduceBatchesResponse, ProducedBatch,
};
use anabranch_client::routing::Route;
use anabranch_client::{Client, Error, ErrorCode, Result};
use anabranch_consumer::TopicPartition;
use anabranch_record::{BatchBuilder, Compression, ProducerEpoch, ProducerId, ProducerStamp};
use anabranch_transport::Backoff;
use anabranch_transport::bulk::PRODUCE_BATCHES;
use bytes::Bytes;
use futures_util::StreamExt;

use super::TIMEOUT;
use super::letter::Letter;
use super::progress::Attempt;

/// A partition remembers a producer for a day. The rest allows for clocks that differ.
const PRODUCER_MEMORY_MS: i64 = 23 * 3_600_000;

pub(super) async fn new_attempt(client: &Client) -> Result<Attempt> {
    let call = |channel| async move {
        BatchServiceClient::new(channel).init_producer(client.request(message!(InitProducerRequest {}))).await
    };
    let producer_id = client.call(call).await?.producer_id;
    Ok(Attempt { producer_id, began_ms: jiff::Timestamp::now().as_millisecond() })
}

#[derive(Debug)]
pub(super) enum Outcome {
    Written,
    NotWritten(Error),
    Unknown(Error),
}

/// Letters for one partition, in order.
#[derive(Debug)]
pub(super) struct Batch {
    pub(super) to: TopicPartition,
    pub(super) offsets: Vec<i64>,
    route: Arc<Route>,
    builder: BatchBuilder,
}

impl Batch {
    /// An empty batch for the partition that `letter` goes to.
    pub(super) fn for_origin_of(letter: &Letter) -> Self {
        Self {
            to: letter.origin.clone(),
            offsets: Vec::new(),
            route: letter.destination.route.clone(),
            builder: BatchBuilder::with_capacity(0),
        }
    }

    pub(super) fn add(&mut self, letter: &Letter, max_bytes: usize) -> bool {
        let is_added = letter.add_to(&mut self.builder, max_bytes);
        self.offsets.extend(is_added.then_some(letter.offset));
        is_added
    }

    /// For an attempt that has just begun.
    pub(super) async fn write(&self, client: &Client, attempt: Attempt) -> Outcome {
        self.write_with_retries(client, attempt, false).await
    }

    /// For the attempt of a run that ended before it knew the outcome.
    pub(super) async fn write_again(&self, client: &Client, attempt: Attempt) -> Outcome {
        if jiff::Timestamp::now().as_millisecond().saturating_sub(attempt.began_ms) < PRODUCER_MEMORY_MS {
            return self.write_with_retries(client, attempt, true).await;
        }
        if self.has_producer(client, attempt).await == Some(true) {
            return Outcome::Written;
        }
        let why = "an earlier run ended while it sent them, longer ago than a partition remembers a producer";
        Outcome::Unknown(Error::new(ErrorCode::InvalidRequest, why))
    }

    async fn write_with_retries(
        &self,
        client: &Client,
        attempt: Attempt,
        mut may_be_written: bool,
    ) -> Outcome {
        let id = ProducerId(attempt.producer_id);
        let stamp = ProducerStamp { id, epoch: ProducerEpoch(0), base_sequence: 0 };
        let bytes = self.builder.clone().finish(Compression::None, Some(stamp));
        let deadline = Instant::now() + TIMEOUT;
        let mut backoff = Backoff::default();
        let mut route = self.route.clone();
        let error = loop {
            let error = match self.write_once(client, &route, bytes.clone()).await {
                Outcome::Written => return Outcome::Written,
                Outcome::NotWritten(error) => error,
                Outcome::Unknown(error) => {
                    may_be_written = true;
                    error
                }
            };
            if !error.is_retriable() || Instant::now() > deadline {
                break error;
            }
            backoff.wait().await;
            client.doubt_current();
            if let Ok(found) = client.route_once(self.to.topic(), false).await {
                route = found.into();
            }
        };
        if !may_be_written {
            return Outcome::NotWritten(error);
        }
        if error.is_retriable() {
            return Outcome::Unknown(error);
        }
        // A broker checks rights and records before it looks for a duplicate, so a refusal says nothing of a try before.
        match self.has_producer(client, attempt).await {
            Some(true) => Outcome::Written,
            Some(false) => Outcome::NotWritten(error),
            None => Outcome::Unknown(error),
        }
    }

    /// `None` if the leader does not say, as to a user who may not read the topic.
    async fn has_producer(&self, client: &Client, attempt: Attempt) -> Option<bool> {
        let producers = client.list_producers(self.to.topic(), self.to.partition()).await.ok()?;
        Some(producers.iter().any(|producer| producer.producer_id == attempt.producer_id))
    }

    async fn write_once(&self, client: &Client, route: &Route, batch: Bytes) -> Outcome {
        let mut is_sent = false;
        let time_limit = client.request_timeout();
        let exchange = tokio::time::timeout(time_limit, self.exchange(client, route, batch, &mut is_sent));
        let silent = |_| Err(Error::new(ErrorCode::TimedOut, format!("no answer within {time_limit:?}")));
        match exchange.await.unwrap_or_else(silent).map(|result| result.error.map(Error::from)) {
            Ok(None) => Outcome::Written,
            // The attempt's one batch is there, with letters that have since been deleted or passed over.
            Ok(Some(error)) if error.code() == ErrorCode::OutOfOrderSequence => Outcome::Written,
            Ok(Some(error)) if error.code() == ErrorCode::TimedOut => Outcome::Unknown(error),
            Err(error) if is_sent => Outcome::Unknown(error),
            Ok(Some(error)) | Err(error) => Outcome::NotWritten(error),
        }
    }

    async fn exchange(
        &self,
        client: &Client,
        route: &Route,
        batch: Bytes,
        is_sent: &mut bool,
    ) -> Result<BatchResult> {
        let partition = self.to.partition();
        let leader = route.leader(self.to.topic(), partition)?;
        let (requests, mut responses) =
            client.open_stream::<_, ProduceBatchesResponse>(&leader.broker, PRODUCE_BATCHES, 1).await?;
        let batches = vec![message!(ProducedBatch { topic_id: route.id.to_bytes(), partition, batch })];
        let mut unsent = Some(message!(ProduceBatchesRequest { acks: Acks::All.into(), batches }));
        while let Some(response) = responses.next().await {
            let mut response = response?;
            if let Some(result) = response.results.pop() {
                return Ok(result);
            }
            if let Some(request) = unsent.take_if(|_| response.credit_bytes > 0) {
                *is_sent = requests.send(request).await.is_ok();
            }
        }
        Err(Error::new(ErrorCode::Unavailable, format!("broker {} ended the stream", leader.broker.id)))
    }
}
