//! Creating a topic, or a lane topic.

use anabranch_client::NewTopic;
use askama::Template;
use axum::Extension;

use crate::page::{Answer, Failure, Page, Section};
use crate::params::{Link, Params};
use crate::sessions::Visitor;

#[derive(Template)]
#[template(path = "create.html")]
struct Create<'a> {
    params: &'a Params,
}

fn page(params: &Params) -> Page {
    Page::new(
        if params.has("source") { "Create lanes" } else { "Create a topic" },
        Section::Topics,
        &Create { params },
    )
}

pub(crate) async fn form(params: Params) -> Answer {
    page(&params).answer()
}

pub(crate) async fn submit(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let create = async {
        let created = visitor.client.create_topic(new_topic(&params)?).await?;
        Ok(Link::topic(&created.name).with("done", "created"))
    };
    let outcome = create.await;
    page(&params).unless(outcome)
}

fn new_topic(params: &Params) -> Result<NewTopic, Failure> {
    let topic = NewTopic::new(params.text("name").trim());
    if params.has("source") {
        return Ok(topic.lanes_of(params.text("source"), params.required("lanes")?));
    }
    let topic = params.number("partitions")?.into_iter().fold(topic, NewTopic::partitions);
    let topic = params.number("replicas")?.into_iter().fold(topic, NewTopic::replication_factor);
    Ok(params
        .pairs("configs")?
        .into_iter()
        .fold(topic, |topic, (name, value)| topic.config(name, value.trim())))
}
