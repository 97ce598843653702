//! Takes the cluster's restore points, on the one broker that [supervises](Image::supervisor). Two may overlap for a
//! moment: either's point is consistent, and the metadata commits only one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_api::internal::edit_bucket_request::Edit;
use anabranch_api::internal::{
    Backup, BucketInfo, CutRequest, CutResponse, CutStep, ImagePosition, PartitionPoint, PointName,
    RestorePoint,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_bucket::Bucket;
use anabranch_bucket::names::PointObject;
use anabranch_cluster::image::RemoteLog;
use anabranch_cluster::{Image, PartitionId};
use futures_util::future::join_all;

use super::{Host, edit_bucket, open};

const LOOK_INTERVAL_MS: u64 = 50;
const MAX_POLL_INTERVAL_MS: u64 = 1_000;
/// After a failure the pause doubles from the first to the second, since an attempt may hold up transactions.
const RETRY_MS: [i64; 2] = [100, 10_000];
/// The metadata says what a restore point waits for once that has taken the first of these, and from then on
/// changes it no more often than the second.
const DELAY_NOTICE_MS: [i64; 2] = [1_000, 5_000];

/// What the supervisor remembers between attempts. Times are by the steady clock.
#[derive(Debug, Default)]
struct Supervisor {
    /// The latest restore point's number, and when that began.
    latest: Option<(u64, i64)>,
    /// Since when a restore point has been due.
    due_since_ms: Option<i64>,
    retry_at_ms: Option<i64>,
    retry_pause_ms: i64,
    noticed_ms: Option<i64>,
}

/// The bucket, if this broker is the supervisor.
pub(super) fn supervised(host: &impl Host) -> Option<Arc<BucketInfo>> {
    let replicas = host.replicas();
    let image = replicas.image();
    let supervises = image.supervisor() == Some(replicas.id()) && !image.is_restoring();
    image.bucket.clone().filter(|_| supervises)
}

pub(super) async fn run(host: &impl Host) {
    let mut supervisor = Supervisor::default();
    loop {
        match supervised(host) {
            Some(info) => supervisor.look(host, &info).await,
            None => supervisor = Supervisor::default(),
        }
        host.sleep(LOOK_INTERVAL_MS).await;
    }
}

fn waiting(what: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unavailable, what)
}

impl Supervisor {
    async fn look(&mut self, host: &impl Host, info: &BucketInfo) {
        let clock = &host.replicas().clock;
        let now_ms = clock.steady_ms();
        if !self.is_due(host, info) || self.retry_at_ms.is_some_and(|at_ms| now_ms < at_ms) {
            return;
        }
        self.due_since_ms.get_or_insert(now_ms);
        match self.attempt(host, info).await {
            Ok(number) => *self = Self { latest: number.map(|number| (number, now_ms)), ..Self::default() },
            Err(error) => {
                self.retry_pause_ms = (2 * self.retry_pause_ms).clamp(RETRY_MS[0], RETRY_MS[1]);
                self.retry_at_ms = Some(clock.steady_ms() + self.retry_pause_ms);
                self.notice(host, error.message()).await;
            }
        }
    }

    fn is_due(&mut self, host: &impl Host, info: &BucketInfo) -> bool {
        let replicas = host.replicas();
        let Some(latest) = &info.latest else {
            // A restored cluster's restore points must not need the old prefix.
            return !info.claimed || info.restore.as_ref().is_none_or(|restore| restore.copied);
        };
        let now_ms = replicas.clock.steady_ms();
        self.latest.take_if(|(number, _)| *number != latest.number);
        let age_ms = || (replicas.clock.now_ms() - latest.taken_ms).max(0);
        let (_, began_ms) = *self.latest.get_or_insert_with(|| (latest.number, now_ms - age_ms()));
        let interval_ms = replicas.image().bucket_settings(replicas.id()).upload_interval_ms;
        info.flush_version > latest.image_version || !info.halt.is_empty() || now_ms - began_ms >= interval_ms
    }

    /// Has the metadata say what the restore point waits for, unless that is too soon.
    async fn notice(&mut self, host: &impl Host, delay: &str) {
        let now_ms = host.replicas().clock.steady_ms();
        let is_time = match self.noticed_ms {
            Some(noticed_ms) => now_ms - noticed_ms >= DELAY_NOTICE_MS[1],
            None => self.due_since_ms.is_some_and(|since_ms| now_ms - since_ms >= DELAY_NOTICE_MS[0]),
        };
        if let Some(info) = supervised(host).filter(|info| is_time && info.delay != delay) {
            self.noticed_ms = Some(now_ms);
            tracing::info!("the next restore point waits for {delay}");
            // The next notice tries again.
            let _ = edit_bucket(host, &info, Edit::Delay(delay.to_owned())).await;
        }
    }

