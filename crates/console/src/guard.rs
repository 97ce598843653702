//! What every request must pass, and the headers that every answer has.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::Console;

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    // With `no-referrer`, browsers would give the origin of our own forms as `null`.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub(crate) async fn check(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let mut response = if !is_expected_host(text(headers, "host").unwrap_or_default(), &console.allowed_hosts)
    {
        let why = "The console does not answer to this host name. Use localhost or an IP address, or start it \
                   with --allowed-host NAME.\n";
        (StatusCode::MISDIRECTED_REQUEST, why).into_response()
    } else if !matches!(*request.method(), Method::GET | Method::HEAD) && !is_same_origin(headers) {
        (StatusCode::FORBIDDEN, "A change must come from the console's own pages. Nothing was changed.\n")
            .into_response()
    } else {
        next.run(request).await
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Another site can point a name of its own at this machine, and would then be the same origin to a browser. It
/// cannot do that with an address.
pub fn is_expected_host(host: &str, allowed: &[String]) -> bool {
    let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else {
        return false;
    };
    let name = authority.host();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || allowed.iter().map(String::as_str).chain(["localhost"]).any(|one| one.eq_ignore_ascii_case(name))
}

/// Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback. It holds even if a proxy has changed the `Host`.
fn is_same_origin(headers: &HeaderMap) -> bool {
    if let Some(site) = text(headers, "sec-fetch-site") {
        return site == "same-origin";
    }
    let origin = text(headers, "origin").and_then(|origin| origin.split_once("://"));
    origin.zip(text(headers, "host")).is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_an_address_or_a_whole_name_that_was_given() {
        let allowed = ["console.example".to_owned()];
        for host in ["localhost:9080", "127.0.0.1", "[::1]:80", "Console.Example:443"] {
            assert!(is_expected_host(host, &allowed), "{host}");
        }
        for host in
            ["", "example", "localhost.example", "127.0.0.1.example", "a.console.example", "a@localhost"]
        {
            assert!(!is_expected_host(host, &allowed), "{host}");
        }
    }
}
