//! Each check fails on a history that has its anomaly, and no other check does.

use super::Anomaly::*;
use super::*;

const PARTITION: Partition = Partition { topic: "t", index: 0 };

fn id(sequence: u64) -> RecordId {
    RecordId { writer: 1, sequence }
}

fn member(member: u32) -> Reader {
    Reader { group: "g", member, turn: 0 }
}

fn span(seconds: Range<u64>) -> Span {
    Duration::from_secs(seconds.start)..Duration::from_secs(seconds.end)
}

fn acknowledged(sequence: u64, offset: i64) -> Event {
    Event::Acknowledged { id: id(sequence), offset: Some(offset) }
}

fn read(by: u32, offset: i64) -> Event {
    Event::Read { reader: member(by), offset, id: id(offset as u64) }
}

fn commit(by: u32, offset: i64, seconds: Range<u64>) -> Event {
    Event::Committed { reader: member(by), offset, during: span(seconds) }
}

/// Records 0 to 3 were sent, and the log holds `sequences` from offset 0.
fn anomalies(sequences: &[u64], events: &[Event]) -> Vec<Anomaly> {
    let mut history = History::default();
    let sent = (0..4).map(|sequence| Event::Sent(id(sequence)));
    sent.chain(events.iter().cloned()).for_each(|event| history.add(PARTITION, event));
    let records = (0..).zip(sequences.iter().copied().map(id)).collect();
    let outcomes = [(PARTITION, Outcome { records, ..Outcome::default() })].into();
    history.check(&outcomes).iter().map(|violation| violation.anomaly).collect()
}

#[test]
fn an_acknowledged_record_must_be_stored_where_it_was_said_to_be_and_another_need_not_be_stored() {
    assert_eq!(anomalies(&[0, 2], &[acknowledged(0, 0)]), []);
    assert_eq!(anomalies(&[0, 2], &[acknowledged(1, 1)]), [Lost]);
    assert_eq!(anomalies(&[0, 2], &[Event::Acknowledged { id: id(1), offset: None }]), [Lost]);
    assert_eq!(anomalies(&[0, 2], &[acknowledged(2, 2)]), [Moved]);
}

#[test]
fn a_partition_with_no_outcome_has_lost_its_records() {
    let mut history = History::default();
    history.add(PARTITION, acknowledged(0, 0));
    assert_eq!(history.check(&BTreeMap::new())[0].anomaly, Lost);
}

#[test]
fn the_log_must_hold_only_what_was_sent_once_and_in_order() {
    assert_eq!(anomalies(&[0, 1, 0, 2], &[]), [Duplicated]);
    assert_eq!(anomalies(&[0, 2, 1, 3], &[]), [Reordered]);
    assert_eq!(anomalies(&[0, 9], &[]), [Invented]);
}

#[test]
fn a_record_that_was_read_must_stay_even_if_it_was_never_acknowledged() {
    assert_eq!(anomalies(&[0], &[read(1, 0), read(1, 1)]), [Vanished]);
    assert_eq!(anomalies(&[0, 2], &[read(1, 0), read(1, 1)]), [Vanished]);
}

#[test]
fn only_a_new_turn_may_read_again_and_none_may_leave_a_gap() {
    assert_eq!(anomalies(&[0, 1], &[read(1, 0), read(1, 1), read(2, 1)]), []);
    assert_eq!(anomalies(&[0, 1], &[read(1, 0), read(1, 1), read(1, 1)]), [ReadOutOfOrder]);
    assert_eq!(anomalies(&[0, 1, 2], &[read(1, 0), read(1, 2), read(2, 1)]), [ReadOutOfOrder]);
    assert_eq!(anomalies(&[0, 1, 2], &[read(1, 0), read(2, 2)]), [Unread]);
}

#[test]
fn an_end_offset_may_be_lower_only_than_one_that_it_overlaps() {
    let end = |offset, seconds| Event::SawEnd { offset, during: span(seconds) };
    assert_eq!(anomalies(&[], &[end(5, 1..2), end(4, 0..3), end(5, 4..5)]), []);
    assert_eq!(anomalies(&[], &[end(5, 1..2), end(3, 0..3), end(4, 4..5)]), [EndWentBack]);
}

#[test]
fn a_commit_may_not_be_undone_by_a_failover_or_by_another_member() {
    let saw = |group, offset, seconds| Event::SawCommit { group, offset, during: span(seconds) };
    assert_eq!(anomalies(&[], &[commit(1, 5, 1..3), saw("g", 4, 2..4), saw("other", 0, 5..6)]), []);
    assert_eq!(anomalies(&[], &[commit(1, 5, 1..2), saw("g", 4, 3..4)]), [CommitWentBack]);
    assert_eq!(anomalies(&[], &[commit(1, 5, 1..2), commit(2, 4, 3..4)]), [CommitWentBack]);
}

#[test]
fn members_must_take_turns_to_commit_though_an_answer_may_come_late() {
    assert_eq!(anomalies(&[], &[commit(1, 1, 0..1), commit(2, 3, 3..4), commit(1, 2, 2..9)]), []);
    assert_eq!(anomalies(&[], &[commit(1, 1, 0..1), commit(2, 2, 2..3), commit(1, 3, 4..5)]), [TwoOwners]);
}

#[test]
fn replicas_must_have_the_same_bytes() {
    let found = |third: &[u8]| -> Vec<_> {
        let replicas = [(1, b"abc".to_vec()), (2, b"abc".to_vec()), (3, third.to_vec())].into();
        let outcomes = [(PARTITION, Outcome { replicas, ..Outcome::default() })].into();
        History::default().check(&outcomes).iter().map(|violation| violation.anomaly).collect()
    };
    assert_eq!(
        [found(b"abc"), found(b"abd"), found(b"ab")],
        [vec![], vec![ReplicasDiverged], vec![ReplicasDiverged]]
    );
}
