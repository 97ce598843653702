//! A consumer's settings, and the ways to start one.

use std::fmt;
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::Subscription;
use anabranch_client::OffsetSpec;
use anabranch_client::routing::bounded;

use crate::hooks::BoxedHooks;
use crate::{Client, Consumer, Error, ErrorCode, RebalanceHooks, Result, Seek, TopicPartition};

/// Where to read a partition that has no committed offset, or whose position is no longer stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StartFrom {
    /// Only records that come from now on.
    #[default]
    Latest,
    /// Every record still stored.
    Earliest,
    /// Nowhere: the consumer reports an error, and the partition waits for a seek.
    Fail,
}

/// Which records of transactions a consumer gets. Those written outside a transaction come either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// Those of committed transactions. A partition ends, for now, where its oldest open transaction begins.
    #[default]
    ReadCommitted,
    /// All of them, as soon as they are stored.
    ReadUncommitted,
}

impl Isolation {
    /// Where a partition ends.
    pub(crate) fn end(self) -> OffsetSpec {
        match self {
            Self::ReadCommitted => OffsetSpec::Stable,
            Self::ReadUncommitted => OffsetSpec::Latest,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) isolation: Isolation,
    pub(crate) group: Option<String>,
    pub(crate) instance_id: String,
    pub(crate) rack: String,
    pub(crate) start_from: StartFrom,
    pub(crate) auto_commit: bool,
    pub(crate) commit_starting_positions: bool,
    pub(crate) auto_commit_interval: Duration,
    pub(crate) session_timeout: Duration,
    pub(crate) progress_timeout: Duration,
    pub(crate) prefetch_bytes: usize,
    pub(crate) stop_at_end: bool,
}

impl Settings {
    /// Whether a start at the end is committed before anything is read from it.
    pub(crate) fn anchors_starts(&self) -> bool {
        self.group.is_some() && (self.auto_commit || self.commit_starting_positions)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            isolation: Isolation::ReadCommitted,
            group: None,
            instance_id: String::new(),
            rack: String::new(),
            start_from: StartFrom::Latest,
            auto_commit: true,
            commit_starting_positions: false,
            auto_commit_interval: Duration::from_secs(1),
            session_timeout: Duration::from_secs(10),
            progress_timeout: Duration::from_secs(300),
            prefetch_bytes: 4 << 20,
            stop_at_end: false,
        }
    }
}

/// Settings for a [`Consumer`]. Start from [`Consumer::builder`].
#[must_use]
pub struct ConsumerBuilder {
    pub(crate) client: Client,
    pub(crate) settings: Settings,
    pub(crate) hooks: Option<Box<dyn BoxedHooks>>,
}

