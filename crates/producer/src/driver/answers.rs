//! What the driver does about the brokers' answers, and about their silence.

use std::time::Duration;

use anabranch_api::v1::BatchResult;
use anabranch_client::routing::BrokerAddress;
use tokio::time::Instant;

use super::{Driver, Partition, broker_of};
use crate::delivery::Stored;
use crate::link::Event;
use crate::{Error, ErrorCode};

/// How often timeouts are checked while anything is undelivered.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A batch that is unanswered for this long may be waiting on a leader that has been replaced.
const SLOW_ANSWER: Duration = Duration::from_secs(1);

impl Driver {
    pub(super) fn on_event(&mut self, broker: &BrokerAddress, event: Event) {
        let now = Instant::now();
        let Some(link) = self.links.get_mut(broker) else { return };
        match event {
            Event::Opened(requests) => link.requests = Some(requests),
            Event::Answered(response) => {
                link.credit_bytes = link.credit_bytes.saturating_add(response.credit_bytes);
                if !response.results.is_empty() {
                    link.answered_at = Some(now);
                }
                response.results.into_iter().for_each(|result| self.on_result(result, now));
                self.publish_failure();
            }
            Event::Broke(error) => self.drop_link(broker, &error, now),
        }
    }

    fn on_result(&mut self, result: BatchResult, now: Instant) {
        let slot = (result.id >> 32) as usize;
        let attempt = result.id as u32;
        let Some(partition) = self.partitions.get_mut(slot) else { return };
        let topic = partition.key.topic;
        let outcome = match (result.error, result.base_offset) {
            (None, Some(base_offset)) => {
                Ok(Stored { base_offset, log_append_time_ms: result.log_append_time_ms })
            }
            (Some(error), _) => Err(Error::from(error)),
            (None, None) => {
                Err(Error::new(ErrorCode::Internal, "the broker gave neither an offset nor an error"))
            }
        };
        let error = outcome.as_ref().err().cloned();
        partition.pipeline.answer(attempt, outcome, &self.shared.settings, now, &mut self.completions);
        self.list(slot);
        match error {
            None => {
                self.retry_log.clear();
                self.topics[topic].backoff.reset();
            }
            Some(error) if error.code() == ErrorCode::EarlierBatchFailed => {}
            Some(error) => {
                if error.is_retriable()
                    && (self.shared.settings.wait_for_disk_space || error.code() != ErrorCode::DiskFull)
                {
                    self.retry_log.report(&error);
                }
                self.look_up(topic);
            }
        }
    }

    fn drop_link(&mut self, broker: &BrokerAddress, error: &Error, now: Instant) {
        self.links.remove(broker);
        self.events.remove(broker);
        for slot in 0..self.partitions.len() {
            let Partition { key, pipeline, .. } = &mut self.partitions[slot];
            let key = *key;
            if pipeline.len() == 0 || broker_of(&self.topics[key.topic].route, key) != Some(broker) {
                continue;
            }
            if error.is_retriable() {
                self.retry_log.report(error);
                pipeline.interrupt(error, &self.shared.settings, now, &mut self.completions);
                self.look_up(key.topic);
            } else {
                pipeline.fail_all(error, now, &mut self.completions);
            }
            self.list(slot);
        }
    }

    pub(super) fn check_timeouts(&mut self, now: Instant) {
        if now < self.next_check {
            return;
        }
        self.next_check = now + CHECK_INTERVAL;
        let time_limit = self.shared.client.request_timeout();
        for slot in 0..self.partitions.len() {
            let Partition { key, pipeline, .. } = &mut self.partitions[slot];
            pipeline.expire(&self.shared.settings, now, &mut self.completions);
            let key = *key;
            let waited = pipeline.waiting_since().map_or(Duration::ZERO, |since| now - since);
            let stuck = waited > SLOW_ANSWER || pipeline.has_unsent();
            self.list(slot);
            if stuck && now > self.topics[key.topic].routed_at + SLOW_ANSWER {
                self.look_up(key.topic);
            }
            // On a slow link a batch waits behind others, whose answers show that its turn will come.
            let is_silent = |broker: &&BrokerAddress| {
                let answered_at = self.links.get(*broker).and_then(|link| link.answered_at);
                waited > time_limit
                    && answered_at.is_none_or(|at| now.saturating_duration_since(at) > time_limit)
            };
            if let Some(broker) = broker_of(&self.topics[key.topic].route, key).filter(is_silent).cloned() {
                let message = format!(
                    "broker {} at {} gave no answer within {time_limit:?}",
                    broker.id, broker.address
                );
                self.drop_link(&broker, &Error::new(ErrorCode::TimedOut, message), now);
            }
        }
    }
}
