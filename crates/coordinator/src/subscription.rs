//! What a member asks to read, and which topics that stands for.

use std::collections::BTreeSet;

use anabranch_api::{Error, ErrorCode, Result, TopicId, v1};
use anabranch_cluster::image::Topic;
use anabranch_cluster::pattern::Pattern;
use anabranch_cluster::{Image, names};

use crate::assignor::Assignor;
use crate::limits::{MAX_PATTERN_BYTES, MAX_SUBSCRIBED_TOPICS, check_id, invalid};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subscription {
    /// Sorted, with no repeats.
    pub(crate) topics: Vec<String>,
    pub(crate) pattern: String,
    /// Whether the pattern may match internal topics, as a KIP-848 member's does in Kafka. False with no pattern.
    pub(crate) matches_internal: bool,
    /// The member's vote for how the group is to share its topics.
    pub(crate) assignor: Option<Assignor>,
}

impl Subscription {
    pub(crate) fn checked(asked: v1::Subscription) -> Result<Self> {
        let v1::Subscription { mut topics, pattern } = asked;
        if topics.len() > MAX_SUBSCRIBED_TOPICS {
            return Err(invalid(format!(
                "a subscription may name at most {MAX_SUBSCRIBED_TOPICS} topics, and this names {}; use a pattern",
                topics.len()
            )));
        }
        topics.iter().try_for_each(|topic| names::check_topic(topic))?;
        topics.sort_unstable();
        topics.dedup();
        check_id("a pattern", &pattern, MAX_PATTERN_BYTES)
            .map_err(|error| Error::new(ErrorCode::InvalidPattern, error.message()))?;
        compile(&pattern)?;
        Ok(Self { topics, pattern, matches_internal: false, assignor: None })
    }
}

/// `None` for the empty pattern, which matches nothing.
fn compile(pattern: &str) -> Result<Option<Pattern>> {
    (!pattern.is_empty()).then(|| Pattern::for_topics(pattern)).transpose()
}

/// The existing topics that a subscription stands for.
#[derive(Debug)]
pub(crate) struct Matches {
    regex: Option<Pattern>,
    pub(crate) topics: BTreeSet<TopicId>,
}

impl Matches {
    pub(crate) fn find(subscription: &Subscription, image: &Image) -> Self {
        // The pattern compiled when it was checked.
        let mut matches =
            Self { regex: compile(&subscription.pattern).ok().flatten(), topics: BTreeSet::new() };
        matches.topics.extend(subscription.topics.iter().filter_map(|name| image.topic_ids.get(name)));
        if matches.regex.is_some() {
            image.topics.values().for_each(|topic| _ = matches.offer(subscription, topic));
        }
        matches
    }

    /// Takes in `topic` if the subscription stands for it, and says whether it does.
    pub(crate) fn offer(&mut self, subscription: &Subscription, topic: &Topic) -> bool {
        // A pattern that matched a lane topic as well as its source would read everything twice.
        let is_eligible =
            topic.view.is_none() && !topic.is_guarded() && (!topic.internal || subscription.matches_internal);
        let wanted = subscription.topics.binary_search(&topic.name).is_ok()
            || is_eligible && self.regex.as_ref().is_some_and(|regex| regex.matches(&topic.name));
        if wanted {
            self.topics.insert(topic.id);
        }
        wanted
    }
}
