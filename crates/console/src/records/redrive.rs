//! Sending dead letters back, after a count of what would go where.

use std::sync::Arc;
use std::time::Duration;

use anabranch_client::{Client, ErrorCode, Topic};
use anabranch_consumer::TopicPartition;
use anabranch_tasks::redrive::{self, Cause, LetterId, Preview, Report};
use askama::Template;
use axum::extract::State;
use tokio_util::sync::CancellationToken;

use crate::page::{Answer, Failure, invalid};
use crate::params::{Link, Params};
use crate::topics::Subject;
use crate::{Console, format};

/// A run stops after this long, well before a proxy would give up on the request.
const RUN_TIME: Duration = Duration::from_secs(20);
/// A run reads what was previewed twice, first to see that it is the same.
const PREVIEW_TIME: Duration = Duration::from_secs(3);
const MAX_ROWS: usize = 100;

#[derive(Template)]
#[template(path = "topic/redrive.html")]
struct Redrive<'a> {
    topic: &'a Topic,
    task: &'a redrive::Redrive,
    report: &'a Report,
    /// The time ran out, and there is more.
    is_partial: bool,
}

impl Redrive<'_> {
    fn rows(&self) -> impl Iterator<Item = (&TopicPartition, &u64)> {
        self.report.sent.iter().take(MAX_ROWS)
    }

    fn link(&self) -> Link {
        Link::topic(&self.topic.name).then("redrive")
    }

    /// The letter that the run stopped at, if it can be passed over.
    fn obstacle(&self) -> Option<LetterId> {
        self.report.stopped_at.filter(|at| at.cause != Cause::Unconfirmed).map(|at| at.letter)
    }

    fn is_unconfirmed(&self) -> bool {
        self.report.stopped_at.is_some_and(|at| at.cause == Cause::Unconfirmed)
    }

    fn record_link(&self, letter: &LetterId) -> Link {
        Link::topic(self.task.topic()).then("records").then(letter.partition).then(letter.offset)
    }
}

async fn task(subject: &Subject, params: &Params) -> Result<redrive::Redrive, Failure> {
    let mut task = redrive::Redrive::of(&subject.client, &subject.topic.name).await?;
    if params.has("pass") {
        task.pass_over.push(params.text("pass").parse().map_err(|why| invalid(format::sentence(why)))?);
    }
    Ok(task)
}

pub(crate) async fn preview(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    show_preview(&console, &subject, &params, None).await
}

async fn show_preview(console: &Console, subject: &Subject, params: &Params, why: Option<Failure>) -> Answer {
    let mut task = task(subject, params).await?;
    task.dry_run = true;
    task.skip_invalid = true;
    let report = run_for(PREVIEW_TIME, console, &subject.client, &task).await?;
    answer(subject, &task, report, why)
}

pub(crate) async fn run(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    let run = async {
        let mut task = task(&subject, &params).await?;
        let unconfirmed = || invalid("Nothing was changed, since no preview was confirmed.");
        task.previewed = Some(Preview::parse(params.text("confirm")).ok_or_else(unconfirmed)?);
        task.skip_invalid = params.has("skip");
        let report = run_for(RUN_TIME, &console, &subject.client, &task).await?;
        Ok((task, report))
    };
    match run.await {
        Ok((task, report)) => answer(&subject, &task, report, None),
        Err(failure) => show_preview(&console, &subject, &params, Some(failure)).await,
    }
}

fn answer(subject: &Subject, task: &redrive::Redrive, mut report: Report, why: Option<Failure>) -> Answer {
    let is_partial = report.failure.take_if(|error| error.code() == ErrorCode::Closed).is_some();
    let page = subject.page("Redrive", &Redrive { topic: &subject.topic, task, report: &report, is_partial });
    let has_acted = !task.dry_run && report.records() + report.skipped > 0;
    match why.or(report.failure.map(Failure::from)) {
        Some(failure) if has_acted => page.refuse(failure.after_a_change()),
        Some(failure) => page.refuse(failure),
        None => page.answer(),
    }
}

async fn run_for(
    time: Duration,
    console: &Console,
    client: &Client,
    task: &redrive::Redrive,
) -> Result<Report, Failure> {
    let _turn = console.turn_to_read().await?;
    let stop = CancellationToken::new();
    let mut run = std::pin::pin!(task.run(client, &stop));
    if let Ok(report) = tokio::time::timeout(time, &mut run).await {
        return Ok(report?);
    }
    stop.cancel();
    Ok(run.await?)
}