    /// Returns the number of the restore point that it has committed, if it had no claim to make first.
    async fn attempt(&mut self, host: &impl Host, info: &BucketInfo) -> Result<Option<u64>> {
        let replicas = host.replicas();
        let of_bucket = |error: Error| error.context("the bucket");
        let bucket = open(host, info).map_err(of_bucket)?;
        if !info.claimed {
            bucket.claim(&info.id, replicas.image().cluster_id()).await.map_err(of_bucket)?;
            return edit_bucket(host, info, Edit::Claimed(true)).await.map(|()| None);
        }
        check_sole_writer(host, &bucket, info).await?;

        let begun = replicas.image();
        let taken_ms = replicas.clock.now_ms();
        check_leaders(&begun)?;
        let mut previous = info.latest.clone().unwrap_or_default();
        let lacks_packs = replicas.remote.lacks_packs.load(SeqCst);
        if lacks_packs {
            // Leaders go on only from the tails of the attempt that this names.
            previous.attempt = !previous.attempt;
        }
        let ImagePosition { version: image_version, leadership_id, .. } = begun.position();
        let object =
            PointObject { number: previous.number + 1, image_version, leadership_id, attempt: host.random() };
        let cut = Cut {
            brokers: begun.brokers.iter().filter(|(_, broker)| broker.live).map(|(id, _)| *id).collect(),
            request: CutRequest {
                bucket_id: info.id.clone(),
                attempt: object.attempt,
                previous: Some(previous),
                ..CutRequest::default()
            },
        };
        let taken = self.take_cut(host, &cut, &begun).await;
        // A broker that misses this ends the attempt by itself.
        let _ = cut.ask_all(host, CutStep::Unspecified).await;
        let (image, partitions) = taken?;

        let encode = move || {
            let image = Image { bucket: None, remote_logs: Default::default(), ..Image::clone(&image) };
            let metadata = Backup { taken_ms, version: image.version, changes: image.snapshot().collect() };
            RestorePoint {
                format: anabranch_bucket::FORMAT,
                number: object.number,
                metadata: Some(metadata),
                partitions,
            }
        };
        bucket.write_point(&object.to_string(), &host.blocking(encode).await?).await.map_err(of_bucket)?;
        let name = PointName {
            number: object.number,
            object: object.to_string(),
            attempt: object.attempt,
            taken_ms,
            image_version,
        };
        edit_bucket(host, info, Edit::Latest(name)).await?;
        replicas.remote.lacks_packs.fetch_and(!lacks_packs, SeqCst);
        Ok(Some(object.number))
    }

    /// Returns once the bucket has every partition up to the cut, with the metadata that goes with them.
    async fn take_cut(
        &mut self,
        host: &impl Host,
        cut: &Cut,
        begun: &Image,
    ) -> Result<(Arc<Image>, Vec<PartitionPoint>)> {
        let mut version = 0;
        for step in
            [CutStep::Begin, CutStep::Transactions, CutStep::Offsets, CutStep::Records, CutStep::Release]
        {
            let responses = cut.ask_all(host, step).await?;
            version = responses.iter().map(|response| response.image_version).fold(version, u64::max);
        }
        // It must know every partition that a transaction or a group in the cut may name.
        let mut image = host.replicas().image();
        for _ in 0..MAX_POLL_INTERVAL_MS / LOOK_INTERVAL_MS {
            if image.version < version {
                host.sleep(LOOK_INTERVAL_MS).await;
                image = host.replicas().image();
            }
        }
        if image.version < version {
            return Err(waiting(format!("broker {} to catch up with the metadata", host.replicas().id())));
        }
        let collected = self.collect(host, cut).await?;
        assemble(&image, begun, &cut.brokers, collected).map(|partitions| (image, partitions))
    }

    async fn collect(&mut self, host: &impl Host, cut: &Cut) -> Result<Vec<PartitionPoint>> {
        let mut unfinished: BTreeMap<_, Vec<_>> = cut.brokers.iter().map(|id| (*id, Vec::new())).collect();
        let mut partitions = Vec::new();
        let mut pause_ms = 2;
        while !unfinished.is_empty() {
            if supervised(host).is_none_or(|info| info.id != cut.request.bucket_id) {
                return Err(waiting("another supervisor"));
            }
            let ask = async |(id, so_far): (&NodeId, &Vec<_>)| {
                (*id, cut.ask(host, *id, CutStep::Collect, so_far.len()).await)
            };
            let mut delay = None;
            for (id, response) in join_all(unfinished.iter().map(ask)).await {
                let CutResponse { waits_for, partitions: more, done, .. } = response?;
                unfinished.entry(id).or_default().extend(more);
                if done {
                    partitions.extend(unfinished.remove(&id).into_iter().flatten());
                }
                delay = delay.or((!waits_for.is_empty()).then_some(waits_for));
            }
            if let Some(delay) = delay {
                self.notice(host, &delay).await;
                host.sleep(pause_ms).await;
                pause_ms = (pause_ms + pause_ms / 2).min(MAX_POLL_INTERVAL_MS);
            }
        }
        Ok(partitions)
    }
}

