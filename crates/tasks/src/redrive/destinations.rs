//! The topics that dead letters go back to.

use std::collections::HashMap;
use std::sync::Arc;

use anabranch_client::ConfigScope;
use anabranch_client::routing::Route;
use anabranch_consumer::{Client, ErrorCode, Result, TopicPartition};

#[derive(Clone, Debug)]
pub(super) struct Destination {
    pub(super) route: Arc<Route>,
    /// How old a record may be and still stay for a fair while.
    max_age_ms: i64,
}

impl Destination {
    /// A record keeps its timestamp, unless the topic would then refuse it or soon delete it.
    pub(super) fn timestamp_for(&self, original_ms: i64) -> i64 {
        let now_ms = jiff::Timestamp::now().as_millisecond();
        if now_ms.saturating_sub(original_ms) > self.max_age_ms { now_ms } else { original_ms }
    }
}

/// Describes each topic once.
#[derive(Debug)]
pub(super) struct Destinations {
    client: Client,
    topics: HashMap<String, Option<Destination>>,
}

impl Destinations {
    /// Headers can name any number of topics.
    const MAX_TOPICS: usize = 1024;

    pub(super) fn new(client: Client) -> Self {
        Self { client, topics: HashMap::new() }
    }

    /// `None` if there is no such partition.
    pub(super) async fn find(&mut self, origin: &TopicPartition) -> Result<Option<Destination>> {
        let name = origin.topic();
        if !self.topics.contains_key(name) {
            let topic = match self.describe(name).await {
                Err(error) if matches!(error.code(), ErrorCode::UnknownTopic | ErrorCode::InvalidTopic) => {
                    None
                }
                described => Some(
                    described
                        .map_err(|error| error.context(format_args!("cannot look up topic '{name}'")))?,
                ),
            };
            if self.topics.len() == Self::MAX_TOPICS {
                self.topics.clear();
            }
            self.topics.insert(name.to_owned(), topic);
        }
        Ok(self.topics[name].clone().filter(|topic| origin.partition() < topic.route.leaders.len() as i32))
    }

    async fn describe(&self, name: &str) -> Result<Destination> {
        let route = Arc::new(self.client.route(name, false).await?);
        let configs = self.client.describe_configs(ConfigScope::Topic(name.to_owned())).await?;
        let value =
            |name| configs.iter().find(|entry| entry.name == name).map_or("", |entry| entry.value.trim());
        let limit = |name| value(name).parse::<i64>().ok().filter(|ms| *ms >= 0);
        let retention_ms = limit("retention.ms").filter(|_| value("cleanup.policy").contains("delete"));
        let limits = retention_ms.into_iter().chain(limit("message.timestamp.before.max.ms"));
        Ok(Destination { route, max_age_ms: limits.min().unwrap_or(i64::MAX) / 2 })
    }
}
