//! Records which lanes each group is shown, and lets a topic grow only while there are none.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{ShowLanesRequest, ShownLanes, TopicInfo};
use anabranch_api::v1::AddPartitionsRequest;
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::Lanes;

use super::leaders::change_partition;
use super::operations::refused;
use super::{Altered, Controller, Draft, invalid};

/// Each Metadata request for the topic tries every group's rule.
const MAX_GROUPS_PER_TOPIC: usize = 1000;
/// The other groups read nothing of the topic while one keeps its lanes.
const GROWTH_TIMEOUT: Duration = Duration::from_secs(60);

/// The topics that wait to grow, as this leader has seen them.
#[derive(Debug, Default)]
pub(super) struct Growths {
    /// Whether the image has been searched for those that an earlier leader left.
    has_searched: bool,
    waiting: BTreeMap<TopicId, Waiting>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Waiting {
    since: Option<Duration>,
    /// A version of the image in which no group is shown the topic's lanes.
    clear_version: Option<u64>,
}

impl Controller {
    pub fn show_lanes(&self, draft: &mut Draft, request: ShowLanesRequest) -> Result<Altered> {
        let lanes = request.lanes.ok_or_else(|| invalid("the request names no lanes"))?;
        let image = draft.image();
        let outdated =
            |what: &str| Error::new(ErrorCode::Unavailable, format!("{what} has changed meanwhile"));
        let shard = image.shards.get(&image.shard_of_group(&lanes.group)?);
        if shard.is_none_or(|shard| shard.epoch != request.shard_epoch) {
            return Err(outdated("the group's coordinator"));
        }
        let topic =
            image.topics.get(&TopicId::try_from(&lanes.topic_id)?).ok_or_else(|| outdated("the topic"))?;
        let present = topic.group_lanes.shown.get(&lanes.group);
        // A request that its coordinator gave up on must not undo a later one.
        if present.is_some_and(|present| present.version > lanes.version) {
            return Err(outdated("the group's entry"));
        }
        if lanes.width > 1 {
            if request.partitions != topic.partitions.len() as i32 || topic.group_lanes.growth.is_some() {
                return Err(outdated("the topic's partition count"));
            }
            let is_possible =
                topic.layout(Lanes::ONE).widths().any(|one| one.width.count() as i32 == lanes.width);
            if !is_possible || topic.internal || topic.view.is_some() || image.cluster_version() < 2 {
                return Err(invalid(format!("this topic cannot have {} lanes", lanes.width)));
            }
            if present.is_none() && topic.group_lanes.shown.len() >= MAX_GROUPS_PER_TOPIC {
                return Err(refused(format!(
                    "{MAX_GROUPS_PER_TOPIC} groups read the topic in lanes, which is the most"
                )));
            }
            super::restore::check_finished(image)?;
            if !topic.group_lanes.has_shown {
                draft.push(Kind::Topic(TopicInfo { has_shown_lanes: true, ..topic.to_info() }));
            }
        }
        draft.push(Kind::ShownLanes(ShownLanes { version: draft.version(), ..lanes }));
        Ok(Altered::Done { version: draft.version() })
    }

    /// Has the coordinators take the topic's lanes back. [`finish_growths`](Self::finish_growths) does the rest.
    pub(super) fn begin_growth(
        &mut self,
        draft: &mut Draft,
        id: TopicId,
        request: &AddPartitionsRequest,
    ) -> Result<()> {
        let topic = &draft.image().topics[&id];
        if let Some(other) = &topic.group_lanes.growth
            && other.total_partitions != request.total_partitions
        {
            let message = format!(
                "topic {:?} is growing to {} partitions; wait for that",
                topic.name, other.total_partitions
            );
            return Err(Error::new(ErrorCode::InvalidPartitions, message));
        }
        draft.push(Kind::Topic(TopicInfo { growth: Some(request.clone()), ..topic.to_info() }));
        self.growths.waiting.entry(id).or_default();
        Ok(())
    }

    pub(super) fn finish_growths(&mut self, draft: &mut Draft, now: Duration) {
        let is_growing = |image: &Image, id: &TopicId| {
            image.topics.get(id).is_some_and(|one| one.group_lanes.growth.is_some())
        };
        if !std::mem::replace(&mut self.growths.has_searched, true) {
            let image = draft.image();
            let left = image.topics.keys().filter(|id| is_growing(image, id));
            self.growths.waiting.extend(left.map(|id| (*id, Waiting::default())));
        }
        self.growths.waiting.retain(|id, _| is_growing(draft.image(), id));
        for (id, mut waiting) in self.growths.waiting.clone() {
            let image = draft.image();
            let since = *waiting.since.get_or_insert(now);
            let is_clear = image.topics[&id].group_lanes.shown.is_empty();
            waiting.clear_version = waiting.clear_version.or(Some(image.version)).filter(|_| is_clear);
            self.growths.waiting.insert(id, waiting);
            // A broker that still served lanes would take a new partition's index for one.
            let may_grow =
                waiting.clear_version.is_some_and(|version| self.lagging_node(image, version).is_none());
            if may_grow && !image.is_restoring() {
                self.end_growth(draft, id, true);
                // The index of replicas does not show this growth until it is committed.
                return;
            }
            if now >= since + GROWTH_TIMEOUT {
                self.end_growth(draft, id, false);
            }
        }
    }

    fn end_growth(&self, draft: &mut Draft, id: TopicId, may_grow: bool) {
        let topic = draft.image().topics[&id].clone();
        let request = topic.group_lanes.growth.as_ref().expect("the topic waits to grow");
        draft.push(Kind::Topic(TopicInfo { growth: None, ..topic.to_info() }));
        let grown = if may_grow {
            self.grow_as_asked(draft, request)
        } else {
            Err(refused("a group has kept its lanes"))
        };
        if let Err(error) = grown {
            super::audit::commit_abandoned(draft, "AddPartitions", &topic.name, &error);
            return tracing::warn!("topic {:?} does not get more partitions: {error}", topic.name);
        }
        // Each index may now stand for another partition. Java ignores the news of one unless its leader epoch rises,
        // and a fetch that is still on its way is fenced by it.
        let epoch = topic.partitions.iter().map(|partition| partition.leader_epoch).max().unwrap_or(0) + 1;
        for index in 0..request.total_partitions {
            change_partition(draft, PartitionId::new(id, index), |partition| {
                partition.leader_epoch = epoch;
                true
            });
        }
    }
}
