//! Keys and values as JSON. A [`Decoder`] finds the schemas that records name, and an [`Encoder`] writes with one.

mod allowance;
mod cache;
mod encoder;
mod guarded;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_consumer::Record;
use anabranch_schema::wire::{Framed, KEY_HEADER, SchemaId, VALUE_HEADER};
use anabranch_schema::{Format, Schema};

use self::allowance::Allowance;
use self::cache::Cache;
pub use self::encoder::Encoder;
pub use self::guarded::GuardedSource;
use crate::{Failure, FoundSchema, subjects};

/// How long it is believed that a schema is unknown or forbidden.
const MISS_LIFETIME: Duration = Duration::from_secs(5);
/// How long nothing is asked after a failure to reach the schemas, since each try may last until its timeout.
const OUTAGE_PAUSE: Duration = Duration::from_secs(30);
/// Registries count their ids up from 1, or from 100,001. Of arbitrary bytes that begin with 0, few are below this.
const USUAL_IDS: i32 = 1 << 20;
const MAX_SCHEMAS: usize = 1024;
/// Of their text.
const MAX_SCHEMAS_BYTES: usize = 32 << 20;
const MAX_MISSES: usize = 1024;
const MAX_SUBJECTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Key,
    Value,
}

impl Part {
    pub const BOTH: [Self; 2] = [Self::Key, Self::Value];

    pub fn name(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::Value => "value",
        }
    }

    /// The header that may name its schema.
    pub fn header(self) -> &'static str {
        match self {
            Self::Key => KEY_HEADER,
            Self::Value => VALUE_HEADER,
        }
    }

    pub fn subject(self, topic: &str) -> String {
        match self {
            Self::Key => subjects::for_keys(topic),
            Self::Value => subjects::for_values(topic),
        }
    }

    /// Whether this part of a record has the form of one that names a schema. That costs no call.
    #[inline]
    pub fn may_name_schema(self, record: &Record) -> bool {
        self.framed(record).is_some()
    }

    #[inline]
    fn bytes(self, record: &Record) -> Option<&[u8]> {
        match self {
            Self::Key => record.key(),
            Self::Value => record.value(),
        }
    }

    /// With whether the id is in a header.
    #[inline]
    fn framed(self, record: &Record) -> Option<(Framed<'_>, bool)> {
        let bytes = self.bytes(record)?;
        if !record.may_have_headers() {
            return Some((Framed::parse(bytes, None)?, false));
        }
        let headers = record.headers().filter(|header| header.name == self.header().as_bytes());
        let header = headers.last().and_then(|header| header.value);
        Some((Framed::parse(bytes, header)?, header.is_some()))
    }
}

/// A schema, or why it cannot be had.
type Lookup = Result<Arc<Schema>, Arc<str>>;

/// What a record's key and value name. Each is absent if it names no known schema.
#[derive(Debug, Default)]
pub struct Schemas {
    key: Option<Lookup>,
    value: Option<Lookup>,
}

impl Schemas {
    /// Why one of them cannot be had, if that is so.
    pub fn problem(&self) -> Option<&str> {
        [&self.value, &self.key].into_iter().find_map(|lookup| Some(&**lookup.as_ref()?.as_ref().err()?))
    }

    /// A large record takes time, and so belongs on a thread that may block.
    pub fn decode(&self, record: &Record) -> DecodedRecord {
        let decode = |part: Part, lookup: &Option<Lookup>| {
            let lookup = lookup.as_ref()?;
            let (framed, _) = part.framed(record)?;
            let json = lookup.as_ref().map_err(ToString::to_string).and_then(|schema| {
                let json = framed.read(schema.format(), |payload| schema.decode(payload));
                json.map_err(|fault| format!("it does not fit schema {}: {fault}", framed.id))
            });
            Some(Decoded { id: framed.id, format: lookup.as_ref().ok().map(|schema| schema.format()), json })
        };
        DecodedRecord { key: decode(Part::Key, &self.key), value: decode(Part::Value, &self.value) }
    }
}

/// A key or a value that names a schema.
#[derive(Debug)]
pub struct Decoded {
    pub id: SchemaId,
    /// Absent if the schema cannot be had.
    pub format: Option<Format>,
    /// One line, or a clause that says why there is none.
    pub json: Result<String, String>,
}

