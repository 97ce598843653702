//! Stepping a group over the record that it is stuck on, after showing that record.

use std::sync::Arc;

use anabranch_client::{Client, Topic};
use anabranch_consumer::TopicPartition;
use anabranch_tasks::skip::Obstacle;
use askama::Template;
use axum::Extension;
use axum::extract::State;

use super::content::{IN_A_LIST, Shown};
use crate::page::{Answer, Failure, Page, Section, invalid};
use crate::params::{Link, Params, digest};
use crate::sessions::Visitor;
use crate::{Console, format};

const FIELDS: [&str; 3] = ["name", "topic", "partition"];

#[derive(Template)]
#[template(path = "skip.html")]
struct Skip<'a> {
    params: &'a Params,
    topic: &'a Topic,
    record: Shown,
    shown: String,
}

async fn find(client: &Client, params: &Params) -> Result<Obstacle, Failure> {
    let chosen = TopicPartition::new(params.text("topic"), params.required("partition")?);
    Ok(Obstacle::find(client, params.text("name"), &chosen).await?)
}

fn shown(obstacle: &Obstacle) -> String {
    digest((&obstacle.assigned, obstacle.record.offset()))
}

async fn page(
    console: &Console,
    client: &Client,
    params: &Params,
    obstacle: &Obstacle,
) -> Result<Page, Failure> {
    let topic = &client.describe_topic(params.text("topic")).await?;
    let record = Shown::decode(console.decoder(client), obstacle.record.clone(), IN_A_LIST).await?;
    let body = Skip { params, topic, record, shown: shown(obstacle) };
    Ok(Page::new("Skip a record", Section::Groups, &body))
}

pub(crate) async fn preview(
    State(console): State<Arc<Console>>,
    Extension(Visitor { client, .. }): Extension<Visitor>,
    params: Params,
) -> Answer {
    let obstacle = find(&client, &params).await?;
    page(&console, &client, &params, &obstacle).await?.answer()
}

pub(crate) async fn apply(
    State(console): State<Arc<Console>>,
    Extension(Visitor { client, .. }): Extension<Visitor>,
    params: Params,
) -> Answer {
    let obstacle = find(&client, &params).await?;
    let form = page(&console, &client, &params, &obstacle).await?;
    // Shown if the skip fails, when the record must not be copied again.
    let form_after_copy = page(&console, &client, &params.clone().without("copy"), &obstacle).await?;
    let has_copied = match copy(&client, &params, &obstacle).await {
        Ok(has_copied) => has_copied,
        Err(failure) => return form.refuse(failure),
    };
    match obstacle.skip(&client).await {
        Ok(()) => Ok(Link::group(params.text("name")).with("done", "skipped").redirect()),
        Err(error) if has_copied => {
            let copied = format!("the record was copied to {}, but not skipped", params.text("copy").trim());
            form_after_copy.refuse(Failure::from(error.context(copied)).after_a_change())
        }
        Err(error) => form.refuse(error.into()),
    }
}

/// Returns whether the form asks for a copy.
async fn copy(client: &Client, params: &Params, obstacle: &Obstacle) -> Result<bool, Failure> {
    params.check_shown(&shown(obstacle), "the group's offset")?;
    match params.text("copy").trim() {
        "" => Ok(false),
        own if own == obstacle.assigned.topic() => {
            Err(invalid("Copy it to another topic, or the group would get the record again."))
        }
        other => Ok(obstacle.copy_to(client, other).await.map(|()| true)?),
    }
}
