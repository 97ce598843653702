//! The bucket: it has every offset that the metadata says it has, each restore point is a state that the cluster was in,
//! and in the end nothing else is left there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_api::internal::{Location, PartitionPoint, RestorePoint};
use anabranch_bucket::{Bucket, Walk, decode_index, names};
use anabranch_cluster::image::RemoteLog;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{BatchHeader, HEADER_LEN, Marker, Offset, batches};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::host::{Asks, Through};
use super::{Objects, Request, Response, URL, serve};
use crate::checks::Checks;

/// A sweep leaves the restore points of 12 intervals, and the next one comes 12 intervals later.
const MAX_POINTS: usize = 30;

impl Asks for Mutex<Objects> {
    fn ask(&self, request: Request) -> BoxFuture<'_, Result<Response>> {
        std::future::ready(Ok(serve(&mut self.lock(), request))).boxed()
    }
}

/// The objects, without the network.
struct View(Bucket);

fn now<T>(read: impl Future<Output = Result<T>>) -> T {
    let outcome = read.now_or_never().expect("it needs no network");
    outcome.unwrap_or_else(|error| panic!("the bucket lacks what it must have: {error}"))
}

impl View {
    fn of(objects: &Objects) -> Self {
        Self(Bucket::new(URL.parse().expect("it is a URL"), Arc::new(Through(Mutex::new(objects.clone())))))
    }

    /// Where the indexes of a copy's ranges are.
    fn indexes(&self, log: &RemoteLog, start: Offset) -> Vec<Location> {
        let Some(mut walk) = log.manifest().map(Walk::new) else { return Vec::new() };
        std::iter::from_fn(|| now(walk.next(&self.0, |span| span.end_offset > start.0)))
            .map(|(_, index)| index)
            .collect()
    }

    /// The batches of ranges, which must cover `offsets` without a gap.
    fn read(&self, indexes: &[Location], offsets: std::ops::Range<Offset>) -> Vec<(BatchHeader, Bytes)> {
        let mut read = Vec::new();
        let mut next = offsets.start;
        for index in indexes {
            for (block, location) in
                decode_index(index, now(self.0.read(index))).expect("an index is readable")
            {
                assert!(block.base_offset <= next.0, "{} follows a gap from offset {next}", index.object);
                let part = now(self.0.read(&location)).slice(..block.batch_bytes as usize);
                let later =
                    batches(&part).flatten().filter(|batch| batch.header().last_offset() >= offsets.start);
                read.extend(later.map(|batch| (*batch.header(), part.slice_ref(batch.as_bytes()))));
                next = next.max(Offset(block.end_offset));
            }
        }
        assert_eq!(next, offsets.end, "the ranges {indexes:?} do not end where they should");
        read
    }

    fn latest_point(&self, image: &Image) -> Option<RestorePoint> {
        Some(now(self.0.read_point(&image.bucket.as_ref()?.latest.as_ref()?.object)))
    }
}

fn log_of(point: &PartitionPoint) -> (PartitionId, RemoteLog) {
    RemoteLog::from_info(&point.log.clone().unwrap_or_default()).expect("it names a partition")
}

/// Checks the copies that differ from those of `before`. With what `Logs` checks of each log's start, no offset is ever in
/// neither place.
pub(super) fn copies(objects: &Objects, image: &Image, before: &Image, checks: &Checks) {
    let partitions = checks.logs.partitions();
    let is_news = |id: &PartitionId, log| partitions.contains(id) && before.remote_logs.get(id) != Some(log);
    for (id, log) in image.remote_logs.iter().filter(|(id, log)| log.manifest().is_some() && is_news(id, log))
    {
        assert!(
            log.start <= checks.logs.deleted_before(*id),
            "nobody asked to delete records of {id:?}: {log:?}"
        );
        let view = View::of(objects);
        let offsets = log.start..log.end();
        let read = view.read(&view.indexes(log, log.start), offsets.clone());
        checks.logs.expect_copy(*id, offsets, &read, None);
    }
}

pub(super) fn restore_point(objects: &Objects, image: &Image, checks: &Checks) {
    let view = View::of(objects);
    let Some(point) = view.latest_point(image) else { return };
    let partitions = checks.logs.partitions();
    let mut ends = BTreeMap::new();
    for partition in &point.partitions {
        let (id, log) = log_of(partition);
        let offsets = Offset(partition.start_offset)..Offset(partition.end_offset);
        let mut indexes = view.indexes(&log, offsets.start);
        indexes.extend(partition.tail.iter().filter_map(|span| span.location.clone()));
        let read = view.read(&indexes, offsets.clone());
        if partitions.contains(&id) {
            assert!(
                offsets.start <= checks.logs.deleted_before(id),
                "a restore point lacks the start of {id:?}"
            );
            checks.logs.expect_copy(id, offsets.clone(), &read, Some(&checks.transactions));
            ends.insert(id, offsets.end);
        }
    }
    expect_whole_transactions(&ends, checks);
}

/// A transaction with a commit marker before the cut has all its records there.
fn expect_whole_transactions(ends: &BTreeMap<PartitionId, Offset>, checks: &Checks) {
    let mut committed = BTreeSet::new();
    let mut cut_short = BTreeSet::new();
    for (id, end) in ends {
        let mut has_later_records = BTreeSet::new();
        for (header, batch) in checks.logs.committed(*id, Offset::ZERO..Offset::MAX) {
            match Marker::parse(header, &batch[HEADER_LEN..]) {
                Some(marker) => {
                    let transaction = (marker.producer, marker.number.map(|number| number.0));
                    committed.extend((marker.commits && header.base_offset < *end).then_some(transaction));
                    cut_short.extend(has_later_records.remove(&marker.producer).then_some(transaction));
                }
                None if header.is_transactional() && header.base_offset >= *end => {
                    has_later_records.insert(header.producer_id);
                }
                None => {}
            }
        }
    }
    let split = committed.intersection(&cut_short).next();
    assert_eq!(split, None, "a restore point has part of a transaction, which it commits");
}

pub(super) fn is_complete_and_tidy(objects: &Objects, image: &Image, checks: &Checks) -> bool {
    let view = View::of(objects);
    let Some(latest) = view.latest_point(image) else { return false };
    let partitions = checks.logs.partitions();
    // A coordinator may write at any time.
    let is_checked = |id: &PartitionId| partitions.contains(id) && !image.topics[&id.topic].internal;
    let is_complete = latest.partitions.iter().all(|partition| {
        let (id, _) = log_of(partition);
        !is_checked(&id) || partition.end_offset == checks.logs.end(id).0
    });

    let points = now(view.0.list_points());
    let mut needed = BTreeSet::from([names::owner(&image.bucket.as_ref().expect("there is a bucket").id)]);
    for name in points.iter().map(ToString::to_string) {
        let partitions = now(view.0.read_point(&name)).partitions;
        needed.extend(
            partitions.into_iter().flat_map(|one| one.tail).filter_map(|span| Some(span.location?.object)),
        );
        needed.insert(name);
    }
    needed.extend(
        image.remote_logs.values().flat_map(|log| view.indexes(log, log.start)).map(|index| index.object),
    );
    is_complete && points.len() <= MAX_POINTS && objects.keys().all(|name| needed.contains(name))
}
