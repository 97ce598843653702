//! Copies the partitions of one mirror that this broker leads. It finds their leaders at the source, and keeps
//! fetchers for each of those.

mod fetcher;
pub(crate) mod session;
mod throttle;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anabranch_api::internal::RememberSource;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::{Error, NodeId};
use anabranch_broker::Copier;
use anabranch_cluster::image::Mirror;
use anabranch_cluster::{Image, PartitionId};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use self::throttle::Throttle;
use crate::Link;
use crate::source::catalog::{Catalog, SourcePartition};

/// A fetcher either receives or appends, so one would leave the source or the disk idle half of the time.
const FETCHERS_PER_BROKER: usize = 2;
const TICK: Duration = Duration::from_millis(100);
/// The pause after the source could not say where some partition is.
const REROUTE_PAUSE: Duration = Duration::from_millis(500);
/// After this long without word from the source, a leader leaves what it last heard in the metadata.
const REMEMBER_AFTER: Duration = Duration::from_secs(2);

/// Of a compacted topic it does so this many times in `delete.retention.ms`, or in an hour if that is longer.
const REMEMBERS_PER_RETENTION: i64 = 8;
const HOUR_MS: i64 = 3_600_000;

/// One of our partitions, and where it is at the source.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Route {
    id: PartitionId,
    from: SourcePartition,
}

/// What a mirror's fetchers share.
#[derive(Debug)]
struct Shared {
    link: Arc<Link>,
    throttle: Throttle,
    /// A fetcher has failed in a way that new routes may mend.
    needs_routes: AtomicBool,
}

/// What tells a fetcher its partitions, and its task.
type RunningFetcher = (watch::Sender<Vec<Route>>, AbortOnDropHandle<()>);

#[derive(Debug)]
struct Router {
    shared: Arc<Shared>,
    /// The partitions to copy, as of this version of the image.
    led: (u64, Vec<PartitionId>),
    /// By the address of the source's broker, and a number below [`FETCHERS_PER_BROKER`].
    fetchers: BTreeMap<(String, usize), RunningFetcher>,
}

/// Runs until it is dropped.
pub(crate) async fn run(link: Arc<Link>) {
    let shared =
        Shared { link: link.clone(), throttle: Throttle::new(), needs_routes: AtomicBool::new(false) };
    let router = Router { shared: Arc::new(shared), led: (0, Vec::new()), fetchers: BTreeMap::new() };
    tokio::join!(router.run(), remember_source(&link));
}

impl Router {
    async fn run(mut self) {
        let link = self.shared.link.clone();
        loop {
            let mut pause_until = Instant::now() + TICK;
            if let Ok((image, mirror)) = link.current() {
                let has_changed = self.led.0 != image.version && self.follow(&image, &mirror);
                if (self.shared.needs_routes.swap(false, Ordering::Relaxed) || has_changed)
                    && !self.route(&image).await
                {
                    self.shared.needs_routes.store(true, Ordering::Relaxed);
                    pause_until = Instant::now() + REROUTE_PAUSE;
                }
            }
            tokio::time::sleep_until(pause_until).await;
        }
    }

    /// Returns whether there are other partitions to copy now.
    fn follow(&mut self, image: &Image, mirror: &Mirror) -> bool {
        let me = self.shared.link.cluster.broker.id();
        let copied = copied_partitions(image, mirror);
        let led: Vec<_> =
            copied.iter().filter(|(_, leader)| *leader == Some(me)).map(|(id, _)| *id).collect();
        let rate = mirror.settings().max_bytes_per_second() as f64;
        let share = led.len().max(1) as f64 / copied.len().max(1) as f64;
        self.shared.throttle.set_rate((rate > 0.0).then_some(rate * share));
        std::mem::replace(&mut self.led, (image.version, led)).1 != self.led.1
    }

