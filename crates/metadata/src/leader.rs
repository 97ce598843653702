//! Drives the controller while this node leads: one change at a time, each replied to after its commit.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{Delta, HeartbeatRequest, HeartbeatResponse};
use anabranch_api::v1::AutomaticMoves;
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::Image;
use anabranch_server::clock::Clock;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use crate::Backup;
use crate::controller::{self, Controller, Draft, Settings};
use crate::raft::{Node, Term};

const QUEUED_CHANGES: usize = 1024;
/// Added to the session timeout, within which a dead node stops holding up a reply.
const APPLY_TIMEOUT: Duration = Duration::from_secs(20);

/// One stretch of this node's leadership. All that it knows beyond the image ends with it.
pub(crate) struct Leadership {
    node: Node,
    term: Term,
    /// Random, and never 0.
    id: u64,
    settings: Settings,
    began: Instant,
    clock: Clock,
    controller: Mutex<Controller>,
    changes: mpsc::Sender<BoxFuture<'static, ()>>,
    /// Signals that a node has applied more, or is no longer waited for.
    progress: watch::Sender<()>,
    ended: CancellationToken,
}

/// Leads whenever this node is elected, and shows each leadership in `current` while it lasts. A cluster that has
/// not been founded is founded from `backup`, if there is one.
pub(crate) async fn lead(
    node: &Node,
    settings: Settings,
    mut backup: Option<Backup>,
    current: watch::Sender<Option<Arc<Leadership>>>,
) -> Infallible {
    let mut backoff = anabranch_transport::Backoff::default();
    loop {
        let term = node.elected().await;
        if node.barrier(term).await.is_err() {
            backoff.wait().await;
            continue;
        }
        let (changes, queue) = mpsc::channel(QUEUED_CHANGES);
        let leadership = Arc::new(Leadership {
            node: node.clone(),
            term,
            id: uuid::Uuid::new_v4().as_u64_pair().1,
            settings,
            began: Instant::now(),
            clock: Clock::default(),
            controller: Mutex::new(Controller::new(settings)),
            changes,
            progress: watch::Sender::new(()),
            ended: CancellationToken::new(),
        });
        if let Some(Backup { image, taken_ms, .. }) = &backup {
            let restore = |controller: &mut Controller, draft: &mut Draft| {
                controller.restore(draft, image, *taken_ms, anabranch_server::now_ms());
                Ok(())
            };
            if let Err(error) = leadership.change(restore).await {
                tracing::warn!("cannot restore the backup yet: {error}");
                backoff.wait().await;
                continue;
            }
            backup = None;
        }
        backoff.reset();
        let _end = leadership.ended.clone().drop_guard();
        tracing::info!("this node leads the metadata service");
        let cause = tokio::select! {
            cause = leadership.run(queue, || drop(current.send_replace(Some(leadership.clone())))) => cause,
            () = node.deposed(term) => node.not_leader(),
        };
        current.send_replace(None);
        tracing::info!("no longer leading: {cause}");
    }
}

impl Leadership {
    /// Takes ticks and changes in turn, until a tick finds that no quorum follows this node.
    async fn run(&self, mut queue: mpsc::Receiver<BoxFuture<'static, ()>>, publish: impl FnOnce()) -> Error {
        let mut ticks = tokio::time::interval(self.settings.tick_interval());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut publish = Some(publish);
        let mut failing = false;
        loop {
            self.controller.lock().set_silent_metadata_node(self.node.silent_peer());
            let tick = self.change(|controller, draft| controller.tick(draft, self.began.elapsed())).await;
            match &tick {
                Err(error) if error.code() == ErrorCode::NotMetadataLeader => return error.clone(),
                Err(error) if !failing => tracing::warn!("cannot keep the metadata up to date: {error}"),
                _ => {}
            }
            failing = tick.is_err();
            // The first tick founds the cluster, so callers are let in only after it.
            if let Some(publish) = publish.take() {
                publish();
            }
            ticks.reset();
            loop {
                tokio::select! {
                    biased;
                    _ = ticks.tick() => break,
                    Some(change) = queue.recv() => change.await,
                }
            }
        }
    }

