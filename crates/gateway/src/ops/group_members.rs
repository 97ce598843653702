//! A member's stream, which is relayed to its group's coordinator for as long as the member has the right.

use std::collections::BTreeSet;
use std::sync::Arc;

use anabranch_api::v1::join_group_request::Request as Asked;
use anabranch_api::v1::join_group_response::Response as Told;
use anabranch_api::v1::{JoinGroupRequest, JoinGroupResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{Gateway, invalid};

/// The coordinator matches a pattern against every topic. These are those that the member was not told of.
type Hidden = Arc<Mutex<BTreeSet<String>>>;

impl Gateway {
    pub(crate) async fn join_group<S: Stream<Item = JoinGroupRequest> + Send + 'static>(
        self: &Arc<Self>,
        caller: Caller,
        first: JoinGroupRequest,
        later: S,
    ) -> Result<impl Stream<Item = Result<JoinGroupResponse>> + use<S>> {
        let Some(Asked::Join(join)) = &first.request else {
            return Err(invalid("the first request must be `join`"));
        };
        let group = join.group.clone();
        let hidden = Hidden::default();
        self.authorize(&caller, Operation::Read, Resource::Group(&group))?;
        self.authorize_subscription(&caller, &first)?;

        let (refuse, refusals) = mpsc::channel(1);
        let gateway = self.clone();
        let member = caller.clone();
        let later = later.filter(move |request| {
            let allowed = gateway.authorize_subscription(&member, request);
            std::future::ready(allowed.map_err(|error| refuse.try_send(error)).is_ok())
        });
        let requests = stream::iter([first]).chain(later);
        let mut replaced = Box::pin(self.coordinator_replaced(&group)?);
        let joined = self.call_coordinator(&caller, &group, requests, |mut stub, request| async move {
            stub.join_group(request).await
        });
        let responses = tokio::select! {
            joined = joined => joined?,
            error = &mut replaced => return Err(error),
        };

        let revoked = self.until_rights_change(caller.clone(), group, hidden.clone());
        let endings =
            stream::select(replaced.into_stream(), stream::select(revoked, ReceiverStream::new(refusals)));
        let gateway = self.clone();
        // A broken connection to the coordinator becomes an error worth a retry. `None` marks the end.
        let relayed = responses
            .map(move |response| {
                Some(response.map(|told| gateway.hide(&caller, told, &hidden)).map_err(Error::from))
            })
            .chain(stream::iter([None]));
        let responses = stream::select(relayed, endings.map(|error| Some(Err(error))));
        Ok(tokio_stream::StreamExt::map_while(responses, |response| response))
    }

    fn authorize_subscription(&self, caller: &Caller, request: &JoinGroupRequest) -> Result<()> {
        let subscription = match &request.request {
            Some(Asked::Join(join)) => join.subscription.as_ref(),
            Some(Asked::Subscription(subscription)) => Some(subscription),
            _ => None,
        };
        self.authorize_topics(caller, Operation::Read, subscription.iter().flat_map(|asked| &asked.topics))
    }

    fn hide(&self, caller: &Caller, mut response: JoinGroupResponse, hidden: &Hidden) -> JoinGroupResponse {
        if let Some(Told::Assignment(assignment)) = &mut response.response {
            let may_know = |topic: &str| self.allows(caller, Operation::Describe, Resource::Topic(topic));
            hidden
                .lock()
                .extend(assignment.topics.extract_if(.., |one| !may_know(&one.topic)).map(|one| one.topic));
        }
        response
    }

    /// Yields once the member may no longer be in the group, or should come again for a topic that it may now see.
    fn until_rights_change(
        &self,
        caller: Caller,
        group: String,
        hidden: Hidden,
    ) -> impl Stream<Item = Error> + use<> {
        let watched = (!caller.is_unchecked()).then(|| {
            let audit_trail = self.admission.audit_trail.clone();
            self.until_refused(move |image| {
                audit_trail.authorize(image, &caller, Operation::Read, Resource::Group(&group))?;
                if hidden
                    .lock()
                    .iter()
                    .any(|topic| image.allows(&caller, Operation::Describe, Resource::Topic(topic)))
                {
                    return Err(Error::new(
                        ErrorCode::CoordinatorNotAvailable,
                        "the member's rights have grown",
                    ));
                }
                Ok(())
            })
        });
        stream::iter(watched).then(|refused| refused)
    }
}