    /// Hands each partition to the fetcher for its leader at the source. Returns whether all have one.
    async fn route(&mut self, image: &Image) -> bool {
        let link = self.shared.link.clone();
        let led = &self.led.1;
        for (routes, _) in self.fetchers.values() {
            routes.send_if_modified(|routes| {
                routes.extract_if(.., |route| led.binary_search(&route.id).is_err()).count() > 0
            });
        }
        if led.is_empty() {
            self.fetchers.clear();
            return true;
        }
        let mut names: Vec<_> = led.iter().map(|id| image.topics[&id.topic].name.as_str()).collect();
        names.dedup();
        let catalog = link.source.catalog(Some(names)).await;
        let fail = |id: PartitionId, error: &Error| {
            if let Ok(mut copier) = Copier::open(link.cluster.broker.replicas(), id) {
                copier.fail(error.to_string());
            }
        };
        let catalog = match catalog {
            Ok(catalog) => catalog,
            Err(error) => {
                led.iter().for_each(|id| fail(*id, &error));
                return false;
            }
        };

        let mut by_leader = BTreeMap::<_, Vec<Route>>::new();
        let mut turns = BTreeMap::<String, usize>::new();
        let mut is_whole = true;
        for &id in led {
            match locate(&catalog, image, id) {
                Ok(from) => {
                    let turn = turns.entry(from.leader.clone()).or_default();
                    *turn += 1;
                    let number = *turn % FETCHERS_PER_BROKER;
                    by_leader.entry((from.leader.clone(), number)).or_default().push(Route { id, from });
                }
                Err(error) => {
                    fail(id, &error);
                    is_whole = false;
                }
            }
        }
        self.fetchers.retain(|leader, _| by_leader.contains_key(leader));
        for (leader, routes) in by_leader {
            let (sender, _) = self.fetchers.entry(leader.clone()).or_insert_with(|| {
                let (sender, routes) = watch::channel(Vec::new());
                (
                    sender,
                    AbortOnDropHandle::new(tokio::spawn(fetcher::run(self.shared.clone(), leader.0, routes))),
                )
            });
            sender.send_if_modified(|present| std::mem::replace(present, routes) != *present);
        }
        is_whole
    }
}

/// Where one of our mirrored partitions is at the source.
pub(crate) fn locate(
    catalog: &Catalog,
    image: &Image,
    id: PartitionId,
) -> anabranch_api::Result<SourcePartition> {
    let topic = &image.topics[&id.topic];
    let known_id = topic.mirror.as_ref().map_or(&[][..], |link| &link.source_topic_id);
    catalog.partition(catalog.topic(&topic.name, known_id)?, id.index)
}

/// The partitions that a mirror is to copy now, in order, each with its leader.
fn copied_partitions(image: &Image, mirror: &Mirror) -> Vec<(PartitionId, Option<NodeId>)> {
    let topics = image.topics_of_mirror(mirror.name());
    let copied = topics
        .filter(|topic| !mirror.info.paused && topic.followed().is_some_and(|link| link.stopped.is_empty()));
    copied
        .flat_map(|topic| topic.indexed().map(|(index, one)| (PartitionId::new(topic.id, index), one.leader)))
        .collect()
}

/// Stores what the next leader and a forced promotion must know: once in an outage, after a loss, and now and then for
/// a compacted topic, since a leader that has crashed cannot tell how long it has been behind.
async fn remember_source(link: &Link) {
    let broker = &link.cluster.broker;
    loop {
        sleep(REMEMBER_AFTER / 2).await;
        let image = link.cluster.image();
        for topic in image.topics_of_mirror(&link.name) {
            let Some(known) = topic.followed().map(|followed| &followed.last_seen) else { continue };
            let quiet_since_ms = broker.now_ms() - REMEMBER_AFTER.as_millis() as i64;
            let config = image.topic_config(topic);
            let interval_ms = config.delete_retention_ms.max(HOUR_MS) / REMEMBERS_PER_RETENTION;
            let led = topic.indexed().filter(|(_, partition)| partition.leader == Some(broker.id()));
            let news = led.filter_map(|(index, _)| {
                let heard =
                    broker.replicas().mirror_progress(PartitionId::new(topic.id, index)).ok()?.source?;
                let known = known.get(&index);
                let is_outage = heard.heard_ms < quiet_since_ms
                    && known.is_none_or(|known| known.heard_ms < heard.heard_ms);
                let is_due = config.compact
                    && known.is_none_or(|known| heard.caught_up_ms - known.caught_up_ms > interval_ms);
                (is_outage || is_due || heard.loss != known.and_then(|known| known.loss))
                    .then_some((index, heard))
            });
            let partitions: BTreeMap<_, _> = news.collect();
            if !partitions.is_empty() {
                // The next round tries again.
                let _ = link
                    .edit(Edit::Remember(RememberSource { topic_id: topic.id.to_bytes(), partitions }))
                    .await;
            }
        }
    }
}
