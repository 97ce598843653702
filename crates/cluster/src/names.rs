//! What topics, groups and transactional ids may be called, and which shard each of the last two lives in.

use anabranch_api::{Error, ErrorCode, Result};

/// The internal topic that holds groups and their offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The internal topic that holds transactions.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// The internal topic that holds the audit trail.
pub use anabranch_api::AUDIT_TOPIC;
/// The internal topic that holds the schema registry's state. It is created with the first schema.
pub use anabranch_api::SCHEMAS_TOPIC;

/// Topics with this prefix are never created on first use, or a consumer that starts early would take the name.
pub const LANE_PREFIX: &str = "lanes.";

/// The client id under which a mirror reads its source. It is never shown lanes.
pub const MIRROR_CLIENT_ID: &str = "anabranch-mirror";

/// A group id or transactional id of more bytes is long, and tighter limits apply to it.
pub const LONG_ID_BYTES: usize = 255;

const MAX_TOPIC_BYTES: usize = 249;
/// The longest string in Kafka's protocol.
const MAX_LABEL_BYTES: usize = i16::MAX as usize;

pub fn is_internal_topic(name: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC, AUDIT_TOPIC, SCHEMAS_TOPIC].contains(&name)
}

/// Kafka's rule for topic names.
pub fn check_topic(name: &str) -> Result<()> {
    let legal = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let fault = if name.is_empty() {
        "a topic's name may not be empty".to_owned()
    } else if name.len() > MAX_TOPIC_BYTES {
        format!("a topic's name may have at most {MAX_TOPIC_BYTES} characters, and this has {}", name.len())
    } else if name == "." || name == ".." {
        format!("a topic may not be called {name:?}")
    } else if let Some(c) = name.chars().find(|c| !legal(c)) {
        format!("the topic name {name:?} contains {c:?}; use only a-z, A-Z, 0-9, '.', '_' and '-'")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorCode::InvalidTopic, fault))
}

/// As in Kafka, the group with the empty id can hold offsets. It has no members, and our own API does not write to it.
pub fn check_group(name: &str) -> Result<()> {
    check_label("a group's name", name).map_err(|fault| Error::new(ErrorCode::InvalidGroup, fault))
}

pub fn check_transactional_id(id: &str) -> Result<()> {
    check_label("a transactional id", id).map_err(|fault| Error::new(ErrorCode::InvalidRequest, fault))
}

fn check_label(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() {
        Err(format!("{what} may not be empty"))
    } else if name.len() > MAX_LABEL_BYTES {
        Err(format!("{what} may have at most {MAX_LABEL_BYTES} bytes, and this has {}", name.len()))
    } else if name.chars().any(char::is_control) {
        Err(format!("{what} may hold no control character, and {name:?} does"))
    } else {
        Ok(())
    }
}

/// The partition of an internal topic that holds `name`. Stored data depends on it, so it is fixed for good.
pub fn shard_of(name: &str, shards: usize) -> i32 {
    (anabranch_record::crc32c(name.as_bytes()) as usize % shards.max(1)) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_topic_name_is_refused_with_its_fault() {
        assert!(check_topic("a.B_9-").is_ok() && check_topic(&"a".repeat(249)).is_ok());
        for (name, fault) in
            [("", "empty"), ("..", "called"), ("a/b", "'/'"), ("a\nb", "'\\n'"), ("zoë", "'ë'")]
        {
            assert!(check_topic(name).unwrap_err().message().contains(fault), "{name:?}");
        }
        assert!(check_topic(&"a".repeat(250)).unwrap_err().message().contains("249"));
    }

    #[test]
    fn a_groups_shard_never_changes() {
        // CRC-32C of "123456789" is 0xe3069283.
        assert_eq!(shard_of("123456789", 16), 3);
    }
}
