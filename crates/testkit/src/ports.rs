//! Loopback ports that stay ours while a server that uses them is down.

use std::fmt;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

/// Below the ports that the kernel gives to outgoing connections and to port 0.
const PORTS: Range<u32> = 20_000..32_000;

/// A free TCP port. Holding the UDP port of the same number keeps other tests, in any process, from choosing it.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub fn free() -> Self {
        static TRIED: AtomicU32 = AtomicU32::new(0);
        let claim = |_| {
            let step =
                std::process::id().wrapping_mul(101).wrapping_add(TRIED.fetch_add(1, Ordering::Relaxed));
            let number = (PORTS.start + step % PORTS.len() as u32) as u16;
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            // Bound but not listening: a child that another thread is starting holds our sockets for a moment,
            // and such a socket does not keep a server from the port.
            let probe = tokio::net::TcpSocket::new_v4().ok()?;
            probe.set_reuseaddr(true).and_then(|()| probe.bind((Ipv4Addr::LOCALHOST, number).into())).ok()?;
            Some(Self { number, _claim: claim })
        };
        PORTS.into_iter().find_map(claim).expect("there is a free port")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// Occupies the port.
    pub fn listen(&self) -> TcpListener {
        TcpListener::bind((Ipv4Addr::LOCALHOST, self.number)).expect("the port is free")
    }
}

/// As `127.0.0.1:PORT`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "127.0.0.1:{}", self.number)
    }
}
