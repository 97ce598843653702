//! Decodes the keys and values that name a schema, and says on stderr which could not be.

use std::time::Duration;

use anabranch_consumer::Record;
use anabranch_registry::Source;
use anabranch_registry::codec::{DecodedRecord, Decoder, Part};

use crate::client::output::note;

/// It is above the usual request timeout, whose error says more.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);
/// Of each kind, so that values which do not fit cannot use up the warnings about schemas that cannot be read.
const MAX_WARNINGS: usize = 10;

pub(super) struct Decoding {
    decoder: Decoder,
    /// Those that are printed as JSON where they can be.
    parts: Vec<Part>,
    /// The reasons that have been given.
    misfits: Vec<String>,
    failed_lookups: Vec<String>,
    undecoded: u64,
}

impl Decoding {
    pub(super) fn new(source: Source, parts: Vec<Part>) -> Self {
        let decoder = Decoder::new(source.into(), LOOKUP_TIMEOUT);
        Self { decoder, parts, misfits: Vec::new(), failed_lookups: Vec::new(), undecoded: 0 }
    }

    #[inline]
    pub(super) fn applies_to(&self, record: &Record) -> bool {
        self.parts.iter().any(|part| part.may_name_schema(record))
    }

    pub(super) async fn decode(&mut self, record: &Record) -> DecodedRecord {
        let decoded = self.decoder.schemas_of(record, &self.parts).await.decode(record);
        for part in Part::BOTH {
            let Some(named) = decoded.part(part) else { continue };
            let Err(reason) = &named.json else { continue };
            self.undecoded += 1;
            let given = if named.format.is_some() { &mut self.misfits } else { &mut self.failed_lookups };
            if given.len() < MAX_WARNINGS && !given.contains(reason) {
                given.push(reason.clone());
                note(format_args!(
                    "warning: the {} at offset {} of {} is printed as it is: {reason}",
                    part.name(),
                    record.offset(),
                    record.topic_partition(),
                ));
            }
        }
        decoded
    }

    pub(super) fn report(&self) {
        if self.undecoded > 0 {
            note(format_args!("Keys and values that could not be decoded: {}", self.undecoded));
        }
    }
}
