//! Who is calling, and what they may do. The cluster decides both, with the caller's own password or token.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anabranch_catalog::{Code, Refusal, subjects};
use anabranch_client::{AclOperation, Client, Error, ErrorCode};
use anabranch_transport::browsers::text;
use anabranch_transport::oidc::MAX_TOKEN_BYTES;
use axum::extract::{Request, State};
use axum::middleware::Next;
use base64::prelude::*;

use super::Registry;
use super::exchange::Answer;

const TOPICS_PER_CHECK: usize = 5000;

#[derive(Clone, Debug)]
pub(super) struct Caller {
    pub(super) principal: String,
    /// Absent where the cluster lets everybody do everything.
    client: Option<Client>,
}

pub(super) async fn admit(State(registry): State<Arc<Registry>>, mut request: Request, next: Next) -> Answer {
    let authorization = text(request.headers(), "authorization").map(str::to_owned);
    request.extensions_mut().insert(registry.identify(authorization.as_deref()).await?);
    Ok(next.run(request).await)
}

impl Registry {
    async fn identify(&self, authorization: Option<&str>) -> Result<Caller, Refusal> {
        let client = match &self.callers {
            None => self.client.clone(),
            Some(callers) if self.cluster_authenticates(callers).await? => log_in(callers, authorization)?,
            Some(_) => return Ok(Caller { principal: "User:ANONYMOUS".to_owned(), client: None }),
        };
        client.make_contact().await.map_err(refusal)?;
        let caller = client.describe_caller().await.map_err(refusal)?;
        Ok(Caller { principal: caller.principal, client: caller.authenticated.then_some(client) })
    }

    /// It is asked every time until it does, since a caller must never come to have the registry's own rights.
    async fn cluster_authenticates(&self, callers: &Client) -> Result<bool, Refusal> {
        if self.needs_login.load(Ordering::Relaxed) {
            return Ok(true);
        }
        let described = async {
            callers.make_contact().await?;
            callers.describe_caller().await
        };
        let needs_login = match described.await {
            Err(error) if error.code() == ErrorCode::Unauthenticated => true,
            outcome => outcome.map_err(refusal)?.authenticated,
        };
        self.needs_login.fetch_or(needs_login, Ordering::Relaxed);
        Ok(needs_login)
    }
}

fn log_in(callers: &Client, authorization: Option<&str>) -> Result<Client, Refusal> {
    // One that is too large would break the connections that all callers share.
    let authorization = authorization.filter(|header| header.len() <= MAX_TOKEN_BYTES).unwrap_or_default();
    let (scheme, credential) = authorization.split_once(' ').unwrap_or_default();
    if scheme.eq_ignore_ascii_case("Bearer") {
        return callers
            .with_token(credential.trim())
            .map_err(|error| Code::Unauthenticated.because(error.message()));
    }
    let decoded =
        BASE64_STANDARD.decode(credential.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("Basic"));
    let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
    let (user, password) = decoded.split_once(':').ok_or_else(|| {
        Code::Unauthenticated
            .because("The registry needs a user of the cluster, by Basic authentication or a Bearer token.")
    })?;
    Ok(callers.with_credentials(user, password))
}

fn refusal(error: Error) -> Refusal {
    match error.code() {
        ErrorCode::Unauthenticated | ErrorCode::TokenExpired => {
            Code::Unauthenticated.because(error.message())
        }
        ErrorCode::TopicNotAuthorized | ErrorCode::ClusterNotAuthorized => {
            Code::Forbidden.because(error.message())
        }
        _ => Code::StoreFailed.because(format!("The cluster cannot be asked about the caller: {error}")),
    }
}

impl Caller {
    /// Needs the right on a subject's topic or, without a subject, on the cluster.
    pub(super) async fn require(
        &self,
        operation: AclOperation,
        subject: Option<&str>,
    ) -> Result<(), Refusal> {
        let Some(client) = &self.client else { return Ok(()) };
        let topics = Vec::from_iter(subject.map(|subject| subjects::topic_of(subject).to_owned()));
        client.check_rights(operation, topics, true).await.map(drop).map_err(refusal)
    }

    /// The items whose subjects the caller may know of.
    pub(super) async fn visible<T>(
        &self,
        mut items: Vec<T>,
        subject_of: impl Fn(&T) -> &str,
    ) -> Result<Vec<T>, Refusal> {
        let Some(client) = &self.client else { return Ok(items) };
        let topics = Vec::from_iter(items.iter().map(|item| subjects::topic_of(subject_of(item)).to_owned()));
        let mut allowed = Vec::new();
        for topics in topics.chunks(TOPICS_PER_CHECK) {
            allowed.extend(
                client.check_rights(AclOperation::Describe, topics.to_vec(), false).await.map_err(refusal)?,
            );
        }
        let mut allowed = allowed.into_iter();
        items.retain(|_| allowed.next() == Some(true));
        Ok(items)
    }

    /// The first of these subjects that the caller may not know of.
    pub(super) async fn first_hidden<'a>(
        &self,
        subjects: BTreeSet<&'a str>,
    ) -> Result<Option<&'a str>, Refusal> {
        let visible =
            BTreeSet::from_iter(self.visible(Vec::from_iter(subjects.iter().copied()), |name| name).await?);
        Ok(subjects.difference(&visible).next().copied())
    }

    /// As [`visible`](Self::visible), for the uses of one schema. It fails if it would leave none.
    pub(super) async fn visible_uses<T>(
        &self,
        uses: Vec<T>,
        subject_of: impl Fn(&T) -> &str,
    ) -> Result<Vec<T>, Refusal> {
        let first = uses.first().map(|first| subject_of(first).to_owned());
        let first = first.ok_or_else(|| Code::SchemaNotFound.because("Schema not found."))?;
        let visible = self.visible(uses, subject_of).await?;
        if !visible.is_empty() {
            return Ok(visible);
        }
        // This is for the audit trail. Its message would tell the caller the subject.
        let _ = self.require(AclOperation::Describe, Some(&first)).await;
        Err(Code::Forbidden
            .because(format!("{} may describe no subject that has this schema.", self.principal)))
    }
}
