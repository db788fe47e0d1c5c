# Drains one worker, runs a hook that changes nothing, and puts the worker back: a proof that all is set up.
# First copy hooks/show-host to /etc/noderoll/hooks on that worker.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: first}
spec:
  nodes: {names: [w1]}
  steps:
    - hook: show-host
