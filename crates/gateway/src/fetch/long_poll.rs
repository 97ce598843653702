//! A fetch that names its partitions and offsets, and waits until there is enough to answer with.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_broker::{Broker, FetchLinger, PartitionFetch, ReadSource};
use anabranch_cluster::{Caller, PartitionId};
use anabranch_record::{LeaderEpoch, Offset, gap_marker};
use anabranch_server::now_ms;

use super::redirects::Redirects;
use super::{FetchOptions, FetchSession, Isolation, Locality, LogOffsets, PartitionData, Payload, Reads};
use crate::partition_check::PartitionCheck;
use crate::recent_clients::Activity;
use crate::{Gateway, OffsetSpec, PartitionError, PartitionRef, Rejection, Throttle};

/// The most that a response holds beyond its first batch, and so what a client that stops reading keeps in memory.
pub(crate) const MAX_RESPONSE_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct FetchParams {
    pub isolation: Isolation,
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub max_wait: Duration,
    /// The client can be moved over a stretch in which its lane has no record, by a control batch.
    pub takes_gap_markers: bool,
    pub locality: Locality,
}

#[derive(Clone, Debug)]
pub struct FetchPartition {
    pub partition: PartitionRef,
    pub offset: Offset,
    pub max_bytes: usize,
    /// The leader epoch of the record before `offset`, if the client says (KIP-595).
    pub last_fetched_epoch: Option<LeaderEpoch>,
    /// The protocol sends the batches as they are stored, so they may come as part of a file.
    pub zero_copy: bool,
}

#[derive(Debug)]
pub enum PartitionResult {
    Read(PartitionData),
    /// The client has read records that this log does not have. `epoch` is the last one that they share.
    Diverged {
        epoch: LeaderEpoch,
        end_offset: Offset,
        offsets: LogOffsets,
    },
    /// The client is to fetch from this replica (KIP-392). A leader names a follower, and gives its offsets. A follower
    /// names the leader, since some clients stay with it through any error.
    Redirected {
        replica: NodeId,
        offsets: Option<LogOffsets>,
    },
    Failed(PartitionError),
}

#[derive(Debug)]
pub struct FetchResponse {
    /// One for each partition asked for, in order.
    pub partitions: Vec<PartitionResult>,
    pub throttle: Throttle,
}

/// One connection's long polls, one after another.
#[derive(Debug)]
pub struct LongPolls {
    session: FetchSession,
    linger: FetchLinger,
    redirects: Redirects,
}

/// What becomes of one partition, as far as is known before any is read.
enum Plan {
    Read(PartitionId),
    Answer(PartitionResult),
}

impl LongPolls {
    pub fn new(gateway: Arc<Gateway>, options: FetchOptions) -> Self {
        Self {
            session: FetchSession::new(gateway, options),
            linger: FetchLinger::default(),
            redirects: Redirects::default(),
        }
    }

    /// Answers once there is enough, the client's time is up, or it has gone.
    pub async fn fetch(
        &mut self,
        caller: &Caller,
        params: FetchParams,
        partitions: &[FetchPartition],
        client_gone: impl Future,
    ) -> Result<FetchResponse> {
        let gateway = self.session.gateway.clone();
        let check = self.session.check(caller);
        self.session.checked_version = check.image.version;
        let mut plans = Vec::with_capacity(partitions.len());
        for asked in partitions {
            let plan = match (check.partition(&asked.partition), asked.last_fetched_epoch) {
                (Ok(id), Some(epoch)) => {
                    let is_lane =
                        check.image.topics.get(&id.topic).is_some_and(|topic| {
                            topic.view.is_some() || topic.shown_lane(id.index).is_some()
                        });
                    check_divergence(&gateway.broker, id, asked.offset, epoch, is_lane).await?
                }
                (Ok(id), None) => Plan::Read(id),
                (Err(Rejection::NotLeaderOrFollower), _) if params.locality == Locality::SameRack => {
                    plan_as_follower(&gateway.broker, &check, asked, params.isolation)
                }
                (Err(rejection), _) => Plan::rejected(rejection),
            };
            let redirect = match plan {
                Plan::Read(id) => self.redirect(&check, &params, id, asked.offset),
                Plan::Answer(_) => None,
            };
            plans.push(redirect.map_or(plan, Plan::Answer));
        }

        let mut noted = None;
        for plan in &plans {
            if let Plan::Read(PartitionId { topic, .. }) = *plan
                && noted.replace(topic) != Some(topic)
            {
                gateway.recent_clients.note(caller, Activity::Fetched(topic));
            }
        }

        let mut reads = LongPollReads {
            broker: &gateway.broker,
            linger: &mut self.linger,
            params: &params,
            partitions,
            plans,
            read_topics: Vec::new(),
            client_gone: Some(client_gone),
            results: Vec::new(),
        };
        let max_bytes = params.max_bytes.min(MAX_RESPONSE_BYTES);
        let throttle = self.session.fetch(caller, params.min_bytes, max_bytes, &mut reads).await?;
        let mut results = reads.results;
        if params.locality == Locality::SameRack {
            send_back_to_leaders(&self.session.check(caller), partitions, &mut results);
        }
        Ok(FetchResponse { partitions: results, throttle })
    }

