# Takes a node only while every attached Longhorn volume has all its replicas, and waits for their rebuild after it.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: longhorn}
spec:
  nodes: {selector: "!node-role.kubernetes.io/control-plane"}
  steps:
    - packages: {}
    - reboot: IfRequired
  gates:
    - resource:
        apiVersion: longhorn.io/v1beta2
        kind: Volume
        namespace: longhorn-system
        field: status.robustness
        equals: healthy
        # Longhorn counts no replicas of a detached volume, so attach it before you wipe or remove nodes.
        # A faulted volume is detached too, and an attached one is `unknown` while its node is down. Both hold the gate.
        except: {status.state: detached, status.robustness: unknown}
      stableFor: 1m30s
      timeout: 2h
