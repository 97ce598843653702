//! How far the source's share groups are.

use std::collections::BTreeMap;

use anabranch_api::Result;
use kafka_protocol::ResponseError::{GroupIdNotFound, UnsupportedVersion};
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::{DescribeShareGroupOffsetsRequest, GroupId};

use super::{Source, check};

#[derive(Clone, Copy, Debug)]
pub(crate) struct ShareProgress {
    /// All the records below it are finished. It is -1 if the group has yet to begin in the partition.
    pub(crate) start_offset: i64,
    /// So are all the others.
    pub(crate) is_drained: bool,
}

impl Source {
    /// By topic and partition, for the wanted topics that the group has taken up. A source without share groups has none.
    pub(crate) async fn share_progress(
        &self,
        coordinator: &str,
        group: &str,
        is_wanted: impl Fn(&String) -> bool,
    ) -> Result<BTreeMap<String, BTreeMap<i32, ShareProgress>>> {
        let mut topics = BTreeMap::<_, BTreeMap<_, _>>::new();
        let asked = DescribeShareGroupOffsetsRequestGroup::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_topics(None);
        let request = DescribeShareGroupOffsetsRequest::default().with_groups(vec![asked]);
        let response = match self.call(coordinator, &request).await {
            Err(_) if self.lacks::<DescribeShareGroupOffsetsRequest>(coordinator).await => return Ok(topics),
            response => response?,
        };
        let has_none = [GroupIdNotFound.code(), UnsupportedVersion.code()];
        for described in response.groups.into_iter().filter(|one| !has_none.contains(&one.error_code)) {
            check(described.error_code, "Describe", format_args!("group {group:?}"))?;
            for topic in described.topics {
                let name = topic.topic_name.to_string();
                for partition in topic.partitions.iter().filter(|_| is_wanted(&name)) {
                    check(partition.error_code, "Describe", format_args!("topic {name:?}"))?;
                    let start_offset = partition.start_offset.max(-1);
                    let is_drained = start_offset >= 0 && partition.lag == 0;
                    let progress = ShareProgress { start_offset, is_drained };
                    topics.entry(name.clone()).or_default().insert(partition.partition_index, progress);
                }
            }
        }
        Ok(topics)
    }
}
