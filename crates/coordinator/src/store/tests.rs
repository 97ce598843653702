//! The stored format: a format's bytes never change, and a newer format is refused.

use anabranch_api::internal::{ClassicPhase, ClassicProtocol, ShareSummary, StoredClassic, StoredMove};

use super::*;

/// A key and a value on each line, in hexadecimal.
const FORMAT_1: &str = include_str!("format-1.hex");
const FORMAT_2: &str = include_str!("format-2.hex");

fn sample() -> Vec<Change> {
    let partition = PartitionId { topic: TopicId([7; 16]), index: 2 };
    let ownership = Ownership { assigned: MemberEpoch(3), revoked: Some(MemberEpoch(4)) };
    let member = StoredMember {
        instance_id: "i".into(),
        replaced_member_id: "r".into(),
        client_id: "c".into(),
        host: "h".into(),
        topics: vec!["t".into()],
        pattern: "p".into(),
        session_timeout_ms: 100,
        progress_timeout_ms: 101,
        ..StoredMember::default()
    };
    let assignment = MemberAssignment {
        epoch: MemberEpoch(4),
        target: vec![partition],
        owned: [(partition, ownership)].into(),
    };
    let moved =
        StoredMove { topic_id: partition.topic.to_bytes(), partition: 2, old_offset: Some(1), new_offset: 5 };
    let polling = StoredMember {
        uses_kafka_protocol: true,
        away: true,
        rack: "k".into(),
        assignor: "range".into(),
        ..StoredMember::default()
    };
    let classic_state = StoredClassic {
        phase: ClassicPhase::Stable.into(),
        protocol_type: "y".into(),
        protocol: "p".into(),
        leader: "m".into(),
        steering: Default::default(),
    };
    let classic = StoredClassicMember {
        instance_id: "i".into(),
        client_id: "c".into(),
        host: "h".into(),
        session_timeout_ms: 100,
        rebalance_timeout_ms: 101,
        protocols: vec![ClassicProtocol { name: "p".into(), metadata: "d".into() }],
        assignment: "a".into(),
        principal: String::new(),
    };
    vec![
        Change::Info(Some(StoredGroup {
            epoch: 4,
            rebalance_cause: "why".into(),
            rebalance_time_ms: 9,
            classic: None,
            share: false,
        })),
        Change::Member("m".into(), Some(member)),
        Change::Assignment("m".into(), Some(assignment)),
        Change::LastCommit("m".into(), Some(StoredLastCommit { sequence: 6, time_ms: 9 })),
        Change::Offset(
            partition,
            Some(StoredOffset { offset: 5, leader_epoch: Some(1), metadata: "x".into(), time_ms: 9 }),
        ),
        Change::Offset(partition, None),
        Change::Baseline(partition.topic, Some(0)),
        Change::CompletedRequest("q".into(), Some(StoredCompletedRequest { time_ms: 9, moves: vec![moved] })),
        Change::Member("m".into(), Some(polling)),
        Change::Info(Some(StoredGroup { classic: Some(classic_state), ..StoredGroup::default() })),
        Change::ClassicMember("m".into(), Some(classic)),
    ]
}

fn sample_of_format_2() -> Vec<Change> {
    let topic = TopicId([7; 16]);
    let layout = StoredLayout {
        width: 4,
        partitions: 3,
        repeated_records: Some(20),
        repeated_records_estimated: true,
        was_renumbered: false,
    };
    let lane = LaneId { partition: 2, width: Lanes::new(4).unwrap(), slice: 3 };
    let offset = StoredOffset { offset: 5, leader_epoch: Some(1), metadata: "x".into(), time_ms: 9 };
    let restart = (PartitionId::new(topic, 20), Restart { is_released: true, keeps_progress: true });
    vec![
        Change::Layout(topic, Some(layout)),
        Change::LaneOffset(topic, lane, Some(offset)),
        Change::LaneOffset(topic, lane, None),
        Change::Controls(Some(Controls { is_paused: true, restarts: [restart].into() })),
        Change::OwnTopic(topic, true),
    ]
}

fn sample_of_a_share_group() -> Vec<Change> {
    let partition = PartitionId::new(TopicId([7; 16]), 2);
    let member = StoredMember {
        client_id: "c".into(),
        host: "h".into(),
        topics: vec!["t".into()],
        rack: "k".into(),
        ..StoredMember::default()
    };
    let assignment = MemberAssignment { epoch: MemberEpoch(4), target: vec![partition], owned: [].into() };
    let summary = ShareSummary {
        start_offset: 1,
        end_offset: 2,
        end_epoch: Some(3),
        unfinished: 4,
        in_flight: 5,
        delayed: 6,
        blocked: 7,
        dead_letters_pending: 8,
        is_full: true,
        dead_letter_error: "e".into(),
        retried: 11,
        dead_lettered: 12,
        discarded: 13,
        expired: 14,
        backlog_offset: None,
    };
    let state = StoredShareState { summary: Some(summary), writer_id: 9, leader_epoch: 3, sequence: 6 };
    vec![
        Change::Info(Some(StoredGroup { epoch: 4, share: true, ..StoredGroup::default() })),
        Change::Share(ShareChange::Member("m".into(), Some(member))),
        Change::Share(ShareChange::Assignment("m".into(), Some(assignment))),
        Change::Share(ShareChange::Baseline(partition.topic, Some(0))),
        Change::Share(ShareChange::State(partition, Some(state))),
        Change::Share(ShareChange::Chunk(partition, 5, Some("x".into()))),
        Change::Share(ShareChange::Chunk(partition, 5, None)),
    ]
}

fn hex_line(record: &Record) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    format!("{} {}\n", hex(&record.key), record.value.as_deref().map_or("-".into(), hex))
}

/// Checks that each is read back as it was written.
fn hex_lines(changes: Vec<Change>) -> String {
    let line = |change| {
        let record = Record::encode("g", &change);
        assert_eq!(decode(&record.key, record.value.as_deref()), Ok(Some(("g".to_owned(), change))));
        hex_line(&record)
    };
    changes.into_iter().map(line).collect()
}

#[test]
fn each_format_is_written_and_read_as_it_always_was() {
    assert_eq!(hex_line(&Record::claim()) + &hex_lines(sample()), FORMAT_1);
    assert_eq!(hex_lines(sample_of_format_2()) + &hex_lines(sample_of_a_share_group()), FORMAT_2);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let value = GroupValue { format: 3, kind: None }.encode_to_vec();
    let error = decode(&Record::claim().key, Some(&value)).unwrap_err();
    assert!(error.message().contains("has format 3"), "{error}");
}
