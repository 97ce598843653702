//! The headers that tell where a dead letter came from and why: writing them, and reading them back.

use std::str::FromStr;

use anabranch_api::message;
use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_api::v1::{self, NewRecord, ProduceRequest};
use anabranch_transport::sized;
use bytes::Bytes;

use crate::{Client, Error, ErrorCode, Header, Record, Result, TopicPartition};

/// A handler's error may be of any length, and must not push the record over its topic's limit.
const MAX_ERROR_BYTES: usize = 1024;

/// The names of one kind of dead letter's headers.
struct Names {
    topic: &'static str,
    partition: &'static str,
    offset: &'static str,
    timestamp: Option<&'static str>,
    group: &'static str,
    attempts: &'static str,
    error: &'static str,
    always_copies: bool,
}

const OF_A_HANDLER: Names = Names {
    topic: DeadLetter::TOPIC_HEADER,
    partition: DeadLetter::PARTITION_HEADER,
    offset: DeadLetter::OFFSET_HEADER,
    timestamp: Some(DeadLetter::TIMESTAMP_HEADER),
    group: DeadLetter::GROUP_HEADER,
    attempts: DeadLetter::ATTEMPTS_HEADER,
    error: DeadLetter::ERROR_HEADER,
    always_copies: true,
};

/// KIP-1191.
const OF_A_SHARE_GROUP: Names = Names {
    topic: "__dlq.errors.topic",
    partition: "__dlq.errors.partition",
    offset: "__dlq.errors.offset",
    timestamp: None,
    group: "__dlq.errors.group",
    attempts: "__dlq.errors.delivery.count",
    error: "__dlq.errors.message",
    always_copies: false,
};

impl Names {
    /// The kind of the record's last set of headers.
    fn of(record: &Record) -> Option<&'static Self> {
        let kind = |header: Header<'_>| {
            [&OF_A_HANDLER, &OF_A_SHARE_GROUP].into_iter().find(|names| names.topic.as_bytes() == header.name)
        };
        record.headers().filter_map(kind).last()
    }
}

/// A record of a [dead-letter topic](crate::Run::dead_letter_topic), with the headers that were added to it read.
///
/// Its key and value are those of the record that failed. Its timestamp is the time of the failure, or retention could
/// remove the letter of an old record at once. The added headers follow that record's own, and their values are UTF-8
/// text. A dead letter that fails in its turn gets a second set, and the last set counts.
///
/// A share group's dead letters, with Kafka's `__dlq.errors.*` headers, are read too. Those may have
/// [no copy](Self::has_copy) of the record.
///
/// ```
/// use anabranch_consumer::{DeadLetter, Record, Result};
///
/// fn explain(record: &Record) -> Result<()> {
///     let letter = DeadLetter::parse(record)?;
///     println!("{} offset {}: {}", letter.origin(), letter.origin_offset(), letter.error().unwrap_or("?"));
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct DeadLetter<'a> {
    origin: TopicPartition,
    origin_offset: i64,
    original_timestamp_ms: i64,
    group: Option<&'a str>,
    attempts: Option<u32>,
    error: Option<&'a str>,
    original_headers: Vec<Header<'a>>,
    has_copy: bool,
}

impl<'a> DeadLetter<'a> {
    /// The topic that holds the record. For one that was read from a lane topic, it is the source.
    pub const TOPIC_HEADER: &'static str = "anabranch.dead-letter.topic";
    /// Its partition there, in decimal.
    pub const PARTITION_HEADER: &'static str = "anabranch.dead-letter.partition";
    /// Its offset there, in decimal.
    pub const OFFSET_HEADER: &'static str = "anabranch.dead-letter.offset";
    /// Its timestamp, in decimal milliseconds since 1970.
    pub const TIMESTAMP_HEADER: &'static str = "anabranch.dead-letter.timestamp";
    /// The group that read it; null for a consumer without one.
    pub const GROUP_HEADER: &'static str = "anabranch.dead-letter.group";
    /// How often the handler was called for it, in decimal.
    pub const ATTEMPTS_HEADER: &'static str = "anabranch.dead-letter.attempts";
    /// The last attempt's error, cut to 1 KiB.
    pub const ERROR_HEADER: &'static str = "anabranch.dead-letter.error";

