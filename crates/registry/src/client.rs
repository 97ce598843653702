//! A client of the REST API: of a registry at a URL, ours or another's, or of one in this process.

use std::time::Duration;

use anabranch_catalog::VersionSpec;
use anabranch_client::Client;
use anabranch_transport::web;
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{Method, Request, StatusCode};
use reqwest::Url;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::ServiceExt;

use crate::messages::{ErrorMessage, SchemaMessage, Verdict};
use crate::rest::{self, MEDIA_TYPE};

const TIMEOUT: Duration = Duration::from_secs(40);
const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Clone, Default)]
pub enum Login {
    #[default]
    None,
    Password {
        user: String,
        password: String,
    },
    Token(String),
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Login").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The registry's `error_code`. It is absent if no registry answered.
    pub code: Option<u32>,
    pub message: String,
}

impl Failure {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { code: None, message: message.into() }
    }

    /// The registry has no such subject, version, schema or setting.
    pub fn is_not_found(&self) -> bool {
        self.code.is_some_and(|code| code / 100 == 404)
    }

    /// The registry has answered, and asking again would change nothing.
    pub fn is_refusal(&self) -> bool {
        self.code.is_some_and(|code| matches!(code, 400..500 | 40000..50000))
    }
}

#[derive(Clone, Debug)]
enum Transport {
    Http(reqwest::Client, Login),
    InProcess(Router),
}

#[derive(Clone, Debug)]
pub struct RestClient {
    base: Url,
    transport: Transport,
}

impl RestClient {
    /// It trusts the certificates in `authorities`, which is PEM, or those of the system if that is empty.
    pub fn new(url: &str, login: Login, authorities: &[u8]) -> anabranch_api::Result<Self> {
        let base = web::parse_url(url)?;
        Ok(Self { transport: Transport::Http(web::client(&base, authorities, TIMEOUT)?, login), base })
    }

    /// A registry of the caller's own, which needs the rights that any registry does.
    pub fn in_process(client: Client) -> Self {
        let routes = rest::routes(rest::Config { client, callers: None, allowed_hosts: Vec::new() });
        Self {
            base: Url::parse("http://localhost").expect("it is a URL"),
            transport: Transport::InProcess(routes),
        }
    }

    pub async fn subjects(&self, with_deleted: bool) -> Result<Vec<String>, Failure> {
        self.get(&["subjects"], &[("deleted", with_deleted)]).await
    }

    pub async fn versions(&self, subject: &str, with_deleted: bool) -> Result<Vec<i32>, Failure> {
        self.get(&["subjects", subject, "versions"], &[("deleted", with_deleted)]).await
    }

    pub async fn version(
        &self,
        subject: &str,
        version: VersionSpec,
        with_deleted: bool,
    ) -> Result<SchemaMessage, Failure> {
        self.get(&["subjects", subject, "versions", &version.to_string()], &[("deleted", with_deleted)]).await
    }

    /// The answer has the id, and from newer registries the version.
    pub async fn register(
        &self,
        subject: &str,
        schema: &SchemaMessage,
        normalize: bool,
    ) -> Result<SchemaMessage, Failure> {
        self.send(Method::POST, &["subjects", subject, "versions"], &[("normalize", normalize)], Some(schema))
            .await
    }

    /// Checks against every version that the subject's level asks for.
    pub async fn check(
        &self,
        subject: &str,
        schema: &SchemaMessage,
        normalize: bool,
    ) -> Result<Verdict, Failure> {
        let path = ["compatibility", "subjects", subject, "versions"];
        self.send(Method::POST, &path, &[("verbose", true), ("normalize", normalize)], Some(schema)).await
    }

    /// Deletes one version or, without one, the subject. It returns the versions that went.
    pub async fn delete(
        &self,
        subject: &str,
        version: Option<VersionSpec>,
        is_permanent: bool,
    ) -> Result<Vec<i32>, Failure> {
        let flags = [("permanent", is_permanent)];
        match version {
            None => self.send(Method::DELETE, &["subjects", subject], &flags, None::<&()>).await,
            Some(version) => {
                let path = ["subjects", subject, "versions", &version.to_string()];
                Ok(vec![self.send(Method::DELETE, &path, &flags, None::<&()>).await?])
            }
        }
    }

