# What the coordinator may do in a cluster, and no more. ./kubeconfig applies this, and prints a kubeconfig for it.
apiVersion: v1
kind: ServiceAccount
metadata: {name: noderoll, namespace: kube-system}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: noderoll-token
  namespace: kube-system
  annotations: {kubernetes.io/service-account.name: noderoll}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: noderoll}
rules:
  # `create` is for RKE, whose Nodes are made ahead of their kubelets.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete, create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
  # Only for `drain.surge` and `drain.singleReplica: Surge`.
  - {apiGroups: [apps], resources: [deployments], verbs: [get, patch]}
  # For a `resource` gate, add `list` on its kind.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: noderoll, namespace: kube-system}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [noderoll], verbs: [get, update, delete]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config, kube-proxy, kube-root-ca.crt, full-cluster-state]
    verbs: [get]
  # Only for leaving and joining (join tokens, node passwords), and for drivers' credentials.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, update, delete]}
  # Only for the `podNetwork` gate.
  - {apiGroups: [""], resources: [pods], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: noderoll, namespace: kube-node-lease}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: noderoll, namespace: kube-public}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: noderoll, namespace: default}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Only under Rancher, whose cleanup Job must not meet a node that rejoins.
  - {apiGroups: ["", batch], resources: [pods, jobs], verbs: [deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: noderoll}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: noderoll}
subjects: [{kind: ServiceAccount, name: noderoll, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: noderoll, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: noderoll}
subjects: [{kind: ServiceAccount, name: noderoll, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: noderoll, namespace: kube-node-lease}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: noderoll}
subjects: [{kind: ServiceAccount, name: noderoll, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: noderoll, namespace: kube-public}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: noderoll}
subjects: [{kind: ServiceAccount, name: noderoll, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: noderoll, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: noderoll}
subjects: [{kind: ServiceAccount, name: noderoll, namespace: kube-system}]
