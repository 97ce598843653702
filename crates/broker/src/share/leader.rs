//! One loaded share-partition, as its tasks and its fetches share it.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_share::{Departure, Now, SharePartition};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::ShareSource;
use super::scanner::MAX_PAUSE_MS;
use crate::Broker;
use crate::inbox::Wakers;
use crate::watchers::Watchers;

/// How long an answer waits for the coordinator, as with Kafka's `share.coordinator.write.timeout.ms`.
pub(super) const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a fetch that finds nothing goes by the last write.
const CONFIRMATION_MS: i64 = 30_000;
const MAX_KNOWN_MEMBERS: usize = 2048;

#[derive(Debug)]
pub(super) struct Identity {
    pub(super) group: Arc<str>,
    pub(super) partition: PartitionId,
    pub(super) writer_id: u64,
}

/// Stands for the first write that begins after some change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sequence(pub(super) u64);

#[derive(Debug, Default)]
pub(super) struct Stored {
    pub(super) sequence: Sequence,
    /// Why the write after that has failed so far.
    pub(super) trouble: Option<Error>,
    /// Why there will be no more.
    end: Option<Error>,
}

pub(super) struct State {
    pub(super) machine: SharePartition,
    /// The fetches that wait for a record.
    pub(super) fetches: Watchers,
    pub(super) next_write: Sequence,
    /// An answer waits for `next_write`.
    pub(super) is_write_wanted: bool,
    /// By the steady clock.
    pub(super) last_write_ms: i64,
    pub(super) last_request_ms: i64,
    /// The members that have fetched since the load.
    known_members: HashSet<Arc<str>>,
    config_version: u64,
    /// Its part of the broker's count.
    counted_waiting: usize,
}

pub(super) struct ShareLeader {
    pub(super) identity: Identity,
    pub(super) broker: Broker,
    pub(super) source: ShareSource,
    state: Mutex<State>,
    pub(super) stored: watch::Sender<Stored>,
    pub(super) wake_scanner: Notify,
    pub(super) wake_writer: Notify,
    pub(super) wake_dead_letters: Notify,
    broker_waiting: Arc<AtomicUsize>,
}

impl std::fmt::Debug for ShareLeader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.identity.fmt(f)
    }
}

impl ShareLeader {
    pub(super) fn new(
        identity: Identity,
        broker: Broker,
        source: ShareSource,
        machine: SharePartition,
        broker_waiting: Arc<AtomicUsize>,
    ) -> Self {
        let now_ms = source.now().steady_ms;
        let state = State {
            machine,
            fetches: Watchers::default(),
            next_write: Sequence(1),
            is_write_wanted: false,
            last_write_ms: now_ms,
            last_request_ms: now_ms,
            known_members: HashSet::new(),
            config_version: 0,
            counted_waiting: 0,
        };
        Self {
            identity,
            broker,
            source,
            state: Mutex::new(state),
            stored: watch::Sender::default(),
            wake_scanner: Notify::new(),
            wake_writer: Notify::new(),
            wake_dead_letters: Notify::new(),
            broker_waiting,
        }
    }

    pub(super) fn now(&self) -> Now {
        self.source.now()
    }

