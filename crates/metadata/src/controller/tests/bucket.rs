//! The pointers into the bucket.

use anabranch_api::TopicId;
use anabranch_api::internal::remote_log_edit::Edit;
use anabranch_api::internal::{
    Change, EditBucketRequest, Location, Offload, RemoteCopy, RemoteLogEdit, change,
};
use anabranch_api::v1::config_resource::Resource;
use anabranch_api::v1::{AlterConfigsRequest, ConfigResource};
use anabranch_cluster::image::Partition;
use anabranch_record::Offset;
use prost::Message;

use super::replicas::replicated;
use super::*;

fn tiered() -> Cluster {
    let mut cluster = replicated(false);
    let set = [("remote.storage.url", "s3://b/p"), ("log.remote.storage.enable", "true")];
    let request = AlterConfigsRequest {
        resource: Some(ConfigResource { resource: Some(Resource::Cluster(Default::default())) }),
        set: set.map(|(name, value)| (name.into(), value.into())).into(),
        ..AlterConfigsRequest::default()
    };
    cluster.alter(Request::AlterConfigs(request)).unwrap();
    let claim = anabranch_api::internal::edit_bucket_request::Edit::Claimed(true);
    cluster.edit_bucket(
        cluster.image.supervisor().unwrap().0,
        EditBucketRequest { edit: Some(claim), ..Default::default() },
    );
    cluster
}

fn copy(sequence: u64, end_offset: i64) -> Edit {
    let manifest = Some(Location::default());
    Edit::Copy(RemoteCopy { sequence, first_sequence: 1, manifest, end_offset, ..RemoteCopy::default() })
}

fn offload(before_offset: i64) -> Edit {
    Edit::Offload(Offload { before_offset, first_sequence: 1 })
}

impl Cluster {
    fn edit_bucket(&mut self, broker_id: i32, request: EditBucketRequest) {
        let bucket_id = self.image.bucket.as_ref().unwrap().id.clone();
        let request = EditBucketRequest { bucket_id, broker_id, ..request };
        self.change(|controller, draft| controller.edit_bucket(draft, request)).unwrap();
    }

    /// Returns the offset before which replicas keep nothing, and the end of the copy.
    fn edit_log(&mut self, broker: i32, leader_epoch: i32, edit: Edit) -> (i64, i64) {
        let log = RemoteLogEdit { partition: self.key(), leader_epoch, start_offset: 0, edit: Some(edit) };
        self.edit_bucket(broker, EditBucketRequest { logs: vec![log], ..EditBucketRequest::default() });
        self.image.remote_logs.values().next().map_or((0, 0), |log| (log.offloaded_before.0, log.end().0))
    }
}

#[test]
fn only_the_leader_in_its_epoch_moves_the_pointer_and_a_replica_offloads_only_below_it() {
    let mut cluster = tiered();
    assert_eq!(cluster.edit_log(2, 0, copy(1, 10)), (0, 0));
    assert_eq!(cluster.edit_log(1, 0, copy(1, 10)), (0, 10));
    assert_eq!(cluster.edit_log(1, 0, copy(1, 15)), (0, 10));
    assert_eq!(cluster.edit_log(2, 0, offload(11)), (0, 10));
    assert_eq!(cluster.edit_log(4, 0, offload(10)), (0, 10));
    assert_eq!(cluster.edit_log(2, -1, offload(10)), (0, 10));
    assert_eq!(cluster.edit_log(2, 0, offload(10)), (10, 10));

    cluster.fence(1);
    let epoch = cluster.partition().leader_epoch;
    assert_eq!(cluster.edit_log(1, 0, copy(2, 20)), (10, 10));
    assert_eq!(cluster.edit_log(2, 0, copy(2, 20)), (10, 10));
    assert_eq!(cluster.edit_log(2, epoch, copy(2, 20)), (10, 20));

    let mut rebuilt = Image::default();
    for part in crate::watch::snapshot_parts(&cluster.image) {
        rebuilt.load(part.version, &part.changes).unwrap();
    }
    assert_eq!(rebuilt, cluster.image);
}

#[test]
fn records_as_version_2_stored_them_are_read() {
    let topic = b"\x22\x15\x0a\x100123456789abcdef\x12\x01t";
    let bucket = b"\x92\x01\x18\x0a\x08s3://b/p\x12\x01i\x18\x01\x22\x07\x08\x05\x12\x01o\x20\x09";
    let log = b"\x9a\x01\x25\x0a\x100123456789abcdef\x1a\x0d\x08\x02\x10\x01\x1a\x05\x0a\x01m\x18\x07\x20\x14\x20\x03\x28\x0a";
    let partition = Partition::default().to_info(TopicId(*b"0123456789abcdef"), 0);
    let partition = Change { change: Some(change::Change::Partition(partition)) }.encode_to_vec();
    let mut image = Cluster::new(1).image;
    let changes = [&topic[..], &partition, bucket, log].map(|stored| Change::decode(stored).unwrap());
    image.load(image.version, &changes).unwrap();

    let bucket = image.writable_bucket().unwrap();
    let latest = bucket.latest.as_ref().unwrap();
    assert_eq!((&*bucket.url, latest.number, &*latest.object, latest.taken_ms), ("s3://b/p", 5, "o", 9));
    let log = &image.remote_logs[&PartitionId::new(TopicId(*b"0123456789abcdef"), 0)];
    assert_eq!([log.start, log.offloaded_before, log.end()], [3, 10, 20].map(Offset));
    assert_eq!(log.manifest().unwrap().object, "m");
}
