//! Waits for the leaders that a preferred election has asked to hand over.

use std::time::Duration;

use anabranch_api::{Error, ErrorCode, NodeId, Result, v1};
use anabranch_cluster::Image;
use anabranch_cluster::image::Partition;
use tokio::time::timeout;

use super::Gateway;

const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);

fn find<'a>(image: &'a Image, changed: &v1::ChangedPartition) -> Option<&'a Partition> {
    image.topic(&changed.topic)?.partition(changed.partition).ok()
}

fn is_pending(partition: &Partition) -> bool {
    partition.successor.is_some()
}

impl Gateway {
    /// Returns the election's changes with their new leaders. A partition whose leader has stayed is refused.
    pub(super) async fn await_handovers(&self, mut changes: v1::PartitionChanges) -> v1::PartitionChanges {
        let lists_all = changes.changed.len() == changes.changed_count as usize;
        let are_done = |image: &Image| {
            if lists_all {
                !changes.changed.iter().filter_map(|changed| find(image, changed)).any(is_pending)
            } else {
                !image.topics.values().flat_map(|topic| topic.partitions.iter()).any(is_pending)
            }
        };
        let _ = timeout(HANDOVER_TIMEOUT, self.broker.image_where(are_done)).await;

        let image = self.broker.image();
        for mut changed in std::mem::take(&mut changes.changed) {
            match check_outcome(find(&image, &changed)) {
                Ok(leader) => {
                    changed.leader = Some(leader.0);
                    changes.changed.push(changed);
                }
                Err(error) => {
                    let v1::ChangedPartition { topic, partition, .. } = changed;
                    let error = Some(error.into());
                    changes.refused.push(v1::RefusedPartition { topic, partition: Some(partition), error });
                    changes.changed_count -= 1;
                    changes.refused_count += 1;
                }
            }
        }
        changes
    }
}

/// The preferred replica, if it leads now.
fn check_outcome(partition: Option<&Partition>) -> Result<NodeId> {
    let partition = partition.ok_or_else(|| Error::new(ErrorCode::UnknownTopic, "it has been deleted"))?;
    let preferred = partition.replicas[0];
    if partition.leader == Some(preferred) {
        Ok(preferred)
    } else if is_pending(partition) {
        let message = format!("its leader has yet to hand over to broker {preferred}, and keeps trying");
        Err(Error::new(ErrorCode::TimedOut, message))
    } else {
        let message = format!("its preferred replica, on broker {preferred}, could not take over");
        Err(Error::new(ErrorCode::NoCandidate, message))
    }
}
