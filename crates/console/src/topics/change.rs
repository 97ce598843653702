//! The two changes to a topic that cannot be undone: adding partitions, and deleting it.

use anabranch_client::Topic;
use askama::Template;

use super::Subject;
use crate::format;
use crate::page::{Answer, Page};
use crate::params::{Link, Params};

#[derive(Template)]
#[template(path = "topic/grow.html")]
struct Grow<'a> {
    topic: &'a Topic,
    params: &'a Params,
}

fn grow_page(subject: &Subject, params: &Params) -> Page {
    subject.page("Add partitions", &Grow { topic: &subject.topic, params })
}

pub(crate) async fn grow_form(subject: Subject, params: Params) -> Answer {
    grow_page(&subject, &params).answer()
}

pub(crate) async fn grow(subject: Subject, params: Params) -> Answer {
    let grow = async {
        params.confirm("yes")?;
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
}

fn delete_page(subject: &Subject) -> Page {
    subject.page("Delete", &Delete { topic: &subject.topic })
}

pub(crate) async fn delete_form(subject: Subject) -> Answer {
    delete_page(&subject).answer()
}

pub(crate) async fn delete(subject: Subject, params: Params) -> Answer {
    let delete = async {
        params.confirm(&subject.topic.name)?;
        subject.client.delete_topic(&subject.topic.name).await?;
        Ok(Link::to("/topics").with("done", "deleted"))
    };
    let outcome = delete.await;
    delete_page(&subject).unless(outcome)
}
