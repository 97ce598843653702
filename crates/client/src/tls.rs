//! A client's TLS settings.

use anabranch_api::v1::MirrorTls;
use anabranch_api::{ErrorCode, Result, message};
use anabranch_transport::tls::{self, Connector, Verifier, Versions};

/// How to reach brokers over TLS. Give it to [`ClientBuilder::tls`](crate::ClientBuilder::tls).
///
/// ```no_run
/// use anabranch_client::{Client, Tls};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let client = Client::builder("broker.example:9092")
///     .tls(Tls::new().trust_pem(std::fs::read("ca.pem")?))
///     .credentials("billing", std::env::var("PASSWORD")?)
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Tls {
    authorities: Vec<Vec<u8>>,
    /// The certificate chain and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
    takes_any_name: bool,
    versions: Versions,
}

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tls").field("has_identity", &self.identity.is_some()).finish_non_exhaustive()
    }
}

impl Tls {
    /// Trusts the system's authorities, checks each broker's name, and shows no certificate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts these certificates in place of the system's. It may be called more than once.
    pub fn trust_pem(mut self, certificates: impl Into<Vec<u8>>) -> Self {
        self.authorities.push(certificates.into());
        self
    }

    /// Shows this certificate to brokers that ask for one. Without credentials, its subject is the client's user.
    pub fn identity_pem(
        mut self,
        certificate_chain: impl Into<Vec<u8>>,
        private_key: impl Into<Vec<u8>>,
    ) -> Self {
        self.identity = Some((certificate_chain.into(), private_key.into()));
        self
    }

    /// Whether a broker's certificate must bear the name that it was reached by, as it must by default. If not,
    /// anybody with a certificate from a trusted authority can pass for a broker.
    pub fn verify_host_name(mut self, verify: bool) -> Self {
        self.takes_any_name = !verify;
        self
    }

    /// Which versions of TLS may be used. Both may by default.
    #[doc(hidden)]
    pub fn versions(mut self, tls_1_2: bool, tls_1_3: bool) -> Self {
        self.versions = Versions { tls_1_2, tls_1_3 };
        self
    }

    /// The same settings, for a mirror's source.
    pub(crate) fn into_message(self) -> MirrorTls {
        let (chain, key) = self.identity.unwrap_or_default();
        message!(MirrorTls {
            trusted_pem: self.authorities.join(&b'\n').into(),
            certificate_chain_pem: chain.into(),
            private_key_pem: key.into(),
            skip_host_name_check: self.takes_any_name,
            without_tls_1_2: !self.versions.tls_1_2,
            without_tls_1_3: !self.versions.tls_1_3,
        })
    }

    /// For the broker that runs a mirror.
    #[doc(hidden)]
    pub fn from_message(message: &MirrorTls) -> Self {
        let has_identity = !message.certificate_chain_pem.is_empty() || !message.private_key_pem.is_empty();
        Self {
            authorities: Vec::from_iter(
                (!message.trusted_pem.is_empty()).then(|| message.trusted_pem.to_vec()),
            ),
            identity: has_identity
                .then(|| (message.certificate_chain_pem.to_vec(), message.private_key_pem.to_vec())),
            takes_any_name: message.skip_host_name_check,
            versions: Versions { tls_1_2: !message.without_tls_1_2, tls_1_3: !message.without_tls_1_3 },
        }
    }

    #[doc(hidden)]
    pub fn connector(&self) -> Result<Connector> {
        let mut authorities = Vec::new();
        for pem in &self.authorities {
            authorities
                .extend(tls::certificates(pem).map_err(|error| error.context("the authority to trust"))?);
        }
        let identity = self
            .identity
            .as_ref()
            .map(|(chain, key)| Ok((tls::certificates(chain)?, tls::private_key(key)?)));
        let identity =
            identity.transpose().map_err(|error: crate::Error| error.context("the client's identity"))?;
        let weakness = identity.as_ref().and_then(|(chain, _)| tls::weakness(chain));
        let config =
            tls::client_config(Verifier::new(authorities, !self.takes_any_name)?, identity, self.versions)?;
        Ok(Connector::new(move || config.clone(), ErrorCode::TlsFailed).with_weakness(weakness))
    }
}
