//! Decides what a request does to a catalog, as Confluent's registry would. Nothing here changes the catalog.

mod compatibility;
mod delete;
mod register;
mod settings;

pub use self::compatibility::check_compatibility;
pub use self::delete::{delete_subject, delete_version};
pub use self::register::{Import, Proposal, Registered, import, look_up, register, reserve_ids};
pub use self::settings::{set_config, set_mode, unset_config, unset_mode};
use crate::{Catalog, Code, Entry, Mode, Refusal};

/// Every registry, and every broker that validates or serves schemas, holds the whole catalog in memory.
pub const MAX_CATALOG_BYTES: usize = 256 << 20;
/// With those that are soft-deleted. Deleting a subject is one write, with an entry for each.
pub const MAX_VERSIONS: usize = 10_000;

/// The answer holds once the entries are written, right after those that the catalog has applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision<T> {
    pub entries: Vec<Entry>,
    pub answer: T,
}

impl<T> Decision<T> {
    fn unchanged(answer: T) -> Self {
        Self { entries: Vec::new(), answer }
    }
}

pub type Outcome<T> = Result<Decision<T>, Refusal>;

fn check_writable(catalog: &Catalog, subject: Option<&str>) -> Result<(), Refusal> {
    if !matches!(catalog.mode(subject), Mode::ReadOnly | Mode::ReadOnlyOverride) {
        return Ok(());
    }
    let owner = subject.map_or_else(|| "The registry".to_owned(), |name| format!("Subject '{name}'"));
    Err(Code::NotPermitted.because(format!("{owner} is in read-only mode.")))
}

fn check_room(catalog: &Catalog) -> Result<(), Refusal> {
    if catalog.bytes() < MAX_CATALOG_BYTES {
        return Ok(());
    }
    Err(Code::NotPermitted.because(format!(
        "The registry holds {} MiB, which is the limit. Delete unused subjects permanently.",
        MAX_CATALOG_BYTES >> 20
    )))
}