#[derive(Debug, Default)]
pub struct DecodedRecord {
    pub key: Option<Decoded>,
    pub value: Option<Decoded>,
}

impl DecodedRecord {
    pub fn part(&self, part: Part) -> Option<&Decoded> {
        match part {
            Part::Key => self.key.as_ref(),
            Part::Value => self.value.as_ref(),
        }
    }

    /// Present only if the whole of that part decoded.
    pub fn json(&self, part: Part) -> Option<&str> {
        self.part(part)?.json.as_deref().ok()
    }
}

/// Limits the calls for one kind of id.
#[derive(Debug, Default)]
struct Throttle {
    allowance: Allowance,
    /// When the last call failed, and why.
    outage: Option<(Instant, Arc<str>)>,
}

#[derive(Debug)]
struct Miss {
    at: Instant,
    /// Why a schema that exists may not be read.
    refusal: Option<Arc<str>>,
}

/// Finds the schemas that records name. What it keeps was read with its source's rights, so it serves one user.
///
/// Any bytes that begin with 0 or 1 look like an id, so calls that find nothing have an allowance. Once that is
/// spent, only the ids of the topic's own subject are asked for.
#[derive(Debug)]
pub struct Decoder {
    source: GuardedSource,
    timeout: Duration,
    schemas: Cache<SchemaId, Lookup>,
    misses: Cache<SchemaId, Miss>,
    /// The ids of a subject's versions, with when they were read.
    subjects: Cache<String, (Instant, Vec<i32>)>,
    /// For ids that a registry is likely to have given. Arbitrary bytes spend the other, and so cannot starve these.
    likely: Throttle,
    unlikely: Throttle,
}

impl Decoder {
    /// `timeout` is for reading one schema.
    pub fn new(source: GuardedSource, timeout: Duration) -> Self {
        Self {
            source,
            timeout,
            schemas: Cache::new(MAX_SCHEMAS, MAX_SCHEMAS_BYTES),
            misses: Cache::new(MAX_MISSES, usize::MAX),
            subjects: Cache::new(MAX_SUBJECTS, MAX_SCHEMAS_BYTES),
            likely: Throttle::default(),
            unlikely: Throttle::default(),
        }
    }

    /// Looks up what these parts of a record name.
    pub async fn schemas_of(&mut self, record: &Record, parts: &[Part]) -> Schemas {
        let mut schemas = Schemas::default();
        for &part in parts {
            let Some((framed, is_in_header)) = part.framed(record) else { continue };
            if !is_in_header && self.may_be_a_long(record, part, framed.id).await {
                continue;
            }
            let is_likely = is_in_header || matches!(framed.id, SchemaId::Id(0..USUAL_IDS));
            let lookup = self.look_up(framed.id, is_likely, record.topic(), part).await;
            match part {
                Part::Key => schemas.key = lookup,
                Part::Value => schemas.value = lookup,
            }
        }
        schemas
    }

    /// Kafka's `LongSerializer` writes 8 bytes, and many numbers begin as a small id does. So only the topic's own
    /// subject is believed of such a part.
    async fn may_be_a_long(&mut self, record: &Record, part: Part, id: SchemaId) -> bool {
        if part.bytes(record).is_none_or(|bytes| bytes.len() != size_of::<i64>()) {
            return false;
        }
        let now = Instant::now();
        if self.likely.outage.as_ref().is_some_and(|(at, _)| now - *at < OUTAGE_PAUSE) {
            // A lookup reports the outage, unless it has the schema.
            return self.schemas.get(&id).is_some();
        }
        match self.ids_of(part.subject(record.topic()), now).await {
            Ok(own_ids) => !matches!(id, SchemaId::Id(id) if own_ids.binary_search(&id).is_ok()),
            Err(failure) => {
                self.note_outage(true, &failure);
                self.schemas.get(&id).is_some()
            }
        }
    }

    fn throttle(&mut self, is_likely: bool) -> &mut Throttle {
        if is_likely { &mut self.likely } else { &mut self.unlikely }
    }

