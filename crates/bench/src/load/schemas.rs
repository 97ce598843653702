//! `produce-orders FORMAT CODEC MILLISECONDS` registers a schema for the topic, and writes orders that were encoded
//! beforehand. The detail is the bytes of their values.

use std::time::Duration;

use anabranch_client::Client;
use anabranch_producer::{Compression, Producer, Record};
use anabranch_registry::messages::{SchemaMessage, parse_format};
use anabranch_registry::{RestClient, subjects};
use anabranch_schema::{Format, Payload, Schema, wire};

use crate::Result;
use crate::driver::Answer;
use crate::payloads::keyed_json;

const ORDERS: u64 = 8192;
const BATCH_BYTES: usize = 256 << 10;

const AVRO: &str = r#"{"type": "record", "name": "Order", "fields": [
    {"name": "order_id", "type": "long"}, {"name": "customer_id", "type": "string"}, {"name": "state", "type": "string"},
    {"name": "created_at_ms", "type": "long"}, {"name": "currency", "type": "string"},
    {"name": "items", "type": {"type": "array", "items": {"type": "record", "name": "Item", "fields": [
        {"name": "sku", "type": "string"}, {"name": "quantity", "type": "int"}, {"name": "price_cents", "type": "long"}]}}},
    {"name": "shipping", "type": {"type": "record", "name": "Shipping", "fields": [
        {"name": "method", "type": "string"}, {"name": "postcode", "type": "string"}, {"name": "country", "type": "string"}]}},
    {"name": "trace_id", "type": "string"}]}"#;

const PROTOBUF: &str = r#"syntax = "proto3";
    message Order {
        int64 order_id = 1; string customer_id = 2; string state = 3; int64 created_at_ms = 4; string currency = 5;
        repeated Item items = 6; Shipping shipping = 7; string trace_id = 8;
    }
    message Item { string sku = 1; int32 quantity = 2; int64 price_cents = 3; }
    message Shipping { string method = 1; string postcode = 2; string country = 3; }"#;

const JSON: &str = r#"{"type": "object", "required": ["order_id", "customer_id", "items"], "properties": {
    "order_id": {"type": "integer"}, "customer_id": {"type": "string"}, "state": {"type": "string"},
    "created_at_ms": {"type": "integer"}, "currency": {"type": "string"},
    "items": {"type": "array", "items": {"type": "object", "properties": {
        "sku": {"type": "string"}, "quantity": {"type": "integer"}, "price_cents": {"type": "integer"}}}},
    "shipping": {"type": "object", "properties": {
        "method": {"type": "string"}, "postcode": {"type": "string"}, "country": {"type": "string"}}},
    "trace_id": {"type": "string"}}}"#;

pub(super) async fn produce_orders(
    client: &Client,
    topic: &str,
    format: &str,
    codec: &str,
    time: Duration,
) -> Result<Answer> {
    let format = parse_format(format)?;
    let codec = if codec == "lz4" { Compression::Lz4 } else { Compression::None };
    let text = match format {
        Format::Avro => AVRO,
        Format::Protobuf => PROTOBUF,
        Format::Json => JSON,
    };
    let message = SchemaMessage::new(format, text.to_owned(), Vec::new());
    let registered = RestClient::in_process(client.clone())
        .register(&subjects::for_values(topic), &message, false)
        .await?;
    let id = registered.id.ok_or("the schema has no id")?;
    let schema = Schema::parse(format, text, &[])?;
    let mut values = Vec::new();
    for (_, json) in keyed_json(ORDERS).lines().filter_map(|line| line.split_once('\t')) {
        values.push(wire::frame(id, format, Payload { message: &[0], bytes: &schema.encode(json, &[0])? }));
    }
    let producer = Producer::builder(client).batch_bytes(BATCH_BYTES).compression(codec).build()?;
    // The broker learns of the subject here.
    producer.send(Record::new(topic).value(&values[0])).await?.await?;
    let answer = super::produce(producer, topic, usize::MAX, &values, time).await?;
    if super::stored_records(client, topic).await? != answer.count + 1 {
        return Err("some records were not stored".into());
    }
    let detail = values.iter().cycle().take(answer.count as usize).map(|value| value.len() as u64).sum();
    Ok(Answer { detail, ..answer })
}
