//! Where a Kafka client begins to read a lane that has no committed offset.
//!
//! Most clients commit only where they have read a record. With `auto.offset.reset=latest`, a lane that has had none
//! would go to the end at every rebalance, and skip what came meanwhile, long after its partition had a commit. So when
//! a client asks for a lane's end and then first fetches from there, that offset is stored for its group.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_api::internal::{ShownLanes, StoreLaneStartsRequest, StoreLaneStartsResponse};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, PartitionId};

use crate::fetch::FetchPartition;
use crate::{Gateway, TopicRef};

/// Enough for a coordinator to fail over.
const ATTEMPTS: usize = 60;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A client fetches as soon as it has its offsets.
const REMEMBERED: Duration = Duration::from_secs(30);
/// Beyond these, a new one goes unnoted.
const MAX_TOLD_ENDS: usize = 200_000;

/// The ends of lanes that clients were lately told. Some clients ask on one connection, and fetch on another.
#[derive(Debug, Default)]
pub(crate) struct ToldEnds {
    ends: HashMap<(Caller, PartitionId), (i64, Instant)>,
    swept: Option<Instant>,
}

impl Gateway {
    pub fn note_told_end(&self, caller: &Caller, topic: &Topic, index: i32, offset: i64) {
        if topic.shown_lane(index).is_none() {
            return;
        }
        let told = &mut *self.told_ends.lock();
        if told.swept.is_none_or(|swept| swept.elapsed() > REMEMBERED) {
            told.swept = Some(Instant::now());
            told.ends.retain(|_, (_, at)| at.elapsed() < REMEMBERED);
        }
        if told.ends.len() < MAX_TOLD_ENDS {
            told.ends.insert((caller.clone(), PartitionId::new(topic.id, index)), (offset, Instant::now()));
        }
    }

    fn take_told_end(&self, caller: &Caller, lane: PartitionId) -> Option<i64> {
        let (offset, at) = self.told_ends.lock().ends.remove(&(caller.clone(), lane))?;
        (at.elapsed() < REMEMBERED).then_some(offset)
    }
}

/// The lanes that one connection has fetched. A client that is reading already asks for the end only to learn its lag.
#[derive(Debug, Default)]
pub struct FetchedLanes(BTreeSet<PartitionId>);

impl FetchedLanes {
    pub fn note(&mut self, gateway: &Arc<Gateway>, caller: &Caller, fetched: &[FetchPartition]) {
        let image = gateway.image();
        for run in fetched.chunk_by(|a, b| a.partition.topic == b.partition.topic) {
            let topic = match &run[0].partition.topic {
                TopicRef::Name(name) => image.topic(name),
                TopicRef::Id(id) => image.topics.get(id),
            };
            let Some(topic) = topic.filter(|topic| !topic.group_lanes.shown.is_empty()) else { continue };
            let lanes = run.iter().map(|one| (one.partition.index, one.offset.0));
            let lanes = lanes.filter(|(index, _)| topic.shown_lane(*index).is_some());
            let offsets: BTreeMap<_, _> = lanes
                .filter(|&(index, offset)| {
                    let lane = PartitionId::new(topic.id, index);
                    self.0.insert(lane) && gateway.take_told_end(caller, lane) == Some(offset)
                })
                .collect();
            if offsets.is_empty() || !image.allows(caller, Operation::Read, Resource::Topic(&topic.name)) {
                continue;
            }
            let request_of = |shown: &ShownLanes| StoreLaneStartsRequest {
                group: shown.group.clone(),
                topic_id: topic.id.to_bytes(),
                partitions: topic.partitions.len() as i32,
                offsets: offsets.clone(),
                dry_run: false,
            };
            let requests = image.lane_groups_of(caller, topic).map(request_of).collect();
            tokio::spawn(store(gateway.clone(), caller.clone(), requests));
        }
    }
}

/// There is a request for each group whose rule the caller matches.
async fn store(gateway: Arc<Gateway>, caller: Caller, mut requests: Vec<StoreLaneStartsRequest>) {
    if requests.len() > 1 {
        // Another group might start at the earliest offset, so a lane's start is only for the one group in which the caller has it.
        let mut holders = BTreeMap::<i32, Vec<usize>>::new();
        for (place, request) in requests.iter().enumerate() {
            let question = StoreLaneStartsRequest { dry_run: true, ..request.clone() };
            let Some(answer) = ask(&gateway, &caller, question).await else { return };
            for index in answer.held_by_caller {
                holders.entry(index).or_default().push(place);
            }
        }
        for (place, request) in requests.iter_mut().enumerate() {
            request.offsets.retain(|index, _| holders.get(index).is_some_and(|groups| *groups == [place]));
        }
    }
    for request in requests.into_iter().filter(|request| !request.offsets.is_empty()) {
        ask(&gateway, &caller, request).await;
    }
}

async fn ask(
    gateway: &Gateway,
    caller: &Caller,
    request: StoreLaneStartsRequest,
) -> Option<StoreLaneStartsResponse> {
    for _ in 0..ATTEMPTS {
        if let Ok(response) = gateway.store_lane_starts(caller, request.clone()).await {
            return Some(response);
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
    tracing::warn!(group = request.group, "the offsets at which its lanes began could not be stored");
    None
}