    /// A leader's answer to a client that has a follower in its rack.
    fn redirect(
        &mut self,
        check: &PartitionCheck<'_>,
        params: &FetchParams,
        id: PartitionId,
        offset: Offset,
    ) -> Option<PartitionResult> {
        let Locality::OtherRack(_) = params.locality else { return None };
        let source = ReadSource::open(self.session.gateway.broker.replicas(), id, params.isolation).ok()?;
        let source = source.with_locality(params.locality.clone());
        let (replica, offsets) = source.preferred_read_replica(&check.image, offset)?;
        let has_records = offset < offsets.visible_end(params.isolation);
        let is_allowed = self.redirects.allow(id, offset, has_records, Instant::now());
        is_allowed.then_some(PartitionResult::Redirected { replica, offsets: Some(offsets) })
    }
}

impl Plan {
    fn rejected(rejection: Rejection) -> Self {
        Self::Answer(PartitionResult::Failed(PartitionError::Rejected(rejection)))
    }
}

/// For a client in this broker's rack. Only the leader may say that a client has diverged.
fn plan_as_follower(
    broker: &Broker,
    check: &PartitionCheck<'_>,
    asked: &FetchPartition,
    isolation: Isolation,
) -> Plan {
    let has_read_the_same = |id, epoch| {
        let source = ReadSource::open(broker.replicas(), id, isolation);
        source.is_ok_and(|source| source.has_epoch_until(epoch, asked.offset))
    };
    match check.led_elsewhere(&asked.partition) {
        Some((id, _)) if asked.last_fetched_epoch.is_none_or(|epoch| has_read_the_same(id, epoch)) => {
            Plan::Read(id)
        }
        _ => Plan::rejected(Rejection::NotLeaderOrFollower),
    }
}

/// Names the leader of each partition that this broker could not serve as a follower.
fn send_back_to_leaders(
    check: &PartitionCheck<'_>,
    asked: &[FetchPartition],
    results: &mut [PartitionResult],
) {
    for (asked, result) in asked.iter().zip(results) {
        let is_refused = match result {
            PartitionResult::Failed(PartitionError::Rejected(rejection)) => {
                *rejection == Rejection::NotLeaderOrFollower
            }
            PartitionResult::Failed(PartitionError::Failed(error)) => error.code() == ErrorCode::NotLeader,
            _ => false,
        };
        if is_refused && let Some((_, leader)) = check.led_elsewhere(&asked.partition) {
            *result = PartitionResult::Redirected { replica: leader, offsets: None };
        }
    }
}

/// Checks that this log has the record that the client read last.
async fn check_divergence(
    broker: &Broker,
    id: PartitionId,
    offset: Offset,
    last_fetched_epoch: LeaderEpoch,
    is_lane: bool,
) -> Result<Plan> {
    let failed = |error| Ok(Plan::Answer(PartitionResult::Failed(PartitionError::Failed(error))));
    let log = broker.inspect(vec![OffsetSpec::EndOfEpoch(last_fetched_epoch).of(id)]).await?.remove(0);
    if let Some(error) = log.error {
        return failed(error.into());
    }
    let is_below_start = offset.0 < log.log_start_offset;
    // The lane knows whether its reader has missed anything.
    if is_lane && is_below_start {
        return Ok(Plan::Read(id));
    }
    let Some(end) = log.epoch_end.filter(|_| !is_below_start) else {
        let message =
            format!("the log does not have offset {offset} in leader epoch {}", last_fetched_epoch.0);
        return failed(Error::new(ErrorCode::OffsetOutOfRange, message));
    };
    if end.epoch >= last_fetched_epoch.0 && end.end_offset >= offset.0 {
        return Ok(Plan::Read(id));
    }
    let offsets = LogOffsets {
        log_start_offset: Offset(log.log_start_offset),
        last_stable_offset: Offset(log.stable_offset),
        high_watermark: Offset(log.high_watermark),
    };
    let epoch = LeaderEpoch(end.epoch);
    Ok(Plan::Answer(PartitionResult::Diverged { epoch, end_offset: Offset(end.end_offset), offsets }))
}

