//! `lanes.client.ids`: which Kafka clients belong to a group, and so are shown its lanes.

use crate::security::{Operation, Resource, USER_PREFIX};
use crate::{Caller, Image};

#[derive(Clone, Copy, Debug)]
pub struct LaneRule<'a> {
    pub group: &'a str,
    /// Patterns with commas between them. With none, the client ids that Java's consumer gives itself match.
    pub client_ids: &'a str,
    /// Sorted. A static Java member has its instance id in its client id.
    pub instance_ids: &'a [String],
}

impl LaneRule<'_> {
    /// A pattern is for the client id or, if it begins with `User:`, for `PRINCIPAL/CLIENT-ID`.
    pub fn matches(self, principal: &str, client_id: &str) -> bool {
        let mut patterns = self.client_ids.split(',').map(str::trim).filter(|one| !one.is_empty()).peekable();
        if patterns.peek().is_none() {
            return self.java_suffix(client_id).is_some_and(|suffix| {
                let is_number = !suffix.is_empty() && suffix.bytes().all(|byte| byte.is_ascii_digit());
                is_number || self.instance_ids.binary_search_by(|id| id.as_str().cmp(suffix)).is_ok()
            });
        }
        patterns.any(|pattern| match (pattern.starts_with(USER_PREFIX), pattern.rsplit_once('/')) {
            (true, Some((user, client))) => fits(user, principal) && fits(client, client_id),
            (true, None) => fits(pattern, principal),
            (false, _) => fits(pattern, client_id),
        })
    }

    /// Only a caller that may join the group can be one of its clients.
    pub fn admits(self, image: &Image, caller: &Caller) -> bool {
        self.matches(&caller.principal, &caller.client_id)
            && &*caller.client_id != crate::names::MIRROR_CLIENT_ID
            && image.allows(caller, Operation::Read, Resource::Group(self.group))
    }

    /// What follows `consumer-GROUP-`.
    pub fn java_suffix(self, client_id: &str) -> Option<&str> {
        client_id.strip_prefix("consumer-")?.strip_prefix(self.group)?.strip_prefix('-')
    }
}

/// Whether `text` is `pattern`, in which each `*` stands for any characters.
fn fits(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(client_ids: &str, principal: &str, client_id: &str) -> bool {
        LaneRule { group: "billing", client_ids, instance_ids: &["pod-a".to_owned()] }
            .matches(principal, client_id)
    }

    #[test]
    fn by_default_only_javas_own_ids_for_this_group_match() {
        let matches = |client_id| matches("", "User:x", client_id);
        assert!(
            ["consumer-billing-1", "consumer-billing-204", "consumer-billing-pod-a"].into_iter().all(matches)
        );
        let others =
            ["consumer-billing-", "consumer-billing-eu-1", "consumer-billing-1-2", "producer-1", "rdkafka"];
        assert!(!others.into_iter().any(matches));
    }

    #[test]
    fn patterns_replace_the_default() {
        assert!(matches("a, bill*-*z", "User:x", "billing-7z") && matches("a,b", "User:x", "b"));
        assert!(!matches("bill*ling", "User:x", "billing") && !matches("a", "User:x", "consumer-billing-1"));
    }

    #[test]
    fn a_pattern_may_name_a_user() {
        assert!(matches("User:ann", "User:ann", "rdkafka") && matches("User:ann/rd*", "User:ann", "rdkafka"));
        assert!(
            !matches("User:ann", "User:bob", "User:ann") && !matches("User:ann/kgo", "User:ann", "rdkafka")
        );
    }
}
