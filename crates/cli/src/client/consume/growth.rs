//! Keeps a consumer that is in no group reading all that it was asked for, as topics grow and are created.

use std::time::Duration;

use anabranch_client::TopicId;
use anabranch_consumer::{Client, Handle, TopicPartition};

use crate::client::failure::Result;
use crate::client::pattern::Pattern;

const INTERVAL: Duration = Duration::from_secs(2);

/// What `--topic` or `--include` asks for.
pub(super) enum Source {
    Topic(String),
    Pattern(Pattern),
}

impl Source {
    /// The partitions that it stands for now, each with its topic's id.
    pub(super) async fn partitions(&self, client: &Client) -> Result<Vec<(TopicPartition, TopicId)>> {
        let mut partitions = Vec::new();
        let mut add = |name: &str, id: TopicId, count: i32| {
            partitions.extend((0..count).map(|index| (TopicPartition::new(name, index), id)));
        };
        match self {
            Self::Topic(name) => {
                let topic = client.describe_topic(name).await?;
                add(name, TopicId::try_from(&topic.id)?, topic.partitions.len() as i32);
            }
            Self::Pattern(pattern) => {
                for topic in client.list_topics().await? {
                    if topic.lanes.is_none() && pattern.matches(&topic.name) {
                        add(&topic.name, TopicId::try_from(&topic.id)?, topic.partitions);
                    }
                }
            }
        }
        Ok(partitions)
    }

    /// Runs for good. A new partition is read from its start, so one that is found late loses nothing.
    pub(super) async fn follow(self, client: Client, consumer: Handle) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            // The consumer itself reports a cluster that is down, and a topic that is gone.
            for (partition, topic_id) in self.partitions(&client).await.unwrap_or_default() {
                consumer.assign_from_start(partition, topic_id);
            }
        }
    }
}
