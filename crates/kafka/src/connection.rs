//! One client's connection. Requests take effect and are answered in order. Writes overlap with the writes before
//! them, and any other request waits until all before it are answered.

use std::sync::Arc;
use std::time::Duration;

use anabranch_cluster::{Caller, Proof};
use anabranch_gateway::admission::{Admission, Lease};
use anabranch_gateway::{Gateway, LoggedIn, Network, OtherConnection, Throttle};
use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, FetchRequest, ShareFetchRequest};
use tokio::time::{Instant, sleep_until, timeout};

use crate::apis::{self, Parsed, Request, Serve};
use crate::call::Call;
use crate::errors::Fault;
use crate::fetch::Fetches;
use crate::frames::Frames;
use crate::output::Output;
use crate::produce::Writes;
use crate::sasl::Sasl;
use crate::share::{Sessions, ShareRequests};

/// Kafka's default `connections.max.idle.ms`.
const MAX_IDLE: Duration = Duration::from_secs(600);
/// How long the request in hand and the writes in flight get to finish at shutdown.
const DRAIN_TIME: Duration = Duration::from_millis(200);
/// kafka-python overlooks a refusal that arrives together with the close.
const REFUSAL_LINGER: Duration = Duration::from_secs(1);

struct Connection {
    call: Call,
    /// The client id as it was sent, which `call` has in a tidied form.
    client_id: Vec<u8>,
    frames: Frames,
    output: Output,
    writes: Writes,
    fetches: Fetches,
    shares: ShareRequests,
    admission: Arc<Admission>,
    sasl: Sasl,
    /// Nothing is read until a pause for a quota is over.
    throttle: Throttle,
}

/// Gives the connection back if its client logs in and then begins HTTP/2.
pub(crate) async fn serve(
    gateway: Arc<Gateway>,
    network: Network,
    share_sessions: Arc<Sessions>,
    connection: OtherConnection,
) -> Option<LoggedIn> {
    let OtherConnection { incoming, outgoing, peer, subject, opening, admission, link, shutdown } =
        connection;
    let caller = Caller::anonymous(peer.ip(), &[]);
    let caller = match (&admission.authenticator, subject) {
        (None, _) => caller,
        (Some(_), Some(subject)) => caller.proved(&subject, Proof::Certificate),
        (Some(_), None) => Caller { proof: Proof::Missing, ..caller },
    };
    if caller.proof != Proof::Missing {
        link.set_authenticated();
    }
    let mut connection = Connection {
        writes: Writes::new(gateway.clone()),
        fetches: Fetches::new(gateway.clone()),
        shares: ShareRequests::new(gateway.clone(), share_sessions),
        call: Call { gateway, network, caller, version: 0 },
        client_id: Vec::new(),
        frames: Frames::new(incoming, opening, admission.clone(), link.clone()),
        output: Output::new(outgoing, admission.responses.clone(), link.clone()),
        sasl: Sasl::new(admission.clone(), link),
        admission,
        throttle: Throttle::default(),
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
        Err(Fault::Http2) if matches!(connection.call.caller.proof, Proof::Password { .. }) => {
            let (incoming, opening) = connection.frames.into_parts();
            let outgoing = connection.output.into_socket();
            return Some(LoggedIn { incoming, outgoing, opening, user: connection.call.caller });
        }
        Ok(()) | Err(Fault::LoginRefused) => {}
        Err(fault @ (Fault::Unauthenticated(_) | Fault::Refused(_))) => {
            connection.admission.audit_trail.record_failed_login(&connection.call.caller, &fault.to_string());
        }
        Err(Fault::Io(error)) => tracing::debug!(%peer, ?client_id, "a connection failed: {error}"),
        Err(fault) => tracing::warn!(%peer, ?client_id, "closed a connection: {fault}"),
    }
    None
}

