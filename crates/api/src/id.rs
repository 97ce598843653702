//! Ids of topics and nodes.

use std::fmt;

use bytes::Bytes;

use crate::{Error, ErrorCode};

/// A topic's identity. A topic that is deleted and created again has a new one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub [u8; 16]);

impl TopicId {
    /// The form that protobuf messages carry.
    pub fn to_bytes(self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }
}

impl TryFrom<&Bytes> for TopicId {
    type Error = Error;

    fn try_from(bytes: &Bytes) -> Result<Self, Error> {
        bytes.as_ref().try_into().map(Self).map_err(|_| {
            Error::new(ErrorCode::InvalidRequest, format!("a topic id has 16 bytes, not {}", bytes.len()))
        })
    }
}

/// URL-safe base64, as Kafka's tools print it.
impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        base64::display::Base64Display::new(&self.0, &base64::engine::general_purpose::URL_SAFE_NO_PAD).fmt(f)
    }
}

impl fmt::Debug for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TopicId({self})")
    }
}

/// The id of a broker, coordinator or metadata node. Each kind has its own range of ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub i32);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_id_prints_as_kafka_prints_it() {
        assert_eq!(TopicId(1_u128.to_be_bytes()).to_string(), "AAAAAAAAAAAAAAAAAAAAAQ");
    }

    #[test]
    fn a_topic_id_of_the_wrong_length_is_refused() {
        let error = TopicId::try_from(&Bytes::from_static(b"short")).unwrap_err();
        assert_eq!(error.message(), "a topic id has 16 bytes, not 5");
    }
}
