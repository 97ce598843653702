//! The cluster that `anabranch dev` runs, started in this process on a runtime of its own.

use anabranch_gateway::admission::Limits;
use anabranch_node::{Access, Listener, LocalCluster, Services};
use anabranch_testkit::wire::requests::{Topic, one_topic};
use anabranch_testkit::{Backend, Port, Wire};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub(crate) type Target = anabranch_testkit::Target<InProcess>;

/// One broker, a connection to it, and a new topic.
pub(crate) async fn start(partitions: i32, configs: &[(&str, &str)]) -> (Target, Wire, Topic) {
    one_topic(partitions, configs).await
}

#[derive(Debug)]
pub(crate) struct InProcess {
    /// Absent while the cluster is stopped.
    running: Option<(Runtime, Services)>,
    ports: Vec<Port>,
    dir: TempDir,
}

impl Backend for InProcess {
    async fn start(brokers: u32) -> Self {
        let ports = (0..brokers).map(|_| Port::free()).collect();
        let mut cluster = Self { running: None, ports, dir: TempDir::new().unwrap() };
        cluster.restart().await;
        cluster
    }

    fn broker_address(&self, id: u32) -> String {
        self.ports[id as usize - 1].to_string()
    }
}

impl InProcess {
    /// Stops every service, and starts them again on the same data and client ports.
    pub(crate) async fn restart(&mut self) {
        self.stop();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let services = off_the_test_runtime(|| runtime.block_on(self.start_services()));
        self.running = Some((runtime, services));
    }

    async fn start_services(&self) -> Services {
        let mut listeners = Vec::new();
        for address in self.ports.iter().map(Port::to_string) {
            let sockets = vec![anabranch_server::bind(&address, "port").await.unwrap()];
            listeners.push(vec![Listener {
                name: "default".into(),
                advertised: address,
                sockets,
                skips_tls: false,
                published: None,
            }]);
        }
        let access = Access {
            tls: None,
            authentication: None,
            oidc: None,
            follows_own_flag: true,
            limits: Limits::DEFAULT,
        };
        let mut services = Services::default();
        let cluster = LocalCluster { dir: self.dir.path(), listeners, access, min_free_bytes: 0 };
        cluster.start(&mut services).await.unwrap();
        services
    }

    fn stop(&mut self) {
        if let Some((runtime, mut services)) = self.running.take() {
            let stopped = off_the_test_runtime(move || runtime.block_on(services.stop()));
            assert!(stopped.is_ok() || std::thread::panicking(), "the cluster failed: {stopped:?}");
        }
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        self.stop();
    }
}

/// One runtime cannot be entered, or dropped, on a thread of another.
fn off_the_test_runtime<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}
