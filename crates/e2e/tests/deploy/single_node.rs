//! A real Kubernetes cluster of one node, in namespaces of its own. `single-node.sh` has its parts.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anabranch_testkit::in_repository;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::tools::*;

/// Debian's containerd, runc and network plugins.
const RUNTIME: &str = "target/tools/containerd/usr";
const CONSUME: &str = "anabranch consume --topic orders --group billing --from-beginning --max-messages 1";

fn programs() -> PathBuf {
    let version = std::env::var("KUBERNETES_VERSION").expect("`make test-deploy` sets KUBERNETES_VERSION");
    in_repository(&format!("target/tools/kubernetes-{version}/bin"))
}

/// `kubectl` or `helm` with these arguments, and with no cluster to talk to.
pub(crate) fn offline(line: &str) -> Command {
    let mut tool = command(&format!("{}/{line}", programs().display()));
    tool.env("KUBECONFIG", "/dev/null");
    tool
}

/// A user's own kustomization, as `docs/start/kubernetes.md` has it.
pub(crate) fn kustomize(namespace: &str, resource: &str, components: &[&str], patches: Value) -> String {
    // Kustomize takes only relative paths, so this is a known way from `deploy`.
    let dir = TempDir::new_in(in_repository("target")).unwrap();
    let path = |name: &str| format!("../../deploy/kubernetes/{name}");
    let kustomization = json!({
        "namespace": namespace,
        "resources": [path(resource)],
        "components": Vec::from_iter(components.iter().map(|name| path(&format!("components/{name}")))),
        "images": [{ "name": "anabranch", "newName": "anabranch-test", "newTag": "prebuilt" }],
        "patches": patches,
    });
    fs::write(dir.path().join("kustomization.yaml"), kustomization.to_string()).unwrap();
    offline("kubectl kustomize").arg(dir.path()).run()
}

pub(crate) struct SingleNode {
    script: Child,
    dir: TempDir,
}

impl SingleNode {
    pub(crate) fn start() -> Self {
        let dir = TempDir::new().unwrap();
        command(&format!("docker save {} {} --output", *IMAGE, *PAUSE_IMAGE))
            .arg(dir.path().join("images.tar"))
            .run();
        let runtime = in_repository(RUNTIME);
        let own = [programs(), runtime.join("bin"), runtime.join("sbin")];
        let inherited = std::env::var_os("PATH").unwrap();
        let path = std::env::join_paths(own.into_iter().chain(std::env::split_paths(&inherited))).unwrap();
        let mut script = command("unshare --net --mount --pid --fork --mount-proc --kill-child bash")
            .args([in_repository("crates/e2e/tests/deploy/single-node.sh"), runtime.join("lib/cni")])
            .env("PATH", path)
            .env("KUBECACHEDIR", dir.path().join("cache"))
            .current_dir(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(script.stdout.take().unwrap()).lines().next();
        let node = Self { script, dir };
        assert_eq!(line.map(Result::unwrap).as_deref(), Some("ready"), "Kubernetes did not start");
        node
    }

    /// A directory that a test may put its own files in.
    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A command in the node's network.
    pub(crate) fn inside(&self, line: &str) -> Command {
        let mut inside = command(&format!("nsenter --net=/proc/{}/ns/net {line}", self.script.id()));
        inside.env("KUBECONFIG", self.dir().join("config")).env("KUBECACHEDIR", self.dir().join("cache"));
        inside
    }

    pub(crate) fn namespace(&self, name: &'static str) -> Namespace<'_> {
        Namespace { node: self, name }
    }
}

impl Drop for SingleNode {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let report =
                |line| self.namespace("default").kubectl(line).attempt("").unwrap_or_else(|error| error);
            eprintln!("{}{}", report("get pods -A"), report("get events -A --field-selector type=Warning"));
            let logs =
                command("sh -c").arg("tail --lines 8 log/pods/*/*/*.log").current_dir(self.dir()).attempt("");
            eprintln!("{}", logs.unwrap_or_else(|error| error));
        }
        // That closes its input first.
        let _ = self.script.wait();
    }
}

/// What a test needs to know of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pod {
    pub(crate) uid: String,
    pub(crate) is_ready: bool,
    restarts: i64,
}

/// The place of one Anabranch cluster.
pub(crate) struct Namespace<'a> {
    pub(crate) node: &'a SingleNode,
    pub(crate) name: &'static str,
}

