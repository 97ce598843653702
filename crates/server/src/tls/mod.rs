//! A server's TLS: its certificates, which are read again when their files change, and the handshake.

mod clients;
mod expiry;
mod handshake;
pub mod stores;
mod subject;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anabranch_api::{ErrorCode, Result};
use anabranch_transport::tls::{self, Connector, H2, Role, Verifier, Versions, failed};
use parking_lot::{Mutex, RwLock};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{ClientConfig, ServerConfig};

use self::clients::ClientVerifier;
use self::expiry::CertificateExpiry;
pub(crate) use self::handshake::open;
pub use self::handshake::{Incoming, Opened, Outgoing};
use self::stores::Passwords;

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_BYTES: u64 = 4 << 20;

/// What this process's internal ports demand, if TLS.
pub(crate) static INTERNAL: OnceLock<Arc<Tls>> = OnceLock::new();

/// This process's client ports. The lock also keeps two reloads from passing each other's check.
static CLIENT_PORTS: Mutex<Vec<Weak<Tls>>> = Mutex::new(Vec::new());

/// Each is PEM, or a PKCS12 or JKS store.
#[derive(Clone, Debug)]
pub struct Files {
    /// The certificate, then any intermediate ones.
    pub certificate: PathBuf,
    /// Without it, the key is in the certificate's file.
    pub key: Option<PathBuf>,
    /// Those who may sign a peer's certificate. Without them no peer is asked for one.
    pub authorities: Option<PathBuf>,
    pub passwords: Passwords,
}

/// Who connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    Clients {
        must_show_certificate: bool,
    },
    /// Any holder of a certificate from the authorities is a service, whatever names it bears.
    Services,
    /// Browsers, scrapers and probes, on an HTTP port.
    Http,
}

#[derive(Clone, PartialEq)]
struct Contents {
    certificate: Vec<u8>,
    key: Option<Vec<u8>>,
    authorities: Option<Vec<u8>>,
}

struct Configs {
    server: Arc<ServerConfig>,
    client: Option<Arc<ClientConfig>>,
    authorities: Vec<CertificateDer<'static>>,
    expiries: Vec<CertificateExpiry>,
}

pub struct Tls(RwLock<Configs>);

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

impl Tls {
    /// Reads the files, and goes on watching them. Connections that are open keep the certificates that they have.
    pub fn load(files: Files, peers: Peers) -> Result<Arc<Self>> {
        let contents = files.read()?;
        let tls = Arc::new(Self(RwLock::new(contents.configs(&files, peers)?)));
        let watched = Arc::downgrade(&tls);
        CLIENT_PORTS.lock().extend(matches!(peers, Peers::Clients { .. }).then(|| watched.clone()));
        crate::metrics::include(&tls);
        let watcher = std::thread::Builder::new().name("certificates".into());
        let started = watcher.spawn(move || watch(&watched, &files, peers, contents));
        started.map(|_| tls).map_err(|error| failed(format!("cannot watch the certificates: {error}")))
    }

    /// For services that are all in this process: a certificate that is its own authority, and never leaves memory.
    pub fn ephemeral() -> Result<Arc<Self>> {
        let made = rcgen::generate_simple_self_signed(["anabranch".to_owned()]);
        let made = made.map_err(|error| failed(format!("cannot make a certificate: {error}")))?;
        let certificate = made.cert.pem().into_bytes();
        let key = made.signing_key.serialize_pem().into_bytes();
        let files = Files {
            certificate: "memory".into(),
            key: None,
            authorities: None,
            passwords: Passwords::default(),
        };
        let contents = Contents { authorities: Some(certificate.clone()), certificate, key: Some(key) };
        Ok(Arc::new(Self(RwLock::new(contents.configs(&files, Peers::Services)?))))
    }

    /// Has every internal port of this process, and every connection to one, use this. Call it once, before either.
    pub fn use_between_services(self: Arc<Self>) {
        let tls = self.clone();
        let config = move || tls.0.read().client.clone().expect("it was loaded for services");
        // A peer's certificate may be mended at any time, so a service keeps trying.
        let is_first =
            anabranch_transport::SERVICE_TLS.set(Connector::new(config, ErrorCode::Unavailable)).is_ok();
        assert!(is_first && INTERNAL.set(self).is_ok(), "a process has one identity");
    }

    pub fn is_used_between_services() -> bool {
        INTERNAL.get().is_some()
    }

    /// Whether one who may sign this port's peers may sign services too.
    pub fn shares_an_authority_with_services(&self) -> bool {
        INTERNAL.get().is_some_and(|internal| internal.trusts_any(&self.0.read().authorities))
    }

