//! The change records of one delta, and the image as they leave it.

use anabranch_api::TopicId;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{AuditRecord, Change, Delta, Leadership};
use anabranch_cluster::Image;
use anabranch_cluster::config::TopicConfig;

/// An odd constant with well-mixed bits, from PCG's 128-bit generator.
const ID_MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;

/// How many leaderships the image remembers. Of a node that was away for longer, only the version is checked.
const REMEMBERED_LEADERSHIPS: usize = 128;

/// A delta in the making. Each record goes through the code that replays it, so later decisions in
/// the same delta see it, and a record that could not be replayed is never proposed.
#[derive(Clone, Debug)]
pub struct Draft {
    image: Image,
    changes: Vec<Change>,
    seed: u128,
    /// The configs that were asked for last. A change to many partitions goes through them topic by topic.
    config: Option<(TopicId, TopicConfig)>,
}

impl Draft {
    /// An empty draft on top of `image`. New ids derive from `seed`, which must be random.
    pub fn new(image: &Image, seed: u128) -> Self {
        Self { image: image.clone(), changes: Vec::new(), seed, config: None }
    }

    /// Records in the image that a leadership begins with this delta, if it is that leadership's first.
    pub fn sign(&mut self, leadership_id: u64) {
        if self.changes.is_empty() {
            return;
        }
        let Some(mut cluster) = self.image.cluster.clone() else { return };
        let leaderships = &mut cluster.leaderships;
        if leaderships.last().is_none_or(|last| last.id != leadership_id) {
            leaderships.push(Leadership { id: leadership_id, first_version: self.version() });
            leaderships.drain(..leaderships.len().saturating_sub(REMEMBERED_LEADERSHIPS));
            self.push(Kind::Cluster(cluster));
        }
    }

    /// Gives the controller's own audit records their time, since it has no clock. Call it last.
    pub fn date_audit_records(&mut self, now_ms: i64) {
        for change in &mut self.changes {
            if let Some(Kind::AuditRecord(record @ AuditRecord { time_ms: 0, .. })) = &mut change.change {
                record.time_ms = now_ms;
            }
        }
    }

    /// The delta to commit, if anything changed.
    pub fn finish(self) -> Option<Delta> {
        let version = self.version();
        (!self.changes.is_empty()).then_some(Delta { version, changes: self.changes })
    }

    /// The image with the changes so far. It keeps the version that the draft began from.
    pub(super) fn image(&self) -> &Image {
        &self.image
    }

    /// The version that this draft has once it is committed.
    pub(super) fn version(&self) -> u64 {
        self.image.version + 1
    }

    /// The version that shows the changes so far, of which there may be none.
    pub(super) fn version_so_far(&self) -> u64 {
        self.image.version + u64::from(!self.changes.is_empty())
    }

    /// Gives the first delta of a cluster another version than 1.
    pub(super) fn found_at(&mut self, version: u64) {
        assert!(self.image.version == 0 && self.changes.is_empty(), "a cluster is founded once");
        self.image.version = version - 1;
    }

    /// The topic must exist.
    pub(super) fn config_of(&mut self, topic: TopicId) -> &TopicConfig {
        self.config.take_if(|(cached, _)| *cached != topic);
        &self.config.get_or_insert_with(|| (topic, self.image.topic_config(&self.image.topics[&topic]))).1
    }

    pub(super) fn push(&mut self, kind: Kind) {
        self.config.take_if(|_| !matches!(kind, Kind::Partition(_)));
        super::invariants::check(&self.image, &kind);
        let change = Change { change: Some(kind) };
        let applied = self.image.load(self.image.version, std::slice::from_ref(&change));
        applied.expect("the controller writes only records that apply");
        self.changes.push(change);
    }

    /// A new id. Like Kafka's, it never prints with a leading `-`, which tools would take for a flag.
    pub(super) fn fresh_id(&mut self) -> TopicId {
        loop {
            self.seed = self.seed.wrapping_mul(ID_MULTIPLIER).wrapping_add(1);
            let id = TopicId(self.seed.to_be_bytes());
            if !id.to_string().starts_with('-') {
                return id;
            }
        }
    }
}
