//! The task that tells a share-partition of the log and of the time.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_share::ScanRequest;
use tokio::time::sleep;

use super::Progress;
use super::leader::ShareLeader;
use crate::errors;
use crate::inbox::Inbox;
use crate::watchers::{WatchKey, next_watcher_id};

/// The longest that it goes without looking at the log's start, the config and the role.
pub(super) const MAX_PAUSE_MS: i64 = 1000;
/// A share-partition that no member has used for this long gives its memory back.
const IDLE_MS: i64 = 300_000;
/// The same, while others are short of it.
const IDLE_WHEN_FULL_MS: i64 = 10_000;

/// Runs until the share-partition must be unloaded, and returns why.
pub(super) async fn run(leader: &Arc<ShareLeader>) -> Error {
    let mut scanner =
        Scanner { leader, key: (next_watcher_id(), 0), woken: Arc::default(), expired_ms: i64::MIN };
    loop {
        if let Err(error) = scanner.step().await {
            return error;
        }
    }
}

struct Scanner<'a> {
    leader: &'a Arc<ShareLeader>,
    key: WatchKey,
    woken: Arc<Inbox<u64>>,
    /// When it last gave up the records that the log has deleted, by the steady clock.
    expired_ms: i64,
}

impl Scanner<'_> {
    async fn step(&mut self) -> Result<()> {
        let leader = self.leader;
        leader.check()?;
        let offsets = leader.source.offsets()?;
        let visible_end = leader.source.visible_end(offsets);
        self.expire_before(offsets.log_start_offset.0);
        let has_room = leader.broker_has_room();
        let request = leader.change_as_scanner(|state, now| {
            state.machine.tick(now);
            state.machine.next_scan(visible_end, has_room)
        });
        match request {
            Some(request) => self.scan(request).await,
            None => {
                self.check_in_use(if has_room { IDLE_MS } else { IDLE_WHEN_FULL_MS })?;
                let scan_offset = leader.lock().machine.scan_offset();
                let has_caught_up = scan_offset >= visible_end;
                if !has_caught_up || leader.source.watch(self.key, scan_offset, &self.woken) {
                    self.pause().await;
                }
                Ok(())
            }
        }
    }

    async fn scan(&self, request: ScanRequest) -> Result<()> {
        let leader = self.leader;
        let scanning = leader.clone();
        match errors::blocking(move || scanning.source.scan(request)).await? {
            Ok(Progress::Done(scan)) if scan.next_offset > request.from => {
                leader.change_as_scanner(|state, now| state.machine.add_scan(scan, now));
                // Some only wait for the scan to end.
                leader.wake_fetches();
            }
            Ok(Progress::Done(_)) => self.pause().await,
            Ok(Progress::Downloading(seen)) => {
                if leader.source.watch_downloads(self.key, seen, &self.woken) {
                    self.pause().await;
                }
            }
            // Retention has been quicker.
            Err(error)
                if error.code() == ErrorCode::OffsetOutOfRange
                    && request.from < leader.source.offsets()?.log_start_offset.0 => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn expire_before(&mut self, log_start_offset: i64) {
        let leader = self.leader;
        let expired = leader.change_as_scanner(|state, now| {
            // Records that are blocked stay, and would be walked again at every step.
            if state.machine.scan_offset() >= log_start_offset
                && now.steady_ms < self.expired_ms + MAX_PAUSE_MS
            {
                return 0;
            }
            self.expired_ms = now.steady_ms;
            state.machine.expire_before(log_start_offset, now)
        });
        if expired > 0 {
            let identity = &leader.identity;
            let image = leader.broker.image();
            let topic = image.topics.get(&identity.partition.topic).map_or("?", |topic| &topic.name);
            tracing::warn!(
                "{expired} records of {topic}-{} were deleted before share group {:?} had finished them; \
                 the log now starts at offset {log_start_offset}",
                identity.partition.index,
                identity.group
            );
        }
    }

    fn check_in_use(&self, idle_ms: i64) -> Result<()> {
        let state = self.leader.lock();
        let is_idle = self.leader.now().steady_ms - state.last_request_ms > idle_ms
            && state.fetches.is_empty()
            && !state.machine.is_busy()
            && !state.machine.has_changes()
            && !state.is_write_wanted
            && self.leader.stored.borrow().sequence.0 + 1 == state.next_write.0;
        if is_idle {
            Err(Error::new(ErrorCode::WriterFenced, "nobody has fetched for a while"))
        } else {
            Ok(())
        }
    }

    async fn pause(&self) {
        let leader = self.leader;
        let next_tick_ms = leader.lock().machine.next_tick_in_ms(leader.now());
        let pause_ms = next_tick_ms.unwrap_or(MAX_PAUSE_MS).clamp(1, MAX_PAUSE_MS);
        tokio::select! {
            () = leader.wake_scanner.notified() => {}
            _ = poll_fn(|cx| self.woken.poll_take(cx)) => {}
            () = sleep(Duration::from_millis(pause_ms as u64)) => {}
        }
    }
}

impl Drop for Scanner<'_> {
    fn drop(&mut self) {
        self.leader.source.unwatch(self.key);
    }
}