    /// Fails with [`ErrorCode::InvalidRecord`] unless the headers give a topic, a partition and an offset.
    pub fn parse(record: &'a Record) -> Result<Self> {
        let names = Names::of(record).unwrap_or(&OF_A_HANDLER);
        let mut headers: Vec<_> = record.headers().collect();
        let mut take = |name: &str| {
            let index = headers.iter().rposition(|header| header.name == name.as_bytes())?;
            Some(headers.remove(index))
        };
        let mut origin =
            |name: &str| take(name).ok_or_else(|| refuse(record, format!("it has no header {name}")));
        let topic: String = required(record, origin(names.topic)?, |topic: &String| !topic.is_empty())?;
        let partition = required(record, origin(names.partition)?, |partition| *partition >= 0)?;
        let origin_offset = required(record, origin(names.offset)?, |offset| *offset >= 0)?;
        Ok(Self {
            origin: TopicPartition::new(topic, partition),
            origin_offset,
            original_timestamp_ms: (names
                .timestamp
                .and_then(&mut take)
                .and_then(|header| text(header)?.parse().ok()))
            .unwrap_or(record.timestamp_ms()),
            group: take(names.group).and_then(text),
            attempts: take(names.attempts).and_then(|header| text(header)?.parse().ok()),
            error: take(names.error).and_then(text),
            has_copy: names.always_copies || record.key().or(record.value()).is_some() || !headers.is_empty(),
            original_headers: headers,
        })
    }

    /// Whether the record has the header that names a dead letter's topic.
    #[doc(hidden)]
    pub fn is_claimed_by(record: &Record) -> bool {
        Names::of(record).is_some()
    }

    /// Writes the dead letter of a record that no handler was called for.
    #[doc(hidden)]
    pub async fn send(client: &Client, topic: &str, record: &Record, group: &str, why: &str) -> Result<()> {
        let origin = origin_of(client, record).await?;
        write(client, topic, compose(record, &origin, Some(group), 0, why)).await
    }

    /// The partition that holds the record, which is never a lane.
    pub fn origin(&self) -> &TopicPartition {
        &self.origin
    }

    /// The record's offset in that partition.
    pub fn origin_offset(&self) -> i64 {
        self.origin_offset
    }

    /// False for a share group's letter that only says where the record is. Such a group lacks
    /// `errors.deadletterqueue.copy.record.enable`, or the record had no key, value or header.
    pub fn has_copy(&self) -> bool {
        self.has_copy
    }

    /// The timestamp that the record had, or the letter's own if no header gives it.
    pub fn original_timestamp_ms(&self) -> i64 {
        self.original_timestamp_ms
    }

    /// The group whose handler failed.
    pub fn group(&self) -> Option<&'a str> {
        self.group
    }

    /// How often the member that gave up had called its handler for the record, or a share group had delivered it.
    pub fn attempts(&self) -> Option<u32> {
        self.attempts
    }

    /// Why the last attempt failed.
    pub fn error(&self) -> Option<&'a str> {
        self.error
    }

    /// The headers that the record had before it failed, in order.
    pub fn original_headers(&self) -> impl Iterator<Item = Header<'a>> {
        self.original_headers.iter().copied()
    }
}

fn text(header: Header<'_>) -> Option<&str> {
    str::from_utf8(header.value?).ok()
}

fn required<T: FromStr>(record: &Record, header: Header<'_>, is_valid: impl Fn(&T) -> bool) -> Result<T> {
    text(header).and_then(|text| text.parse().ok()).filter(is_valid).ok_or_else(|| {
        let name = header.name.escape_ascii();
        let value = header.value.unwrap_or_default().escape_ascii();
        refuse(record, format!("its header {name} cannot be \"{value}\""))
    })
}

fn refuse(record: &Record, why: String) -> Error {
    let partition = record.topic_partition();
    let offset = record.offset();
    Error::new(ErrorCode::InvalidRecord, format!("{partition} offset {offset} is not a dead letter: {why}"))
}

/// The part of a handler's error that is kept.
pub(crate) fn shortened(error: &str) -> &str {
    &error[..error.floor_char_boundary(MAX_ERROR_BYTES)]
}

/// The partition that holds a record. A lane's number would mean another partition, or none, once its topic is
/// deleted or made again.
pub(crate) async fn origin_of(client: &Client, record: &Record) -> Result<TopicPartition> {
    let topic = client.describe_topic(record.topic()).await?;
    Ok(match topic.lanes {
        Some(view) => TopicPartition::new(view.source, record.partition() / view.lanes_per_partition.max(1)),
        // A topic does not grow while a member owns one of its lanes.
        None => {
            TopicPartition::new(record.topic(), record.partition() % topic.partitions.len().max(1) as i32)
        }
    })
}

/// The dead letter for `record`.
pub(crate) fn compose(
    record: &Record,
    origin: &TopicPartition,
    group: Option<&str>,
    attempts: u32,
    error: &str,
) -> NewRecord {
    let own = record.headers().map(|header| {
        (String::from_utf8_lossy(header.name).into_owned(), header.value.map(Bytes::copy_from_slice))
    });
    let added = [
        (DeadLetter::TOPIC_HEADER, Some(origin.topic().to_owned())),
        (DeadLetter::PARTITION_HEADER, Some(origin.partition().to_string())),
        (DeadLetter::OFFSET_HEADER, Some(record.offset().to_string())),
        (DeadLetter::TIMESTAMP_HEADER, Some(record.timestamp_ms().to_string())),
        (DeadLetter::GROUP_HEADER, group.map(str::to_owned)),
        (DeadLetter::ATTEMPTS_HEADER, Some(attempts.to_string())),
        (DeadLetter::ERROR_HEADER, Some(shortened(error).to_owned())),
    ];
    let added = added.map(|(name, value)| (name.to_owned(), value.map(Bytes::from)));
    message!(NewRecord {
        key: record.key_bytes(),
        value: record.value_bytes(),
        headers: own.chain(added).map(|(name, value)| message!(v1::Header { name, value })).collect(),
    })
}

