//! A TCP proxy in front of every port of a cluster, so that a test can cut any two parties off from each other.

mod callers;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::sleep;

use self::callers::Callers;
use crate::{Node, Port};

const CHUNK_BYTES: usize = 64 << 10;
const BACKLOG: u32 = 1024;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Node(Node),
    /// The clients of one site, which has a listener of its own on every broker. Sites start at 1.
    Clients(u32),
}

/// Traffic that the network holds back. Nothing is refused: to both ends it looks like packets that are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cut {
    /// What the first sends to the second, whichever of them connected. Bytes still flow the other way.
    Bytes(Party, Party),
    /// The connections that the first makes to the second, as behind a firewall. The second's own still work.
    Calls(Party, Party),
}

impl Cut {
    /// Everything between two parties.
    pub fn both_ways(one: Party, other: Party) -> [Self; 2] {
        [Self::Bytes(one, other), Self::Bytes(other, one)]
    }

    fn names(self, party: Party) -> bool {
        let (Self::Bytes(one, other) | Self::Calls(one, other)) = self;
        party == one || party == other
    }
}

/// What becomes of the bytes that were held back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Held {
    ArriveLate,
    /// Their connections close.
    AreLost,
}

#[derive(Debug, Default)]
struct Conditions {
    cuts: BTreeSet<Cut>,
    /// How many times held bytes were lost.
    losses: u64,
}

/// How many bytes have passed to the clients at each site, from each node.
type Downloads = Arc<Mutex<BTreeMap<(Party, Party), u64>>>;

/// The text that is yet to be damaged.
type Damage = Arc<Mutex<Option<&'static [u8]>>>;

/// The proxies. They have a thread of their own, so a test that blocks does not stall them.
#[derive(Debug)]
pub struct Network {
    runtime: Option<Runtime>,
    conditions: watch::Sender<Conditions>,
    callers: Arc<Mutex<Callers>>,
    downloads: Downloads,
    damage: Damage,
}

impl Network {
    pub(crate) fn new() -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Self {
            runtime: Some(runtime.expect("a runtime can be started")),
            conditions: watch::Sender::default(),
            callers: Arc::default(),
            downloads: Arc::default(),
            damage: Arc::default(),
        }
    }

    /// Opens a port that leads to `port` of `callee`. Without a `caller`, each connection's is found by its process.
    pub(crate) fn proxy(&self, caller: Option<Party>, callee: Node, port: &Port) -> Port {
        let front = Port::free();
        let proxy = Proxy {
            caller,
            callee: Party::Node(callee),
            front: SocketAddr::from((Ipv4Addr::LOCALHOST, front.number())),
            target: SocketAddr::from((Ipv4Addr::LOCALHOST, port.number())),
            refused: Notify::new(),
            conditions: self.conditions.subscribe(),
            callers: self.callers.clone(),
            downloads: self.downloads.clone(),
            damage: self.damage.clone(),
        };
        let runtime = self.runtime.as_ref().expect("it is only taken on drop");
        let listener = {
            let _context = runtime.enter();
            proxy.listen().expect("the port is free")
        };
        runtime.spawn(Arc::new(proxy).serve(listener));
        front
    }

    pub(crate) fn note_process(&self, node: Node, process_id: u32) {
        self.callers.lock().expect("no survey has failed").note_process(node, process_id);
    }

    /// How many bytes of any kind a broker has sent to the clients at a site since the last call.
    pub fn take_downloaded_bytes(&self, site: u32, broker: u32) -> u64 {
        let ends = (Party::Clients(site), Party::Node(Node::Broker(broker)));
        self.downloads.lock().expect("no proxy has failed").remove(&ends).unwrap_or(0)
    }

    /// Changes the first byte of `text`, the next time that it passes to a client.
    pub fn damage_once(&self, text: &'static [u8]) {
        *self.damage.lock().expect("no proxy has failed") = Some(text);
    }

    pub fn has_damaged(&self) -> bool {
        self.damage.lock().expect("no proxy has failed").is_none()
    }

    /// Adds to the cuts in force.
    pub fn cut(&self, cuts: impl IntoIterator<Item = Cut>) {
        self.conditions.send_modify(|conditions| conditions.cuts.extend(cuts));
    }

    /// Ends every cut.
    pub fn heal(&self, held: Held) {
        self.conditions.send_modify(|conditions| {
            conditions.cuts.clear();
            conditions.losses += u64::from(held == Held::AreLost);
        });
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

struct Proxy {
    caller: Option<Party>,
    callee: Party,
    front: SocketAddr,
    target: SocketAddr,
    /// The target has refused a connection.
    refused: Notify,
    conditions: watch::Receiver<Conditions>,
    callers: Arc<Mutex<Callers>>,
    downloads: Downloads,
    damage: Damage,
}

impl Proxy {
    fn count(&self, towards: Towards, bytes: usize) {
        if let (Towards::Caller, Some(caller)) = (towards, self.caller) {
            let mut downloads = self.downloads.lock().expect("no proxy has failed");
            *downloads.entry((caller, self.callee)).or_default() += bytes as u64;
        }
    }

    fn damage(&self, towards: Towards, bytes: &mut [u8]) {
        let (Towards::Caller, Some(Party::Clients(_))) = (towards, self.caller) else { return };
        let mut damage = self.damage.lock().expect("no proxy has failed");
        if let Some(at) = damage.and_then(|text| bytes.windows(text.len()).position(|part| part == text)) {
            bytes[at] ^= 1;
            *damage = None;
        }
    }

    fn listen(&self) -> io::Result<TcpListener> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(self.front)?;
        socket.listen(BACKLOG)
    }

    /// Waits for the target. Listening fails while a child that is being started has a copy of the old socket.
    async fn reopen(&self) -> TcpListener {
        loop {
            if let Ok(listener) = TcpStream::connect(self.target).await.and_then(|_| self.listen()) {
                return listener;
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// While the target is down it refuses connections too, since clients treat that differently from a close.
    async fn serve(self: Arc<Self>, mut listener: TcpListener) {
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    let (stream, peer) = accepted.expect("the proxy can accept a connection");
                    let caller = OnceCell::new_with(self.caller.map(Some));
                    tokio::spawn(Connection { proxy: self.clone(), caller, port: peer.port() }.relay(stream));
                }
                () = self.refused.notified() => {
                    drop(listener);
                    listener = self.reopen().await;
                }
            }
        }
    }
}

