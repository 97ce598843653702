//! Which certificates are taken. The odd ones are made by editing an ordinary one and signing it again.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, GeneralSubtree, IsCa, Issuer, KeyPair, NameConstraints,
    SigningKey,
};
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::UnixTime;

use super::der::{SEQUENCE, encode};
use super::*;

const BIT_STRING: u8 = 0x03;
const INTEGER: u8 = 0x02;

struct Authority {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(Vec::from_iter(hosts.iter().map(|host| (*host).to_owned()))).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn marked_as_authority(mut params: CertificateParams) -> CertificateParams {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

impl Authority {
    fn new() -> Self {
        Self::of(named("ca", &[]))
    }

    fn of(params: CertificateParams) -> Self {
        let params = marked_as_authority(params);
        let key = KeyPair::generate().unwrap();
        Self {
            certificate: params.self_signed(&key).unwrap().der().clone(),
            issuer: Issuer::new(params, key),
        }
    }

    fn issue(&self, params: CertificateParams) -> CertificateDer<'static> {
        params.signed_by(&KeyPair::generate().unwrap(), &self.issuer).unwrap().der().clone()
    }

    /// A version 1 certificate, whose six fields `edit` may change.
    fn issue_version_1(
        &self,
        params: CertificateParams,
        edit: impl FnOnce(&mut [Vec<u8>]),
    ) -> CertificateDer<'static> {
        let ordinary = self.issue(params);
        let fields = der::elements(Certificate::parse(&ordinary).unwrap().signed.content).unwrap();
        let mut fields: Vec<_> = fields[1..7].iter().map(|field| field.encoded.to_vec()).collect();
        edit(&mut fields);
        let signed = encode(SEQUENCE, &[&fields.concat()]);
        let signature = encode(BIT_STRING, &[&[0], &self.issuer.key().sign(&signed).unwrap()]);
        encode(SEQUENCE, &[&signed, &fields[1], &signature]).into()
    }

    fn verifier(&self) -> Verifier {
        Verifier::new(vec![self.certificate.clone()], true).unwrap()
    }

    fn judge_client(&self, own: &CertificateDer<'_>) -> Result<(), String> {
        self.verifier().check_chain(own, &[], Role::Client, UnixTime::now()).map_err(|error| explain(&error))
    }

    fn takes_as(&self, host: &str, own: &CertificateDer<'_>) -> bool {
        self.verifier().verify_server_cert(own, &[], &host.try_into().unwrap(), &[], UnixTime::now()).is_ok()
    }
}

#[test]
fn version_1_is_taken_only_with_a_true_signature_and_within_its_dates() {
    let authority = Authority::new();
    let own = authority.issue_version_1(named("billing", &[]), |_| {});
    assert_eq!(authority.judge_client(&own), Ok(()));

    let untrusted = Err("its certificate is not signed by a trusted authority".to_owned());
    assert_eq!(Authority::new().judge_client(&own), untrusted);
    let mut renamed = own.to_vec();
    renamed[own.windows(7).position(|part| part == b"billing").unwrap()] = b'f';
    assert_eq!(authority.judge_client(&renamed.into()), untrusted);

    let mut old = named("billing", &[]);
    old.not_after = rcgen::date_time_ymd(2020, 1, 1);
    assert_eq!(
        authority.judge_client(&authority.issue_version_1(old, |_| {})).unwrap_err(),
        "its certificate has expired"
    );
    assert!((0..own.len()).all(|len| authority.judge_client(&own[..len].into()).is_err()));
}

#[test]
fn a_peer_may_be_marked_as_an_authority_or_be_trusted_itself() {
    let authority = Authority::new();
    assert_eq!(authority.judge_client(&authority.issue(marked_as_authority(named("billing", &[])))), Ok(()));
    assert_eq!(authority.judge_client(&authority.certificate), Ok(()));
    assert!(authority.judge_client(&Authority::new().certificate).is_err());

    let pinned = Authority { certificate: authority.issue(named("billing", &[])), ..Authority::new() };
    assert_eq!(pinned.judge_client(&pinned.certificate), Ok(()));
    assert!(pinned.judge_client(&authority.issue(named("billing", &[]))).is_err());
}

