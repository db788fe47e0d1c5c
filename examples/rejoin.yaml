# Takes each worker out of the cluster, cleans it, runs a hook on the bare host, and joins it again.
# First copy hooks/show-host to /etc/noderoll/hooks on each worker.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: rejoin}
spec:
  nodes: {selector: "!node-role.kubernetes.io/control-plane"}
  method: Rejoin
  steps:
    - hook: show-host