    async fn look_up(&mut self, id: SchemaId, is_likely: bool, topic: &str, part: Part) -> Option<Lookup> {
        if matches!(id, SchemaId::Id(..0)) {
            return None;
        }
        if let Some(known) = self.schemas.get(&id) {
            return Some(known.clone());
        }
        let now = Instant::now();
        let miss = self.misses.get(&id).map(|miss| (now - miss.at, miss.refusal.clone().map(Err)));
        if let Some((age, outcome)) = &miss
            && *age < MISS_LIFETIME
        {
            return outcome.clone();
        }
        if let Some((at, cause)) = &self.throttle(is_likely).outage
            && now - *at < OUTAGE_PAUSE
        {
            return Some(Err(cause.clone()));
        }
        if !self.throttle(is_likely).allowance.is_left(now) {
            let own_ids = match self.ids_of(part.subject(topic), now).await {
                Ok(ids) => ids,
                Err(failure) => return Some(Err(self.note_outage(is_likely, &failure))),
            };
            let has_subject = !own_ids.is_empty();
            if !matches!(id, SchemaId::Id(id) if own_ids.binary_search(&id).is_ok()) {
                // With no sign that schemas are in use, these are plain bytes.
                let is_in_doubt = is_likely && (has_subject || !self.schemas.is_empty());
                return match miss {
                    Some((_, outcome)) => outcome,
                    None => is_in_doubt
                        .then(|| Err("its schema was not looked up, since so many ids were unknown".into())),
                };
            }
        }
        self.fetch(id, is_likely).await
    }

    async fn fetch(&mut self, id: SchemaId, is_likely: bool) -> Option<Lookup> {
        let started = Instant::now();
        let refusal = match within(self.timeout, self.source.schema(id)).await {
            Ok(found) => {
                let referenced = found.referenced.iter().map(|(_, text)| text.len());
                let bytes = found.text.len() + referenced.sum::<usize>();
                let lookup = parse(found, id).await.map(Arc::new).map_err(|failure| failure.message.into());
                self.schemas.insert(id, lookup.clone(), bytes);
                return Some(lookup);
            }
            Err(failure) if failure.is_not_found() => None,
            Err(failure) if is_forbidden(&failure) => {
                Some(format!("schema {id} may not be read: {failure}").into())
            }
            Err(failure) => return Some(Err(self.note_outage(is_likely, &failure))),
        };
        let at = Instant::now();
        self.throttle(is_likely).allowance.spend(at - started, at);
        self.misses.insert(id, Miss { at, refusal: refusal.clone() }, 0);
        refusal.map(Err)
    }

    /// In order.
    async fn ids_of(&mut self, subject: String, now: Instant) -> Result<&[i32], Failure> {
        if self.subjects.get(&subject).is_none_or(|(at, _)| now - *at >= MISS_LIFETIME) {
            let mut ids = match within(self.timeout, self.source.subject(&subject)).await {
                Ok(found) => Vec::from_iter(found.versions.iter().map(|version| version.id)),
                Err(failure) if failure.is_not_found() || is_forbidden(&failure) => Vec::new(),
                Err(failure) => return Err(failure),
            };
            ids.sort_unstable();
            let bytes = size_of_val(ids.as_slice());
            self.subjects.insert(subject.clone(), (Instant::now(), ids), bytes);
        }
        Ok(self.subjects.get(&subject).map_or(&[], |(_, ids)| ids))
    }

    fn note_outage(&mut self, is_likely: bool, failure: &Failure) -> Arc<str> {
        let cause = Arc::<str>::from(format!("the schemas cannot be read: {failure}"));
        self.throttle(is_likely).outage = Some((Instant::now(), cause.clone()));
        cause
    }
}

/// Whether the user lacks a right, as against the registry refusing the login.
pub fn is_forbidden(failure: &Failure) -> bool {
    failure.code.is_some_and(|code| code == 403 || code / 100 == 403)
}

async fn within<T>(timeout: Duration, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let outcome = tokio::time::timeout(timeout, call).await;
    outcome.unwrap_or_else(|_| Err(Failure::new(format!("no answer came within {timeout:?}"))))
}

async fn parse(found: FoundSchema, id: SchemaId) -> Result<Schema, Failure> {
    let invalid =
        |cause: &dyn std::fmt::Display| Failure::new(format!("schema {id} does not parse: {cause}"));
    let parsed = tokio::task::spawn_blocking(move || found.parse()).await;
    parsed.map_err(|error| invalid(&error))?.map_err(|fault| invalid(&fault))
}
