//! One member's request: its acknowledgements, and a long poll for records over many share-partitions.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_share::{Acknowledgement, AcquireLimits, AcquiredRecords, Acquisition};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{FusedFuture, join, join_all};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::leader::{STORE_TIMEOUT, Sequence, ShareLeader};
use super::{Loading, Picked, ShareHost, ShareMember, SharePartitions};
use crate::errors;
use crate::inbox::Inbox;
use crate::watchers::next_watcher_id;

/// How long a fetch waits for the scanner to reach what the log already has, whatever its own wait is.
const SCAN_TIMEOUT: Duration = Duration::from_millis(200);
/// The pause before an empty answer, if records were acquired that the bucket has yet to send.
const DOWNLOAD_PAUSE: Duration = Duration::from_millis(20);
/// How often one request loads a share-partition, if it finds that the state has been replaced.
const MAX_ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct ShareFetchParams {
    /// With 0, the request only acknowledges.
    pub max_records: usize,
    /// Without it, `max_records` may be passed to finish a batch (KIP-1206).
    pub is_record_limit: bool,
    pub max_bytes: usize,
    pub max_wait: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct ShareRequest<'a> {
    pub partition: PartitionId,
    pub acknowledgements: &'a [Acknowledgement],
    pub fetches: bool,
}

#[derive(Debug)]
pub struct ShareOutcome {
    /// They are durable if it is `Ok`.
    pub acknowledged: Result<()>,
    pub fetched: Result<Option<Delivery>>,
}

#[derive(Clone, Debug, Default)]
pub struct ShareRecords {
    /// They hold the acquired records, and no others.
    pub batches: Vec<Bytes>,
    pub acquired: Vec<AcquiredRecords>,
}

/// Records that are set aside for a member. If it is dropped, they are available again, with no attempt counted.
#[derive(Debug)]
pub struct Delivery {
    leader: Arc<ShareLeader>,
    acquisition: Acquisition,
    batches: Vec<Bytes>,
}

impl Delivery {
    pub fn bytes(&self) -> usize {
        self.batches.iter().map(Bytes::len).sum()
    }

    /// Gives the member its lock. The records are to be sent at once.
    pub fn grant(mut self, member: &ShareMember) -> ShareRecords {
        self.leader.source.count_traffic(self.bytes());
        self.leader.change(|state, now| state.machine.grant(&self.acquisition, &member.id, now));
        let records = std::mem::take(&mut self.acquisition.records);
        ShareRecords {
            batches: std::mem::take(&mut self.batches),
            acquired: AcquiredRecords::ranges_of(&records),
        }
    }

    /// Reads the records, and lets go of those that are not there.
    async fn read(mut self) -> Result<Option<Self>> {
        let leader = self.leader.clone();
        let wanted = self.acquisition.records.clone();
        let Picked { batches, found, removed, unread } =
            errors::blocking(move || leader.source.pick(&wanted)).await??;
        self.batches = batches;
        self.acquisition.records = found;
        if !removed.is_empty() || !unread.is_empty() {
            self.leader.change(|state, now| {
                removed.iter().for_each(|offset| state.machine.forget(*offset, now));
                state.machine.take_back(&unread);
            });
        }
        if self.batches.is_empty() && !unread.is_empty() {
            sleep(DOWNLOAD_PAUSE).await;
        }
        Ok((!self.batches.is_empty()).then_some(self))
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if !self.acquisition.records.is_empty() {
            self.leader.change(|state, _| state.machine.take_back(&self.acquisition.records));
        }
    }
}

