//! Where a share group of the source's goes on here. `groups` carries these offsets as it does commits.

use anabranch_api::Result;
use anabranch_api::v1::CommittedOffset;
use anabranch_cluster::{Image, PartitionId};

use crate::Link;
use crate::progress::Progress;
use crate::source::groups::Commits;

impl Link {
    /// One for each partition of the wanted topics that the group has taken up. `progress` must be from before this call.
    pub(crate) async fn start_offsets(
        &self,
        image: &Image,
        progress: &Progress,
        coordinator: &str,
        group: &str,
        is_wanted: impl Fn(&String) -> bool,
    ) -> Result<Commits> {
        let mut commits = Commits::default();
        for (name, at_source) in self.source.share_progress(coordinator, group, is_wanted).await? {
            let topic = image.require_topic(&name)?;
            for (partition, _) in topic.indexed() {
                let copied = progress.partitions.get(&PartitionId::new(topic.id, partition));
                let copied_end =
                    copied.filter(|copied| copied.verified).map_or(0, |copied| copied.high_watermark);
                let offset = match at_source.get(&partition) {
                    // It was added while the group had no members, and Kafka would deliver all of it.
                    None => 0,
                    // Kafka's start offset trails the last acknowledgement.
                    Some(theirs) if theirs.is_drained => theirs.start_offset.max(copied_end),
                    Some(theirs) => theirs.start_offset,
                };
                let start =
                    CommittedOffset { topic: name.clone(), partition, offset, ..CommittedOffset::default() };
                commits.offsets.push(start);
            }
        }
        Ok(commits)
    }
}
