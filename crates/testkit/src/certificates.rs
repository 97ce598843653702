//! Certificates for tests, made when they are needed so that no key is ever committed.

use std::fs;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use tempfile::TempDir;

/// The files of a certificate and its key.
#[derive(Clone, Debug)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

/// An authority, whose files and those that it issues go when it is dropped.
#[derive(Debug)]
pub struct Authority {
    /// The file of its own certificate.
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
    dir: TempDir,
}

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|host| (*host).to_owned()).collect();
    let mut params = CertificateParams::new(hosts).expect("the hosts are names or addresses");
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn save(dir: &Path, name: &str, pem: &str) -> String {
    let path = dir.join(name);
    fs::write(&path, pem).expect("a certificate can be written");
    path.to_string_lossy().into_owned()
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let dir = TempDir::new().expect("a directory can be made");
        let key = KeyPair::generate().expect("a key");
        let mut params = named(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = save(dir.path(), "ca.pem", &params.self_signed(&key).expect("it can sign").pem());
        Self { certificate, issuer: Issuer::new(params, key), dir }
    }

    /// A certificate for loopback, with the subject `CN=name`.
    pub fn issue(&self, name: &str) -> Issued {
        self.issue_for(name, &["localhost", "127.0.0.1"])
    }

    pub fn issue_for(&self, name: &str, hosts: &[&str]) -> Issued {
        self.sign(name, named(name, hosts))
    }

    pub fn issue_expired(&self, name: &str) -> Issued {
        let mut params = named(name, &["localhost", "127.0.0.1"]);
        params.not_after = rcgen::date_time_ymd(2020, 1, 1);
        self.sign(name, params)
    }

    fn sign(&self, name: &str, mut params: CertificateParams) -> Issued {
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().expect("a key can be made");
        let certificate = params.signed_by(&key, &self.issuer).expect("the authority can sign");
        Issued {
            certificate: save(self.dir.path(), &format!("{name}.pem"), &certificate.pem()),
            key: save(self.dir.path(), &format!("{name}.key"), &key.serialize_pem()),
        }
    }
}
