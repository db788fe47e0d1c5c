# Brings each worker's Debian packages up to date, and reboots it if they ask for that. The hooks are in hooks/.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: patch}
spec:
  nodes: {selector: "!node-role.kubernetes.io/control-plane"}
  needed: {hook: has-updates}
  prepare:
    - {hook: download-packages, rerunnable: true}
  steps:
    - {hook: upgrade-packages, rerunnable: true}
    - reboot: IfRequired