impl Connection {
    async fn run(&mut self, stopping: impl Future) -> Result<(), Fault> {
        let mut stopping = std::pin::pin!(stopping);
        let mut idle = std::pin::pin!(sleep_until(Instant::now() + MAX_IDLE));
        let outcome = loop {
            let may_read = self.throttle.is_over() && self.writes.has_room(&self.admission.requests);
            if !may_read {
                self.frames.pause();
            }
            tokio::select! {
                biased;
                _ = &mut stopping => break Ok(()),
                () = self.writes.progress() => self.answer_writes().await?,
                () = &mut self.throttle, if !self.throttle.is_over() => {
                    idle.as_mut().reset(Instant::now() + MAX_IDLE);
                }
                frame = self.frames.next(), if may_read => {
                    match frame {
                        Ok(Some((token, _))) if self.sasl.awaits_bare_token() => {
                            Box::pin(self.sasl.take_bare_token(&mut self.call, &token, &mut self.output)).await?;
                        }
                        Ok(Some((frame, lease))) => match Request::parse(frame).and_then(|parsed| self.admit(parsed)) {
                            Ok(parsed) => self.handle(parsed, lease).await?,
                            Err(fault) => break Err(fault),
                        },
                        outcome => break outcome.map(drop),
                    }
                    idle.as_mut().reset(Instant::now() + MAX_IDLE);
                }
                () = &mut idle, if self.throttle.is_over() => break Ok(()),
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

    /// Refuses what a stranger may not ask, and anything from a user that has been deleted or whose token has expired.
    fn admit(&self, parsed: Parsed) -> Result<Parsed, Fault> {
        let Parsed::Request(Request { api, .. }) = &parsed else { return Ok(parsed) };
        match self.call.caller.proof {
            _ if api.key == ApiKey::ApiVersions || matches!(api.serve, Serve::Sasl) => {}
            Proof::Missing => return Err(Fault::Unauthenticated(api.key)),
            Proof::Password { .. } => {
                self.call
                    .image()
                    .check_caller(&self.call.caller)
                    .map_err(|error| Fault::Refused(error.to_string()))?;
            }
            Proof::Token if self.sasl.time_left().is_zero() => {
                return Err(Fault::Refused(
                    "its token has expired, and it did not authenticate again".to_owned(),
                ));
            }
            Proof::NotNeeded | Proof::Certificate | Proof::Token => {}
        }
        Ok(parsed)
    }

    async fn handle(&mut self, parsed: Parsed, lease: Lease) -> Result<(), Fault> {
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
        self.call.caller.api = request.api.name.into();
        let header = request.header;
        let _timer = crate::metrics::time(request.api.key);
        match request.api.serve {
            Serve::Produce => {
                self.throttle = self.writes.submit(&self.call, header, request.decode()?, lease).await?;
                return Ok(());
            }
            Serve::Sasl => {
                self.finish_writes().await?;
                if let Err(fault) = Box::pin(self.sasl.serve(&mut self.call, request, &mut self.output)).await
                {
                    let _ = timeout(REFUSAL_LINGER, self.frames.closed()).await;
                    return Err(fault);
                }
            }
            Serve::Fetch => {
                self.finish_writes().await?;
                let _lease = self.frames.keep_if_large(lease);
                let mut request: FetchRequest = request.decode()?;
                request.max_wait_ms = request.max_wait_ms.min(self.longest_wait_ms());
                let (body, throttle) = self.fetches.serve(&self.call, request, self.frames.closed()).await?;
                self.output.push(header, &body)?;
                self.throttle = throttle;
            }
            Serve::ShareFetch => {
                self.finish_writes().await?;
                let _lease = self.frames.keep_if_large(lease);
                let mut request: ShareFetchRequest = request.decode()?;
                request.max_wait_ms = request.max_wait_ms.min(self.longest_wait_ms());
                let (body, throttle) =
                    Box::pin(self.shares.fetch(&self.call, request, self.frames.closed())).await;
                self.output.push(header, &body)?;
                self.throttle = throttle;
            }
            Serve::ShareAcknowledge => {
                self.finish_writes().await?;
                let _lease = self.frames.keep_if_large(lease);
                let (response, throttle) =
                    Box::pin(self.shares.acknowledge(&self.call, request.decode()?)).await;
                self.output.push_bytes(header, apis::encode(&response, self.call.version)?)?;
                self.throttle = throttle;
            }
            Serve::With(handler) => {
                self.finish_writes().await?;
                let _lease = self.frames.keep_if_large(lease);
                self.output.push_bytes(header, handler(&self.call, request).await?)?;
            }
        }
        self.output.flush().await
    }

    /// A fetch may not wait for records that are written long after its token has expired.
    fn longest_wait_ms(&self) -> i32 {
        self.sasl.time_left().as_millis().try_into().unwrap_or(i32::MAX)
    }

    fn identify(&mut self, client_id: &Bytes) {
        if self.client_id != *client_id {
            self.client_id = client_id.to_vec();
            self.call.caller.relabel(client_id);
        }
    }
}
