//! The list of topics, and what the pages of one topic share.

pub(crate) mod change;
pub(crate) mod configs;
pub(crate) mod create;
pub(crate) mod partitions;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_client::{Client, FoundOffset, OffsetSpec, Topic, TopicSummary};
use askama::Template;
use axum::extract::{FromRequestParts, RawPathParams, State};
use axum::http::request::Parts;
use axum::{Extension, RequestPartsExt};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::page::{Answer, Failure, Page, Pager, Section, invalid};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::trends::{Figure, Trends};
use crate::{Console, format};

const PAGE: (&str, usize) = ("topics", 50);
const CALLS_AT_ONCE: usize = 16;
/// It is longer than a broker waits for a silent leader, so that the other partitions' answers still come.
const TIMEOUT: Duration = Duration::from_secs(8);

/// The topic that the path names, and the visitor's client.
#[derive(Debug)]
pub(crate) struct Subject {
    pub(crate) client: Client,
    pub(crate) topic: Topic,
}

impl<S: Send + Sync> FromRequestParts<S> for Subject {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let path =
            parts.extract::<RawPathParams>().await.map_err(|_| invalid("The address is not UTF-8."))?;
        let name = path.iter().next().map_or("", |(_, name)| name);
        let client = parts.extensions.get::<Visitor>().expect("it was admitted").client.clone();
        Ok(Self { topic: client.describe_topic(name).await?, client })
    }
}

#[derive(Template)]
#[template(path = "topic/heading.html")]
struct Heading<'a, T: Template> {
    topic: &'a Topic,
    tabs: Vec<(Link, &'static str, bool)>,
    body: &'a T,
}

impl Subject {
    pub(crate) fn link(&self) -> Link {
        Link::topic(&self.topic.name)
    }

    /// Puts the topic's name and tabs above `body`.
    pub(crate) fn page(&self, tab: &str, body: &impl Template) -> Page {
        let is_stored = self.topic.lanes.is_none();
        let is_ours = !self.topic.internal;
        let tabs = [
            (self.link(), "Partitions", true),
            (self.link().then("records"), "Records", true),
            (self.link().then("produce"), "Produce", is_stored && is_ours),
            (self.link().then("configs"), "Configs", is_stored),
        ];
        let tabs = tabs.into_iter().filter(|tab| tab.2).map(|(link, name, _)| (link, name, name == tab));
        let heading = Heading { topic: &self.topic, tabs: tabs.collect(), body };
        Page::new(format!("{tab} · {}", self.topic.name), Section::Topics, &heading)
    }
}

/// What one partition holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogRange {
    pub(crate) start: i64,
    pub(crate) end: i64,
    pub(crate) bytes: i64,
}

impl LogRange {
    pub(crate) fn new(start: &FoundOffset, end: &FoundOffset) -> Option<Self> {
        Some(Self {
            start: start.offset?,
            end: end.offset?.max(start.offset?),
            bytes: end.size_bytes.unwrap_or(0),
        })
    }
}

/// By partition, and `None` for one whose leader does not answer. It does not wait for such a leader.
async fn ranges(client: &Client, topic: &str) -> anabranch_client::Result<Vec<Option<LogRange>>> {
    let find = |spec| client.list_offsets_once(topic, &[], spec, TIMEOUT);
    let (starts, ends) = tokio::try_join!(find(OffsetSpec::Earliest), find(OffsetSpec::Latest))?;
    Ok(starts.into_iter().zip(ends).map(|(start, end)| LogRange::new(&start.ok()?, &end.ok()?)).collect())
}

/// The figures of a whole topic. They are absent unless every partition's are known.
#[derive(Debug, Default)]
struct Totals {
    offsets: Option<i64>,
    bytes: Option<i64>,
    rate: Option<f64>,
}

impl Totals {
    fn observe(trends: &Trends, id: &[u8], ranges: &[Option<LogRange>]) -> Self {
        let sum = |figure: fn(LogRange) -> i64| ranges.iter().map(|one| one.map(figure)).sum::<Option<i64>>();
        let observe = |written| trends.observe(Figure::Written(id.to_vec()), written, Instant::now());
        Self {
            offsets: sum(|range| range.end - range.start),
            bytes: sum(|range| range.bytes),
            rate: sum(|range| range.end).and_then(|written| observe(written).slope()),
        }
    }

    fn shown(&self) -> [String; 3] {
        [
            format::known(self.rate, format::rate),
            format::known(self.offsets, format::count),
            format::known(self.bytes, format::bytes),
        ]
    }
}

#[derive(Template)]
#[template(path = "topics.html")]
struct Topics<'a> {
    params: &'a Params,
    rows: Vec<(TopicSummary, Totals)>,
    /// ACLs may hide some.
    has_login: bool,
    pager: Pager,
}

pub(crate) async fn list(
    State(console): State<Arc<Console>>,
    Extension(Visitor { client, user, .. }): Extension<Visitor>,
    params: Params,
) -> Answer {
    let mut topics = client.list_all_topics().await?;
    let wanted = params.text("search").trim().to_lowercase();
    topics
        .retain(|one| (!one.internal || params.has("internal")) && one.name.to_lowercase().contains(&wanted));
    let link = Link::to("/topics").keeping(&params, &["search", "internal"]);
    let pager = Pager::cut(&mut topics, PAGE, (&params, "page"), &link)?;
    let client = &client;
    let trends = &console.trends;
    let row = |topic: TopicSummary| async move {
        if topic.lanes.is_some() {
            return Ok((topic, Totals::default()));
        }
        let totals = match ranges(client, &topic.name).await {
            Ok(ranges) => Totals::observe(trends, &topic.id, &ranges),
            Err(error)
                if error.is_retriable()
                    && error.code() != anabranch_client::ErrorCode::LeaderNotAvailable =>
            {
                return Err(error);
            }
            // Such as a topic that was deleted since it was listed.
            Err(_) => Totals::default(),
        };
        Ok((topic, totals))
    };
    let rows = stream::iter(topics).map(row).buffered(CALLS_AT_ONCE).try_collect().await?;
    Page::new("Topics", Section::Topics, &Topics { params: &params, rows, has_login: user.is_some(), pager })
        .live()
        .after(&params)
        .answer()
}
