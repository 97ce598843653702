//! Stores the offsets at which a Kafka client began to read lanes that had none. The gateway sees where that is.

use std::collections::BTreeSet;

use anabranch_api::internal::{StoreLaneStartsRequest, StoreLaneStartsResponse, StoredOffset};
use anabranch_api::{Result, TopicId};
use anabranch_cluster::{Caller, Image, PartitionId};

use crate::model::Time;
use crate::shard::Shard;
use crate::shard::group::Group;

impl Shard {
    pub(crate) fn store_lane_starts(
        &mut self,
        request: &StoreLaneStartsRequest,
        caller: &Caller,
        now: Time,
    ) -> Result<StoreLaneStartsResponse> {
        let topic = TopicId::try_from(&request.topic_id)?;
        self.edit(&request.group, now, |edit| {
            let mut response = StoreLaneStartsResponse::default();
            if edit.group.wide_layout(topic).is_none_or(|layout| layout.partitions != request.partitions) {
                return Ok(response);
            }
            let held = edit.group.held_by(caller, topic, &edit.context.image);
            for (&index, &offset) in &request.offsets {
                let id = PartitionId::new(topic, index);
                if held.contains(&id) {
                    response.held_by_caller.push(index);
                }
                if !request.dry_run && edit.group.lane(id).is_some() && edit.group.offset(&id).is_none() {
                    edit.store_offset(
                        id,
                        StoredOffset { offset, time_ms: now.wall_ms, ..StoredOffset::default() },
                    );
                }
            }
            Ok(response)
        })
    }
}

impl Group {
    /// What the readers of a topic hold that have the caller's user and client id.
    fn held_by(&self, caller: &Caller, topic: TopicId, image: &Image) -> BTreeSet<PartitionId> {
        let mut held = BTreeSet::new();
        self.for_each_reader(image, |reader, read| {
            let is_caller = reader.principal == &*caller.principal && reader.client_id == &*caller.client_id;
            if read != topic || !is_caller {
                return;
            }
            match self.members.get(reader.id) {
                Some(member) => held.extend(member.assignment.owned.keys()),
                None => held.extend(self.classic_holdings(reader.id, image)),
            }
        });
        held
    }
}