impl Namespace<'_> {
    pub(crate) fn kubectl(&self, arguments: &str) -> Command {
        self.node.inside(&format!("{}/kubectl -n {} {arguments}", programs().display(), self.name))
    }

    pub(crate) fn helm(&self, arguments: &str) -> Command {
        self.node.inside(&format!("{}/helm -n {} {arguments}", programs().display(), self.name))
    }

    /// A pod that would break the namespace's security profile is a warning here, and so fails.
    pub(crate) fn apply(&self, manifests: &str) {
        self.kubectl("apply --validate=strict --warnings-as-errors -f -").feed(manifests);
    }

    pub(crate) fn list(&self, kinds: &str) -> Vec<Value> {
        let list = self.kubectl(&format!("get {kinds} -o json")).run();
        serde_json::from_str::<Value>(&list).unwrap()["items"].as_array().unwrap().clone()
    }

    /// By name.
    pub(crate) fn pods(&self) -> BTreeMap<String, Pod> {
        let describe = |pod: &Value| {
            let container = &pod["status"]["containerStatuses"][0];
            let described = Pod {
                uid: pod["metadata"]["uid"].to_string(),
                is_ready: container["ready"] == true && pod["metadata"]["deletionTimestamp"].is_null(),
                restarts: container["restartCount"].as_i64().unwrap_or(0),
            };
            (pod["metadata"]["name"].as_str().unwrap().to_owned(), described)
        };
        self.list("pods").iter().map(describe).collect()
    }

    /// Waits until there are this many pods, all ready, and checks that none has crashed.
    pub(crate) async fn ready(&self, count: usize) {
        let all_ready =
            |pods: &BTreeMap<_, Pod>| pods.len() == count && pods.values().all(|pod| pod.is_ready);
        let pods =
            until(&format!("{count} ready pods in {}", self.name), async || self.pods(), all_ready).await;
        assert!(pods.values().all(|pod| pod.restarts == 0), "{pods:?}");
    }

    /// Whether every pod of the StatefulSets is of their latest spec, and available.
    pub(crate) fn is_rolled_out(&self) -> bool {
        self.list("statefulsets").iter().all(|set| {
            let status = &set["status"];
            status["observedGeneration"] == set["metadata"]["generation"]
                && ["updatedReplicas", "availableReplicas"]
                    .iter()
                    .all(|count| status[count] == set["spec"]["replicas"])
        })
    }

    /// A line of the CLI, in the first broker's pod.
    pub(crate) fn exec(&self, line: &str) -> Command {
        self.kubectl(&format!("exec --stdin anabranch-broker-0 -- {line}"))
    }

    /// Passes a record through the cluster, with a CLI that is given no address.
    pub(crate) fn passes_a_record(&self) {
        self.exec("anabranch cluster wait --timeout-ms 60000").run();
        self.exec("anabranch produce --topic orders").feed("apples\n");
        assert_eq!(self.exec(CONSUME).run(), "apples\n");
    }

    pub(crate) fn address_of(&self, service: &str) -> String {
        self.kubectl(&format!("get service {service} -o jsonpath={{.spec.clusterIP}}")).run()
    }

    /// Waits until a page of the console has this text, in its headers or its body.
    pub(crate) async fn console_shows(&self, path: &str, text: &str) {
        let curl =
            format!("curl --noproxy * -si -m 10 http://{}:9080{path}", self.address_of("anabranch-console"));
        let page = async || self.node.inside(&curl).attempt("").unwrap_or_else(|error| error);
        until("the console", page, |page| page.contains(text)).await;
    }

    /// `origin` is the scheme and the name by which the registry is called.
    pub(crate) async fn registers_a_schema(&self, origin: &str, flags: &str) {
        let flags = format!("--connect-to ::{}: {flags}", self.address_of("anabranch-registry"));
        let curl = register_with_curl(&format!("{origin}:8081"), &flags);
        let answer = async || self.node.inside(&curl).attempt("").unwrap_or_else(|error| error);
        until("the registry", answer, |answer| answer.contains(r#""id":1"#)).await;
    }

    /// Makes the Secrets as `docs/operate/security.md` says, and returns their folder.
    pub(crate) fn make_secrets(&self) -> PathBuf {
        let dir = self.node.dir().join("secrets");
        let brokers = format!("*.anabranch-broker.{}.svc", self.name);
        command("deploy/make-secrets.sh").arg(&dir).arg(brokers).run();
        for folder in fs::read_dir(&dir).unwrap().flatten().filter(|entry| entry.path().is_dir()) {
            self.kubectl("create secret generic")
                .arg(folder.file_name())
                .arg("--from-file")
                .arg(folder.path())
                .run();
        }
        dir
    }

    /// Stops the pods, which frees the node's CPU for the next cluster.
    pub(crate) fn remove(self) {
        self.kubectl("delete statefulsets,deployments --all").run();
        self.kubectl("delete pods --all --grace-period 1").run();
    }
}
