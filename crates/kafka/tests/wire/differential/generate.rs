//! Chooses a seed's steps. Most make sense where they stand, and the rest are odd but legal.

use anabranch_record::Compression;
use fastrand::Rng;

use super::step::*;

const STEPS: usize = 60;
/// One seed in this many is about share groups. It has fewer steps, since Kafka takes a second to assign to a member.
const SEEDS_PER_SHARE_SEED: u64 = 16;
const SHARE_STEPS: usize = 30;

/// None of these lets time, or the exact size of a compressed batch, decide an answer.
#[rustfmt::skip]
const TOPIC_CONFIGS: &[Config] = &[
    ("cleanup.policy", "compact"), ("cleanup.policy", "compact , delete"), ("cleanup.policy", ""), ("cleanup.policy", "Compact"),
    ("compression.type", "uncompressed"), ("compression.type", "gzip"), ("compression.type", "snappy"),
    ("compression.type", "lz4"), ("compression.type", " zstd"), ("compression.type", "producer"), ("compression.type", "none"),
    ("compression.gzip.level", "1"), ("compression.gzip.level", "10"), ("compression.lz4.level", "17"),
    ("compression.zstd.level", "-7"), ("compression.zstd.level", "23"),
    ("max.message.bytes", "1000"), ("max.message.bytes", "2147483647"), ("max.message.bytes", "2147483648"),
    ("max.decompressed.message.bytes", "2000"),
    ("message.timestamp.type", "LogAppendTime"), ("message.timestamp.type", "createtime"),
    ("message.timestamp.before.max.ms", "3600000"), ("message.timestamp.after.max.ms", "9223372036854775807"),
    ("retention.ms", "+1209600000 "), ("retention.ms", "-1"), ("retention.ms", "-2"), ("retention.ms", "1e9"), ("retention.ms", ""),
    ("retention.bytes", "-5"), ("retention.bytes", "010000000000\n"), ("segment.bytes", "1048576"),
    ("min.cleanable.dirty.ratio", "1"), ("min.cleanable.dirty.ratio", ".250"), ("min.cleanable.dirty.ratio", "1.5"),
    ("min.insync.replicas", "2"), ("min.insync.replicas", "0"), ("flush.messages", "1"), ("flush.ms", "0"),
    ("unclean.leader.election.enable", "TRUE"), ("preallocate", "no"), ("remote.storage.enable", "true"),
    ("errors.deadletterqueue.group.enable", "true"), ("internal.segment.bytes", "100000000"),
    ("leader.replication.throttled.replicas", "0:1, 1:1"), ("local.retention.ms", "5"), ("no.such.config", "1"),
];

#[rustfmt::skip]
const GROUP_CONFIGS: &[Config] = &[
    ("consumer.session.timeout.ms", "50000"), ("consumer.session.timeout.ms", "0"), ("consumer.session.timeout.ms", "soon"),
    ("consumer.heartbeat.interval.ms", "6000"), ("consumer.heartbeat.interval.ms", "-1"), ("retention.ms", "1"),
];

#[rustfmt::skip]
const SHARE_CONFIGS: &[Config] = &[
    ("share.record.lock.duration.ms", "60000"), ("share.record.lock.duration.ms", "600001"), ("share.record.lock.duration.ms", "999"),
    ("share.session.timeout.ms", "50000"), ("share.session.timeout.ms", "60001"),
    ("share.heartbeat.interval.ms", "6000"), ("share.heartbeat.interval.ms", "15001"),
    ("share.delivery.count.limit", "1"), ("share.delivery.count.limit", "11"), ("share.partition.max.record.locks", "99"),
    ("share.partition.max.record.locks", "4000"), ("share.isolation.level", "read_committed"), ("share.isolation.level", "READ_COMMITTED"),
    ("share.auto.offset.reset", "by_duration:P30D"), ("share.auto.offset.reset", "by_duration:-PT1H"), ("share.auto.offset.reset", "none"),
    ("share.renew.acknowledge.enable", "FALSE"), ("share.assignment.interval.ms", "0"), ("share.assignment.interval.ms", "15001"),
    ("errors.deadletterqueue.topic.name", "__dead"), ("errors.deadletterqueue.copy.record.enable", "true"),
];

