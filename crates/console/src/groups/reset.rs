//! Moving a group's offsets, after a preview of the old and the new.

use std::sync::Arc;

use anabranch_client::{Client, GroupType, MovedOffset, OffsetReset, ResetOutcome, ResetTarget, Selection};
use anabranch_tasks::time::datetime_ms;
use askama::Template;
use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;

use crate::lists::Pager;
use crate::page::{Answer, Failure, Page, Section, invalid};
use crate::params::{Link, Params, digest};
use crate::sessions::Visitor;
use crate::{Console, format};

const FIELDS: [&str; 5] = ["name", "topic", "partition", "to", "value"];
const TARGETS: [(&str, &str); 6] = [
    ("earliest", "The oldest record"),
    ("latest", "The end"),
    ("time", "A time, in UTC"),
    ("offset", "An offset"),
    ("shift", "A shift, back if negative"),
    ("topic", "Its place in another topic"),
];

#[derive(Template)]
#[template(path = "reset.html")]
struct Reset<'a> {
    params: &'a Params,
    name: &'a str,
    members: usize,
    is_queue: bool,
    has_lanes: bool,
    topics: Vec<&'a str>,
    preview: Option<Preview>,
}

struct Preview {
    outcome: ResetOutcome,
    pager: Pager,
    partitions: usize,
    confirmation: String,
}

impl Reset<'_> {
    fn change(&self, moved: &MovedOffset) -> String {
        match moved.old_offset.map(|old| moved.new_offset.saturating_sub(old)) {
            None => "New".to_owned(),
            Some(0) => "Stays".to_owned(),
            Some(ahead @ 1..) => format!("Skips {}", format::counted(ahead, "offset")),
            Some(back) => format!("Repeats {}", format::counted(back.unsigned_abs(), "offset")),
        }
    }
}

fn plan(params: &Params) -> Result<OffsetReset, Failure> {
    let reset = OffsetReset::new(params.text("name"));
    let topic = params.text("topic").trim();
    let value = params.text("value").trim();
    let partition = params.number("partition")?;
    let target = match params.text("to") {
        "earliest" | "latest" if !value.is_empty() => {
            return Err(invalid("The value would be ignored. Clear it, or choose what it is under Move to."));
        }
        "earliest" => ResetTarget::Earliest,
        "latest" => ResetTarget::Latest,
        "time" => {
            ResetTarget::Timestamp(datetime_ms(value).map_err(|why| invalid(format::sentence(why)))?.max(0))
        }
        "offset" => ResetTarget::Offset(params.required("value")?),
        "shift" => ResetTarget::ShiftBy(params.required("value")?),
        "topic" if topic.is_empty() || value.is_empty() || partition.is_some() => {
            return Err(invalid(
                "Give the topic to move to, no partition, and the topic to move from as the value.",
            ));
        }
        "topic" => return Ok(reset.carry_over(value, topic)),
        _ => return Err(invalid("Choose where to move the offsets to.")),
    };
    match (topic, partition) {
        ("", Some(_)) => Err(invalid("A partition needs its topic.")),
        ("", None) => Ok(reset.all_topics(target)),
        (_, None) => Ok(reset.select(Selection::topic(topic), target)),
        (_, Some(partition)) => Ok(reset.select(Selection::partition(topic, partition), target)),
    }
}

/// Of the fields, and of the partitions. A running group's offsets move on all the time, so they count only for one
/// that has no members.
fn fingerprint(params: &Params, offsets: &[MovedOffset], is_running: bool) -> String {
    let old =
        offsets.iter().map(|moved| (&moved.topic, moved.partition, moved.old_offset.filter(|_| !is_running)));
    digest((FIELDS.map(|field| params.text(field)), Vec::from_iter(old), is_running))
}

