//! The flags for single sign-on: whose tokens a broker takes, and how the console logs people in.

use anabranch_api::Result;
use anabranch_api::internal::OidcSettings;
use anabranch_console::SingleSignOn;
use anabranch_transport::oidc::{Provider, Url};
use anabranch_transport::web::{is_exposed, parse_url};
use clap::builder::NonEmptyStringValueParser;

use super::invalid;
use crate::client::{OidcClient, OidcProvider, parse_provider_url};

/// They are kept in the metadata, with each broker.
const MAX_AUTHORITIES_BYTES: usize = 32 << 10;

#[derive(Debug, clap::Args)]
#[command(
    next_help_heading = "Single sign-on, with --auth. The cluster takes these once every broker has the same"
)]
pub(super) struct TokenChecks {
    #[command(flatten)]
    pub(super) provider: OidcProvider,

    /// Where the provider's signing keys are [default: what its discovery document says]
    #[arg(long, env = "ANABRANCH_OIDC_JWKS_URL", value_name = "URL", requires = "oidc_issuer")]
    #[arg(value_parser = parse_provider_url)]
    oidc_jwks_url: Option<String>,

    /// The claim that names a token's user
    #[arg(long, env = "ANABRANCH_OIDC_PRINCIPAL_CLAIM", value_name = "NAME", default_value = "sub")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    oidc_principal_claim: String,

    /// The claim that lists a token's groups. Dots lead into a nested one, as in realm_access.roles
    #[arg(long, env = "ANABRANCH_OIDC_GROUPS_CLAIM", value_name = "NAME", default_value = "groups")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    oidc_groups_claim: String,

    /// How far the provider's clock may be from ours. A token counts for that much longer
    #[arg(long, env = "ANABRANCH_OIDC_CLOCK_SKEW_SECONDS", value_name = "N", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=3600))]
    oidc_clock_skew_seconds: u32,
}

impl TokenChecks {
    pub(super) fn load(&self, authenticates: bool) -> Result<Option<OidcSettings>> {
        let mut audiences: Vec<_> =
            self.provider.oidc_audience.iter().map(|one| one.trim().to_owned()).collect();
        let issuer = match (&self.provider.oidc_issuer, audiences.is_empty()) {
            (None, true) => return Ok(None),
            (Some(issuer), false) => issuer.clone(),
            _ => return Err(invalid("--oidc-issuer and --oidc-audience need each other")),
        };
        if !authenticates {
            return Err(invalid("--oidc-issuer needs --auth, or nobody would be asked for a token"));
        }
        let keys_from = parse_url(self.oidc_jwks_url.as_ref().unwrap_or(&issuer))?;
        if is_exposed(&keys_from) {
            tracing::warn!(
                "the provider's keys come from {keys_from} without TLS, so whoever is in between can forge tokens"
            );
        }
        let authorities = self.provider.authorities()?;
        if authorities.len() > MAX_AUTHORITIES_BYTES {
            return Err(invalid(
                "--oidc-ca may hold at most 32 KiB of certificates; give only the provider's authority",
            ));
        }
        audiences.sort();
        Ok(Some(OidcSettings {
            issuer,
            audiences,
            jwks_url: self.oidc_jwks_url.clone().unwrap_or_default(),
            principal_claim: self.oidc_principal_claim.clone(),
            groups_claim: self.oidc_groups_claim.clone(),
            clock_skew_seconds: self.oidc_clock_skew_seconds,
            authorities: authorities.into(),
        }))
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct ConsoleAddress {
    /// Where browsers reach the console, if that is through a proxy. The provider sends them back to its
    /// /login/callback
    #[arg(long, env = "ANABRANCH_PUBLIC_URL", value_name = "URL", value_parser = parse_public_url)]
    public_url: Option<Url>,
}

fn parse_public_url(text: &str) -> Result<Url> {
    let url = parse_url(text)?;
    if url.path() == "/" {
        Ok(url)
    } else {
        Err(invalid("the console is served at the root, so its URL has no path"))
    }
}

impl ConsoleAddress {
    pub(super) fn host(&self) -> Option<String> {
        self.public_url.as_ref()?.host_str().map(str::to_owned)
    }

    pub(super) fn single_sign_on(
        &self,
        provider: &OidcProvider,
        client: &OidcClient,
        has_tls: bool,
    ) -> Result<Option<SingleSignOn>> {
        let Some(application) = client.application()? else { return Ok(None) };
        Ok(Some(SingleSignOn {
            issuer: provider.required_issuer()?.to_owned(),
            provider: Provider::new(&provider.authorities()?),
            application,
            scope: client.oidc_scope.clone().unwrap_or_else(|| "openid".to_owned()),
            audience: provider.oidc_audience.first().cloned(),
            public_url: self.public_url.clone(),
            has_tls,
        }))
    }
}
