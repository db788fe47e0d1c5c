use jiff::SignedDuration;

use super::*;

fn service(unit: &str) -> Option<Service> {
    let [unit, active, enabled, result] = [unit, "active", "enabled", "success"].map(str::to_owned);
    Some(Service { unit, active, enabled, result, status: 0 })
}

fn healthy() -> HostState {
    let facts = [
        ("hostname", "w1"),
        ("name in the kubelet's certificate", "w1"),
        ("kernel", "6.1"),
        ("swap", "off"),
        ("IP forwarding", "on"),
    ];
    HostState {
        facts: facts.map(|(name, value)| (name.into(), value.into())).into(),
        failed_units: ["old.service".into()].into(),
        mounts: ["/".into(), "/data".into()].into(),
        files: [("/etc/default/kubelet".into(), "1".into())].into(),
        kubelet: service("kubelet.service"),
        runtime: service("containerd.service"),
        disks: vec![Disk {
            path: "/".into(),
            bytes: 50 << 30,
            free_bytes: 20 << 30,
            ..Disk::default()
        }],
        api_server: "api:6443".into(),
        ..HostState::default()
    }
}

fn after(change: impl FnOnce(&mut HostState)) -> Health {
    let mut now = healthy();
    change(&mut now);
    let clock_offset = healthy().booted_at.duration_until(now.booted_at);
    Health { now, before: Some(healthy()), clock_offset }
}

fn crash(service: &mut Option<Service>) {
    let service = service.as_mut().unwrap();
    service.active = "activating".into();
    service.result = "exit-code".into();
    service.status = 1;
}

fn set(state: &mut HostState, fact: &str, value: &str) {
    state.facts.insert(fact.into(), value.into());
}

/// Each with the first cause that is named, and whether it keeps a node that looks Ready from passing.
type Break = (fn(&mut HostState), &'static str, bool);
const BREAKS: [Break; 15] = [
    (|it| crash(&mut it.kubelet), "kubelet.service keeps crashing (exit status 1)", false),
    (
        |it| it.kubelet.as_mut().unwrap().active = "inactive".into(),
        "kubelet.service is stopped",
        false,
    ),
    (
        |it| {
            it.runtime.as_mut().unwrap().active = "inactive".into();
            it.runtime_error = Some("refused".into());
            crash(&mut it.kubelet);
        },
        "the container runtime is down: containerd.service is stopped",
        true,
    ),
    (
        |it| {
            it.disks[0].free_bytes = 4096;
            crash(&mut it.kubelet);
        },
        "the disk of / is full",
        true,
    ),
    (|it| it.disks[0].free_bytes = 2 << 30, "the disk of / is over 90% full", false),
    (|it| it.disks[0].out_of_inodes = true, "the disk of / has no free inodes", true),
    (|it| it.disks[0].read_only = true, "the disk of / is read-only", true),
    (
        |it| {
            it.api_server_error = Some("timed out".into());
            it.firewall_rules.insert("iptables -P OUTPUT DROP".into());
        },
        "the host cannot reach the API server at api:6443: timed out; new firewall rules: iptables -P OUTPUT DROP",
        true,
    ),
    (
        |it| it.api_server_error = Some("no route".into()),
        "the host cannot reach the API server at api:6443: no route",
        false,
    ),
    (
        |it| it.booted_at -= SignedDuration::from_secs(7198),
        "the host's clock is 2h behind the coordinator's",
        true,
    ),
    (
        |it| it.network_error = Some("no config".into()),
        "the pod network (CNI) is not ready: no config",
        true,
    ),
    (
        |it| set(it, "hostname", "w1-new"),
        "the hostname changed from w1 to w1-new, but the kubelet's certificate is for w1",
        false,
    ),
    (
        |it| {
            set(it, "swap", "on");
            crash(&mut it.kubelet);
        },
        "swap was turned on, and by default the kubelet does not start with swap",
        false,
    ),
    (
        |it| {
            it.facts.remove("name in the kubelet's certificate");
            crash(&mut it.kubelet);
        },
        "the kubelet's client certificate or kubeconfig is missing or unreadable",
        false,
    ),
    (
        |it| set(it, "IP forwarding", "off"),
        "IP forwarding was turned off, so pods cannot reach other nodes",
        true,
    ),
];

#[test]
fn each_way_to_break_a_node_is_named_before_its_effects() {
    assert_eq!(after(|_| {}).problems(), []);
    for (change, what, fails) in BREAKS {
        let first = after(change).problems().remove(0);
        assert_eq!((first.what.as_str(), first.fails_verification), (what, fails));
    }
}

#[test]
fn what_was_broken_before_the_change_or_is_not_known_to_be_new_fails_no_node() {
    for (change, what, _) in BREAKS {
        let broken = after(change);
        for before in [Some(broken.now.clone()), None] {
            let problems = Health { before, ..broken.clone() }.problems();
            assert!(!problems.iter().any(|problem| problem.fails_verification), "{what}");
        }
    }
}

#[test]
fn what_a_reboot_or_a_correction_brings_fails_no_node() {
    let rebooted = after(|it| {
        it.boot_id = "next".into();
        it.booted_at += SignedDuration::from_hours(900);
        set(it, "IP forwarding", "off");
    });
    assert!(!rebooted.problems().iter().any(|problem| problem.fails_verification));

    let corrected = after(|it| it.booted_at += SignedDuration::from_hours(2));
    assert_eq!(Health { clock_offset: SignedDuration::ZERO, ..corrected }.problems(), []);
    assert_eq!(after(|it| it.facts.clear()).problems(), []);
}

#[test]
fn only_what_differs_is_listed_and_no_hash_is_shown() {
    assert_eq!(after(|_| {}).differences(), [""; 0]);
    let health = after(|it| {
        it.boot_id = "next".into();
        set(it, "kernel", "6.2");
        it.failed_units.insert("data.mount".into());
        it.mounts.remove("/data");
        it.files =
            [("/etc/default/kubelet".into(), "2".into()), ("/etc/hosts".into(), "3".into())].into();
    });
    let expected = [
        "the host has rebooted",
        "kernel: 6.1 -> 6.2",
        "unit failed: data.mount",
        "no longer mounted: /data",
        "file changed: /etc/default/kubelet",
        "file added: /etc/hosts",
    ];
    assert_eq!(health.differences(), expected);

    let flooded = after(|it| it.firewall_rules.extend((0..300).map(|rule| rule.to_string())));
    assert_eq!(flooded.differences()[8..], ["firewall rule added: 292 more"]);
}
