//! The mirrors, and how far each has got.

use anabranch_client::{Mirror, MirrorState, MirrorStatus, MirroredTopic};
use askama::Template;
use axum::Extension;
use futures_util::future::join_all;

use crate::format;
use crate::lists::Pager;
use crate::page::{Answer, Badge, Page, Section, Tone};
use crate::params::{Link, Params};
use crate::sessions::Visitor;

/// A mirror's topics, summed up.
struct Summary {
    state: Badge,
    /// These two are absent while some topic's lag is not known.
    lag_records: Option<i64>,
    lag_ms: Option<i64>,
}

#[derive(Template)]
#[template(path = "mirrors.html")]
struct List {
    rows: Vec<(Mirror, Option<Summary>)>,
    pager: Pager,
}

#[derive(Template)]
#[template(path = "mirror.html")]
struct Detail {
    mirror: Mirror,
    summary: Summary,
    status: MirrorStatus,
    topic_pager: Pager,
    group_pager: Pager,
}

pub(crate) async fn list(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let mut mirrors = visitor.client.list_mirrors().await?;
    let pager = Pager::cut(&mut mirrors, ("mirrors", 20), (&params, "page"), &Link::to("/mirrors"))?;
    let statuses = join_all(mirrors.iter().map(|mirror| visitor.client.mirror_status(&mirror.name))).await;
    let summaries = statuses.iter().map(|status| status.as_ref().ok().map(Summary::of));
    let rows = mirrors.into_iter().zip(summaries).collect();
    Page::new("Mirrors", Section::Mirrors, &List { rows, pager }).live().answer()
}

pub(crate) async fn show(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let name = params.text("name");
    let mut status = visitor.client.mirror_status(name).await?;
    let summary = Summary::of(&status);
    status.topics.sort_by_key(|topic| (topic.problem.is_empty(), topic.caught_up));
    status.groups.sort_by_key(|group| group.join_waits_for.is_empty());
    let link = |other_page| Link::mirror(name).keeping(&params, &[other_page]);
    let topic_pager = Pager::cut(&mut status.topics, ("topics", 50), (&params, "topics"), &link("groups"))?;
    let group_pager = Pager::cut(&mut status.groups, ("groups", 50), (&params, "groups"), &link("topics"))?;
    let mirror = status.mirror.take().unwrap_or_default();
    let body = Detail { mirror, summary, status, topic_pager, group_pager };
    Page::new(name, Section::Mirrors, &body).live().answer()
}

impl Summary {
    fn of(status: &MirrorStatus) -> Self {
        let copied = || status.topics.iter().filter(|topic| topic.state() != MirrorState::Promoted);
        let state = status.mirror.as_ref().map_or(MirrorState::Unspecified, Mirror::state);
        Self {
            state: badge(state, !status.problems.is_empty(), copied().all(|topic| topic.caught_up)),
            lag_records: copied().map(|topic| topic.lag_records).sum(),
            lag_ms: copied().try_fold(0, |most, topic| Some(topic.lag_ms?.max(most))),
        }
    }
}

fn badge(state: MirrorState, has_problem: bool, has_caught_up: bool) -> Badge {
    match state {
        MirrorState::Stopped => Badge::new(Tone::Bad, "Stopped"),
        MirrorState::Paused => Badge::new(Tone::Warn, "Paused"),
        MirrorState::Promoting => Badge::new(Tone::Warn, "Promoting"),
        MirrorState::Promoted if has_problem => Badge::new(Tone::Bad, "Written at the source"),
        MirrorState::Promoted => Badge::new(Tone::Plain, "Promoted"),
        MirrorState::Copying if has_problem => Badge::new(Tone::Bad, "Failing"),
        MirrorState::Copying if has_caught_up => Badge::new(Tone::Good, "Caught up"),
        MirrorState::Copying => Badge::new(Tone::Warn, "Copying"),
        _ => Badge::new(Tone::Plain, "Unknown"),
    }
}

impl Detail {
    fn state(&self, topic: &MirroredTopic) -> Badge {
        badge(topic.state(), !topic.problem.is_empty(), topic.caught_up)
    }

    /// How many of the source's offsets are here, until the topic has caught up.
    fn copied(&self, topic: &MirroredTopic) -> Option<i64> {
        topic.lag_records.filter(|lag| *lag > 0 && !topic.caught_up).map(|lag| topic.source_records - lag)
    }

    fn throttle(&self) -> Option<String> {
        let rate = self.mirror.settings.as_ref()?.max_bytes_per_second();
        (rate > 0).then(|| format::bytes(rate))
    }
}

fn behind_by(ms: &Option<i64>) -> String {
    format::known(*ms, format::duration)
}