const PATTERNS: &[&str] =
    &[r"\Qno.such\E-.*", r"none[\w-.]+", r"none\pL{2,}", "none{", "(none", r"(none)\1", "none[z-a]"];

struct Generator {
    random: Rng,
}

pub(super) fn steps(seed: u64) -> Vec<Step> {
    let mut generator = Generator { random: Rng::with_seed(seed) };
    if seed % SEEDS_PER_SHARE_SEED == SEEDS_PER_SHARE_SEED - 1 {
        return generator.share_steps();
    }
    // Each seed leans to one subject, so that it gets deep into it.
    let subjects =
        [Generator::topic_step, Generator::record_step, Generator::group_step, Generator::transaction_step];
    let favourite = generator.pick(&subjects);
    let mut steps =
        vec![Step::CreateTopic { topic: 0, partitions: 2, factor: 1, configs: vec![], validate_only: false }];
    steps.extend((0..2).map(|producer| Step::InitTransactions { producer, timeout_ms: 600_000 }));
    while steps.len() < STEPS {
        let subject = match generator.random.u8(..10) {
            0..4 => favourite,
            4..7 => Generator::record_step,
            _ => generator.pick(&subjects),
        };
        steps.push(subject(&mut generator));
    }
    steps
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// One time in eight, an odd value in place of the usual one.
    fn mostly<T: Copy>(&mut self, usual: T, odd: &[T]) -> T {
        if self.random.u8(..8) == 0 { self.pick(odd) } else { usual }
    }

    fn topic(&mut self) -> u8 {
        self.mostly(0, &[1])
    }

    fn at(&mut self) -> At {
        At { topic: self.topic(), partition: self.mostly(0, &[1, 1, 1, 2, -1]) }
    }

    fn group(&mut self) -> Group {
        self.mostly(Group::Plain(0), &[Group::Plain(1), Group::Long, Group::NotAscii, Group::Empty])
    }

    fn configs(&mut self, resource: Resource) -> Vec<Config> {
        let choices = if matches!(resource, Resource::Topic(_)) { TOPIC_CONFIGS } else { GROUP_CONFIGS };
        let mut configs: Vec<_> = (0..self.random.usize(1..3)).map(|_| self.pick(choices)).collect();
        configs.dedup_by_key(|(name, _)| *name);
        configs
    }

    fn edit(&mut self, config: Config) -> Edit {
        let policy = ("cleanup.policy", self.pick(&["compact", "delete", "compact,delete"]));
        let odd =
            [Edit::Delete(config.0), Edit::Delete(config.0), Edit::Append(policy), Edit::Subtract(policy)];
        self.mostly(Edit::Set(config), &odd)
    }

    fn topic_step(&mut self) -> Step {
        let topic = self.pick(&[0, 0, 1]);
        let group = Resource::Group(self.group());
        let resource = self.mostly(Resource::Topic(topic), &[group]);
        match self.random.u8(..16) {
            0..3 => Step::CreateTopic {
                topic: self.pick(&[0, 1]),
                partitions: self.mostly(2, &[-1, 0, 3]),
                factor: self.mostly(1, &[-1, 0, 2]),
                configs: self.configs(Resource::Topic(topic)),
                validate_only: self.mostly(false, &[true]),
            },
            3 => Step::DeleteTopic { topic: self.mostly(1, &[0]), version: self.random.i16(1..=6) },
            4 => Step::AddPartitions { topic, count: self.random.i32(0..=3) },
            5 => Step::Metadata { topic, creates: false, version: self.random.i16(4..=13) },
            6..12 => {
                let edits = self.configs(resource).into_iter().map(|config| self.edit(config)).collect();
                Step::EditConfigs { resource, edits }
            }
            12 => Step::ReplaceConfigs { resource, configs: self.configs(resource) },
            _ => Step::DescribeConfigs { resource },
        }
    }

    fn batch(&mut self) -> Batch {
        let mut record = || {
            let key = Some(self.random.u8(..4));
            let value = Value::Short(self.random.u8(..20));
            let timestamp = Timestamp::Past(self.random.u8(..50));
            Record {
                key: self.mostly(key, &[None]),
                value: self.mostly(value, &[Value::Null, Value::Repetitive, Value::Noise]),
                timestamp: self.mostly(timestamp, &[timestamp, Timestamp::Tomorrow, Timestamp::Missing]),
                headers: self.mostly(0, &[1, 3]),
            }
        };
        let mut records = vec![record(), record(), record()];
        records.truncate(self.random.usize(1..=3));
        Batch { codec: self.pick(&Compression::ALL), records, oddity: None }
    }

    fn odd_batch(&mut self) -> Batch {
        let mut batch = self.batch();
        let of_codec = match batch.codec {
            Compression::None => Oddity::SameOffsets,
            Compression::Lz4 => self.pick(&[Oddity::LinkedLz4Blocks, Oddity::TwoFrames]),
            Compression::Snappy => self.pick(&[Oddity::RawSnappy, Oddity::TwoFrames]),
            Compression::Gzip | Compression::Zstd => Oddity::TwoFrames,
        };
        let odd =
            [Oddity::WrongChecksum, Oddity::WrongMaxTimestamp, Oddity::OneRecordMissing, Oddity::SameOffsets];
        let odd = self.pick(&odd);
        batch.oddity = self.mostly(None, &[Some(odd), Some(of_codec)]);
        batch
    }

    fn record_step(&mut self) -> Step {
        let at = self.at();
        let read_committed = self.random.bool();
        match self.random.u8(..16) {
            0..8 => {
                let producer = self.random.u8(..2);
                let idempotent = Writer::Idempotent {
                    producer,
                    epoch: self.mostly(0, &[1]),
                    skips: self.mostly(0, &[1, 7]),
                };
                let retry = Writer::Retry { producer, back: self.random.usize(..3) };
                let writer = self.pick(&[Writer::Plain, Writer::Plain, idempotent, idempotent, retry]);
                let version = self.random.i16(3..=13);
                Step::Produce {
                    at,
                    batch: self.odd_batch(),
                    writer,
                    acks: self.mostly(-1, &[1, 1, 1, 2]),
                    version,
                }
            }
            8..12 => Step::Fetch {
                at,
                offset: self.pick(&[0, 0, 0, 1, 2, 3, 5, 8, 100, -1]),
                read_committed,
                max_bytes: self.mostly(1 << 20, &[1]),
                version: self.random.i16(4..=17),
            },
            12..15 => {
                let time = self.pick(&[-1, -1, -2, -3, -4, -5, 0, 10, 30, 45, 200]);
                let version = if time < -2 { 9 } else { self.random.i16(2..=9) };
                Step::ListOffsets { at, time, read_committed, version }
            }
            _ => Step::DeleteRecords { at, before: self.pick(&[0, 1, 2, 4, 100, -1, -2]) },
        }
    }

    fn group_step(&mut self) -> Step {
        let group = self.group();
        let at = self.at();
        let offset = self.random.i64(0..10);
        match self.random.u8(..20) {
            0..6 => {
                let member = Committer::Member(self.mostly(0, &[-1, 1]));
                let odd = [
                    Metadata::NotUtf8,
                    Metadata::Null,
                    Metadata::Repeated("é", 4096),
                    Metadata::Repeated("😀", 2049),
                ];
                Step::Commit {
                    group,
                    by: if group == Group::Empty {
                        Committer::Outsider
                    } else {
                        self.pick(&[
                            Committer::Outsider,
                            Committer::Outsider,
                            member,
                            member,
                            Committer::Stranger,
                        ])
                    },
                    at,
                    offset: self.mostly(offset, &[-1, -2, -100, i64::MAX]),
                    metadata: self.mostly(Metadata::Repeated("m", offset as usize), &odd),
                    version: self.random.i16(2..=9),
                }
            }
            6..11 => {
                let version = self.random.i16(2..=9);
                let require_stable = version >= 7 && self.random.bool();
                Step::FetchOffsets { group, at: self.random.bool().then_some(at), require_stable, version }
            }
            11 => Step::DeleteOffsets { group, at },
            12 | 13 if group != Group::Empty => {
                Step::DescribeGroup { group, version: self.random.i16(0..=6) }
            }
            14 if group != Group::Empty => Step::DeleteGroup { group },
            15 | 16 => {
                let session_timeout_ms = self.mostly(600_000, &[5999, 1_800_001]);
                Step::JoinClassic {
                    group,
                    topic: at.topic,
                    session_timeout_ms,
                    version: self.random.i16(0..=9),
                }
            }
            17 => Step::Heartbeat { group, generation_change: self.mostly(0, &[-1, 1]) },
            18 => {
                let group = self.mostly(Group::Plain(1), &[group]);
                Step::JoinConsumer {
                    group,
                    topic: at.topic,
                    pattern: self.random.bool().then(|| self.pick(PATTERNS)),
                }
            }
            _ => Step::Leave { group },
        }
    }

    fn share_steps(&mut self) -> Vec<Step> {
        let mut steps = vec![Step::CreateTopic {
            topic: 0,
            partitions: 2,
            factor: 1,
            configs: vec![],
            validate_only: false,
        }];
        let edits = vec![Edit::Set(("share.auto.offset.reset", "earliest"))];
        steps.push(Step::EditConfigs { resource: Resource::Group(Group::Plain(0)), edits });
        while steps.len() < SHARE_STEPS {
            steps.push(self.share_step());
        }
        steps
    }

    fn share_step(&mut self) -> Step {
        let group = Group::Plain(0);
        let at = self.at();
        match self.random.u8(..24) {
            0..6 => Step::ShareConsume {
                group,
                at: At { topic: 0, partition: self.mostly(0, &[1]) },
                types: (0..self.random.usize(1..4)).map(|_| self.random.i8(1..=3)).collect(),
                version: self.random.i16(1..=2),
            },
            6 | 7 => {
                let apis = [ShareApi::Fetch, ShareApi::Acknowledge];
                let requests = (0..8).map(|_| (self.pick(&apis), self.pick(&[0, 0, 1, 1, 2, 3, -1, -2])));
                Step::ShareSession { group, requests: requests.collect() }
            }
            8 => Step::DescribeShareGroup { group: self.mostly(group, &[Group::Empty]) },
            9..15 => Step::DescribeShareOffsets {
                group,
                at: self.random.bool().then_some(at),
                version: self.random.i16(0..=1),
            },
            15 | 16 => Step::AlterShareOffset { group: self.mostly(group, &[Group::Empty]), at, offset: 0 },
            17 => Step::DeleteShareOffsets { group: self.mostly(group, &[Group::Empty]), topic: at.topic },
            18 | 19 => Step::EditConfigs {
                resource: Resource::Group(group),
                edits: vec![Edit::Set(self.pick(SHARE_CONFIGS))],
            },
            20 => Step::DescribeConfigs { resource: Resource::Group(group) },
            21 => Step::DeleteGroup { group },
            // What only the other types of group may do.
            22 => Step::FetchOffsets { group, at: Some(at), require_stable: false, version: 8 },
            _ if self.random.bool() => Step::DeleteOffsets { group, at },
            _ => Step::Commit {
                group,
                by: Committer::Outsider,
                at,
                offset: 1,
                metadata: Metadata::Null,
                version: 8,
            },
        }
    }

    fn transaction_step(&mut self) -> Step {
        let producer = self.random.u8(..2);
        match self.random.u8(..16) {
            0 => Step::InitTransactions { producer, timeout_ms: self.mostly(600_000, &[0, 900_001]) },
            1..7 => Step::TransactionalWrite {
                producer,
                at: self.at(),
                batch: self.batch(),
                adds: self.mostly(true, &[false]),
            },
            7..10 => {
                let offset = self.random.i64(0..10);
                Step::TransactionalCommit {
                    producer,
                    group: self.group(),
                    at: self.at(),
                    offset: self.mostly(offset, &[-2]),
                }
            }
            10..14 => Step::EndTransaction { producer, commits: self.random.bool() },
            _ => Step::DescribeTransaction { producer },
        }
    }
}
