//! Ends a mirrored log for its promotion.

use anabranch_api::Result;
use anabranch_api::internal::MirrorPhase;
use anabranch_cluster::PartitionId;
use anabranch_record::{Batch, Marker, Offset};

use super::{NO_COORDINATOR, OpenTransaction};
use crate::Replicas;
use crate::partition::Partition;
use crate::read::{aborted_from, batch_at};

/// It is read from the log, since an earlier leader may have written the markers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sealed {
    /// Where the source's batches end, and our markers begin.
    pub(super) copied_end: Offset,
    /// Where the first transaction that those abort begins.
    pub(super) aborted_from: Option<Offset>,
}

impl Replicas {
    /// Aborts the open transactions of a partition that is being promoted. It waits for the disk.
    pub fn seal_mirrored(&self, id: PartitionId) -> Result<()> {
        let partition = self.partition(id)?;
        let _same_role = partition.changing.lock();
        let leading = partition.serving()?;
        if leading.config.mirrored().is_none_or(|link| link.phase() != MirrorPhase::Sealing) {
            return Ok(());
        }
        self.check_takes_appends(&partition, &leading)?;
        let end = partition.log.log_end_offset();
        let now_ms = self.clock.now_ms();
        let open = OpenTransaction::all_in(&partition.log).into_iter().zip(0..);
        let markers: Vec<_> =
            open.map(|(open, place)| open.abort_marker(end + place, leading.epoch, now_ms)).collect();
        self.make_room();
        self.append_mirrored(&partition, &markers)?;

        let sealed = Sealed::read(&partition)?;
        let mut view = partition.source.lock();
        view.begin(&partition, &leading, now_ms);
        view.sealed = Some(sealed);
        Ok(())
    }
}

impl Sealed {
    fn read(partition: &Partition) -> Result<Self> {
        // A marker that was put in a gap has no timestamp.
        let is_of_sealing = |batch: Batch<'_>| {
            let marker = Marker::parse(batch.header(), batch.body());
            batch.header().max_timestamp >= 0
                && marker.is_some_and(|one| one.coordinator_epoch == NO_COORDINATOR)
        };
        let end = partition.log.log_end_offset();
        let mut copied_end = end;
        while Batch::parse(&batch_at(partition, copied_end - 1)?).is_ok_and(is_of_sealing) {
            copied_end = copied_end - 1;
        }
        Ok(Self { copied_end, aborted_from: aborted_from(partition, copied_end..end)? })
    }
}
