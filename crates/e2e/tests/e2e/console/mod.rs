//! The web console, over plain HTTP. `crates/console/browser` has what needs a browser.

mod access;
mod auto_moves;
mod forms;
mod groups;
mod mirrors;
mod pages;
mod records;
mod safety;

use std::process::Command;

use anabranch_testkit::{Cluster, Process, within_deadline};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::servers::ready_field;
use crate::support::binary;

/// Runs `anabranch console` for a cluster.
pub(crate) async fn console(cluster: &Cluster, flags: &[&str]) -> (Process, Visitor) {
    let mut command = Command::new(binary());
    command.args(["console", "--http-listen", "127.0.0.1:0"]).args(flags);
    // Far above what a call takes on a busy machine.
    command.args(["--command-property", "request.timeout.ms=60000"]);
    command.env("ANABRANCH_BOOTSTRAP_SERVER", cluster.bootstrap());
    // As in an administrator's shell. It neither acts as this user, nor asks for a password.
    command.env("ANABRANCH_USER", "admin");
    let mut process = Process::spawn(&mut command, &cluster.dir().join("console.log"));
    let visitor = Visitor::of(&mut process).await;
    (process, visitor)
}

/// Sends what a browser would, and follows no redirect.
#[derive(Clone, Debug)]
pub(crate) struct Visitor {
    address: String,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub(crate) struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Visitor {
    async fn of(server: &mut Process) -> Self {
        let address = ready_field(server, "http").await;
        Self { headers: vec![("Host", address.clone()), ("Origin", format!("http://{address}"))], address }
    }

    /// An empty value leaves the header out.
    fn with(&self, name: &'static str, value: &str) -> Self {
        let mut other = self.clone();
        other.headers.retain(|header| header.0 != name);
        other.headers.extend((!value.is_empty()).then(|| (name, value.to_owned())));
        other
    }

    async fn send(&self, method: &str, path: &str, body: &str) -> Reply {
        let headers =
            String::from_iter(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        let request =
            format!("{method} {path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        let mut socket = TcpStream::connect(&self.address).await.unwrap();
        let mut response = String::new();
        socket.write_all(request.as_bytes()).await.unwrap();
        within_deadline(path, socket.read_to_string(&mut response)).await.unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        Reply { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
    }

    pub(crate) async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "").await
    }

    /// With a new ticket, if this visitor is shown forms.
    async fn post(&self, path: &str, fields: &[(&str, &str)]) -> Reply {
        self.submit(&self.get("/create-topic").await, path, fields).await
    }

    /// Sends `fields`, and then the hidden ones of `page`.
    async fn submit(&self, page: &Reply, path: &str, fields: &[(&str, &str)]) -> Reply {
        let hidden = page.all("<input type=\"hidden\" name=\"", "\">");
        let hidden = hidden.iter().map(|field| field.split_once("\" value=\"").unwrap());
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(fields)
            .extend_pairs(hidden)
            .finish();
        self.send("POST", path, &form).await
    }

    /// Opens the form at `path`, and sends it.
    async fn fill_in(&self, path: &str, fields: &[(&str, &str)]) -> Reply {
        self.submit(&self.get(path).await, path, fields).await
    }

    async fn follow(&self, redirect: &Reply) -> Reply {
        self.get(redirect.header("location")).await
    }

    async fn log_in(&self, user: &str, password: &str) -> Self {
        let reply = self.post("/login", &[("user", user), ("password", password)]).await;
        self.with("Cookie", reply.header("set-cookie").split(';').next().unwrap())
    }
}

impl Reply {
    #[track_caller]
    fn header(&self, name: &str) -> &str {
        let found = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        found.unwrap_or_else(|| panic!("no {name} in {self:#?}"))
    }

    /// What a reader sees, with one space wherever there was a tag.
    fn text(&self) -> String {
        let parts = self.body.split('<').map(|part| part.split_once('>').map_or(part, |(_, text)| text));
        unescaped(&Vec::from_iter(parts.flat_map(str::split_whitespace)).join(" "))
    }

    #[track_caller]
    pub(crate) fn says(&self, status: u16, text: &str) -> &Self {
        assert!(self.status == status && self.text().contains(text), "{}: {}", self.status, self.text());
        self
    }

    /// Each text that stands between the two.
    fn all(&self, before: &str, after: &str) -> Vec<String> {
        self.body.split(before).skip(1).map(|rest| unescaped(rest.split(after).next().unwrap())).collect()
    }

    /// What its button that makes the change sends.
    fn confirmation(&self) -> String {
        self.all("name=\"confirm\" value=\"", "\"").pop().unwrap()
    }

    fn next(&self) -> Option<String> {
        self.all("rel=\"next\" href=\"", "\"").pop()
    }
}

fn unescaped(html: &str) -> String {
    let entities = [("&#34;", "\""), ("&#39;", "'"), ("&#60;", "<"), ("&#62;", ">"), ("&#38;", "&")];
    entities.iter().fold(html.to_owned(), |text, (entity, plain)| text.replace(entity, plain))
}
