//! What every request must pass, and the headers that every answer has.

use std::sync::Arc;

pub(crate) use anabranch_transport::browsers::text;
use anabranch_transport::browsers::{is_expected_host, is_same_origin};
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode};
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
