//! ShareFetch and ShareAcknowledge (KIP-932). Both become one `request`, which goes through the member's share session
//! to the gateway, and comes back as one `response`.

mod request;
mod response;
mod sessions;

use std::future::pending;
use std::sync::Arc;

use anabranch_api::Error;
use anabranch_cluster::PartitionId;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_gateway::fetch::Payload;
use anabranch_gateway::share::{Departure, ShareFetches, ShareMember, SharePartitionRequest};
use anabranch_gateway::{Gateway, PartitionRef, Throttle, TopicRef};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareFetchRequest};
use tokio::runtime::Handle;
use tokio::time::timeout;

use self::request::ShareRequest;
use self::response::{Answer, Response};
pub(crate) use self::sessions::Sessions;
use self::sessions::{CLOSING_EPOCH, ConnectionId, OPENING_EPOCH, SessionKey};
use crate::apis::{Api, Serve, api};
use crate::call::{Call, message};
use crate::errors::Refusal;
use crate::groups::{self, check_share_member_id};
use crate::shape::Shape::{self, List, Rows, Since, Text};
use crate::shape::{BOOL, I8, I32, I64, UUID};

const ACKNOWLEDGED: Shape = Rows(&[UUID, Rows(&[I32, Rows(&[I64, I64, List(&I8)])])]);
const FORGOTTEN: Shape = Rows(&[UUID, List(&I32)]);
const FETCH: &[Shape] =
    &[Text, Text, I32, I32, I32, I32, I32, I32, Since(2, &I8), Since(2, &BOOL), ACKNOWLEDGED, FORGOTTEN];
const ACKNOWLEDGE: &[Shape] = &[Text, Text, I32, Since(2, &BOOL), ACKNOWLEDGED];

pub(crate) const APIS: &[Api] = &[
    api!(ShareFetch, ShareFetchRequest, 1..=2, FETCH, serve: Serve::ShareFetch),
    api!(ShareAcknowledge, ShareAcknowledgeRequest, 1..=2, ACKNOWLEDGE, serve: Serve::ShareAcknowledge),
];

/// The share requests of one connection. Dropping it ends the sessions that they opened.
#[derive(Debug)]
pub(crate) struct ShareRequests {
    gateway: Arc<Gateway>,
    sessions: Arc<Sessions>,
    /// Absent until the connection opens a session.
    connection: Option<ConnectionId>,
    /// Absent until it is needed, which on most connections is never.
    fetches: Option<Box<ShareFetches>>,
}

impl ShareRequests {
    pub(crate) fn new(gateway: Arc<Gateway>, sessions: Arc<Sessions>) -> Self {
        Self { gateway, sessions, connection: None, fetches: None }
    }

    /// Returns the response's body, and the client's pause for its quota.
    pub(crate) async fn fetch(
        &mut self,
        call: &Call,
        request: ShareFetchRequest,
        client_gone: impl Future,
    ) -> (Vec<Payload>, Throttle) {
        let request = ShareRequest::of_fetch(request, call.version);
        let (response, throttle) = self.serve(call, request, client_gone).await.unwrap_or_else(refused);
        (response.encode_as_fetch(), throttle)
    }

    pub(crate) async fn acknowledge(
        &mut self,
        call: &Call,
        request: ShareAcknowledgeRequest,
    ) -> (ShareAcknowledgeResponse, Throttle) {
        let request = ShareRequest::of_acknowledge(request, call.version);
        let (response, throttle) = self.serve(call, request, pending::<()>()).await.unwrap_or_else(refused);
        (response.into_acknowledge(), throttle)
    }