    async fn change<T>(&self, handler: impl FnOnce(&mut Controller, &mut Draft) -> Result<T>) -> Result<T> {
        self.confirm().await?;
        let before = self.node.applied().image();
        let mut draft = Draft::new(&before, uuid::Uuid::new_v4().as_u128());
        let reply = handler(&mut self.controller.lock(), &mut draft)?;
        draft.sign(self.id);
        draft.date_audit_records(anabranch_server::now_ms());
        if let Some(delta) = draft.finish() {
            self.node.commit(&delta).await?;
            self.controller.lock().committed(&before, &delta);
            self.progress.send_replace(());
            log_sessions(&delta);
            log_audit_records(&delta);
            log_unclean_elections(&before, &delta);
        }
        Ok(reply)
    }

    /// Runs `handler` in its turn, and returns its reply once its changes are committed.
    pub(crate) async fn submit<T: Send + 'static>(
        self: &Arc<Self>,
        handler: impl FnOnce(&mut Controller, &mut Draft) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        let leadership = self.clone();
        let change = Box::pin(async move {
            // A caller that gave up may since have been overtaken, as by a newer process's registration.
            if !reply.is_closed() {
                let _ = reply.send(leadership.change(handler).await);
            }
        });
        self.changes.send(change).await.map_err(|_| self.node.not_leader())?;
        outcome.await.map_err(|_| self.node.not_leader())?
    }

    /// Returns once the image holds everything committed before the call.
    pub(crate) async fn confirm(&self) -> Result<()> {
        self.node.barrier(self.term).await
    }

    /// Notes a heartbeat at once: one that queued behind changes could come too late.
    pub(crate) fn heartbeat(&self, request: HeartbeatRequest) -> Result<HeartbeatResponse> {
        let image = self.node.applied().image();
        let mut controller = self.controller.lock();
        let now = self.began.elapsed();
        if controller.heartbeat(&image, &request, now)? {
            self.progress.send_replace(());
        }
        Ok(controller.answer(request, self.clock.reading(), now))
    }

    pub(crate) fn node_problems(&self) -> Vec<String> {
        self.controller.lock().node_problems()
    }

    pub(crate) fn automatic_moves(&self) -> Vec<AutomaticMoves> {
        self.controller.lock().automatic_moves().to_vec()
    }

    /// Waits until every live node has applied `version`.
    pub(crate) async fn applied_everywhere(&self, version: u64) -> Result<()> {
        let time_limit = self.settings.session_timeout + APPLY_TIMEOUT;
        let mut timeout = std::pin::pin!(tokio::time::sleep(time_limit));
        let mut progress = self.progress.subscribe();
        loop {
            let image = self.node.applied().image();
            let Some(node) = self.controller.lock().lagging_node(&image, version) else {
                return Ok(());
            };
            tokio::select! {
                _ = progress.changed() => {}
                error = self.ended() => return Err(error),
                () = &mut timeout => {
                    let message = format!("the change is made, but {node} has not applied it within {time_limit:?}");
                    return Err(Error::new(ErrorCode::TimedOut, message));
                }
            }
        }
    }

    /// Waits for this leadership to end, and gives the error for calls that it cuts short.
    pub(crate) async fn ended(&self) -> Error {
        self.ended.cancelled().await;
        self.node.not_leader()
    }
}

fn log_sessions(delta: &Delta) {
    for change in &delta.changes {
        let (name, event) = match &change.change {
            Some(Kind::Node(node)) if !node.live => (controller::Member::of(node), "is fenced"),
            Some(Kind::Node(node)) if node.epoch == delta.version => {
                (controller::Member::of(node), "registered")
            }
            Some(Kind::NodeRemoved(key)) => (controller::Member::from(key), "is gone"),
            _ => continue,
        };
        tracing::info!("{name} {event}");
    }
}

fn log_audit_records(delta: &Delta) {
    for change in &delta.changes {
        if let Some(Kind::AuditRecord(record)) = &change.change {
            anabranch_server::audit::log(record);
        }
    }
}

fn log_unclean_elections(before: &Image, delta: &Delta) {
    for change in &delta.changes {
        if let Some(Kind::Partition(after)) = &change.change
            && let Some(leader) = after.leader.filter(|_| after.unclean_leader_epoch == after.leader_epoch)
            && let Some(topic) = TopicId::try_from(&after.topic_id).ok().and_then(|id| before.topics.get(&id))
            && topic.partition(after.index).is_ok_and(|earlier| earlier.leader_epoch < after.leader_epoch)
        {
            let name = &topic.name;
            let index = after.index;
            tracing::warn!(
                "broker {leader} leads {name}-{index} by an unclean election, and may lack records"
            );
        }
    }
}
