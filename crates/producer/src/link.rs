//! One produce stream to one broker, with the credit that the broker has given it.

use anabranch_api::message;
use anabranch_api::v1::{self, ProduceBatchesRequest, ProduceBatchesResponse, ProducedBatch};
use anabranch_client::routing::BrokerAddress;
use anabranch_transport::bulk::PRODUCE_BATCHES;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::builder::Settings;
use crate::{Acks, Client, Error, ErrorCode};

const QUEUED_REQUESTS: usize = 64;
/// Batches are gathered into requests of about this size.
pub(crate) const REQUEST_BYTES: usize = 256 << 10;

pub(crate) enum Event {
    Opened(mpsc::Sender<ProduceBatchesRequest>),
    Answered(ProduceBatchesResponse),
    Broke(Error),
}

/// Opens a stream, and tells of what happens on it. Dropping this closes the stream.
pub(crate) fn open(client: Client, broker: BrokerAddress) -> BoxStream<'static, Event> {
    let opening = async move {
        let (requests, responses) = match client.open_stream(&broker, PRODUCE_BATCHES, QUEUED_REQUESTS).await
        {
            Ok(opened) => opened,
            Err(error) => return stream::iter([Event::Broke(error)]).boxed(),
        };
        let ended = Error::new(ErrorCode::Unavailable, "it ended the stream");
        let responses = responses.chain(stream::iter([Err(ended)]));
        let BrokerAddress { id, address } = broker;
        let event = move |response| match response {
            Ok(response) => Event::Answered(response),
            Err(error) => Event::Broke(Error::context(error, format_args!("broker {id} at {address}"))),
        };
        stream::iter([Event::Opened(requests)]).chain(responses.map(event)).boxed()
    };
    stream::once(opening).flatten().boxed()
}

/// The sending side of a stream.
#[derive(Debug, Default)]
pub(crate) struct Link {
    /// Absent while the stream is opening.
    pub(crate) requests: Option<mpsc::Sender<ProduceBatchesRequest>>,
    pub(crate) credit_bytes: i64,
    /// When the broker last answered a batch.
    pub(crate) answered_at: Option<Instant>,
    gathered: Vec<ProducedBatch>,
    gathered_bytes: usize,
}

impl Link {
    pub(crate) fn has_room(&self) -> bool {
        self.credit_bytes > 0 && self.requests.as_ref().is_some_and(|requests| requests.capacity() > 0)
    }

    pub(crate) fn room_bytes(&self) -> usize {
        if self.has_room() { self.credit_bytes as usize } else { 0 }
    }

    /// Call only if it [has room](Self::has_room).
    pub(crate) fn push(&mut self, batch: ProducedBatch, settings: &Settings) {
        self.credit_bytes -= batch.batch.len() as i64;
        self.gathered_bytes += batch.batch.len();
        self.gathered.push(batch);
        if self.gathered_bytes >= REQUEST_BYTES {
            self.send(settings);
        }
    }

    /// Sends what has been pushed.
    pub(crate) fn send(&mut self, settings: &Settings) {
        let Some(requests) = self.requests.as_ref().filter(|_| !self.gathered.is_empty()) else { return };
        let transactional_id = settings.transactional_id.as_deref().unwrap_or("").to_owned();
        let acks = match settings.acks {
            Acks::None => v1::Acks::None,
            Acks::Leader => v1::Acks::Leader,
            Acks::All => v1::Acks::All,
        };
        let batches = std::mem::take(&mut self.gathered);
        self.gathered_bytes = 0;
        // There was room, so this fails only on a stream that has broken, and its events say so.
        let _ = requests.try_send(message!(ProduceBatchesRequest {
            acks: acks.into(),
            batches,
            transactional_id
        }));
    }
}
