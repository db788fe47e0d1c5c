# Three workers, from the spare hosts that were enrolled with --label generation=2.
# If there is a pool named old, its nodes are replaced, and stand by for an hour in case of a rollback.
apiVersion: noderoll/v1
kind: NodeTemplate
metadata: {name: generation-2}
spec:
  driver: inventory
  parameters: {hostSelector: generation=2}
  labels: {example.com/generation: "2"}
---
apiVersion: noderoll/v1
kind: NodePool
metadata: {name: metal}
spec:
  template: generation-2
  count: 3
  replaces: old
  blueGreen: {batchSize: 1, soak: 1h}
