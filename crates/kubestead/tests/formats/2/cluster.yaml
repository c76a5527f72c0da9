apiVersion: kubestead.dev/v1
kind: Cluster
metadata: {name: fixture}
spec:
  version: 1.34.3
  artifacts: {source: packages}
  provider: {local: {offline: true}}
  pools: [{name: w}]
  network: {encryption: wireguard}
