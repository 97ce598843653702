//! What the driver has to ask for before it can send: a producer id, and each topic's leaders.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_api::v1::{InitProducerRequest, InitProducerResponse};
use anabranch_client::routing::{QUICK_CALL_TIMEOUT, Route};
use anabranch_record::{ProducerEpoch, ProducerId};
use anabranch_transport::Backoff;
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::{Driver, Partition, Topic, broker_of};
use crate::{Error, ErrorCode, Result};

pub(super) enum Lookup {
    Route(usize, Result<Route>),
    Identity(Result<InitProducerResponse>),
}

impl Driver {
    /// Makes sure that a partition has the producer id that it needs, or sets about getting one.
    pub(super) fn identify(&mut self, slot: usize) -> bool {
        let partition = &mut self.partitions[slot];
        if !self.shared.settings.idempotent || !partition.pipeline.lacks_identity() {
            return true;
        }
        if let Some((id, epoch)) = self.identity.filter(|(id, _)| partition.producer_id != Some(*id)) {
            partition.producer_id = Some(id);
            partition.pipeline.identify(id, epoch);
            return true;
        }
        if !std::mem::replace(&mut self.identifying, true) {
            let client = self.shared.client.clone();
            let request = client.request(message!(InitProducerRequest {}));
            let pause = self.identity_backoff.next_pause();
            self.lookups.push(Box::pin(async move {
                let call =
                    |channel| async move { BatchServiceClient::new(channel).init_producer(request).await };
                Lookup::Identity(pausing_on_failure(client.call_once(QUICK_CALL_TIMEOUT, call), pause).await)
            }));
        }
        false
    }

    /// Looks a topic up again, because its route has failed.
    pub(super) fn look_up(&mut self, index: usize) {
        self.shared.client.doubt_current();
        self.refresh(index);
    }

    /// Looks a topic up again, no sooner after the last time than its backoff allows.
    pub(super) fn refresh(&mut self, index: usize) {
        let topic = &mut self.topics[index];
        if !std::mem::replace(&mut topic.looking_up, true) {
            let shared = self.shared.clone();
            let name = topic.name.clone();
            let not_before = topic.routed_at + topic.backoff.next_pause();
            self.lookups.push(Box::pin(async move {
                tokio::time::sleep_until(not_before).await;
                Lookup::Route(index, shared.client.route_once(&name, shared.settings.create_topics).await)
            }));
        }
    }

    pub(super) fn on_lookup(&mut self, lookup: Lookup) {
        let now = Instant::now();
        let (topic, error) = match lookup {
            Lookup::Route(index, route) => {
                let topic = &mut self.topics[index];
                topic.looking_up = false;
                topic.routed_at = now;
                match route {
                    Ok(route) => return self.shared.accumulator.lock().set_route(&topic.name, route),
                    Err(error) => (Some(index), error),
                }
            }
            Lookup::Identity(identity) => {
                self.identifying = false;
                match identity {
                    Ok(given) => {
                        self.identity =
                            Some((ProducerId(given.producer_id), ProducerEpoch(given.producer_epoch as i16)));
                        return;
                    }
                    Err(error) => (None, error),
                }
            }
        };
        if error.is_retriable() {
            self.retry_log.report(&error);
        }
        for Partition { key, pipeline, .. } in &mut self.partitions {
            if topic.map_or(pipeline.lacks_identity(), |topic| topic == key.topic) {
                if error.is_retriable() {
                    pipeline.note(&error);
                } else {
                    pipeline.fail_all(&error, now, &mut self.completions);
                }
            }
        }
    }

    pub(super) fn set_route(&mut self, index: usize, name: Arc<str>, route: Arc<Route>, now: Instant) {
        if index == self.topics.len() {
            let id = Bytes::new();
            let backoff = Backoff::default();
            self.topics.push(Topic {
                name,
                id,
                route: route.clone(),
                routed_at: now,
                looking_up: false,
                backoff,
                slots: vec![],
            });
        }
        let topic = &mut self.topics[index];
        let old = std::mem::replace(&mut topic.route, route.clone());
        topic.id = route.id.to_bytes();
        topic.routed_at = now;
        topic.slots.resize(topic.slots.len().max(route.leaders.len()), None);

        let moved =
            Error::new(ErrorCode::NotLeader, format!("the leader of a partition of {} changed", topic.name));
        for slot in topic.slots.iter().flatten().copied().collect::<Vec<_>>() {
            let Partition { key, pipeline, .. } = &mut self.partitions[slot];
            let stays = old.id == route.id && broker_of(&old, *key) == broker_of(&route, *key);
            if !stays && pipeline.in_flight() > 0 {
                pipeline.interrupt(&moved, &self.shared.settings, now, &mut self.completions);
            }
            if old.id != route.id {
                pipeline.start_afresh(self.shared.settings.transactional_id.is_none());
            }
            self.list(slot);
        }
    }
}

async fn pausing_on_failure<T>(call: impl Future<Output = Result<T>>, pause: Duration) -> Result<T> {
    let outcome = call.await;
    if outcome.is_err() {
        sleep(pause).await;
    }
    outcome
}
