//! How a client command gets its tokens, from its own flags or from the properties that Kafka's clients read.

use std::path::{Path, PathBuf};

use anabranch_client::ClientCredentials;
use anabranch_server::tls::stores::{Passwords, truststore_to_pem};
use anabranch_transport::oidc::Application;
use anabranch_transport::web::parse_url;

use super::credentials::jaas_option;
use super::failure::{Result, fail};
use super::output::flag;
use super::properties::Properties;
use super::{secret, tls_files};

/// It is no flag, since a command line shows in `ps`, and a flag's variable in `--help`.
const SECRET_VARIABLE: &str = "ANABRANCH_OIDC_CLIENT_SECRET";

#[derive(Debug, Default, clap::Args)]
pub(crate) struct OidcProvider {
    /// The OIDC provider, exactly as its tokens name it
    #[arg(long, global = true, env = "ANABRANCH_OIDC_ISSUER", value_name = "URL", value_parser = parse_provider_url)]
    pub(crate) oidc_issuer: Option<String>,
    /// Trust the certificates in this PEM file for the provider [default: the system's]
    #[arg(long, global = true, env = "ANABRANCH_OIDC_CA", value_name = "FILE")]
    oidc_ca: Option<PathBuf>,
    /// The name by which tokens are addressed to this cluster. A broker takes several, with commas between
    #[arg(long, global = true, env = "ANABRANCH_OIDC_AUDIENCE", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(crate) oidc_audience: Vec<String>,
}

/// It is kept as it was given, since an issuer is compared letter by letter.
pub(crate) fn parse_provider_url(text: &str) -> anabranch_api::Result<String> {
    parse_url(text).map(|_| text.trim().to_owned())
}

impl OidcProvider {
    /// In PEM, or empty for the system's.
    pub(crate) fn authorities(&self) -> Result<Vec<u8>> {
        self.oidc_ca.as_deref().map_or(Ok(Vec::new()), read_authorities)
    }

    pub(crate) fn required_issuer(&self) -> Result<&str> {
        self.oidc_issuer.as_deref().map_or_else(|| fail("--oidc-client-id needs --oidc-issuer"), Ok)
    }
}

pub(super) fn read_authorities(path: &Path) -> Result<Vec<u8>> {
    let pem = tls_files::from_file(path, truststore_to_pem, &Passwords::default())?;
    // Whatever else the file holds, such as a key, must not reach the metadata.
    let certificates =
        anabranch_transport::tls::certificates(&pem).map_err(|error| error.context(path.display()))?;
    let blocks: Vec<_> = certificates.iter().map(|one| pem::Pem::new("CERTIFICATE", one.to_vec())).collect();
    Ok(pem::encode_many(&blocks).into_bytes())
}

#[derive(Debug, Default, clap::Args)]
pub(crate) struct OidcClient {
    /// Log in through the provider, as this client of it. The secret comes from --oidc-client-secret-file or
    /// ANABRANCH_OIDC_CLIENT_SECRET
    #[arg(long, global = true, env = "ANABRANCH_OIDC_CLIENT_ID", value_name = "ID")]
    oidc_client_id: Option<String>,
    /// A file that holds the client's secret
    #[arg(long, global = true, env = "ANABRANCH_OIDC_CLIENT_SECRET_FILE", value_name = "FILE")]
    oidc_client_secret_file: Option<PathBuf>,
    /// The scopes to ask the provider for, with spaces between [default: none, or `openid` for the console]
    #[arg(long, global = true, env = "ANABRANCH_OIDC_SCOPE", value_name = "SCOPES")]
    pub(crate) oidc_scope: Option<String>,
}

impl OidcClient {
    pub(crate) fn application(&self) -> Result<Option<Application>> {
        let Some(id) = self.oidc_client_id.clone().filter(|id| !id.is_empty()) else { return Ok(None) };
        let secret = match &self.oidc_client_secret_file {
            Some(path) => Some(secret::from_file(path)?),
            None => std::env::var(SECRET_VARIABLE).ok().filter(|secret| !secret.is_empty()),
        };
        Ok(Some(Application { id, secret }))
    }

