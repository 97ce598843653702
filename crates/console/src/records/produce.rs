//! Writing one record.

use std::sync::Arc;

use anabranch_client::Topic;
use anabranch_producer::{Producer, Record};
use anabranch_registry::codec::{Encoder, GuardedSource, Part};
use anabranch_registry::{VersionSpec, VersionSummary};
use anabranch_schema::Format;
use askama::Template;
use axum::extract::State;

use crate::page::{Answer, Failure, Page, invalid};
use crate::params::{Link, Params};
use crate::schemas::{format_name, latest};
use crate::topics::Subject;
use crate::{Console, format};

const ENCODINGS: [(&str, &str); 3] = [("text", "Text"), ("hex", "Hex"), ("null", "Null")];
/// An encoding that begins so goes on with the number of a version, so that the form uses the one that it showed.
const VERSION_PREFIX: &str = "version-";

#[derive(Template)]
#[template(path = "topic/produce.html")]
struct Produce<'a> {
    topic: &'a Topic,
    params: &'a Params,
    key_schema: Option<Offer>,
    value_schema: Option<Offer>,
}

/// The latest version of one of the topic's subjects, as a choice in the form.
struct Offer {
    subject: String,
    latest: VersionSummary,
}

impl Offer {
    async fn find(source: &GuardedSource, topic: &str, part: Part) -> Result<Option<Self>, Failure> {
        let subject = part.subject(topic);
        Ok(latest(source, &subject).await?.map(|latest| Self { subject, latest }))
    }

    fn encoding(&self) -> String {
        format!("{VERSION_PREFIX}{}", self.latest.version)
    }

    fn text(&self) -> String {
        format!("JSON, sent as {} version {}", format_name(&self.latest.format), self.latest.version)
    }

    fn has_messages(&self) -> bool {
        self.latest.format == Format::Protobuf
    }
}

async fn page(source: &GuardedSource, subject: &Subject, params: &Params) -> Page {
    let topic = &subject.topic;
    let find = |part| Offer::find(source, &topic.name, part);
    let page = |key_schema, value_schema| {
        subject.page("Produce", &Produce { topic, params, key_schema, value_schema })
    };
    match tokio::try_join!(find(Part::Key), find(Part::Value)) {
        Ok((key_schema, value_schema)) => page(key_schema, value_schema),
        Err(failure) => {
            let mut page = page(None, None);
            page.warn(&format!("{} What is typed here is sent as it is.", failure.message()));
            page
        }
    }
}

pub(crate) async fn form(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    page(&console.schemas(&subject.client), &subject, &params).await.answer()
}

pub(crate) async fn submit(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    let source = console.schemas(&subject.client);
    match write(&source, &subject, &params).await {
        Ok(link) => Ok(link.redirect()),
        Err(failure) => page(&source, &subject, &params).await.refuse(failure),
    }
}

/// `None` unless the form asks for a schema for this part, and has something to encode.
async fn encode(
    source: &GuardedSource,
    topic: &str,
    params: &Params,
    part: Part,
) -> Result<Option<Vec<u8>>, Failure> {
    let (encoding, message) = match part {
        Part::Key => ("key-encoding", "key-message"),
        Part::Value => ("encoding", "message"),
    };
    let json = params.text(part.name()).to_owned();
    let version = params.text(encoding).strip_prefix(VERSION_PREFIX).and_then(|number| number.parse().ok());
    let Some(version) = version.filter(|_| part == Part::Value || !json.is_empty()) else { return Ok(None) };
    let subject = part.subject(topic);
    let version = source.version(&subject, VersionSpec::Number(version)).await?;
    let message = Some(params.text(message).trim()).filter(|name| !name.is_empty());
    let encoder = Encoder::new(source, &subject, version, message).await?;
    let encoded = crate::blocking(move || encoder.encode(json.as_bytes())).await?;
    encoded.map(Some).map_err(|fault| invalid(format::sentence(&format!("the {} {fault}", part.name()))))
}

async fn write(source: &GuardedSource, subject: &Subject, params: &Params) -> Result<Link, Failure> {
    let encoded_key = encode(source, &subject.topic.name, params, Part::Key).await?;
    let encoded_value = encode(source, &subject.topic.name, params, Part::Value).await?;
    let mut headers = params.pairs("headers")?;
    // Readers would believe such a header over the id that the encoding begins with.
    headers.retain(|(name, _)| {
        !(encoded_key.is_some() && *name == Part::Key.header()
            || encoded_value.is_some() && *name == Part::Value.header())
    });
    let key = encoded_key.unwrap_or_else(|| params.text("key").into());
    let value = match (params.text("encoding"), params.text("value")) {
        _ if encoded_value.is_some() => encoded_value,
        // Browsers send each line break of a form as two characters.
        ("" | "text", text) => Some(text.replace("\r\n", "\n").into_bytes()),
        ("hex", text) => {
            Some(from_hex(text).ok_or_else(|| invalid("Hex is pairs of 0-9 and a-f, such as 00 ff."))?)
        }
        ("null", "") => None,
        _ => return Err(invalid("A value is text or hex, or null with nothing typed.")),
    };
    let mut record = Record::new(&subject.topic.name);
    record = value.iter().fold(record, Record::value);
    record = Some(&key).filter(|key| !key.is_empty()).into_iter().fold(record, Record::key);
    record = params.number("partition")?.into_iter().fold(record, Record::partition);
    record = headers.into_iter().fold(record, |record, (name, value)| record.header(name, value));

    let builder = Producer::builder(&subject.client).create_topics(false);
    let producer = builder.delivery_timeout(subject.client.request_timeout()).build()?;
    let delivered = producer.send(record).await?.await?;
    let records = subject.link().then("records");
    let records = records.with("partition", delivered.partition).with("done", "produced");
    Ok(delivered.offset.into_iter().fold(records, |link, offset| link.with("offset", offset)))
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digits = text.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_digit(16));
    let digits: Vec<_> = digits.collect::<Option<_>>()?;
    let (pairs, odd) = digits.as_chunks::<2>();
    odd.is_empty().then(|| pairs.iter().map(|[high, low]| (high * 16 + low) as u8).collect())
}
