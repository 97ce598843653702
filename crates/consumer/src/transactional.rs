//! A consumer's part in consume-transform-produce: its offsets for a transaction, and going back after an abort.

use std::collections::HashMap;

use anabranch_api::message;
use anabranch_api::v1::CommitOffsetsRequest;
use anabranch_client::Selection;

use crate::buffer::{Place, Position, Slot};
use crate::committer::committed_offset;
use crate::{Consumer, Error, ErrorCode, GroupOffsets, Result, TopicPartition};

impl Slot {
    /// Whether its offset belongs in a transaction. One that is being revoked is still ours while it is held.
    pub(crate) fn is_due(&self) -> bool {
        self.unaccounted || self.held || self.first_taken.is_some() && !self.suspended
    }
}

impl Consumer {
    /// The offsets after every record handed out so far, to be added to the transaction that holds what was made of
    /// those records. It needs a group, with [automatic commits](crate::ConsumerBuilder::auto_commit) off.
    ///
    /// End the transaction before asking for more records, since that lets a rebalance take partitions away. If one
    /// has gone with records that no transaction accounted for, this fails with [`ErrorCode::PartitionNotOwned`]
    /// until the next [`rewind`](Self::rewind): abort, and the partition's new owner handles them.
    pub fn offsets(&mut self) -> Result<GroupOffsets> {
        let group = self.transactional_group()?;
        self.0.with(|buffer| {
            buffer.must_rewind.clone().map_or(Ok(()), Err)?;
            let offsets = buffer.slots.values_mut().filter(|slot| slot.is_due()).filter_map(|slot| {
                slot.unaccounted = false;
                Some(committed_offset(slot, slot.place()?))
            });
            let offsets = offsets.collect();
            let identity = buffer.identity.clone();
            let member_id = identity.member_id;
            let member_epoch = identity.member_epoch;
            Ok(GroupOffsets(message!(CommitOffsetsRequest { group, member_id, member_epoch, offsets })))
        })
    }

    /// Goes back to the group's committed offsets, so that the records of an aborted transaction come again. It goes
    /// no further back than the first record since a seek or reset. After a seek backwards, commit the new position
    /// first: the group's offset counts here, as it would after a crash.
    ///
    /// It waits for open transactions that have offsets for its partitions. If it fails, call it again.
    pub async fn rewind(&mut self) -> Result<()> {
        let group = self.transactional_group()?;
        let read: Vec<_> = self.0.with(|buffer| {
            buffer.must_rewind =
                Some(Error::new(ErrorCode::PartitionNotOwned, "the last rewind did not finish"));
            let read = buffer.slots.values().filter(|slot| !slot.lost);
            read.filter_map(|slot| Some((slot.id, slot.partition.clone(), slot.first_taken?))).collect()
        });
        let selections = read.iter().map(|(_, one, _)| Selection::partition(one.topic(), one.partition()));
        let committed = self.0.client.stable_offsets(&group, Vec::from_iter(selections)).await?;
        let committed: HashMap<_, _> = committed
            .iter()
            .map(|one| (TopicPartition::new(&one.topic, one.partition), one.offset))
            .collect();
        self.0.with(|buffer| {
            for (id, partition, first_taken) in read {
                let place =
                    Place::new(committed.get(&partition).map_or(first_taken, |at| first_taken.max(*at)));
                buffer.restart(id, |slot| slot.position = Position::At(place));
            }
            buffer.slots.values_mut().for_each(|slot| slot.unaccounted = false);
            buffer.finish();
            buffer.must_rewind = None;
        });
        Ok(())
    }

    fn transactional_group(&self) -> Result<String> {
        let settings = &self.0.settings;
        settings.group.clone().filter(|_| !settings.auto_commit).ok_or_else(|| {
            let message =
                "a consumer whose offsets go into transactions needs a group, and auto_commit(false)";
            Error::new(ErrorCode::InvalidRequest, message)
        })
    }
}
