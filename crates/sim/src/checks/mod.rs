//! The guarantees. Each check panics, with a message that names the one that was broken.

mod commits;
mod logs;

use anabranch_service::image::Topic;
use anabranch_service::names;

pub(crate) use self::commits::{Commits, Step};
pub(crate) use self::logs::{Logs, read_all};

/// Whether anything is written to a partition. Of the internal topics, only the group's shard is.
pub(crate) fn is_used(topic: &Topic, index: i32) -> bool {
    !topic.internal
        || topic.name == names::OFFSETS_TOPIC
            && index == names::shard_of(crate::member::GROUP, topic.partitions.len())
}
