apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: "@TOKEN@"}]
nodeRegistration: {ignorePreflightErrors: [SystemVerification, ImagePull]}
patches: {directory: /root/patches}
skipPhases: [addon/coredns]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
clusterName: "@NAME@"
kubernetesVersion: "v@VERSION@"
controlPlaneEndpoint: "@ENDPOINT@"
etcd: {local: {imageTag: 3.5.16-0}}
dns: {disabled: true}
# There is one of each, and on a loaded machine an election only gives them a lease to lose.
controllerManager: {extraArgs: [{name: leader-elect, value: "false"}]}
scheduler: {extraArgs: [{name: leader-elect, value: "false"}]}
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
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%", nodefs.inodesFree: "0%"}
