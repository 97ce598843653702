//! Confluent's REST API, over a store in the cluster.

mod access;
mod exchange;
mod guard;
mod schemas;
mod settings;
mod subjects;
mod versions;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anabranch_api::v1::AppendSchemaEntriesRequest;
use anabranch_api::{ErrorCode, Result, message};
use anabranch_catalog::{Change, Chunk, Log, Store, WritableLog};
use anabranch_client::Client;
use anabranch_schema::Format;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post, put};
use serde_json::json;
use tokio::sync::Semaphore;
use tower::ServiceExt;

pub(crate) use self::exchange::MEDIA_TYPE;
use self::exchange::reply;

/// A schema can double when it is quoted in JSON.
const MAX_BODY_BYTES: usize = 4 << 20;
/// How many large bodies are held at once.
const LARGE_BODIES: usize = 16;

#[derive(Debug)]
pub struct Config {
    /// The registry's own login, which reads and writes the schemas topic. It need not be connected yet.
    pub client: Client,
    /// What each caller's password or token is tried with. Without one, callers have the rights of `client`, which is
    /// only for a registry that listens nowhere.
    pub callers: Option<Client>,
    /// The names that the registry may be reached by, besides `localhost` and IP addresses.
    pub allowed_hosts: Vec<String>,
}

#[derive(Debug)]
struct Registry {
    store: Store<ClusterLog>,
    client: Client,
    callers: Option<Client>,
    /// The cluster has been seen to authenticate.
    needs_login: AtomicBool,
    allowed_hosts: Vec<String>,
    large_bodies: Semaphore,
}

#[derive(Debug)]
struct ClusterLog(Client);

impl Log for ClusterLog {
    async fn read(&self, offset: i64) -> Result<Chunk> {
        let read = async {
            self.0.make_contact().await?;
            self.0.read_schema_entries(offset).await
        };
        read.await.map_err(|error| match error.code() {
            // The caller's own login is not what failed.
            ErrorCode::Unauthenticated => error.context("the registry's own --user cannot log in"),
            _ => error,
        })
    }
}

impl WritableLog for ClusterLog {
    async fn append(&self, change: &Change) -> Result<()> {
        let Change { expected_offset, entries, principal } = change.clone();
        self.0
            .append_schema_entries(message!(AppendSchemaEntriesRequest {
                expected_offset,
                entries,
                principal
            }))
            .await
    }
}

/// Every route of the REST API.
pub fn routes(Config { client, callers, allowed_hosts }: Config) -> Router {
    let registry = Arc::new(Registry {
        store: Store::new(ClusterLog(client.clone())),
        client,
        callers,
        needs_login: AtomicBool::new(false),
        allowed_hosts,
        large_bodies: Semaphore::new(LARGE_BODIES),
    });
    let config = || get(settings::config).put(settings::set_config).delete(settings::unset_config);
    let mode = || get(settings::mode).put(settings::set_mode).delete(settings::unset_mode);
    let routes = Router::new()
        .route("/schemas", get(schemas::list))
        .route("/schemas/types", get(async || reply(&Format::ALL)))
        .route("/schemas/ids/{id}", get(schemas::by_id))
        .route("/schemas/ids/{id}/schema", get(schemas::text_by_id))
        .route("/schemas/ids/{id}/subjects", get(schemas::subjects))
        .route("/schemas/ids/{id}/versions", get(schemas::versions))
        .route("/schemas/guids/{guid}", get(schemas::by_guid))
        .route("/schemas/guids/{guid}/ids", get(schemas::ids))
        .route("/subjects", get(subjects::list))
        .route("/subjects/{subject}", post(subjects::look_up).delete(subjects::delete))
        .route("/subjects/{subject}/versions", get(subjects::versions).post(subjects::register))
        .route("/subjects/{subject}/versions/{version}", get(versions::show).delete(versions::delete))
        .route("/subjects/{subject}/versions/{version}/schema", get(versions::text))
        .route("/subjects/{subject}/versions/{version}/referencedby", get(versions::referrers))
        .route("/compatibility/subjects/{subject}/versions", post(subjects::check))
        .route("/compatibility/subjects/{subject}/versions/{version}", post(subjects::check))
        .route("/config", config())
        .route("/config/{subject}", config())
        .route("/mode", mode())
        .route("/mode/{subject}", mode())
        .route("/reserved-ids", put(settings::reserve_ids))
        .route("/contexts", get(async || reply(&["."])))
        .route_layer(from_fn_with_state(registry.clone(), guard::limit_bodies))
        .route_layer(from_fn_with_state(registry.clone(), access::admit))
        .route("/", get(async || reply(&json!({}))))
        .fallback(guard::no_route)
        .layer(from_fn_with_state(registry.clone(), guard::check))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(registry);
    Router::new().fallback_service(routes.map_request(guard::tidy_path))
}