    /// What is set on a subject itself, if anything is, or on the whole registry.
    pub async fn own_config(&self, subject: Option<&str>) -> Result<Option<Value>, Failure> {
        match self.get(&Vec::from_iter(["config"].into_iter().chain(subject)), &[]).await {
            Err(failure) if failure.is_not_found() => Ok(None),
            config => config.map(Some),
        }
    }

    /// The level in force.
    pub async fn compatibility(&self, subject: Option<&str>) -> Result<String, Failure> {
        let level = |config: Option<Value>| Some(config?.get("compatibilityLevel")?.as_str()?.to_owned());
        match level(self.own_config(subject).await?) {
            None => Ok(level(self.own_config(None).await?).unwrap_or_default()),
            Some(own) => Ok(own),
        }
    }

    pub async fn set_config(&self, subject: Option<&str>, config: &Value) -> Result<(), Failure> {
        let path = Vec::from_iter(["config"].into_iter().chain(subject));
        self.send::<Value>(Method::PUT, &path, &[], Some(config)).await.map(drop)
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        flags: &[(&str, bool)],
    ) -> Result<T, Failure> {
        self.send(Method::GET, path, flags, None::<&()>).await
    }

    /// Any call. Each segment of `path` is escaped, and the flags that are false are left out.
    pub async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        flags: &[(&str, bool)],
        body: Option<&impl Serialize>,
    ) -> Result<T, Failure> {
        // A URL cannot hold these, and would name another route.
        if let Some(segment) = path.iter().find(|segment| matches!(**segment, "" | "." | "..")) {
            return Err(Failure::new(format!("a subject may not be called {segment:?}")));
        }
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        for (name, _) in flags.iter().filter(|(_, is_set)| *is_set) {
            url.query_pairs_mut().append_pair(name, "true");
        }
        let body = body
            .map(|body| serde_json::to_vec(body).expect("every map has text for keys"))
            .unwrap_or_default();
        let (status, answer) = self.exchange(method, url, body).await.map_err(|cause| self.failed(&cause))?;
        if status.is_success() {
            return serde_json::from_slice(&answer)
                .map_err(|_| self.failed("its answer is not a schema registry's"));
        }
        Err(match serde_json::from_slice(&answer) {
            Ok(ErrorMessage { error_code: 404, .. }) | Err(_) => {
                self.failed(&format!("it answered with HTTP {status}"))
            }
            Ok(ErrorMessage { error_code, message }) => Failure { code: Some(error_code), message },
        })
    }

    async fn exchange(
        &self,
        method: Method,
        url: Url,
        body: Vec<u8>,
    ) -> Result<(StatusCode, Vec<u8>), String> {
        match &self.transport {
            Transport::InProcess(routes) => {
                let request = Request::builder().method(method).uri(url.as_str()).body(Body::from(body));
                let Ok(response) = routes.clone().oneshot(request.map_err(|error| error.to_string())?).await;
                let status = response.status();
                let answer = to_bytes(response.into_body(), MAX_ANSWER_BYTES).await;
                Ok((status, answer.map_err(|error| error.to_string())?.into()))
            }
            Transport::Http(client, login) => {
                let request = client.request(method, url).header(ACCEPT, MEDIA_TYPE);
                let request = if body.is_empty() {
                    request
                } else {
                    request.header(CONTENT_TYPE, MEDIA_TYPE).body(body)
                };
                let request = match login {
                    Login::None => request,
                    Login::Password { user, password } => request.basic_auth(user, Some(password)),
                    Login::Token(token) => request.bearer_auth(token),
                };
                let mut response = request.send().await.map_err(|error| web::cause(&error))?;
                let mut answer = Vec::new();
                while let Some(chunk) = response.chunk().await.map_err(|error| web::cause(&error))? {
                    answer.extend_from_slice(&chunk);
                    if answer.len() > MAX_ANSWER_BYTES {
                        return Err(format!("its answer has over {} MiB", MAX_ANSWER_BYTES >> 20));
                    }
                }
                Ok((response.status(), answer))
            }
        }
    }

    fn failed(&self, cause: &str) -> Failure {
        Failure::new(format!("the registry at {}: {cause}", self.base))
    }
}
