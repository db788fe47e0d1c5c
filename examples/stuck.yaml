# Halts on purpose, to practise on: its step fails on w1 until you make /run/mended there. It needs --allow-scripts.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: stuck}
spec:
  nodes: {names: [w1]}
  steps:
    - run: rm /run/mended
