//! `anabranch probe`: the health check of an image that has no shell and no curl.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};

use super::addresses::parse_address;

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: u64 = 4096;

#[derive(Debug, clap::Args)]
pub(crate) struct Probe {
    /// The server's HTTP listener. 0.0.0.0 and [::] stand for loopback
    #[arg(long, env = "ANABRANCH_HTTP_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:9080")]
    #[arg(value_parser = parse_address)]
    http_listen: String,
}

impl Probe {
    pub(super) fn run(self) -> Result<()> {
        let address = match self.http_listen.rsplit_once(':') {
            Some(("0.0.0.0", port)) => format!("127.0.0.1:{port}"),
            Some(("[::]", port)) => format!("[::1]:{port}"),
            _ => self.http_listen,
        };
        let failed = |message: String| Error::new(ErrorCode::Unavailable, message);
        let answer = ask(&address).map_err(|error| failed(format!("{address} does not answer: {error}")))?;
        let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
        match head.split(' ').nth(1) {
            Some("200") if body == "ready\n" => {
                let _ = io::stdout().write_all(body.as_bytes());
                Ok(())
            }
            Some("503") => Err(failed(body.trim().replace(char::is_control, " "))),
            _ => Err(failed(format!("{address} is not the --http-listen address of an Anabranch server"))),
        }
    }
}

fn ask(address: &str) -> io::Result<String> {
    let attempts = address.to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, TIMEOUT));
    let mut socket = attempts.reduce(Result::or).ok_or(io::ErrorKind::NotFound)??;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.write_all(b"GET /readyz HTTP/1.0\r\n\r\n")?;
    let mut answer = Vec::new();
    socket.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer).into_owned())
}
