//! Who may see the names of topics and groups on an HTTP port.

use std::net::IpAddr;
use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};
use http::HeaderMap;

use super::{Collecting, Collector, Scrape, collectors};
use crate::GrpcCaller;
use crate::authentication::{Authenticator, Guessing};

/// The labels whose values are the users' own names for things.
pub(super) const GUARDED_LABELS: [&str; 3] = ["topic", "group", "mirror"];

/// Says that a scraper must log in to see those.
#[derive(Clone, Debug)]
pub enum Guard {
    /// The service is starting, and cannot check a login yet.
    Starting,
    With(Arc<Authenticator>),
}

/// As a collector, it guards the process's metrics for as long as it is included.
impl Collector for Guard {
    fn collect<'a>(&'a self, _: &'a Scrape) -> Collecting<'a> {
        Box::pin(std::future::ready(()))
    }

    fn guard(&self) -> Option<Guard> {
        Some(self.clone())
    }
}

pub(crate) fn is_guarded() -> bool {
    collectors().iter().any(|collector| collector.guard().is_some())
}

/// Whether a request has logged in with Describe on the cluster. It fails if it has tried to, in vain.
pub(crate) async fn may_see_names(peer: IpAddr, guessing: &Guessing, headers: &HeaderMap) -> Result<bool> {
    let Some(header) = headers.get(http::header::AUTHORIZATION).filter(|_| is_guarded()) else {
        return Ok(false);
    };
    let authenticator = collectors().iter().find_map(|collector| match collector.guard()? {
        Guard::Starting => None,
        Guard::With(authenticator) => Some(authenticator),
    });
    let starting = || {
        Error::new(ErrorCode::Unavailable, "this server cannot check a login until it has joined its cluster")
    };
    let authenticator = authenticator.ok_or_else(starting)?;
    let caller = Caller::connected(peer, headers, "/metrics");
    let login = authenticator.log_in_with_header(guessing, caller, header.as_bytes()).await?;
    let image = authenticator.image();
    authenticator
        .audit_trail
        .authorize(&image, &login.caller, Operation::Describe, Resource::Cluster)
        .map(|()| true)
}