impl ConsumerBuilder {
    /// The group to join with `subscribe`, or whose offsets to use with `assign`.
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.settings.group = Some(group.into());
        self
    }

    /// Makes this a static member. It keeps its partitions while it is away, for up to its session timeout,
    /// and the next consumer with this id takes them over without a rebalance.
    pub fn instance_id(mut self, instance_id: impl Into<String>) -> Self {
        self.settings.instance_id = instance_id.into();
        self
    }

    /// The rack or zone that this consumer runs in, as the brokers' `--rack` names it. It is Kafka's `client.rack`.
    /// The consumer then reads from the replicas in that rack, and from a leader only where none is keeping up.
    pub fn rack(mut self, rack: impl Into<String>) -> Self {
        self.settings.rack = rack.into();
        self
    }

    /// The default is [`StartFrom::Latest`]. A partition that came to exist after the group subscribed is
    /// always read from its start.
    pub fn start_from(mut self, start_from: StartFrom) -> Self {
        self.settings.start_from = start_from;
        self
    }

    /// The default is [`Isolation::ReadCommitted`].
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.settings.isolation = isolation;
        self
    }

    /// Whether [finished](crate#what-counts-as-finished) records are committed at intervals, before a partition
    /// is given up, and on closing. It is on by default, and does nothing without a group.
    pub fn auto_commit(mut self, auto_commit: bool) -> Self {
        self.settings.auto_commit = auto_commit;
        self
    }

    /// With manual commits, still commits where a partition with no committed offset starts, so that its next
    /// owner does not choose a later start. For a group's lanes that is always done.
    pub fn commit_starting_positions(mut self, commit: bool) -> Self {
        self.settings.commit_starting_positions = commit;
        self
    }

    /// The default is 1 second.
    pub fn auto_commit_interval(mut self, interval: Duration) -> Self {
        self.settings.auto_commit_interval = bounded(interval).max(Duration::from_millis(1));
        self
    }

    /// How long the group waits for a member that has gone silent. The default is 10 seconds.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.settings.session_timeout = bounded(timeout).max(Duration::from_millis(1));
        self
    }

    /// How long the application may go without asking for records, while there is work to do, before the group
    /// takes its partitions away. Under [`Consumer::run`] it is how long one call of the handler may take. The
    /// default is 5 minutes.
    pub fn progress_timeout(mut self, timeout: Duration) -> Self {
        self.settings.progress_timeout = bounded(timeout).max(Duration::from_millis(1));
        self
    }

    /// How much is read ahead from each broker. The default is 4 MiB. A larger batch still gets through.
    pub fn prefetch_bytes(mut self, bytes: usize) -> Self {
        self.settings.prefetch_bytes = bytes.clamp(1, 1 << 30);
        self
    }

    /// Reads each partition only up to where it ended when reading began, and then ends the stream.
    pub fn stop_at_end(mut self, stop: bool) -> Self {
        self.settings.stop_at_end = stop;
        self
    }

    /// What to do when a group member's partitions change.
    pub fn hooks(mut self, hooks: impl RebalanceHooks) -> Self {
        self.hooks = Some(Box::new(hooks));
        self
    }

    /// Joins the group, which shares the partitions of `topics` among its members. They need not exist yet.
    ///
    /// It returns once the member is in the group and knows where it starts in the partitions that it has so far.
    pub async fn subscribe(self, topics: impl IntoIterator<Item = impl Into<String>>) -> Result<Consumer> {
        self.join(message!(Subscription { topics: topics.into_iter().map(Into::into).collect() })).await
    }

    /// As [`subscribe`](Self::subscribe), for every topic whose whole name matches a regular expression, now or later.
    pub async fn subscribe_pattern(self, pattern: impl Into<String>) -> Result<Consumer> {
        self.join(message!(Subscription { pattern: pattern.into() })).await
    }

    /// Joins the group with topics and a pattern at once.
    #[doc(hidden)]
    pub async fn join(self, subscription: Subscription) -> Result<Consumer> {
        let invalid = |message| Err(Error::new(ErrorCode::InvalidRequest, message));
        if self.settings.group.is_none() {
            return invalid("subscribing needs a group; to read without one, assign partitions");
        }
        if subscription.topics.is_empty() && subscription.pattern.is_empty() {
            return invalid("a subscription needs at least one topic, or a pattern");
        }
        Consumer::join(self, subscription).await
    }

    /// Reads these partitions without joining a group. With a group set, it starts from that group's offsets
    /// and commits to it, which needs the group to have no members.
    pub async fn assign(self, partitions: impl IntoIterator<Item = TopicPartition>) -> Result<Consumer> {
        Consumer::assign(self, partitions.into_iter().map(|partition| (partition, None)).collect()).await
    }

    /// As [`assign`](Self::assign), from the places given.
    pub async fn assign_at(
        self,
        partitions: impl IntoIterator<Item = (TopicPartition, Seek)>,
    ) -> Result<Consumer> {
        Consumer::assign(
            self,
            partitions.into_iter().map(|(partition, seek)| (partition, Some(seek))).collect(),
        )
        .await
    }

    /// As [`assign`](Self::assign), for every partition that `topic` has now.
    pub async fn assign_topic(self, topic: &str) -> Result<Consumer> {
        let partitions = self.client.route(topic, false).await?.leaders.len() as i32;
        let partitions: Vec<_> =
            (0..partitions).map(|partition| TopicPartition::new(topic, partition)).collect();
        self.assign(partitions).await
    }
}

impl fmt::Debug for ConsumerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsumerBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