/// One attempt's calls to the brokers.
struct Cut {
    brokers: Vec<NodeId>,
    request: CutRequest,
}

impl Cut {
    async fn ask(
        &self,
        host: &impl Host,
        broker: NodeId,
        step: CutStep,
        collected: usize,
    ) -> Result<CutResponse> {
        let request = CutRequest { step: step.into(), collected: collected as u32, ..self.request.clone() };
        host.cut(broker, request).await.map_err(|error| error.context(format_args!("broker {broker}")))
    }

    async fn ask_all(&self, host: &impl Host, step: CutStep) -> Result<Vec<CutResponse>> {
        join_all(self.brokers.iter().map(|broker| self.ask(host, *broker, step, 0)))
            .await
            .into_iter()
            .collect()
    }
}

/// Why this cluster must not write to its prefix: a copy of the cluster, or a later state of it, has put a restore point
/// there. Each would sweep away what the other needs.
pub(super) async fn reason_to_halt(host: &impl Host, bucket: &Bucket) -> Result<Option<String>> {
    let points = bucket.list_points().await?;
    let image = host.replicas().image();
    let latest = image.bucket.as_ref().and_then(|bucket| bucket.latest.clone()).unwrap_or_default();
    let is_foreign = |point: &&PointObject| {
        let cluster_id = image.cluster_id().to_owned();
        let position =
            ImagePosition { cluster_id, version: point.image_version, leadership_id: point.leadership_id };
        point.number > latest.number + 1 || point.number >= latest.number && image.has_forgotten(&position)
    };
    Ok(points.iter().rfind(is_foreign).map(|point| {
        format!(
            "{}/{point} is of another copy of this cluster, so this one writes nothing there; restore a \
             cluster from the bucket, or if no topic has history, give this one another remote.storage.url",
            bucket.url()
        )
    }))
}

async fn check_sole_writer(host: &impl Host, bucket: &Bucket, info: &BucketInfo) -> Result<()> {
    let halt =
        reason_to_halt(host, bucket).await.map_err(|error| error.context("the bucket"))?.unwrap_or_default();
    if halt != info.halt {
        edit_bucket(host, info, Edit::Halt(halt.clone())).await?;
    }
    if halt.is_empty() { Ok(()) } else { Err(waiting(format!("an operator: {halt}"))) }
}

fn check_leaders(image: &Image) -> Result<()> {
    image.offsets_topic().map_err(|_| waiting("--min-brokers brokers to register"))?;
    for topic in image.topics.values() {
        if let Some((index, _)) = topic.indexed().find(|(_, partition)| partition.leader.is_none()) {
            return Err(waiting(format!("{}-{index} to have a leader", topic.name)));
        }
    }
    Ok(())
}

/// One entry for each partition of the image.
fn assemble(
    image: &Image,
    begun: &Image,
    brokers: &[NodeId],
    collected: Vec<PartitionPoint>,
) -> Result<Vec<PartitionPoint>> {
    let mut by_id = BTreeMap::<PartitionId, PartitionPoint>::new();
    for point in collected {
        let (id, _) = RemoteLog::from_info(&point.log.clone().unwrap_or_default())?;
        if by_id.insert(id, point).is_some() {
            return Err(waiting("the leaders to settle"));
        }
    }
    let mut partitions = Vec::new();
    for topic in image.topics.values() {
        for (index, state) in topic.indexed() {
            let id = PartitionId::new(topic.id, index);
            let is_new = begun.topics.get(&topic.id).is_none_or(|old| old.partition(index).is_err());
            match by_id.remove(&id) {
                Some(point) => partitions.push(point),
                // Its only leader did not have it at the cut, so it had no record.
                None if is_new
                    && state.leader_epoch == 0
                    && state.leader.is_some_and(|leader| brokers.contains(&leader)) =>
                {
                    partitions.push(PartitionPoint {
                        log: Some(RemoteLog::default().to_info(id)),
                        ..PartitionPoint::default()
                    });
                }
                None => return Err(waiting(format!("the leader of {}-{index} to serve", topic.name))),
            }
        }
    }
    Ok(partitions)
}
