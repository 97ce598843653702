//! The console's cookies, which last until the browser is closed.

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, header};

use crate::guard::text;

/// Browsers send a host's cookies to all its ports, and two consoles there must not log each other out.
fn own_name(headers: &HeaderMap, name: &str) -> String {
    let port = text(headers, "host").and_then(|host| host.parse::<Authority>().ok()?.port_u16());
    port.map_or_else(|| name.to_owned(), |port| format!("{name}-{port}"))
}

pub(crate) fn find<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let name = own_name(headers, name);
    let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| line.to_str().ok());
    let mut cookies = lines.flat_map(|line| line.split(';'));
    cookies.find_map(|cookie| cookie.trim().strip_prefix(&name)?.strip_prefix('='))
}

/// An empty value removes the cookie. `Lax` lets a link that somebody shared open without another login.
pub(crate) fn set(headers: &HeaderMap, name: &str, value: &str, is_https: bool) -> (HeaderName, String) {
    let cookie = format!(
        "{}={value}; Path=/; HttpOnly; SameSite=Lax{}{}",
        own_name(headers, name),
        if is_https { "; Secure" } else { "" },
        if value.is_empty() { "; Max-Age=0" } else { "" },
    );
    (header::SET_COOKIE, cookie)
}
