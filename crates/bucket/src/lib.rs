//! What a cluster keeps in its bucket. `docs/internals/bucket.md` has the layout and the reasons for it.
//!
//! Nothing here has a thread, a clock or randomness. All I/O goes through [`Objects`], so the simulator can stand in for
//! S3. The crate knows offsets and sizes, and never looks inside a batch.
//!
//! | Module | Holds |
//! |---|---|
//! | `stores` | [`Objects`], and S3, GCS, Azure and directories behind it |
//! | `bucket` | [`Bucket`]: one prefix, and its owner |
//! | `names` | what each object is called |
//! | `object` | writing ranges of offsets, and checking what is read back |
//! | `manifest` | the tree that lists a partition's objects |
//! | `points` | restore points |
//! | `sweep` | removing what nothing needs |

mod bucket;
mod manifest;
pub mod names;
mod object;
mod points;
mod stores;
mod sweep;
#[cfg(test)]
mod tests;

pub use self::bucket::Bucket;
pub use self::manifest::{Walk, append_span, decode_manifest};
pub use self::object::{BlockContent, ObjectWriter, decode_aborted, decode_index};
pub use self::stores::{Objects, Stores};
pub use self::sweep::{BrokenCopy, Swept, sweep, sweep_deleted_topics};

use anabranch_api::{Error, ErrorCode, Result};

/// Of manifests, indexes and restore points.
pub const FORMAT: u32 = 1;

/// The error for an object that is there, and cannot be used.
fn damaged(object: &str, fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::StorageFailed, format!("the object {object} is damaged: {fault}"))
}

fn check_format(object: &str, format: u32) -> Result<()> {
    if format == FORMAT {
        return Ok(());
    }
    let message = format!(
        "the object {object} has format {format}, and this build reads {FORMAT}: run a newer Anabranch"
    );
    Err(Error::new(ErrorCode::Unsupported, message))
}
