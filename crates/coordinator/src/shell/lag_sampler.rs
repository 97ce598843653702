//! Samples the lag of this coordinator's groups, so that a chart has a past when somebody first looks.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use anabranch_api::v1::{GroupSummary, LagHistory};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Coordinator;
use crate::lag_history::LagHistories;

const PAUSE: Duration = Duration::from_secs(10);
/// A round starts on no further group after this long. The next begins with those that were left.
const ROUND_BUDGET: Duration = Duration::from_millis(250);
/// A group rests this many times as long as its sample took. That spares long backlogs on lanes, and silent leaders.
const REST_FACTOR: u32 = 200;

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

    pub(super) fn lagging_for_ms(&self, group: &str, topic: &str) -> Option<i64> {
        self.histories.lock().lagging_for_ms(group, topic, self.now_ms())
    }

    pub(super) fn forget(&self, group: &str) {
        self.histories.lock().forget(group);
    }

    pub(super) async fn run(&self, coordinator: &Coordinator) -> Infallible {
        let mut due_at = HashMap::new();
        loop {
            sleep(PAUSE).await;
            self.histories.lock().expire(self.now_ms());
            due_at = self.sample_round(coordinator, &due_at).await;
        }
    }

    /// Samples the groups that are due, one at a time and the longest overdue first. Returns when each is due next.
    async fn sample_round(
        &self,
        coordinator: &Coordinator,
        due_at: &HashMap<String, Instant>,
    ) -> HashMap<String, Instant> {
        let mut groups = Vec::new();
        for shard in coordinator.group_shards() {
            for GroupSummary { group, .. } in
                shard.call(|shard, _| Ok(shard.list())).await.unwrap_or_default()
            {
                groups.push((due_at.get(&group).copied().unwrap_or(self.started), group, shard.clone()));
            }
        }
        groups.sort_by_key(|(due, ..)| *due);
        let round_started = Instant::now();
        for (due, name, shard) in &mut groups {
            let asked_at = Instant::now();
            if *due > asked_at || asked_at - round_started > ROUND_BUDGET {
                break;
            }
            if let Some(group) = coordinator.observe_group(shard, name.clone()).await {
                self.histories.lock().record(&group, self.now_ms());
            }
            *due = asked_at + asked_at.elapsed() * REST_FACTOR;
        }
        groups.into_iter().map(|(due, name, _)| (name, due)).collect()
    }
}
