//! The lanes that groups are shown, and topics that grow under them.

use anabranch_api::ErrorCode;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{Change, ShowLanesRequest, ShownLanes, TopicInfo};
use anabranch_api::v1::AddPartitionsRequest;
use anabranch_cluster::image::Topic;
use prost::Message;

use super::*;

/// A topic `t` of 3 partitions, which group `g` is shown at width 4. Also returns the nodes' heartbeats.
fn with_lanes() -> (Cluster, [HeartbeatRequest; 2]) {
    let mut cluster = Cluster::new(1);
    let nodes = [cluster.broker(1), cluster.join(Role::Coordinator, None, "first")];
    cluster.tick();
    cluster.create(topic("t", 3)).unwrap();
    cluster.show(4, |_| ()).unwrap();
    (cluster, nodes)
}

impl Cluster {
    fn laned(&self) -> &Topic {
        self.image.topic("t").unwrap()
    }

    fn show(&mut self, width: i32, change: impl FnOnce(&mut ShowLanesRequest)) -> Result<(), ErrorCode> {
        let topic_id = self.laned().id.to_bytes();
        let lanes = ShownLanes {
            topic_id,
            group: "g".into(),
            width,
            version: self.image.version,
            ..Default::default()
        };
        let shard_epoch = self.image.shards[&self.image.shard_of_group("g").unwrap()].epoch;
        let mut request = ShowLanesRequest {
            lanes: Some(lanes),
            partitions: self.laned().partitions.len() as i32,
            shard_epoch,
        };
        change(&mut request);
        self.change(|controller, draft| controller.show_lanes(draft, request))
            .map(drop)
            .map_err(|error| error.code())
    }

    fn grow_laned(&mut self) {
        let request = AddPartitionsRequest { topic: "t".into(), total_partitions: 5, ..Default::default() };
        self.alter(Request::AddPartitions(request)).unwrap();
    }

    /// Lets time pass, with nodes that have applied the image up to `applied_version`.
    fn pass_at(&mut self, seconds: u64, nodes: &[HeartbeatRequest; 2], applied_version: u64) {
        let nodes = nodes.clone().map(|node| HeartbeatRequest { applied_version, ..node });
        self.pass(Duration::from_secs(seconds), &[&nodes[0], &nodes[1]]);
    }
}

#[test]
fn a_request_from_before_a_change_is_refused() {
    let (mut cluster, _) = with_lanes();
    assert_eq!(cluster.show(8, |request| request.shard_epoch -= 1), Err(ErrorCode::Unavailable));
    assert_eq!(cluster.show(8, |request| request.partitions = 2), Err(ErrorCode::Unavailable));
    assert_eq!(
        cluster.show(1, |request| request.lanes.as_mut().unwrap().version -= 1),
        Err(ErrorCode::Unavailable)
    );
    assert_eq!(cluster.show(3, |_| ()), Err(ErrorCode::InvalidRequest));
    assert_eq!(cluster.laned().group_lanes.width_shown_to("g").count(), 4);
}

#[test]
fn a_topic_grows_with_new_leader_epochs_once_no_broker_shows_its_lanes() {
    let (mut cluster, nodes) = with_lanes();
    let old_epoch = cluster.laned().partitions[0].leader_epoch;
    cluster.grow_laned();
    assert_eq!(cluster.show(8, |_| ()), Err(ErrorCode::Unavailable));
    let showing = cluster.image.version;
    cluster.show(1, |_| ()).unwrap();
    cluster.fail_over();
    cluster.pass_at(2, &nodes, showing);
    assert_eq!(cluster.laned().partitions.len(), 3);

    cluster.pass_at(2, &nodes, cluster.image.version);
    let epochs = Vec::from_iter(cluster.laned().partitions.iter().map(|partition| partition.leader_epoch));
    assert_eq!(epochs, [old_epoch + 1; 5]);
}

#[test]
fn a_growth_is_given_up_if_a_group_keeps_its_lanes() {
    let (mut cluster, nodes) = with_lanes();
    cluster.grow_laned();
    cluster.pass_at(61, &nodes, cluster.image.version);
    assert_eq!((cluster.laned().partitions.len(), &cluster.laned().group_lanes.growth), (3, &None));
}

#[test]
fn records_as_version_2_stored_them_are_read() {
    let topic_id = bytes::Bytes::from_static(b"0123456789abcdef");
    let growth = Some(AddPartitionsRequest { topic: "t".into(), total_partitions: 5, ..Default::default() });
    let info = TopicInfo {
        id: topic_id.clone(),
        name: "t".into(),
        has_shown_lanes: true,
        growth,
        ..Default::default()
    };
    let lanes =
        ShownLanes { topic_id, group: "g".into(), width: 4, instance_ids: vec!["i".into()], version: 9 };
    for (stored, change) in [
        (
            &b"\x22\x1e\x0a\x100123456789abcdef\x12\x01t\x30\x01\x3a\x05\x0a\x01t\x10\x05"[..],
            Kind::Topic(info),
        ),
        (b"\x7a\x1c\x0a\x100123456789abcdef\x12\x01g\x18\x04\x22\x01i\x28\x09", Kind::ShownLanes(lanes)),
    ] {
        assert_eq!(Change::decode(stored).unwrap().change, Some(change));
    }
}
