//! Where a dead letter goes, given where it came from.

use std::collections::HashMap;

use anabranch_client::Topic;
use anabranch_consumer::{Client, ErrorCode, TopicPartition};

use crate::client::failure::{Context, Result};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Way {
    pub(super) origin: TopicPartition,
    pub(super) destination: TopicPartition,
}

/// The partition to write a record to that was read from this one. It is named outright, since the record's
/// producer may have had a partitioner of its own.
fn destination(origin: &Topic, partition: i32) -> TopicPartition {
    match &origin.lanes {
        Some(view) => TopicPartition::new(&view.source, partition / view.lanes_per_partition.max(1)),
        None => TopicPartition::new(&origin.name, partition),
    }
}

/// Describes each origin once.
#[derive(Debug)]
pub(super) struct Destinations {
    client: Client,
    topics: HashMap<String, Option<Topic>>,
}

impl Destinations {
    /// Headers can name any number of topics.
    const MAX_TOPICS: usize = 1024;

    pub(super) fn new(client: Client) -> Self {
        Self { client, topics: HashMap::new() }
    }

    /// `None` if there is no such partition.
    pub(super) async fn find(&mut self, origin: &TopicPartition) -> Result<Option<Way>> {
        let name = origin.topic();
        if !self.topics.contains_key(name) {
            let topic = match self.client.describe_topic(name).await {
                Err(error) if matches!(error.code(), ErrorCode::UnknownTopic | ErrorCode::InvalidTopic) => {
                    None
                }
                described => Some(described.context(format_args!("cannot look up topic '{name}'"))?),
            };
            if self.topics.len() == Self::MAX_TOPICS {
                self.topics.clear();
            }
            self.topics.insert(name.to_owned(), topic);
        }
        let topic =
            self.topics[name].as_ref().filter(|topic| origin.partition() < topic.partitions.len() as i32);
        Ok(topic
            .map(|topic| Way { origin: origin.clone(), destination: destination(topic, origin.partition()) }))
    }
}
