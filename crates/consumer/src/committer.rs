//! Sends commits to the group's coordinator, one at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_api::message;
use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::{CommitOffsetsRequest, CommittedOffset};
use anabranch_client::routing::RetryLog;
use anabranch_transport::{Backoff, sized};

use crate::buffer::{Buffer, Place, Slot, SlotId, not_owned};
use crate::handle::Shared;
use crate::{Error, ErrorCode, Result, TopicPartition};

/// An offset that has not moved is committed again this often, so that it does not expire under its consumer.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

/// One partition's part of a commit. It counts only if the partition has been ours ever since it got that slot.
pub(crate) type Item = (TopicPartition, Option<SlotId>, Place);

/// The partitions that a commit did not store, and why.
pub(crate) type Refusals = Vec<(TopicPartition, Error)>;

/// An item for each slot that has such a place.
pub(crate) fn items(buffer: &Buffer, place_of: impl Fn(&Slot) -> Option<Place>) -> Vec<Item> {
    let item = |slot: &Slot| Some((slot.partition.clone(), Some(slot.id), place_of(slot)?));
    buffer.slots.values().filter_map(item).collect()
}

pub(crate) fn committed_offset(slot: &Slot, place: Place) -> CommittedOffset {
    message!(CommittedOffset {
        topic: slot.partition.topic().to_owned(),
        topic_id: slot.topic_id.to_bytes(),
        partition: slot.partition.partition(),
        offset: place.offset,
        leader_epoch: place.leader_epoch,
    })
}

/// A start that the next owner would not choose again, once no earlier record can be committed over it.
fn unanchored(slot: &Slot) -> Option<Place> {
    slot.place().filter(|_| slot.unanchored && !slot.held)
}

impl Shared {
    /// Commits what `select` gives once the commits before it are done, and fails if any of it is refused.
    pub(crate) async fn commit(&self, select: impl FnOnce(&Buffer) -> Vec<Item>) -> Result<()> {
        self.commit_each(select).await?.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    pub(crate) async fn commit_each(&self, select: impl FnOnce(&Buffer) -> Vec<Item>) -> Result<Refusals> {
        let Some(group) = self.settings.group.clone() else {
            return Err(Error::new(ErrorCode::InvalidGroup, "a consumer without a group cannot commit"));
        };
        let mut last_sequence = self.commits.lock().await;
        let mut refusals = Refusals::new();
        let mut sent = HashMap::new();
        let mut offsets = Vec::new();
        let identity = self.with(|buffer| {
            for (partition, id, place) in select(buffer) {
                let Some(slot) = id.and_then(|id| buffer.slots.get_mut(&id)) else {
                    refusals.push((partition.clone(), not_owned(&partition)));
                    continue;
                };
                // Until the answer comes, we cannot say what the group has.
                slot.committed = None;
                offsets.push(committed_offset(slot, place));
                sent.insert(partition, (slot.id, place.offset));
            }
            buffer.identity.clone()
        });
        if offsets.is_empty() {
            return Ok(refusals);
        }
        *last_sequence += 1;
        let member_id = identity.member_id;
        let member_epoch = identity.member_epoch;
        let sequence = *last_sequence;
        let request = &message!(CommitOffsetsRequest { group, member_id, member_epoch, offsets, sequence });
        let call = |channel| async move {
            sized!(GroupServiceClient::new(channel))
                .commit_offsets(self.client.request(request.clone()))
                .await
        };
        for refusal in self.client.call(call).await?.refused {
            let partition = TopicPartition::new(&refusal.topic, refusal.partition);
            sent.remove(&partition);
            refusals.push((partition, refusal.error.unwrap_or_default().into()));
        }
        self.with(|buffer| {
            for (id, offset) in sent.into_values() {
                buffer.slots.entry(id).and_modify(|slot| slot.committed = Some(offset));
            }
        });
        Ok(refusals)
    }

    /// Commits what is finished, if commits are automatic. Offsets that have not moved are sent too, since their
    /// retention may now run from this commit.
    pub(crate) async fn commit_on_leaving(&self) -> Result<()> {
        if self.settings.auto_commit && self.settings.group.is_some() {
            self.commit(|buffer| items(buffer, |slot| slot.finished)).await
        } else {
            Ok(())
        }
    }

    pub(crate) async fn commit_at_intervals(self: Arc<Self>) {
        let mut retry_log = RetryLog::default();
        let mut refreshed_at = Instant::now();
        loop {
            tokio::time::sleep(self.settings.auto_commit_interval).await;
            let refresh = refreshed_at.elapsed() > REFRESH_INTERVAL;
            if refresh {
                refreshed_at = Instant::now();
            }
            let due =
                |slot: &Slot| slot.finished.filter(|place| refresh || Some(place.offset) != slot.committed);
            match self.commit(|buffer| items(buffer, due)).await {
                Ok(()) => retry_log.clear(),
                Err(error) => retry_log.report(&error.context("cannot commit")),
            }
        }
    }

    /// Commits each start at the end, or in a new partition, before any record is read from it. Otherwise, were
    /// this consumer to die, the next would look up a later end and skip the records in between.
    pub(crate) async fn anchor_starts(self: Arc<Self>) {
        let mut retry_log = RetryLog::default();
        let mut backoff = Backoff::default();
        loop {
            self.until(|buffer| buffer.slots.values().any(|slot| unanchored(slot).is_some())).await;
            let mut starts = Vec::new();
            let select = |buffer: &Buffer| {
                starts =
                    buffer.slots.values().filter_map(|slot| Some((slot.id, unanchored(slot)?))).collect();
                items(buffer, unanchored)
            };
            match self.commit(select).await {
                Ok(()) => backoff.reset(),
                Err(error) if error.is_retriable() => {
                    retry_log.report(&error.context("cannot commit where a partition starts"));
                    backoff.wait().await;
                    continue;
                }
                // No later commit would be taken either, and the session hears if the partition is lost.
                Err(error) => tracing::warn!("cannot commit where a partition starts: {error}"),
            }
            self.with(|buffer| {
                for (id, place) in starts {
                    if buffer.slots.get(&id).and_then(unanchored) == Some(place) {
                        buffer.restart(id, |slot| {
                            slot.unanchored = false;
                            slot.anchor = place.offset;
                        });
                    }
                }
            });
        }
    }
}
