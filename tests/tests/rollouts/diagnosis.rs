//! Steps that break their node, what `why` says of each, and the advice that it gives, pasted into a shell.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use noderoll_tests::{Fleet, Outcome, PATIENCE, Run, Shared, Workload, rollout, wait_for};

/// One worker, with an `ssh` and a `sudo` for the advice to use.
static SMALL: Shared<Fleet> = Shared::new(|lab| {
    let fleet = Fleet::start(lab, 1)?;
    lab.write("programs/ssh", "#!/bin/sh\nhost=$1; shift; exec on-host \"$host\" sh -c \"$*\"\n")?;
    lab.sh("chmod +x programs/ssh")?;
    fleet.workers[0].write_executable("/usr/local/bin/sudo", "#!/bin/sh\nexec \"$@\"\n")?;
    Ok(fleet)
});

const ONLY_W1: &str = "nodes: {names: [w1]}";

struct Break {
    name: &'static str,
    step: &'static str,
    /// What the first problem must say.
    cause: &'static [&'static str],
    /// A line among the differences, if the break leaves one.
    difference: &'static str,
    repair: &'static str,
}

/// A wrong clock needs a kernel of its own, and is in `virtual_machine`.
const BREAKS: [Break; 11] = [
    Break {
        name: "flag",
        step: "echo KUBELET_EXTRA_ARGS=--go-faster >/etc/default/kubelet; systemctl restart kubelet",
        cause: &["kubelet.service keeps crashing", "unknown flag: --go-faster"],
        difference: "file added: /etc/default/kubelet",
        repair: "rm /etc/default/kubelet",
    },
    Break {
        name: "config",
        step: "echo 'maxPods: many' >>/var/lib/kubelet/config.yaml; systemctl restart kubelet",
        cause: &["kubelet.service keeps crashing", "/var/lib/kubelet/config.yaml"],
        difference: "file changed: /var/lib/kubelet/config.yaml",
        repair: "sed -i '$d' /var/lib/kubelet/config.yaml",
    },
    Break {
        name: "stopped",
        step: "systemctl disable --now kubelet",
        cause: &["kubelet.service is stopped and disabled"],
        difference: "",
        repair: "systemctl enable --now kubelet",
    },
    Break {
        name: "runtime",
        step: "systemctl stop containerd",
        cause: &["the container runtime is down: containerd.service is stopped"],
        difference: "",
        repair: "systemctl start containerd",
    },
    Break {
        name: "disk",
        step: "mount -t tmpfs -o size=4m logs /var/log; cat /dev/zero >/var/log/filler || true",
        cause: &["the disk of /var/log is full"],
        difference: "newly mounted: /var/log",
        repair: "umount -l /var/log",
    },
    Break {
        name: "firewall",
        step: "iptables -I OUTPUT -p tcp --dport 6443 -j DROP",
        cause: &["cannot reach the API server", "--dport 6443 -j DROP"],
        difference: "firewall rule added: iptables -A OUTPUT",
        repair: "iptables -D OUTPUT -p tcp --dport 6443 -j DROP",
    },
    Break {
        name: "route",
        step: "ip route add unreachable 10.77.0.11/32",
        cause: &["cannot reach the API server", "No route to host"],
        difference: "",
        repair: "ip route del unreachable 10.77.0.11/32; systemctl restart kubelet",
    },
    Break {
        name: "cni",
        step: "mkdir /root/cni; mv /etc/cni/net.d/* /root/cni",
        cause: &["the pod network (CNI) is not ready"],
        difference: "file removed: /etc/cni/net.d/",
        // containerd reads the directory again only when a file in it is written.
        repair: "cp /root/cni/* /etc/cni/net.d",
    },
    Break {
        name: "forwarding",
        step: "sysctl net.ipv4.ip_forward=0",
        cause: &["IP forwarding was turned off"],
        difference: "IP forwarding: on -> off",
        repair: "sysctl net.ipv4.ip_forward=1",
    },
    Break {
        name: "hostname",
        step: "hostname w1-new; systemctl restart kubelet",
        cause: &["the hostname changed from w1 to w1-new"],
        difference: "hostname: w1 -> w1-new",
        repair: "hostname w1; systemctl restart kubelet",
    },
    Break {
        name: "certificate",
        step: "mv /var/lib/kubelet/pki/kubelet-client-current.pem /root; systemctl restart kubelet",
        cause: &["the kubelet's client certificate or kubeconfig is missing"],
        difference: "name in the kubelet's certificate: w1 -> none",
        repair: "mv /root/kubelet-client-current.pem /var/lib/kubelet/pki",
    },
];

/// Runs a line as a person would who has pasted it.
fn paste(fleet: &Fleet, line: &str) -> Result<Outcome> {
    let mut shell = fleet.cluster.command("bash");
    shell.env("NODEROLL_CONFIG", "coordinator/admin.yaml").args(["-c", line]).outcome()
}

