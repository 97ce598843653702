//! Keeps the names of topics that a caller may not describe out of texts that other services wrote.

use anabranch_api::{Error, ErrorCode, v1};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image};

use super::Gateway;

const HIDDEN: &str = "(hidden)";

pub(crate) fn may_describe(image: &Image, caller: &Caller, topic: &str) -> bool {
    image.allows(caller, Operation::Describe, Resource::Topic(topic))
}

/// What a caller is told of a topic's lanes. The source has no name for one who may not describe it.
pub(super) fn visible_lanes(image: &Image, caller: &Caller, topic: &Topic) -> Option<v1::LaneView> {
    let mut view = image.describe_lanes(topic)?;
    if !may_describe(image, caller, &view.source) {
        view.source.clear();
    }
    Some(view)
}

/// The refusal for a topic that the caller did not name, and so may not know by name.
pub(crate) fn refusal_without_name(
    caller: &Caller,
    operation: Operation,
    topic: impl std::fmt::Display,
) -> Error {
    let message = format!("{} lacks {operation:?} on {topic}; see `anabranch acls`", caller.principal);
    Error::new(ErrorCode::TopicNotAuthorized, message)
}

impl Gateway {
    /// An error about a topic may name its source or its lane topics. This takes out those that are hidden.
    pub(super) fn hide_relatives(&self, caller: &Caller, topic: &str, error: Error) -> Error {
        let image = self.broker.image();
        let Some(topic) = image.topic(topic) else { return error };
        let lanes = image.lanes_of(topic.id).map(|lanes| &**lanes);
        let relatives = lanes.chain(topic.view.map(|_| image.source_of(topic)));
        relatives
            .filter(|relative| !may_describe(&image, caller, &relative.name))
            .fold(error, |error, hidden| {
                Error::new(error.code(), without_name(error.message(), &hidden.name))
            })
    }

    /// Takes out of an error every topic that is hidden.
    pub(super) fn hide_topics(&self, caller: &Caller, error: Error) -> Error {
        Error::new(error.code(), self.hide_topics_in(caller, error.message()))
    }

    pub(super) fn hide_topics_in(&self, caller: &Caller, message: &str) -> String {
        let image = self.broker.image();
        let named = image.topic_ids.keys().filter(|topic| message.contains(topic.as_str()));
        let hidden = named.filter(|topic| !may_describe(&image, caller, topic));
        hidden.fold(message.to_owned(), |text, topic| without_name(&text, topic))
    }

    /// As [`hide_relatives`](Self::hide_relatives), for the error of one partition in a response.
    pub(super) fn hide_relatives_in(&self, caller: &Caller, topic: &str, error: &mut Option<v1::Error>) {
        *error = error.take().map(|error| self.hide_relatives(caller, topic, error.into()).into());
    }

    /// Drops the hidden topics from a member's subscription. If the member reads any, its pattern may spell one out.
    pub(super) fn hide_in_subscription(
        &self,
        caller: &Caller,
        subscription: &mut Option<v1::Subscription>,
        reads_hidden: bool,
    ) {
        let Some(subscription) = subscription else { return };
        self.keep_visible(caller, &mut subscription.topics, |name| name);
        if reads_hidden && !subscription.pattern.is_empty() {
            subscription.pattern = HIDDEN.to_owned();
        }
    }

    /// The cause of a group's last rebalance, as the caller may see it. Coordinators store it as text.
    pub(super) fn visible_cause(&self, caller: &Caller, cause: &str) -> String {
        let image = self.broker.image();
        if let Some((topic, event)) = cause.strip_prefix("topic ").and_then(|rest| rest.split_once(' ')) {
            return if may_describe(&image, caller, topic) {
                cause.to_owned()
            } else {
                format!("a topic {event}")
            };
        }
        // What follows a colon is a classic member's own reason, which may name any topic.
        let may_describe_all = || {
            caller.is_unchecked()
                || image
                    .topics
                    .values()
                    .all(|topic| topic.is_guarded() || may_describe(&image, caller, &topic.name))
        };
        match cause.split_once(": ") {
            Some((event, _)) if !may_describe_all() => event.to_owned(),
            _ => cause.to_owned(),
        }
    }
}

/// Replaces a topic's name where it stands alone, or with a partition's index after it.
fn without_name(message: &str, name: &str) -> String {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let is_index = |rest: &str| rest.strip_prefix('-').is_some_and(|index| index.parse::<u32>().is_ok());
    let mut shown = String::new();
    for piece in message.split_inclusive(|c| !is_in_name(c)) {
        let word = piece.trim_end_matches(|c| !is_in_name(c));
        if word.strip_prefix(name).is_some_and(|rest| rest.is_empty() || is_index(rest)) {
            shown.push_str(HIDDEN);
            shown.push_str(&piece[name.len()..]);
        } else {
            shown.push_str(piece);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_taken_out_only_where_it_is_whole() {
        let message = r#""lanes.pay" shows "pay", and pay-3 has no leader, unlike pay-eu and payroll"#;
        let shown =
            r#""lanes.pay" shows "(hidden)", and (hidden)-3 has no leader, unlike pay-eu and payroll"#;
        assert_eq!(without_name(message, "pay"), shown);
    }
}