    /// For what changes nothing that others wait for.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Makes a change, and wakes the fetches and the tasks that can go on after it.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State, Now) -> T) -> T {
        self.change_as_scanner(|state, now| {
            let outcome = change(state, now);
            self.wake_scanner_if_needed(state, now);
            outcome
        })
    }

    /// After most changes the scanner has nothing to do before its pause ends.
    pub(super) fn wake_scanner_if_needed(&self, state: &State, now: Now) {
        let ticks_soon = state.machine.next_tick_in_ms(now).is_some_and(|ms| ms < MAX_PAUSE_MS);
        if ticks_soon || state.machine.is_short_of_records() {
            self.wake_scanner.notify_one();
        }
    }

    pub(super) fn change_as_scanner<T>(&self, change: impl FnOnce(&mut State, Now) -> T) -> T {
        let mut wakers = Wakers::default();
        let mut state = self.state.lock();
        let outcome = change(&mut state, self.now());
        if state.machine.can_deliver() {
            state.fetches.notify(&mut wakers);
        }
        if state.machine.dead_letters().next().is_some() {
            self.wake_dead_letters.notify_one();
        }
        let waiting = state.machine.waiting();
        let counted = std::mem::replace(&mut state.counted_waiting, waiting);
        self.broker_waiting.fetch_add(waiting.wrapping_sub(counted), Ordering::Relaxed);
        outcome
    }

    pub(super) fn wake_fetches(&self) {
        let mut wakers = Wakers::default();
        self.state.lock().fetches.notify(&mut wakers);
    }

    pub(super) fn broker_has_room(&self) -> bool {
        let waiting = self.broker_waiting.load(Ordering::Relaxed);
        waiting == 0 || waiting <= self.broker.image().max_waiting_records(self.broker.id())
    }

    /// Takes in the group's config, and fails if this load of the share-partition is over.
    pub(super) fn check(&self) -> Result<()> {
        if let Some(error) = &self.stored.borrow().end {
            return Err(error.clone());
        }
        let image = self.broker.image();
        let checked = self.source.offsets().and_then(|_| {
            let mut state = self.state.lock();
            if state.config_version < image.version {
                if !state.machine.set_config(image.share_config(&self.identity.group)) {
                    return Err(Error::new(ErrorCode::WriterFenced, "the group's config has changed"));
                }
                state.config_version = image.version;
            }
            Ok(())
        });
        checked.inspect_err(|error| self.end(error.clone()))
    }

    pub(super) fn has_ended(&self) -> bool {
        self.stored.borrow().end.is_some()
    }

    pub(super) fn end(&self, error: Error) {
        self.stored.send_modify(|stored| _ = stored.end.get_or_insert(error));
        self.wake_fetches();
        self.wake_scanner.notify_one();
    }

    /// Has all that has changed so far stored at once.
    pub(super) fn request_write(&self) -> Sequence {
        let mut state = self.state.lock();
        state.is_write_wanted = true;
        self.wake_writer.notify_one();
        state.next_write
    }

    /// Notes a fetch, and says whether it needs a write even if it finds nothing. Only a write shows that the group was
    /// reset, and that is done while it has no members.
    pub(super) fn note_fetch(&self, member: &Arc<str>) -> bool {
        let now_ms = self.now().steady_ms;
        let mut state = self.state.lock();
        state.last_request_ms = now_ms;
        if state.known_members.len() >= MAX_KNOWN_MEMBERS {
            state.known_members.clear();
        }
        state.known_members.insert(member.clone()) || now_ms - state.last_write_ms > CONFIRMATION_MS
    }

    pub(super) async fn wait_until_stored(&self, sequence: Sequence) -> Result<()> {
        let mut stored = self.stored.subscribe();
        let is_over = |stored: &Stored| stored.sequence >= sequence || stored.end.is_some();
        _ = timeout(STORE_TIMEOUT, stored.wait_for(is_over)).await;
        let stored = stored.borrow();
        if stored.sequence >= sequence {
            return Ok(());
        }
        Err(stored.end.clone().unwrap_or_else(|| {
            let cause = stored.trouble.as_ref().map_or("it gave no answer", Error::message);
            let message = format!("the group's coordinator stored nothing within {STORE_TIMEOUT:?}: {cause}");
            Error::new(ErrorCode::CoordinatorNotAvailable, message)
        }))
    }

    pub(super) async fn release_all(&self, member: &str, departure: Departure) {
        let has_changes = self.change(|state, now| {
            state.known_members.remove(member);
            state.machine.release_all(member, departure, now);
            state.machine.has_changes()
        });
        if has_changes {
            // If it is not stored, the next leader delivers the records all the same.
            _ = self.wait_until_stored(self.request_write()).await;
        }
    }
}

impl Drop for ShareLeader {
    fn drop(&mut self) {
        self.broker_waiting.fetch_sub(self.state.get_mut().counted_waiting, Ordering::Relaxed);
    }
}
