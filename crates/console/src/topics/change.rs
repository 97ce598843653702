//! The two changes to a topic that cannot be undone: adding partitions, and deleting it.

use anabranch_client::Topic;
use askama::Template;

use super::Subject;
use crate::format;
use crate::page::{Answer, Page};
use crate::params::{Link, Params, digest};

/// A topic that has been made again under its name, or has grown, is not the one that a form was for.
fn shown(subject: &Subject) -> String {
    digest((&subject.topic.id, subject.topic.partitions.len()))
}

#[derive(Template)]
#[template(path = "topic/grow.html")]
struct Grow<'a> {
    topic: &'a Topic,
    params: &'a Params,
    shown: String,
}

fn grow_page(subject: &Subject, params: &Params) -> Page {
    subject.page("Add partitions", &Grow { topic: &subject.topic, params, shown: shown(subject) })
}

pub(crate) async fn grow_form(subject: Subject, params: Params) -> Answer {
    grow_page(&subject, &params).answer()
}

pub(crate) async fn grow(subject: Subject, params: Params) -> Answer {
    let grow = async {
        params.confirm("yes")?;
        params.check_shown(&shown(&subject), "the topic")?;
        subject.client.add_partitions(&subject.topic.name, params.required("total")?).await?;
        Ok(subject.link().with("done", "grown"))
    };
    let outcome = grow.await;
    grow_page(&subject, &params).unless(outcome)
}

#[derive(Template)]
#[template(path = "topic/delete.html")]
struct Delete<'a> {
    topic: &'a Topic,
    shown: String,
}

fn delete_page(subject: &Subject) -> Page {
    subject.page("Delete", &Delete { topic: &subject.topic, shown: shown(subject) })
}

pub(crate) async fn delete_form(subject: Subject) -> Answer {
    delete_page(&subject).answer()
}

pub(crate) async fn delete(subject: Subject, params: Params) -> Answer {
    let delete = async {
        params.confirm(&subject.topic.name)?;
        params.check_shown(&shown(&subject), "the topic")?;
        subject.client.delete_topic(&subject.topic.name).await?;
        Ok(Link::to("/topics").with("done", "deleted"))
    };
    let outcome = delete.await;
    delete_page(&subject).unless(outcome)
}
