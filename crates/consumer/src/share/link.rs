//! One `ShareFetch` stream to one broker: its fetches, and the acknowledgements of the records that they acquired.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::share_fetch_request::{self, Close, Request, Start};
use anabranch_api::v1::share_fetch_response::{Fetched, FetchedPartition, Response};
use anabranch_api::v1::{ShareFetchRequest, ShareFetchResponse};
use anabranch_client::routing::BrokerAddress;
use anabranch_record::{MAX_EXPANDED_BATCH_BYTES, Records};
use anabranch_transport::bulk::{Messages, SHARE_FETCH};
use futures_util::TryStreamExt;
use tokio::sync::mpsc;

use super::acknowledgements::{Acknowledgement, Acknowledgements, PartitionId, to_message};
use super::demand::Ask;
use super::record::Acquisition;
use super::{ShareRecord, Shared};
use crate::buffer::SlotId;
use crate::record::Source;
use crate::{Error, ErrorCode, Record, Result, TopicPartition};

const MAX_QUEUED_ACKNOWLEDGEMENTS: usize = 100_000;
/// The start, a fetch and an acknowledgement.
const MAX_UNANSWERED_REQUESTS: usize = 3;
/// A shorter lock than any broker grants is a fault, and would have the inbox renew without a pause.
const MIN_LOCK_DURATION: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Fetch {
    pub(super) partitions: Vec<(PartitionId, TopicPartition)>,
    pub(super) ask: Ask,
}

/// The outcome of a [`Fetch`].
#[derive(Debug)]
pub(super) struct Answer {
    pub(super) broker: BrokerAddress,
    pub(super) records: Vec<ShareRecord>,
    pub(super) errors: Vec<(TopicPartition, Error)>,
}

struct Link {
    shared: Arc<Shared>,
    broker: BrokerAddress,
    requests: mpsc::Sender<ShareFetchRequest>,
    /// Each record gets a clone.
    inlet: mpsc::Sender<Acknowledgement>,
    acknowledgements: Acknowledgements,
    unanswered_fetch: Option<Fetch>,
    fetch_count: u64,
}

/// Runs until the stream breaks, or until `fetches` ends and all that was acknowledged by then has been answered.
pub(super) async fn run(
    shared: Arc<Shared>,
    broker: BrokerAddress,
    fetches: mpsc::Receiver<Fetch>,
    answers: mpsc::Sender<Answer>,
) -> Result<()> {
    let (requests, mut responses) =
        shared.client.open_stream(&broker, SHARE_FETCH, MAX_UNANSWERED_REQUESTS).await?;
    let (inlet, queued) = mpsc::channel(MAX_QUEUED_ACKNOWLEDGEMENTS);
    let place = format!("broker {} at {}", broker.id, broker.address);
    let link = Link {
        shared,
        broker,
        requests,
        inlet,
        acknowledgements: Acknowledgements::default(),
        unanswered_fetch: None,
        fetch_count: 0,
    };
    link.serve(&mut responses, fetches, queued, answers).await.map_err(|error| error.context(place))?;
    // Our side is closed now. The broker ends the call once it has released the records.
    while responses.try_next().await?.is_some() {}
    Ok(())
}

impl Link {
    async fn serve(
        mut self,
        responses: &mut Messages<ShareFetchResponse>,
        mut fetches: mpsc::Receiver<Fetch>,
        mut queued: mpsc::Receiver<Acknowledgement>,
        answers: mpsc::Sender<Answer>,
    ) -> Result<()> {
        let client = self.shared.client.clone();
        let address = self.broker.address.clone();
        let mut fenced = pin!(client.until_fenced(&address));
        let mut is_closing = false;
        self.send(Request::Start(message!(Start { group: self.shared.group.clone() }))).await;
        loop {
            if let Some(request) = self.acknowledgements.next_request() {
                self.send(Request::Acknowledge(request)).await;
            }
            let is_idle = self.acknowledgements.is_idle();
            tokio::select! {
                biased;
                response = responses.try_next() => {
                    let response = response?.ok_or_else(|| Error::new(ErrorCode::Unavailable, "the stream ended"))?;
                    fenced.set(client.until_fenced(&address));
                    if let Some(answer) = self.on_response(response) {
                        let _ = answers.send(answer).await;
                    }
                }
                error = &mut fenced, if !is_idle || self.unanswered_fetch.is_some() => return Err(error),
                fetch = fetches.recv(), if !is_closing => match fetch {
                    Some(fetch) => self.start_fetch(fetch).await,
                    None => {
                        is_closing = true;
                        queued.close();
                    }
                },
                first = queued.recv(), if is_idle => {
                    let Some(first) = first else { break };
                    self.acknowledgements.push(first);
                    for _ in 0..queued.len() {
                        queued.try_recv().into_iter().for_each(|next| self.acknowledgements.push(next));
                    }
                }
            }
        }
        if self.shared.has_stopped_work.load(Ordering::Relaxed) {
            self.send(Request::Close(Close::default())).await;
        }
        Ok(())
    }

