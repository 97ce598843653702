//! A group's offsets for mirrored topics. They follow the mirror's source until the group reads the topic here, and are
//! its *own* from then on. A share group's are its start offsets.

use std::collections::BTreeSet;

use anabranch_api::internal::{
    ExportOffsetsRequest, ImportOffsetsRequest, ImportOffsetsResponse, StoredOffset,
};
use anabranch_api::v1::CommittedOffset;
use anabranch_api::{ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Topic;
use anabranch_record::Lanes;

use super::lanes::{Survey, position_of};
use super::{Edit, Shard, unknown_group};
use crate::limits::check_write;
use crate::model::Time;
use crate::store::Change;

/// How long a fresh import holds off the periodic ones. It is well past their deadline.
const FRESH_MS: i64 = 30_000;
/// An offset that has not moved is stored again this often, or sooner if it would otherwise expire.
const RENEWAL_MS: i64 = 3_600_000;

impl Shard {
    /// Those of `topics` that the group has yet to read here. A member of the wrong type gets none, since its join fails.
    pub fn unread_topics(
        &self,
        group: &str,
        is_share: bool,
        mut topics: BTreeSet<TopicId>,
    ) -> BTreeSet<TopicId> {
        if let Some(group) = self.groups.get(group) {
            let is_other_type = group.info.is_some() && group.is_share() != is_share;
            topics.retain(|topic| !is_other_type && !group.own_topics.contains(topic));
        }
        topics
    }

    pub fn import_offsets(
        &mut self,
        request: ImportOffsetsRequest,
        now: Time,
    ) -> Result<ImportOffsetsResponse> {
        let metadata_bytes = request.offsets.iter().map(|offset| offset.metadata.len()).sum();
        check_write(&request.group, request.offsets.len(), metadata_bytes)?;
        self.check_room(&request.group)?;
        self.edit(&request.group.clone(), now, |edit| {
            let topics_ahead_at_source = edit.own_topics_behind(&request.offsets);
            if request.is_share {
                edit.import_start_offsets(&request)?;
            } else {
                edit.import_offsets(request)?;
            }
            let image = &edit.context.image;
            let own = edit.group.own_topics.iter().filter_map(|id| image.topics.get(id));
            Ok(ImportOffsetsResponse {
                own_topics: own.map(|topic| topic.name.clone()).collect(),
                topics_ahead_at_source,
            })
        })
    }

    /// Also returns a survey for each topic with lanes, which counts what the source would repeat.
    pub(crate) fn export_offsets(
        &mut self,
        request: &ExportOffsetsRequest,
        now: Time,
    ) -> Result<(Vec<CommittedOffset>, Vec<Survey>)> {
        self.edit(&request.group, now, |edit| {
            edit.group.info.as_ref().ok_or_else(|| unknown_group(edit.name))?;
            edit.refuse_share_group(ErrorCode::InconsistentGroupProtocol, "return to a mirror's source")?;
            edit.require_empty("return it to the source")?;
            let image = edit.context.image.clone();
            let mut offsets = Vec::new();
            let mut surveys = Vec::new();
            for topic in image.topics_of_mirror(&request.mirror) {
                if topic.followed().is_none() || !edit.group.own_topics.contains(&topic.id) {
                    continue;
                }
                for (partition, stored) in edit.group.offsets.range(PartitionId::all_of(topic.id)) {
                    offsets.extend(position_of(stored).map(|offset| CommittedOffset {
                        topic: topic.name.clone(),
                        partition: partition.index,
                        offset,
                        metadata: stored.metadata.clone(),
                        ..CommittedOffset::default()
                    }));
                }
                let view = edit.group.view_through(topic);
                if request.release {
                    edit.disown(topic.id);
                } else if view.lanes > Lanes::ONE {
                    surveys.push(edit.group.survey(edit.name, topic, view, Lanes::ONE, i64::MAX));
                }
            }
            Ok((offsets, surveys))
        })
    }
}

impl Edit<'_> {
    /// The group's own topics in which it is behind some of these offsets, which are in order of topic.
    fn own_topics_behind(&self, offsets: &[CommittedOffset]) -> Vec<String> {
        let is_further = |theirs: &&CommittedOffset| {
            let topic =
                self.context.image.topic(&theirs.topic).filter(|it| self.group.own_topics.contains(&it.id));
            topic.is_some_and(|topic| {
                let partition = PartitionId::new(topic.id, theirs.partition);
                let committed = self.group.offsets.get(&partition).and_then(position_of);
                committed.or(self.group.share.start_offset(partition)).unwrap_or(0) < theirs.offset
            })
        };
        let mut topics = Vec::from_iter(offsets.iter().filter(is_further).map(|theirs| theirs.topic.clone()));
        topics.dedup();
        topics
    }

    /// Whether an import may replace the group's offsets for `topic`. A fresh one holds off the others for a while.
    fn admit_import(&mut self, topic: &Topic, is_fresh: bool) -> bool {
        let follows = self.context.image.mirror_of_offsets(self.name, topic).is_some()
            && !self.group.own_topics.contains(&topic.id);
        if follows && is_fresh {
            self.group.fresh_imports_ms.insert(topic.id, self.now.steady_ms);
            return true;
        }
        let fresh_ms = self.group.fresh_imports_ms.get(&topic.id);
        follows && fresh_ms.is_none_or(|at_ms| self.now.steady_ms - at_ms >= FRESH_MS)
    }

    fn import_start_offsets(&mut self, request: &ImportOffsetsRequest) -> Result<()> {
        self.check_may_be_share_group()?;
        let image = self.context.image.clone();
        for asked in &request.offsets {
            let Some(topic) = image.topic(&asked.topic) else { continue };
            if !self.admit_import(topic, request.is_fresh) {
                continue;
            }
            let partition = self.share_partition_for(asked)?;
            let offset = Some(asked.offset).filter(|offset| *offset >= 0);
            if self.group.share.start_offset(partition) != offset {
                self.create_share_group();
                self.put_start_offset(partition, offset);
            }
        }
        Ok(())
    }

    fn import_offsets(&mut self, request: ImportOffsetsRequest) -> Result<()> {
        self.refuse_share_group(
            ErrorCode::InconsistentGroupProtocol,
            "take the offsets of the source's group",
        )?;
        let image = self.context.image.clone();
        let in_use = self.group.topics_in_use(&image);
        let time_ms = self.now.wall_ms;
        let renewal_ms = RENEWAL_MS.min(self.context.retention_ms / 4);
        for mut asked in request.offsets {
            let Some(topic) = image.topic(&asked.topic) else { continue };
            let is_being_read = !request.is_fresh && in_use.has(topic.id);
            if is_being_read || !self.admit_import(topic, request.is_fresh) {
                continue;
            }
            // The source may allow longer metadata, and the offset matters more.
            if self.partition_for(&asked).is_err() {
                asked.metadata.clear();
            }
            topic.check_partition(asked.partition)?;
            let partition = self.partition_for(&asked)?;
            let CommittedOffset { offset, metadata, .. } = asked;
            let is_stored = self.group.offsets.get(&partition).is_some_and(|old| {
                old.offset == offset && old.metadata == metadata && time_ms - old.time_ms < renewal_ms
            });
            // With a leader epoch of the source's, a consumer would wait for our metadata to reach it.
            if !is_stored {
                self.put_offset(partition, StoredOffset { offset, leader_epoch: None, metadata, time_ms });
            }
        }
        Ok(())
    }

    /// The group reads `topic` here, so no import replaces its offsets any more.
    pub(super) fn own_if_mirrored(&mut self, topic: TopicId) {
        let is_mirrored =
            self.context.image.topics.get(&topic).is_some_and(|topic| topic.followed().is_some());
        if is_mirrored && !self.group.own_topics.contains(&topic) {
            self.write(Change::OwnTopic(topic, true));
        }
    }

    pub(super) fn disown(&mut self, topic: TopicId) {
        self.group.fresh_imports_ms.remove(&topic);
        if self.group.own_topics.contains(&topic) {
            self.write(Change::OwnTopic(topic, false));
        }
    }
}
