//! This coordinator's groups and their lag, worked out at each scrape.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::{Inspection, PartitionKey};
use anabranch_api::v1::{DescribeGroupResponse, PartitionLag};
use anabranch_cluster::Image;
use anabranch_cluster::config::TopicConfig;
use anabranch_server::metrics::{Collecting, Collector, Labels, Scrape};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::Coordinator;
use super::groups::ShardHandle;
use super::inspect::ask;

/// Half of Prometheus's default timeout. Groups that take longer are left out, as are those whose leaders are down.
const TIMEOUT: Duration = Duration::from_secs(5);
const GROUPS_AT_ONCE: usize = 4;

impl Collector for Coordinator {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        Box::pin(async move {
            let shards = self.group_shards();
            let all = join_all(shards.into_iter().map(|shard| self.collect_shard(shard, scrape)));
            let _ = tokio::time::timeout(TIMEOUT, all).await;
        })
    }
}

impl Coordinator {
    async fn collect_shard(&self, shard: ShardHandle, scrape: &Scrape) {
        let groups = shard.call(|shard, _| Ok(shard.list())).await.unwrap_or_default();
        let collect_one = async |name: String| {
            let Some(group) = self.observe_group(&shard, name).await else { return };
            collect_group(scrape, &group);
            collect_queues(scrape, &group);
            self.collect_retention(scrape, &group).await;
        };
        stream::iter(groups).for_each_concurrent(GROUPS_AT_ONCE, |summary| collect_one(summary.group)).await;
    }

    async fn collect_retention(&self, scrape: &Scrape, group: &DescribeGroupResponse) {
        let image = self.image();
        let mut configs = BTreeMap::new();
        for row in &group.partitions {
            let resolve = || image.topic(&row.topic).map(|topic| image.topic_config(topic));
            configs.entry(&row.topic).or_insert_with(resolve);
        }
        let config = |row: &PartitionLag| configs[&row.topic].as_ref().filter(|config| config.delete);
        let by_size =
            |row: &&PartitionLag| config(row).is_some_and(|config| config.retention_bytes.is_some());
        let sizes = self.sizes(&image, Vec::from_iter(group.partitions.iter().filter(by_size))).await;
        let help =
            "How far the oldest record not yet committed has come towards deletion; from 1 it may be gone";
        let ratios = scrape.gauge("group_retention_ratio", help);
        for row in &group.partitions {
            let size = sizes.get(&(&row.topic, row.partition)).copied();
            if let Some(ratio) = config(row).and_then(|config| retention_ratio(row, config, size)) {
                ratios.set(
                    &[("group", &group.group), ("topic", &row.topic), ("partition", &row.partition)],
                    ratio,
                );
            }
        }
    }

    /// The size of each row's log, where its leader answers.
    async fn sizes<'a>(
        &self,
        image: &Image,
        rows: Vec<&'a PartitionLag>,
    ) -> BTreeMap<(&'a String, i32), i64> {
        let mut by_leader = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        let mut sizes = BTreeMap::new();
        for row in rows {
            let Some(topic) = image.topic(&row.topic) else { continue };
            let Ok((_, address)) = image.leader_of(topic, row.partition) else { continue };
            let (keys, inspections) = by_leader.entry(address).or_default();
            let partition = Some(PartitionKey { topic_id: topic.id.to_bytes(), partition: row.partition });
            keys.push((&row.topic, row.partition));
            inspections.push(Inspection { partition, ..Inspection::default() });
        }
        for (address, (keys, inspections)) in by_leader {
            let answers = ask(self.peers.clone(), address.to_owned(), inspections).await.unwrap_or_default();
            sizes.extend(keys.into_iter().zip(answers.iter().map(|answer| answer.size_bytes)));
        }
        sizes
    }
}

