//! A schema in a file.

use std::io::IsTerminal;
use std::path::PathBuf;

use anabranch_registry::messages::{SchemaMessage, parse_format};
use anabranch_registry::{Reference, VersionSpec};
use anabranch_schema::Format;

use crate::client::failure::{Result, fail};
use crate::client::output::printable;
use crate::client::text_file;

#[derive(Debug, clap::Args)]
pub(super) struct SchemaFile {
    /// Usually TOPIC-value or TOPIC-key
    pub(super) subject: String,
    file: PathBuf,
    /// AVRO, PROTOBUF or JSON [default: by the file's name, for .avsc, .proto and .schema.json]
    #[arg(long = "type", value_name = "TYPE", value_parser = parse_format)]
    format: Option<Format>,
    /// A schema that it imports, by the name that it uses for it; may repeat
    #[arg(long = "reference", value_name = "NAME=SUBJECT[:VERSION]", value_parser = parse_reference)]
    references: Vec<Reference>,
    /// Ignore the order of the parts whose order means nothing
    #[arg(long)]
    pub(super) normalize: bool,
}

/// Without a version, it is the subject's latest.
fn parse_reference(text: &str) -> Result<Reference, &'static str> {
    let (name, target) = text.rsplit_once('=').ok_or("expected NAME=SUBJECT, or NAME=SUBJECT:VERSION")?;
    let numbered =
        target.rsplit_once(':').and_then(|(subject, version)| Some((subject, version.parse().ok()?)));
    let (subject, version) = match numbered {
        Some((subject, VersionSpec::Number(version))) => (subject, version),
        Some((subject, VersionSpec::Latest)) => (subject, -1),
        None => (target, -1),
    };
    Ok(Reference { name: name.to_owned(), subject: subject.to_owned(), version })
}

impl SchemaFile {
    pub(super) fn read(&self) -> Result<SchemaMessage> {
        let name = self.file.to_string_lossy().to_lowercase();
        // People save both Avro and JSON Schema as .json.
        let endings = [(".avsc", Format::Avro), (".proto", Format::Protobuf), (".schema.json", Format::Json)];
        let by_name =
            endings.into_iter().find(|(ending, _)| name.ends_with(ending)).map(|(_, format)| format);
        let Some(format) = self.format.or(by_name) else {
            return fail(format!(
                "say what {} holds, with --type AVRO, PROTOBUF or JSON",
                self.file.display()
            ));
        };
        let text = text_file::read(&self.file)?;
        if let Some(line) = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)) {
            return fail(format!(
                "line {} of {} is not UTF-8; save the file in UTF-8",
                line + 1,
                self.file.display()
            ));
        }
        Ok(SchemaMessage::new(format, text, self.references.clone()))
    }
}

/// A schema's text, which goes to a file as it is, and cannot steer a terminal.
pub(super) fn for_output(text: &str) -> String {
    let is_terminal = std::io::stdout().is_terminal();
    text.lines().map(|line| if is_terminal { printable(line) } else { line.to_owned() } + "\n").collect()
}
