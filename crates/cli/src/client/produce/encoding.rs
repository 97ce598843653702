//! Encodes a line's key and value with the topic's schemas, if it has any.

use std::borrow::Cow;

use anabranch_registry::codec::{Encoder, GuardedSource, Part};
use anabranch_registry::{Source, VersionSpec};

use super::line::LineFormat;
use crate::client::failure::{Context, Result, fail};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Schemas")]
pub(super) struct SchemaFlags {
    /// Send keys and values as they are, even if the topic has a schema
    #[arg(long, conflicts_with_all = ["value_subject", "value_version", "value_message"])]
    #[arg(conflicts_with_all = ["key_subject", "key_version", "key_message"])]
    raw: bool,
    /// Encode values, which are JSON, with this subject [default: TOPIC-value, if it exists]
    #[arg(long, value_name = "SUBJECT")]
    value_subject: Option<String>,
    /// The version of that subject [default: latest]
    #[arg(long, value_name = "N", value_parser = version)]
    value_version: Option<VersionSpec>,
    /// The Protobuf message that values are [default: the schema's first]
    #[arg(long, value_name = "NAME")]
    value_message: Option<String>,
    /// As --value-subject, for keys [default: TOPIC-key, if it exists]
    #[arg(long, value_name = "SUBJECT")]
    key_subject: Option<String>,
    /// As --value-version, for keys
    #[arg(long, value_name = "N", value_parser = version)]
    key_version: Option<VersionSpec>,
    /// As --value-message, for keys
    #[arg(long, value_name = "NAME")]
    key_message: Option<String>,
}

/// What the flags say of keys, or of values.
struct Choice<'a> {
    part: Part,
    subject: Option<&'a str>,
    version: Option<VersionSpec>,
    message: Option<&'a str>,
}

impl SchemaFlags {
    pub(super) async fn encoding(
        &self,
        source: Source,
        topic: &str,
        format: &LineFormat,
    ) -> Result<Encoding> {
        let key = Choice {
            part: Part::Key,
            subject: self.key_subject.as_deref(),
            version: self.key_version,
            message: self.key_message.as_deref(),
        };
        let value = Choice {
            part: Part::Value,
            subject: self.value_subject.as_deref(),
            version: self.value_version,
            message: self.value_message.as_deref(),
        };
        if key.is_given() && !format.has_keys() {
            return fail("lines have no key to encode without --property parse.key=true");
        }
        let mut encoding = Encoding { key: None, value: None, takes_null: format.has_null_marker() };
        if !self.raw {
            encoding.value = value.encoder(&source, topic).await?;
            if format.has_keys() {
                encoding.key = key.encoder(&source, topic).await?;
            }
        }
        Ok(encoding)
    }
}

impl Choice<'_> {
    fn is_given(&self) -> bool {
        self.subject.is_some() || self.version.is_some() || self.message.is_some()
    }

    async fn encoder(&self, source: &Source, topic: &str) -> Result<Option<Encoder>> {
        let subject = self.subject.map_or_else(|| self.part.subject(topic), str::to_owned);
        let context = format!("cannot encode {}s with the subject '{subject}'", self.part.name());
        let version = match source.version(&subject, self.version.unwrap_or(VersionSpec::Latest)).await {
            found if self.is_given() => found.context(&context)?,
            Ok(version) => version,
            Err(failure) if failure.is_not_found() => return Ok(None),
            // The cluster refuses the topic itself for the same reason, and says so better.
            Err(failure) if failure.is_refusal() && matches!(source, Source::Cluster(_)) => return Ok(None),
            Err(failure) => {
                return fail(format!(
                    "cannot tell whether '{topic}' has a schema (--raw sends lines as they are): {failure}"
                ));
            }
        };
        let source = GuardedSource::from(source.clone());
        Encoder::new(&source, &subject, version, self.message).await.map(Some).context(context)
    }
}

#[derive(Debug)]
pub(super) struct Encoding {
    key: Option<Encoder>,
    value: Option<Encoder>,
    /// Whether JSON's `null` is a value to encode. Otherwise it is a tombstone, as `consume` prints one.
    takes_null: bool,
}

impl Encoding {
    pub(super) fn encodes_values(&self) -> bool {
        self.value.is_some()
    }

    fn encoder(&self, part: Part) -> Option<&Encoder> {
        match part {
            Part::Key => self.key.as_ref(),
            Part::Value => self.value.as_ref(),
        }
    }

    #[inline]
    pub(super) fn encode<'a>(
        &self,
        part: Part,
        text: Option<&'a [u8]>,
    ) -> Result<Option<Cow<'a, [u8]>>, String> {
        match (self.encoder(part), text) {
            (None, _) | (_, None) => Ok(text.map(Cow::Borrowed)),
            (_, Some(json)) if !self.takes_null && json.trim_ascii() == b"null" => Ok(None),
            (Some(encoder), Some(json)) => match encoder.encode(json) {
                Ok(bytes) => Ok(Some(bytes.into())),
                Err(fault) => Err(format!("the {} {fault}", part.name())),
            },
        }
    }

    /// Whether a header names the schema of a part that is encoded afresh. Readers would believe it over the new id.
    pub(super) fn replaces(&self, header: &str) -> bool {
        Part::BOTH.into_iter().any(|part| self.encoder(part).is_some() && part.header() == header)
    }
}

fn version(text: &str) -> Result<VersionSpec, &'static str> {
    text.parse().or(Err("expected latest or a whole number of 1 or more"))
}
