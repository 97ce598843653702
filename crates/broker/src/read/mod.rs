//! Every read of a log, except replication's.
//!
//! [`ReadSource::read`] is the one entry. It checks that this broker may serve, stops where the reader's isolation
//! level says, and filters a lane. It is synchronous and waits for nothing but the disk, so the simulator drives it.
//!
//! Two schedulers sit above it, and decide only when to read and how much: [`LongPoll`] for one request over many
//! partitions, and [`CursorReader`] for a stream. Below it, `stored` alone knows where batches come from. `inspect` and
//! `lag` answer questions about offsets through the same two layers.

mod cursors;
mod effort;
mod history;
mod inspect;
mod lag;
mod lanes;
mod linger;
mod locality;
mod long_poll;
mod replay;
mod share;
mod source;
mod stored;

pub use self::cursors::{Chunk, Cursor, CursorReader, Fetched};
pub use self::effort::Effort;
pub(crate) use self::lanes::{Deletions, LaneViews, Urgency, note_deletion, widths_to_note};
pub use self::linger::FetchLinger;
pub use self::locality::Locality;
pub use self::long_poll::{LongPoll, PartitionData, PartitionFetch};
pub use self::share::{Picked, Progress, ShareSource};
pub use self::source::{
    AbortedBatches, Isolation, LogOffsets, Payload, ReadParams, ReadResult, ReadSource, ReadStop,
};
pub(crate) use self::stored::{aborted_from, batch_at, read_to_upload};
