//! Audit records, from their commit until they are in their topic.

use anabranch_api::internal::{AuditOutcome, AuditRecord, Change};
use anabranch_api::v1::CreateTopicRequest;
use prost::Message;

use super::*;
use crate::controller::audit::MAX_PENDING_BYTES;

impl Cluster {
    /// The record's id is the topic's name, and so is the request's.
    fn create_audited(&mut self, name: &str, validate_only: bool, detail_bytes: usize) -> Result<()> {
        let creation = CreateTopicRequest {
            name: name.into(),
            request_id: name.into(),
            validate_only,
            ..Default::default()
        };
        let record = AuditRecord {
            id: name.into(),
            details: vec!["a".repeat(detail_bytes)],
            count: 1,
            ..Default::default()
        };
        let request = AlterRequest {
            request: Some(Request::CreateTopic(creation)),
            is_automatic: false,
            audit_records: vec![record],
        };
        self.change(|controller, draft| controller.alter(draft, request)).map(drop)
    }

    fn remove_audit_records(&mut self, through: &str) {
        self.change(|controller, draft| Ok(controller.remove_audit_records(draft, through.into()))).unwrap();
    }

    fn pending_audit(&self) -> Vec<&str> {
        self.image.pending_audit.iter().map(|record| record.id.as_str()).collect()
    }
}

fn with_a_broker() -> Cluster {
    let mut cluster = Cluster::new(1);
    cluster.register(registration(Role::Broker, Some(1), "first")).unwrap();
    cluster
}

#[test]
fn a_record_is_committed_once_with_its_change_and_stays_until_it_is_delivered() {
    let mut cluster = with_a_broker();
    cluster.create_audited("rehearsed", true, 0).unwrap();
    cluster.create_audited("not a name", false, 0).unwrap_err();
    for name in ["a", "a", "b", "c"] {
        cluster.create_audited(name, false, 0).unwrap();
    }
    assert_eq!(cluster.pending_audit(), ["a", "b", "c"]);

    for through in ["b", "b", "a"] {
        cluster.remove_audit_records(through);
        assert_eq!(cluster.pending_audit(), ["c"]);
    }
    let mut restored = Cluster { image: Image::default(), ..Cluster::new(1) };
    restored.fail_over();
    let restore = |controller: &mut Controller, draft: &mut Draft| {
        controller.restore(draft, &cluster.image, 0, 0);
        Ok(())
    };
    restored.change(restore).unwrap();
    assert_eq!(restored.pending_audit(), ["c"]);
}

#[test]
fn past_the_limit_no_change_is_refused_and_the_loss_is_counted() {
    let mut cluster = with_a_broker();
    for number in 0..12 {
        cluster.create_audited(&format!("t{number}"), false, MAX_PENDING_BYTES / 8).unwrap();
    }
    let pending = &cluster.image.pending_audit;
    assert!(pending.bytes() <= MAX_PENDING_BYTES && cluster.pending_audit().contains(&"t11"));
    assert!(pending.iter().any(|record| record.action == "DropAuditRecords"));
    assert_eq!(pending.iter().map(|record| record.count).sum::<u64>(), 12);
}

#[test]
fn records_as_version_2_stored_them_are_read() {
    let stored: [&[u8]; 3] =
        [b"\xca\x01\x03\x0a\x01a", b"\xca\x01\x0a\x0a\x01b\x42\x01x\x58\x01\x68\x01", b"\xd2\x01\x01a"];
    let mut image = Image::default();
    image.load(1, &stored.map(|bytes| Change::decode(bytes).unwrap())).unwrap();
    let outcome = AuditOutcome::Succeeded.into();
    let expected =
        AuditRecord { id: "b".into(), action: "x".into(), outcome, count: 1, ..Default::default() };
    assert_eq!(Vec::from_iter(image.pending_audit.iter()), [&expected]);
}
