# Upgrades a kubeadm cluster from 1.33 to 1.34: the servers one at a time, then the workers.
# The hooks, from hooks/, are for hosts that have Kubernetes' own Debian packages.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: upgrade-kubeadm}
spec:
  kubernetesVersion: v1.34.3
  # Options for `kubeadm upgrade`, such as --patches=DIR.
  env: {KUBEADM_OPTIONS: ""}
  prepare:
    - {hook: download-kubeadm, rerunnable: true}
  steps:
    - {hook: upgrade-kubeadm, rerunnable: true}
