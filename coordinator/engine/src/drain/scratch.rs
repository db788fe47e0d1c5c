//! Telling an emptyDir that is scratch space from one that may hold data.

use crate::kube::{EmptyDir, Pod};

/// The other annotation that is read here starts with this one's name.
pub const SAFE: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub(super) const SAFE_VOLUMES: &str =
    "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

/// Where add-ons put their name.
const NAME_LABELS: [&str; 3] = ["app.kubernetes.io/name", "k8s-app", "app"];

/// The scratch volumes of stock add-ons whose manifests do not mark them. A `*` at the end matches any rest.
///
/// An add-on is known by its name in one of [`NAME_LABELS`], or by a `KEY=VALUE` of its own. A sidecar's row has neither.
#[rustfmt::skip]
const STOCK: &[(&str, &[&str])] = &[
    // What distributions ship.
    ("metrics-server",          &["tmp-dir", "tmp"]),
    ("rke2-metrics-server",     &["tmp"]),
    ("traefik",                 &["tmp", "plugins", "data"]),
    ("cattle-cluster-agent",    &["rancher-charts"]),
    ("fleet-*",                 &["kube", "tmp"]),
    ("gitjob",                  &["tmp"]),
    ("helmops",                 &["tmp"]),
    ("hubble-ui",               &["tmp-dir"]),
    // Storage and databases. A Ceph monitor's `ceph-daemon-data` is data.
    ("longhorn-ui",             &["nginx-cache", "nginx-config", "var-run"]),
    ("rook-ceph-*",             &["rook-config", "default-config-dir", "ceph-config", "ceph-conf-emptydir", "rook-binaries"]),
    ("rook-ceph-mgr",           &["ceph-daemon-data"]),
    ("rook-ceph-mds",           &["ceph-daemon-data"]),
    ("rook-ceph-rgw",           &["ceph-daemon-data", "rook-ceph-ca-bundle-updated", "rgw-vault-volume"]),
    ("cloudnative-pg",          &["scratch-data"]),
    ("cnpg.io/podRole=*",       &["scratch-data"]),
    ("strimzi-drain-cleaner",   &["tmp-dir"]),
    ("velero",                  &["plugins", "scratch", "tmpdir"]),
    // Virtual machines, whose migration takes these along.
    ("kubevirt.io=virt-*",      &["profile-data"]),
    ("kubevirt.io=virt-launcher", &["private*", "public", "sockets", "virt-bin-share-dir", "libvirt-runtime", "ephemeral-disks",
                                  "container-disks", "hotplug-disks", "hook-sidecar-sockets", "hugetblfs-dir", "kubevirt-plugin-sockets"]),
    ("kubevirt.io=hotplug-disk", &["hotplug-disks"]),
    // Delivery.
    ("app.kubernetes.io/managed-by=tekton-pipelines", &["tekton-internal-*"]),
    ("tekton.dev/taskRun=*",    &["tekton-internal-*"]),
    ("app.kubernetes.io/part-of=gha-rs-controller", &["tmp"]),
    ("argocd-*",                &["argocd-home", "argocd-application-controller-tmp", "helm-working-dir", "plugins", "plugins-home",
                                  "var-files", "tmp", "gpg-keyring", "extensions", "static-files", "dexconfig"]),
    ("source-controller",       &["data", "tmp"]),
    ("image-reflector-controller", &["data", "temp"]),
    ("image-automation-controller", &["temp"]),
    ("helm-controller",         &["temp"]),
    ("kustomize-controller",    &["temp"]),
    ("notification-controller", &["temp"]),
    // Monitoring and policy. The databases of Prometheus, Alertmanager and Grafana are data.
    ("prometheus-adapter",      &["tmp", "tmpfs", "volume-serving-cert"]),
    ("grafana",                 &["sc-*"]),
    ("kubernetes-dashboard*",   &["tmp-volume"]),
    ("dashboard-metrics-scraper", &["tmp-volume"]),
    ("app.kubernetes.io/part-of=kyverno", &["sigstore"]),
    // The sidecars of Istio and Linkerd.
    ("",                        &["istio-data", "workload-socket", "workload-certs", "credential-socket", "linkerd-proxy-init-xtables-lock"]),
];

/// The names of the pod's emptyDir volumes whose loss might matter.
pub(super) fn volumes_with_data(pod: &Pod) -> Vec<&str> {
    let annotation = |key| pod.annotations.get(key).map(String::as_str);
    let is_listed = |volume: &EmptyDir| {
        annotation(SAFE_VOLUMES)
            .is_some_and(|all| all.split(',').any(|it| it.trim() == volume.name))
    };
    let is_scratch = |volume: &EmptyDir| match annotation(SAFE) {
        Some("true") => true,
        Some("false") => is_listed(volume),
        _ => volume.in_memory || is_listed(volume) || is_stock(pod, &volume.name),
    };
    pod.empty_dirs.iter().filter(|it| !is_scratch(it)).map(|it| it.name.as_str()).collect()
}

fn is_stock(pod: &Pod, volume: &str) -> bool {
    let has = |key: &str, pattern| pod.labels.get(key).is_some_and(|value| matches(pattern, value));
    let is_of = |add_on: &'static str| match add_on.split_once('=') {
        Some((key, value)) => has(key, value),
        None => add_on.is_empty() || NAME_LABELS.iter().any(|key| has(key, add_on)),
    };
    STOCK
        .iter()
        .any(|(add_on, volumes)| volumes.iter().any(|it| matches(it, volume)) && is_of(add_on))
}

fn matches(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
}