#[test]
fn a_private_key_without_its_public_key_serves_its_own_certificate_only() {
    let key = KeyPair::generate().unwrap();
    let [pkcs8_version, algorithm, wrapped] = der::only(key.serialized_der()).unwrap().parts().unwrap();
    let fields = der::elements(der::only(wrapped.content).unwrap().content).unwrap();
    let inner = encode(der::OCTET_STRING, &[&encode(SEQUENCE, &[fields[0].encoded, fields[1].encoded])]);
    let bare =
        PrivateKeyDer::Pkcs8(encode(SEQUENCE, &[pkcs8_version.encoded, algorithm.encoded, &inner]).into());

    let own = named("broker", &[]).self_signed(&key).unwrap().der().clone();
    assert!(shown((vec![own], bare.clone_key())).is_ok());
    let refusal = shown((vec![Authority::new().certificate], bare)).unwrap_err();
    assert!(refusal.message().contains("is not the certificate's"), "{refusal}");
}

#[test]
fn an_ordinary_certificate_cannot_sign_another() {
    let authority = Authority::new();
    let key = KeyPair::generate().unwrap();
    let holder = named("billing", &[]).signed_by(&key, &authority.issuer).unwrap().der().clone();
    let holder = Authority { certificate: holder, issuer: Issuer::new(named("billing", &[]), key) };
    let own = holder.issue_version_1(named("admin", &[]), |_| {});
    assert!(
        authority.verifier().check_chain(&own, &[holder.certificate], Role::Client, UnixTime::now()).is_err()
    );
}

#[test]
fn the_common_name_names_the_host_only_where_no_dns_name_does() {
    let authority = Authority::new();
    let bare = authority.issue_version_1(named("broker.example", &[]), |_| {});
    assert!(authority.takes_as("broker.example", &bare) && !authority.takes_as("other.example", &bare));
    assert!(
        authority.takes_as("a.kafka.example", &authority.issue(named("*.kafka.example", &["127.0.0.1"])))
    );
    assert!(
        !authority.takes_as("broker.example", &authority.issue(named("broker.example", &["other.example"])))
    );
    assert!(!authority.takes_as("127.0.0.1", &authority.issue(named("127.0.0.1", &[]))));

    let mut limited = named("ca", &[]);
    let permitted_subtrees = vec![GeneralSubtree::DnsName("inside.example".into())];
    limited.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    let limited = Authority::of(limited);
    let takes = |host| limited.takes_as(host, &limited.issue(named(host, &[])));
    assert!(takes("a.inside.example") && !takes("a.outside.example"));
}

#[test]
fn a_weak_key_or_signature_is_named_with_its_remedy() {
    let authority = Authority::new();
    let algorithm = |oid| encode(SEQUENCE, &[&encode(der::OID, &[oid])]);
    let sha_1 = authority
        .issue_version_1(named("a", &[]), |fields| fields[1] = algorithm(b"\x2a\x86\x48\xce\x3d\x04\x01"));
    let fault = "is signed with SHA-1, which is too weak; have it signed again with SHA-256";
    assert_eq!(authority.judge_client(&sha_1), Err(format!("its certificate {fault}")));
    assert_eq!(weakness(&[sha_1]), Some(format!("a certificate in our chain {fault}")));

    let key = encode(SEQUENCE, &[&encode(INTEGER, &[&[0], &[0xff; 128]]), &encode(INTEGER, &[&[3]])]);
    let rsa = algorithm(b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01");
    let key = encode(SEQUENCE, &[&rsa, &encode(BIT_STRING, &[&[0], &key])]);
    let short = authority.issue_version_1(named("a", &[]), |fields| fields[5] = key);
    let fault = "has an RSA key of 1024 bits, which is too weak; issue it again";
    assert!(authority.judge_client(&short).unwrap_err().contains(fault));
    assert!(shown((vec![short], KeyPair::generate().unwrap().into())).unwrap_err().message().contains(fault));
}