fn collect_group(scrape: &Scrape, group: &DescribeGroupResponse) {
    let labels: Labels<'_> = &[("group", &group.group)];
    scrape.gauge("group_members", "The group's members").set(labels, group.members.len() as f64);
    let idle = group.members.iter().filter(|member| member.assignment.is_empty() && !group.paused);
    scrape.gauge("group_idle_members", "Those with no partition").set(labels, idle.count() as f64);
    scrape
        .gauge("group_paused", "1 while an operator has paused the group")
        .set(labels, f64::from(u8::from(group.paused)));
    let stuck = group.partitions.iter().filter(|row| row.stuck).count();
    scrape
        .gauge("group_stuck_partitions", "Partitions whose offset stands still although records wait")
        .set(labels, stuck as f64);
    let widths = scrape.gauge("group_lane_width", "Into how many lanes the group divides each partition");
    let wanted = scrape.gauge("group_lane_width_wanted", "The width that its config and members call for");
    let repeats =
        scrape.gauge("group_lane_repeated_records", "Records read again because the last switch was forced");
    for one in &group.widths {
        let labels: Labels<'_> = &[("group", &group.group), ("topic", &one.topic)];
        widths.set(labels, one.width.into());
        wanted.set(labels, one.wanted_width.into());
        repeats.set(labels, one.repeated_records.unwrap_or(0) as f64);
    }
    // The epoch is stored, so the count goes on when the group moves to another coordinator.
    scrape.counter("group_rebalances", "The group's rebalances").set(labels, group.epoch.into());

    let committed = scrape.gauge("group_committed_offset", "The next offset that the group would read");
    let offsets = scrape.gauge("group_lag_offsets", "The partition's end less the committed offset");
    let records = scrape.gauge("group_lag_records", "Records not yet committed; a lane's may be an estimate");
    let seconds = scrape.gauge("group_lag_seconds", "The age of the oldest record not yet committed");
    for row in &group.partitions {
        let labels: Labels<'_> =
            &[("group", &group.group), ("topic", &row.topic), ("partition", &row.partition)];
        for (series, value, per_unit) in [
            (&committed, row.committed_offset, 1.0),
            (&offsets, row.lag, 1.0),
            (&records, row.lag_records, 1.0),
            (&seconds, row.lag_ms, 1000.0),
        ] {
            value.into_iter().for_each(|value| series.set(labels, value as f64 / per_unit));
        }
    }
}

fn collect_queues(scrape: &Scrape, group: &DescribeGroupResponse) {
    let mut queues = group.partitions.iter().filter_map(|row| Some((row, row.queue.as_ref()?))).peekable();
    if queues.peek().is_none() {
        return;
    }
    let waiting = scrape.gauge("queue_waiting_records", "Unfinished records whose lock no member holds");
    let in_flight = scrape.gauge("queue_in_flight_records", "Records whose lock a member holds");
    let delayed = scrape.gauge("queue_delayed_records", "Records that wait for their time or their backoff");
    let blocked =
        scrape.gauge("queue_blocked_records", "Records that wait for an earlier record of their key");
    let pending = scrape.gauge("queue_pending_dead_letters", "Records that wait to be dead-lettered");
    let failing = scrape.gauge("queue_dead_letters_failing", "1 while dead letters cannot be written");
    let full = scrape.gauge("queue_full", "1 while the leader holds as many waiting records as it may");
    let backlog =
        scrape.gauge("queue_backlog_seconds", "The lag in seconds, without records that wait on purpose");
    let retried =
        scrape.counter("queue_retried_records", "Deliveries of a record that had been delivered before");
    let dead_lettered =
        scrape.counter("queue_dead_lettered_records", "Records written to the dead-letter topic");
    let discarded =
        scrape.counter("queue_discarded_records", "Records given up on, with no dead-letter topic");
    let expired =
        scrape.counter("queue_expired_records", "Records deleted from the log before they were finished");
    for (row, queue) in queues {
        let labels: Labels<'_> =
            &[("group", &group.group), ("topic", &row.topic), ("partition", &row.partition)];
        queue.waiting.into_iter().for_each(|count| waiting.set(labels, count as f64));
        queue.backlog_ms.into_iter().for_each(|age_ms| backlog.set(labels, age_ms as f64 / 1000.0));
        for (series, value) in [
            (&in_flight, queue.in_flight),
            (&delayed, queue.delayed),
            (&blocked, queue.blocked),
            (&pending, queue.dead_letters_pending),
            (&failing, i64::from(!queue.dead_letter_error.is_empty())),
            (&full, i64::from(queue.is_full)),
            (&retried, queue.retried),
            (&dead_lettered, queue.dead_lettered),
            (&discarded, queue.discarded),
            (&expired, queue.expired),
        ] {
            series.set(labels, value as f64);
        }
    }
}

/// The greater share of the limits on age and on size that the backlog takes. Its bytes are estimated from its share
/// of the log's offsets.
fn retention_ratio(row: &PartitionLag, config: &TopicConfig, log_bytes: Option<i64>) -> Option<f64> {
    let committed = row.committed_offset?;
    let start = row.log_start_offset?;
    let end = row.log_end_offset?;
    let by_age = config.retention_ms.zip(row.lag_ms).map(|(limit, age)| age as f64 / limit.max(1) as f64);
    let fraction = (end - committed.max(start).min(end)) as f64 / (end - start).max(1) as f64;
    let by_size = config
        .retention_bytes
        .zip(log_bytes)
        .map(|(limit, bytes)| fraction * bytes as f64 / limit.max(1) as f64);
    // A group that has read all of a transaction stands at its marker.
    let may_be_at_marker = committed + 1 == start && start == end;
    let overtaken = (committed < start && !may_be_at_marker).then_some(1.0);
    [by_age, by_size, overtaken].into_iter().flatten().reduce(f64::max)
}
