//! Judges a server's certificate.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::{failed, provider, roots};

/// As rustls's own, except that the name may go unchecked, and that a trusted certificate may itself be the server's.
/// `openssl req -x509` marks what it makes as an authority, and Java and OpenSSL accept that from a server.
#[derive(Clone, Debug)]
pub struct Verifier {
    authorities: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// With no authorities, it trusts those of the system.
    pub fn new(authorities: Vec<CertificateDer<'static>>, checks_name: bool) -> anabranch_api::Result<Self> {
        let roots = if authorities.is_empty() { system_roots()? } else { roots(&authorities)? };
        Ok(Self { authorities, roots, checks_name, algorithms: provider().signature_verification_algorithms })
    }

    pub fn check_chain(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let parsed = ParsedCertificate::try_from(own)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            others,
            now,
            self.algorithms.all,
        ) {
            // The dates are checked before this is found.
            Err(Error::InvalidCertificate(CertificateError::Other(fault)))
                if matches!(fault.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
            {
                let is_trusted = self.authorities.iter().any(|authority| authority == own);
                if is_trusted { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
            }
            outcome => outcome,
        }
    }
}

fn system_roots() -> anabranch_api::Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs) {
        (0, _) => {
            Err(failed("this system trusts no authority; give the one that signed the brokers' certificates"))
        }
        _ => Ok(Arc::new(roots)),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_chain(own, others, now)?;
        if self.checks_name {
            verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
