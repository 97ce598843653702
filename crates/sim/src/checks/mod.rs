//! The guarantees. Each check panics, with a message that names the one that was broken.

mod commits;
mod leaders;
mod logs;
mod reads;
mod switches;
mod transactions;

use anabranch_cluster::image::Topic;
use anabranch_cluster::names;

pub(crate) use self::commits::{Commits, Step};
pub(crate) use self::leaders::Leaders;
pub(crate) use self::logs::{Logs, read_all};
pub(crate) use self::reads::Selection;
pub(crate) use self::switches::Switches;
pub(crate) use self::transactions::{Completion, Serial, Transactions};

#[derive(Debug, Default)]
pub(crate) struct Checks {
    pub(crate) logs: Logs,
    pub(crate) leaders: Leaders,
    pub(crate) commits: Commits,
    /// Present in a run whose group switches widths. It then checks the commits.
    pub(crate) switches: Option<Switches>,
    pub(crate) transactions: Transactions,
}

/// Whether anything may be written to a partition. Of each internal topic, only one shard is.
pub(crate) fn is_used(topic: &Topic, index: i32) -> bool {
    let name =
        if topic.name == names::OFFSETS_TOPIC { crate::member::GROUP } else { crate::transactor::IDS[0] };
    !topic.internal || index == names::shard_of(name, topic.partitions.len())
}
