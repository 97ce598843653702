//! Writing one record.

use anabranch_client::Topic;
use anabranch_producer::{Producer, Record};
use askama::Template;

use crate::page::{Answer, Failure, Page, invalid};
use crate::params::{Link, Params};
use crate::topics::Subject;

const ENCODINGS: [(&str, &str); 3] = [("text", "Text"), ("hex", "Hex"), ("null", "Null")];

#[derive(Template)]
#[template(path = "topic/produce.html")]
struct Produce<'a> {
    topic: &'a Topic,
    params: &'a Params,
}

fn page(subject: &Subject, params: &Params) -> Page {
    subject.page("Produce", &Produce { topic: &subject.topic, params })
}

pub(crate) async fn form(subject: Subject, params: Params) -> Answer {
    page(&subject, &params).answer()
}

pub(crate) async fn submit(subject: Subject, params: Params) -> Answer {
    let outcome = write(&subject, &params).await;
    page(&subject, &params).unless(outcome)
}

async fn write(subject: &Subject, params: &Params) -> Result<Link, Failure> {
    let value = match (params.text("encoding"), params.text("value")) {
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
    record = params.get("key").filter(|key| !key.is_empty()).into_iter().fold(record, Record::key);
    record = params.number("partition")?.into_iter().fold(record, Record::partition);
    record =
        params.pairs("headers")?.into_iter().fold(record, |record, (name, value)| record.header(name, value));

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
