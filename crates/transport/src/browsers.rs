//! Keeps other sites' pages from using an HTTP port through a visitor's browser.

use std::net::IpAddr;

use http::HeaderMap;
use http::uri::Authority;

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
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
pub fn is_same_origin(headers: &HeaderMap) -> bool {
    if let Some(site) = text(headers, "sec-fetch-site") {
        return site == "same-origin";
    }
    let origin = text(headers, "origin").and_then(|origin| origin.split_once("://"));
    origin.zip(text(headers, "host")).is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host))
}

/// Whether a page has sent a request. A program sends neither header.
pub fn is_from_page(headers: &HeaderMap) -> bool {
    headers.contains_key("origin") || headers.contains_key("sec-fetch-site")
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
