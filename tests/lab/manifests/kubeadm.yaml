apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: "@TOKEN@"}]
nodeRegistration: {ignorePreflightErrors: [SystemVerification, ImagePull, ExternalEtcdVersion]}
patches: {directory: /etc/kubeadm-patches}
skipPhases: [addon/coredns]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
clusterName: "@NAME@"
kubernetesVersion: "v@VERSION@"
controlPlaneEndpoint: "@ENDPOINT@"
etcd: @ETCD@
dns: {disabled: true}
controllerManager: {extraArgs: [{name: leader-elect, value: "@ELECT@"}]}
scheduler: {extraArgs: [{name: leader-elect, value: "@ELECT@"}]}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: "@CGROUP_DRIVER@"
failCgroupV1: false
failSwapOn: false
# A heartbeat every two seconds, since each verification waits for one.
nodeLeaseDurationSeconds: 8
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%", nodefs.inodesFree: "0%"}
