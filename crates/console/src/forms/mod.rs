//! What every form that changes something goes through. It acts once, and only for the login that was shown it.
//!
//! A page's forms carry a ticket: the id of the login, and a number that counts up. A form that is sent again gets the
//! first one's result. One that may not act is held, so that it can come back as it was filled in.

mod recent;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use uuid::Uuid;

use self::recent::Recent;
use crate::page::{Failure, Page};
use crate::params::{Link, Params};

/// Templates write this, and no user's text can, since that is escaped.
const BLANK_TICKET: &str = r#"<input type="hidden" name="ticket">"#;
/// The field of a link that names a form which is held.
pub(crate) const HELD: &str = "held";
/// Whoever logs in next is shown a held form, and must give these afresh.
const NEVER_HELD: [&str; 3] = ["confirm", "password", "password-again"];
const NOT_DONE: &str = "Nothing was done this time, since that form was too old or belonged to an earlier login. \
                        If you had sent it before, check whether it acted then.";

#[derive(Clone)]
struct Outcome {
    status: StatusCode,
    headers: HeaderMap,
    page: Option<Page>,
}

/// The same ticket with other fields is another change, as after going back to a form and editing it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Submission {
    number: u64,
    digest: u64,
}

#[derive(Default)]
struct Outcomes {
    recent: Recent<Submission, Shared<BoxFuture<'static, Outcome>>>,
    /// A ticket with a lower number may have been used, although its outcome is gone.
    forgotten_below: u64,
}

#[derive(Default)]
pub(crate) struct Forms {
    next_number: AtomicU64,
    hasher: RandomState,
    outcomes: Mutex<Outcomes>,
    held: Mutex<Recent<String, Params>>,
}

impl std::fmt::Debug for Forms {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Forms").finish_non_exhaustive()
    }
}

impl Forms {
    pub(crate) fn with_ticket(&self, html: &str, login: Uuid) -> String {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        html.replace(
            BLANK_TICKET,
            &format!(r#"<input type="hidden" name="ticket" value="{login}.{number}">"#),
        )
    }

    /// Runs a form's handler unless it has run already. `None` if the ticket is not good for this login.
    pub(crate) async fn submit(
        &self,
        mut request: Request<Body>,
        params: &Params,
        login: Uuid,
        next: Next,
    ) -> Option<Response> {
        let (owner, number) = params.text("ticket").split_once('.')?;
        let number: u64 = number.parse().ok()?;
        if owner.parse::<Uuid>().ok() != Some(login) || number >= self.next_number.load(Ordering::Relaxed) {
            return None;
        }
        let digest = self.hasher.hash_one((request.uri().path(), params));
        let submission = Submission { number, digest };
        request.extensions_mut().insert(params.clone());
        let outcome =
            self.outcomes.lock().find_or_start(submission, params.bytes(), || start(request, next))?;
        let Outcome { status, headers, page } = outcome.await;
        let mut response = (status, headers).into_response();
        page.into_iter().for_each(|page| drop(response.extensions_mut().insert(page)));
        Some(response)
    }

    /// Keeps a form that did nothing, and returns the link that shows it again.
    pub(crate) fn hold(&self, path: &str, params: Params) -> Link {
        let id = Uuid::new_v4().simple().to_string();
        let bytes = params.bytes();
        self.held.lock().insert(id.clone(), NEVER_HELD.into_iter().fold(params, Params::without), bytes);
        Link::at(path).with(HELD, id)
    }

    /// Shows a page. If its link names a held form, the page is filled in from that, and says that nothing was done.
    pub(crate) async fn show(&self, mut request: Request<Body>, next: Next) -> Response {
        let mut query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let Some(id) = query.find(|(name, _)| name == HELD).map(|(_, id)| id.into_owned()) else {
            return next.run(request).await;
        };
        let held = self.held.lock().get(&id).cloned();
        held.into_iter().for_each(|params| drop(request.extensions_mut().insert(params)));
        let mut response = next.run(request).await;
        if let Some(page) = response.extensions_mut().get_mut::<Page>() {
            page.warn(NOT_DONE);
        }
        response
    }
}

impl Outcomes {
    fn find_or_start(
        &mut self,
        submission: Submission,
        bytes: usize,
        start: impl FnOnce() -> BoxFuture<'static, Outcome>,
    ) -> Option<Shared<BoxFuture<'static, Outcome>>> {
        if let Some(outcome) = self.recent.get(&submission) {
            return Some(outcome.clone());
        }
        if submission.number < self.forgotten_below {
            return None;
        }
        let outcome = start().shared();
        for forgotten in self.recent.insert(submission, outcome.clone(), bytes) {
            self.forgotten_below = self.forgotten_below.max(forgotten.number + 1);
        }
        Some(outcome)
    }
}

/// The handler has a task of its own, since a browser drops the first request when a form is sent again.
fn start(request: Request<Body>, next: Next) -> BoxFuture<'static, Outcome> {
    let broke_off = |_| {
        let message = "The change broke off, and may or may not have been made.";
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, message).into_response()
    };
    let handler = tokio::spawn(next.run(request));
    Box::pin(async move {
        let (mut parts, _) = handler.await.unwrap_or_else(broke_off).into_parts();
        Outcome { status: parts.status, page: parts.extensions.remove(), headers: parts.headers }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_form_whose_outcome_is_forgotten_does_not_act_again() {
        let mut outcomes = Outcomes::default();
        let mut runs = 0;
        let mut submit = |number| {
            let start = || {
                runs += 1;
                std::future::pending().boxed()
            };
            outcomes.find_or_start(Submission { number, digest: 0 }, 6 << 20, start).is_some()
        };
        assert_eq!([1, 1, 2, 3, 1, 2].map(&mut submit), [true, true, true, true, false, true]);
        assert_eq!(runs, 3);
    }
}
