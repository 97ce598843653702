//! Samples the lag of this coordinator's groups, so that a chart has a past when somebody first looks.

use std::convert::Infallible;
use std::time::Duration;

use anabranch_api::v1::LagHistory;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Coordinator;
use crate::lag_history::LagHistories;

const MIN_PAUSE: Duration = Duration::from_secs(10);
const MAX_PAUSE: Duration = Duration::from_secs(120);
/// A round asks the brokers about one group at a time, and is followed by a pause this many times as long.
const PAUSE_FACTOR: u32 = 50;

#[derive(Debug)]
pub(super) struct LagSampler {
    started: Instant,
    histories: Mutex<LagHistories>,
}

impl LagSampler {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), histories: Mutex::default() }
    }

    fn now_ms(&self) -> i64 {
        self.started.elapsed().as_millis() as i64
    }

    pub(super) fn history_of(&self, group: &str) -> Vec<LagHistory> {
        self.histories.lock().of(group, self.now_ms())
    }

    pub(super) fn forget(&self, group: &str) {
        self.histories.lock().forget(group);
    }

    pub(super) async fn run(&self, coordinator: &Coordinator) -> Infallible {
        let mut pause = MIN_PAUSE;
        loop {
            sleep(pause).await;
            let round_started = Instant::now();
            self.histories.lock().expire(self.now_ms());
            for shard in coordinator.group_shards() {
                for summary in shard.call(|shard, _| Ok(shard.list())).await.unwrap_or_default() {
                    if let Some(group) = coordinator.observe_group(&shard, summary.group).await {
                        self.histories.lock().record(&group, self.now_ms());
                    }
                }
            }
            pause = (round_started.elapsed() * PAUSE_FACTOR).clamp(MIN_PAUSE, MAX_PAUSE);
        }
    }
}
