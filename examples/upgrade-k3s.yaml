# Upgrades k3s: the servers one at a time, then the agents. It was not run against the real k3s.
# Each host needs curl, and both hooks from hooks/. A host that cannot pull images needs the new
# release's archive in its agent/images/ first.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: upgrade-k3s}
spec:
  kubernetesVersion: v1.34.3+k3s1
  # A mirror has a directory for each version, with the program and sha256sum-ARCH.txt as released.
  # env: {K3S_MIRROR: "https://mirror.example/k3s"}
  prepare:
    - {hook: download-k3s, rerunnable: true}
  steps:
    - {hook: upgrade-k3s, rerunnable: true}
