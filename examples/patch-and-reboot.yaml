# Brings each worker's packages up to date, and reboots it if they ask for that.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: patch}
spec:
  nodes: {selector: "!node-role.kubernetes.io/control-plane"}
  steps:
    - packages: {}
    - reboot: IfRequired
