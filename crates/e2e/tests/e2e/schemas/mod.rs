//! The schema registry, and brokers that validate values. `compat` has the real serializers.

mod access;
mod agreement;
mod rest;
mod validation;

use std::process::Command;

use anabranch_client::Client;
use anabranch_registry::RestClient;
use anabranch_registry::messages::SchemaMessage;
use anabranch_testkit::{Cluster, DEADLINE, Process};
use anabranch_transport::web;
use serde_json::{Value, json};

use crate::support::binary;

/// That of the values of [`TOPIC`](crate::support::TOPIC).
pub(crate) const SUBJECT: &str = "orders-value";

/// An Avro record with these fields, as a request has it.
fn record_of(fields: &str) -> Value {
    json!({ "schema": format!(r#"{{"type": "record", "name": "Order", "fields": [{fields}]}}"#) })
}

fn optional_field(name: &str) -> String {
    format!(r#"{{"name": "{name}", "type": "int", "default": 0}}"#)
}

/// Registers under [`SUBJECT`], with no registry's process.
pub(crate) async fn register_directly(client: &Client, fields: &str) -> SchemaMessage {
    let schema = serde_json::from_value(record_of(fields)).unwrap();
    RestClient::in_process(client.clone()).register(SUBJECT, &schema, false).await.unwrap()
}

/// A running `anabranch registry`.
struct Registry {
    process: Process,
    api: Api,
}

impl Registry {
    fn spawn(cluster: &Cluster, flags: &[&str]) -> Process {
        let mut command = Command::new(binary());
        command
            .args(["registry", "--http-listen", "127.0.0.1:0", "--bootstrap-server", &cluster.bootstrap()])
            .args(flags);
        Process::spawn(&mut command, &cluster.dir().join(format!("registry-{}.log", uuid::Uuid::new_v4())))
    }

    async fn start(cluster: &Cluster) -> Self {
        Self::when_ready(Self::spawn(cluster, &[]), &[]).await
    }

    /// With `authority`, it is called over TLS.
    async fn when_ready(mut process: Process, authority: &[u8]) -> Self {
        let ready = process.wait_for_line("registry is ready").await;
        let scheme = if authority.is_empty() { "http" } else { "https" };
        let url = format!("{scheme}://{}", ready.rsplit_once("http=").unwrap().1.trim());
        let client = web::client(&url.parse().unwrap(), authority, DEADLINE).unwrap();
        Self { process, api: Api { url, client, headers: Vec::new() } }
    }
}

#[derive(Clone)]
struct Api {
    url: String,
    client: reqwest::Client,
    headers: Vec<(&'static str, String)>,
}

impl Api {
    fn with_header(&self, name: &'static str, value: impl Into<String>) -> Self {
        let mut api = self.clone();
        api.headers.push((name, value.into()));
        api
    }

    /// `request` is a method and a path. The error is the `error_code` and the message.
    async fn send(&self, request: &str, body: impl ToString) -> Result<Value, (u64, String)> {
        let (method, path) = request.split_once(' ').unwrap();
        let builder = self.client.request(method.parse().unwrap(), format!("{}{path}", self.url));
        let builder =
            self.headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, value));
        let response = builder.body(body.to_string()).send().await.unwrap();
        let status = response.status();
        let answer: Value = serde_json::from_slice(&response.bytes().await.unwrap()).unwrap();
        if status.is_success() {
            return Ok(answer);
        }
        let code = answer["error_code"].as_u64().unwrap();
        assert!(code.to_string().starts_with(status.as_str()), "{status}: {answer}");
        Err((code, answer["message"].as_str().unwrap().to_owned()))
    }

    async fn ok(&self, request: &str, body: impl ToString) -> Value {
        self.send(request, body).await.unwrap_or_else(|error| panic!("{request}: {error:?}"))
    }

    async fn get(&self, path: &str) -> Value {
        self.ok(&format!("GET {path}"), "").await
    }

    async fn refuses(&self, request: &str, body: impl ToString, code: u64, cause: &str) {
        let outcome = self.send(request, body).await;
        assert!(
            outcome.as_ref().is_err_and(|(found, message)| *found == code && message.contains(cause)),
            "{request}: {outcome:?}"
        );
    }
}
