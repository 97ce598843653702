use anabranch_api::internal::{Aborted, Location, PartitionPoint, RemoteCopy, RestorePoint, Span};
use anabranch_api::{ErrorCode, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::RemoteLog;
use bytes::Bytes;
use futures_util::TryStreamExt;
use tempfile::TempDir;

use crate::names::{self, PointObject, RangeName};
use crate::*;

const PARTITION: PartitionId = PartitionId::new(TopicId([7; 16]), 2);
const FANOUT: usize = 3;

fn in_directory(dir: &std::path::Path) -> Bucket {
    Stores::default().open(&format!("file://{}", dir.display()).parse().unwrap()).unwrap()
}

/// A partition's copy, ten offsets to an object.
#[derive(Clone, Default)]
struct Uploaded {
    log: RemoteLog,
    root: Vec<Span>,
}

impl Uploaded {
    async fn add(&mut self, bucket: &Bucket, leader_epoch: i32, random: u64, max_timestamp: i64) -> String {
        let copy = &mut self.log.copy;
        let base_offset = copy.end_offset;
        let end_offset = base_offset + 10;
        let sequence = copy.sequence + 1;
        let name =
            RangeName { partition: PARTITION, base_offset, end_offset, sequence, leader_epoch, random };
        let mut writer = ObjectWriter::new(name.to_string());
        let aborted = vec![Aborted { producer_id: 5, first_offset: base_offset, marker_offset: end_offset }];
        let batches = vec![format!("from {base_offset}").into()];
        let block = BlockContent { base_offset, end_offset, max_timestamp, batches, aborted };
        let span = Span { objects_before: copy.objects, ..writer.add_range(PARTITION, vec![block], 1000) };
        let first = copy.first.clone().or(Some(span.clone()));
        let manifest = append_span(&mut writer, self.root.clone(), span, FANOUT);
        let (name, content) = writer.finish();
        bucket.put(&name, content).await.unwrap();
        self.root = decode_manifest(&manifest, bucket.read(&manifest).await.unwrap()).unwrap();
        let objects = copy.objects + 1;
        *copy = RemoteCopy {
            sequence,
            first_sequence: 1,
            manifest: Some(manifest),
            end_offset,
            objects,
            first,
            ..RemoteCopy::default()
        };
        name
    }

    async fn write_point(&self, bucket: &Bucket, number: u64, leader_epoch: i32, tail: Vec<Span>) -> String {
        let log = Some(self.log.to_info(PARTITION));
        let partition =
            PartitionPoint { log, leader_epoch, start_offset: 0, end_offset: self.log.end().0, tail };
        let name = PointObject { number, image_version: 9, leadership_id: 1, attempt: 2 }.to_string();
        let point = RestorePoint { format: FORMAT, number, metadata: None, partitions: vec![partition] };
        bucket.write_point(&name, &point).await.unwrap();
        name
    }
}

async fn all_in(bucket: &Bucket, dir: &str) -> Vec<String> {
    let mut names: Vec<_> = bucket.list(dir).try_collect().await.unwrap();
    names.sort();
    names
}

#[tokio::test]
async fn a_walk_finds_what_a_scan_of_every_span_would_from_a_root_that_stays_small() {
    let dir = TempDir::new().unwrap();
    let bucket = in_directory(dir.path());
    let mut random = fastrand::Rng::with_seed(1);
    let mut uploaded = Uploaded::default();
    let mut timestamps = Vec::new();
    for count in 1..=40_i64 {
        timestamps.push(random.i64(0..100));
        uploaded.add(&bucket, 0, 0, timestamps[timestamps.len() - 1]).await;
        assert!(uploaded.root.len() <= (FANOUT - 1) * (count.ilog(FANOUT as i64) as usize + 1));

        let from = random.i64(0..10 * count);
        let timestamp = random.i64(0..100);
        let mut walk = Walk::new(uploaded.log.manifest().unwrap());
        let mut found = Vec::new();
        let wanted = |span: &Span| span.end_offset > from && span.max_timestamp >= timestamp;
        while let Some((span, _)) = walk.next(&bucket, wanted).await.unwrap() {
            found.push(span.base_offset / 10);
        }
        assert_eq!(
            found,
            Vec::from_iter((from / 10..count).filter(|place| timestamps[*place as usize] >= timestamp))
        );
    }
}

#[tokio::test]
async fn a_sweep_removes_what_was_dropped_or_never_committed_and_nothing_else() {
    let dir = TempDir::new().unwrap();
    let bucket = in_directory(dir.path());
    let mut uploaded = Uploaded::default();
    let expired = uploaded.add(&bucket, 1, 0, 0).await;
    let expiring = uploaded.add(&bucket, 1, 0, 0).await;
    let retried = uploaded.clone().add(&bucket, 1, 1, 0).await;
    let live = uploaded.add(&bucket, 1, 2, 0).await;
    let deposed = uploaded.clone().add(&bucket, 1, 3, 0).await;
    let under_way = uploaded.clone().add(&bucket, 2, 4, 0).await;
    let packs = [(1, 1), (1, 2), (3, 0)].map(|(number, random)| names::pack(number, random));
    let strangers = ["packs/notes.txt", "points/notes.txt", "topics/notes.txt"].map(String::from);
    for name in packs.iter().chain(&strangers) {
        bucket.put(name, Vec::new()).await.unwrap();
    }
    let tail = Span {
        location: Some(Location { object: packs[0].clone(), ..Location::default() }),
        ..Span::default()
    };
    let old = uploaded.write_point(&bucket, 1, 1, Vec::new()).await;
    uploaded.log.start.0 = 15;
    let kept = uploaded.write_point(&bucket, 2, 1, vec![tail]).await;
    uploaded.log.start.0 = 20;
    let latest = uploaded.write_point(&bucket, 3, 2, Vec::new()).await;

    let before = all_in(&bucket, "").await;
    let swept = sweep(&bucket, &kept, &latest).await.unwrap();
    assert!(swept.fault.is_none() && swept.broken_copies.is_empty(), "{swept:?}");
    let after = all_in(&bucket, "").await;
    let removed = Vec::from_iter(before.iter().filter(|name| !after.contains(name)));
    assert_eq!(removed, [&packs[1], &old, &expired, &retried, &deposed]);
    assert!(after.contains(&expiring) && after.contains(&under_way));

    let without_kept = sweep(&bucket, &old, &latest).await.unwrap();
    assert!(without_kept.fault.unwrap().message().ends_with(&format!("{old} is missing")));
    assert_eq!(all_in(&bucket, "").await, after);

    bucket.delete(std::slice::from_ref(&live)).await.unwrap();
    let broken = sweep(&bucket, &kept, &latest).await.unwrap().broken_copies;
    assert!(broken[0].fault.message().ends_with(&format!("{live} is missing")), "{broken:?}");
}

#[tokio::test]
async fn a_block_of_nothing_but_gaps_is_read_as_empty() {
    let dir = TempDir::new().unwrap();
    let bucket = in_directory(dir.path());
    let mut writer = ObjectWriter::new("object".to_owned());
    let gaps =
        BlockContent { base_offset: 0, end_offset: 9, max_timestamp: -1, batches: vec![], aborted: vec![] };
    let index = writer.add_range(PARTITION, vec![gaps], 0).location.unwrap();
    let (name, content) = writer.finish();
    bucket.put(&name, content).await.unwrap();
    let (_, block) = decode_index(&index, bucket.read(&index).await.unwrap()).unwrap().remove(0);
    assert_eq!(bucket.read(&block).await.unwrap(), "");
}

#[tokio::test]
async fn a_prefix_has_one_owner() {
    let dir = TempDir::new().unwrap();
    let bucket = in_directory(dir.path());
    bucket.check_claim("first").await.unwrap_err();
    bucket.claim("first", "cluster").await.unwrap();
    bucket.claim("first", "cluster").await.unwrap();
    assert_eq!(bucket.claim("second", "cluster").await.unwrap_err().code(), ErrorCode::InvalidConfig);
    bucket.check_claim("first").await.unwrap();
    assert_eq!(all_in(&bucket, names::OWNERS).await, ["owners/first"]);
}

#[tokio::test]
async fn a_restore_point_or_a_part_that_is_changed_or_cut_short_is_an_error_that_names_it() {
    let dir = TempDir::new().unwrap();
    let bucket = in_directory(dir.path());
    let mut uploaded = Uploaded::default();
    let object = uploaded.add(&bucket, 0, 0, 0).await;
    let point = uploaded.write_point(&bucket, 1, 0, Vec::new()).await;
    let manifest = uploaded.log.manifest().unwrap();
    for (name, position) in [(&object, manifest.position as usize + 1), (&point, 40)] {
        let whole = bucket.get(name).await.unwrap().to_vec();
        let mut flipped = whole.clone();
        flipped[position] ^= 1;
        for content in [flipped, whole[..position].to_vec(), Vec::new()] {
            std::fs::write(dir.path().join(name), content).unwrap();
            let read = if *name == point {
                bucket.choose_point(None).await.map(drop)
            } else {
                bucket.read(manifest).await.map(drop)
            };
            let error = read.unwrap_err();
            assert!(error.code() == ErrorCode::StorageFailed && error.message().contains(name), "{error}");
        }
    }
}

#[tokio::test]
async fn a_prefix_of_format_1_is_read_by_its_restore_point_and_an_object_by_itself() {
    let bucket = in_directory(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1"));
    let point = bucket.choose_point(None).await.unwrap();
    let (id, log) = RemoteLog::from_info(point.partitions[0].log.as_ref().unwrap()).unwrap();
    assert_eq!((id, point.partitions[0].end_offset), (PARTITION, 40));
    let mut walk = Walk::new(log.manifest().unwrap());
    for base_offset in [0, 10, 20, 30] {
        let (span, index) = walk.next(&bucket, |_| true).await.unwrap().unwrap();
        let (block, location) = decode_index(&index, bucket.read(&index).await.unwrap()).unwrap().remove(0);
        let part = bucket.read(&location).await.unwrap();
        assert_eq!(part.slice(..block.batch_bytes as usize), format!("from {base_offset}"));
        assert_eq!(decode_aborted(&block, &location, &part).unwrap()[0].marker_offset, span.end_offset);

        let whole = bucket.get(&index.object).await.unwrap();
        let (parts, trailer) = whole.split_at(whole.len() - 12);
        let length = u32::from_be_bytes(trailer[..4].try_into().unwrap()) as usize;
        let contents =
            decode_manifest(&index, Bytes::copy_from_slice(&parts[parts.len() - length..])).unwrap();
        assert_eq!((contents[0].location.as_ref(), &trailer[8..]), (Some(&index), &b"ANBO"[..]));
    }
}
