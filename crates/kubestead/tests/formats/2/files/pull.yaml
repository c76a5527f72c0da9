apiVersion: kubestead.dev/v1
kind: Cluster
metadata:
  name: demo
spec:
  version: 1.34.3
  protected: true
  provider:
    pull:
      delete: [Node/web-b, Addon/db]
  network:
    domain: shop.internal
  backup:
    thin: false
  controlPlane:
    hosts: [{name: a, address: 192.0.2.1}]
    apiServer:
      flags:
        service-account-issuer:
          - https://one.example.test
          - https://two.example.test
