//! A broker's part in the bucket. `docs/internals/bucket.md` has the rules and their reasons.
//!
//! The tasks here have no socket, thread or clock of their own. They reach all of those through a [`Host`], so the
//! simulator runs the same code as `shell` does.
//!
//! | Module | Does |
//! |---|---|
//! | `state` | what a partition knows of its copy |
//! | `cache` | downloads what readers of history need, and keeps it |
//! | `ranges`, `plan`, `upload` | add a leader's records to its copy, and apply retention to that |
//! | `offload` | drops from the disk what the bucket has |
//! | `cut`, `tails` | a leader's part in a restore point |
//! | `supervisor`, `upkeep` | one broker's work for all: restore points, sweeps, and copying after a restore |
//! | `load` | fills the log of a restored partition |

mod cache;
mod cut;
mod load;
mod offload;
mod plan;
mod ranges;
mod shell;
mod state;
mod supervisor;
mod tails;
mod upkeep;
mod upload;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anabranch_api::internal::edit_bucket_request::Edit;
use anabranch_api::internal::{BucketInfo, CutRequest, CutResponse, EditBucketRequest, RemoteLogEdit};
use anabranch_api::{NodeId, Result};
use anabranch_bucket::Bucket;
use anabranch_cluster::BucketUrl;
use anabranch_server::clock::Clock;
use futures_util::future::{join5, select};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::cache::{Cache, Reading, is_downloading};
use self::cut::Cuts;
pub(crate) use self::shell::start;
pub(crate) use self::state::RemoteState;
use crate::Replicas;

/// The longest that a task goes without looking for work.
const IDLE_MS: u64 = 500;

/// What the tasks need from outside. Every call must end in time.
#[expect(async_fn_in_trait, reason = "the tasks stay on one thread")]
pub trait Host {
    fn replicas(&self) -> &Arc<Replicas>;

    fn sizes(&self) -> Sizes;

    fn open(&self, url: &BucketUrl) -> Result<Bucket>;

    fn random(&self) -> u64;

    async fn sleep(&self, ms: u64);

    /// Runs work that waits for the disk.
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T>;

    /// Returns once this broker has acted on the outcome. After an error the edit may still be made.
    async fn edit(&self, request: EditBucketRequest) -> Result<()>;

    /// Has any broker, this one too, answer with [`Replicas::cut`].
    async fn cut(&self, broker: NodeId, request: CutRequest) -> Result<CutResponse>;
}

/// How records are divided in the bucket. Any sizes can be read back.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// A partition gets an object of its own as soon as it has this much to upload. A pack is this large too.
    pub object_bytes: u64,
    /// For a restore point, this much is enough. Less goes in a pack.
    pub min_object_bytes: u64,
    /// Any amount gets an object once it has waited this long, so that no pack is needed for longer.
    pub max_tail_age_ms: i64,
    pub block_bytes: usize,
    /// The spans in a page of a manifest.
    pub fanout: usize,
}

impl Default for Sizes {
    fn default() -> Self {
        Self {
            object_bytes: 32 << 20,
            min_object_bytes: 1 << 20,
            max_tail_age_ms: 12 * 3_600_000,
            block_bytes: 4 << 20,
            fanout: 32,
        }
    }
}

/// What a broker's tasks share.
#[derive(Debug)]
pub(crate) struct Remote {
    pub(crate) cache: Arc<Cache>,
    cuts: Cuts,
    /// A restore point waits for uploads.
    uploads_wanted: Notify,
    /// A sweep has found a pack missing, so the next restore point must upload every tail afresh.
    lacks_packs: AtomicBool,
    /// By task, for the cluster's health.
    problems: Mutex<BTreeMap<&'static str, String>>,
}

impl Remote {
    pub(crate) fn new(clock: Arc<Clock>) -> Self {
        Self {
            cache: Arc::new(Cache::new(clock)),
            cuts: Cuts::default(),
            uploads_wanted: Notify::new(),
            lacks_packs: AtomicBool::new(false),
            problems: Mutex::default(),
        }
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        self.problems.lock().values().cloned().chain(self.cache.problem()).collect()
    }

    /// Logs a task's failure when it begins, and shows it until the task succeeds.
    fn report(&self, task: &'static str, outcome: &Result<()>) {
        let mut problems = self.problems.lock();
        match outcome {
            Ok(()) if problems.remove(task).is_some() => tracing::info!("{task} works again"),
            Ok(()) => {}
            Err(error) => {
                if problems.insert(task, format!("{task} fails: {error}")).is_none() {
                    tracing::warn!("{task} fails: {error}");
                }
            }
        }
    }
}

/// All that a broker does with the bucket, except [`download`]. It never ends.
pub async fn maintain(host: &impl Host) {
    join5(upload::run(host), offload::run(host), load::run(host), supervisor::run(host), upkeep::run(host))
        .await;
}

/// Serves the readers of history. It never ends.
pub async fn download(host: &impl Host) {
    cache::run(host).await;
}

fn open(host: &impl Host, info: &BucketInfo) -> Result<Bucket> {
    let bucket = host.open(&info.url.parse()?)?;
    match info.restore.as_ref().filter(|restore| !restore.copied) {
        Some(restore) => Ok(bucket.restored_from(host.open(&restore.from_url.parse()?)?)),
        None => Ok(bucket),
    }
}

fn edit_request(replicas: &Replicas, info: &BucketInfo) -> EditBucketRequest {
    EditBucketRequest { bucket_id: info.id.clone(), broker_id: replicas.id().0, logs: Vec::new(), edit: None }
}

async fn edit_bucket(host: &impl Host, info: &BucketInfo, edit: Edit) -> Result<()> {
    host.edit(EditBucketRequest { edit: Some(edit), ..edit_request(host.replicas(), info) }).await
}

async fn edit_logs(host: &impl Host, info: &BucketInfo, logs: Vec<RemoteLogEdit>) -> Result<()> {
    if logs.is_empty() {
        return Ok(());
    }
    host.edit(EditBucketRequest { logs, ..edit_request(host.replicas(), info) }).await
}

async fn sleep_unless(host: &impl Host, ms: u64, woken: &Notify) {
    select(pin!(woken.notified()), pin!(host.sleep(ms))).await;
}
