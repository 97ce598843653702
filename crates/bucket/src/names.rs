//! What each object is called. A name has a random part, so none is written twice. The sweep goes by these names, and
//! leaves alone whatever else it finds.

use std::fmt;

use anabranch_api::TopicId;
use anabranch_cluster::PartitionId;

pub const OWNERS: &str = "owners";
pub const TOPICS: &str = "topics";
pub const PACKS: &str = "packs";
pub const POINTS: &str = "points";
pub const DELETED: &str = "deleted";

pub fn owner(bucket_id: &str) -> String {
    format!("{OWNERS}/{bucket_id}")
}

pub fn probe(unique: &str) -> String {
    format!("probes/{unique}")
}

/// In hexadecimal, since some file systems ignore case.
fn hex(topic: TopicId) -> String {
    format!("{:032x}", u128::from_be_bytes(topic.0))
}

fn topic_from_hex(text: &str) -> Option<TopicId> {
    Some(TopicId(u128::from_str_radix(text, 16).ok()?.to_be_bytes()))
}

pub fn topic_dir(topic: TopicId) -> String {
    format!("{TOPICS}/{}", hex(topic))
}

pub fn partition_dir(partition: PartitionId) -> String {
    format!("{}/{}", topic_dir(partition.topic), partition.index)
}

/// The fields of a name in `dir`, which have dashes between them.
fn fields<'a, const N: usize>(name: &'a str, dir: &str) -> Option<[&'a str; N]> {
    Vec::from_iter(name.strip_prefix(dir)?.strip_prefix('/')?.split('-')).try_into().ok()
}

/// An object of one partition's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeName {
    pub partition: PartitionId,
    pub base_offset: i64,
    pub end_offset: i64,
    /// That of the change which is to add it to the copy.
    pub sequence: u64,
    pub leader_epoch: i32,
    pub random: u64,
}

impl RangeName {
    pub fn parse(name: &str) -> Option<Self> {
        let (dir, _) = name.rsplit_once('/')?;
        let (topic, index) = dir.strip_prefix(TOPICS)?.strip_prefix('/')?.split_once('/')?;
        let [base_offset, end_offset, sequence, leader_epoch, random] = fields(name, dir)?;
        Some(Self {
            partition: PartitionId::new(topic_from_hex(topic)?, index.parse().ok()?),
            base_offset: base_offset.parse().ok()?,
            end_offset: end_offset.parse().ok()?,
            sequence: sequence.parse().ok()?,
            leader_epoch: leader_epoch.parse().ok()?,
            random: u64::from_str_radix(random, 16).ok()?,
        })
    }
}

impl fmt::Display for RangeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { partition, base_offset, end_offset, sequence, leader_epoch, random } = *self;
        let dir = partition_dir(partition);
        write!(f, "{dir}/{base_offset:020}-{end_offset}-{sequence}-{leader_epoch}-{random:016x}")
    }
}

/// An object with the tails of many partitions, for the restore point with this number.
pub fn pack(number: u64, random: u64) -> String {
    format!("{PACKS}/{number:010}-{random:016x}")
}

pub fn number_of_pack(name: &str) -> Option<u64> {
    let [number, _] = fields(name, PACKS)?;
    number.parse().ok()
}

/// A restore point's object. They sort from the oldest to the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PointObject {
    pub number: u64,
    /// These two name the image with which it began, and so tell whether a copy of the cluster wrote it.
    pub image_version: u64,
    pub leadership_id: u64,
    pub attempt: u64,
}

impl PointObject {
    pub fn parse(name: &str) -> Option<Self> {
        let [number, image_version, leadership_id, attempt] = fields(name, POINTS)?;
        Some(Self {
            number: number.parse().ok()?,
            image_version: image_version.parse().ok()?,
            leadership_id: u64::from_str_radix(leadership_id, 16).ok()?,
            attempt: u64::from_str_radix(attempt, 16).ok()?,
        })
    }
}

impl fmt::Display for PointObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, image_version, leadership_id, attempt } = self;
        write!(f, "{POINTS}/{number:010}-{image_version}-{leadership_id:016x}-{attempt:016x}")
    }
}

/// An object whose name says when a sweep first found a topic deleted.
pub fn deletion(topic: TopicId, noticed_ms: i64) -> String {
    format!("{DELETED}/{}-{noticed_ms}", hex(topic))
}

pub fn parse_deletion(name: &str) -> Option<(TopicId, i64)> {
    let [topic, noticed_ms] = fields(name, DELETED)?;
    Some((topic_from_hex(topic)?, noticed_ms.parse().ok()?))
}