    /// A stream that has closed says why on its response side.
    async fn send(&self, request: Request) {
        let _ = self.requests.send(message!(ShareFetchRequest { request: Some(request) })).await;
    }

    async fn start_fetch(&mut self, fetch: Fetch) {
        let request = message!(share_fetch_request::Fetch {
            partitions: fetch.partitions.iter().map(|(id, _)| to_message(*id)).collect(),
            max_records: fetch.ask.max_records as i32,
            max_wait_ms: fetch.ask.max_wait.as_millis() as i32,
        });
        self.unanswered_fetch = Some(fetch);
        self.send(Request::Fetch(request)).await;
    }

    fn on_response(&mut self, response: ShareFetchResponse) -> Option<Answer> {
        match response.response? {
            Response::Fetched(fetched) => self.on_fetched(fetched),
            Response::Acknowledged(acknowledged) => {
                let outcomes = acknowledged.outcomes.into_iter();
                self.acknowledgements.on_response(
                    outcomes.map(|outcome| outcome.error.map_or(Ok(()), |error| Err(error.into()))),
                );
                None
            }
            #[allow(unreachable_patterns, reason = "the enum is open outside Anabranch's own servers")]
            _ => None,
        }
    }

    fn on_fetched(&mut self, fetched: Fetched) -> Option<Answer> {
        let fetch = self.unanswered_fetch.take()?;
        self.fetch_count += 1;
        let lock_duration = Duration::from_millis(fetched.lock_duration_ms.clamp(0, i32::MAX.into()) as u64);
        let mut answer = Answer { broker: self.broker.clone(), records: Vec::new(), errors: Vec::new() };
        for (((topic_id, _), partition), found) in fetch.partitions.into_iter().zip(fetched.partitions) {
            let acquisition = Arc::new(Acquisition {
                topic_id,
                fetch: self.fetch_count,
                lock_duration: lock_duration.max(MIN_LOCK_DURATION),
                link: self.inlet.clone(),
                unanswered: self.shared.unanswered.clone(),
            });
            if let Err(error) = decode(&partition, found, &acquisition, &mut answer.records) {
                answer.errors.push((partition, error));
            }
        }
        answer.records.iter().for_each(|record| self.acknowledgements.hold(record.lock()));
        Some(answer)
    }
}

/// The locks of a damaged batch's records run out, which counts as an attempt at each.
fn decode(
    partition: &TopicPartition,
    found: FetchedPartition,
    acquisition: &Arc<Acquisition>,
    out: &mut Vec<ShareRecord>,
) -> Result<()> {
    if let Some(error) = found.error {
        return Err(error.into());
    }
    let damaged = |damage| Error::new(ErrorCode::CorruptBatch, format!("{partition}: {damage}"));
    let mut acquired = found.acquired.iter().peekable();
    for bytes in &found.batches {
        for batch in anabranch_record::batches(bytes) {
            let batch = batch.map_err(damaged)?;
            batch.verify_crc().map_err(damaged)?;
            let records = Records::decode(bytes.slice_ref(batch.as_bytes()), MAX_EXPANDED_BATCH_BYTES);
            let source = Arc::new(Source {
                partition: partition.clone(),
                slot: SlotId::NONE,
                records: records.map_err(damaged)?,
            });
            let mut position = 0;
            while position < source.records.end_position() {
                let (record, next) = source.records.read_at(position).map_err(damaged)?;
                let offset = record.offset.0;
                while acquired.next_if(|range| range.last_offset < offset).is_some() {}
                if let Some(range) = acquired.peek().filter(|range| range.first_offset <= offset) {
                    let record = Record::new(&source, position, &record);
                    out.push(ShareRecord::new(
                        record,
                        range.delivery_count.unsigned_abs(),
                        acquisition.clone(),
                    ));
                }
                position = next;
            }
        }
    }
    Ok(())
}
