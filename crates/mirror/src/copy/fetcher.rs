//! Fetches from one of the source's brokers, and hands what comes to each partition's copier.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anabranch_api::internal::StopTopic;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::{ErrorCode, Result};
use anabranch_broker::{Copier, CopyError, SourceRecords, Want};
use anabranch_record::Offset;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::session::Session;
use super::{Route, Shared};
use crate::blocking;
use crate::source::catalog::Place;
use crate::source::{Connection, FETCH_BY_ID, at, check};

const MAX_WAIT_MS: i32 = 500;
/// How soon a partition that is left out of a fetch is looked at again.
const LEFT_OUT_WAIT_MS: i32 = 10;
/// After a small response the next fetch waits this long, so that a trickle is not copied one batch at a time.
const LINGER: Duration = Duration::from_millis(10);
const SMALL_RESPONSE_BYTES: usize = 256 << 10;
/// The pause after a failure doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Slot {
    route: Route,
    /// Absent while this broker does not serve the partition.
    copier: Option<Copier>,
    pause: Pause,
    /// Why the topic must stop, until the metadata service has been told.
    stop: Option<String>,
}

#[derive(Debug, Default)]
struct Pause {
    until: Option<Instant>,
    last: Duration,
}

#[derive(Debug)]
struct Fetcher {
    shared: Arc<Shared>,
    address: String,
    connection: Option<Connection>,
    session: Session,
    /// In the order of their partitions.
    slots: Vec<Slot>,
}

/// Runs until it is dropped.
pub(super) async fn run(shared: Arc<Shared>, address: String, mut routes: watch::Receiver<Vec<Route>>) {
    let mut fetcher =
        Fetcher { shared, address, connection: None, session: Session::default(), slots: Vec::new() };
    let mut pause = Pause::default();
    routes.mark_changed();
    loop {
        if routes.has_changed().unwrap_or(false) {
            fetcher.take_routes(routes.borrow_and_update().clone());
        }
        match fetcher.round().await {
            Ok(()) => pause = Pause::default(),
            Err(error) => {
                if pause.until.is_none() {
                    tracing::warn!("the mirror {:?} keeps trying: {error}", fetcher.shared.link.name);
                }
                fetcher.session.reset();
                let copiers = fetcher.slots.iter_mut().filter_map(|slot| slot.copier.as_mut());
                copiers.for_each(|copier| copier.fail(error.to_string()));
                fetcher.shared.needs_routes.store(true, Ordering::Relaxed);
                sleep(pause.lengthen()).await;
            }
        }
        fetcher.report_stops().await;
    }
}

impl Fetcher {
    fn take_routes(&mut self, routes: Vec<Route>) {
        let mut old: BTreeMap<_, _> = self.slots.drain(..).map(|slot| (slot.route.id, slot)).collect();
        for route in routes {
            let kept = old.remove(&route.id).filter(|slot| slot.route == route);
            self.slots.push(kept.unwrap_or(Slot {
                route,
                copier: None,
                pause: Pause::default(),
                stop: None,
            }));
        }
        self.session.reset();
    }

