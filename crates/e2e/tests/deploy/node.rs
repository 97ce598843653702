//! Stands in for a kubelet and the cluster's DNS. It runs one namespace's pods as containers, from their own commands,
//! variables, users, limits and volumes, and reports their probes to the control plane.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::control_plane::ControlPlane;
use crate::demo::Log;
use crate::tools::*;

/// What the external overlay's load balancers are taken to be named under.
pub(crate) const EXTERNAL_DOMAIN: &str = "anabranch.example";
/// Reserved for tests of networks, so it is nobody's.
const SUBNET: &str = "198.18.0";

pub(crate) struct Node<'a> {
    plane: &'a ControlPlane,
    namespace: &'static str,
    /// Of the network, and the start of those of containers and volumes.
    pub(crate) name: String,
    /// A folder here stands for the Secret of its name.
    pub(crate) secrets: TempDir,
    /// By uid.
    running: BTreeMap<String, Pod>,
    /// Every pod that has been started, in order.
    pub(crate) history: Vec<Pod>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pod {
    pub(crate) name: String,
    pub(crate) address: String,
    container: String,
    ready: bool,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl<'a> Node<'a> {
    pub(crate) fn new(plane: &'a ControlPlane, namespace: &'static str) -> Self {
        let name = unique_name();
        command(&format!("docker network create --subnet {SUBNET}.0/24 --ip-range {SUBNET}.128/25 --gateway {SUBNET}.1 {name}")).run();
        let secrets = TempDir::new().unwrap();
        Self { plane, namespace, name, secrets, running: BTreeMap::new(), history: Vec::new() }
    }

    /// Stops the pods that were deleted, starts the new ones, and probes them. Returns whether each one is ready.
    pub(crate) fn sync(&mut self) -> BTreeMap<String, bool> {
        let objects = self.plane.list(self.namespace, "pods,services,configmaps");
        let pods: BTreeMap<_, _> = objects
            .iter()
            .filter(|one| one["kind"] == "Pod")
            .map(|pod| (text(&pod["metadata"]["uid"]), pod))
            .collect();
        for (_, pod) in self.running.extract_if(.., |uid, _| !pods.contains_key(uid.as_str())) {
            command("docker stop --time 60").arg(&pod.container).run();
            assert_eq!(
                command("docker wait").arg(&pod.container).run(),
                "0\n",
                "{} did not stop cleanly",
                pod.name
            );
        }
        for (uid, pod) in pods {
            if !self.running.contains_key(uid) {
                let started = self.start(pod, &objects);
                self.history.push(started.clone());
                self.running.insert(uid.to_owned(), started);
            }
            let state = self.running.get_mut(uid).unwrap();
            let container = &pod["spec"]["containers"][0];
            let ready =
                ["livenessProbe", "readinessProbe"].iter().all(|kind| probe(&state.address, container, kind));
            if std::mem::replace(&mut state.ready, ready) != ready {
                let now = command("date -u +%Y-%m-%dT%H:%M:%SZ").run();
                let status = if ready { "True" } else { "False" };
                let condition =
                    json!({ "type": "Ready", "status": status, "lastTransitionTime": now.trim() });
                let patch = json!({ "status": { "phase": "Running", "conditions": [condition] } });
                let line = format!("-n {} patch pod {} --subresource status -p", self.namespace, state.name);
                // It fails if the pod has just been deleted, which the next round sees.
                if self.plane.kubectl(&line).arg(patch.to_string()).attempt("").is_err() {
                    state.ready = !ready;
                }
            }
        }
        self.running.values().map(|pod| (pod.name.clone(), pod.ready)).collect()
    }

    /// The lowest that is free and that this pod has not had, so it is often one that another pod had.
    fn address_for(&self, name: &str) -> String {
        let taken = || self.running.values().chain(self.history.iter().filter(|pod| pod.name == name));
        let mut addresses = (2..128).map(|host| format!("{SUBNET}.{host}"));
        addresses.find(|address| taken().all(|pod| pod.address != *address)).unwrap()
    }

    fn start(&self, pod: &Value, objects: &[Value]) -> Pod {
        let name = text(&pod["metadata"]["name"]);
        let spec = &pod["spec"];
        let address = self.address_for(name);
        let container = format!("{}-{name}-{}", self.name, self.history.len());
        let main = &spec["containers"][0];
        let user = &spec["securityContext"];
        let mut run = command(&format!(
            "docker run --detach --no-healthcheck --name {container} --hostname {name} --network {} --ip {address} \
             --user {}:{} --read-only={} --cap-drop {} --memory {}",
            self.name,
            user["runAsUser"],
            user["runAsGroup"],
            main["securityContext"]["readOnlyRootFilesystem"],
            text(&main["securityContext"]["capabilities"]["drop"][0]),
            text(&main["resources"]["limits"]["memory"]).trim_end_matches('i'),
        ));
        run.args(self.dns_names(pod, objects).iter().map(|name| format!("--network-alias={name}")));
        for mount in items(&main["volumeMounts"]) {
            let volume = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
            let source = match volume["secret"]["secretName"].as_str() {
                Some(secret) => self.secrets.path().join(secret).display().to_string(),
                None => format!("{}-{}", self.name, text(&volume["persistentVolumeClaim"]["claimName"])),
            };
            run.arg(format!("--volume={source}:{}", text(&mount["mountPath"])));
        }
        let variables = variables(pod, &address, objects);
        run.args(variables.iter().map(|(name, value)| format!("--env={name}={value}")));
        let expand = |word: &Value| {
            let put =
                |word: String, (name, value): (&&str, &&str)| word.replace(&format!("$({name})"), value);
            variables.iter().fold(text(word).to_owned(), put)
        };
        let mut program = items(&main["command"]).map(expand);
        run.args(program.next().map(|first| format!("--entrypoint={first}")));
        run.arg(text(&main["image"])).args(program).args(items(&main["args"]).map(expand)).run();
        Pod { name: name.to_owned(), address, container, ready: false }
    }

    /// Names are given only at the start, so a headless service that waits for readiness gives none.
    fn dns_names(&self, pod: &Value, objects: &[Value]) -> Vec<String> {
        let mut names = Vec::new();
        for service in objects.iter().filter(|one| one["kind"] == "Service") {
            let name = text(&service["metadata"]["name"]);
            let spec = &service["spec"];
            let selects = spec["selector"]
                .as_object()
                .unwrap()
                .iter()
                .all(|(key, value)| pod["metadata"]["labels"][key] == *value);
            if !selects || spec["clusterIP"] == "None" && spec["publishNotReadyAddresses"] != true {
                continue;
            }
            let own = (pod["spec"]["subdomain"] == name)
                .then(|| format!("{}.{name}", text(&pod["spec"]["hostname"])));
            for name in own.into_iter().chain([name.to_owned()]) {
                names.extend([format!("{name}.{}.svc", self.namespace), name]);
            }
            names.extend((spec["type"] == "LoadBalancer").then(|| format!("{name}.{EXTERNAL_DOMAIN}")));
        }
        names
    }

    /// As `kubectl exec`, in the first pod whose name starts with `pod`.
    pub(crate) fn exec(&self, pod: &str, line: &str) -> Command {
        let pod = self.running.values().find(|one| one.name.starts_with(pod)).unwrap();
        command(&format!("docker exec --interactive {} {line}", pod.container))
    }

    /// Of the demo's pods, past and present.
    pub(crate) fn log(&self) -> Log {
        let demo = self.history.iter().filter(|pod| !pod.name.starts_with("anabranch-"));
        Log(demo.map(|pod| command("docker logs --timestamps").arg(&pod.container).run()).collect())
    }

    /// Nothing here restarts a container, so none may have ended by itself.
    pub(crate) fn assert_none_crashed(&self) {
        let running = command(&format!("docker ps -q -f network={}", self.name)).run();
        assert_eq!(running.lines().count(), self.running.len());
    }
}

fn variables<'a>(pod: &'a Value, address: &'a str, objects: &'a [Value]) -> BTreeMap<&'a str, &'a str> {
    let main = &pod["spec"]["containers"][0];
    let mut variables = BTreeMap::new();
    for source in items(&main["envFrom"]) {
        let is_named = |one: &&Value| {
            one["kind"] == "ConfigMap" && one["metadata"]["name"] == source["configMapRef"]["name"]
        };
        let data = objects.iter().find(is_named).unwrap()["data"].as_object().unwrap();
        variables.extend(data.iter().map(|(name, value)| (name.as_str(), text(value))));
    }
    for variable in items(&main["env"]) {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            None => text(&variable["value"]),
            Some("status.podIP") => address,
            Some(path) => text(path.split('.').fold(pod, |value, field| &value[field])),
        };
        variables.insert(text(&variable["name"]), value);
    }
    variables
}

/// A container without that kind of probe passes it.
fn probe(address: &str, container: &Value, kind: &str) -> bool {
    let Some(get) = container.get(kind).map(|probe| &probe["httpGet"]) else { return true };
    let port = &items(&container["ports"]).find(|port| port["name"] == get["port"]).unwrap()["containerPort"];
    let address: SocketAddr = format!("{address}:{port}").parse().unwrap();
    let time_limit = Duration::from_secs(container[kind]["timeoutSeconds"].as_u64().unwrap());
    let answer = TcpStream::connect_timeout(&address, time_limit).and_then(|mut socket| {
        socket.set_read_timeout(Some(time_limit))?;
        write!(socket, "GET {} HTTP/1.0\r\n\r\n", text(&get["path"]))?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer).map(|_| answer)
    });
    answer.is_ok_and(|answer| answer.split(' ').nth(1) == Some("200"))
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        let filter = format!("name={}", self.name);
        explain_failure(&filter);
        for (list, remove) in [("ps -a", "rm -f"), ("volume ls", "volume rm"), ("network ls", "network rm")] {
            let found = command(&format!("docker {list} -q -f {filter}")).attempt("").unwrap_or_default();
            let _ = command(&format!("docker {remove} {found}")).attempt("");
        }
    }
}
