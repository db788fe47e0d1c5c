# Takes a node only while Rook's Ceph cluster is healthy, and waits for its recovery after it.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: ceph}
spec:
  nodes: {selector: "!node-role.kubernetes.io/control-plane"}
  steps:
    - packages: {}
    - reboot: IfRequired
  gates:
    - resource:
        apiVersion: ceph.rook.io/v1
        kind: CephCluster
        namespace: rook-ceph
        field: status.ceph.health
        # Any warning holds the gate, even an old crash report. Fix it, or `ceph health mute CODE`.
        equals: HEALTH_OK
      # Rook copies Ceph's health once a minute, so a shorter look may see only the state before the change.
      stableFor: 1m30s
      timeout: 2h
