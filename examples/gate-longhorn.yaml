# Takes a node only while every Longhorn volume has all its replicas, and waits for their rebuild after it.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: longhorn}
spec:
  nodes: {selector: "!node-role.kubernetes.io/control-plane"}
  steps:
    - hook: upgrade-packages
    - reboot: IfRequired
  gates:
    - resource:
        apiVersion: longhorn.io/v1beta2
        kind: Volume
        namespace: longhorn-system
        field: status.robustness
        # A detached volume shows `unknown`, and stops the rollout: attach it, or leave it out with a `selector`.
        equals: healthy
      stableFor: 1m30s
      timeout: 2h
