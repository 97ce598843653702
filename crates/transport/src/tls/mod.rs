//! TLS as clients and servers share it: reading PEM, judging a peer, and connecting.

mod certificate;
mod connector;
pub mod der;
mod ec_key;
mod socket;
mod strength;
#[cfg(test)]
mod tests;
mod verifier;

use std::io;
use std::sync::{Arc, LazyLock};

use anabranch_api::{Error, ErrorCode, Result};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{AlertDescription, CertificateError, CipherSuite, ClientConfig, RootCertStore};

pub use self::certificate::Certificate;
pub use self::connector::Connector;
pub use self::socket::{SEND_BUFFER_BYTES, Socket};
pub use self::verifier::{Role, Verifier};

/// HTTP/2's name in ALPN.
pub const H2: &[u8] = b"h2";

const DISTRUSTED: &str = "it does not trust our certificate";

/// A certificate chain and its private key.
pub type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// It offers AES-128 first, which is the fastest where the processor has instructions for it.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider is slow to build"
        )]
        let mut provider = ring::default_provider();
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

pub fn failed(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::TlsFailed, message)
}

/// The parser's own errors quote the text, which may hold a key, so they are never passed on.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| not_found(pem, "certificate"))
}

pub fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem).map_err(|_| not_found(pem, "private key"))
}

/// The headers of an old encrypted key stop the parser, whatever it looks for.
fn not_found(pem: &[u8], what: &str) -> Error {
    if String::from_utf8_lossy(pem).contains("ENCRYPTED") {
        let remedy = "if its private key is encrypted, convert that with `openssl pkey`";
        return failed(format!("it holds no {what} that can be read; {remedy}"));
    }
    failed(format!("it holds no {what} in PEM form"))
}

pub fn roots(authorities: &[CertificateDer<'static>]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for authority in authorities {
        roots
            .add(authority.clone())
            .map_err(|error| failed(format!("cannot trust a certificate: {error}")))?;
    }
    Ok(Arc::new(roots))
}

/// Which versions of TLS a client offers.
#[derive(Clone, Copy, Debug)]
pub struct Versions {
    pub tls_1_2: bool,
    pub tls_1_3: bool,
}

impl Default for Versions {
    fn default() -> Self {
        Self { tls_1_2: true, tls_1_3: true }
    }
}

pub fn client_config(
    verifier: Verifier,
    identity: Option<Identity>,
    versions: Versions,
) -> Result<Arc<ClientConfig>> {
    let offered = [versions.tls_1_3.then_some(&TLS13), versions.tls_1_2.then_some(&TLS12)];
    let offered: Vec<_> = offered.into_iter().flatten().collect();
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&offered);
    let builder = builder.map_err(unusable)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(shown(identity)?),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![H2.to_vec()];
    Ok(Arc::new(config))
}

/// An identity as either side of a connection shows it.
pub fn shown((chain, key): Identity) -> Result<Arc<SingleCertAndKey>> {
    let own = chain.first().and_then(|own| Certificate::parse(own).ok());
    let own = own.ok_or_else(|| failed("the certificate is malformed"))?;
    if let Some(fault) = strength::key_fault(&own) {
        return Err(failed(format!("the certificate {fault}")));
    }
    let key = ec_key::completed(&key, &own).unwrap_or(key);
    let mut certified =
        CertifiedKey::from_der(vec![own.web_form().certificate], key, &provider()).map_err(unusable)?;
    certified.cert = chain;
    Ok(Arc::new(certified.into()))
}

/// Why a peer may refuse this chain although it trusts the authority.
pub fn weakness(chain: &[CertificateDer<'_>]) -> Option<String> {
    let fault =
        chain.iter().find_map(|certificate| strength::fault(&Certificate::parse(certificate).ok()?))?;
    Some(format!("a certificate in our chain {fault}"))
}

/// The error for a certificate and key that rustls will not take.
pub fn unusable(error: rustls::Error) -> Error {
    match error {
        rustls::Error::InconsistentKeys(_) => failed("the private key is not the certificate's"),
        rustls::Error::General(_) => failed("the private key is damaged, or is not the certificate's"),
        error => failed(format!("cannot use the certificate and key: {}", explain(&error))),
    }
}

/// What TLS itself objected to, if an error is not merely the network's.
pub fn cause_of(error: &io::Error) -> Option<String> {
    error.get_ref()?.downcast_ref().map(explain)
}

/// Says what went wrong, with "it" for the other side.
pub fn explain(error: &rustls::Error) -> String {
    use {AlertDescription as Alert, CertificateError as Certificate};
    let text = match error {
        rustls::Error::InvalidCertificate(Certificate::UnknownIssuer | Certificate::BadSignature) => {
            "its certificate is not signed by a trusted authority"
        }
        rustls::Error::InvalidCertificate(Certificate::Expired | Certificate::ExpiredContext { .. }) => {
            "its certificate has expired"
        }
        rustls::Error::InvalidCertificate(Certificate::Other(explained)) => return explained.0.to_string(),
        rustls::Error::InvalidCertificate(fault) => {
            return format!("its certificate is not acceptable: {fault}");
        }
        rustls::Error::NoCertificatesPresented => "it showed no certificate, and one is required",
        rustls::Error::AlertReceived(Alert::CertificateRequired) => "it requires a client certificate",
        rustls::Error::AlertReceived(Alert::CertificateExpired) => "it says that our certificate has expired",
        rustls::Error::AlertReceived(
            Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown | Alert::DecryptError,
        ) => DISTRUSTED,
        rustls::Error::InvalidMessage(_) => "what it sent is not TLS",
        error => return error.to_string(),
    };
    text.to_owned()
}