/// The fingerprint and then each new offset. Working those out again could give others, since partitions grow.
fn confirmation(params: &Params, offsets: &[MovedOffset], is_running: bool) -> String {
    let fingerprint = fingerprint(params, offsets, is_running);
    offsets.iter().fold(fingerprint, |text, moved| text + "_" + &moved.new_offset.to_string())
}

/// The reset that was previewed. `None` unless the form says the same, and the group still stands where it did then.
fn confirmed(params: &Params, offsets: &[MovedOffset], is_running: bool) -> Option<OffsetReset> {
    // Only the coordinator's own carry also deletes the other topic's offsets. New records do not change its outcome.
    if params.is("to", "topic") {
        return plan(params)
            .ok()
            .filter(|_| params.is("confirm", &confirmation(params, offsets, is_running)));
    }
    let mut parts = params.text("confirm").split('_');
    parts.next().filter(|part| *part == fingerprint(params, offsets, is_running))?;
    let is_step_forward = params.is("to", "shift") && params.required::<i64>("value").ok()? >= 0;
    offsets.iter().try_fold(OffsetReset::new(params.text("name")), |reset, moved| {
        // A step forward leaves alone the lanes that have got further.
        let target = match parts.next()?.parse().ok()? {
            ..=0 if is_step_forward => ResetTarget::Current,
            offset if is_step_forward => ResetTarget::Skip(offset - 1),
            offset => ResetTarget::Offset(offset),
        };
        Some(reset.select(Selection::partition(&moved.topic, moved.partition), target))
    })
}

async fn rehearse(client: &Client, params: &Params, is_running: bool) -> Result<Preview, Failure> {
    let mut outcome = client.reset_offsets(plan(params)?.dry_run(true)).await?;
    let confirmation = confirmation(params, &outcome.offsets, is_running);
    let partitions = outcome.offsets.len();
    let link = Link::to("/group/reset").keeping(params, &FIELDS);
    let pager = Pager::cut(&mut outcome.offsets, ("partitions", 100), (params, "page"), &link)?;
    Ok(Preview { outcome, pager, partitions, confirmation })
}

async fn page(client: &Client, params: &Params, mut failure: Option<Failure>) -> Answer {
    let group = client.describe_group(params.text("name")).await?;
    let mut preview = None;
    if params.has("to") {
        preview = rehearse(client, params, !group.members.is_empty())
            .await
            .map_err(|cause| failure = Some(cause))
            .ok();
    }
    let name = group.group.as_str();
    let members = group.members.len();
    let topics = super::topics_of(&group);
    let is_queue = group.r#type() == GroupType::Share;
    let body = Reset { params, name, members, is_queue, has_lanes: !group.lanes.is_empty(), topics, preview };
    let page = Page::new("Reset offsets", Section::Groups, &body);
    match failure {
        Some(failure) => page.refuse(failure),
        None => page.answer(),
    }
}

pub(crate) async fn preview(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    page(&visitor.client, &params, None).await
}

pub(crate) async fn apply(
    State(console): State<Arc<Console>>,
    Extension(Visitor { client, .. }): Extension<Visitor>,
    params: Params,
) -> Answer {
    if params.has("preview") {
        return Ok(Link::to("/group/reset").keeping(&params, &FIELDS).redirect());
    }
    let reset = async {
        let outcome = client.reset_offsets(plan(&params)?.dry_run(true)).await?;
        let is_running = !client.describe_group(params.text("name")).await?.members.is_empty();
        let Some(reset) = confirmed(&params, &outcome.offsets, is_running) else {
            let message =
                "Nothing was changed, since these are not the offsets that were previewed. Look again.";
            return Err(Failure::new(StatusCode::CONFLICT, message));
        };
        Ok(client.reset_offsets(reset).await?)
    };
    if let Err(failure) = reset.await {
        return page(&client, &params, Some(failure)).await;
    }
    console.trends.forget_group(params.text("name"));
    Ok(Link::group(params.text("name")).with("done", "reset").redirect())
}
