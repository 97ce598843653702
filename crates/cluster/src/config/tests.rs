use anabranch_api::internal::ClusterInfo;
use anabranch_api::v1::{ConfigEntry, ConfigSource};
use anabranch_api::{NodeId, TopicId};
use anabranch_record::{Compression, MAX_BATCH_BYTES, TargetCompression};

use super::*;
use crate::image::Topic;

fn values(pairs: &[(&str, &str)]) -> Values {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

fn topic(internal: bool, configs: &[(&str, &str)]) -> Topic {
    Topic { internal, configs: values(configs), ..Topic::new(TopicId([0; 16]), "t") }
}

fn cluster(settings: &[(&str, &str)]) -> Image {
    let cluster = Some(ClusterInfo { cluster_version: 2, ..Default::default() });
    Image { cluster, settings: values(settings).into(), ..Image::default() }
}

fn named<'a>(entries: &'a [ConfigEntry], name: &str) -> &'a ConfigEntry {
    entries.iter().find(|entry| entry.name == name).unwrap()
}

#[test]
fn every_default_passes_its_own_check_and_all_that_is_described_is_documented() {
    let image = cluster(&[]);
    for definition in DEFINITIONS {
        Scope::Cluster.check(&image, &values(&[(definition.cluster_name, definition.default)])).unwrap();
        assert!(!definition.documentation.is_empty(), "{}", definition.cluster_name);
    }
    for entry in image.describe_broker_configs(NodeId(1), Some("/logs".into())) {
        assert!(Scope::Broker.explain(&entry.name).is_some(), "{}", entry.name);
    }
    assert_eq!(image.cluster_settings().offsets_retention_ms, 7 * 24 * 3_600_000);
}

#[test]
fn a_topics_config_beats_a_brokers_which_beats_the_clusters_which_beats_the_default() {
    let mut image = cluster(&[("log.retention.ms", "5"), ("log.segment.bytes", "2048")]);
    let on_broker = values(&[("log.retention.ms", "6"), ("log.segment.bytes", "4096")]);
    image.broker_configs.insert(NodeId(1), on_broker.into());
    let topic = topic(false, &[("retention.ms", "-1"), ("cleanup.policy", "compact, delete")]);
    let config = image.topic_config_on(NodeId(1), &topic);
    assert_eq!((config.retention_ms, config.segment_bytes, config.max_batch_bytes), (None, 4096, 1_048_588));
    assert!(config.compact && config.delete);
    assert_eq!(image.topic_config_on(NodeId(2), &topic).segment_bytes, 2048);

    let entries = image.describe_topic_configs(Some(NodeId(1)), &topic);
    let retention = named(&entries, "retention.ms");
    let synonyms: Vec<_> = retention.synonyms.iter().map(|synonym| &*synonym.value).collect();
    assert_eq!((retention.source(), synonyms), (ConfigSource::Topic, vec!["-1", "6", "5", "604800000"]));
    assert_eq!(named(&entries, "cleanup.policy").value, "compact,delete");
}

#[test]
fn the_spelling_with_the_finest_unit_is_in_force_and_a_change_to_another_leaves_it() {
    let mut image = cluster(&[("log.retention.ms", "-1")]);
    for (set, unset, retention_ms, hours) in [
        (None, Some("log.retention.hours"), None, "-1"),
        (Some(("log.retention.hours", "48")), None, None, "-1"),
        (None, Some("log.retention.ms"), Some(172_800_000), "48"),
        (Some(("log.retention.minutes", "90")), Some("log.retention.hours"), Some(5_400_000), "2"),
    ] {
        let set = values(set.as_slice());
        let unset = unset.map(String::from);
        let edited = Scope::Cluster.edit(&image, (*image.settings).clone(), set, unset.as_slice());
        image.settings = edited.unwrap().into();
        assert_eq!(image.topic_config(&topic(false, &[])).retention_ms, retention_ms);
        let described = image.describe_broker_configs(NodeId(1), None);
        assert_eq!(named(&described, "log.retention.hours").value, hours);
    }
}

#[test]
fn an_internal_topic_always_syncs_and_never_has_an_unclean_election() {
    let image = cluster(&[("log.write.caching", "true"), ("unclean.leader.election.enable", "true")]);
    let ordinary = image.topic_config(&topic(false, &[]));
    assert!(ordinary.write_caching && ordinary.unclean_leader_election);
    let internal = image.topic_config(&topic(true, &[("write.caching", "true")]));
    assert!(!internal.write_caching && !internal.unclean_leader_election);
}

#[test]
fn a_limit_on_what_may_be_unsynced_turns_write_caching_off() {
    let resolve = |limit| cluster(&[]).topic_config(&topic(false, &[("write.caching", "true"), limit]));
    let by_count = resolve(("flush.messages", "1"));
    let by_time = resolve(("flush.ms", "1000"));
    assert_eq!((by_count.write_caching, by_count.syncs_every_ack), (false, true));
    assert_eq!((by_time.write_caching, by_time.syncs_every_ack), (false, false));
}

#[test]
fn a_codec_goes_with_its_own_level_and_a_batch_stays_within_what_can_be_replicated() {
    let configs = [
        ("compression.type", "gzip"),
        ("compression.gzip.level", "2"),
        ("compression.zstd.level", "7"),
        ("max.message.bytes", "2147483647"),
    ];
    let config = cluster(&[]).topic_config(&topic(false, &configs));
    assert_eq!(config.compression, Some(TargetCompression { codec: Compression::Gzip, level: Some(2) }));
    assert_eq!(config.max_batch_bytes, MAX_BATCH_BYTES);
}

