//! The flags of a server's HTTP port: its TLS, and the names under which it serves its metrics and its console.

use std::path::PathBuf;
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_server::HostCheck;
use anabranch_server::tls::{Files, Peers, Tls};

use super::invalid;
use crate::client::store_passwords_in;

#[derive(Debug, clap::Args)]
pub(super) struct HttpPort {
    /// A name that scrapers and browsers may reach --http-listen by, besides localhost and IP addresses; repeat it for
    /// several
    #[arg(long, env = "ANABRANCH_ALLOWED_HOST", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = parse_host)]
    pub(super) allowed_host: Vec<String>,

    /// A certificate chain for --http-listen, in PEM or in a PKCS12 or JKS keystore. With it, only /healthz and /readyz
    /// are still served without TLS. It is read again if it changes
    #[arg(long, env = "ANABRANCH_HTTP_TLS_CERT", value_name = "FILE")]
    http_tls_cert: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, env = "ANABRANCH_HTTP_TLS_KEY", value_name = "FILE", requires = "http_tls_cert")]
    http_tls_key: Option<PathBuf>,

    /// A properties file with ssl.keystore.password or ssl.key.password for those files
    #[arg(long, env = "ANABRANCH_HTTP_TLS_PASSWORDS", value_name = "FILE", requires = "http_tls_cert")]
    http_tls_passwords: Option<PathBuf>,
}

impl HttpPort {
    pub(super) fn has_tls(&self) -> bool {
        self.http_tls_cert.is_some()
    }

    pub(super) fn tls(&self) -> Result<Option<Arc<Tls>>> {
        let Some(certificate) = self.http_tls_cert.clone() else { return Ok(None) };
        let passwords = store_passwords_in(self.http_tls_passwords.as_deref())?;
        let files = Files { certificate, key: self.http_tls_key.clone(), authorities: None, passwords };
        Tls::load(files, Peers::Http).map(Some)
    }

    /// The check for `/metrics`. It also takes the hosts of `own_addresses`, which the operator gave this server.
    pub(super) fn check<'a>(&self, own_addresses: impl IntoIterator<Item = &'a String>) -> HostCheck {
        let own_hosts =
            own_addresses.into_iter().filter_map(|address| Some(address.rsplit_once(':')?.0.to_owned()));
        let allowed: Vec<_> = self.allowed_host.iter().cloned().chain(own_hosts).collect();
        Arc::new(move |host| anabranch_transport::browsers::is_expected_host(host, &allowed))
    }
}

fn parse_host(text: &str) -> Result<String> {
    let name = text.trim();
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'));
    (is_name.then(|| name.to_owned()))
        .ok_or_else(|| invalid("expected a name with no scheme or port, such as console.example.com"))
}
