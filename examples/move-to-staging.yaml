# Moves w2 into the cluster "staging". Each of its node-local volumes must be kept or discarded by name.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: move}
spec:
  nodes: {names: [w2]}
  method: Rejoin
  moveTo: {cluster: staging}
  keep: [{volume: kept}]
  discard: [{volume: scrap}, {volume: ssd}]
