# Gives w1 a new name and address. If that cuts it off, it undoes the change by itself.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: new-address}
spec:
  nodes: {names: [w1]}
  method: Rejoin
  steps:
    - network: {}       # for another subnet: {prefixLength: 24, gateway: 10.40.0.1}
    - reboot: Always    # shows that the change lasts
  overrides:
    w1: {name: fra-w1, address: 10.77.0.121}
