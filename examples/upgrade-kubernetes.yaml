# Upgrades kubeadm, k3s or RKE2: the servers one at a time, then the workers.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: upgrade}
spec:
  # k3s and RKE2 get their first build of it, unless you name another, as in v1.34.3+k3s2.
  kubernetesVersion: v1.34.3
  steps:
    - upgradeKubernetes: {}
