//! What a partition's leader stores of a share group's progress. `share.proto` has the contract.

use anabranch_api::internal::{
    LoadShareStateRequest, LoadShareStateResponse, StoredShareState, WriteShareStateRequest,
};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use bytes::Bytes;

use crate::limits::{MAX_SHARE_WRITE_BYTES, check_room_for_offset, invalid};
use crate::model::Time;
use crate::shard::{Edit, Shard};
use crate::store::ShareChange;

/// More than a chunk's record takes besides the chunk and the group's id.
const CHUNK_OVERHEAD_BYTES: usize = 96;

impl Shard {
    /// Makes the caller the only writer of a partition's state, and returns that state.
    pub fn load_share_state(
        &mut self,
        request: &LoadShareStateRequest,
        now: Time,
    ) -> Result<LoadShareStateResponse> {
        let partition = PartitionId::try_from(request.partition.clone())?;
        if request.writer_id == 0 {
            return Err(invalid("a writer id may not be 0"));
        }
        self.edit(&request.group, now, |edit| edit.load_share_state(partition, request))
    }

    /// It runs for every fetch of a share group, so it touches nothing but the one partition.
    pub fn write_share_state(&mut self, request: WriteShareStateRequest, now: Time) -> Result<()> {
        let WriteShareStateRequest { group, partition, writer_id, sequence, summary, chunks } = request;
        let partition = PartitionId::try_from(partition)?;
        let summary = summary.ok_or_else(|| invalid("a write of a share group's state needs a summary"))?;
        let chunk_bytes: usize =
            chunks.values().map(|chunk| chunk.len() + group.len() + CHUNK_OVERHEAD_BYTES).sum();
        if chunk_bytes + summary.dead_letter_error.len() > MAX_SHARE_WRITE_BYTES {
            let limit = MAX_SHARE_WRITE_BYTES >> 20;
            return Err(invalid(format!("one write of a share group's state may take at most {limit} MiB")));
        }
        self.edit(&group, now, |edit| {
            let stored = edit.group.share.states.get(&partition);
            let stored = stored.filter(|stored| stored.writer_id == writer_id && writer_id != 0);
            let stored =
                stored.ok_or_else(|| edit.writer_fenced("has been loaded, reset or deleted since"))?;
            if sequence <= stored.sequence {
                // The success still tells the leader that it is the writer, which a replaced coordinator cannot know.
                edit.context.needs_probe = true;
                return Ok(());
            }
            let leader_epoch = stored.leader_epoch;
            let state = StoredShareState { summary: Some(summary), writer_id, leader_epoch, sequence };
            edit.write_share(ShareChange::State(partition, Some(state)));
            for (index, chunk) in chunks {
                // A copy, since the chunk is a slice that would keep its whole request in memory.
                let chunk = (!chunk.is_empty()).then(|| Bytes::copy_from_slice(&chunk));
                edit.write_share(ShareChange::Chunk(partition, index, chunk));
            }
            Ok(())
        })
    }
}

impl Edit<'_> {
    fn load_share_state(
        &mut self,
        partition: PartitionId,
        request: &LoadShareStateRequest,
    ) -> Result<LoadShareStateResponse> {
        self.require_share_group()?;
        let topic = self.context.image.topics.get(&partition.topic);
        // The leader may hear of a new partition before the coordinator does.
        let placed = topic.and_then(|topic| topic.partition(partition.index).ok()).ok_or_else(|| {
            Error::new(ErrorCode::CoordinatorLoading, "the coordinator does not know the partition")
        })?;
        let stored_epoch = self.group.share.states.get(&partition).map_or(0, |state| state.leader_epoch);
        let latest_epoch = placed.leader_epoch.max(stored_epoch);
        let leader_epoch = request.leader_epoch;
        if leader_epoch < latest_epoch {
            return Err(
                self.writer_fenced(&format!("belongs to leader epoch {latest_epoch}, not {leader_epoch}"))
            );
        }
        self.check_room_for_share_state(partition)?;
        self.own_if_mirrored(partition.topic);

        let summary = self.group.share.summary(partition);
        let state = StoredShareState {
            summary: summary.clone(),
            writer_id: request.writer_id,
            leader_epoch,
            sequence: 0,
        };
        self.put_share_state(partition, state);
        let chunks = self.group.share.chunks_of(partition).map(|(index, chunk)| (index, chunk.clone()));
        Ok(LoadShareStateResponse { summary, chunks: chunks.collect() })
    }

    pub(super) fn check_room_for_share_state(&self, partition: PartitionId) -> Result<()> {
        let states = &self.group.share.states;
        if states.contains_key(&partition) { Ok(()) } else { check_room_for_offset(self.name, states.len()) }
    }

    fn writer_fenced(&self, why: &str) -> Error {
        Error::new(
            ErrorCode::WriterFenced,
            format!("the state of group {:?} in this partition {why}", self.name),
        )
    }
}
