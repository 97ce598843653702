//! Listener flags: binding their addresses, and choosing the ones to advertise.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anabranch_api::Result;
use anabranch_node::{Listener, Published};
use anabranch_server::bind;
use tokio::net::TcpListener;

use super::invalid;

const DEFAULT_NAME: &str = "default";

/// A `HOST:PORT`, with the name of the listener that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Named {
    name: String,
    host: String,
    port: u16,
}

impl Named {
    fn address(&self, port_step: u16) -> Result<String> {
        let port = if self.port == 0 { Some(0) } else { self.port.checked_add(port_step) };
        let port = port.ok_or_else(|| invalid(format!("there are not enough ports after {}", self.port)))?;
        Ok(format!("{}:{port}", self.host))
    }
}

fn parse_named(text: &str) -> Result<Named> {
    let (name, address) = text.split_once('=').unwrap_or((DEFAULT_NAME, text));
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_')) {
        return Err(invalid("a listener's name is made of letters, digits, '-' and '_'"));
    }
    let (host, port) = host_and_port(address)?;
    Ok(Named { name: name.to_owned(), host: host.to_owned(), port })
}

fn host_and_port(address: &str) -> Result<(&str, u16)> {
    anabranch_transport::endpoint(address)?;
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    parts.ok_or_else(|| invalid("expected HOST:PORT"))
}

pub(super) fn parse_address(text: &str) -> Result<String> {
    host_and_port(text.trim()).map(|_| text.trim().to_owned())
}

/// An address that others are told to connect to.
pub(super) fn parse_advertised(text: &str) -> Result<String> {
    let (host, port) = host_and_port(text)?;
    if is_unspecified(host) || port == 0 {
        return Err(invalid(
            "nobody can connect to that; give the host and port at which this process is reached",
        ));
    }
    Ok(text.to_owned())
}

fn parse_named_advertised(text: &str) -> Result<Named> {
    let named = parse_named(text)?;
    parse_advertised(&named.address(0)?).map(|_| named)
}

fn is_unspecified(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
}

pub(super) fn local_address(socket: &TcpListener) -> Result<SocketAddr> {
    socket.local_addr().map_err(|error| invalid(format!("cannot read a listener's address: {error}")))
}

/// What to advertise for a socket bound at `address`: the host as it was given, or this machine's name in place of
/// an unspecified one, with the port that it got.
pub(super) fn default_advertised(address: &str, socket: &TcpListener) -> Result<String> {
    let host = host_and_port(address)?.0;
    let port = local_address(socket)?.port();
    let machine = rustix::system::uname();
    Ok(format!(
        "{}:{port}",
        if is_unspecified(host) { machine.nodename().to_string_lossy() } else { host.into() }
    ))
}

#[derive(Clone, Debug, clap::Args)]
pub(super) struct ClientListeners {
    /// Where clients connect; repeat it for several named listeners. `localhost` is 127.0.0.1 and ::1, and port 0
    /// takes a free port
    #[arg(long, env = "ANABRANCH_LISTEN", value_name = "[NAME=]ADDR", value_delimiter = ',')]
    #[arg(default_value = "localhost:9092", value_parser = parse_named)]
    listen: Vec<Named>,

    /// The address that a listener's clients are told to use [default: its own, with this machine's name for 0.0.0.0]
    #[arg(long, env = "ANABRANCH_ADVERTISE", value_name = "[NAME=]HOST:PORT", value_delimiter = ',')]
    #[arg(value_parser = parse_named_advertised)]
    advertise: Vec<Named>,
}

impl ClientListeners {
    /// Has the unnamed listener advertise localhost until it is told better, unless the user chose.
    pub(super) fn publish(&self, listener: &mut Listener, published: &Published) -> Result<()> {
        if listener.name == DEFAULT_NAME && self.advertise.iter().all(|named| named.name != DEFAULT_NAME) {
            listener.advertised = format!("localhost:{}", local_address(&listener.sockets[0])?.port());
            listener.published = Some(published.clone());
        }
        Ok(())
    }

    /// Binds every listener, `port_step` ports above the ones given.
    pub(super) async fn bind(&self, port_step: u16) -> Result<Vec<Listener>> {
        let mut listeners: Vec<Listener> = Vec::new();
        for named in &self.listen {
            let address = named.address(port_step)?;
            let sockets = bind_all(&address).await?;
            match listeners.iter_mut().find(|listener| listener.name == named.name) {
                Some(listener) => listener.sockets.extend(sockets),
                None => {
                    let advertised = default_advertised(&address, &sockets[0])?;
                    listeners.push(Listener {
                        name: named.name.clone(),
                        advertised,
                        sockets,
                        skips_tls: false,
                        published: None,
                    });
                }
            }
        }
        for named in &self.advertise {
            let unknown = || {
                invalid(format!(
                    "--advertise is for the listener {:?}, and no --listen has that name",
                    named.name
                ))
            };
            let listener =
                listeners.iter_mut().find(|listener| listener.name == named.name).ok_or_else(unknown)?;
            listener.advertised = named.address(port_step)?;
        }
        Ok(listeners)
    }
}

/// Clients differ in which loopback address they try for `localhost`, so that name gets both.
async fn bind_all(address: &str) -> Result<Vec<TcpListener>> {
    let ("localhost", port) = host_and_port(address)? else {
        return Ok(vec![bind(address, "--listen").await?]);
    };
    let first = bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).to_string(), "--listen").await?;
    let twin = SocketAddr::from((Ipv6Addr::LOCALHOST, local_address(&first)?.port()));
    match TcpListener::bind(twin).await {
        Ok(second) => Ok(vec![first, second]),
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            Ok(vec![first, bind(&twin.to_string(), "--listen").await?])
        }
        // The machine has no IPv6.
        Err(_) => Ok(vec![first]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unspecified_address_cannot_be_advertised() {
        for address in ["0.0.0.0:9092", "outside=[::]:9092", "broker:0"] {
            assert!(
                parse_named_advertised(address).unwrap_err().message().contains("nobody can connect"),
                "{address}"
            );
        }
        assert_eq!(parse_named_advertised("outside=[::1]:9092").unwrap().address(2).unwrap(), "[::1]:9094");
    }

    #[tokio::test]
    async fn a_listener_on_every_address_advertises_the_machines_name() {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let port = socket.local_addr().unwrap().port();
        assert_eq!(default_advertised("0.0.0.0:0", &socket).unwrap(), format!("{machine}:{port}"));
    }
}
