//! Reads the bytes that members of protocol type `consumer` exchange. They are a client's word, and what
//! cannot be read is `None`.
//!
//! Both kinds begin with a version and a list of topics. Later versions only add fields at the end.

use std::collections::BTreeMap;

use anabranch_api::v1::TopicPartitions;
use bytes::{BufMut, Bytes};

/// The topics in a member's metadata.
pub(super) fn subscription(bytes: &[u8]) -> Option<Vec<&str>> {
    Reader::after_version(bytes)?.list(Reader::name)
}

/// The partitions in an assignment, in order and once each.
pub(in crate::shard) fn assignment(bytes: &[u8]) -> Option<Vec<TopicPartitions>> {
    Reader::after_version(bytes)?.partitions()
}

/// The partitions that a member says it still owns, which its metadata has from version 1 on.
pub(super) fn owned(bytes: &[u8]) -> Option<Vec<TopicPartitions>> {
    Reader::after_user_data(bytes, 1)?.partitions()
}

/// A member's `client.rack`, which its metadata has from version 3 on (KIP-881).
pub(super) fn rack(bytes: &[u8]) -> Option<&str> {
    let mut reader = Reader::after_user_data(bytes, 3)?;
    let _owned = reader.partitions()?;
    let _generation = reader.int()?;
    reader.name()
}

/// An assignment with other partitions. It keeps its version and user data, if it can be read.
pub(super) fn with_partitions(bytes: &[u8], topics: &[TopicPartitions]) -> Bytes {
    let rest = Reader::after_version(bytes).and_then(|mut reader| reader.partitions().map(|_| reader.0));
    let fresh = encode(topics, put_partitions);
    let Some(rest) = rest else { return fresh };
    [&bytes[..size_of::<i16>()], &fresh[size_of::<i16>()..fresh.len() - size_of::<i32>()], rest]
        .concat()
        .into()
}

fn merged(topics: Vec<(&str, Vec<i32>)>) -> Vec<TopicPartitions> {
    let mut merged = BTreeMap::<&str, Vec<i32>>::new();
    for (topic, partitions) in topics.into_iter().filter(|(_, partitions)| !partitions.is_empty()) {
        merged.entry(topic).or_default().extend(partitions);
    }
    let sorted = |(topic, mut partitions): (&str, Vec<i32>)| {
        partitions.sort_unstable();
        partitions.dedup();
        TopicPartitions { topic: topic.to_owned(), partitions }
    };
    merged.into_iter().map(sorted).collect()
}

/// A member's metadata without the topics that are not visible.
pub(super) fn visible_subscription(bytes: Bytes, is_visible: impl Fn(&str) -> bool) -> Bytes {
    let (visible, hidden): (Vec<_>, Vec<_>) =
        subscription(&bytes).unwrap_or_default().into_iter().partition(|topic| is_visible(topic));
    if hidden.is_empty() { bytes } else { encode(&visible, |out, topic| put_name(out, topic)) }
}

/// An assignment without the topics that are not visible.
pub(super) fn visible_assignment(bytes: Bytes, is_visible: impl Fn(&str) -> bool) -> Bytes {
    let (visible, hidden): (Vec<_>, Vec<_>) =
        assignment(&bytes).unwrap_or_default().into_iter().partition(|assigned| is_visible(&assigned.topic));
    if hidden.is_empty() {
        return bytes;
    }
    encode(&visible, put_partitions)
}

fn put_partitions(out: &mut Vec<u8>, assigned: &TopicPartitions) {
    put_name(out, &assigned.topic);
    out.put_i32(assigned.partitions.len() as i32);
    assigned.partitions.iter().for_each(|index| out.put_i32(*index));
}

/// Version 0 with no user data, since user data and the later versions' fields may name topics too.
fn encode<T>(items: &[T], put_item: impl Fn(&mut Vec<u8>, &T)) -> Bytes {
    const NO_USER_DATA: i32 = -1;
    let mut out = Vec::new();
    out.put_i16(0);
    out.put_i32(items.len() as i32);
    for item in items {
        put_item(&mut out, item);
    }
    out.put_i32(NO_USER_DATA);
    out.into()
}

