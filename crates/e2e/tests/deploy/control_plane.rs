//! etcd, kube-apiserver and kube-controller-manager, on loopback.

use std::fs;
use std::process::Command;

use anabranch_testkit::{Port, Process, in_repository};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::tools::*;

const BIN: &str = "target/tools/kubernetes/bin";
const CONTROLLERS: &str = "statefulset,deployment,replicaset,serviceaccount,disruption";

pub(crate) struct ControlPlane {
    processes: Vec<Process>,
    ports: [Port; 3],
    dir: TempDir,
}

impl ControlPlane {
    pub(crate) async fn start() -> Self {
        // Kustomize takes only relative paths, so this is a known way from `deploy`.
        let dir = TempDir::new_in(in_repository("target")).unwrap();
        let ports = [(); 3].map(|()| Port::free());
        let token = uuid::Uuid::new_v4().to_string();
        let [etcd, peer, api] = ports.each_ref().map(Port::to_string);
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": {
                "server": format!("https://{api}"), "certificate-authority": "certs/apiserver.crt" } }],
            "users": [{ "name": "test", "user": { "token": token } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        fs::write(dir.path().join("config"), config.to_string()).unwrap();
        fs::write(dir.path().join("tokens"), format!("{token},test,test,system:masters\n")).unwrap();
        command("openssl genrsa -out").arg(dir.path().join("key")).run();

        let mut plane = Self { processes: Vec::new(), ports, dir };
        plane.spawn(
            "etcd",
            &format!(
                "--listen-client-urls http://{etcd} --advertise-client-urls http://{etcd} \
                 --listen-peer-urls http://{peer}"
            ),
        );
        plane.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers http://{etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {} \
                 --endpoint-reconciler-type none --cert-dir certs --token-auth-file tokens --authorization-mode RBAC \
                 --service-account-issuer test --service-account-key-file key --service-account-signing-key-file key \
                 --service-cluster-ip-range 10.96.0.0/24",
                plane.ports[2].number()
            ),
        );
        until(
            "the API server",
            async || plane.kubectl("get --raw /readyz").attempt("").err(),
            Option::is_none,
        )
        .await;
        let flags =
            format!("--kubeconfig config --secure-port 0 --leader-elect=false --controllers {CONTROLLERS}");
        plane.spawn("kube-controller-manager", &flags);
        plane
    }

    fn spawn(&mut self, program: &str, flags: &str) {
        let mut command = command(&format!("{BIN}/{program} {flags}"));
        let log = self.dir.path().join(format!("{program}.log"));
        self.processes.push(Process::spawn(command.current_dir(&self.dir), &log));
    }

    pub(crate) fn kubectl(&self, arguments: &str) -> Command {
        let mut kubectl = command(&format!("{BIN}/kubectl {arguments}"));
        kubectl
            .env("KUBECONFIG", self.dir.path().join("config"))
            .env("KUBECACHEDIR", self.dir.path().join("cache"));
        kubectl
    }

    pub(crate) fn list(&self, namespace: &str, kinds: &str) -> Vec<Value> {
        let list = self.kubectl(&format!("-n {namespace} get {kinds} -o json")).run();
        serde_json::from_str::<Value>(&list).unwrap()["items"].as_array().unwrap().clone()
    }

    /// A user's own kustomization, as `docs/start/kubernetes.md` has it. Each overlay gets a namespace of its name.
    pub(crate) fn render(&self, overlay: &str, components: &[&str]) -> String {
        let dir = self.dir.path().join(overlay);
        let (name, tag) = IMAGE.split_once(':').unwrap();
        let path = |kind, name| format!("../../../deploy/kubernetes/{kind}/{name}");
        let kustomization = json!({
            "namespace": overlay,
            "resources": [path("overlays", overlay)],
            "components": Vec::from_iter(components.iter().map(|name| path("components", name))),
            "images": [{ "name": "anabranch", "newName": name, "newTag": tag }],
        });
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("kustomization.yaml"), kustomization.to_string()).unwrap();
        self.kubectl("kustomize").arg(dir).run()
    }

    /// A pod that would break the namespace's security profile is a warning here, and so fails.
    pub(crate) fn apply(&self, overlay: &str) {
        self.kubectl("apply --validate=strict --warnings-as-errors -f -").feed(&self.render(overlay, &[]));
    }
}
