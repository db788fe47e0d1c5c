# Upgrades RKE2: the servers one at a time, then the agents. It was not run against the real RKE2.
# Each host needs curl, and both hooks from hooks/. A host that cannot pull images needs the new
# release's archive in its agent/images/ first.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: upgrade-rke2}
spec:
  kubernetesVersion: v1.34.3+rke2r1
  # A mirror has a directory for each version, with the program and sha256sum-ARCH.txt as released.
  # env: {RKE2_MIRROR: "https://mirror.example/rke2"}
  prepare:
    - {hook: download-rke2, rerunnable: true}
  steps:
    - {hook: upgrade-rke2, rerunnable: true}
