//! What can be asked of a server. Topics, groups and producers go by numbers, which a `Side` turns into names and ids.

use std::fmt;

use anabranch_record::Compression;

pub(super) type Config = (&'static str, &'static str);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct At {
    pub(super) topic: u8,
    pub(super) partition: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    Plain(u8),
    Long,
    NotAscii,
    WithNewline,
    /// All seeds share it.
    Empty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resource {
    Topic(u8),
    Group(Group),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Edit {
    Set(Config),
    Delete(&'static str),
    Append(Config),
    Subtract(Config),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timestamp {
    /// So many milliseconds after a moment that was a day ago.
    Past(u8),
    Tomorrow,
    Missing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Null,
    Short(u8),
    /// 3,000 bytes that compress to few.
    Repetitive,
    /// 3,000 bytes that do not compress.
    Noise,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Record {
    pub(super) key: Option<u8>,
    pub(super) value: Value,
    pub(super) timestamp: Timestamp,
    pub(super) headers: u8,
}

/// What a hand-written client might get wrong, or do in its own way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Oddity {
    WrongChecksum,
    WrongMaxTimestamp,
    OneRecordMissing,
    SameOffsets,
    /// The records are split over two compressed frames.
    TwoFrames,
    LinkedLz4Blocks,
    RawSnappy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Batch {
    pub(super) codec: Compression,
    pub(super) records: Vec<Record>,
    pub(super) oddity: Option<Oddity>,
}

/// Who writes a batch, and with which sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Writer {
    Plain,
    /// It skips so many sequence numbers.
    Idempotent {
        producer: u8,
        epoch: i16,
        skips: i32,
    },
    /// It sends again, as it was, the batch that it stored so many batches before its last.
    Retry {
        producer: u8,
        back: usize,
    },
}

/// Who commits an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Committer {
    Outsider,
    /// The group's one member, with this added to its generation.
    Member(i32),
    Stranger,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Metadata {
    Null,
    Repeated(&'static str, usize),
    NotUtf8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ShareApi {
    Fetch,
    Acknowledge,
}

/// Producer 0 uses the older flow of transactions, and 1 that of KIP-890.
pub(super) type Transactional = u8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    CreateTopic {
        topic: u8,
        partitions: i32,
        factor: i16,
        configs: Vec<Config>,
        validate_only: bool,
    },
    DeleteTopic {
        topic: u8,
        version: i16,
    },
    AddPartitions {
        topic: u8,
        count: i32,
    },
    Metadata {
        topic: u8,
        creates: bool,
        version: i16,
    },
    EditConfigs {
        resource: Resource,
        edits: Vec<Edit>,
    },
    ReplaceConfigs {
        resource: Resource,
        configs: Vec<Config>,
    },
    DescribeConfigs {
        resource: Resource,
    },

    Produce {
        at: At,
        batch: Batch,
        writer: Writer,
        acks: i16,
        version: i16,
    },
    Fetch {
        at: At,
        offset: i64,
        read_committed: bool,
        max_bytes: i32,
        version: i16,
    },
    /// A negative time is one of Kafka's special values, and any other a `Timestamp::Past`.
    ListOffsets {
        at: At,
        time: i64,
        read_committed: bool,
        version: i16,
    },
    DeleteRecords {
        at: At,
        before: i64,
    },
    /// Waits until the partition holds key 0 only once, and then reads it.
    FetchCompacted {
        at: At,
    },

    Commit {
        group: Group,
        by: Committer,
        at: At,
        offset: i64,
        metadata: Metadata,
        version: i16,
    },
    /// With no partition, it asks for all.
    FetchOffsets {
        group: Group,
        at: Option<At>,
        require_stable: bool,
        version: i16,
    },
    DeleteOffsets {
        group: Group,
        at: At,
    },
    DescribeGroup {
        group: Group,
        version: i16,
    },
    DeleteGroup {
        group: Group,
    },
    /// A group has at most one member, which joins or joins again, and then assigns to itself.
    JoinClassic {
        group: Group,
        topic: u8,
        session_timeout_ms: i32,
        version: i16,
    },
    Heartbeat {
        group: Group,
        generation_change: i32,
    },
    /// A KIP-848 member joins, gets its partitions and leaves.
    JoinConsumer {
        group: Group,
        topic: u8,
        pattern: Option<&'static str>,
    },
    Leave {
        group: Group,
    },

    /// A member of a share group joins, writes a record, and fetches all up to that one. It acknowledges the records
    /// with `types` in turn, closes its session and leaves.
    ShareConsume {
        group: Group,
        at: At,
        types: Vec<i8>,
        version: i16,
    },
    /// Requests that name no partition, each with its session epoch.
    ShareSession {
        group: Group,
        requests: Vec<(ShareApi, i32)>,
    },
    DescribeShareGroup {
        group: Group,
    },
    /// With no partition, it asks for all.
    DescribeShareOffsets {
        group: Group,
        at: Option<At>,
        version: i16,
    },
    AlterShareOffset {
        group: Group,
        at: At,
        offset: i64,
    },
    DeleteShareOffsets {
        group: Group,
        topic: u8,
    },

    InitTransactions {
        producer: Transactional,
        timeout_ms: i32,
    },
    /// In the older flow it first adds the partition, if `adds`.
    TransactionalWrite {
        producer: Transactional,
        at: At,
        batch: Batch,
        adds: bool,
    },
    TransactionalCommit {
        producer: Transactional,
        group: Group,
        at: At,
        offset: i64,
    },
    EndTransaction {
        producer: Transactional,
        commits: bool,
    },
    DescribeTransaction {
        producer: Transactional,
    },
}

impl Step {
    pub(super) fn only_reads(&self) -> bool {
        use Step::*;
        matches!(
            self,
            Metadata { creates: false, .. }
                | DescribeConfigs { .. }
                | Fetch { .. }
                | ListOffsets { .. }
                | FetchOffsets { .. }
                | DescribeGroup { .. }
                | Heartbeat { .. }
                | ShareSession { .. }
                | DescribeShareGroup { .. }
                | DescribeShareOffsets { .. }
                | DescribeTransaction { .. }
        )
    }
}

/// These two are short, since a failure prints many.
impl fmt::Debug for At {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic, self.partition)
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.key, self.value, self.timestamp, self.headers).fmt(f)
    }
}