struct Connection {
    proxy: Arc<Proxy>,
    /// Looked up when a cut first makes it matter. `None` is a process that is no node, which no cut names.
    caller: OnceCell<Option<Party>>,
    /// The caller's.
    port: u16,
}

#[derive(Clone, Copy)]
enum Towards {
    Callee,
    Caller,
}

impl Connection {
    async fn relay(self, mut caller: TcpStream) -> io::Result<()> {
        self.passage(Towards::Callee).await?;
        let mut callee = TcpStream::connect(self.proxy.target)
            .await
            .inspect_err(|_| self.proxy.refused.notify_waiters())?;
        caller.set_nodelay(true).and(callee.set_nodelay(true))?;
        let (from_caller, to_caller) = caller.split();
        let (from_callee, to_callee) = callee.split();
        let there = self.pump(from_caller, to_callee, Towards::Callee);
        tokio::try_join!(there, self.pump(from_callee, to_caller, Towards::Caller)).map(drop)
    }

    async fn pump(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, towards: Towards) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            let read = from.read(&mut chunk).await;
            // The news that a connection has ended does not cross a cut either.
            self.passage(towards).await?;
            match read? {
                0 => return to.shutdown().await,
                length => {
                    self.proxy.count(towards, length);
                    self.proxy.damage(towards, &mut chunk[..length]);
                    to.write_all(&chunk[..length]).await?;
                }
            }
        }
    }

    /// Waits until bytes may pass, and fails if they are to be lost.
    async fn passage(&self, towards: Towards) -> io::Result<()> {
        // Finding the caller is slow, and a flood of connections to a dead node would hold up the others.
        if !self.proxy.conditions.borrow().cuts.iter().any(|cut| cut.names(self.proxy.callee)) {
            return Ok(());
        }
        let Some(caller) = *self.caller.get_or_init(|| self.find_caller()).await else { return Ok(()) };
        let bytes = match towards {
            Towards::Callee => Cut::Bytes(caller, self.proxy.callee),
            Towards::Caller => Cut::Bytes(self.proxy.callee, caller),
        };
        let obstacles = [bytes, Cut::Calls(caller, self.proxy.callee)];
        let mut conditions = self.proxy.conditions.clone();
        let losses = conditions.borrow().losses;
        let is_over =
            |now: &Conditions| now.losses > losses || !obstacles.iter().any(|cut| now.cuts.contains(cut));
        let is_lost = conditions.wait_for(is_over).await.map_or(true, |now| now.losses > losses);
        if is_lost { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) }
    }

    async fn find_caller(&self) -> Option<Party> {
        let callers = self.proxy.callers.clone();
        let ports = (self.port, self.proxy.front.port());
        tokio::task::spawn_blocking(move || callers.lock().ok()?.take(ports)).await.ok()?.map(Party::Node)
    }
}
