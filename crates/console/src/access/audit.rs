//! The audit trail.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_tasks::audit::{AuditEvent, AuditFilter, AuditSearch, OUTCOMES};
use anabranch_tasks::time::datetime_ms;
use askama::Template;
use axum::Extension;
use axum::extract::State;

use super::{PAGE_ROWS, page};
use crate::page::{Answer, Failure, invalid};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::{Console, format};

const FILTERS: [&str; 7] = ["search", "principal", "action", "resource", "outcome", "since", "until"];
/// A page begins no further step after this long, and offers to go on.
const SEARCH_TIME: Duration = Duration::from_secs(2);

#[derive(Template)]
#[template(path = "access/audit.html")]
struct Audit<'a> {
    params: &'a Params,
    /// Newest first.
    events: Vec<AuditEvent>,
    older: Option<Link>,
}

fn time(params: &Params, name: &str) -> Result<Option<i64>, Failure> {
    let given = Some(params.text(name).trim()).filter(|text| !text.is_empty());
    given.map(datetime_ms).transpose().map_err(|expected| invalid(format!("For {name}, {expected}.")))
}

pub(crate) async fn list(
    State(console): State<Arc<Console>>,
    Extension(visitor): Extension<Visitor>,
    params: Params,
) -> Answer {
    let text = |name| params.text(name).trim().to_owned();
    let filter = AuditFilter {
        since_ms: time(&params, "since")?,
        until_ms: time(&params, "until")?,
        principal: text("principal"),
        action: text("action"),
        resource: text("resource"),
        outcome: text("outcome"),
        text: text("search"),
    };
    let _turn = console.readers.acquire().await;
    let began = Instant::now();
    let mut search = AuditSearch::begin(&visitor.client, &filter, params.number("before")?).await?;
    let mut events = Vec::new();
    while events.len() < PAGE_ROWS && search.rest().is_some() && began.elapsed() < SEARCH_TIME {
        events.extend(search.step(PAGE_ROWS - events.len()).await?);
    }
    let older =
        search.rest().map(|offset| Link::to("/audit").keeping(&params, &FILTERS).with("before", offset));
    page(&visitor, "Audit", &Audit { params: &params, events, older }).answer()
}
