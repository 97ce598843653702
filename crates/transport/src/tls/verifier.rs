//! Judges a peer's certificate.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName, SignatureVerificationAlgorithm,
    UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage};

use super::certificate::{Certificate, WebForm};
use super::{failed, provider, roots, strength};

/// As rustls's own, except that it takes the certificates that Java takes, and that the name may go unchecked.
#[derive(Clone, Debug)]
pub struct Verifier {
    authorities: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

/// What a certificate's holder is in a connection.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Client,
    Server,
}

impl Verifier {
    /// With no authorities, it trusts those of the system.
    pub fn new(authorities: Vec<CertificateDer<'static>>, checks_name: bool) -> anabranch_api::Result<Self> {
        let roots = if authorities.is_empty() { system_roots()? } else { roots(&authorities)? };
        Ok(Self { authorities, roots, checks_name, algorithms: provider().signature_verification_algorithms })
    }

    /// It trusts no certificate.
    pub(crate) fn of_nobody() -> Self {
        let roots = Arc::new(RootCertStore::empty());
        Self {
            authorities: Vec::new(),
            roots,
            checks_name: true,
            algorithms: provider().signature_verification_algorithms,
        }
    }

    /// The names of the authorities.
    pub fn subjects(&self) -> Vec<DistinguishedName> {
        self.roots.subjects()
    }

    pub fn check_chain(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<(), Error> {
        self.check(own, Certificate::web_form, others, role, now).map(drop)
    }

    /// Returns the form of `own` that was checked.
    fn check<'a>(
        &self,
        own: &'a CertificateDer<'_>,
        to_web_form: fn(&Certificate<'a>) -> WebForm,
        others: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<WebForm, Error> {
        let original = Certificate::parse(own)?;
        if let Some(fault) = strength::key_fault(&original) {
            return Err(unfit(format!("its certificate {fault}")));
        }
        let form = to_web_form(&original);
        let over_original =
            |algorithm| OverOriginal { algorithm, stand_in: &form.signed, original: original.signed.encoded };
        let algorithms: Vec<_> = self.algorithms.all.iter().copied().map(over_original).collect();
        let algorithms: Vec<_> =
            algorithms.iter().map(|one| one as &dyn SignatureVerificationAlgorithm).collect();
        let usage = match role {
            Role::Client => KeyUsage::client_auth(),
            Role::Server => KeyUsage::server_auth(),
        };
        // One that is itself trusted needs no issuer. Its dates and purpose are checked before one is looked for.
        let is_trusted = self.authorities.iter().any(|authority| authority == own);
        let (roots, issuers) = if is_trusted { (&[][..], &[][..]) } else { (&self.roots.roots[..], others) };
        let outcome = EndEntityCert::try_from(&form.certificate).and_then(|certificate| {
            certificate.verify_for_usage(&algorithms, roots, issuers, now, usage, None, None).map(drop)
        });
        match outcome {
            Ok(()) => Ok(form),
            Err(webpki::Error::UnknownIssuer) if is_trusted => Ok(form),
            Err(error) => Err(self.explain(error, &original, others)),
        }
    }

    fn explain(&self, error: webpki::Error, own: &Certificate<'_>, others: &[CertificateDer<'_>]) -> Error {
        use webpki::Error as Pki;
        match error {
            Pki::CertExpired { .. } => CertificateError::Expired.into(),
            Pki::CertNotValidYet { time, not_before } => {
                CertificateError::NotValidYetContext { time, not_before }.into()
            }
            Pki::UnknownIssuer => CertificateError::UnknownIssuer.into(),
            Pki::RequiredEkuNotFoundContext(_) => unfit(
                "its certificate's extended key usage does not allow this side of a connection".to_owned(),
            ),
            Pki::InvalidSignatureForPublicKey => {
                self.weak_link(own, others).map_or(CertificateError::BadSignature.into(), unfit)
            }
            Pki::UnsupportedSignatureAlgorithmContext(_)
            | Pki::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                let remedy = strength::NEW_SIGNATURE;
                unfit(self.weak_link(own, others).unwrap_or_else(|| {
                    format!(
                        "a certificate in its chain has a kind of signature that is not supported; {remedy}"
                    )
                }))
            }
            error => unfit(format!("its certificate is not acceptable: {error}")),
        }
    }

    /// What is wrong with the first key or signature in the chain that is not taken.
    fn weak_link(&self, own: &Certificate<'_>, others: &[CertificateDer<'_>]) -> Option<String> {
        if let Some(fault) = strength::fault(own) {
            return Some(format!("its certificate {fault}"));
        }
        let others: Vec<_> = others.iter().filter_map(|other| Certificate::parse(other).ok()).collect();
        let is_in_chain = |root: &Certificate<'_>| {
            others.iter().chain([own]).any(|issued| issued.issuer() == root.subject())
        };
        let mut roots =
            self.authorities.iter().filter_map(|root| Certificate::parse(root).ok()).filter(is_in_chain);
        let fault = others
            .iter()
            .find_map(strength::fault)
            .or_else(|| roots.find_map(|root| strength::key_fault(&root)));
        fault.map(|fault| format!("its authority's certificate {fault}"))
    }
}

fn unfit(message: String) -> Error {
    CertificateError::Other(OtherError(Arc::new(failed(message)))).into()
}

/// Checks the signature of a [`WebForm`] against what its issuer really signed. The form is never an authority's, so it cannot
/// also appear further up a chain.
#[derive(Debug)]
struct OverOriginal<'a> {
    algorithm: &'static dyn SignatureVerificationAlgorithm,
    stand_in: &'a [u8],
    original: &'a [u8],
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let message = if message == self.stand_in { self.original } else { message };
        self.algorithm.verify_signature(public_key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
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
        let needs_host_name = self.checks_name && matches!(name, ServerName::DnsName(_));
        let to_web_form =
            if needs_host_name { Certificate::web_form_for_host_name } else { Certificate::web_form };
        let form = self.check(own, to_web_form, others, Role::Server, now)?;
        if self.checks_name {
            verify_server_name(&ParsedCertificate::try_from(&form.certificate)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let form = Certificate::parse(certificate)?.web_form();
        verify_tls12_signature(message, &form.certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let form = Certificate::parse(certificate)?.web_form();
        verify_tls13_signature(message, &form.certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
