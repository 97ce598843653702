//! `schema.validation`: checks each value against the subject of its topic.
//!
//! A value passes on what the broker last read of the registry's topic. It is refused for an unknown schema only after
//! a read that began when the value had arrived, so a schema can be used as soon as it is registered.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_broker::{SchemaRule, SchemaRules, off_async_thread};
use anabranch_catalog::{Catalog, Refusal, Snapshot, subjects};
use anabranch_cluster::config::SchemaValidation;
use anabranch_record::{Headers, ValueRule};
use anabranch_schema::Schema;
use anabranch_schema::wire::{self, Framed, SchemaId, VALUE_HEADER};
use uuid::Uuid;

use crate::Gateway;

/// How long a batch waits for the registry's topic.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a deleted version may still be accepted, while the registry's topic can be read.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// Parsed schemas take many times their text, so the cache is emptied when their text reaches this.
const MAX_PARSED_TEXT_BYTES: usize = 16 << 20;
/// A refused batch has a message for each record, and one can quote a value.
const MAX_FAULT_BYTES: usize = 400;

type Parsed = Arc<OnceLock<Result<Schema, Refusal>>>;

/// The schemas that a broker has parsed.
#[derive(Debug, Default)]
pub(crate) struct SchemaCache {
    /// By id and fingerprint, since after a restore an id can stand for another schema.
    parsed: HashMap<(i32, Uuid), Parsed>,
    text_bytes: usize,
}

impl SchemaCache {
    /// Whoever finds it empty parses the schema, without holding the cache's lock.
    fn slot(&mut self, catalog: &Catalog, id: i32) -> Parsed {
        let Some(stored) = catalog.schema(id) else { return Parsed::default() };
        let key = (id, stored.fingerprint);
        if let Some(found) = self.parsed.get(&key) {
            return found.clone();
        }
        if self.text_bytes > MAX_PARSED_TEXT_BYTES {
            *self = Self::default();
        }
        let referenced = catalog.resolve(&stored.definition.references).unwrap_or_default();
        let schemas = referenced.iter().map(|one| &one.schema).chain([stored]);
        self.text_bytes += schemas.map(|schema| schema.definition.text.len()).sum::<usize>();
        self.parsed.entry(key).or_default().clone()
    }
}

impl Gateway {
    /// Runs for good. It reads nothing until this broker has needed a schema.
    pub(crate) async fn follow_deleted_schemas(self: Arc<Self>) -> Result<()> {
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            if self.schemas.current().is_some() && self.has_schemas_topic() {
                // A batch that needs the topic reports the failure.
                let _ = self.latest_schemas().await;
            }
        }
    }
}

/// The registry's state, as far as a check may rely on it.
#[derive(Debug)]
pub(crate) struct Schemas {
    gateway: Arc<Gateway>,
    /// Present if it was read after the values arrived.
    latest: Option<Arc<Snapshot>>,
}

impl Schemas {
    pub(crate) fn as_last_read(gateway: &Arc<Gateway>) -> Self {
        Self { gateway: gateway.clone(), latest: None }
    }

    pub(crate) async fn read_now(gateway: Arc<Gateway>) -> Result<Self> {
        let silent =
            |_| Error::new(ErrorCode::Unavailable, "the schema registry's topic gave no answer in time");
        let latest = tokio::time::timeout(READ_TIMEOUT, gateway.latest_schemas()).await.map_err(silent)??;
        Ok(Self { gateway, latest: Some(latest) })
    }

    pub(crate) fn subject_rule(&self, topic: &str, level: SchemaValidation) -> SubjectRule {
        SubjectRule {
            gateway: self.gateway.clone(),
            snapshot: self.latest.clone().or_else(|| self.gateway.schemas.current()).unwrap_or_default(),
            is_latest: self.latest.is_some(),
            subject: subjects::for_values(topic),
            level,
            last_passed: Cell::new(None),
            last_parsed: RefCell::default(),
            is_in_doubt: Cell::new(false),
        }
    }
}

impl SchemaRules for Schemas {
    fn rule_for(&self, topic: &str, level: SchemaValidation) -> Box<dyn SchemaRule> {
        Box::new(self.subject_rule(topic, level))
    }
}

/// The check of one batch.
pub(crate) struct SubjectRule {
    gateway: Arc<Gateway>,
    snapshot: Arc<Snapshot>,
    is_latest: bool,
    subject: String,
    level: SchemaValidation,
    /// Nearly every value has the schema of the one before it.
    last_passed: Cell<Option<SchemaId>>,
    last_parsed: RefCell<Parsed>,
    is_in_doubt: Cell<bool>,
}

impl SubjectRule {
    /// `header` is the value of the record's last [`VALUE_HEADER`].
    #[inline]
    pub(crate) fn check_value(&self, value: &[u8], header: Option<&[u8]>) -> Result<(), String> {
        let Some(framed) = Framed::parse(value, header) else {
            let place = if header.is_some() { "header __value_schema_id" } else { "value" };
            return Err(format!(
                "its {place} does not begin with a schema's id, which schema.validation requires"
            ));
        };
        if self.last_passed.get() != Some(framed.id) {
            self.admit_schema(framed.id)?;
        }
        if self.level == SchemaValidation::Id {
            return Ok(());
        }
        let undecodable = |fault: &str| {
            let fault = &fault[..fault.floor_char_boundary(MAX_FAULT_BYTES)];
            format!("its value does not decode under schema {}: {fault}", framed.id)
        };
        match self.last_parsed.borrow().get().expect("the schema was parsed when it was admitted") {
            Ok(schema) => framed
                .read(schema.format(), |payload| schema.check(payload))
                .map_err(|error| undecodable(&error.0)),
            Err(refusal) => Err(undecodable(&refusal.message)),
        }
    }

    #[cold]
    fn admit_schema(&self, named: SchemaId) -> Result<(), String> {
        let catalog = &self.snapshot.catalog;
        let is_live = |id: &i32| catalog.uses_in(*id, &self.subject).any(|version| !version.is_deleted);
        let found = match named {
            SchemaId::Id(id) => Some(id).filter(is_live),
            SchemaId::Guid(guid) => catalog.ids_with_guid(guid).find(is_live),
        };
        let Some(id) = found else {
            self.is_in_doubt.set(!self.is_latest);
            let subject = &self.subject;
            return Err(format!(
                "its schema {named} is no version of the subject {subject}, which schema.validation requires"
            ));
        };
        if self.level == SchemaValidation::Full {
            let parsed = self.gateway.schema_cache.lock().slot(catalog, id);
            if parsed.get().is_none() {
                off_async_thread(|| parsed.get_or_init(|| catalog.parse_stored(id)));
            }
            self.last_parsed.replace(parsed);
        }
        self.last_passed.set(Some(named));
        Ok(())
    }
}

impl ValueRule for SubjectRule {
    fn check(&self, value: &[u8], headers: Headers<'_>) -> Result<(), String> {
        let header = headers.filter(|header| header.key == VALUE_HEADER.as_bytes()).last();
        self.check_value(value, header.and_then(|header| header.value))
    }

    fn passing_prefix(&self) -> Option<[u8; 5]> {
        match (self.level, self.last_passed.get()?) {
            (SchemaValidation::Id, SchemaId::Id(id)) => Some(wire::prefix(id)),
            _ => None,
        }
    }
}

impl SchemaRule for SubjectRule {
    fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.get()
    }
}