/// Returns once the letter is durable. A retry may write it twice, which is better than not at all.
pub(crate) async fn write(client: &Client, topic: &str, letter: NewRecord) -> Result<()> {
    let request = &message!(ProduceRequest { topic: topic.to_owned(), records: vec![letter] });
    let call = |channel| async move {
        sized!(RecordServiceClient::new(channel)).produce(client.request(request.clone())).await
    };
    client.call(call).await.map(drop)
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use anabranch_record::{BatchBuilder, Compression};

    use super::*;
    use crate::buffer::tests::{CURSOR, add, at};
    use crate::buffer::{Buffer, Chunk};
    use crate::credit::Credit;

    /// The record that a consumer gets at offset 7 of `t-3`.
    fn read<'a>(headers: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>) -> Record {
        let header = |(name, value): (_, Option<_>)| anabranch_record::Header {
            key: Bytes::copy_from_slice(name),
            value: value.map(Bytes::copy_from_slice),
        };
        let mut buffer = Buffer::new(false);
        let mut builder = BatchBuilder::with_capacity(0);
        let mut read = None;
        builder.push(5, None, Some(b""), &Vec::from_iter(headers.into_iter().map(header)));
        let id = add(&mut buffer, 3, 7);
        let batches = at(7, builder.finish(Compression::None, None));
        buffer.receive(id, CURSOR, Chunk { batches, next_offset: 8, loan: Credit::new(1).lend(0) }, 8);
        assert!(buffer.poll(1, Waker::noop(), &mut |record| read = Some(record)).is_ready());
        read.unwrap()
    }

    fn stored(letter: &NewRecord) -> Record {
        read(letter.headers.iter().map(|header| (header.name.as_bytes(), header.value.as_deref())))
    }

    #[test]
    fn a_dead_letter_of_a_dead_letter_gives_back_the_first() {
        let record = read([(&b"trace"[..], None), (b"trace", Some(&b"\xff"[..]))]);
        let first = stored(&compose(&record, record.topic_partition(), Some("billing"), 5, "first"));
        let second = stored(&compose(&first, first.topic_partition(), None, 1, "second"));

        let letter = DeadLetter::parse(&second).unwrap();
        assert_eq!((letter.group(), letter.attempts(), letter.error()), (None, Some(1), Some("second")));
        assert!(letter.original_headers().eq(first.headers()));
        let letter = DeadLetter::parse(&first).unwrap();
        assert_eq!((letter.origin(), letter.origin_offset()), (&TopicPartition::new("t", 3), 7));
        assert_eq!(
            (letter.group(), letter.attempts(), letter.error()),
            (Some("billing"), Some(5), Some("first"))
        );
        assert!(letter.original_headers().eq(record.headers()));
    }

    #[test]
    fn a_share_group_s_headers_count_if_they_are_the_last_set() {
        let first = stored(&compose(&read([]), &TopicPartition::new("t", 3), None, 1, "first"));
        let added =
            [("__dlq.errors.topic", "u"), ("__dlq.errors.partition", "1"), ("__dlq.errors.offset", "9")];
        let added = added.map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        let second = read(first.headers().map(|header| (header.name, header.value)).chain(added));

        let letter = DeadLetter::parse(&second).unwrap();
        assert_eq!((letter.origin(), letter.origin_offset()), (&TopicPartition::new("u", 1), 9));
        assert!(letter.original_headers().eq(first.headers()));
    }

    #[test]
    fn a_long_error_is_cut_between_characters() {
        let record = stored(&compose(
            &read([]),
            &TopicPartition::new("t", 3),
            None,
            1,
            &format!("a{}", "ë".repeat(5000)),
        ));
        assert_eq!(DeadLetter::parse(&record).unwrap().error().unwrap().len(), MAX_ERROR_BYTES - 1);
    }

    #[test]
    fn a_missing_or_malformed_origin_is_refused_by_name() {
        let refusal = |record| DeadLetter::parse(&record).unwrap_err().to_string();
        assert_eq!(
            refusal(read([])),
            "t-3 offset 7 is not a dead letter: it has no header anabranch.dead-letter.topic"
        );
        let topic = (DeadLetter::TOPIC_HEADER.as_bytes(), Some(&b"t"[..]));
        for bad in [None, Some(&b"-1"[..]), Some(b"\xff"), Some(b"2147483648")] {
            let message = refusal(read([topic, (DeadLetter::PARTITION_HEADER.as_bytes(), bad)]));
            assert!(message.contains("its header anabranch.dead-letter.partition cannot be"), "{message}");
        }
    }
}
