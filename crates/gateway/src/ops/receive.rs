//! The plain call for queues: a share consumer that the broker runs for a client, which only acknowledges.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anabranch_api::v1::receive_request::{Acknowledge, Start};
use anabranch_api::v1::receive_response::{Confirmation, Delivery};
use anabranch_api::v1::{AcknowledgeType, ReceiveResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_consumer::{ShareConsumer, ShareRecord};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use prost::Message;
use tokio::sync::mpsc;

use super::consume::{RESPONSE_BYTES, to_message};
use super::{Gateway, invalid};

const MAX_IN_FLIGHT: i32 = 10_000;
/// No more requests are read while this many confirmations are awaited or unsent.
const MAX_UNCONFIRMED: usize = 10_000;
/// How long a client that has stopped gets to read its last confirmations.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Session {
    consumer: ShareConsumer,
    max_in_flight: usize,
    /// Records that were acquired, and wait for room in a response.
    unsent: VecDeque<ShareRecord>,
    /// By the delivery's id.
    in_flight: HashMap<u64, ShareRecord>,
    last_id: u64,
    confirming: FuturesUnordered<BoxFuture<'static, Confirmation>>,
    confirmed: VecDeque<Confirmation>,
}

impl Gateway {
    /// Joins the share group. The session then has to be [run](Session::run).
    pub(crate) async fn receive(&self, caller: &Caller, start: Start) -> Result<Session> {
        // The member's own calls are checked too, but it may make them only much later.
        self.authorize(caller, Operation::Read, Resource::Group(&start.group))?;
        self.authorize_topics(caller, Operation::Read, &start.topics)?;
        let Start { group, topics, max_in_flight } = start;
        if !(0..=MAX_IN_FLIGHT).contains(&max_in_flight) {
            return Err(invalid(format!(
                "max_in_flight must be from 0 to {MAX_IN_FLIGHT}, not {max_in_flight}"
            )));
        }
        Ok(Session {
            consumer: ShareConsumer::subscribe(&self.client_for(caller), group, topics).await?,
            max_in_flight: max_in_flight.max(1) as usize,
            unsent: VecDeque::new(),
            in_flight: HashMap::new(),
            last_id: 0,
            confirming: FuturesUnordered::new(),
            confirmed: VecDeque::new(),
        })
    }
}

impl Session {
    /// Serves the client until it stops, then releases what is out, leaves the group and sends the last confirmations.
    pub(crate) async fn run(
        mut self,
        acknowledgements: impl Stream<Item = Result<Acknowledge>> + Unpin,
        responses: mpsc::Sender<Result<ReceiveResponse>>,
    ) {
        let served = self.serve(acknowledgements, &responses).await;
        self.unsent.drain(..).for_each(|record| _ = record.give_back());
        let has_stopped_work =
            self.in_flight.is_empty() || served.is_ok() && is_still_reading(&responses).await;
        // These fail only for acknowledgements that did, and their confirmations say so.
        let _ = if has_stopped_work { self.consumer.close().await } else { self.consumer.abandon().await };
        self.in_flight.clear();
        self.confirmed.extend(self.confirming.collect::<Vec<_>>().await);
        let farewell = async {
            while !self.confirmed.is_empty() {
                let _ = responses.send(Ok(take_confirmations(&mut self.confirmed))).await;
            }
            if let Err(error) = served {
                let _ = responses.send(Err(error)).await;
            }
        };
        let _ = tokio::time::timeout(FAREWELL_TIMEOUT, farewell).await;
    }

    async fn serve(
        &mut self,
        mut acknowledgements: impl Stream<Item = Result<Acknowledge>> + Unpin,
        responses: &mpsc::Sender<Result<ReceiveResponse>>,
    ) -> Result<()> {
        loop {
            let room = self.max_in_flight - self.in_flight.len();
            let has_response = !self.confirmed.is_empty() || !self.unsent.is_empty();
            let takes_requests = self.confirming.len() + self.confirmed.len() < MAX_UNCONFIRMED;
            tokio::select! {
                biased;
                Some(confirmation) = self.confirming.next() => self.confirmed.push_back(confirmation),
                permit = responses.reserve(), if has_response => match permit {
                    Ok(permit) => permit.send(Ok(self.next_response())),
                    Err(_) => return Ok(()),
                },
                next = acknowledgements.next(), if takes_requests => match next.transpose()? {
                    Some(acknowledge) => self.on_acknowledge(acknowledge)?,
                    None => return Ok(()),
                },
                records = self.consumer.recv_batch(room), if room > 0 && self.unsent.is_empty() => {
                    self.unsent = records?.into();
                }
                () = responses.closed() => return Ok(()),
            }
        }
    }

    fn on_acknowledge(&mut self, acknowledge: Acknowledge) -> Result<()> {
        let id = acknowledge.delivery_id;
        if !(1..=self.last_id).contains(&id) {
            return Err(invalid(format!("this call has sent no delivery with the id {id}")));
        }
        let answer = match acknowledge.r#type() {
            AcknowledgeType::Accept => self.in_flight.remove(&id).map(ShareRecord::accept),
            AcknowledgeType::Release => self.in_flight.remove(&id).map(ShareRecord::release),
            AcknowledgeType::Reject => self.in_flight.remove(&id).map(ShareRecord::reject),
            AcknowledgeType::GiveBack => self.in_flight.remove(&id).map(ShareRecord::give_back),
            AcknowledgeType::Renew => self.in_flight.get(&id).map(ShareRecord::renew),
            AcknowledgeType::Unspecified => {
                return Err(invalid("an acknowledgement needs a type that this broker knows"));
            }
        };
        self.confirming.push(Box::pin(async move {
            let outcome = match answer {
                Some(answer) => answer.await,
                None => Err(Error::new(
                    ErrorCode::InvalidRecordState,
                    "it was already accepted, released or rejected",
                )),
            };
            Confirmation { delivery_id: id, r#type: acknowledge.r#type, error: outcome.err().map(Into::into) }
        }));
        Ok(())
    }

    fn next_response(&mut self) -> ReceiveResponse {
        let mut response = take_confirmations(&mut self.confirmed);
        let mut bytes = response.encoded_len();
        while let Some(record) = self.unsent.pop_front() {
            let delivery = Delivery {
                id: self.last_id + 1,
                record: Some(to_message(&record)),
                delivery_count: record.delivery_count() as i32,
                lock_duration_ms: record.lock_duration().as_millis() as i64,
            };
            if bytes > 0 && bytes + delivery.encoded_len() > RESPONSE_BYTES {
                self.unsent.push_front(record);
                break;
            }
            bytes += delivery.encoded_len();
            self.last_id = delivery.id;
            self.in_flight.insert(delivery.id, record);
            response.deliveries.push(delivery);
        }
        response
    }
}

/// A call that is cancelled ends its requests as one that is closed does, but takes no further response.
async fn is_still_reading(responses: &mpsc::Sender<Result<ReceiveResponse>>) -> bool {
    let probe = async {
        responses.send(Ok(ReceiveResponse::default())).await.is_ok() && responses.reserve().await.is_ok()
    };
    tokio::time::timeout(FAREWELL_TIMEOUT, probe).await.unwrap_or(false) && !responses.is_closed()
}

fn take_confirmations(confirmed: &mut VecDeque<Confirmation>) -> ReceiveResponse {
    let mut response = ReceiveResponse::default();
    let mut bytes = 0;
    while bytes < RESPONSE_BYTES
        && let Some(confirmation) = confirmed.pop_front()
    {
        bytes += confirmation.encoded_len();
        response.confirmations.push(confirmation);
    }
    response
}
