//! What the pages of topics share.

pub(crate) mod change;
pub(crate) mod configs;
pub(crate) mod create;
pub(crate) mod list;
pub(crate) mod partitions;
mod rates;

use std::time::{Duration, Instant};

use anabranch_client::{Client, FoundOffset, OffsetSpec, Topic};
use askama::Template;
use axum::RequestPartsExt;
use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::request::Parts;

use crate::format;
use crate::page::{Failure, Page, Section, invalid};
use crate::params::Link;
use crate::sessions::Visitor;
use crate::trends::{Figure, Trend, Trends};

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

    pub(crate) fn stored_name(&self) -> &str {
        stored_name(&self.topic)
    }

    /// Puts the topic's name and tabs above `body`.
    pub(crate) fn page(&self, tab: &str, body: &impl Template) -> Page {
        let is_stored = self.topic.lanes.is_none();
        let is_ours = !self.topic.internal;
        let tabs = [
            (self.link(), "Partitions", true),
            (self.link().then("records"), "Records", true),
            (self.link().then("produce"), "Produce", is_stored && is_ours && self.topic.mirror.is_empty()),
            (self.link().then("schemas"), "Schemas", is_ours),
            (self.link().then("configs"), "Configs", is_stored),
        ];
        let tabs = tabs.into_iter().filter(|tab| tab.2).map(|(link, name, _)| (link, name, name == tab));
        let heading = Heading { topic: &self.topic, tabs: tabs.collect(), body };
        Page::new(format!("{tab} · {}", self.topic.name), Section::Topics, &heading)
    }
}

/// The topic that its records were written to, which is another if it is a view of lanes.
pub(crate) fn stored_name(topic: &Topic) -> &str {
    topic.lanes.as_ref().map_or(&topic.name, |view| &view.source)
}

/// What one partition holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogRange {
    pub(crate) start: i64,
    pub(crate) end: i64,
    pub(crate) bytes: i64,
    /// Absent if the cluster has no bucket.
    pub(crate) remote_bytes: Option<i64>,
}

impl LogRange {
    pub(crate) fn new(start: &FoundOffset, end: &FoundOffset) -> Option<Self> {
        Some(Self {
            start: start.offset?,
            end: end.offset?.max(start.offset?),
            bytes: end.size_bytes.unwrap_or(0),
            remote_bytes: end.remote_bytes,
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
    /// The sum of the end offsets, as it has been sampled.
    written: Option<Trend>,
}

impl Totals {
    fn observe(trends: &Trends, id: &[u8], ranges: &[Option<LogRange>]) -> Self {
        let sum = |figure: fn(LogRange) -> i64| ranges.iter().map(|one| one.map(figure)).sum::<Option<i64>>();
        let observe = |written| trends.observe(Figure::Written(id.to_vec()), written, Instant::now());
        Self {
            offsets: sum(|range| range.end - range.start),
            bytes: sum(|range| range.bytes),
            written: sum(|range| range.end).map(observe),
        }
    }

    fn rate(&self) -> Option<f64> {
        self.written.as_ref()?.slope()
    }

    fn shown(&self) -> [String; 3] {
        [
            format::known(self.rate(), format::rate),
            format::known(self.offsets, format::count),
            format::known(self.bytes, format::bytes),
        ]
    }
}
