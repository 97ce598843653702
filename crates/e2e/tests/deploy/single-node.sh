#!/usr/bin/env bash
# A Kubernetes cluster of one node: the control plane, a kubelet on containerd, kube-proxy and CoreDNS.
# single_node.rs runs it as root, in network, mount and PID namespaces of its own, and in a directory that has images.tar.
# It prints a line once it takes pods, and stops when its standard input ends.
set -euo pipefail
((BASHPID == 1)) || { echo "this script covers /run and /var/lib, so it runs only in namespaces of its own" >&2; exit 2; }
cni_plugins=$1
# All three are reserved for tests of networks, so they are nobody's.
node=198.18.0.1 pods=198.18.1.0/24 services=198.19.0.0/24
export KUBECONFIG=$PWD/config

start() { "$@" >"$1.log" 2>&1 </dev/null & }

retry() {
    for _ in {1..600}; do
        "$@" >retry.log 2>&1 && return
        sleep 0.2
    done
    tail --lines 5 ./*.log >&2
    return 1
}

isolate() {
    mkdir lib log cni volumes
    mount --bind lib /var/lib
    mount --bind log /var/log
    mount --types tmpfs none /run
    mount --make-rshared /
    # The kubelet wants these, and no namespace covers them. It is shown files instead, so the machine's stay as they are.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp --tmpdir=/run)
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
    ip link set lo up
    ip address add $node/32 dev lo
    ip route add $services dev lo src $node
}

start_control_plane() {
    token=$(openssl rand -hex 16)
    echo "$token,test,test,system:masters" >tokens
    openssl genrsa -out key 2>/dev/null
    cat >config <<EOT
{ "apiVersion": "v1", "kind": "Config", "current-context": "test",
  "clusters": [{ "name": "test", "cluster": { "server": "https://$node:6443", "certificate-authority": "certs/apiserver.crt" } }],
  "users": [{ "name": "test", "user": { "token": "$token" } }],
  "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }] }
EOT
    chmod 600 config
    start etcd --unsafe-no-fsync
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $node --cert-dir certs \
        --token-auth-file tokens --authorization-mode RBAC --service-account-issuer test --service-account-key-file key \
        --service-account-signing-key-file key --service-cluster-ip-range $services --kubelet-preferred-address-types InternalIP
    retry kubectl get --raw /readyz
    start kube-controller-manager --kubeconfig config --secure-port 0 --leader-elect=false \
        --root-ca-file certs/apiserver.crt --flex-volume-plugin-dir /run/plugins
    start kube-scheduler --kubeconfig config --secure-port 0 --leader-elect=false
}

start_containerd() {
    cat >containerd.toml <<EOT
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "anabranch-test:pause"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$cni_plugins", conf_dir = "$PWD/cni" }
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
EOT
    cat >cni/pods.conf <<EOT
{ "cniVersion": "1.0.0", "name": "pods", "type": "ptp",
  "ipam": { "type": "host-local", "subnet": "$pods", "routes": [{ "dst": "198.18.0.0/15" }] } }
EOT
    start containerd --config containerd.toml
    retry ctr --namespace k8s.io images import images.tar
}

start_node() {
    cat >kubelet.json <<EOT
{ "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
  "clusterDNS": ["$node"], "clusterDomain": "cluster.local", "resolvConf": "", "volumePluginDir": "/run/plugins",
  "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "protectKernelDefaults": true, "oomScoreAdj": 0, "failSwapOn": false,
  "imageGCHighThresholdPercent": 100, "evictionHard": { "nodefs.available": "100Mi" },
  "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
  "authorization": { "mode": "AlwaysAllow" } }
EOT
    start kubelet --config kubelet.json --kubeconfig config --hostname-override node --node-ip $node \
        --node-labels topology.kubernetes.io/zone=zone-a
    kubelet=$!
    disown
    start kube-proxy --kubeconfig config --hostname-override node --oom-score-adj 0 --conntrack-max-per-core 0 \
        --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
    touch hosts
    cat >Corefile <<EOT
cluster.local {
    bind $node
    kubernetes {
        kubeconfig config test
    }
}
. {
    bind $node
    hosts hosts {
        reload 1s
    }
}
EOT
    start coredns
}

add_volumes() {
    for number in {1..30}; do
        mkdir "volumes/$number"
        cat <<EOT
{ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": "volume-$number" },
  "spec": { "capacity": { "storage": "200Gi" }, "accessModes": ["ReadWriteOnce"], "local": { "path": "$PWD/volumes/$number" },
    "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [
      { "key": "kubernetes.io/hostname", "operator": "Exists" }] }] } } } }
EOT
    done | kubectl create --filename - >/dev/null
}

isolate
start_containerd
start_control_plane
start_node
add_volumes
retry kubectl wait --for condition=Ready node/node
echo ready
cat >/dev/null

# The processes would end with this one, but their control groups would stay.
kill -KILL "$kubelet"
ctr --namespace k8s.io tasks list --quiet | xargs --no-run-if-empty ctr --namespace k8s.io tasks delete --force 2>/dev/null
