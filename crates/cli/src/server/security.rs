//! The flags for TLS, authentication and the limits on clients.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anabranch_api::Result;
use anabranch_gateway::AdminPassword;
use anabranch_gateway::admission::Limits;
use anabranch_node::Access;
use anabranch_server::tls::{Files, Peers, Tls};
use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use rustix::process::{Resource, getrlimit};

use super::invalid;
use super::oidc::TokenChecks;
use crate::client::store_passwords_in;

/// It is no flag, since a command line shows in `ps`, and a flag's variable in `--help`.
const PASSWORD_VARIABLE: &str = "ANABRANCH_ADMIN_PASSWORD";
const MAX_PASSWORD_FILE_BYTES: u64 = 64 << 10;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Security between services")]
pub(super) struct InternalTls {
    /// This service's certificate, in PEM or in a PKCS12 or JKS keystore. With it, services speak only mutual TLS to each other
    #[arg(long, env = "ANABRANCH_INTERNAL_TLS_CERT", value_name = "FILE")]
    #[arg(requires = "internal_tls_ca")]
    internal_tls_cert: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, env = "ANABRANCH_INTERNAL_TLS_KEY", value_name = "FILE", requires = "internal_tls_cert")]
    internal_tls_key: Option<PathBuf>,

    /// The authority of the services' certificates. Whatever it has signed is trusted fully, so use it for nothing else
    #[arg(long, env = "ANABRANCH_INTERNAL_TLS_CA", value_name = "FILE", requires = "internal_tls_cert")]
    internal_tls_ca: Option<PathBuf>,

    /// A properties file with ssl.keystore.password, ssl.key.password or ssl.truststore.password for those files
    #[arg(
        long,
        env = "ANABRANCH_INTERNAL_TLS_PASSWORDS",
        value_name = "FILE",
        requires = "internal_tls_cert"
    )]
    internal_tls_passwords: Option<PathBuf>,
}

