//! Every way in which an answer may differ from Kafka's. `docs/use/kafka-clients.md` tells users of them.

mod share;

use anabranch_record::Compression;

use super::Mismatch;
use super::step::*;

pub(super) struct Allowed {
    pub(super) name: &'static str,
    pub(super) reason: &'static str,
    pub(super) explains: fn(&Mismatch<'_>) -> bool,
    /// The servers now hold different things, so nothing later can be compared.
    pub(super) diverges: bool,
    /// Steps that show it.
    pub(super) example: fn() -> Vec<Step>,
}

const AT: At = At { topic: 0, partition: 0 };
const GROUP: Group = Group::Plain(0);
const RECORD: Record =
    Record { key: Some(1), value: Value::Short(1), timestamp: Timestamp::Past(1), headers: 0 };

fn create(configs: &[Config]) -> Step {
    Step::CreateTopic { topic: 0, partitions: 1, factor: 1, configs: configs.to_vec(), validate_only: false }
}

fn batch(records: &[Record]) -> Batch {
    Batch { codec: Compression::None, records: records.to_vec(), oddity: None }
}

fn produce(batch: Batch, writer: Writer) -> Step {
    Step::Produce { at: AT, batch, writer, acks: -1, version: 12 }
}

fn idempotent(skips: i32) -> Step {
    produce(batch(&[RECORD]), Writer::Idempotent { producer: 0, epoch: 0, skips })
}

fn fetch() -> Step {
    Step::Fetch { at: AT, offset: 0, read_committed: false, max_bytes: 1 << 20, version: 12 }
}

fn commit(group: Group) -> Step {
    Step::Commit { group, by: Committer::Outsider, at: AT, offset: 1, metadata: Metadata::Null, version: 8 }
}

fn with_transaction(steps: &[Step]) -> Vec<Step> {
    let write = Step::TransactionalWrite { producer: 0, at: AT, batch: batch(&[RECORD, RECORD]), adds: true };
    [&[create(&[]), Step::InitTransactions { producer: 0, timeout_ms: 600_000 }, write], steps].concat()
}

const COMMIT_TRANSACTION: Step = Step::EndTransaction { producer: 0, commits: true };

fn join_classic() -> Step {
    Step::JoinClassic { group: GROUP, topic: 0, session_timeout_ms: 600_000, version: 9 }
}

impl Mismatch<'_> {
    fn errors_are(&self, kafka: &str, ours: &str) -> bool {
        self.field == "error" && self.kafka == kafka && self.ours == ours
    }

    fn follows(&self, is_wanted: impl Fn(&Step) -> bool) -> bool {
        self.earlier.iter().any(|(step, error)| error == "0" && is_wanted(step))
    }

    fn follows_refusal(&self, is_wanted: impl Fn(&Step) -> bool) -> bool {
        self.earlier.iter().any(|(step, error)| error != "0" && is_wanted(step))
    }

    fn has_oddity(&self, oddities: &[Oddity]) -> bool {
        matches!(self.step, Step::Produce { batch: Batch { oddity: Some(oddity), .. }, .. } if oddities.contains(oddity))
    }
}

pub(super) fn all() -> impl Iterator<Item = &'static Allowed> {
    ALLOWED.iter().chain(share::ALLOWED)
}

