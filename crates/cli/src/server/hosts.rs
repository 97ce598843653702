//! The names under which a server's HTTP port serves its metrics and its console.

use std::sync::Arc;

use anabranch_api::Result;
use anabranch_server::HostCheck;

use super::invalid;

#[derive(Debug, clap::Args)]
pub(super) struct Hosts {
    /// A name that scrapers and browsers may reach --http-listen by, besides localhost and IP addresses; repeat it for
    /// several
    #[arg(long, env = "ANABRANCH_ALLOWED_HOST", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = parse_host)]
    pub(super) allowed_host: Vec<String>,
}

impl Hosts {
    /// The check for `/metrics`. It also takes the hosts of `own_addresses`, which the operator gave this server.
    pub(super) fn check<'a>(&self, own_addresses: impl IntoIterator<Item = &'a String>) -> HostCheck {
        let own_hosts =
            own_addresses.into_iter().filter_map(|address| Some(address.rsplit_once(':')?.0.to_owned()));
        let allowed: Vec<_> = self.allowed_host.iter().cloned().chain(own_hosts).collect();
        Arc::new(move |host| anabranch_console::is_expected_host(host, &allowed))
    }
}

fn parse_host(text: &str) -> Result<String> {
    let name = text.trim();
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'));
    (is_name.then(|| name.to_owned()))
        .ok_or_else(|| invalid("expected a name with no scheme or port, such as console.example.com"))
}
