//! Calls over HTTP/1 to a URL that an operator gave: an OIDC provider's, or a schema registry's.

use std::net::IpAddr;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use reqwest::Url;

use crate::tls::{self, Verifier, Versions};

/// An `http` or `https` URL with no user in it, since URLs are logged.
pub fn parse_url(text: &str) -> Result<Url> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none()
    };
    Url::parse(text).ok().filter(is_plain).ok_or_else(|| {
        Error::new(
            ErrorCode::InvalidRequest,
            "expected a URL that begins with https:// or http://, and names no user",
        )
    })
}

/// Whether others on the network could read or change what goes there.
pub fn is_exposed(url: &Url) -> bool {
    url.scheme() == "http" && !is_loopback(url)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// It trusts the certificates in `authorities`, which is PEM, or those of the system if that is empty. It follows no
/// redirect, and takes a proxy from `HTTPS_PROXY` and the like.
pub fn client(url: &Url, authorities: &[u8], timeout: Duration) -> Result<reqwest::Client> {
    let authorities = if authorities.is_empty() { Vec::new() } else { tls::certificates(authorities)? };
    let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(timeout);
    let builder = if is_loopback(url) { builder.no_proxy() } else { builder };
    // Plain HTTP must work on a machine that has no certificates.
    let verifier =
        if url.scheme() == "https" { Verifier::new(authorities, true)? } else { Verifier::of_nobody() };
    let mut config = rustls::ClientConfig::clone(&*tls::client_config(verifier, None, Versions::default())?);
    config.alpn_protocols.clear();
    let unavailable =
        |error| Error::new(ErrorCode::Unavailable, format!("cannot call {url}: {}", cause(&error)));
    builder.tls_backend_preconfigured(config).build().map_err(unavailable)
}

/// The innermost error, which is the one that says what happened.
pub fn cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    loop {
        if let Some(refusal) = error.downcast_ref() {
            return tls::explain(refusal);
        }
        // The source of an I/O error is that of the error inside it, which would be skipped.
        let inside = error.downcast_ref().and_then(std::io::Error::get_ref);
        match inside.map(|inside| inside as _).or(error.source()) {
            Some(deeper) => error = deeper,
            None => return error.to_string(),
        }
    }
}
