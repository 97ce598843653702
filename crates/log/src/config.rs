//! The settings of one log, and of the store.

const HOUR_MS: i64 = 60 * 60 * 1000;
const DAY_MS: i64 = 24 * HOUR_MS;

/// A topic's storage settings. Names and defaults are those of Kafka's topic configs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogConfig {
    /// A new segment is rolled before an append would take the active one past this size.
    pub segment_bytes: u64,
    /// A new segment is rolled this long after the active one's first append.
    pub segment_ms: i64,
    /// A segment is deleted once its newest record is older than this, but not right after it arrived.
    pub retention_ms: Option<i64>,
    /// The oldest segment is deleted if the rest hold at least this much.
    pub retention_bytes: Option<u64>,
    /// The two limits say only what this disk keeps. The log passes that on to its `CleanupOwner`.
    pub is_retention_local: bool,
    /// Whether the two retention limits apply.
    pub delete: bool,
    /// Whether records are removed once a later one has the same key.
    pub compact: bool,
    /// How long a tombstone stays after the compaction that first reaches it.
    pub delete_retention_ms: i64,
    /// Records younger than this are not compacted.
    pub min_compaction_lag_ms: i64,
    /// Records appended longer ago than this are compacted whatever the dirty ratio.
    pub max_compaction_lag_ms: i64,
    /// The fraction of the log that must be uncompacted before compaction runs.
    pub min_cleanable_dirty_ratio: f64,
    /// Whether the time of the append replaces the producer's timestamps.
    pub log_append_time: bool,
    /// Whether appends are acknowledged without a sync.
    pub write_caching: bool,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self {
            segment_bytes: 1 << 30,
            segment_ms: 7 * DAY_MS,
            retention_ms: Some(7 * DAY_MS),
            retention_bytes: None,
            delete: true,
            compact: false,
            delete_retention_ms: DAY_MS,
            min_compaction_lag_ms: 0,
            max_compaction_lag_ms: i64::MAX,
            min_cleanable_dirty_ratio: 0.5,
            log_append_time: false,
            write_caching: false,
            is_retention_local: false,
        }
    }
}

/// Settings that all of a store's logs share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoreOptions {
    /// How many segment and index files stay open. Calls in progress hold a few more.
    pub max_open_files: usize,
    /// The longest time between checkpoints.
    pub checkpoint_interval_ms: i64,
    /// A checkpoint comes early once this much was appended, which bounds what recovery scans.
    pub checkpoint_bytes: u64,
    /// A checkpoint comes early once the journal holds this much. At twice this, syncs bypass the journal.
    pub journal_bytes: u64,
    /// A journal file is trimmed at this size, or later if it has many logs. Small files are soon used again.
    pub journal_file_bytes: u64,
    /// A log with more unsynced bytes than this is synced in place, not through the journal.
    pub journal_max_write_bytes: u64,
    /// A log with this much that is not in its own files on disk is due to be flushed. Left to a checkpoint, it would
    /// reach the disk in bursts that hold up every sync.
    pub write_behind_bytes: u64,
    /// A sync uses the journal only if at least this many logs qualify.
    pub journal_min_logs: usize,
    /// A producer that has not written to a log for this long expires there.
    pub producer_expiry_ms: i64,
    /// Beyond this many producers in one log, those that wrote longest ago are evicted.
    pub max_producers_per_log: usize,
    /// How many aborted transactions go to one file. A log keeps up to twice as many in memory.
    pub aborted_per_page: usize,
    /// The memory for one compaction's keys. A log with more keys takes several passes.
    pub compaction_map_bytes: usize,
    /// The cleaner starts no further compaction in a call that has rewritten this much.
    pub compaction_bytes_per_call: u64,
    /// A compaction gives up rather than leave the disk with less than this free.
    pub min_free_bytes: u64,
    /// The most that a stored batch may expand to. Keep it at or above what validation allows.
    pub max_expanded_bytes: usize,
    /// How fast the scrub reads; 0 turns it off.
    pub scrub_bytes_per_second: u64,
    /// The pause between two scrubs of the whole store.
    pub scrub_interval_ms: i64,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            max_open_files: 512,
            checkpoint_interval_ms: 30_000,
            checkpoint_bytes: 4 << 30,
            journal_bytes: 512 << 20,
            journal_file_bytes: 16 << 20,
            journal_max_write_bytes: 128 << 10,
            write_behind_bytes: 1 << 20,
            journal_min_logs: 1,
            producer_expiry_ms: DAY_MS,
            max_producers_per_log: 100_000,
            aborted_per_page: 512,
            compaction_map_bytes: 64 << 20,
            compaction_bytes_per_call: 64 << 20,
            min_free_bytes: 0,
            max_expanded_bytes: 256 << 20,
            scrub_bytes_per_second: 2 << 20,
            scrub_interval_ms: DAY_MS,
        }
    }
}