    fn trusts_any(&self, authorities: &[CertificateDer<'static>]) -> bool {
        self.0.read().authorities.iter().any(|own| authorities.contains(own))
    }

    fn replace(&self, configs: Configs, peers: Peers) -> Result<()> {
        let client_ports = CLIENT_PORTS.lock();
        let others = match peers {
            Peers::Services => client_ports.iter().filter_map(Weak::upgrade).collect(),
            Peers::Clients { .. } => Vec::from_iter(INTERNAL.get().cloned()),
            Peers::Http => Vec::new(),
        };
        if others.iter().any(|other| other.trusts_any(&configs.authorities)) {
            return Err(failed(
                "--tls-client-ca and --internal-tls-ca would share an authority, so clients could pass for services",
            ));
        }
        *self.0.write() = configs;
        Ok(())
    }
}

fn watch(tls: &Weak<Tls>, files: &Files, peers: Peers, mut loaded: Contents) {
    let mut last_failure = None;
    let mut times = 0;
    loop {
        std::thread::sleep(RELOAD_INTERVAL);
        let Some(tls) = tls.upgrade() else { return };
        let reloaded = files.read().and_then(|contents| {
            if contents != loaded {
                tls.replace(contents.configs(files, peers)?, peers)?;
                tracing::info!("new connections use the new {}", files.certificate.display());
                loaded = contents;
            }
            Ok(())
        });
        let failure = reloaded.err();
        times = if failure == last_failure { times + 1_u64 } else { 0 };
        last_failure = failure;
        // Files that are replaced one after another disagree for a moment, which is worth no warning.
        if let Some(error) = last_failure.as_ref().filter(|_| times == 1) {
            tracing::warn!("keeping the certificates that are in use: {error}");
        }
    }
}

impl Files {
    fn read(&self) -> Result<Contents> {
        let read = |path: &Path| {
            let mut bytes = Vec::new();
            let read =
                std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
            read.map(|_| bytes).map_err(|error| failed(format!("cannot read {}: {error}", path.display())))
        };
        let authorities = self.authorities.as_deref().map(read).transpose()?;
        Ok(Contents {
            certificate: read(&self.certificate)?,
            key: self.key.as_deref().map(read).transpose()?,
            authorities,
        })
    }
}

impl Contents {
    fn configs(&self, files: &Files, peers: Peers) -> Result<Configs> {
        let in_file = |path: &Path| {
            let path = path.display().to_string();
            move |error: anabranch_api::Error| error.context(path)
        };
        let open = |file| stores::keystore_to_pem(file, &files.passwords);
        let own = open(&self.certificate).map_err(in_file(&files.certificate))?;
        let chain = tls::certificates(&own).map_err(in_file(&files.certificate))?;
        let key = self.key.as_deref().map_or(Ok(own), open).and_then(|pem| tls::private_key(&pem));
        let key = key.map_err(in_file(files.key.as_ref().unwrap_or(&files.certificate)))?;
        let trust = |file| tls::certificates(&stores::truststore_to_pem(file, &files.passwords)?);
        let authorities = self.authorities.as_deref().map(trust).transpose();
        let authorities =
            authorities.map_err(in_file(files.authorities.as_ref().unwrap_or(&files.certificate)))?;
        let authorities = authorities.unwrap_or_default();
        let mut expiries = CertificateExpiry::of_each(&files.certificate, &chain);
        expiries
            .extend(files.authorities.iter().flat_map(|file| CertificateExpiry::of_each(file, &authorities)));
        let configs = self::configs((chain, key), authorities, peers).map_err(in_file(&files.certificate))?;
        Ok(Configs { expiries, ..configs })
    }
}

fn configs(
    (chain, key): tls::Identity,
    authorities: Vec<CertificateDer<'static>>,
    peers: Peers,
) -> Result<Configs> {
    // No authority means that none is trusted, and never that the system's are.
    let verifier =
        (!authorities.is_empty()).then(|| Verifier::new(authorities.clone(), false)).transpose()?;
    let mut client = None;
    if peers == Peers::Services {
        let verifier = verifier.clone().ok_or_else(|| failed("services need an authority"))?;
        // What the others would find at the first connection is better said at once.
        for role in [Role::Server, Role::Client] {
            verifier.check_chain(&chain[0], &chain[1..], role, UnixTime::now()).map_err(|error| {
                failed(format!("other services would refuse this one, as {}", tls::explain(&error)))
            })?;
        }
        client =
            Some(tls::client_config(verifier, Some((chain.clone(), key.clone_key())), Versions::default())?);
    }
    let builder = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(tls::unusable)?;
    let is_mandatory = peers != Peers::Clients { must_show_certificate: false };
    let builder = match verifier {
        Some(verifier) => {
            builder.with_client_cert_verifier(Arc::new(ClientVerifier::new(verifier, is_mandatory)))
        }
        None => builder.with_no_client_auth(),
    };
    let mut server = builder.with_cert_resolver(tls::shown((chain, key))?);
    // Kafka's clients name no protocol, which is allowed.
    server.alpn_protocols = vec![if peers == Peers::Http { b"http/1.1".to_vec() } else { H2.to_vec() }];
    Ok(Configs { server: Arc::new(server), client, authorities, expiries: Vec::new() })
}
