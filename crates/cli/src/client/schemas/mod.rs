//! `anabranch schemas`.

mod file;
mod import;

use anabranch_registry::{RestClient, Source, VersionSpec};
use anabranch_schema::wire::SchemaId;
use serde_json::{Value, json};

use self::file::SchemaFile;
use self::import::Import;
use super::connection::Common;
use super::failure::{Result, fail};
use super::output::{Table, joined, printable};
use super::registry_flags::RegistryFlags;

#[derive(Debug, clap::Args)]
pub(crate) struct Schemas {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    registry: RegistryFlags,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the subjects, or the versions of one
    List { subject: Option<String> },
    /// Print a schema
    Show(Show),
    /// Make a file's schema the subject's next version, unless the subject has it already
    Register(SchemaFile),
    /// Check whether a file's schema could be registered, and fail with the reasons if not
    Check(SchemaFile),
    /// Show or set the compatibility level of a subject, or of the whole registry
    Compatibility {
        subject: Option<String>,
        /// BACKWARD, FORWARD or FULL, each also with _TRANSITIVE, or NONE
        #[arg(long, value_name = "LEVEL")]
        set: Option<String>,
    },
    /// Delete a subject or one version. Its records can still be read, unless it is then deleted permanently
    Delete {
        subject: String,
        /// A number, or `latest` [default: all]
        #[arg(long)]
        version: Option<VersionSpec>,
        /// Delete for good what has been deleted before
        #[arg(long)]
        permanent: bool,
    },
    /// Copy another registry's schemas with their ids. Run it again to copy what is new
    Import(Import),
}

#[derive(Debug, clap::Args)]
struct Show {
    #[arg(required_unless_present = "id")]
    subject: Option<String>,
    /// A number, or `latest`
    #[arg(long, default_value = "latest", conflicts_with = "id")]
    version: VersionSpec,
    /// Show the schema that has this id or GUID
    #[arg(long, conflicts_with = "subject", value_parser = parse_id)]
    id: Option<SchemaId>,
}

fn parse_id(text: &str) -> Result<SchemaId, &'static str> {
    let guid = || text.parse().ok().map(SchemaId::Guid);
    text.parse().ok().map(SchemaId::Id).or_else(guid).ok_or("expected a number or a GUID")
}

impl Schemas {
    pub(super) async fn run(self) -> Result<()> {
        match &self.action {
            Action::List { subject: None } => self.list_subjects().await,
            Action::List { subject: Some(subject) } => self.list_versions(subject).await,
            Action::Show(show) => self.show(show).await,
            Action::Register(file) => self.register(file).await,
            Action::Check(file) => self.check(file).await,
            Action::Compatibility { subject, set } => {
                self.compatibility(subject.as_deref(), set.as_deref()).await
            }
            Action::Delete { subject, version, permanent } => {
                self.delete(subject, *version, *permanent).await
            }
            Action::Import(import) => import.run(&self.rest_client().await?, self.common.output).await,
        }
    }

    async fn source(&self) -> Result<Source> {
        Ok(match self.registry.rest_client()? {
            Some(rest) => Source::Url(rest),
            None => Source::Cluster(self.common.connect_admin().await?),
        })
    }

    /// Without `--registry`, this command is a registry itself for as long as it runs.
    async fn rest_client(&self) -> Result<RestClient> {
        if let Some(rest) = self.registry.rest_client()? {
            return Ok(rest);
        }
        let client = self.common.connect_admin().await?;
        let topics = vec![anabranch_api::SCHEMAS_TOPIC.to_owned()];
        if client.check_rights(anabranch_client::AclOperation::Read, topics, false).await == Ok(vec![false]) {
            return fail(
                "only a registry's own user can do this without one; give --registry URL and --registry-user NAME",
            );
        }
        Ok(RestClient::in_process(client))
    }