    async fn round(&mut self) -> Result<()> {
        let max_bytes = match self.shared.throttle.allowance() {
            Ok(max_bytes) => max_bytes,
            Err(wait) => {
                sleep(wait).await;
                return Ok(());
            }
        };
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.shared.link.source.connect(&self.address).await?,
        };
        let mut wants = self.wants();
        if wants.contains(&Want::Ends) {
            self.ask_for_ends(&wants).await;
            wants = self.wants();
        }
        let offsets: Vec<_> = wants
            .into_iter()
            .map(|want| if let Want::Records(offset) = want { Some(offset) } else { None })
            .collect();
        let mut bytes = 0;
        if offsets.iter().any(Option::is_some) {
            bytes = self.fetch(&mut connection, offsets, max_bytes).await?;
        }
        self.connection = Some(connection);
        if bytes < SMALL_RESPONSE_BYTES {
            sleep(LINGER).await;
        }
        Ok(())
    }

    fn wants(&mut self) -> Vec<Want> {
        let replicas = self.shared.link.cluster.broker.replicas();
        let now = Instant::now();
        let want = |slot: &mut Slot| {
            if slot.pause.until.is_some_and(|until| now < until) {
                return Want::Nothing;
            }
            if !slot.copier.as_ref().is_some_and(Copier::is_current) {
                slot.copier = Copier::open(replicas, slot.route.id).ok();
            }
            slot.copier.as_mut().map_or(Want::Nothing, Copier::want)
        };
        self.slots.iter_mut().map(want).collect()
    }

    async fn ask_for_ends(&mut self, wants: &[Want]) {
        let places: Vec<_> = (0..wants.len()).filter(|place| wants[*place] == Want::Ends).collect();
        let partitions: Vec<_> = places.iter().map(|place| self.slots[*place].route.from.clone()).collect();
        let source = &self.shared.link.source;
        // In this order, so that no start is past its end.
        let starts = source.list_offsets(&partitions, Place::Start).await;
        let ends = source.list_offsets(&partitions, Place::HighWatermark).await;
        // ListOffsets goes by name, so it may have answered for a topic that has been created again.
        let names: BTreeSet<_> = partitions.iter().map(|partition| &*partition.topic).collect();
        let catalog = source.catalog(Some(names.into_iter().collect())).await;
        self.with_slots(move |slots, shared| {
            for (((place, from), start), end) in places.into_iter().zip(partitions).zip(starts).zip(ends) {
                slots[place].step(shared, |copier| {
                    let [start, end] = [start?, end?];
                    catalog.as_ref().map_err(Clone::clone)?.check_same(&from)?;
                    copier.take_ends(start, end)
                });
            }
        })
        .await;
    }

    /// Returns how many bytes of batches came.
    async fn fetch(
        &mut self,
        connection: &mut Connection,
        offsets: Vec<Option<Offset>>,
        max_bytes: i32,
    ) -> Result<usize> {
        let wanted: Vec<_> =
            self.slots.iter().map(|slot| &slot.route.from).zip(offsets.iter().copied()).collect();
        let has_ids = wanted.iter().all(|(partition, _)| !partition.topic_id.is_nil());
        let max_wait_ms = if offsets.contains(&None) { LEFT_OUT_WAIT_MS } else { MAX_WAIT_MS };
        let request = self.session.request(&wanted).with_max_bytes(max_bytes).with_max_wait_ms(max_wait_ms);
        let call = async {
            let version =
                connection.version::<FetchRequest>()?.min(if has_ids { i16::MAX } else { FETCH_BY_ID - 1 });
            connection.call_at(version, &request).await
        };
        let response = call.await.map_err(|error| at(&self.address, &error))?;
        if response.error_code != 0 && request.session_epoch != 0 {
            self.session.reset();
            return Ok(0);
        }
        check(response.error_code, "Read", "a fetch")?;
        self.session.answered(response.session_id);

        let throttle_time = Duration::from_millis(response.throttle_time_ms.max(0) as u64);
        let answers = self.by_slot(response);
        let bytes = answers
            .iter()
            .flatten()
            .filter_map(|data| data.records.as_ref())
            .map(|records| records.len())
            .sum();
        self.shared.throttle.charge(bytes);
        self.shared.link.copied_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        self.with_slots(move |slots, shared| {
            for ((slot, offset), answer) in slots.iter_mut().zip(offsets).zip(answers) {
                // A response that a quota has emptied says nothing of any partition.
                let Some(offset) = offset.filter(|_| answer.is_some() || throttle_time.is_zero()) else {
                    continue;
                };
                slot.take_answer(shared, offset, answer);
            }
        })
        .await;
        sleep(throttle_time).await;
        Ok(bytes)
    }

    fn by_slot(&self, response: FetchResponse) -> Vec<Option<PartitionData>> {
        // A response names its topics in one of the two ways, and leaves the other empty.
        let mut by_name = HashMap::new();
        let mut by_id = HashMap::new();
        for topic in response.responses {
            for data in topic.partitions {
                if topic.topic_id.is_nil() {
                    by_name.insert((Arc::<str>::from(topic.topic.as_str()), data.partition_index), data);
                } else {
                    by_id.insert((topic.topic_id, data.partition_index), data);
                }
            }
        }
        let answer = |slot: &Slot| {
            let from = &slot.route.from;
            by_id
                .remove(&(from.topic_id, from.index))
                .or_else(|| by_name.remove(&(from.topic.clone(), from.index)))
        };
        self.slots.iter().map(answer).collect()
    }

    /// Does work that may wait for the disk.
    async fn with_slots(&mut self, work: impl FnOnce(&mut [Slot], &Shared) + Send + 'static) {
        let mut slots = std::mem::take(&mut self.slots);
        let shared = self.shared.clone();
        self.slots = blocking(move || {
            work(&mut slots, &shared);
            slots
        })
        .await;
    }

    async fn report_stops(&mut self) {
        for slot in &mut self.slots {
            let Some(reason) = slot.stop.take() else { continue };
            let link = &self.shared.link;
            // A leader that has been replaced unawares has an old end, which looks like a shorter log.
            if let Err(error) = link.source.check_leader(&slot.route.from).await {
                slot.step(&self.shared, |_| Err(error.into()));
                continue;
            }
            tracing::error!(
                "the mirror {:?} stops copying topic {:?}: {reason}",
                link.name,
                slot.route.from.topic
            );
            // If this fails, the copier finds the same again.
            let _ =
                link.edit(Edit::Stop(StopTopic { topic_id: slot.route.id.topic.to_bytes(), reason })).await;
        }
    }
}