    async fn serve(
        &mut self,
        call: &Call,
        mut request: ShareRequest,
        client_gone: impl Future,
    ) -> Result<(Response, Throttle), Refusal> {
        let key = admit(call, &request).map_err(group_refusal)?;
        let fetched = match self.advance_session(call, &key, &request) {
            Ok(fetched) => fetched,
            Err(error) => {
                // Clients ask again at once, so the answer is held back as an empty one would be.
                if error == ResponseError::ShareSessionLimitReached {
                    let _ = timeout(request.params.max_wait, client_gone).await;
                }
                return Err(error.into());
            }
        };
        for id in fetched {
            request.partitions.entry(id).or_default().fetches = true;
        }

        let to_gateway = request.partitions.iter_mut().map(|(id, asked)| SharePartitionRequest {
            partition: PartitionRef {
                topic: TopicRef::Id(id.topic),
                index: id.index,
                current_leader_epoch: None,
            },
            acknowledgements: std::mem::take(&mut asked.acknowledgements),
            fetches: asked.fetches,
        });
        let to_gateway: Vec<_> = to_gateway.collect();
        let member = member_of(&key);
        let new_fetches = || Box::new(ShareFetches::new(self.gateway.clone(), crate::fetch::OPTIONS));
        let fetches = self.fetches.get_or_insert_with(new_fetches);
        let session_ended = self.sessions.ended(&key);
        let gone = async {
            tokio::select! {
                _ = client_gone => {}
                () = session_ended => {}
            }
        };
        let served = fetches.fetch(&call.caller, &member, request.params, &to_gateway, gone).await;
        if request.epoch == CLOSING_EPOCH {
            self.gateway.release_share_locks(&member, Departure::Closed).await;
        }

        let served = served.map_err(group_refusal)?;
        let outcomes = request.partitions.into_iter().zip(served.partitions);
        let answers = outcomes.filter_map(|((id, asked), outcome)| Answer::new(call, id, asked, outcome));
        let response =
            Response::new(call, answers.collect(), served.lock_duration_ms, served.throttle.time());
        Ok((response, served.throttle))
    }

    /// Returns the partitions to fetch from.
    fn advance_session(
        &mut self,
        call: &Call,
        key: &SessionKey,
        request: &ShareRequest,
    ) -> Result<Vec<PartitionId>, ResponseError> {
        let named = request.partitions.keys().copied();
        let in_session = match (request.epoch, &request.forgotten) {
            (CLOSING_EPOCH, _) => return self.sessions.close(key).map(|()| Vec::new()),
            (OPENING_EPOCH, None) => return Err(ResponseError::InvalidShareSessionEpoch),
            (OPENING_EPOCH, Some(_)) if request.acknowledges() => return Err(ResponseError::InvalidRequest),
            (OPENING_EPOCH, Some(_)) => {
                let connection = *self.connection.get_or_insert_with(ConnectionId::unique);
                let max_sessions = call.image().max_share_sessions(self.gateway.broker_id());
                self.sessions.open(key, connection, named.collect(), max_sessions)?
            }
            (epoch, None) => return self.sessions.advance(key, epoch, [], &[]).map(|_| Vec::new()),
            (epoch, Some(forgotten)) => self.sessions.advance(key, epoch, named, forgotten)?,
        };
        Ok(if request.is_renewal { Vec::new() } else { in_session })
    }
}

impl Drop for ShareRequests {
    fn drop(&mut self) {
        let Some(connection) = self.connection else { return };
        let ended = self.sessions.end_all_of(connection);
        // With no runtime the broker has stopped, and its locks have gone with it.
        let Ok(runtime) = Handle::try_current() else { return };
        let gateway = self.gateway.clone();
        runtime.spawn(async move {
            for key in ended {
                gateway.release_share_locks(&member_of(&key), Departure::Disconnected).await;
            }
        });
    }
}

/// What must hold before a request may touch a session.
fn admit(call: &Call, request: &ShareRequest) -> Result<SessionKey, Error> {
    call.image().require_share_groups()?;
    let group = request.group.as_ref().ok_or_else(|| request::invalid("the request names no group"))?;
    call.gateway.authorize(&call.caller, Operation::Read, Resource::Group(group))?;
    check_share_member_id(&request.member_id)?;
    request.check_renewal()?;
    Ok(SessionKey { group: group.clone(), member_id: request.member_id.clone() })
}

fn member_of(key: &SessionKey) -> ShareMember {
    ShareMember { group: key.group.clone(), id: key.member_id.clone() }
}

fn group_refusal(error: Error) -> Refusal {
    Refusal { code: groups::code(error.code()), message: message(&error) }
}

fn refused(refusal: Refusal) -> (Response, Throttle) {
    (Response::refused(refusal), Throttle::default())
}