impl InternalTls {
    /// Call it before any service starts. `socket` is the internal listener, if the process has one.
    pub(super) fn start(self, socket: Option<&tokio::net::TcpListener>) -> Result<()> {
        if let Some(certificate) = self.internal_tls_cert {
            let passwords = store_passwords_in(self.internal_tls_passwords.as_deref())?;
            let files = Files {
                certificate,
                key: self.internal_tls_key,
                authorities: self.internal_tls_ca,
                passwords,
            };
            Tls::load(files, Peers::Services)?.use_between_services();
        } else if let Some(address) = socket
            .and_then(|socket| socket.local_addr().ok())
            .filter(|at| !at.ip().to_canonical().is_loopback())
        {
            tracing::warn!(
                "the internal port listens beyond loopback on {address} without authentication, so whoever reaches it \
                 controls the cluster; see --internal-tls-cert"
            );
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum ClientAuth {
    Required,
    Requested,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Security and limits for clients")]
pub(super) struct ClientAccess {
    /// The broker's certificate chain, in PEM or in a PKCS12 or JKS keystore. With it, client listeners speak only TLS.
    /// It is read again if it changes
    #[arg(long, env = "ANABRANCH_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, env = "ANABRANCH_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Ask clients for a certificate from this authority. With --auth, its subject is the client's user
    #[arg(long, env = "ANABRANCH_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,

    /// A properties file with ssl.keystore.password, ssl.key.password or ssl.truststore.password for those files
    #[arg(long, env = "ANABRANCH_TLS_PASSWORDS", value_name = "FILE", requires = "tls_cert")]
    tls_passwords: Option<PathBuf>,

    /// Whether a client must show one [default: required]
    #[arg(long, env = "ANABRANCH_TLS_CLIENT_AUTH", value_name = "MODE", requires = "tls_client_ca")]
    tls_client_auth: Option<ClientAuth>,

    /// Have clients authenticate, and allow them only what ACLs do. A new cluster's first user, `admin`, gets its
    /// password from ANABRANCH_ADMIN_PASSWORD or --admin-password-file
    #[arg(long, env = "ANABRANCH_AUTH", value_parser = BoolishValueParser::new())]
    pub(super) auth: bool,

    /// A file that holds the password for `admin`. It is used only if the cluster has no such user yet
    #[arg(long, env = "ANABRANCH_ADMIN_PASSWORD_FILE", value_name = "FILE", requires = "auth")]
    admin_password_file: Option<PathBuf>,

    /// Give `admin` that password even if it has one, as when it is lost
    #[arg(long, env = "ANABRANCH_RESET_ADMIN_PASSWORD", requires = "auth", value_parser = BoolishValueParser::new())]
    reset_admin_password: bool,

    /// Refuse connections beyond this many [default: 100000, or what the limit on open files leaves]
    #[arg(long, env = "ANABRANCH_MAX_CONNECTIONS", value_name = "N", value_parser = at_least(1))]
    max_connections: Option<usize>,

    /// Refuse connections beyond this many from one IP address [default: --max-connections]
    #[arg(long, env = "ANABRANCH_MAX_CONNECTIONS_PER_ADDRESS", value_name = "N", value_parser = at_least(1))]
    max_connections_per_address: Option<usize>,

    /// Refuse a request that is larger
    #[arg(long, env = "ANABRANCH_MAX_REQUEST_BYTES", value_name = "BYTES")]
    #[arg(default_value_t = Limits::DEFAULT.request_bytes)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1024..=256 << 20))]
    max_request_bytes: usize,

    /// Make clients wait once their requests, or their responses, take half of this much memory
    #[arg(long, env = "ANABRANCH_MAX_IN_FLIGHT_BYTES", value_name = "BYTES")]
    #[arg(default_value_t = Limits::DEFAULT.in_flight_bytes)]
    #[arg(value_parser = at_least(1 << 20))]
    max_in_flight_bytes: usize,

    /// While clients wait for memory, close those that hold some and neither send nor read for this long
    #[arg(long, env = "ANABRANCH_STALL_TIMEOUT_MS", value_name = "MS")]
    #[arg(default_value_t = Limits::DEFAULT.stall_timeout.as_millis() as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(100..))]
    stall_timeout_ms: u32,

    /// How long a connection may take over its TLS handshake and authentication
    #[arg(long, env = "ANABRANCH_HANDSHAKE_TIMEOUT_MS", value_name = "MS")]
    #[arg(default_value_t = Limits::DEFAULT.handshake_timeout.as_millis() as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(100..))]
    handshake_timeout_ms: u32,

    /// How much is read from a connection before it has authenticated
    #[arg(long, env = "ANABRANCH_MAX_UNAUTHENTICATED_BYTES", value_name = "BYTES")]
    #[arg(default_value_t = Limits::DEFAULT.unauthenticated_bytes)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(4096..=16 << 20))]
    max_unauthenticated_bytes: usize,

    #[command(flatten)]
    pub(super) tokens: TokenChecks,
}

fn at_least(min: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=1 << 48)
}

impl ClientAccess {
    /// Reads the files that the flags name.
    pub(super) fn load(&self) -> Result<Access> {
        let peers =
            Peers::Clients { must_show_certificate: self.tls_client_auth != Some(ClientAuth::Requested) };
        let passwords = store_passwords_in(self.tls_passwords.as_deref())?;
        let tls = self.tls_cert.clone().map(|certificate| {
            let authorities = self.tls_client_ca.clone();
            Tls::load(Files { certificate, key: self.tls_key.clone(), authorities, passwords }, peers)
        });
        let password = match &self.admin_password_file {
            Some(path) => Some(read_password(path)?),
            None => std::env::var(PASSWORD_VARIABLE).ok().filter(|password| !password.is_empty()),
        };
        if password.is_some() && !self.auth {
            tracing::warn!("there is a password for `admin`, and without --auth nobody is asked for one");
        }
        // Logs get up to half of the descriptors, and the other services' connections need some.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let spare = files - (files / 2).min(anabranch_broker::MAX_OPEN_FILES);
        let connections = self
            .max_connections
            .unwrap_or((spare - spare / 8).min(Limits::DEFAULT.connections as u64) as usize);
        Ok(Access {
            tls: tls.transpose()?,
            authentication: self
                .auth
                .then_some(AdminPassword { password, replaces: self.reset_admin_password }),
            oidc: self.tokens.load(self.auth)?,
            follows_own_flag: false,
            limits: Limits {
                connections,
                connections_per_address: self.max_connections_per_address.unwrap_or(connections),
                request_bytes: self.max_request_bytes,
                in_flight_bytes: self.max_in_flight_bytes,
                stall_timeout: Duration::from_millis(self.stall_timeout_ms.into()),
                handshake_timeout: Duration::from_millis(self.handshake_timeout_ms.into()),
                unauthenticated_bytes: self.max_unauthenticated_bytes,
            },
        })
    }

    pub(super) fn requires_certificates(&self) -> bool {
        self.tls_client_ca.is_some() && self.tls_client_auth != Some(ClientAuth::Requested)
    }

    /// What a client command needs to reach such a broker.
    pub(super) fn client_flags(&self) -> String {
        let tls = if self.tls_cert.is_some() { " --tls-ca CA_FILE" } else { "" };
        format!("{tls}{}", if self.auth { " --user admin" } else { "" })
    }
}

fn read_password(path: &Path) -> Result<String> {
    let text = std::fs::File::open(path)
        .and_then(|file| std::io::read_to_string(file.take(MAX_PASSWORD_FILE_BYTES)));
    let text = text.map_err(|error| {
        invalid(format!("cannot read {} (--admin-password-file): {error}", path.display()))
    })?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}
