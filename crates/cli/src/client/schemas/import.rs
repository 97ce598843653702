//! `anabranch schemas import`.

use std::path::PathBuf;

use anabranch_registry::RestClient;
use anabranch_registry::import::{Report, import};
use serde_json::json;

use crate::client::failure::{Result, fail};
use crate::client::output::{Format, counted, note};
use crate::client::parse_provider_url;
use crate::client::registry_flags::RegistryAddress;

const PASSWORD_VARIABLE: &str = "ANABRANCH_FROM_PASSWORD";

#[derive(Debug, clap::Args)]
pub(super) struct Import {
    /// The registry to copy
    #[arg(long, value_name = "URL", value_parser = parse_provider_url)]
    from: String,
    /// The user or API key to log in to it with. The password comes from --from-password-file,
    /// ANABRANCH_FROM_PASSWORD or the terminal
    #[arg(long, value_name = "NAME")]
    from_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, value_name = "FILE", requires = "from_user")]
    from_password_file: Option<PathBuf>,
    /// A file that holds a bearer token to log in to it with
    #[arg(long, value_name = "FILE", conflicts_with = "from_user")]
    from_token_file: Option<PathBuf>,
    /// Trust the certificates in this PEM file for it [default: the system's]
    #[arg(long, value_name = "FILE")]
    from_ca: Option<PathBuf>,
}

impl Import {
    pub(super) async fn run(&self, target: &RestClient, output: Format) -> Result<()> {
        let source = RegistryAddress {
            url: &self.from,
            user: self.from_user.as_deref(),
            password_file: self.from_password_file.as_deref(),
            password_variable: PASSWORD_VARIABLE,
            token_file: self.from_token_file.as_deref(),
            ca: self.from_ca.as_deref(),
        };
        let Report { subjects, copied, present, deleted, refused } =
            import(&source.client()?, target).await?;
        let text = format!(
            "Read {}. Versions copied: {copied}, here already: {present}, marked as deleted: {deleted}.\n",
            counted(subjects, "subject")
        );
        let json = json!({ "subjects": subjects, "copied": copied, "present": present, "deleted": deleted, "refused": refused });
        output.print(text, json)?;
        refused.iter().for_each(note);
        if refused.is_empty() {
            Ok(())
        } else {
            fail(format!("{} could not be copied", counted(refused.len(), "item")))
        }
    }
}
