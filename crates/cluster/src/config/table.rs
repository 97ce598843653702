//! The table of every config, under Kafka's names and with its defaults.

use anabranch_record::MAX_BATCH_BYTES;

use super::definition::{Definition, cluster, group, topic, tuning};
use super::kind::Kind::{
    self, Boolean, CountOrAutomatic, Int, List, ListOf, Long, OffsetReset, OneOf, Ratio, Text, Url,
};

/// It keeps a topic's description within the 4 MiB that gRPC stubs accept.
pub const MAX_PARTITIONS_PER_TOPIC: i32 = 100_000;

const FOREVER: &str = "9223372036854775807";
const WEEK_MS: &str = "604800000";
const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const CODECS: &[&str] = &["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"];
const LANE_MODES: &[&str] = &["off", "auto", "1", "2", "4", "8", "16", "32", "64", "128", "256"];

const fn int_from(min: i32) -> Kind {
    Int(min, i32::MAX)
}

#[rustfmt::skip]
pub(super) static DEFINITIONS: &[Definition] = &[
    topic("cleanup.policy", "log.cleanup.policy", "delete", ListOf(&["delete", "compact"])).cluster_wide()
        .doc("With delete, retention removes old records. With compact, the last record of each key stays. Both may be given, or neither."),
    topic("compression.type", "compression.type", "producer", OneOf(CODECS)).new_if(|value| value != "producer")
        .doc("The codec in which batches are stored. With producer, each batch keeps the one that it came in."),
    topic("compression.gzip.level", "compression.gzip.level", "-1", Int(-1, 9))
        .doc("The level at which the broker compresses with gzip. -1 is gzip's default."),
    topic("compression.lz4.level", "compression.lz4.level", "9", Int(1, 17))
        .doc("The level at which the broker compresses with LZ4. 9 is the fast compressor, and any other is LZ4 HC."),
    topic("compression.zstd.level", "compression.zstd.level", "3", Int(-131_072, 22))
        .doc("The level at which the broker compresses with zstd."),
    topic("delete.retention.ms", "log.cleaner.delete.retention.ms", "86400000", Long(0)).cluster_wide()
        .doc("How long compaction keeps a tombstone."),
    topic("errors.deadletterqueue.group.enable", "errors.deadletterqueue.group.enable", "false", Boolean).cluster_wide()
        .doc("Whether share groups may write their dead letters to this topic."),
    topic("flush.messages", "log.flush.interval.messages", FOREVER, Long(1)).cluster_wide()
        .doc("Any limit turns write.caching off, and makes acks=1 wait as acks=all does."),
    topic("flush.ms", "log.flush.interval.ms", FOREVER, Long(0)).cluster_wide()
        .doc("Any limit turns write.caching off."),
    topic("internal.segment.bytes", "log.internal.segment.bytes", "-1", int_from(-1)).hidden().new_if(|_| true)
        .doc("It takes the place of segment.bytes, as in Kafka's own tests."),
    topic("local.retention.bytes", "log.local.retention.bytes", "-2", Long(-2))
        .doc("With remote.storage.enable, the size above which a partition's oldest segments leave the disk. -2 is retention.bytes."),
    topic("local.retention.ms", "log.local.retention.ms", "-2", Long(-2))
        .doc("With remote.storage.enable, how long records stay on the disk. -2 is retention.ms."),
    topic("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms", FOREVER, Long(1)).cluster_wide()
        .doc("The longest that a record waits for compaction."),
    topic("max.decompressed.message.bytes", "max.decompressed.message.bytes", "2147483639", int_from(1))
        .doc("The largest record in a compressed batch."),
    topic("max.message.bytes", "message.max.bytes", "1048588", int_from(0))
        .new_if(|value| value.parse().is_ok_and(|bytes: usize| bytes > MAX_BATCH_BYTES))
        .doc("The largest batch, both as sent and as stored. A batch over 32 MiB is refused whatever this says."),
    topic("message.timestamp.after.max.ms", "log.message.timestamp.after.max.ms", "3600000", Long(0))
        .doc("How far a record's timestamp may be ahead of the broker's clock."),
    topic("message.timestamp.before.max.ms", "log.message.timestamp.before.max.ms", FOREVER, Long(0))
        .doc("How far a record's timestamp may be behind the broker's clock."),
    topic("message.timestamp.type", "log.message.timestamp.type", "CreateTime", OneOf(&["CreateTime", "LogAppendTime"]))
        .doc("Whether a record keeps its producer's timestamp, or gets the time of its append."),
    topic("min.cleanable.dirty.ratio", "log.cleaner.min.cleanable.ratio", "0.5", Ratio).cluster_wide()
        .doc("The part of a log that must be uncompacted before compaction runs."),
    topic("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms", "0", Long(0)).cluster_wide()
        .doc("How long a record is safe from compaction."),
    topic("min.insync.replicas", "min.insync.replicas", "1", int_from(1)).cluster_wide()
        .doc("How many replicas must be in sync for a write to commit. Unless it is set, it is 2 with three replicas or more."),
    topic("remote.log.copy.disable", "remote.log.copy.disable", "false", Boolean).cluster_wide()
        .doc("Whether the topic's new records stay out of the bucket, and so out of the backup."),
    topic("remote.log.delete.on.disable", "remote.log.delete.on.disable", "false", Boolean).cluster_wide()
        .doc("Whether remote.storage.enable may be turned off while some records are only in the bucket. Those are deleted."),
    topic("remote.storage.enable", "log.remote.storage.enable", "false", Boolean).cluster_wide().new_if(|value| value == "true")
        .doc("Whether records may leave the brokers' disks once they are in the bucket."),
    topic("retention.bytes", "log.retention.bytes", "-1", Long(i64::MIN))
        .doc("The size above which a partition's oldest segments are deleted. A negative number is no limit."),
    topic("retention.ms", "log.retention.ms", WEEK_MS, Long(-1)).also(&[("log.retention.minutes", MINUTE), ("log.retention.hours", HOUR)])
        .doc("How long records are kept, by their timestamps. -1 is no limit."),
    topic("schema.validation", "log.schema.validation", "none", OneOf(&["none", "id", "full"])).cluster_wide().hidden()
        .new_if(|_| true)
        .doc("With id, a value must name a schema of the subject TOPIC-value. With full, it must also decode under that schema."),
    topic("segment.bytes", "log.segment.bytes", "1073741824", int_from(1024))
        .doc("The size at which a new segment begins."),
    topic("segment.ms", "log.roll.ms", WEEK_MS, Long(1)).also(&[("log.roll.hours", HOUR)])
        .doc("The age at which a new segment begins."),
    topic("unclean.leader.election.enable", "unclean.leader.election.enable", "false", Boolean).cluster_wide()
        .new_if(|value| value == "true")
        .doc("Whether a replica that is out of sync leads when no other can. The records that it lacks are then lost."),
    topic("write.caching", "log.write.caching", "false", Boolean).cluster_wide()
        .doc("Whether records are acknowledged before they are synced, so that a power cut can lose them."),

    topic("file.delete.delay.ms", "log.segment.delete.delay.ms", "60000", Long(0)).inert(),
    topic("follower.replication.throttled.replicas", "follower.replication.throttled.replicas", "", List).inert(),
    topic("index.interval.bytes", "log.index.interval.bytes", "4096", int_from(0)).inert(),
    topic("leader.replication.throttled.replicas", "leader.replication.throttled.replicas", "", List).inert(),
    topic("preallocate", "log.preallocate", "false", Boolean).inert(),
    topic("remote.copy.lag.bytes", "log.remote.copy.lag.bytes", "-1", Long(-1)).inert(),
    topic("remote.copy.lag.ms", "log.remote.copy.lag.ms", "0", Long(-1)).inert(),
    topic("segment.index.bytes", "log.index.size.max.bytes", "10485760", int_from(4)).inert(),
    topic("segment.jitter.ms", "log.roll.jitter.ms", "0", Long(0)).also(&[("log.roll.jitter.hours", HOUR)]).inert(),

    group("consumer.assignment.interval.ms", "group.consumer.assignment.interval.ms", "0", int_from(0)).inert(),
    group("consumer.heartbeat.interval.ms", "group.consumer.heartbeat.interval.ms", "5000", Int(10, 1_800_000)).new_if(|_| true)
        .doc("How often a KIP-848 member sends a heartbeat. Unless it is set, it is at most a sixth of the session timeout."),
    group("consumer.session.timeout.ms", "group.consumer.session.timeout.ms", "45000", Int(1000, 1_800_000))
        .doc("How long a KIP-848 member may go without a heartbeat."),
    group("errors.deadletterqueue.copy.record.enable", "group.errors.deadletterqueue.copy.record.enable", "false", Boolean).new_if(|_| true)
        .doc("Whether a share group's dead letter has the record's key, value and headers, besides where it came from."),
    group("errors.deadletterqueue.topic.name", "group.errors.deadletterqueue.topic.name", "", Text).new_if(|_| true)
        .doc("The topic for the records that a share group rejects or gives up on. If it is empty, they are discarded."),
    group("lanes", "group.lanes", "off", OneOf(LANE_MODES)).also(&[("lanes", 1)]).new_if(|_| true)
        .doc("Into how many lanes the group divides each partition, by key. With auto, enough to give every member work."),
    group("lanes.client.ids", "group.lanes.client.ids", "", List).new_if(|_| true)
        .doc("The group's Kafka clients, as CLIENT-ID, User:NAME or User:NAME/CLIENT-ID, with * for any text. If it is empty, they are those with Java's default client id."),
    group("share.assignment.interval.ms", "group.share.assignment.interval.ms", "1000", int_from(0)).new_if(|_| true).inert(),
    group("share.auto.offset.reset", "group.share.auto.offset.reset", "latest", OffsetReset).new_if(|_| true)
        .doc("Where a share group begins to read a topic."),
    group("share.delay.enable", "group.share.delay.enable", "true", Boolean).new_if(|_| true)
        .doc("Whether a record with the header anabranch.deliver-at waits for that time."),
    group("share.delivery.count.limit", "group.share.delivery.count.limit", "5", int_from(2)).new_if(|_| true)
        .doc("How often a record is delivered before the share group gives up on it."),
    group("share.heartbeat.interval.ms", "group.share.heartbeat.interval.ms", "5000", int_from(1)).new_if(|_| true)
        .doc("How often a share group's member sends a heartbeat."),
    group("share.isolation.level", "group.share.isolation.level", "read_uncommitted", OneOf(&["read_committed", "read_uncommitted"])).new_if(|_| true)
        .doc("Whether a share group is given the records of open and aborted transactions."),
    group("share.order", "group.share.order", "none", OneOf(&["none", "key"])).new_if(|_| true)
        .doc("With key, a record is delivered only once every earlier record of its key, in its partition, is finished."),
    group("share.partition.max.record.locks", "group.share.partition.max.record.locks", "2000", int_from(100)).new_if(|_| true)
        .doc("How many records of a partition a share group may have in flight."),
    group("share.record.lock.duration.ms", "group.share.record.lock.duration.ms", "30000", int_from(1000)).new_if(|_| true)
        .doc("How long a member has to acknowledge a record, or to renew its lock."),
    group("share.renew.acknowledge.enable", "group.share.renew.acknowledge.enable", "true", Boolean).new_if(|_| true)
        .doc("Whether a member may renew a record's lock."),
    group("share.retry.backoff.max.ms", "group.share.retry.backoff.max.ms", "300000", int_from(0)).new_if(|_| true)
        .doc("The longest that a released record waits."),
    group("share.retry.backoff.ms", "group.share.retry.backoff.ms", "0", int_from(0)).new_if(|_| true)
        .doc("How long a record waits after its first release, or the end of its first lock. The wait doubles each time."),
    group("share.session.timeout.ms", "group.share.session.timeout.ms", "45000", int_from(1)).new_if(|_| true)
        .doc("How long a share group's member may go without a heartbeat."),

    cluster("auto.create.topics.enable", "true", Boolean)
        .doc("Whether a topic is created when a client first asks for it."),
    cluster("auto.leader.rebalance.enable", "true", Boolean)
        .doc("Whether leadership returns to each partition's preferred replica."),
    cluster("auto.replica.balance.delay.ms", "300000", Long(0)).new_if(|_| true)
        .doc("How long the cluster must have been healthy, with no broker starting, before a new broker is given its share."),
    cluster("auto.replica.balance.enable", "true", Boolean).new_if(|_| true)
        .doc("Whether a new broker is given its share of the existing replicas."),
    cluster("auto.replica.max.moves", "20", Int(1, 1000)).new_if(|_| true)
        .doc("How many partitions the cluster moves at a time for new brokers, and how many for a broker that is down."),
    cluster("auto.replica.rebuild.delay.ms", "1800000", Long(1000)).new_if(|_| true)
        .doc("How long a broker must have been the only one down before its replicas are rebuilt elsewhere."),
    cluster("auto.replica.rebuild.enable", "true", Boolean).new_if(|_| true)
        .doc("Whether the replicas of a broker that stays down are rebuilt on other brokers."),
    cluster("default.replication.factor", "-1", CountOrAutomatic)
        .doc("How many replicas a new topic gets. Unless it is set to other than -1, it is 3, or the number of brokers if that is less."),
    cluster("delete.topic.enable", "true", Boolean).new_if(|value| value == "false")
        .doc("Whether topics may be deleted."),
    cluster("errors.deadletterqueue.auto.create.topics.enable", "false", Boolean).new_if(|_| true)
        .doc("Whether a share group's dead-letter topic is created when it is first needed."),
    cluster("errors.deadletterqueue.topic.name.prefix", "dlq.", Text).new_if(|_| true)
        .doc("How the name of a share group's dead-letter topic must begin."),
    cluster("group.max.session.timeout.ms", "1800000", int_from(1)).new_if(|_| true)
        .doc("The longest session timeout that a member of a classic group may ask for."),
    cluster("group.max.size", "10000", Int(1, 100_000)).also(&[("group.consumer.max.size", 1)])
        .doc("The most members in a classic or consumer group."),
    cluster("group.min.session.timeout.ms", "6000", int_from(0)).new_if(|_| true)
        .doc("The shortest session timeout that a member of a classic group may ask for."),
    cluster("group.share.max.assignment.interval.ms", "15000", int_from(0)).new_if(|_| true)
        .doc("The highest share.assignment.interval.ms that a group may have of its own."),
    cluster("group.share.max.delivery.count.limit", "10", Int(5, 25)).new_if(|_| true)
        .doc("The highest share.delivery.count.limit that a group may have of its own."),
    cluster("group.share.max.heartbeat.interval.ms", "15000", int_from(1)).new_if(|_| true)
        .doc("The highest share.heartbeat.interval.ms that a group may have of its own."),
    cluster("group.share.max.partition.max.record.locks", "4000", Int(2000, 10_000)).new_if(|_| true)
        .doc("The highest share.partition.max.record.locks that a group may have of its own."),
    cluster("group.share.max.record.lock.duration.ms", "60000", Int(30_000, 3_600_000)).new_if(|_| true)
        .doc("The highest share.record.lock.duration.ms that a group may have of its own."),
    cluster("group.share.max.session.timeout.ms", "60000", int_from(1)).new_if(|_| true)
        .doc("The highest share.session.timeout.ms that a group may have of its own."),
    cluster("group.share.max.share.sessions", "2000", int_from(1)).per_broker().new_if(|_| true)
        .doc("How many share sessions a broker keeps. Each Kafka client has one with each leader that it reads from."),
    cluster("group.share.max.size", "200", Int(1, 1000)).new_if(|_| true)
        .doc("The most members in a share group."),
    cluster("group.share.max.waiting.records", "4000000", int_from(0)).per_broker().new_if(|_| true)
        .doc("How many delayed and blocked records a broker keeps track of, over all share groups and partitions."),
    cluster("group.share.min.assignment.interval.ms", "0", int_from(0)).new_if(|_| true)
        .doc("The lowest share.assignment.interval.ms that a group may have of its own."),
    cluster("group.share.min.delivery.count.limit", "2", Int(2, 5)).new_if(|_| true)
        .doc("The lowest share.delivery.count.limit that a group may have of its own."),
    cluster("group.share.min.heartbeat.interval.ms", "5000", int_from(1)).new_if(|_| true)
        .doc("The lowest share.heartbeat.interval.ms that a group may have of its own."),
    cluster("group.share.min.partition.max.record.locks", "100", Int(100, 2000)).new_if(|_| true)
        .doc("The lowest share.partition.max.record.locks that a group may have of its own."),
    cluster("group.share.min.record.lock.duration.ms", "15000", Int(1000, 30_000)).new_if(|_| true)
        .doc("The lowest share.record.lock.duration.ms that a group may have of its own."),
    cluster("group.share.min.session.timeout.ms", "45000", int_from(1)).new_if(|_| true)
        .doc("The lowest share.session.timeout.ms that a group may have of its own."),
    cluster("group.share.partition.max.waiting.records", "1000000", Int(100, 1_000_000)).new_if(|_| true)
        .doc("How many delayed and blocked records of one partition a share group reads past."),
    cluster("lanes.fetch.interval.ms", "20", Int(0, 60_000))
        .doc("How long a consumer that has caught up with its lanes waits for more."),
    cluster("leader.replication.throttled.rate", "104857600", Long(1)).per_broker()
        .doc("The bytes a second of existing records that a broker sends for reassignments."),
    cluster("max.groups", "1600000", int_from(1))
        .doc("The most groups in the cluster."),
    // The top keeps the delta for the failure of a broker that holds them all within one message.
    cluster("max.partitions", "500000", Int(1, 500_000))
        .doc("The most partitions in the cluster, with lanes and internal topics."),
    cluster("num.partitions", "1", Int(1, MAX_PARTITIONS_PER_TOPIC))
        .doc("How many partitions a new topic gets."),
    cluster("offset.metadata.max.bytes", "4096", Int(0, i16::MAX as i32))
        .doc("The longest metadata of a committed offset. As in Kafka, it counts UTF-16 units."),
    cluster("offsets.retention.minutes", "10080", int_from(1))
        .doc("How long a group keeps offsets that no member uses."),
    cluster("remote.cache.bytes", "268435456", Long(16 << 20)).per_broker().new_if(|_| true)
        .doc("The most memory that a broker takes for what it has downloaded from the bucket."),
    cluster("remote.deleted.topic.retention.ms", "86400000", Long(0)).new_if(|_| true)
        .doc("How long a deleted topic's objects stay in the bucket."),
    cluster("remote.storage.url", "", Url).new_if(|_| true)
        .doc("The bucket and prefix that hold the cluster's backup and its topics' history, as in s3://bucket/prefix."),
    cluster("remote.upload.interval.ms", "300000", Int(100, 3_600_000)).new_if(|_| true)
        .doc("How often the cluster commits a restore point to the bucket."),
    cluster("replica.lag.time.max.ms", "10000", Long(500))
        .doc("How long writes wait for a lagging follower before it leaves the ISR."),
    cluster("transaction.max.timeout.ms", "900000", int_from(1))
        .doc("The longest transaction timeout that a producer may ask for."),
    cluster("transactional.id.expiration.ms", "604800000", Long(1000))
        .doc("How long an idle transactional id is kept."),

    tuning("background.threads", "10", int_from(1)),
    tuning("follower.replication.throttled.rate", FOREVER, Long(0)),
    tuning("log.cleaner.backoff.ms", "15000", Long(0)),
    tuning("log.cleaner.dedupe.buffer.size", "134217728", Long(0)),
    tuning("log.cleaner.io.buffer.load.factor", "0.9", Ratio),
    tuning("log.cleaner.io.buffer.size", "524288", int_from(0)),
    tuning("log.cleaner.threads", "1", int_from(0)),
    tuning("num.io.threads", "8", int_from(1)),
    tuning("num.network.threads", "3", int_from(1)),
    tuning("num.recovery.threads.per.data.dir", "2", int_from(1)),
    tuning("num.replica.fetchers", "1", int_from(1)),
    tuning("replica.alter.log.dirs.io.max.bytes.per.second", FOREVER, Long(0)),
];
