//! Logging in and out, and giving each request its visitor.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anabranch_client::{CallerDescription, Client, ErrorCode};
use askama::Template;
use axum::Extension;
use axum::body::Body;
use axum::extract::{FromRequest, Request, State};
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use crate::forms::HELD;
use crate::guard::text;
use crate::page::{Answer, Failure, Page, Section, invalid};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::{Console, cookies, format};

/// They travel in a header, and one that is too large breaks the connections that all visitors share.
const MAX_CREDENTIAL_BYTES: usize = 4096;
/// How long somebody who is not logged in may take to send a form.
const STRANGERS_FORM_TIMEOUT: Duration = Duration::from_secs(10);

const SESSION_COOKIE: &str = "anabranch-session";

fn token(headers: &HeaderMap) -> Option<&str> {
    cookies::find(headers, SESSION_COOKIE)
}

/// An empty token removes the cookie.
fn with_cookie(headers: &HeaderMap, token: &str, is_https: bool, to: &str) -> Response {
    ([cookies::set(headers, SESSION_COOKIE, token, is_https)], Redirect::to(to)).into_response()
}

/// It holds for a form, also behind a proxy.
fn is_from_https(headers: &HeaderMap) -> bool {
    text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"))
}

impl Console {
    pub(crate) fn session(&self, headers: &HeaderMap) -> Option<Visitor> {
        self.sessions.find(token(headers)?, Instant::now())
    }

    fn end_session(&self, headers: &HeaderMap) {
        token(headers).into_iter().for_each(|token| self.sessions.close(token));
    }

    /// Begins a session in which `client` acts as `caller`, and leads on to `next`.
    pub(crate) fn open_session(
        &self,
        headers: &HeaderMap,
        client: Client,
        caller: CallerDescription,
        is_https: bool,
        next: &str,
    ) -> Response {
        self.end_session(headers);
        let user = caller.principal.strip_prefix("User:").unwrap_or(&caller.principal);
        let credential_id = caller.credential_id.into();
        let visitor = Visitor { user: Some(user.into()), client, login: uuid::Uuid::new_v4(), credential_id };
        let token = self.sessions.open(visitor, Instant::now(), self.login_lifetime);
        tracing::info!("{user:?} logged in to the console");
        with_cookie(headers, &token, is_https, local_path(next))
    }

    /// Ends the session if `response` shows that its password was changed, its user deleted, or its token not renewed.
    fn ends_session(&self, response: &Response, headers: &HeaderMap) -> bool {
        let has_ended = response.status() == StatusCode::UNAUTHORIZED;
        if has_ended {
            self.end_session(headers);
        }
        has_ended
    }

    /// `None` if the cluster authenticates. It is asked every time until it does, since a visitor must never come to
    /// act as the subject of the console's certificate.
    async fn anonymous(&self) -> anabranch_client::Result<Option<Visitor>> {
        if self.needs_login.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let needs_login = match describe_caller(&self.client).await {
            Err(error) if error.code() == ErrorCode::Unauthenticated => true,
            outcome => outcome?.authenticated,
        };
        self.needs_login.store(needs_login, Ordering::Relaxed);
        Ok((!needs_login).then(|| Visitor {
            user: None,
            client: self.client.clone(),
            login: self.anonymous_login,
            credential_id: Vec::new(),
        }))
    }
}

pub(crate) async fn describe_caller(client: &Client) -> anabranch_client::Result<CallerDescription> {
    client.make_contact().await?;
    client.describe_caller().await
}

/// Refuses a login whose user's password has been set since. The cluster would take it again if the old one came back.
pub(crate) async fn check_credential(
    Extension(visitor): Extension<Visitor>,
    request: Request,
    next: Next,
) -> Answer {
    if visitor.user.is_some()
        && visitor.client.describe_caller().await?.credential_id != visitor.credential_id
    {
        return Err(Failure::new(StatusCode::UNAUTHORIZED, "The password has changed."));
    }
    Ok(next.run(request).await)
}

/// Lets a request through with its [`Visitor`], or sends it to log in.
pub(crate) async fn admit(State(console): State<Arc<Console>>, mut request: Request, next: Next) -> Answer {
    let headers = request.headers().clone();
    let visitor = match console.session(&headers) {
        Some(visitor) => Some(visitor),
        None => console.anonymous().await?,
    };
    let login = visitor.as_ref().map(|visitor| visitor.login);
    visitor.into_iter().for_each(|visitor| drop(request.extensions_mut().insert(visitor)));
    if request.method() == Method::POST {
        return admit_form(&console, login, request, next).await;
    }
    let wanted = log_in_for(request.uri().path_and_query().map_or("", PathAndQuery::as_str));
    if login.is_none() {
        return Ok(wanted);
    }
    let response = console.forms.show(request, next).await;
    Ok(if console.ends_session(&response, &headers) { wanted } else { response })
}

