//! The flags that name a schema registry at a URL. The cluster's own password or token is never sent there.

use std::path::{Path, PathBuf};

use anabranch_client::Client;
use anabranch_registry::{Login, RestClient, Source};

use super::failure::{Context, Failure, Result};
use super::oidc::{parse_provider_url, read_authorities};
use super::secret;

/// It is no flag, since a command line shows in `ps`, and a flag's variable in `--help`.
const PASSWORD_VARIABLE: &str = "ANABRANCH_REGISTRY_PASSWORD";

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Schema registry")]
pub(crate) struct RegistryFlags {
    /// Use the schema registry at this address [default: the cluster's own schemas]
    #[arg(long, global = true, env = "ANABRANCH_REGISTRY", value_name = "URL", value_parser = parse_provider_url)]
    registry: Option<String>,
    /// The user to log in to it as. The password comes from --registry-password-file, ANABRANCH_REGISTRY_PASSWORD or
    /// the terminal
    #[arg(long, global = true, env = "ANABRANCH_REGISTRY_USER", value_name = "NAME", requires = "registry")]
    registry_user: Option<String>,
    /// A file that holds that user's password
    #[arg(
        long,
        global = true,
        env = "ANABRANCH_REGISTRY_PASSWORD_FILE",
        value_name = "FILE",
        requires = "registry_user"
    )]
    registry_password_file: Option<PathBuf>,
    /// A file that holds a bearer token to log in to it with
    #[arg(long, global = true, env = "ANABRANCH_REGISTRY_TOKEN_FILE", value_name = "FILE")]
    #[arg(requires = "registry", conflicts_with = "registry_user")]
    registry_token_file: Option<PathBuf>,
    /// Trust the certificates in this PEM file for it [default: the system's]
    #[arg(long, global = true, env = "ANABRANCH_REGISTRY_CA", value_name = "FILE", requires = "registry")]
    registry_ca: Option<PathBuf>,
}

impl RegistryFlags {
    /// Absent without `--registry`.
    pub(crate) fn rest_client(&self) -> Result<Option<RestClient>> {
        let Some(url) = &self.registry else { return Ok(None) };
        let address = RegistryAddress {
            url,
            user: self.registry_user.as_deref(),
            password_file: self.registry_password_file.as_deref(),
            password_variable: PASSWORD_VARIABLE,
            token_file: self.registry_token_file.as_deref(),
            ca: self.registry_ca.as_deref(),
        };
        address.client().map(Some)
    }

    pub(crate) fn source(&self, cluster: &Client) -> Result<Source> {
        Ok(self.rest_client()?.map_or_else(|| Source::Cluster(cluster.clone()), Source::Url))
    }
}

/// A registry and the login to it, as one set of flags gives them.
pub(super) struct RegistryAddress<'a> {
    pub(super) url: &'a str,
    pub(super) user: Option<&'a str>,
    pub(super) password_file: Option<&'a Path>,
    pub(super) password_variable: &'a str,
    pub(super) token_file: Option<&'a Path>,
    pub(super) ca: Option<&'a Path>,
}

impl RegistryAddress<'_> {
    pub(super) fn client(&self) -> Result<RestClient> {
        let login = match (self.user, self.token_file) {
            (Some(user), _) => Login::Password { user: user.to_owned(), password: self.password(user)? },
            (None, Some(path)) => Login::Token(secret::from_file(path)?.trim().to_owned()),
            (None, None) => Login::None,
        };
        let authorities = self.ca.map_or(Ok(Vec::new()), read_authorities)?;
        Ok(RestClient::new(self.url, login, &authorities)?)
    }

    fn password(&self, user: &str) -> Result<String> {
        match (self.password_file, std::env::var(self.password_variable)) {
            (Some(path), _) => secret::from_file(path),
            (None, Ok(password)) => Ok(password),
            (None, Err(_)) => secret::ask(&format!("Password for {user} at {}: ", self.url)).context(
                format_args!("the registry's user needs a password; set {}", self.password_variable),
            ),
        }
    }
}

impl From<anabranch_registry::Failure> for Failure {
    fn from(failure: anabranch_registry::Failure) -> Self {
        Self::Error(failure.message)
    }
}
