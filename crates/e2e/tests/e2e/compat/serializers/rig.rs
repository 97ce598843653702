//! A cluster with its registry, and serializers whose bytes go through its topics.

use std::collections::HashMap;
use std::fs;

use anabranch_client::{Client, Error, NewTopic};
use anabranch_producer::Record;
use anabranch_registry::messages::SchemaMessage;
use anabranch_registry::{Login, RestClient, VersionSpec};
use anabranch_testkit::Process;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::driver::{Driver, Serializer, installed, schemas_dir};
use crate::servers::{dev, ready_field};
use crate::support::{producer, read_all};

/// A schema in `crates/e2e/clients/schemas`, and a value of it.
#[derive(Clone, Debug)]
pub(super) struct Sample {
    pub(super) file: String,
    /// Only for Protobuf.
    pub(super) message: &'static str,
    pub(super) references: Vec<Value>,
    pub(super) value: Value,
}

impl Sample {
    pub(super) fn new(file: impl Into<String>, message: &'static str, value: Value) -> Self {
        Self { file: file.into(), message, references: Vec::new(), value }
    }

    fn format(&self) -> &'static str {
        match self.file.rsplit_once('.').unwrap().1 {
            "avsc" => "AVRO",
            "json" => "JSON",
            _ => "PROTOBUF",
        }
    }

    /// The schema as a person would send it: the file's text.
    pub(super) fn as_text(&self) -> SchemaMessage {
        let text = fs::read_to_string(schemas_dir().join(&self.file)).unwrap();
        let message = json!({ "schemaType": self.format(), "schema": text, "references": self.references });
        serde_json::from_value(message).unwrap()
    }
}

/// A record's value and headers, as a serializer made them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Written {
    pub(super) bytes: Vec<u8>,
    pub(super) headers: Vec<(String, Vec<u8>)>,
}

impl Written {
    /// The one before the payload.
    pub(super) fn id(&self) -> i32 {
        assert_eq!(self.bytes[0], 0);
        i32::from_be_bytes(self.bytes[1..5].try_into().unwrap())
    }
}

pub(super) struct Rig {
    client: Client,
    url: String,
    pub(super) registry: RestClient,
    /// The serializers' `USER:PASSWORD`.
    pub(super) login: Option<String>,
    drivers: HashMap<Serializer, Driver>,
    _dev: Option<(Process, TempDir)>,
}

impl Rig {
    /// With the registry of `anabranch dev`, whose address has a path.
    pub(super) async fn start(serializers: &[Serializer]) -> Self {
        let dir = TempDir::new().unwrap();
        let mut process = dev(dir.path(), &["--ephemeral"]);
        let url = format!("http://{}/registry", ready_field(&mut process, "http").await);
        let client = Client::connect(&ready_field(&mut process, "clients").await).await.unwrap();
        Self { _dev: Some((process, dir)), ..Self::on(client, url, serializers) }
    }

    pub(super) fn on(client: Client, url: String, serializers: &[Serializer]) -> Self {
        let drivers = serializers.iter().map(|&serializer| (serializer, Driver::start(serializer))).collect();
        let registry = RestClient::new(&url, Login::None, &[]).unwrap();
        Self { client, url, registry, login: None, drivers, _dev: None }
    }

    /// Creates a topic with this `schema.validation`, and returns its name.
    pub(super) async fn topic(&self, validation: &str) -> String {
        let name = format!("orders-{}", fastrand::u32(..));
        let topic = NewTopic::new(&name).partitions(1).config("schema.validation", validation);
        self.client.create_topic(topic).await.unwrap();
        name
    }

    pub(super) async fn versions(&self, topic: &str) -> Vec<i32> {
        self.registry.versions(&format!("{topic}-value"), true).await.unwrap()
    }

    pub(super) async fn latest(&self, topic: &str) -> SchemaMessage {
        self.registry.version(&format!("{topic}-value"), VersionSpec::Latest, false).await.unwrap()
    }

    fn request(&self, verb: &str, topic: &str, sample: &Sample) -> Value {
        let mut request = json!({
            "verb": verb,
            "registry": self.url,
            "topic": topic,
            "format": sample.format(),
            "file": schemas_dir().join(&sample.file),
            "references": sample.references,
            "descriptors": installed(&format!("schemas/{}.pb", sample.file)),
            "message": sample.message,
        });
        if let Some(login) = &self.login {
            request["login"] = json!(login);
        }
        request
    }

    /// `mode` is how the serializer is to find its schema's id.
    pub(super) async fn serialize(
        &mut self,
        writer: Serializer,
        mode: &str,
        topic: &str,
        sample: &Sample,
    ) -> Result<Written, String> {
        let mut request = self.request("write", topic, sample);
        request["mode"] = json!(mode);
        request["value"] = sample.value.clone();
        let answer = self.drivers.get_mut(&writer).unwrap().call(&request).await?;
        let headers = answer["headers"].as_object().unwrap();
        Ok(Written {
            bytes: from_hex(&answer["bytes"]),
            headers: headers.iter().map(|(name, value)| (name.clone(), from_hex(value))).collect(),
        })
    }

    pub(super) async fn deserialize(
        &mut self,
        reader: Serializer,
        topic: &str,
        sample: &Sample,
        written: &Written,
    ) -> Result<Value, String> {
        let mut request = self.request("read", topic, sample);
        request["bytes"] = to_hex(&written.bytes);
        request["headers"] = Value::Object(
            written.headers.iter().map(|(name, value)| (name.clone(), to_hex(value))).collect(),
        );
        Ok(self.drivers.get_mut(&reader).unwrap().call(&request).await?["value"].take())
    }

    /// Produces a record, and returns it as a consumer gets it.
    pub(super) async fn carry(&self, topic: &str, written: &Written) -> Result<Written, Error> {
        let record = Record::new(topic).value(&written.bytes);
        let record = written.headers.iter().fold(record, |record, (name, value)| record.header(name, value));
        let producer = producer(&self.client);
        producer.send(record).await?.await?;
        let stored = read_all(&self.client, topic).await.pop().unwrap();
        let headers = stored
            .headers()
            .map(|header| (str::from_utf8(header.name).unwrap().to_owned(), header.value.unwrap().to_vec()));
        Ok(Written { bytes: stored.value().unwrap().to_vec(), headers: headers.collect() })
    }

    /// One serializer writes the sample to the topic, and each reader must get its value back.
    pub(super) async fn cross(
        &mut self,
        writer: Serializer,
        mode: &str,
        topic: &str,
        sample: &Sample,
        readers: &[Serializer],
    ) -> Written {
        let what = format!("{} from {writer:?} in mode {mode}", sample.file);
        let written = self.serialize(writer, mode, topic, sample).await;
        let written = written.unwrap_or_else(|error| panic!("{what}: {error}"));
        let stored = self.carry(topic, &written).await.unwrap_or_else(|error| panic!("{what}: {error}"));
        for &reader in readers {
            let value = self.deserialize(reader, topic, sample, &stored).await;
            assert_eq!(value.as_ref(), Ok(&sample.value), "{what}, read by {reader:?}");
        }
        stored
    }
}

fn to_hex(bytes: &[u8]) -> Value {
    String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).into()
}

fn from_hex(text: &Value) -> Vec<u8> {
    let text = text.as_str().unwrap();
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}
