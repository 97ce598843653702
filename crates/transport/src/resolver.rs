//! Looks host names up so that a slow resolver delays only the first connection to each host.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::timeout;

/// A resolver whose first server is down answers after 5 seconds, or after 10 if it asks twice.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// After this long, a host's last addresses are used. The lookup goes on, for the next connection.
const FRESH_ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_HOSTS: usize = 20_000;

type Lookup = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;

#[derive(Default)]
struct Host {
    is_being_looked_up: bool,
    /// The latest lookup's, unless that failed after a long wait and an earlier one found addresses.
    outcome: Option<Result<Vec<IpAddr>, String>>,
}

impl Host {
    fn finish_lookup(&mut self, outcome: Result<Vec<IpAddr>, String>, took: Duration) {
        self.is_being_looked_up = false;
        // A quick failure says that the name is gone. A slow one says only that the resolver is in trouble.
        let has_timed_out = outcome.is_err() && took > FRESH_ANSWER_TIMEOUT;
        if !(has_timed_out && matches!(self.outcome, Some(Ok(_)))) {
            self.outcome = Some(outcome);
        }
    }
}

struct Resolver {
    /// It blocks.
    lookup: Arc<Lookup>,
    hosts: Mutex<HashMap<String, watch::Sender<Host>>>,
}

/// The addresses of a host, from the system's resolver.
pub(crate) async fn resolve(host: &str) -> io::Result<Vec<IpAddr>> {
    static SYSTEM: LazyLock<Resolver> = LazyLock::new(|| {
        Resolver::new(|host| Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect()))
    });
    match host.trim_matches(['[', ']']).parse() {
        Ok(address) => Ok(vec![address]),
        Err(_) => SYSTEM.resolve(host).await,
    }
}

impl Resolver {
    fn new(lookup: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static) -> Self {
        Self { lookup: Arc::new(lookup), hosts: Mutex::default() }
    }

    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let mut host = self.start_lookup(name)?;
        let was_found = matches!(host.borrow().outcome, Some(Ok(_)));
        let time_limit = if was_found { FRESH_ANSWER_TIMEOUT } else { LOOKUP_TIMEOUT };
        let _ = timeout(time_limit, host.wait_for(|host| !host.is_being_looked_up)).await;
        let outcome = host.borrow().outcome.clone();
        let outcome = outcome.unwrap_or_else(|| Err(format!("no answer within {LOOKUP_TIMEOUT:?}")));
        outcome.map_err(|cause| io::Error::other(format!("cannot look up {name}: {cause}")))
    }

    /// Starts one unless one is running. It has a thread of its own, since it outlives its caller and that one's runtime.
    fn start_lookup(&self, name: &str) -> io::Result<watch::Receiver<Host>> {
        let mut hosts = self.hosts.lock().unwrap_or_else(PoisonError::into_inner);
        if hosts.len() >= MAX_HOSTS {
            hosts.clear();
        }
        let host = hosts.entry(name.to_owned()).or_default();
        if host.send_if_modified(|host| !std::mem::replace(&mut host.is_being_looked_up, true)) {
            let lookup = self.lookup.clone();
            let name = name.to_owned();
            let answered = host.clone();
            let started = std::thread::Builder::new().name("dns".into()).spawn(move || {
                let started_at = Instant::now();
                let outcome = lookup(&name).map_err(|error| error.to_string());
                answered.send_modify(|host| host.finish_lookup(outcome, started_at.elapsed()));
            });
            started.inspect_err(|_| host.send_modify(|host| host.is_being_looked_up = false))?;
        }
        Ok(host.subscribe())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_lookup_that_hangs_leaves_the_last_addresses_in_use_until_it_answers() {
        let (answer, answers) = mpsc::sync_channel::<io::Result<Vec<IpAddr>>>(0);
        let answers = Mutex::new(answers);
        let resolver = Resolver::new(move |_| answers.lock().unwrap().recv().map_err(io::Error::other)?);
        let answer_with = async |outcome| {
            let mut host = resolver.start_lookup("broker").unwrap();
            answer.send(outcome).unwrap();
            host.wait_for(|host| !host.is_being_looked_up).await.unwrap();
        };
        for last_byte in [1, 2] {
            let addresses = vec![IpAddr::from([127, 0, 0, last_byte])];
            answer_with(Ok(addresses.clone())).await;
            assert_eq!(resolver.resolve("broker").await.unwrap(), addresses);
        }
    }

    #[test]
    fn a_host_loses_its_addresses_to_a_quick_failure_and_not_to_a_slow_one() {
        let found = Ok(vec![IpAddr::from([127, 0, 0, 1])]);
        let failed = Err("failed".to_owned());
        let mut host = Host::default();
        host.finish_lookup(found.clone(), Duration::ZERO);
        host.finish_lookup(failed.clone(), Duration::from_secs(5));
        assert_eq!(host.outcome, Some(found));
        host.finish_lookup(failed.clone(), Duration::ZERO);
        assert_eq!(host.outcome, Some(failed));
    }

    #[tokio::test]
    async fn a_first_lookup_may_take_longer_than_connecting_may() {
        let addresses = [IpAddr::from([127, 0, 0, 1])];
        let resolver = Resolver::new(move |_| {
            std::thread::sleep(Duration::from_secs(5));
            Ok(addresses.into())
        });
        assert_eq!(resolver.resolve("broker").await.unwrap(), addresses);
    }

    #[tokio::test]
    async fn a_failed_lookup_names_the_host() {
        let resolver = Resolver::new(|_| Err(io::Error::other("no such name")));
        assert_eq!(
            resolver.resolve("broker").await.unwrap_err().to_string(),
            "cannot look up broker: no such name"
        );
    }
}
