#!/bin/sh
# One node from the same binaries, started by hand with every shortcut. It runs on a host that was prepared for kubeadm.
# `keys` comes before the clock starts, and `start` returns once the API is ready and all else has been started.
set -eu
bin=/share/$2 address=$3
mkdir -p /root/floor
cd /root/floor
export KUBECONFIG="$PWD/admin.conf"

leaf() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout "$1.key" -out "$1.crt" -subj "$2" \
    -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:127.0.0.1,IP:10.96.0.1,IP:$address"
}

run() {
  name=$1
  shift
  systemd-run --quiet --no-block --same-dir --unit="floor-$name" -p Restart=always "$@"
}

if [ "$1" = keys ]; then
  systemctl stop containerd
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout ca.key -out ca.crt -subj /CN=floor
  leaf server /CN=server
  leaf admin /O=system:masters/CN=admin
  kubectl config set-cluster floor --server=https://127.0.0.1:6443 --certificate-authority=ca.crt --embed-certs
  kubectl config set-credentials admin --client-certificate=admin.crt --client-key=admin.key --embed-certs
  kubectl config set-context floor --cluster=floor --user=admin
  kubectl config use-context floor
  driver=cgroupfs
  [ ! -e /sys/fs/cgroup/cgroup.controllers ] || driver=systemd
  cat >kubelet.json <<END
{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "$driver", "failSwapOn": false,
 "oomScoreAdj": 0, "maxOpenFiles": $(prlimit --nofile --noheadings --output=HARD), "clusterDNS": ["$address"], "clusterDomain": "cluster.local",
 "tlsCertFile": "server.crt", "tlsPrivateKeyFile": "server.key", "imageGCHighThresholdPercent": 100,
 "evictionHard": {"nodefs.available": "256Mi", "imagefs.available": "256Mi"}}
END
  printf 'cluster.local {\n bind %s\n kubernetes {\n  kubeconfig %s floor\n }\n}\n' "$address" "$KUBECONFIG" >Corefile
  exit
fi

systemctl start --no-block containerd
run etcd etcd --data-dir=etcd --heartbeat-interval=10 --election-timeout=50
serving="--tls-cert-file=server.crt --tls-private-key-file=server.key"
# shellcheck disable=SC2086
{
  run api "$bin/kube-apiserver" $serving --etcd-servers=http://127.0.0.1:2379 --client-ca-file=ca.crt --authorization-mode=Node,RBAC \
    --service-cluster-ip-range=10.96.0.0/12 --advertise-address="$address" --service-account-issuer=https://floor \
    --service-account-key-file=server.crt --service-account-signing-key-file=server.key
  deadline=$(($(date +%s) + 60))
  until curl -fs --cacert ca.crt --cert admin.crt --key admin.key --noproxy '*' https://127.0.0.1:6443/readyz; do
    [ "$(date +%s)" -lt "$deadline" ] || { journalctl --unit=floor-api --lines=20 >&2 && exit 1; }
    sleep 0.1
  done
  run kubelet "$bin/kubelet" --kubeconfig=admin.conf --config=kubelet.json
  run controllers "$bin/kube-controller-manager" $serving --kubeconfig=admin.conf --leader-elect=false --kube-api-qps=100 \
    --kube-api-burst=200 --root-ca-file=ca.crt --service-account-private-key-file=server.key
  run scheduler "$bin/kube-scheduler" $serving --kubeconfig=admin.conf --leader-elect=false
}
run dns "$bin/coredns" -conf Corefile
run proxy "$bin/kube-proxy" --kubeconfig=admin.conf --proxy-mode=nftables --oom-score-adj=0 --conntrack-max-per-core=0 \
  --bind-address="$address"
