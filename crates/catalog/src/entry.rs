//! The records of the schemas topic. Each holds all that is known of one thing, so compaction keeps only the last.
//!
//! A deletion writes an entry too, and never a tombstone. So a reader that has been away misses nothing, and the
//! highest id and version stay known.

use std::fmt;
use std::str::FromStr;

use anabranch_schema::Format;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Code, Refusal};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Entry {
    Schema {
        id: i32,
        guid: Uuid,
        definition: Definition,
    },
    /// A schema whose last version was deleted permanently. Its id can return only with the same content.
    ErasedSchema {
        id: i32,
        fingerprint: Uuid,
    },
    /// Another registry has given the ids up to this one, so only an import may use them.
    ReservedIds {
        through: i32,
    },
    Version {
        subject: String,
        version: i32,
        id: i32,
        state: State,
    },
    /// Without a subject, it is the whole registry's.
    Config {
        subject: Option<String>,
        config: Config,
    },
    Mode {
        subject: Option<String>,
        mode: Option<Mode>,
    },
}

impl Entry {
    /// The record's key.
    pub fn key(&self) -> String {
        match self {
            Self::Schema { id, .. } | Self::ErasedSchema { id, .. } => format!("schema/{id}"),
            Self::ReservedIds { .. } => "reserved-ids".to_owned(),
            Self::Version { subject, version, .. } => format!("version/{version}/{subject}"),
            Self::Config { subject, .. } => format!("config/{}", subject.as_deref().unwrap_or_default()),
            Self::Mode { subject, .. } => format!("mode/{}", subject.as_deref().unwrap_or_default()),
        }
    }

    /// The record's value.
    pub fn encode(self, change: Uuid) -> String {
        serde_json::to_string(&StoredEntry { format: FORMAT, change, entry: self }).expect("it has no map")
    }
}

/// For the audit trail.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = |subject: &Option<String>| subject.clone().unwrap_or_else(|| "the registry".to_owned());
        match self {
            Self::Schema { id, definition, .. } => write!(f, "add {} schema {id}", definition.format),
            Self::ErasedSchema { id, .. } => write!(f, "erase schema {id}"),
            Self::ReservedIds { through } => write!(f, "reserve the ids through {through}"),
            Self::Version { subject, version, id, state } => match state {
                State::Live => write!(f, "register {subject} version {version} as schema {id}"),
                State::Deleted => write!(f, "delete {subject} version {version}"),
                State::Erased => write!(f, "permanently delete {subject} version {version}"),
            },
            Self::Config { subject, config } => {
                let level = config.compatibility.map_or("unset", Compatibility::name);
                write!(f, "set the compatibility of {} to {level}", owner(subject))?;
                config.normalize.map_or(Ok(()), |normalize| write!(f, " and normalize to {normalize}"))
            }
            Self::Mode { subject, mode } => {
                write!(f, "set the mode of {} to {}", owner(subject), mode.map_or("unset", Mode::name))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredEntry {
    format: u32,
    /// The same in all the entries of one write. A writer that got no answer finds its own by it.
    pub change: Uuid,
    #[serde(flatten)]
    pub entry: Entry,
}

impl StoredEntry {
    pub fn decode(value: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let invalid = |error| format!("it is no entry of the schema registry: {error}");
        let Versioned { format } = serde_json::from_str(value).map_err(invalid)?;
        if format != FORMAT {
            return Err(format!("it has format {format}, which needs a newer release of Anabranch"));
        }
        serde_json::from_str(value).map_err(invalid)
    }
}

/// What makes a schema the same as another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    #[serde(rename = "schemaType")]
    pub format: Format,
    #[serde(rename = "schema")]
    pub text: String,
    pub references: Vec<Reference>,
}

impl Definition {
    /// A hash of the whole. It is also the GUID of a schema that was not imported with one, so it never changes.
    pub fn fingerprint(&self) -> Uuid {
        let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
        let mut add = |part: &str| {
            hash.update(&(part.len() as u64).to_be_bytes());
            hash.update(part.as_bytes());
        };
        add(self.format.name());
        add(&self.text);
        // Clients list the same references in different orders.
        let mut references = Vec::from_iter(&self.references);
        references.sort();
        for Reference { name, subject, version } in references {
            add(name);
            add(subject);
            add(&version.to_string());
        }
        Uuid::from_bytes(*hash.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        self.text.len()
            + self.references.iter().map(|one| one.name.len() + 2 * one.subject.len()).sum::<usize>()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reference {
    /// What the referring schema calls it.
    pub name: String,
    pub subject: String,
    pub version: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Live,
    /// Soft-deleted. Its schema can still be read by its id.
    Deleted,
    /// Deleted permanently.
    Erased,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub compatibility: Option<Compatibility>,
    pub normalize: Option<bool>,
}

impl Config {
    /// With `fallback`'s value for each setting that this lacks.
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        Self {
            compatibility: self.compatibility.or(fallback.compatibility),
            normalize: self.normalize.or(fallback.normalize),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Compatibility {
    None,
    #[default]
    Backward,
    BackwardTransitive,
    Forward,
    ForwardTransitive,
    Full,
    FullTransitive,
}

impl Compatibility {
    pub const ALL: [Self; 7] = [
        Self::None,
        Self::Backward,
        Self::BackwardTransitive,
        Self::Forward,
        Self::ForwardTransitive,
        Self::Full,
        Self::FullTransitive,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "NONE",
            Self::Backward => "BACKWARD",
            Self::BackwardTransitive => "BACKWARD_TRANSITIVE",
            Self::Forward => "FORWARD",
            Self::ForwardTransitive => "FORWARD_TRANSITIVE",
            Self::Full => "FULL",
            Self::FullTransitive => "FULL_TRANSITIVE",
        }
    }

    pub(crate) fn new_reads_old(self) -> bool {
        matches!(self, Self::Backward | Self::BackwardTransitive | Self::Full | Self::FullTransitive)
    }

    pub(crate) fn old_reads_new(self) -> bool {
        matches!(self, Self::Forward | Self::ForwardTransitive | Self::Full | Self::FullTransitive)
    }

    pub(crate) fn is_transitive(self) -> bool {
        matches!(self, Self::BackwardTransitive | Self::ForwardTransitive | Self::FullTransitive)
    }
}

impl FromStr for Compatibility {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        Self::ALL.into_iter().find(|level| level.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Code::InvalidCompatibility.because(format!("Invalid compatibility level. It is one of {names}."))
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    #[serde(rename = "READWRITE")]
    ReadWrite,
    #[serde(rename = "READONLY")]
    ReadOnly,
    /// On the registry, it wins over each subject's own mode.
    #[serde(rename = "READONLY_OVERRIDE")]
    ReadOnlyOverride,
    #[serde(rename = "IMPORT")]
    Import,
}

impl Mode {
    const ALL: [Self; 4] = [Self::ReadWrite, Self::ReadOnly, Self::ReadOnlyOverride, Self::Import];

    pub fn name(self) -> &'static str {
        match self {
            Self::ReadWrite => "READWRITE",
            Self::ReadOnly => "READONLY",
            Self::ReadOnlyOverride => "READONLY_OVERRIDE",
            Self::Import => "IMPORT",
        }
    }
}

impl FromStr for Mode {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        Self::ALL.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Code::InvalidMode
                .because(format!("Invalid mode. It is one of {}.", Self::ALL.map(Self::name).join(", ")))
        })
    }
}
