//! Offsets in lanes: moving them over gaps on their way out, and carrying them to another view of the same records.

use std::collections::BTreeMap;

use anabranch_api::internal::Switch;
use anabranch_api::internal::inspection::Query;
use anabranch_api::v1::offset_reset::Target;
use anabranch_api::v1::{
    CommittedOffset, FetchOffsetsRequest, OffsetReset, ResetOffsetsRequest, ResetOffsetsResponse,
    TopicPartitions,
};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Topic;

use super::Coordinator;
use super::groups::ShardHandle;
use crate::limits::{check_partition_count, invalid};

impl Coordinator {
    /// Most clients commit one past their last record, which in a lane would show as lag for ever. An offset whose
    /// leader cannot be asked stays as it is.
    pub(super) async fn move_past_gaps(&self, offsets: &mut [CommittedOffset]) {
        self.move_by(Query::Offset, offsets).await;
    }

    async fn move_by(&self, query: fn(i64) -> Query, offsets: &mut [CommittedOffset]) {
        let image = self.image();
        let in_lane = |committed: &CommittedOffset| {
            let topic = image
                .topic(&committed.topic)
                .filter(|topic| topic.view.is_some() && committed.offset >= 0)?;
            Some((PartitionId { topic: topic.id, index: committed.partition }, Some(query(committed.offset))))
        };
        let (asked, offsets): (Vec<_>, Vec<_>) =
            offsets.iter_mut().filter_map(|committed| Some((in_lane(committed)?, committed))).unzip();
        for (committed, log_offsets) in offsets.into_iter().zip(self.inspect(asked).await) {
            let moved =
                log_offsets.map_or(committed.offset, |log_offsets| log_offsets.past_gap(committed.offset));
            if moved != committed.offset {
                // With the epoch of the old place, a client would take the new one for a truncation.
                committed.offset = moved;
                committed.leader_epoch = None;
            }
        }
    }

    /// Replaces each reset to a place in another topic with resets to offsets. Returns what that does to each
    /// partition of the sources.
    pub(super) async fn look_up_switches(
        &self,
        shard: &ShardHandle,
        request: &mut ResetOffsetsRequest,
    ) -> Result<Vec<(PartitionId, Switch)>> {
        let image = self.image();
        let mut switches = Vec::new();
        for reset in std::mem::take(&mut request.resets) {
            let Some(Target::FromTopic(old)) = &reset.target else {
                request.resets.push(reset);
                continue;
            };
            let whole = reset
                .partitions
                .as_ref()
                .filter(|asked| !asked.topic.is_empty() && asked.partitions.is_empty());
            let new = whole
                .ok_or_else(|| invalid("a group moves to one whole topic; name it, with no partitions"))?;
            let old = image.require_topic(old)?;
            let new = image.require_topic(&new.topic)?;
            let source = image.source_of(new).id;
            if old.id == new.id || image.source_of(old).id != source {
                return Err(invalid(format!(
                    "{:?} and {:?} must be a topic and its lanes, or two lane topics of one source",
                    old.name, new.name
                )));
            }
            check_partition_count(request.resets.len() + new.partition_count())?;
            let places = self.places_in(shard, &request.group, old).await?;
            for (old_offsets, index) in places.chunks(old.lanes().count()).zip(0..) {
                let lowest =
                    |slice| new.lanes().overlapping(slice, old.lanes()).map(|other| old_offsets[other]).min();
                let new_offsets: Vec<_> = (0..new.lanes().count()).filter_map(lowest).collect();
                for (offset, lane) in new_offsets.iter().zip(index * new.lanes().count() as i32..) {
                    let partitions =
                        Some(TopicPartitions { topic: new.name.clone(), partitions: vec![lane] });
                    request.resets.push(OffsetReset { partitions, target: Some(Target::Offset(*offset)) });
                }
                switches.push((
                    PartitionId { topic: source, index },
                    Switch { old_offsets: old_offsets.to_vec(), new_offsets },
                ));
            }
        }
        Ok(switches)
    }

    /// The first offset that the group may not have read in each partition. With no commit, it has read nothing.
    async fn places_in(&self, shard: &ShardHandle, group: &str, topic: &Topic) -> Result<Vec<i64>> {
        let topics = vec![TopicPartitions { topic: topic.name.clone(), partitions: Vec::new() }];
        let request = FetchOffsetsRequest { group: group.to_owned(), topics, require_stable: false };
        let committed = shard.read_latest(move |shard, _| shard.fetch_offsets(&request)).await?.offsets;
        if committed.is_empty() {
            let message = format!("group {group:?} has no offsets for topic {:?}", topic.name);
            return Err(Error::new(ErrorCode::NoCommittedOffset, message));
        }
        let committed: BTreeMap<_, _> = committed.iter().map(|one| (one.partition, one.offset)).collect();
        let place = |partition| CommittedOffset {
            topic: topic.name.clone(),
            partition,
            offset: committed.get(&partition).map_or(0, |offset| 0.max(*offset)),
            ..CommittedOffset::default()
        };
        let mut places: Vec<_> = (0..topic.partition_count() as i32).map(place).collect();
        // Nobody reads from these, so they must not count as reads below the start.
        self.move_by(Query::Lag, &mut places).await;
        Ok(places.iter().map(|place| place.offset).collect())
    }

    /// Leaves the count out if a leader cannot be asked.
    pub(super) async fn count_repeats(
        &self,
        switches: Vec<(PartitionId, Switch)>,
        response: &mut ResetOffsetsResponse,
    ) {
        if switches.is_empty() {
            return;
        }
        let asked = switches.into_iter().map(|(partition, switch)| (partition, Some(Query::Repeats(switch))));
        let log_offsets_by_partition = self.inspect(asked.collect()).await;
        if let Some(counts) = log_offsets_by_partition
            .into_iter()
            .map(|log_offsets| log_offsets.ok()?.count)
            .collect::<Option<Vec<_>>>()
        {
            response.repeated_records = Some(counts.iter().map(|count| count.records).sum());
            response.repeated_records_estimated = counts.iter().any(|count| count.estimated);
        }
    }
}
