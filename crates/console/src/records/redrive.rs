//! Sending dead letters back, after a count of what would go where.

use std::sync::Arc;
use std::time::Duration;

use anabranch_client::{Client, ErrorCode, Topic};
use anabranch_consumer::TopicPartition;
use anabranch_tasks::redrive::{self, Report};
use askama::Template;
use axum::extract::State;
use axum::http::StatusCode;
use tokio_util::sync::CancellationToken;

use crate::page::{Answer, Failure};
use crate::params::{Link, Params};
use crate::topics::Subject;
use crate::{Console, format};

/// A run stops after this long, well before a proxy would give up on the request.
const RUN_TIME: Duration = Duration::from_secs(20);
const MAX_ROWS: usize = 100;

#[derive(Template)]
#[template(path = "topic/redrive.html")]
struct Redrive<'a> {
    topic: &'a Topic,
    group: String,
    report: &'a Report,
    records: u64,
    is_preview: bool,
    /// The time ran out, and there is more.
    is_partial: bool,
}

impl Redrive<'_> {
    fn rows(&self) -> impl Iterator<Item = (&TopicPartition, &u64)> {
        self.report.sent.iter().take(MAX_ROWS)
    }
}

pub(crate) async fn preview(State(console): State<Arc<Console>>, subject: Subject) -> Answer {
    answer(console, subject, true, true).await
}

pub(crate) async fn run(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    params.confirm("yes")?;
    answer(console, subject, false, params.has("skip")).await
}

async fn answer(console: Arc<Console>, subject: Subject, dry_run: bool, skip_invalid: bool) -> Answer {
    let topic = subject.topic.name.clone();
    let group = redrive::default_group(&subject.topic.name);
    let task = redrive::Redrive { topic, group: group.clone(), dry_run, skip_invalid, note: |_| {} };
    let run = run_for_a_while(console, subject.client.clone(), task);
    // Closing the tab ends a preview, but must not come between sending records and committing them.
    let report = if dry_run { Ok(run.await) } else { tokio::spawn(run).await };
    let mut report =
        report.map_err(|_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "The run broke off."))??;
    let is_partial = report.failure.take_if(|error| error.code() == ErrorCode::Closed).is_some();
    let topic = &subject.topic;
    let records = report.sent.values().sum();
    let body = Redrive { topic, group, report: &report, records, is_preview: dry_run, is_partial };
    let page = subject.page("Redrive", &body);
    match report.failure {
        Some(error) => page.refuse(error.into()),
        None => page.answer(),
    }
}

async fn run_for_a_while(
    console: Arc<Console>,
    client: Client,
    task: redrive::Redrive,
) -> Result<Report, Failure> {
    let _turn = console.turn_to_read().await?;
    let stop = CancellationToken::new();
    let mut run = std::pin::pin!(task.run(&client, &stop));
    if let Ok(report) = tokio::time::timeout(RUN_TIME, &mut run).await {
        return Ok(report?);
    }
    stop.cancel();
    Ok(run.await?)
}
