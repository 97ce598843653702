//! The web console. It reaches the cluster only through the public API, as whoever is looking.
//!
//! Every page is rendered here and works without script. `assets/console.js` only fetches pages again.

mod access;
mod cluster;
mod cookies;
mod format;
mod forms;
mod groups;
mod guard;
mod guesses;
mod lists;
mod login;
mod mirrors;
mod page;
mod params;
mod records;
mod schemas;
mod sessions;
mod single_sign_on;
mod topics;
mod trends;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anabranch_client::Client;
use anabranch_registry::RestClient;
pub use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::Redirect;
use axum::routing::{MethodRouter, get, post};
use tokio::sync::Semaphore;
use uuid::Uuid;

use self::forms::Forms;
use self::guesses::Guesses;
use self::page::Failure;
use self::sessions::Sessions;
pub use self::single_sign_on::SingleSignOn;
use self::trends::Trends;

/// A record of 1 MiB takes three times that in a form.
const MAX_FORM_BYTES: usize = 4 << 20;
/// Anybody may send one. It has room for the longest link to go on to.
const MAX_LOGIN_BYTES: usize = 64 << 10;
/// How many requests may read records at once, which bounds the memory that they take.
const READERS: usize = 8;
/// How many forms are read at once from people who are not logged in.
const STRANGERS_FORMS: usize = 4;

#[derive(Debug)]
pub struct Config {
    /// It need not be connected yet. If the cluster authenticates, no visitor acts as this client's own user.
    pub client: Client,
    /// The names that browsers may reach the console by, besides `localhost` and IP addresses.
    pub allowed_hosts: Vec<String>,
    /// The cluster is known to authenticate. Otherwise the console finds out.
    pub needs_login: bool,
    /// Absent if people log in only with passwords.
    pub single_sign_on: Option<SingleSignOn>,
    /// How long a login lasts at most.
    pub login_lifetime: Duration,
    /// What to show in place of a broker's address that only the console uses.
    pub public_addresses: HashMap<String, String>,
    /// A registry to read in place of the cluster's own schemas. The cluster's ACLs still say who sees a subject.
    pub registry: Option<RestClient>,
}

#[derive(Debug)]
struct Console {
    client: Client,
    allowed_hosts: Vec<String>,
    needs_login: AtomicBool,
    single_sign_on: Option<single_sign_on::Flow>,
    public_addresses: HashMap<String, String>,
    registry: Option<RestClient>,
    login_lifetime: Duration,
    sessions: Sessions,
    guesses: Guesses,
    /// The login of every visitor while the cluster does not authenticate. It ends with this process.
    anonymous_login: Uuid,
    forms: Forms,
    strangers_forms: Semaphore,
    trends: Trends,
    readers: Semaphore,
}

/// Every page of the console.
pub fn routes(config: Config) -> Router {
    let Config {
        client,
        allowed_hosts,
        needs_login,
        single_sign_on,
        login_lifetime,
        public_addresses,
        registry,
    } = config;
    let console = Arc::new(Console {
        client,
        allowed_hosts,
        needs_login: needs_login.into(),
        single_sign_on: single_sign_on.map(single_sign_on::Flow::new),
        public_addresses,
        registry,
        login_lifetime,
        sessions: Sessions::default(),
        guesses: Guesses::default(),
        anonymous_login: Uuid::new_v4(),
        forms: Forms::default(),
        strangers_forms: Semaphore::new(STRANGERS_FORMS),
        trends: Trends::default(),
        readers: Semaphore::new(READERS),
    });
    Router::new()
        .route("/groups", get(groups::list))
        .route("/group", get(groups::detail::show))
        .route("/group/reset", get(groups::reset::preview).post(groups::reset::apply))
        .route("/group/lanes", get(groups::detail::show).post(groups::detail::turn_on_lanes))
        .route("/group/clients", get(groups::detail::show).post(groups::detail::admit_clients))
        .route("/group/pause", get(groups::detail::show).post(groups::detail::pause))
        .route("/group/skip", get(records::skip::preview).post(records::skip::apply))
        .route("/topics", get(topics::list::show))
        .route("/create-topic", get(topics::create::form).post(topics::create::submit))
        .route("/topics/{topic}", get(topics::partitions::show))
        .route("/topics/{topic}/configs", get(topics::configs::show).post(topics::configs::save))
        .route("/topics/{topic}/grow", get(topics::change::grow_form).post(topics::change::grow))
        .route("/topics/{topic}/delete", get(topics::change::delete_form).post(topics::change::delete))
        .route("/topics/{topic}/records", get(records::browse))
        .route("/topics/{topic}/records/{partition}/{offset}", get(records::one::show))
        .route("/topics/{topic}/records/{partition}/{offset}/value", get(records::one::download))
        .route("/topics/{topic}/produce", get(records::produce::form).post(records::produce::submit))
        .route("/topics/{topic}/redrive", get(records::redrive::preview).post(records::redrive::run))
        .route("/topics/{topic}/schemas", get(schemas::list::of_topic))
        .route("/schemas", get(schemas::list::all))
        .route("/subject", get(schemas::subject::show))
        .route("/schema", get(schemas::subject::by_id))
        .route("/cluster", get(cluster::show))
        .route("/mirrors", get(mirrors::list))
        .route("/mirror", get(mirrors::show))
        .route("/users", get(access::users::list))
        .route("/users/create", get(access::users::create_form).post(access::users::create))
        .route("/users/password", get(access::users::password_form).post(access::users::set_password))
        .route("/users/delete", get(access::users::delete_form).post(access::users::delete))
        .route("/acls", get(access::acls::list))
        .route("/acls/create", get(access::acls::create_form).post(access::acls::create))
        .route("/acls/delete", get(access::acls::delete_form).post(access::acls::delete))
        .route("/quotas", get(access::quotas::list))
        .route("/quotas/set", get(access::quotas::form).post(access::quotas::set))
        .route("/audit", get(access::audit::list))
        .route_layer(from_fn(login::check_credential))
        .route_layer(from_fn_with_state(console.clone(), login::admit))
        .route("/", get(async || Redirect::to("/groups")))
        .route("/login", get(login::form).post(login::log_in).layer(DefaultBodyLimit::max(MAX_LOGIN_BYTES)))
        .route("/login/provider", get(single_sign_on::begin))
        .route(single_sign_on::CALLBACK, get(single_sign_on::finish))
        .route("/logout", post(login::log_out))
        .route("/assets/console.css", asset("text/css; charset=utf-8", include_str!("../assets/console.css")))
        .route("/assets/console.js", asset("text/javascript", include_str!("../assets/console.js")))
        .route("/assets/mark.svg", asset("image/svg+xml", include_str!("../assets/mark.svg")))
        .fallback(async || Failure::new(StatusCode::NOT_FOUND, "The console has no page at this address."))
        .layer(from_fn_with_state(console.clone(), page::frame))
        .layer(from_fn_with_state(console.clone(), guard::check))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .with_state(console)
}

/// In place of [`routes`], says why there is no console.
pub fn refusal(why: &'static str) -> Router {
    Router::new().fallback(async move || (StatusCode::NOT_FOUND, why))
}

/// Runs what may take long, such as decoding records, on a thread that may block.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Failure> {
    let broke_off =
        |_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "The console failed to make this page.");
    tokio::task::spawn_blocking(work).await.map_err(broke_off)
}

fn asset(kind: &'static str, content: &'static str) -> MethodRouter<Arc<Console>> {
    get(async move || ([(header::CONTENT_TYPE, kind)], content))
}
