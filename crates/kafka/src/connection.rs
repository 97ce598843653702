//! One client's connection. Requests take effect and are answered in order. Writes overlap with the writes before
//! them, and any other request waits until all before it are answered.

use std::sync::Arc;
use std::time::Duration;

use anabranch_broker::Rest;
use anabranch_gateway::{Gateway, Network};
use anabranch_service::{Caller, OtherConnection};
use bytes::Bytes;
use tokio::time::{Instant, sleep_until, timeout};

use crate::apis::{self, Parsed, Request, Serve};
use crate::call::Call;
use crate::errors::Fault;
use crate::fetch::{self, Session};
use crate::frames::Frames;
use crate::output::Output;
use crate::produce::Writes;

/// Kafka's default `connections.max.idle.ms`.
const MAX_IDLE: Duration = Duration::from_secs(600);
/// How long the request in hand and the writes in flight get to finish at shutdown.
const DRAIN_TIME: Duration = Duration::from_millis(200);

struct Connection {
    call: Call,
    /// The client id as it was sent, which `call` has in a tidied form.
    client_id: Vec<u8>,
    frames: Frames,
    output: Output,
    writes: Writes,
    session: Option<Session>,
    rest: Rest,
}

pub(crate) async fn serve(gateway: Arc<Gateway>, network: Network, connection: OtherConnection) {
    let OtherConnection { socket, peer, opening, shutdown } = connection;
    let (incoming, outgoing) = socket.into_split();
    let caller = Caller::anonymous(peer.ip(), &[]);
    let mut connection = Connection {
        writes: Writes::new(gateway.appender(&caller)),
        call: Call { gateway, network, caller, version: 0 },
        client_id: Vec::new(),
        frames: Frames::new(incoming, opening),
        output: Output::new(outgoing),
        session: None,
        rest: Rest::default(),
    };
    let outcome = {
        let mut served = std::pin::pin!(connection.run(shutdown.cancelled()));
        match shutdown.run_until_cancelled(served.as_mut()).await {
            Some(outcome) => outcome,
            None => timeout(DRAIN_TIME, served).await.unwrap_or(Ok(())),
        }
    };
    let client_id = &connection.call.caller.client_id;
    match outcome {
        Ok(()) => {}
        Err(Fault::Io(error)) => tracing::debug!(%peer, ?client_id, "a connection failed: {error}"),
        Err(fault) => tracing::warn!(%peer, ?client_id, "closed a connection: {fault}"),
    }
}

impl Connection {
    async fn run(&mut self, stopping: impl Future) -> Result<(), Fault> {
        let mut stopping = std::pin::pin!(stopping);
        let mut idle = std::pin::pin!(sleep_until(Instant::now() + MAX_IDLE));
        let outcome = loop {
            tokio::select! {
                biased;
                _ = &mut stopping => break Ok(()),
                () = self.writes.progress() => self.answer_writes().await?,
                frame = self.frames.next(), if self.writes.has_room() => {
                    match frame.and_then(|frame| frame.map(Request::parse).transpose()) {
                        Ok(Some(parsed)) => self.handle(parsed).await?,
                        outcome => break outcome.map(drop),
                    }
                    idle.as_mut().reset(Instant::now() + MAX_IDLE);
                }
                () = &mut idle => break Ok(()),
            }
        };
        // What came before the end, or before a request that cannot be read, still gets its answer.
        let finished = self.finish_writes().await;
        outcome.and(finished)
    }

    async fn answer_writes(&mut self) -> Result<(), Fault> {
        let answered = self.writes.answer(&self.call, &mut self.output);
        self.output.flush().await.and(answered)
    }

    async fn finish_writes(&mut self) -> Result<(), Fault> {
        while !self.writes.is_empty() {
            self.writes.progress().await;
            self.answer_writes().await?;
        }
        Ok(())
    }

    async fn handle(&mut self, parsed: Parsed) -> Result<(), Fault> {
        let request = match parsed {
            Parsed::Request(request) => request,
            Parsed::ApiVersionsTooNew(header) => {
                self.finish_writes().await?;
                self.output.push_bytes(header, apis::api_versions_too_new()?)?;
                return self.output.flush().await;
            }
        };
        self.identify(&request.client_id);
        self.call.version = request.version;
        let header = request.header;
        let _timer = crate::metrics::time(request.api.key);
        match request.api.serve {
            Serve::Produce => return self.writes.submit(&self.call, header, request.decode()?),
            Serve::Fetch => {
                self.finish_writes().await?;
                let body = fetch::fetch(
                    &self.call,
                    request.decode()?,
                    &mut self.session,
                    &mut self.rest,
                    self.frames.closed(),
                );
                self.output.push(header, &body.await?)?;
            }
            Serve::With(handler) => {
                self.finish_writes().await?;
                self.output.push_bytes(header, handler(&self.call, request).await?)?;
            }
        }
        self.output.flush().await
    }

    fn identify(&mut self, client_id: &Bytes) {
        if self.client_id != *client_id {
            self.client_id = client_id.to_vec();
            self.call.caller.relabel(client_id);
        }
    }
}
