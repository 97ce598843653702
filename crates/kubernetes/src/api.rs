//! Calls to the Kubernetes API from inside a pod, as its service account.

use std::error::Error as _;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Method, StatusCode};
use serde_json::Value;

const ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Api {
    client: reqwest::Client,
    url: String,
    pub(crate) namespace: String,
}

impl Api {
    pub(crate) async fn in_pod() -> Result<Self> {
        let variable = |name| {
            std::env::var(name)
                .map_err(|_| invalid(format!("{name} is not set, so this is no Kubernetes pod")))
        };
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let url = format!("https://{host}:{}", variable("KUBERNETES_SERVICE_PORT")?);
        // It fails if there is one already.
        let _ = Arc::unwrap_or_clone(anabranch_transport::tls::provider()).install_default();
        let authorities = Certificate::from_pem_bundle(read_account("ca.crt").await?.as_bytes());
        let client = authorities.and_then(|authorities| {
            reqwest::Client::builder().tls_certs_only(authorities).no_proxy().timeout(TIMEOUT).build()
        });
        let client = client.map_err(|error| invalid(format!("{ACCOUNT_DIR}/ca.crt: {}", explain(&error))))?;
        Ok(Self { client, url, namespace: read_account("namespace").await? })
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, None).await
    }

    /// An error is retriable unless the API refuses the call itself.
    pub(crate) async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        // The kubelet renews the token in place.
        let token = read_account("token").await?;
        let mut request = self.client.request(method, format!("{}{path}", self.url)).bearer_auth(token);
        if let Some(body) = body {
            request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
        }
        let unreachable = |error| {
            Error::new(
                ErrorCode::Unavailable,
                format!("cannot reach the Kubernetes API: {}", explain(&error)),
            )
        };
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        let answer = serde_json::from_slice::<Value>(&response.bytes().await.map_err(unreachable)?);
        let reason = match answer {
            Ok(answer) if status.is_success() => return Ok(answer),
            Ok(answer) => answer["message"].as_str().unwrap_or_default().to_owned(),
            Err(_) => "that is no JSON".to_owned(),
        };
        let is_refusal = status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS;
        let code = if is_refusal { ErrorCode::InvalidRequest } else { ErrorCode::Unavailable };
        Err(Error::new(code, format!("the Kubernetes API answers {status}: {reason}")))
    }
}

async fn read_account(name: &'static str) -> Result<String> {
    let read =
        tokio::task::spawn_blocking(move || std::fs::read_to_string(Path::new(ACCOUNT_DIR).join(name)));
    let text = read.await.map_err(std::io::Error::other).flatten();
    let text = text.map_err(|error| invalid(format!("cannot read {ACCOUNT_DIR}/{name}: {error}")))?;
    Ok(text.trim().to_owned())
}

fn explain(error: &reqwest::Error) -> String {
    let deepest = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    deepest.map_or_else(|| error.to_string(), ToString::to_string)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}