    pub(super) fn credentials(&self, provider: &OidcProvider) -> Result<Option<ClientCredentials>> {
        let Some(Application { id, secret }) = self.application()? else { return Ok(None) };
        let Some(secret) = secret else {
            return fail(format!(
                "--oidc-client-id needs a secret; set {SECRET_VARIABLE}, or give --oidc-client-secret-file"
            ));
        };
        let credentials = ClientCredentials::at_issuer(provider.required_issuer()?, id, secret);
        let credentials = self.oidc_scope.iter().fold(credentials, ClientCredentials::scope);
        let credentials =
            provider.oidc_audience.iter().take(1).fold(credentials, ClientCredentials::audience);
        Ok(Some(credentials.trust_pem(provider.authorities()?)))
    }

    /// These flags again, if they are in use.
    pub(super) fn flags(&self, provider: &OidcProvider) -> Vec<String> {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.to_string_lossy().into_owned());
        let values = [
            ("oidc-issuer", provider.oidc_issuer.clone()),
            ("oidc-ca", path(&provider.oidc_ca)),
            ("oidc-audience", provider.oidc_audience.first().cloned()),
            ("oidc-client-id", self.oidc_client_id.clone()),
            ("oidc-client-secret-file", path(&self.oidc_client_secret_file)),
            ("oidc-scope", self.oidc_scope.clone()),
        ];
        let in_use = values.into_iter().filter(|_| self.oidc_client_id.is_some());
        in_use.filter_map(|(name, value)| Some(flag(name, &value?))).collect()
    }
}

/// For `sasl.mechanism=OAUTHBEARER`. It takes Java's names, old and new, and librdkafka's.
pub(super) fn from_properties(
    properties: &mut Properties,
    provider: &OidcProvider,
) -> Result<ClientCredentials> {
    // Java's own handler does what is done here. Any other is left, and so refused.
    properties.take("sasl.login.callback.handler.class", |class| {
        let is_kafkas = class.trim().starts_with("org.apache.kafka.")
            && class.trim().ends_with(".OAuthBearerLoginCallbackHandler");
        is_kafkas.then_some(()).ok_or("only Kafka's own OAuthBearerLoginCallbackHandler can be followed")
    })?;
    let jaas = properties.text("sasl.jaas.config")?.unwrap_or_default();
    let mut setting = |names: &[&'static str], option| -> Result<_> {
        let mut found = None;
        for name in names {
            found = found.or(properties.text(name)?);
        }
        Ok(found.or_else(|| jaas_option(&jaas, option)))
    };
    let id = setting(
        &["sasl.oauthbearer.client.credentials.client.id", "sasl.oauthbearer.client.id"],
        "clientId",
    )?;
    let secret = setting(
        &["sasl.oauthbearer.client.credentials.client.secret", "sasl.oauthbearer.client.secret"],
        "clientSecret",
    )?;
    let scope = setting(&["sasl.oauthbearer.scope"], "scope")?;
    let trusted = setting(&["https.ca.location"], "ssl.truststore.location")?;
    let url = properties.word("sasl.oauthbearer.token.endpoint.url")?;
    let (Some(url), Some(id), Some(secret)) = (url, id, secret) else {
        return fail("OAUTHBEARER needs sasl.oauthbearer.token.endpoint.url, and a client's id and secret");
    };
    let authorities = match trusted.filter(|_| provider.oidc_ca.is_none()) {
        Some(path) => read_authorities(Path::new(path.trim()))?,
        None => provider.authorities()?,
    };
    let credentials = ClientCredentials::at_token_endpoint(url, id.trim(), secret).trust_pem(authorities);
    Ok(scope.into_iter().fold(credentials, ClientCredentials::scope))
}
