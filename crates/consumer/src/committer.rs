//! Sends commits to the group's coordinator, one at a time.

use std::sync::Arc;

use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::{CommitOffsetsRequest, CommittedOffset};
use anabranch_api::{message, sized};
use anabranch_client::routing::Trouble;

use crate::buffer::{Buffer, Place, Slot, SlotId};
use crate::handle::Shared;
use crate::{Error, ErrorCode, Result, TopicPartition};

/// What a commit covers.
pub(crate) enum Which {
    Finished,
    HandedOut,
    These(Vec<(TopicPartition, Place)>),
}

impl Which {
    /// The places to commit, and the error for a partition that we do not have.
    fn select(self, buffer: &Buffer) -> (Vec<(SlotId, Place)>, Result<()>) {
        let moved = |place_of: fn(&Slot) -> Option<Place>| {
            // A place that the broker refused is not worth keeping.
            let slots = buffer.slots.iter().filter(|(_, slot)| !(slot.sought && slot.failed));
            let places = slots.filter_map(|(id, slot)| Some((*id, place_of(slot)?, slot.committed)));
            places
                .filter(|(_, place, committed)| Some(place.offset) != *committed)
                .map(|(id, place, _)| (id, place))
                .collect()
        };
        match self {
            Self::Finished => (moved(|slot| slot.finished), Ok(())),
            Self::HandedOut => (moved(Slot::place), Ok(())),
            Self::These(places) => {
                let owned = places
                    .iter()
                    .filter_map(|(partition, place)| Some((*buffer.ids.get(partition)?, *place)));
                (
                    owned.collect(),
                    places.iter().try_for_each(|(partition, _)| buffer.id_of(partition).map(drop)),
                )
            }
        }
    }
}

impl Shared {
    pub(crate) async fn commit(&self, which: Which) -> Result<()> {
        let Some(group) = self.settings.group.clone() else {
            return Err(Error::new(ErrorCode::InvalidGroup, "a consumer without a group cannot commit"));
        };
        let mut last_sequence = self.commits.lock().await;
        let (places, all_owned, offsets, identity) = self.with(|buffer| {
            let (places, all_owned) = which.select(buffer);
            let offset = |(id, place): &(SlotId, Place)| {
                let slot = buffer.slots.get_mut(id)?;
                // Until the answer comes, we cannot say what the group has.
                slot.committed = None;
                Some(message!(CommittedOffset {
                    topic: slot.partition.topic().to_owned(),
                    topic_id: slot.topic_id.to_bytes(),
                    partition: slot.partition.partition(),
                    offset: place.offset,
                    leader_epoch: place.leader_epoch,
                }))
            };
            let offsets: Vec<_> = places.iter().filter_map(offset).collect();
            (places, all_owned, offsets, buffer.identity.clone())
        });
        if places.is_empty() {
            return all_owned;
        }
        *last_sequence += 1;
        let (member_id, member_epoch, sequence) = (identity.member_id, identity.member_epoch, *last_sequence);
        let request = &message!(CommitOffsetsRequest { group, member_id, member_epoch, offsets, sequence });
        let call = |channel| async move {
            sized!(GroupServiceClient::new(channel))
                .commit_offsets(self.client.request(request.clone()))
                .await
        };
        let refused = self.client.call(call).await?.refused;

        self.with(|buffer| {
            for (id, place) in places {
                let Some(slot) = buffer.slots.get_mut(&id) else { continue };
                let partition = &slot.partition;
                if !refused
                    .iter()
                    .any(|r| r.partition == partition.partition() && r.topic == partition.topic())
                {
                    slot.committed = Some(place.offset);
                }
            }
        });
        refused.into_iter().find_map(|refusal| refusal.error).map_or(all_owned, |error| Err(error.into()))
    }

    /// Commits what is finished, if commits are automatic.
    pub(crate) async fn auto_commit(&self) -> Result<()> {
        if self.settings.auto_commit && self.settings.group.is_some() {
            self.commit(Which::Finished).await
        } else {
            Ok(())
        }
    }

    pub(crate) async fn commit_at_intervals(self: Arc<Self>) {
        let mut trouble = Trouble::default();
        loop {
            tokio::time::sleep(self.settings.auto_commit_interval).await;
            match self.auto_commit().await {
                Ok(()) => trouble.clear(),
                Err(error) => trouble.report(&error.context("cannot commit")),
            }
        }
    }
}