    async fn list_subjects(&self) -> Result<()> {
        let mut table = Table::new(&["SUBJECT", "VERSION", "ID", "TYPE", "COMPATIBILITY"]).narrow();
        let mut json = Vec::new();
        for subject in self.source().await?.subjects().await? {
            let Some(latest) = subject.versions.last() else { continue };
            table.row(&[&subject.name, &latest.version, &latest.id, &latest.format, &subject.compatibility]);
            json.push(json!({
                "subject": subject.name,
                "version": latest.version,
                "id": latest.id,
                "type": latest.format,
                "compatibility": subject.compatibility,
            }));
        }
        self.common.output.print(table.render(), json)
    }

    async fn list_versions(&self, subject: &str) -> Result<()> {
        let mut table = Table::new(&["VERSION", "ID", "TYPE", "STATE"]).narrow();
        let mut json = Vec::new();
        for one in self.source().await?.subject(subject).await?.versions {
            table.row(&[
                &one.version,
                &one.id,
                &one.format,
                &if one.is_deleted { "deleted" } else { "live" },
            ]);
            json.push(json!({ "version": one.version, "id": one.id, "type": one.format, "deleted": one.is_deleted }));
        }
        self.common.output.print(table.render(), json)
    }

    async fn show(&self, Show { subject, version, id }: &Show) -> Result<()> {
        let source = self.source().await?;
        let found = match subject {
            Some(subject) => Some(source.version(subject, *version).await?),
            None => None,
        };
        let id = id.or(found.map(|found| SchemaId::Id(found.id))).expect("the flags give a subject or an id");
        let schema = source.schema(id).await?;
        let json = json!({
            "subject": subject,
            "version": found.map(|found| found.version),
            "id": if let SchemaId::Id(id) = id { Some(id) } else { None },
            "type": schema.format,
            "schema": schema.text,
            "references": schema.references,
        });
        self.common.output.print(file::for_output(&schema.text), json)
    }

    async fn register(&self, file: &SchemaFile) -> Result<()> {
        let schema = file.read()?;
        let registered = self.rest_client().await?.register(&file.subject, &schema, file.normalize).await?;
        let Some(id) = registered.id else { return fail("the registry's answer has no id") };
        let version = registered.version.map(|version| format!("version {version} of ")).unwrap_or_default();
        self.common.output.print(
            format!("The schema is {version}{}, with id {id}.\n", printable(&file.subject)),
            json!({ "subject": file.subject, "version": registered.version, "id": id, "guid": registered.guid }),
        )
    }

    async fn check(&self, file: &SchemaFile) -> Result<()> {
        let schema = file.read()?;
        let verdict = self.rest_client().await?.check(&file.subject, &schema, file.normalize).await?;
        let reasons = verdict.messages.unwrap_or_default();
        let subject = printable(&file.subject);
        let text = if verdict.is_compatible {
            format!("The schema is compatible with {subject}.\n")
        } else {
            reasons.iter().map(|reason| printable(reason) + "\n").collect()
        };
        self.common.output.print(text, json!({ "compatible": verdict.is_compatible, "reasons": reasons }))?;
        if verdict.is_compatible {
            Ok(())
        } else {
            fail(format!("the schema cannot be registered under {subject}"))
        }
    }

    async fn compatibility(&self, subject: Option<&str>, level: Option<&str>) -> Result<()> {
        let rest = self.rest_client().await?;
        if let Some(level) = level {
            rest.set_config(subject, &json!({ "compatibility": level })).await?;
        }
        let level = rest.compatibility(subject).await?;
        self.common
            .output
            .print(printable(&level) + "\n", json!({ "subject": subject, "compatibility": level }))
    }

    async fn delete(&self, subject: &str, version: Option<VersionSpec>, is_permanent: bool) -> Result<()> {
        let versions = self.rest_client().await?.delete(subject, version, is_permanent).await?;
        let verb = if is_permanent { "Permanently deleted" } else { "Deleted" };
        let noun = if versions.len() == 1 { "version" } else { "versions" };
        let text = format!("{verb} {noun} {} of {}.\n", joined(&versions, ", "), printable(subject));
        self.common.output.print(text, json!({ "subject": subject, "versions": Value::from(versions) }))
    }
}