#[test]
fn a_heartbeat_interval_always_fits_in_the_session() {
    let interval = |settings| cluster(settings).group_config("g").heartbeat_interval_ms;
    let short_session = ("group.consumer.session.timeout.ms", "6000");
    assert_eq!(interval(&[]), 5000);
    assert_eq!(interval(&[short_session]), 1000);
    let [fitting, too_long] =
        ["5999", "6000"].map(|ms| [short_session, ("group.consumer.heartbeat.interval.ms", ms)]);
    assert_eq!(cluster(&fitting).group_config("g").heartbeat_interval_ms, 5999);
    assert_eq!(cluster(&too_long).group_config("g").heartbeat_interval_ms, 1000);
}

#[test]
fn a_bad_config_is_refused_with_what_is_allowed() {
    let message = |scope: Scope, name, value| {
        scope.check(&cluster(&[]), &values(&[(name, value)])).unwrap_err().message().to_owned()
    };
    assert_eq!(
        message(Scope::Topic, "retention.ms", "1d"),
        "retention.ms must be a whole number of at least -1, not \"1d\""
    );
    assert!(message(Scope::Topic, "min.cleanable.dirty.ratio", "NaN").contains("from 0 to 1"));
    assert!(message(Scope::Topic, "cleanup.policy", "archive").contains("compact"));
    assert!(message(Scope::Topic, "remote.storage.enable", "true").contains("needs a bucket"));
    assert!(message(Scope::Cluster, "remote.storage.url", "/mnt/backup").contains("file:///"));
    assert!(message(Scope::Topic, "retention", "1").contains("retention.ms"));
    assert!(message(Scope::Group, "retention.ms", "1").contains("consumer.session.timeout.ms"));
    assert!(message(Scope::Broker, "log.cleanup.policy", "compact").contains("--entity-default"));
}

#[test]
fn what_the_first_release_would_ignore_waits_for_cluster_version_2() {
    let mut image = cluster(&[]);
    image.cluster.as_mut().unwrap().cluster_version = 1;
    for (scope, name, value) in [
        (Scope::Topic, "compression.type", "zstd"),
        (Scope::Topic, "max.message.bytes", "33554433"),
        (Scope::Topic, "unclean.leader.election.enable", "TRUE"),
        (Scope::Cluster, "log.retention.hours", "1"),
        (Scope::Group, "consumer.session.timeout.ms", "50000"),
        (Scope::Broker, "message.max.bytes", "1"),
    ] {
        let refusal = scope.check(&image, &values(&[(name, value)])).unwrap_err();
        assert!(refusal.message().contains("raise-version 2"), "{refusal}");
    }
    let old = values(&[("compression.type", "producer"), ("max.message.bytes", "33554432")]);
    assert_eq!(Scope::Topic.check(&image, &old), Ok(()));
}

/// As cluster version 2 stores them, in the Raft log, its snapshots and backups.
#[test]
fn stored_configs_of_a_broker_and_a_group_still_load() {
    use anabranch_api::internal::Delta;
    use prost::Message;
    const STORED: &[u8] = b"\x08\x01\x12\x1c\x6a\x1a\x08\x07\x12\x16\x0a\x11message.max.bytes\x12\x019\
        \x12\x2a\x72\x28\x0a\x01g\x12\x23\x0a\x1bconsumer.session.timeout.ms\x12\x049000";
    let mut image = Image::default();
    image.apply(&Delta::decode(STORED).unwrap()).unwrap();
    assert_eq!(image.topic_config_on(NodeId(7), &topic(false, &[])).max_batch_bytes, 9);
    assert_eq!(image.group_config("g").session_timeout_ms, 9000);

    let mut rebuilt = Image::default();
    rebuilt.load(image.version, &image.snapshot().collect::<Vec<_>>()).unwrap();
    assert_eq!(rebuilt, image);
}

#[test]
fn a_share_groups_own_configs_stay_within_the_clusters_bounds() {
    let edit = |image: &Image, set| Scope::Group.edit(image, Values::new(), values(set), &[]);
    let short_lock = [("share.record.lock.duration.ms", "1000")];
    let refusal = edit(&cluster(&[]), &short_lock).unwrap_err();
    assert!(refusal.message().contains("group.share.min.record.lock.duration.ms"), "{refusal}");
    assert!(edit(&cluster(&[]), &[("errors.deadletterqueue.topic.name", "__dlq")]).is_err());
    let short_sessions = cluster(&[("group.share.min.session.timeout.ms", "1000")]);
    assert!(edit(&short_sessions, &[("share.session.timeout.ms", "5000")]).is_err());
    assert!(edit(&short_sessions, &[("share.session.timeout.ms", "5001")]).is_ok());

    let mut image = cluster(&[("group.share.min.record.lock.duration.ms", "1000")]);
    image.group_configs.insert("g".into(), edit(&image, &short_lock).unwrap().into());
    assert_eq!(image.share_config("g").lock_duration_ms, 1000);
    image.settings = Values::new().into();
    assert_eq!(image.share_config("g").lock_duration_ms, 15_000);
}