struct LongPollReads<'a, F> {
    broker: &'a Broker,
    linger: &'a mut FetchLinger,
    params: &'a FetchParams,
    partitions: &'a [FetchPartition],
    /// One for each of `partitions`, until the read turns them into `results`.
    plans: Vec<Plan>,
    /// The topic that each of `partitions` was read from. By the end of the wait its name may be that of another.
    read_topics: Vec<Option<TopicId>>,
    client_gone: Option<F>,
    results: Vec<PartitionResult>,
}

impl<F: Future> Reads for LongPollReads<'_, F> {
    async fn read(&mut self, max_bytes: usize) -> Result<()> {
        let FetchParams { isolation, min_bytes, max_wait, takes_gap_markers, .. } = *self.params;
        let plans = std::mem::take(&mut self.plans);
        let topic_of =
            |plan: &Plan| if let Plan::Read(partition) = plan { Some(partition.topic) } else { None };
        self.read_topics = plans.iter().map(topic_of).collect();
        let mut fetches = Vec::with_capacity(plans.len());
        for (plan, asked) in plans.iter().zip(self.partitions) {
            if let Plan::Read(partition) = *plan {
                fetches.push(PartitionFetch {
                    partition,
                    offset: asked.offset,
                    max_bytes: asked.max_bytes,
                    isolation,
                    zero_copy: asked.zero_copy,
                });
            }
        }
        // As in Kafka, an error, a divergence or a redirect is reported at once.
        let may_wait = !max_wait.is_zero() && !plans.is_empty() && fetches.len() == plans.len();
        let min_bytes = if may_wait { min_bytes.min(max_bytes.max(1)) } else { 0 };
        let time_up =
            tokio::time::timeout(max_wait, self.client_gone.take().expect("a long poll reads once"));
        let long_poll = self.broker.long_poll(fetches, max_bytes, &self.params.locality);
        let mut read = long_poll.complete(min_bytes, time_up, self.linger).await?.into_iter();

        let result = |plan| match plan {
            Plan::Answer(result) => result,
            Plan::Read(_) => match read.next().expect("there is a result for each partition read") {
                Ok(mut data) => {
                    if let Some((last, epoch)) = data.scanned_through.filter(|_| takes_gap_markers) {
                        data.batches.push(Payload::Memory(gap_marker(last, epoch, now_ms())));
                    }
                    PartitionResult::Read(data)
                }
                Err(error) => PartitionResult::Failed(PartitionError::Failed(error)),
            },
        };
        self.results = plans.into_iter().map(result).collect();
        Ok(())
    }

    fn revoke(&mut self, check: &PartitionCheck<'_>) {
        for ((result, asked), read_topic) in
            self.results.iter_mut().zip(self.partitions).zip(&self.read_topics)
        {
            if !matches!(result, PartitionResult::Read(_)) {
                continue;
            }
            let rejection = match check.topic(&asked.partition.topic) {
                Ok(topic) if Some(topic) == *read_topic => continue,
                Ok(_) => Rejection::UnknownTopicOrPartition,
                Err(rejection) => rejection,
            };
            *result = PartitionResult::Failed(PartitionError::Rejected(rejection));
        }
    }

    fn bytes(&self) -> usize {
        let size = |result: &PartitionResult| match result {
            PartitionResult::Read(data) => data.batches.iter().map(Payload::size).sum(),
            PartitionResult::Diverged { .. }
            | PartitionResult::Redirected { .. }
            | PartitionResult::Failed(_) => 0,
        };
        self.results.iter().map(size).sum()
    }
}