const ALLOWED: &[Allowed] = &[
    Allowed {
        name: "records with no key survive a switch to compaction",
        reason: "Kafka's cleaner drops them, although they were acknowledged and no later record replaces them.",
        explains: |one| one.field == "records with no key" && one.kafka == "0",
        diverges: true,
        example: || {
            let keyed = |key, ms| Record { key, timestamp: Timestamp::Past(ms), ..RECORD };
            let compacts = [
                ("cleanup.policy", "compact"),
                ("min.cleanable.dirty.ratio", "0"),
                ("max.compaction.lag.ms", "1"),
            ];
            vec![
                create(&[]),
                produce(batch(&[keyed(None, 1), keyed(Some(0), 1), keyed(Some(0), 1)]), Writer::Plain),
                Step::EditConfigs { resource: Resource::Topic(0), edits: compacts.map(Edit::Set).into() },
                produce(batch(&[keyed(Some(1), 200)]), Writer::Plain),
                Step::FetchCompacted { at: AT },
            ]
        },
    },
    Allowed {
        name: "a topic that a client names is there at once",
        reason: "Kafka creates it in the background, and the client must ask again.",
        explains: |one| matches!(one.step, Step::Metadata { creates: true, .. }) && one.errors_are("3", "0"),
        diverges: false,
        example: || vec![Step::Metadata { topic: 0, creates: true, version: 12 }],
    },
    Allowed {
        name: "a topic whose configs were just refused is not created automatically",
        reason: "It would have the default retention and one partition, which MirrorMaker and others do not notice.",
        explains: |one| {
            one.errors_are("0", "3")
                && one.follows_refusal(|step| matches!(step, Step::Metadata { creates: true, .. }))
        },
        diverges: true,
        example: || {
            let ask = |creates| Step::Metadata { topic: 0, creates, version: 12 };
            vec![create(&[("no.such.config", "1")]), ask(true), ask(false)]
        },
    },
    Allowed {
        name: "topics have write.caching",
        reason: "We sync before we acknowledge, and this config turns that off.",
        explains: |one| one.field == "write.caching" && one.kafka == "absent",
        diverges: false,
        example: || vec![create(&[]), Step::DescribeConfigs { resource: Resource::Topic(0) }],
    },
    Allowed {
        name: "groups have no configs for the Streams protocol",
        reason: "It is not supported.",
        explains: |one| one.ours == "absent" && one.field.starts_with("streams."),
        diverges: false,
        example: || vec![Step::DescribeConfigs { resource: Resource::Group(GROUP) }],
    },
    Allowed {
        name: "groups have configs for lanes",
        reason: "Kafka has no lanes.",
        explains: |one| one.kafka == "absent" && ["lanes", "lanes.client.ids"].contains(&one.field),
        diverges: false,
        example: || vec![Step::DescribeConfigs { resource: Resource::Group(GROUP) }],
    },
    Allowed {
        name: "a group's assignment interval is 0",
        reason: "The coordinator assigns as soon as a group changes.",
        explains: |one| one.field == "consumer.assignment.interval.ms" && one.ours.starts_with("Some(\"0\")"),
        diverges: false,
        example: || vec![Step::DescribeConfigs { resource: Resource::Group(GROUP) }],
    },
    Allowed {
        name: "a retry is recognised after more than five batches",
        reason: "Our own producer has up to 32 in flight.",
        explains: |one| {
            matches!(one.step, Step::Produce { writer: Writer::Retry { back: 5.., .. }, .. })
                && one.errors_are("45", "0")
        },
        diverges: false,
        example: || {
            let retry = produce(batch(&[]), Writer::Retry { producer: 0, back: 6 });
            [vec![create(&[])], vec![idempotent(0); 7], vec![retry]].concat()
        },
    },
    Allowed {
        name: "a new producer's batch cannot overtake one that was refused with a retriable error",
        reason: "Kafka stores the later batch, and can then never store the first (KAFKA-14920, KAFKA-15591).",
        explains: |one| {
            let Step::Produce { writer: Writer::Idempotent { producer, .. }, .. } = one.step else {
                return false;
            };
            let is_of_producer = |step: &Step| matches!(step, Step::Produce { writer: Writer::Idempotent { producer: earlier, .. }, .. } if earlier == producer);
            (one.errors_are("0", "45") || one.errors_are("0", "47")) && one.follows_refusal(is_of_producer)
        },
        diverges: true,
        example: || vec![idempotent(0), create(&[]), produce(batch(&[RECORD]), Writer::Plain), idempotent(1)],
    },
    Allowed {
        name: "the records of an uncompressed batch are numbered again too",
        reason: "Kafka does so only when it changes the codec. Its consumers skip the records that repeat an offset.",
        explains: |one| {
            let is_misnumbered = |step: &Step| {
                matches!(
                    step,
                    Step::Produce {
                        batch: Batch { codec: Compression::None, oddity: Some(Oddity::SameOffsets), .. },
                        ..
                    }
                )
            };
            one.field == "record offsets" && one.follows(is_misnumbered)
        },
        diverges: false,
        example: || {
            let misnumbered = Batch { oddity: Some(Oddity::SameOffsets), ..batch(&[RECORD, RECORD]) };
            vec![create(&[]), produce(misnumbered, Writer::Plain), fetch()]
        },
    },
    Allowed {
        name: "the records of a compressed batch are numbered again in the same codec too",
        reason: "Kafka sets out to, and fails with UNKNOWN_SERVER_ERROR.",
        explains: |one| one.has_oddity(&[Oddity::SameOffsets]) && one.field == "error" && one.kafka == "-1",
        diverges: true,
        example: || {
            let records = batch(&[RECORD, RECORD]).records;
            let misnumbered = Batch { codec: Compression::Gzip, records, oddity: Some(Oddity::SameOffsets) };
            vec![create(&[]), produce(misnumbered, Writer::Plain)]
        },
    },
    Allowed {
        name: "a transaction marker has a sequence",
        reason: "It is the transaction's number, by which a late marker is ignored. No client reads the field.",
        explains: |one| one.field == "marker sequences",
        diverges: false,
        example: || with_transaction(&[COMMIT_TRANSACTION, fetch()]),
    },
    Allowed {
        name: "no answer points below the log start offset",
        reason: "After DeleteRecords, Kafka's last stable offset and its record with the highest timestamp can be among those deleted.",
        explains: |one| {
            let is_affected = one.field == "last stable offset"
                || matches!(
                    one.step,
                    Step::ListOffsets { time: -3, .. }
                        | Step::ListOffsets { time: -1, read_committed: true, .. }
                );
            is_affected
                && one.field != "error"
                && one.follows(|step| matches!(step, Step::DeleteRecords { .. }))
        },
        diverges: false,
        example: || {
            with_transaction(&[
                Step::DeleteRecords { at: AT, before: 1 },
                Step::Fetch { at: AT, offset: 1, read_committed: false, max_bytes: 1, version: 12 },
            ])
        },
    },
    Allowed {
        name: "a commit that is refused creates no group",
        reason: "Kafka is left with an empty group, until its next check for expired offsets.",
        explains: |one| {
            let is_about_group = matches!(
                one.step,
                Step::DescribeGroup { .. }
                    | Step::DeleteGroup { .. }
                    | Step::DeleteOffsets { .. }
                    | Step::Commit { .. }
            );
            let is_unknown_here =
                one.field == "error" && ["69", "22"].contains(&one.ours) || one.ours.contains("Dead");
            let is_too_large = |(_, error): &(&Step, String)| error == "12";
            is_about_group && is_unknown_here && one.earlier.iter().any(is_too_large)
        },
        diverges: true,
        example: || {
            let metadata = Metadata::Repeated("x", 5000);
            let refused = Step::Commit {
                group: GROUP,
                by: Committer::Outsider,
                at: AT,
                offset: 1,
                metadata,
                version: 8,
            };
            vec![create(&[]), refused, Step::DeleteGroup { group: GROUP }]
        },
    },
    Allowed {
        name: "an offset that is committed outside a transaction is stable at once",
        reason: "It stands whatever an earlier transaction does. Kafka has clients wait for that transaction all the same.",
        explains: |one| {
            let is_outside = |step: &Step| {
                matches!(step, Step::Commit { .. } | Step::EndTransaction { commits: true, .. })
            };
            one.kafka.starts_with("(-1, 88,") && one.follows(is_outside)
        },
        diverges: false,
        example: || {
            let pending = Step::TransactionalCommit { producer: 0, group: GROUP, at: AT, offset: 2 };
            let ask = Step::FetchOffsets { group: GROUP, at: Some(AT), require_stable: true, version: 8 };
            with_transaction(&[pending, commit(GROUP), ask])
        },
    },
    Allowed {
        name: "the empty group id is refused as soon as it is added to a transaction",
        reason: "Kafka adds it, and refuses its offsets with the same error in the next request.",
        explains: |one| one.field == "error" && one.ours == r#"("adding", 24)"#,
        diverges: true,
        example: || {
            with_transaction(&[Step::TransactionalCommit {
                producer: 0,
                group: Group::Empty,
                at: AT,
                offset: 2,
            }])
        },
    },
    Allowed {
        name: "a group's generation goes on from its epoch when it changes type",
        reason: "It never repeats, so a member from before the change cannot pass for a present one.",
        explains: |one| {
            one.field == "generation" && one.follows(|step| matches!(step, Step::JoinConsumer { .. }))
        },
        diverges: false,
        example: || {
            vec![create(&[]), Step::JoinConsumer { group: GROUP, topic: 0, pattern: None }, join_classic()]
        },
    },
    Allowed {
        name: "an LZ4 frame with linked blocks gets INVALID_RECORD, with the cause",
        reason: "Kafka refuses it as UNKNOWN_SERVER_ERROR.",
        explains: |one| one.has_oddity(&[Oddity::LinkedLz4Blocks]) && one.errors_are("-1", "87"),
        diverges: false,
        example: || {
            let linked =
                Batch { codec: Compression::Lz4, oddity: Some(Oddity::LinkedLz4Blocks), ..batch(&[RECORD]) };
            vec![create(&[]), produce(linked, Writer::Plain)]
        },
    },
    Allowed {
        name: "a group starts a partition that was added under it at its first record",
        reason: "Kafka has no offset for it, so with auto.offset.reset=latest the group skips what came before it noticed.",
        explains: |one| {
            let gains_partitions =
                |step: &Step| matches!(step, Step::AddPartitions { .. } | Step::CreateTopic { .. });
            let is_one_partition = matches!(one.step, Step::FetchOffsets { at: Some(_), .. });
            is_one_partition
                && one.kafka.starts_with("(-1, 0,")
                && one.earlier[1..].iter().any(|(step, error)| error == "0" && gains_partitions(step))
        },
        diverges: false,
        example: || {
            let at = Some(At { partition: 1, ..AT });
            let ask = Step::FetchOffsets { group: GROUP, at, require_stable: false, version: 8 };
            vec![create(&[]), commit(GROUP), Step::AddPartitions { topic: 0, count: 2 }, ask]
        },
    },
    Allowed {
        name: "a group with classic members takes no KIP-848 member",
        reason: "There is no online migration between the two. It is Kafka's answer when that is turned off.",
        explains: |one| matches!(one.step, Step::JoinConsumer { .. }) && one.errors_are("0", "69"),
        diverges: true,
        example: || {
            vec![create(&[]), join_classic(), Step::JoinConsumer { group: GROUP, topic: 0, pattern: None }]
        },
    },
    Allowed {
        name: "a transaction is described without the partitions of a deleted topic",
        reason: "It knows topics by id, so that it never marks a new topic of the same name.",
        explains: |one| {
            matches!(one.step, Step::DescribeTransaction { .. })
                && one.field == "partitions"
                && one.follows(|step| matches!(step, Step::DeleteTopic { .. }))
        },
        diverges: false,
        example: || {
            with_transaction(&[
                Step::DeleteTopic { topic: 0, version: 5 },
                Step::DescribeTransaction { producer: 0 },
            ])
        },
    },
    Allowed {
        name: "the empty group id is refused before the configs that are given for it",
        reason: "Kafka refuses it too, but reports a list that cannot be edited first.",
        explains: |one| {
            matches!(one.step, Step::EditConfigs { resource: Resource::Group(Group::Empty), .. })
                && one.errors_are("40", "42")
        },
        diverges: false,
        example: || {
            let edits = vec![Edit::Append(("cleanup.policy", "delete"))];
            vec![Step::EditConfigs { resource: Resource::Group(Group::Empty), edits }]
        },
    },
    Allowed {
        name: "a lookup by time reads a stored record that is over max.decompressed.message.bytes",
        reason: "The limit is on what producers send. Once it is lowered, Kafka fails lookups among older records.",
        explains: |one| matches!(one.step, Step::ListOffsets { .. }) && one.errors_are("87", "0"),
        diverges: false,
        example: || {
            let large =
                Batch { codec: Compression::Gzip, ..batch(&[Record { value: Value::Noise, ..RECORD }]) };
            let edits = vec![Edit::Set(("max.decompressed.message.bytes", "2000"))];
            vec![
                create(&[]),
                produce(large, Writer::Plain),
                Step::EditConfigs { resource: Resource::Topic(0), edits },
                Step::ListOffsets { at: AT, time: -3, read_committed: false, version: 9 },
            ]
        },
    },
    Allowed {
        name: "a group id may hold no control character",
        reason: "Ids are shown in terminals and logs.",
        explains: |one| {
            matches!(one.step, Step::Commit { group: Group::WithNewline, .. }) && one.errors_are("0", "24")
        },
        diverges: true,
        example: || vec![create(&[]), commit(Group::WithNewline)],
    },
];