fn advised(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().map(str::trim_start);
    lines.filter_map(|line| line.strip_prefix("Next: ").or(line.strip_prefix("Or: ")))
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_why_names_the_cause_of_each_way_to_break_a_node_and_its_advice_runs() -> Result<()> {
    SMALL.test(|_, fleet| {
        let (coordinator, w1) = (&fleet.coordinator, &fleet.workers[0]);
        for Break { name, step, cause, difference, repair } in BREAKS {
            w1.install_counted_hook(name, step)?;
            coordinator.begin(&rollout(name, &[ONLY_W1, &format!("steps: [{{hook: {name}}}]")]))?;
            w1.wait_runs(name, 1)?;
            let began = Instant::now();
            let why = wait_for(&format!("why to name the cause in {name}"), PATIENCE, || {
                let why = coordinator.expect(0, "why w1")?.mentions("w1: Verify")?.stdout;
                let first = why.lines().skip_while(|line| !line.starts_with("Problems")).nth(1);
                ensure!(
                    first.is_some_and(|line| cause.iter().all(|it| line.contains(it))),
                    "{why}"
                );
                Ok(why)
            })?;
            println!("{name}: named after {:.0?}\n{why}", began.elapsed());
            ensure!(why.contains(difference) && why.contains("times out in"), "{why}");
            for line in advised(&why) {
                paste(fleet, line)?.exited(0)?;
            }
            // `status` names it too, and the node has not slipped back into service meanwhile.
            coordinator.wait_status(name, "w1", cause[0])?;
            assert!(fleet.cluster.is_cordoned("w1")?);
            w1.sh(repair)?;
            coordinator.expect(0, &format!("watch {name}"))?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_halted_rollout_says_what_is_down_and_uncordon_takes_only_a_healthy_node() -> Result<()> {
    SMALL.test(|lab, fleet| {
        let (cluster, coordinator, w1) = (&fleet.cluster, &fleet.coordinator, &fleet.workers[0]);
        let pinned = Workload::deployment("pinned").only_on("w1").start(cluster)?;
        let drop_in = "/etc/systemd/system/kubelet.service.d/20-leak.conf";
        let leak = &format!("printf '[Service]\\nExecStartPre=/root/leak\\n' >{drop_in}; systemctl daemon-reload; systemctl restart kubelet");
        w1.write_executable("/root/leak", "#!/bin/sh\nprintf 'Error: \\033[2Jonly-in-the-journal --token=hunter2\\n'; sleep 0.2; exit 1\n")?;
        w1.install_counted_hook("leak", leak)?;
        let halted = coordinator.apply(&rollout("halts", &[ONLY_W1, "steps: [{hook: leak}]"]))?;
        halted.exited(1)?.mentions("Workloads down:\n  Deployment default/pinned has 0 of 1 pods ready")?;

        let why = wait_for("the journal to show", PATIENCE, || {
            coordinator.expect(0, "why w1")?.mentions(r"\u{1b}[2Jonly-in-the-journal --token=[redacted]")
        })?;
        println!("{}", why.stdout);
        assert!(!why.stdout.contains('\x1b'));
        assert!(!coordinator.expect(0, "why w1 -o json")?.stdout.contains("hunter2"));
        coordinator.expect(0, "user create dana --role viewer --out dana.yaml")?;
        let seen = lab.run("noderoll --config dana.yaml why w1 -o json")?.exited(0)?.mentions("20-leak.conf")?;
        assert!(!seen.stdout.contains("only-in-the-journal"));
        lab.run("noderoll --config dana.yaml uncordon w1")?.exited(3)?;

        let uncordon = advised(&why.stdout).find(|line| line.contains("uncordon")).context("no advice")?;
        paste(fleet, uncordon)?.exited(1)?.mentions("stays out of service")?.mentions("the kubelet's heartbeat")?;
        coordinator.expect(0, "status halts")?.mentions("Halted")?;
        assert!(cluster.is_cordoned("w1")?);

        paste(fleet, "noderoll hold w1 --reason 'checking its disk'")?.exited(0)?;
        coordinator.restart()?;
        coordinator.wait_host("w1", "to be back", |host| host["connected"] == true && host["node"] == "w1")?;
        coordinator.expect(0, "why w1")?.mentions("it is held by admin: checking its disk")?;
        let listed = coordinator.expect(0, "get hosts -o wide -l kubernetes.io/hostname=w1")?;
        let listed = listed.mentions("halts (Failed)")?.mentions("expire in 36")?.mentions("held by admin: checking")?;
        assert_eq!(listed.stdout.lines().count(), 2);
        coordinator.expect(3, "uncordon w1")?.mentions("noderoll release w1")?;
        coordinator.expect(0, "release w1")?;

        w1.sh(&format!("rm {drop_in}; systemctl daemon-reload; systemctl restart kubelet"))?;
        paste(fleet, &format!("{uncordon} --reason 'unit restored'"))?.exited(0)?.mentions("back in service")?;
        coordinator.expect(0, "status halts")?.mentions("Incomplete")?.mentions("admin: unit restored")?;
        coordinator.expect(0, "get audit")?.mentions("asked to uncordon (reason: unit restored)")?;
        assert_eq!(w1.runs("leak")?, 1);
        coordinator.expect(3, "uncordon w1")?;

        let manual = |name| coordinator.apply(&rollout(name, &[ONLY_W1, "steps: [{manual: Look}]"]))?.exited(4);
        manual("skipped")?;
        paste(fleet, "noderoll skip skipped w1 --reason 'no time' --wait")?.exited(5)?.mentions("(admin: no time)")?;
        let why = coordinator.expect(0, "why w1")?.mentions("it is quarantined")?;
        paste(fleet, advised(&why.stdout).find(|line| line.contains("uncordon")).context("no advice")?)?.exited(0)?;
        manual("aborted")?;
        paste(fleet, "noderoll abort aborted --reason 'wrong file'")?.exited(0)?;
        coordinator.expect(0, "status aborted")?.mentions("Aborted by admin: wrong file")?;
        coordinator.expect(0, "uncordon w1")?;
        pinned.remove(cluster)?;
        cluster.require_no_traces()
    })
}
