# Three workers that OpenTofu makes. Copy examples/opentofu to /etc/noderoll on the coordinator first.
apiVersion: noderoll/v1
kind: NodeDriver
metadata: {name: opentofu}
spec:
  program: /etc/noderoll/opentofu/driver
---
apiVersion: noderoll/v1
kind: NodeTemplate
metadata: {name: debian}
spec:
  driver: opentofu
  parameters:
    module: libvirt
    # With cloud-init, the agent and the distribution's programs installed.
    image: /var/lib/libvirt/images/node.qcow2
    memory_mib: 8192
---
apiVersion: noderoll/v1
kind: NodePool
metadata: {name: vms}
spec:
  template: debian
  count: 3
  autoReplace: {after: 10m}