impl SharePartitions {
    /// One outcome for each request. Records are taken from the partitions in the order of `requests`.
    pub async fn fetch(
        self: &Arc<Self>,
        host: &Arc<impl ShareHost>,
        member: &ShareMember,
        params: ShareFetchParams,
        requests: &[ShareRequest<'_>],
        client_gone: impl Future,
    ) -> Vec<ShareOutcome> {
        let mut time_up = pin!(tokio::time::timeout(params.max_wait, client_gone).map(drop).fuse());
        let mut outcomes = self.round(host, member, params, requests, time_up.as_mut()).await;
        let is_fenced = |outcome: &ShareOutcome| {
            outcome.fetched.as_ref().is_err_and(|error| error.code() == ErrorCode::WriterFenced)
        };
        for _ in 1..MAX_ROUNDS {
            if !outcomes.iter().any(is_fenced)
                || outcomes.iter().any(|one| matches!(one.fetched, Ok(Some(_))))
            {
                break;
            }
            let again: Vec<_> =
                requests.iter().map(|one| ShareRequest { acknowledgements: &[], ..*one }).collect();
            let again = self.round(host, member, params, &again, time_up.as_mut()).await;
            outcomes.iter_mut().zip(again).for_each(|(outcome, again)| outcome.fetched = again.fetched);
        }
        let finish = |outcome: ShareOutcome| ShareOutcome {
            acknowledged: outcome.acknowledged.map_err(for_client),
            fetched: outcome.fetched.map_err(for_client),
        };
        outcomes.into_iter().map(finish).collect()
    }

    async fn round(
        self: &Arc<Self>,
        host: &Arc<impl ShareHost>,
        member: &ShareMember,
        params: ShareFetchParams,
        requests: &[ShareRequest<'_>],
        time_up: Pin<&mut impl FusedFuture<Output = ()>>,
    ) -> Vec<ShareOutcome> {
        let fetches = |request: &ShareRequest<'_>| request.fetches && params.max_records > 0;
        let is_needed =
            |request: &&ShareRequest<'_>| fetches(request) || !request.acknowledgements.is_empty();
        let loads: Vec<_> = requests
            .iter()
            .filter(is_needed)
            .map(|one| self.load(host, &member.group, one.partition))
            .collect();
        let deadline = Instant::now() + STORE_TIMEOUT;
        let mut leaders = Vec::with_capacity(loads.len());
        for load in loads {
            leaders.push(wait_for_load(load, deadline).await);
        }
        let mut poll = SharePoll {
            member: member.id.clone(),
            watcher_id: next_watcher_id(),
            woken: Arc::default(),
            slots: Vec::new(),
        };
        for (request, leader) in requests.iter().filter(is_needed).zip(leaders) {
            poll.slots.push(Slot::begin(leader, member, request.acknowledgements, fetches(request)));
        }
        poll.acquire(params, time_up).await;
        // Lets the writer tasks send their writes, which take the longest, before the records are read.
        tokio::task::yield_now().await;
        let mut outcomes = join_all(poll.into_slots().into_iter().map(Slot::finish)).await.into_iter();
        let nothing = || ShareOutcome { acknowledged: Ok(()), fetched: Ok(None) };
        requests
            .iter()
            .map(|one| is_needed(&one).then(|| outcomes.next()).flatten().unwrap_or_else(nothing))
            .collect()
    }
}

/// To a client, a state that was replaced is a leader that has changed: its locks are gone, and it may fetch again.
fn for_client(error: Error) -> Error {
    match error.code() {
        ErrorCode::WriterFenced => Error::new(ErrorCode::NotLeader, error.message()),
        _ => error,
    }
}

async fn wait_for_load(load: Result<Loading>, deadline: Instant) -> Result<Arc<ShareLeader>> {
    let mut loading = load?;
    let loaded = timeout_at(deadline, loading.wait_for(Option::is_some)).await.map_err(|_| {
        Error::new(
            ErrorCode::CoordinatorLoading,
            "the group's coordinator has yet to say how far the group is",
        )
    })?;
    loaded.ok().and_then(|loaded| loaded.clone()).unwrap_or_else(|| Err(errors::stopping()))
}

/// One share-partition's part in a request.
struct Slot {
    leader: Option<Arc<ShareLeader>>,
    fetches: bool,
    /// Whether it has applied acknowledgements.
    acknowledged: Result<bool>,
    fetched: Result<Option<Delivery>>,
    needs_write: bool,
    /// The writes that its acknowledgements and its records wait for.
    acknowledged_in: Sequence,
    fetched_in: Sequence,
}

impl Slot {
    fn begin(
        leader: Result<Arc<ShareLeader>>,
        member: &ShareMember,
        acknowledgements: &[Acknowledgement],
        fetches: bool,
    ) -> Self {
        let leader = leader.and_then(|leader| leader.check().map(|()| leader));
        let acknowledged = match &leader {
            _ if acknowledgements.is_empty() => Ok(false),
            Ok(leader) => leader.change(|state, now| {
                state.last_request_ms = now.steady_ms;
                state.machine.acknowledge(&member.id, acknowledgements, now).map(|()| true)
            }),
            Err(error) => Err(error.clone()),
        };
        let needs_confirmation = fetches && leader.as_ref().is_ok_and(|leader| leader.note_fetch(&member.id));
        Self {
            fetches,
            needs_write: needs_confirmation || acknowledged == Ok(true),
            acknowledged,
            fetched: leader.as_ref().err().filter(|_| fetches).cloned().map_or(Ok(None), Err),
            leader: leader.ok(),
            acknowledged_in: Sequence::default(),
            fetched_in: Sequence::default(),
        }
    }

    /// It comes after the first try at acquiring, so that one write covers both.
    fn request_write(&mut self) {
        if let Some(leader) = self.leader.as_ref().filter(|_| self.needs_write) {
            self.needs_write = false;
            self.fetched_in = leader.request_write();
            if self.acknowledged_in == Sequence::default() {
                self.acknowledged_in = self.fetched_in;
            }
        }
    }

    /// A write that succeeds after the records were acquired shows that no other leader has had them accepted.
    async fn finish(self) -> ShareOutcome {
        let Some(leader) = self.leader else {
            return ShareOutcome { acknowledged: self.acknowledged.map(drop), fetched: self.fetched };
        };
        let acknowledged = async {
            if self.acknowledged? { leader.wait_until_stored(self.acknowledged_in).await } else { Ok(()) }
        };
        let fetched = async {
            let delivery = match self.fetched? {
                Some(delivery) => delivery.read().await?,
                None => None,
            };
            if self.fetches {
                leader.wait_until_stored(self.fetched_in).await?;
            }
            Ok(delivery)
        };
        let (acknowledged, fetched) = join(acknowledged, fetched).await;
        ShareOutcome { acknowledged, fetched }
    }
}

struct SharePoll {
    member: Arc<str>,
    watcher_id: u64,
    woken: Arc<Inbox<u64>>,
    slots: Vec<Slot>,
}

impl SharePoll {
    /// Returns once there are records, a partition has failed, or the time is up.
    async fn acquire(
        &mut self,
        params: ShareFetchParams,
        mut time_up: Pin<&mut impl FusedFuture<Output = ()>>,
    ) {
        let scan_deadline = Instant::now() + SCAN_TIMEOUT;
        let mut turns: Vec<_> = (0..self.slots.len()).filter(|index| self.slots[*index].fetches).collect();
        let mut is_over = turns.is_empty();
        let mut has_requested = false;
        loop {
            let waits_for_scans = Instant::now() < scan_deadline;
            let mut limits = AcquireLimits {
                max_records: params.max_records,
                is_record_limit: params.is_record_limit,
                max_bytes: params.max_bytes,
                is_first: true,
            };
            turns.retain(|index| self.take_turn(*index, &mut limits, waits_for_scans));
            is_over |= !limits.is_first || self.slots.iter().any(|slot| slot.fetched.is_err());
            is_over |= turns.is_empty() && time_up.is_terminated();
            if is_over || (!has_requested && turns.is_empty()) {
                self.slots.iter_mut().for_each(Slot::request_write);
                has_requested = true;
            }
            if is_over {
                return;
            }
            tokio::select! {
                biased;
                () = &mut time_up, if !time_up.is_terminated() => {}
                woken = poll_fn(|cx| self.woken.poll_take(cx)) => {
                    turns.extend(woken.into_iter().map(|index| index as usize));
                    turns.sort_unstable();
                    turns.dedup();
                }
                () = sleep_until(scan_deadline), if !turns.is_empty() => {}
            }
        }
    }

    /// Acquires what the partition has, or else watches it. Returns true if its scanner is about to find more.
    fn take_turn(&mut self, index: usize, limits: &mut AcquireLimits, waits_for_scans: bool) -> bool {
        let slot = &mut self.slots[index];
        let Some(leader) = slot.leader.as_ref().filter(|_| limits.max_records > 0) else { return false };
        let Ok(offsets) = leader.source.offsets() else {
            slot.fetched = leader.check().map(|()| None);
            return false;
        };
        let has_room = leader.broker_has_room();
        // It wakes no fetch, or one that may not have the first available record would keep waking itself.
        let mut state = leader.lock();
        let is_scanning = waits_for_scans
            && state.machine.available() == 0
            && state.machine.next_scan(leader.source.visible_end(offsets), has_room).is_some();
        let available = state.machine.available();
        let now = leader.now();
        let acquisition = state.machine.acquire(&self.member, *limits, now);
        if acquisition.is_none() && limits.is_first {
            state.fetches.add((self.watcher_id, index as u64), &self.woken);
        }
        if state.machine.available() != available {
            leader.wake_scanner_if_needed(&state, now);
        }
        drop(state);
        let Some(acquisition) = acquisition else {
            // After the watch, so that no end goes unnoticed.
            slot.fetched = leader.check().map(|()| None);
            return is_scanning;
        };
        let bytes = acquisition.records.iter().map(|record| record.bytes as usize).sum();
        let taken = if acquisition.is_alone { usize::MAX } else { acquisition.records.len() };
        limits.max_records = limits.max_records.saturating_sub(taken);
        limits.max_bytes = limits.max_bytes.saturating_sub(bytes);
        limits.is_first = false;
        slot.needs_write = true;
        slot.fetched = Ok(Some(Delivery { leader: leader.clone(), acquisition, batches: Vec::new() }));
        false
    }

    fn unwatch(&self) {
        for (slot, index) in self.slots.iter().zip(0..) {
            if let Some(leader) = &slot.leader {
                leader.lock().fetches.remove((self.watcher_id, index));
            }
        }
    }

    fn into_slots(mut self) -> Vec<Slot> {
        self.unwatch();
        std::mem::take(&mut self.slots)
    }
}

impl Drop for SharePoll {
    fn drop(&mut self) {
        self.unwatch();
    }
}