impl Slot {
    /// `answer` is absent if the partition has not changed since the session's last response.
    fn take_answer(&mut self, shared: &Shared, offset: Offset, answer: Option<PartitionData>) {
        let topic = self.route.from.topic.clone();
        let is_out_of_range =
            answer.as_ref().is_some_and(|data| data.error_code == ResponseError::OffsetOutOfRange.code());
        let has_succeeded = self.step(shared, |copier| {
            match answer {
                None => copier.take_nothing(),
                Some(_) if is_out_of_range => copier.out_of_range(),
                Some(data) => {
                    check(data.error_code, "Read", format_args!("topic {topic:?}"))?;
                    copier.take_records(SourceRecords {
                        offset,
                        log_start_offset: Offset(data.log_start_offset),
                        last_stable_offset: Offset(data.last_stable_offset),
                        high_watermark: Offset(data.high_watermark),
                        batches: data.records.unwrap_or_default(),
                    })?;
                }
            }
            Ok(copier.follow_start()?)
        });
        if let Some(copier) = self.copier.as_ref().filter(|_| has_succeeded && !is_out_of_range) {
            copier.succeed();
            self.pause = Pause::default();
        }
    }

    /// Returns whether the step succeeded.
    fn step(&mut self, shared: &Shared, step: impl FnOnce(&mut Copier) -> Result<(), CopyError>) -> bool {
        let Some(copier) = &mut self.copier else { return false };
        match step(copier) {
            Ok(()) => return true,
            Err(CopyError::Stop(reason)) => {
                copier.fail(reason.clone());
                self.stop = Some(reason);
            }
            // It is no fault of the mirror's that a partition is moving.
            Err(CopyError::Failed(error)) if error.code() == ErrorCode::NotLeader => copier.restart(),
            Err(CopyError::Failed(error)) => {
                shared
                    .needs_routes
                    .fetch_or(error.code() == ErrorCode::MirrorSourceFailed, Ordering::Relaxed);
                copier.fail(error.to_string());
            }
        }
        self.pause.lengthen();
        false
    }
}

impl Pause {
    /// Begins the next pause, and returns its length.
    fn lengthen(&mut self) -> Duration {
        self.last = (2 * self.last).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.until = Some(Instant::now() + self.last);
        self.last
    }
}
