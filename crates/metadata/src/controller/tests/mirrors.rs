//! Mirrors in the metadata.

use anabranch_api::ErrorCode;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::internal::{
    Change, FollowTopic, MirrorDefinition, MirrorEdit, MirrorPhase, PromoteTopic, SealTopics, SealedLog,
};
use anabranch_api::v1::{MirrorLogin, MirrorSettings, MirrorSource};
use prost::Message;

use super::*;

fn create() -> Edit {
    let login = Some(MirrorLogin { user: "u".into(), password: "p".into(), scram: 1 });
    let source = Some(MirrorSource { bootstrap_servers: "k:1".into(), login, tls: None });
    let settings =
        MirrorSettings { topics: Some("t".into()), replication_factor: Some(1), ..Default::default() };
    Edit::Create(MirrorDefinition { source, settings: Some(settings) })
}

impl Cluster {
    fn edit(&mut self, edit: Edit) -> Result<(), ErrorCode> {
        let edit = MirrorEdit { name: "m".into(), edit: Some(edit), ..MirrorEdit::default() };
        self.alter(Request::EditMirror(edit)).map(drop).map_err(|error| error.code())
    }

    fn with_mirror() -> Self {
        let mut cluster = Self::new(1);
        cluster.broker(1);
        cluster.edit(create()).unwrap();
        cluster
            .edit(Edit::Follow(FollowTopic { name: "t".into(), partitions: 1, ..Default::default() }))
            .unwrap();
        cluster
    }

    fn promotion(&self) -> Edit {
        let topic = self.image.topic("t").unwrap();
        let leader_epoch = topic.partitions[0].leader_epoch;
        let log = SealedLog {
            leader_epoch,
            end_offset: 9,
            copied_end_offset: 8,
            max_producer_id: 5000,
            aborted_from: None,
        };
        Edit::Promote(PromoteTopic { topic_id: topic.id.to_bytes(), logs: vec![log], ..Default::default() })
    }
}

#[test]
fn a_mirror_needs_cluster_version_2() {
    let mut cluster = Cluster::new(1);
    cluster.set_cluster_version(1);
    assert_eq!(cluster.edit(create()), Err(ErrorCode::ChangeRefused));
}

#[test]
fn a_promotion_counts_only_after_sealing_and_in_the_same_leader_epoch_and_raises_the_producer_ids() {
    let mut cluster = Cluster::with_mirror();
    let stale = cluster.promotion();
    assert_eq!(cluster.edit(stale.clone()), Err(ErrorCode::Unavailable));
    let topic_ids = vec![cluster.image.topic("t").unwrap().id.to_bytes()];
    cluster.edit(Edit::Seal(SealTopics { topic_ids, promotes_mirror: true })).unwrap();
    cluster.join(Role::Broker, Some(1), "second");
    assert_eq!(cluster.edit(stale), Err(ErrorCode::Unavailable));

    cluster.edit(cluster.promotion()).unwrap();
    assert!(cluster.image.topic("t").unwrap().mirrored().is_none());
    assert!(
        cluster.change(|controller, draft| controller.allocate_producer_ids(draft)).unwrap().first > 5000
    );
    cluster.edit(Edit::Delete(true)).unwrap();
    assert_eq!(cluster.image.topic("t").unwrap().mirror.as_ref().unwrap().promoted_at, [9]);
}

#[test]
fn a_snapshot_keeps_a_mirror_and_a_restore_pauses_it() {
    let cluster = Cluster::with_mirror();
    let mut rebuilt = Image::default();
    for part in crate::watch::snapshot_parts(&cluster.image) {
        rebuilt.load(part.version, &part.changes).unwrap();
    }
    assert_eq!(rebuilt, cluster.image);
    assert!(restore::restored(&cluster.image, 0).image.mirrors["m"].info.paused);
}

#[test]
fn records_as_version_2_stored_them_are_read() {
    let mirror = b"\x82\x01\x22\x0a\x01m\x12\x0f\x0a\x03k:1\x1a\x08\x0a\x01u\x12\x01p\x18\x01\x1a\x00\
        \x22\x08\x0a\x01t\x1a\x01g\x30\x01\x28\x01";
    let topic =
        b"\x22\x24\x0a\x100123456789abcdef\x12\x01t\x42\x0d\x0a\x01m\x18\x02\x3a\x01\x09\x42\x01\x08\x28\x07";
    let mut image = Cluster::new(1).image;
    image.load(image.version, &[&mirror[..], topic].map(|stored| Change::decode(stored).unwrap())).unwrap();

    let Edit::Create(definition) = create() else { unreachable!() };
    let mirror = &image.mirrors["m"];
    assert!(mirror.info.paused && mirror.info.source == definition.source);
    assert!(mirror.takes_topic("t") && mirror.takes_group("g") && !mirror.takes_group("h"));
    let link = image.topics_of_mirror("m").next().unwrap().mirror.clone().unwrap();
    assert_eq!(
        (link.phase(), &link.promoted_at[..], &link.copied_ends[..]),
        (MirrorPhase::Promoted, &[9][..], &[8][..])
    );
}
