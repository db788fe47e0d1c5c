//! The names that Kubernetes and its network plugins give to what they make, as their sources spell them.
//!
//! A `*` stands for any text. A whole prefix is claimed only where its owner makes up names under it.

pub(super) struct Names(&'static [&'static str]);

pub(super) const CHAINS: Names = Names(&[
    // The kubelet and kube-proxy
    "KUBE-EXT-*",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-FIREWALL",
    "KUBE-FORWARD",
    "KUBE-FW-*",
    "KUBE-HOSTPORTS",
    "KUBE-HP-*",
    "KUBE-IPTABLES-HINT",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
    "KUBE-KUBELET-CANARY",
    "KUBE-LOAD-BALANCER",
    "KUBE-MARK-DROP",
    "KUBE-MARK-MASQ",
    "KUBE-NODE-PORT",
    "KUBE-NODEPORT-CONTAINER",
    "KUBE-NODEPORT-HOST",
    "KUBE-NODEPORT-NON-LOCAL",
    "KUBE-NODEPORTS",
    "KUBE-PORTALS-CONTAINER",
    "KUBE-PORTALS-HOST",
    "KUBE-POSTROUTING",
    "KUBE-PROXY-CANARY",
    "KUBE-PROXY-FIREWALL",
    "KUBE-SEP-*",
    "KUBE-SERVICES",
    "KUBE-SOURCE-RANGES-FIREWALL",
    "KUBE-SVC-*",
    "KUBE-SVL-*",
    "KUBE-XLB-*",
    // kube-router
    "KUBE-NWPLCY-*",
    "KUBE-POD-FW-*",
    "KUBE-ROUTER-FORWARD",
    "KUBE-ROUTER-HAIRPIN",
    "KUBE-ROUTER-INPUT",
    "KUBE-ROUTER-OUTPUT",
    "KUBE-ROUTER-SERVICES",
    // Cilium
    "CILIUM_FORWARD",
    "CILIUM_INPUT",
    "CILIUM_OUTPUT",
    "CILIUM_OUTPUT_nat",
    "CILIUM_OUTPUT_raw",
    "CILIUM_POST_mangle",
    "CILIUM_POST_nat",
    "CILIUM_PRE_mangle",
    "CILIUM_PRE_nat",
    "CILIUM_PRE_raw",
    "CILIUM_TRANSIENT_FORWARD",
    "OLD_CILIUM_*",
    // flannel, Calico and Weave
    "FLANNEL-FWD",
    "FLANNEL-POSTRTG",
    "cali-*",
    "WEAVE",
    "WEAVE-CANARY",
    "WEAVE-EXPOSE",
    "WEAVE-IPSEC-*",
    "WEAVE-NPC",
    "WEAVE-NPC-*",
]);

/// These mark rules that are in the built-in chains, and jump to no chain of their plugin's.
pub(super) const COMMENTS: Names = Names(&[
    "KUBE-ROUTER rule to explicitly ACCEPT traffic*",
    "NodeLocal DNS Cache: allow DNS traffic",
    "NodeLocal DNS Cache: skip conntrack",
    "flanneld forward",
    "flanneld masq",
    "rule to explicitly ACCEPT traffic that compl*",
]);

/// Some end in `*` because their IPv6 names are cut to 31 characters.
pub(super) const SETS: Names = Names(&[
    "KUBE-CLUSTER-IP",
    "KUBE-DST-*",
    "KUBE-EXTERNAL-IP",
    "KUBE-EXTERNAL-IP-LOCAL",
    "KUBE-HEALTH-CHECK-NODE-PORT",
    "KUBE-IPVS-IPS",
    "KUBE-LOAD-BALANCER",
    "KUBE-LOAD-BALANCER-FW",
    "KUBE-LOAD-BALANCER-LOCAL",
    "KUBE-LOAD-BALANCER-SOURCE-*",
    "KUBE-LOOP-BACK",
    "KUBE-NODE-PORT-LOCAL-SCTP*",
    "KUBE-NODE-PORT-LOCAL-TCP",
    "KUBE-NODE-PORT-LOCAL-UDP",
    "KUBE-NODE-PORT-SCTP*",
    "KUBE-NODE-PORT-TCP",
    "KUBE-NODE-PORT-UDP",
    "KUBE-SRC-*",
    "cali40*",
    "cali60*",
    "cilium_node_set_v4",
    "cilium_node_set_v6",
    "kube-router-ipvs-services",
    "kube-router-local-ips",
    "kube-router-local-pods",
    "kube-router-node-ips",
    "kube-router-pod-subnets",
    "kube-router-service-ips",
    "kube-router-svip",
    "kube-router-svip-prt",
    "weave-*",
]);

pub(super) const NFT_TABLES: Names = Names(&[
    "calico",
    "flannel-ipv4",
    "flannel-ipv6",
    "kube-proxy",
    "kube-router-filter-ipv4",
    "kube-router-filter-ipv6",
]);

/// The standard CNI plugins share these tables among all the runtimes of a host.
pub(super) const CNI_NFT_TABLES: Names = Names(&["cni_hostport", "cni_plugins_masquerade"]);

/// Only these go from the kubelet's directory, since an operator may keep seccomp profiles or credentials there.
pub(super) const KUBELET_STATE: Names = Names(&[
    "actuated_pods_state",
    "allocated_pods_state",
    "checkpoints",
    "cpu_manager_state",
    "device-plugins",
    "dra_manager_state",
    "graceful_node_shutdown_state",
    "image_manager",
    "memory_manager_state",
    "pki",
    "plugins",
    "plugins_registry",
    "pod-resources",
    "pod_status_manager_state",
    "pods",
]);

/// The kubelet names each certificate that the cluster issues to it by its date.
pub(super) const KUBELET_CERTIFICATES: Names = Names(&[
    "kubelet-client-2*.pem",
    "kubelet-client-current.pem",
    "kubelet-client-updated.pem",
    "kubelet-client.key.tmp",
    "kubelet-server-2*.pem",
    "kubelet-server-current.pem",
    "kubelet-server-updated.pem",
]);

/// Network plugins that serve only Kubernetes, by their `type` or by the name of their configuration file.
pub(super) const CNI_PLUGINS: Names = Names(&[
    "antrea",
    "calico",
    "canal",
    "cilium",
    "cilium-cni",
    "flannel",
    "kindnet",
    "kube-ovn",
    "kuberouter",
    "multus",
    "multus-shim",
    "ovn-k8s-cni-overlay",
    "weave",
    "weave-net",
]);

/// What the plugins install beside their network's configuration, relative to its directory.
pub(super) const CNI_CREDENTIALS: Names = Names(&[
    "ZZZ-istio-cni-kubeconfig",
    "ZZZ-linkerd-cni-kubeconfig",
    "calico-kubeconfig",
    "calico-tls/etcd-*",
    "multus.d/multus.kubeconfig",
    "whereabouts.d/whereabouts.conf",
    "whereabouts.d/whereabouts.kubeconfig",
]);

impl Names {
    pub(super) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| match pattern.split_once('*') {
            Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => name == *pattern,
        })
    }
}