async fn admit_form(console: &Console, login: Option<uuid::Uuid>, request: Request, next: Next) -> Answer {
    let (parts, body) = request.into_parts();
    let path = parts.uri.path().to_owned();
    let headers = parts.headers.clone();
    let reading = Params::from_request(Request::from_parts(parts.clone(), body), &());
    let Some(login) = login else {
        let reading = async {
            let _turn = console.strangers_forms.acquire().await;
            reading.await
        };
        let params = tokio::time::timeout(STRANGERS_FORM_TIMEOUT, reading).await;
        let params = params.unwrap_or_else(|_| Ok(Params::default()))?;
        return Ok(log_in_for(console.forms.hold(&path, params)));
    };
    let params = reading.await?;
    match console.forms.submit(Request::from_parts(parts, Body::empty()), &params, login, next).await {
        None => Ok(console.forms.hold(&path, params).redirect()),
        Some(response) if console.ends_session(&response, &headers) => {
            Ok(log_in_for(console.forms.hold(&path, params)))
        }
        Some(response) => Ok(response),
    }
}

fn log_in_for(wanted: impl std::fmt::Display) -> Response {
    Link::to("/login").with("next", wanted).redirect()
}

#[derive(Template)]
#[template(path = "login.html")]
struct Login<'a> {
    user: &'a str,
    next: &'a str,
    /// Where single sign-on begins.
    provider: Option<Link>,
}

pub(crate) fn page(console: &Console, user: &str, next: &str) -> Page {
    let provider = console.single_sign_on.as_ref().map(|_| Link::to("/login/provider").with("next", next));
    Page::new("Log in", Section::None, &Login { user, next, provider })
}

pub(crate) async fn form(State(console): State<Arc<Console>>, params: Params) -> Answer {
    let mut page = page(&console, params.text("user"), params.text("next"));
    if params.text("next").contains(&format!("?{HELD}=")) {
        page.warn("Nothing was done this time, since your login had ended. Log in, and the form comes back as you filled it in.");
    }
    page.answer()
}

pub(crate) async fn log_in(
    State(console): State<Arc<Console>>,
    headers: HeaderMap,
    params: Params,
) -> Answer {
    let user = params.text("user");
    let page = || page(&console, user, params.text("next"));
    // The rest of such a name would pass for the start of the password.
    if user.contains(':') {
        return page().refuse(invalid("A user's name has no colon."));
    }
    if user.len() + params.text("password").len() > MAX_CREDENTIAL_BYTES {
        return page().refuse(invalid("The user's name or the password is too long."));
    }
    if let Err(wait) = console.guesses.admit(user, Instant::now()) {
        let wait = format::counted(wait.as_secs_f64().ceil(), "second");
        let message = format!(
            "There were too many wrong passwords for this user, so this one was not tried. Wait {wait}."
        );
        return page().refuse(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
    }
    let client = console.client.with_credentials(user, params.text("password"));
    let next = local_path(params.text("next"));
    match describe_caller(&client).await {
        Ok(caller) if caller.authenticated => {
            console.guesses.forget(user);
            Ok(console.open_session(&headers, client, caller, is_from_https(&headers), next))
        }
        Ok(_) => {
            console.needs_login.store(false, Ordering::Relaxed);
            Ok(Redirect::to(next).into_response())
        }
        Err(error) if error.code() == ErrorCode::Unauthenticated => {
            page().refuse(Failure::new(StatusCode::UNAUTHORIZED, "Wrong user name or password."))
        }
        Err(error) => {
            console.guesses.take_back(user);
            page().refuse(error.into())
        }
    }
}

pub(crate) async fn log_out(State(console): State<Arc<Console>>, headers: HeaderMap) -> Response {
    console.end_session(&headers);
    with_cookie(&headers, "", is_from_https(&headers), "/login")
}

/// Browsers take `//host` and `/\host` for other sites, and drop tabs first.
fn local_path(path: &str) -> &str {
    let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_plain && path.starts_with('/') && !path.starts_with("//") { path } else { "/groups" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_never_leads_to_another_site() {
        assert_eq!(local_path("/group?name=a%2Fb"), "/group?name=a%2Fb");
        for path in ["", "https://a.example", "//a.example", "/\\a.example", "/\t/a.example", "/\r\nA: b"] {
            assert_eq!(local_path(path), "/groups");
        }
    }
}
