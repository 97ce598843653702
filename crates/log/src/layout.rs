//! The names of the store's directories and files.

use std::path::{Path, PathBuf};

use anabranch_record::{LeaderEpoch, Offset};

/// The format of the store's files. A store with a higher one is refused.
pub const FORMAT_VERSION: u32 = 1;

pub(crate) const DELETED_SUFFIX: &str = ".deleted";
/// An empty file which says that recovery has truncated a log, and that the store's owner has yet to act on that.
pub(crate) const CUT_MARKER: &str = "cut";
/// A journal file that holds nothing of use, and whose blocks the next one takes over.
pub(crate) const SPARE_JOURNAL: &str = "journal.spare";
/// The file that says how far each log has been synced.
pub(crate) const SYNC_MARKS: &str = "synced";
/// The file in a log's directory that holds its [start note](crate::Log::start_note).
pub(crate) const START_NOTE: &str = "start-note";
const SET_ASIDE_INFIX: &str = ".set-aside-";
/// Leaves room for the ids in a 255-byte file name.
const MAX_TOPIC_NAME_LEN: usize = 160;

/// Names one partition's log. A topic that is deleted and created again has a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogId {
    pub topic: [u8; 16],
    pub partition: u32,
}

/// Counts the logs that a store has created, so that a log is never mistaken for a deleted one of its id.
pub(crate) type Serial = u64;

/// `<topic name>-<partition>.<topic id>.<serial>`. The topic's name is there only for people.
pub(crate) fn log_dir_name(id: LogId, topic_name: &str, serial: Serial) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || matches!(c, '.' | '-') { c } else { '_' };
    let name: String = topic_name.chars().take(MAX_TOPIC_NAME_LEN).map(safe).collect();
    format!("{name}-{}.{:032x}.{serial}", id.partition, u128::from_be_bytes(id.topic))
}

pub(crate) fn parse_log_dir_name(name: &str) -> Option<(LogId, Serial)> {
    let (rest, serial) = name.rsplit_once('.')?;
    let (rest, topic) = rest.rsplit_once('.').filter(|(_, topic)| topic.len() == 32)?;
    let partition = rest.rsplit_once('-')?.1.parse().ok()?;
    let topic = u128::from_str_radix(topic, 16).ok()?.to_be_bytes();
    Some((LogId { topic, partition }, serial.parse().ok()?))
}

/// `<the log's directory>.set-aside-<number>`.
pub(crate) fn set_aside_dir(log_dir: &Path, number: u64) -> PathBuf {
    let mut path = log_dir.as_os_str().to_owned();
    path.push(format!("{SET_ASIDE_INFIX}{number}"));
    path.into()
}

/// The log's id and serial, and the directory's number.
pub(crate) fn parse_set_aside_name(name: &str) -> Option<(LogId, Serial, u64)> {
    let (log_dir, number) = name.rsplit_once(SET_ASIDE_INFIX)?;
    let (id, serial) = parse_log_dir_name(log_dir)?;
    Some((id, serial, number.parse().ok()?))
}

pub(crate) fn journal_name(number: u64) -> String {
    format!("{number:010}.journal")
}

pub(crate) fn parse_journal_name(name: &str) -> Option<u64> {
    name.strip_suffix(".journal")?.parse().ok()
}

/// Names a segment within its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentId {
    pub(crate) base: Offset,
    /// 0 for a segment that was appended to; each compaction writes a higher one.
    pub(crate) generation: u32,
}

impl SegmentId {
    pub(crate) fn appended(base: Offset) -> Self {
        Self { base, generation: 0 }
    }
}

/// A file in a log's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LogFile {
    Segment(SegmentId),
    Index(SegmentId),
    /// A page of the index of aborted transactions, named after its last marker.
    Aborted(Offset),
    /// An empty file which says that a leader epoch starts at an offset.
    Epoch(Offset, LeaderEpoch),
    /// An empty file whose name is the log's start offset, so that a full disk can still record it.
    Start(Offset),
}

impl LogFile {
    pub(crate) fn name(self) -> String {
        let (id, extension) = match self {
            Self::Segment(id) => (id, "log"),
            Self::Index(id) => (id, "index"),
            Self::Aborted(offset) => (SegmentId::appended(offset), "aborted"),
            Self::Epoch(base, epoch) => (SegmentId { base, generation: epoch.0.cast_unsigned() }, "epoch"),
            Self::Start(offset) => (SegmentId::appended(offset), "start"),
        };
        match id.generation {
            0 => format!("{:020}.{extension}", id.base.0),
            generation => format!("{:020}-{generation}.{extension}", id.base.0),
        }
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        let (stem, extension) = name.split_once('.')?;
        let (base, generation) = stem.split_once('-').unwrap_or((stem, "0"));
        let id = SegmentId { base: Offset(base.parse().ok()?), generation: generation.parse().ok()? };
        let file = match extension {
            "log" => Self::Segment(id),
            "index" => Self::Index(id),
            "aborted" => Self::Aborted(id.base),
            "epoch" => Self::Epoch(id.base, LeaderEpoch(id.generation.cast_signed())),
            "start" => Self::Start(id.base),
            _ => return None,
        };
        (file.name() == name).then_some(file)
    }
}
