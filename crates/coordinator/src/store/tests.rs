//! The stored format: format 1's bytes never change, and a newer format is refused.

use anabranch_api::internal::{ClassicPhase, ClassicProtocol, StoredClassic, StoredMove};

use super::*;

/// A key and a value on each line, in hexadecimal.
const FORMAT_1: &str = include_str!("format-1.hex");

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
    };
    let classic = StoredClassicMember {
        instance_id: "i".into(),
        client_id: "c".into(),
        host: "h".into(),
        session_timeout_ms: 100,
        rebalance_timeout_ms: 101,
        protocols: vec![ClassicProtocol { name: "p".into(), metadata: "d".into() }],
        assignment: "a".into(),
    };
    vec![
        Change::Info(Some(StoredGroup {
            epoch: 4,
            rebalance_cause: "why".into(),
            rebalance_time_ms: 9,
            classic: None,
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

#[test]
fn format_1_is_written_and_read_as_it_always_was() {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let line = |record: &Record| {
        format!("{} {}\n", hex(&record.key), record.value.as_deref().map_or("-".into(), hex))
    };
    let mut text = line(&Record::claim());
    for change in sample() {
        let record = Record::encode("g", &change);
        text += &line(&record);
        assert_eq!(decode(&record.key, record.value.as_deref()), Ok(Some(("g".to_owned(), change))));
    }
    assert_eq!(text, FORMAT_1);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let value = GroupValue { format: 2, kind: None }.encode_to_vec();
    let error = decode(&Record::claim().key, Some(&value)).unwrap_err();
    assert!(error.message().contains("has format 2"), "{error}");
}
