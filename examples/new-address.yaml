# Gives w1 a new name and address. If that cuts it off from the coordinator, it undoes the change by itself.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: new-address}
spec:
  nodes: {names: [w1]}
  method: Rejoin
  env: {NETWORK_FILE: /etc/systemd/network/10-uplink.network}
  steps:
    - hook: set-network
      revert: {hook: restore-network, unlessReconnectedWithin: 5m}
  undo:
    - hook: restore-network
  overrides:
    w1: {name: fra-w1, address: 10.77.0.121}