fn put_name(out: &mut Vec<u8>, name: &str) {
    out.put_i16(name.len() as i16);
    out.put_slice(name.as_bytes());
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn after_version(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Self(bytes);
        (i16::from_be_bytes(reader.take()?) >= 0).then_some(reader)
    }

    /// For a member's metadata of at least this version.
    fn after_user_data(bytes: &'a [u8], min_version: i16) -> Option<Self> {
        let mut reader = Self(bytes);
        if i16::from_be_bytes(reader.take()?) < min_version {
            return None;
        }
        reader.list(Self::name)?;
        let user_data_bytes = usize::try_from(reader.int()?).unwrap_or(0);
        reader.0.split_off(..user_data_bytes)?;
        Some(reader)
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn int(&mut self) -> Option<i32> {
        self.take().map(i32::from_be_bytes)
    }

    /// Never empty, so that a list of names takes little more memory than its bytes did.
    fn name(&mut self) -> Option<&'a str> {
        let length = usize::try_from(i16::from_be_bytes(self.take()?)).ok().filter(|length| *length > 0)?;
        str::from_utf8(self.0.split_off(..length)?).ok()
    }

    fn partitions(&mut self) -> Option<Vec<TopicPartitions>> {
        self.list(|reader| Some((reader.name()?, reader.list(Reader::int)?))).map(merged)
    }

    /// It grows only as items are read, whatever the count claims.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        for _ in 0..u32::try_from(self.int()?).ok()? {
            items.push(item(self)?);
        }
        Some(items)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ASSIGNMENT: &[u8] = b"\0\x03\0\0\0\x02\0\x01u\0\0\0\0\0\x01t\0\0\0\x02\0\0\0\x07\0\0\0\x01";

    #[test]
    fn fields_of_later_versions_are_passed_over() {
        assert_eq!(subscription(b"\0\x09\0\0\0\x02\0\x01t\0\x02uv and more"), Some(vec!["t", "uv"]));
        let expected = TopicPartitions { topic: "t".into(), partitions: vec![1, 7] };
        assert_eq!(assignment(&[ASSIGNMENT, b"user data"].concat()), Some(vec![expected]));
    }

    #[test]
    fn bytes_that_name_a_hidden_topic_keep_only_the_visible_ones() {
        let subscribed = Bytes::from_static(b"\0\x09\0\0\0\x02\0\x01t\0\x02uv and uv again");
        assert_eq!(visible_subscription(subscribed.clone(), |_| true), subscribed);
        let shown = visible_subscription(subscribed, |topic| topic == "t");
        assert_eq!(&shown[..], b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff");

        let assigned =
            Bytes::from_static(b"\0\0\0\0\0\x02\0\x01u\0\0\0\x01\0\0\0\0\0\x01t\0\0\0\x01\0\0\0\x07");
        let shown = visible_assignment(assigned, |topic| topic == "t");
        assert_eq!(
            assignment(&shown),
            Some(vec![TopicPartitions { topic: "t".into(), partitions: vec![7] }])
        );
    }

    #[test]
    fn a_rewritten_assignment_keeps_its_version_and_user_data() {
        let topics = [TopicPartitions { topic: "t".into(), partitions: vec![9] }];
        let listed = b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x09";
        let rewritten = with_partitions(&[ASSIGNMENT, b"user data"].concat(), &topics);
        assert_eq!(rewritten, [&b"\0\x03"[..], listed, b"user data"].concat());
        assert_eq!(with_partitions(b"", &topics), [&b"\0\0"[..], listed, b"\xff\xff\xff\xff"].concat());
    }

    #[test]
    fn a_member_says_what_it_owns_from_version_1_on() {
        let body = b"\0\0\0\x01\0\x01t\0\0\0\x02ud\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x09";
        let expected = TopicPartitions { topic: "t".into(), partitions: vec![9] };
        assert_eq!(owned(&[&b"\0\x01"[..], body].concat()), Some(vec![expected]));
        assert_eq!(owned(&[&b"\0\0"[..], body].concat()), None);
    }

    #[test]
    fn a_member_names_its_rack_from_version_3_on() {
        let body = b"\0\0\0\x01\0\x01t\xff\xff\xff\xff\0\0\0\0\0\0\0\x07";
        assert_eq!(rack(&[&b"\0\x03"[..], body, b"\0\x04east"].concat()), Some("east"));
        assert_eq!(rack(&[&b"\0\x03"[..], body, b"\xff\xff"].concat()), None);
        assert_eq!(rack(&[&b"\0\x02"[..], body, b"\0\x04east"].concat()), None);
    }

    #[test]
    fn bytes_that_are_cut_short_or_lie_give_nothing() {
        assert!((0..ASSIGNMENT.len()).all(|length| assignment(&ASSIGNMENT[..length]).is_none()));
        let lies: [&[u8]; 4] = [
            b"\0\0\x7f\xff\xff\xff",
            b"\0\0\xff\xff\xff\xff",
            b"\0\0\0\0\0\x01\xff\xff",
            b"\0\0\0\0\0\x01\0\x01\xff",
        ];
        assert!(lies.iter().all(|bytes| subscription(bytes).is_none() && assignment(bytes).is_none()));
    }
}
