//! What every request must pass, and what every answer has.

use std::sync::Arc;
use std::time::Duration;

use anabranch_transport::browsers::{is_expected_host, is_from_page, is_same_origin, text};
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::exchange::{MEDIA_TYPE, error};
use super::{MAX_BODY_BYTES, Registry};

const SMALL_BODY_BYTES: usize = 64 << 10;
/// For a request with a large body, from its first byte to its answer.
const LARGE_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

const HEADERS: [(&str, &str); 4] = [
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// Clients join their base URL and a path in different ways, so slashes come doubled and trailing.
pub(super) fn tidy_path(mut request: Request) -> Request {
    let segments = Vec::from_iter(request.uri().path().split('/').filter(|segment| !segment.is_empty()));
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    if let Ok(uri) = format!("/{}{query}", segments.join("/")).parse() {
        *request.uri_mut() = uri;
    }
    request
}

pub(super) async fn no_route() -> Response {
    error(StatusCode::NOT_FOUND, 404, "HTTP 404 Not Found")
}

pub(super) async fn check(State(registry): State<Arc<Registry>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    // A request with no `Host` is not a browser's.
    let is_other_host = headers.contains_key(header::HOST)
        && !is_expected_host(text(headers, "host").unwrap_or_default(), &registry.allowed_hosts);
    let is_change = !matches!(*request.method(), Method::GET | Method::HEAD);
    let mut response = if is_other_host {
        let why = "The registry does not answer to this host name. Use localhost or an IP address, or start it with \
                   --allowed-host NAME.";
        error(StatusCode::MISDIRECTED_REQUEST, 421, why)
    } else if is_change && is_from_page(headers) && !is_same_origin(headers) {
        error(
            StatusCode::FORBIDDEN,
            403,
            "Another site's page may not use the registry. Nothing was changed.",
        )
    } else {
        with_error_code(next.run(request).await).await
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// The router's own refusals are plain text, and clients read every failure as JSON.
async fn with_error_code(response: Response) -> Response {
    let status = response.status();
    if status.is_success() || text(response.headers(), "content-type") == Some(MEDIA_TYPE) {
        return response;
    }
    let body = to_bytes(response.into_body(), SMALL_BODY_BYTES).await.unwrap_or_default();
    let message = match status {
        StatusCode::PAYLOAD_TOO_LARGE => format!("A request may have at most {MAX_BODY_BYTES} bytes."),
        _ if body.is_empty() => format!("HTTP {status}"),
        _ => String::from_utf8_lossy(&body).into_owned(),
    };
    error(status, status.as_u16().into(), &message)
}

/// Large bodies take turns, which bounds the memory that they take.
pub(super) async fn limit_bodies(
    State(registry): State<Arc<Registry>>,
    request: Request,
    next: Next,
) -> Response {
    let length = text(request.headers(), "content-length").and_then(|length| length.parse::<usize>().ok());
    if length.is_none_or(|length| length <= SMALL_BODY_BYTES)
        && !request.headers().contains_key(header::TRANSFER_ENCODING)
    {
        return next.run(request).await;
    }
    let _turn = registry.large_bodies.acquire().await;
    let late = |_| error(StatusCode::REQUEST_TIMEOUT, 408, "The request did not arrive in time.");
    tokio::time::timeout(LARGE_REQUEST_TIMEOUT, next.run(request)).await.unwrap_or_else(late)
}
