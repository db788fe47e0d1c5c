# A cluster that Kubespray manages. It was not run against Kubespray itself.
apiVersion: noderoll/v1
kind: Cluster
metadata: {name: default}
spec:
  # Kubespray's runs share a fact cache, and need every other host to be reachable.
  maxUnavailable: 1
  custom: {leave: kubespray-leave, join: kubespray-join, runOn: Coordinator}
