//! What handlers answer with: a page, or a failure. Both get the same frame.

use std::sync::Arc;

use anabranch_client::{Error, ErrorCode};
use askama::Template;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};

use crate::params::{Link, Params};
use crate::{Console, format};

pub(crate) type Answer = Result<Response, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Section {
    None,
    Groups,
    Topics,
    Schemas,
    Mirrors,
    Cluster,
    Access,
}

/// How something stands, which is the name of a CSS class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tone {
    Plain,
    Good,
    Warn,
    Bad,
}

impl std::fmt::Display for Tone {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Plain => "plain",
            Self::Good => "good",
            Self::Warn => "warn",
            Self::Bad => "bad",
        })
    }
}

#[derive(Debug, Template)]
#[template(source = r#"<span class="badge {{ tone }}">{{ text }}</span>"#, ext = "html")]
pub(crate) struct Badge {
    pub(crate) tone: Tone,
    pub(crate) text: String,
}

impl askama::filters::HtmlSafe for Badge {}

impl Badge {
    pub(crate) fn new(tone: Tone, text: impl Into<String>) -> Self {
        Self { tone, text: text.into() }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Page {
    title: String,
    section: Section,
    /// The output of a template, and so the only text that the frame does not escape.
    body: String,
    /// The script fetches it again and again.
    is_live: bool,
    status: StatusCode,
    notice: Option<(Tone, String)>,
    /// It follows the notice, with its text.
    notice_link: Option<(Link, String)>,
}

impl Page {
    pub(crate) fn new(title: impl Into<String>, section: Section, body: &impl Template) -> Self {
        let body = body.render().expect("nothing in a template can fail");
        Self {
            title: title.into(),
            section,
            body,
            is_live: false,
            status: StatusCode::OK,
            notice: None,
            notice_link: None,
        }
    }

    pub(crate) fn live(self) -> Self {
        Self { is_live: true, ..self }
    }

    /// Says what the change that led here did. A link chooses among these, and cannot put its own words there.
    pub(crate) fn after(self, params: &Params) -> Self {
        let text = match params.text("done") {
            "created" => "The topic was created.",
            "deleted" => "The topic was deleted.",
            "grown" => "The partitions were added.",
            "saved" => "The configs were saved.",
            "produced" => "The record was written.",
            "paused" => {
                "The group was paused. Its members give up their partitions as they finish their records."
            }
            "resumed" => "The group was resumed.",
            "skipped" => "The record was skipped.",
            "reset" => "The offsets were reset.",
            "lanes" => "Lanes are on. The group now widens as its members need.",
            "admitted" => "Those clients may now have lanes.",
            "user-created" => "The user was created. It may do nothing until an ACL allows it.",
            "password-set" => "The password was set.",
            "user-deleted" => "The user was deleted. Its ACLs and quotas stay.",
            "acls-created" => "The ACLs were created.",
            "acl-deleted" => "The ACL was deleted.",
            "quota-set" => "The quota was saved.",
            _ => return self,
        };
        Self { notice: Some((Tone::Good, text.to_owned())), ..self }
    }

    pub(crate) fn with_notice_link(self, link: Link, text: String) -> Self {
        Self { notice_link: Some((link, text)), ..self }
    }

    /// Puts a warning before whatever else it has to say.
    pub(crate) fn warn(&mut self, warning: &str) {
        self.notice = Some(match self.notice.take() {
            Some((tone, text)) => (tone, format!("{warning} {text}")),
            None => (Tone::Warn, warning.to_owned()),
        });
    }

    pub(crate) fn answer(self) -> Answer {
        Ok(self.into_response())
    }

    /// The page with the failure at its top, so that what was typed into its form is not lost.
    pub(crate) fn refuse(self, Failure { status, message }: Failure) -> Answer {
        Self { status, notice: Some((Tone::Bad, message)), ..self }.answer()
    }

    /// Goes on to where a change leads, or shows its form again.
    pub(crate) fn unless(self, outcome: Result<Link, Failure>) -> Answer {
        outcome.map_or_else(|failure| self.refuse(failure), |link| Ok(link.redirect()))
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

#[derive(Debug, Template)]
#[template(path = "failure.html")]
pub(crate) struct Failure {
    status: StatusCode,
    message: String,
}

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure::new(StatusCode::BAD_REQUEST, message)
}

impl Failure {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// Shows it with the page's account of what was done, even if the login has ended meanwhile.
    pub(crate) fn after_a_change(self) -> Self {
        let status =
            if self.status == StatusCode::UNAUTHORIZED { StatusCode::FORBIDDEN } else { self.status };
        Self { status, ..self }
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    fn may_pass(&self) -> bool {
        self.status == StatusCode::SERVICE_UNAVAILABLE || self.status == StatusCode::BAD_GATEWAY
    }

    fn title(&self) -> &'static str {
        match self.status {
            StatusCode::BAD_GATEWAY => "The cluster cannot be reached",
            StatusCode::SERVICE_UNAVAILABLE => "The cluster cannot answer at present",
            StatusCode::NOT_FOUND => "Not found",
            StatusCode::FORBIDDEN => "Not allowed",
            _ => "That did not work",
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let status = match error.code() {
            Unavailable | TimedOut | TlsFailed => StatusCode::BAD_GATEWAY,
            _ if error.is_retriable() => StatusCode::SERVICE_UNAVAILABLE,
            Unauthenticated => StatusCode::UNAUTHORIZED,
            TopicNotAuthorized | GroupNotAuthorized | ClusterNotAuthorized | NotAllowed => {
                StatusCode::FORBIDDEN
            }
            UnknownTopic | UnknownGroup | UnknownPartition | UnknownUser | UnknownMirror => {
                StatusCode::NOT_FOUND
            }
            TopicExists | UserExists | GroupNotEmpty | ChangeRefused => StatusCode::CONFLICT,
            Internal | StorageFailed => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, format::sentence(error.message()))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        Page { status: self.status, ..Page::new(self.title(), Section::None, &self) }.into_response()
    }
}

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame {
    page: Page,
    user: Option<Arc<str>>,
    tabs: [(&'static str, &'static str, bool); 6],
}

/// Puts a page in its frame.
pub(crate) async fn frame(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    let session = console.session(request.headers());
    let login = session.as_ref().map_or(console.anonymous_login, |visitor| visitor.login);
    let user = session.and_then(|visitor| visitor.user);
    let is_repeatable = request.method().is_safe();
    let mut response = next.run(request).await;
    let Some(mut page) = response.extensions_mut().remove::<Page>() else { return response };
    let may_pass = matches!(page.status, StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE);
    page.is_live = is_repeatable && (page.is_live || may_pass && page.notice.is_none());
    page.body = console.forms.with_ticket(&page.body, login);
    let tabs = [
        ("/groups", "Groups", page.section == Section::Groups),
        ("/topics", "Topics", page.section == Section::Topics),
        ("/schemas", "Schemas", page.section == Section::Schemas),
        ("/mirrors", "Mirrors", page.section == Section::Mirrors),
        ("/cluster", "Cluster", page.section == Section::Cluster),
        ("/users", "Access", page.section == Section::Access),
    ];
    (page.status, Html(Frame { page, user, tabs }.to_string())).into_response()
}
