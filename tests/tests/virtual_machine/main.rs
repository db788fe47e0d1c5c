//! What only a host with a kernel of its own shows: cgroup v2, IPVS, tunnels, a new kernel, a clock, and lost writes.

#![cfg(test)]

use anyhow::Result;
use noderoll_tests::{
    Cluster, Coordinator, Host, Lab, Shared, Workload, in_parallel, rollout, wait_for,
};
use serde_json::json;

/// The links and rules of the plugins, and the operator's own beside them.
const NETWORK: &str = "ip -o link | cut -d' ' -f2; ip -o -4 address | cut -d' ' -f2,7; ip rule
ip -4 route show table all | grep -v -e ^local -e ^broadcast; ipvsadm --save --numeric; ipset list -name
find /sys/fs/cgroup -maxdepth 1 -name 'kubepods*'";

const OPERATORS_NETWORK: &str = "ip link add wg-office type wireguard
ip link add ipip-office type ipip remote 10.77.0.50
ipvsadm --add-service --tcp-service 10.77.0.21:8080 --scheduler rr";

struct World {
    cluster: Cluster,
    coordinator: Coordinator,
    vm: Host,
}

static WORLD: Shared<World> = Shared::new(World::start);

impl World {
    fn start(lab: &Lab) -> Result<Self> {
        let boot = |is_server| match is_server {
            true => lab.boot("cp1", 11),
            false => lab.boot_virtual_machine("vm", 21),
        };
        let [server, vm] = in_parallel([true, false], boot)?.try_into().ok().unwrap();
        let cluster = Cluster::form(lab, &server, &[])?;
        let only_cp1 = json!({"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "cp1"}}}}});
        cluster.kubectl(&[
            "-n",
            "kube-system",
            "patch",
            "ds/kube-proxy",
            "-p",
            &only_cp1.to_string(),
        ])?;
        // Only this host has systemd's cgroup driver, so it does not come back from a join that loses its settings.
        vm.write("/root/patches/kubeletconfiguration.yaml", "cgroupDriver: systemd\n")?;
        vm.write("/root/admin.conf", server.read("/etc/kubernetes/admin.conf")?)?;
        vm.sh(&format!("{} --patches /root/patches; sync", cluster.join_command()))?;
        wait_for("the virtual machine's Node", vm.patience(), || cluster.wait_ready("vm"))?;
        let coordinator = Coordinator::start(&cluster)?;
        coordinator.enrol_nodes([&vm], &["--allow-scripts"])?;
        vm.sh("sync")?;
        Ok(Self { cluster, coordinator, vm })
    }

    fn begin(&self, name: &str, lines: &[&str]) -> Result<()> {
        self.coordinator.begin(&rollout(name, &[&["nodes: {names: [vm]}"], lines].concat()))
    }

    /// Cuts the power as soon as a shell's `condition` holds on the host, and boots it again.
    fn cut_power_when(&self, condition: &str) -> Result<()> {
        let seconds = self.vm.patience().as_secs();
        self.vm.sh(&format!("timeout {seconds} sh -c 'until {condition}; do sleep 0.1; done'"))?;
        self.vm.power_off()?;
        self.vm.power_on()
    }
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_rejoin_cleans_cgroup_v2_ipvs_and_tunnels() -> Result<()> {
    WORLD.test(|_, world| {
        let World { cluster, coordinator, vm } = world;
        vm.sh(&format!("test -e /sys/fs/cgroup/cgroup.controllers; {OPERATORS_NETWORK}"))?;
        let operators = vm.sh(&format!("({NETWORK}) | grep -v kubepods"))?;
        vm.write("/root/plugins.sh", include_str!("plugins.sh"))?;
        let plugins = Workload::new("DaemonSet", "plugins")
            .only_on("vm")
            .pod("hostNetwork", json!(true))
            .container("securityContext", json!({"privileged": true}))
            .volume(json!({"hostPath": {"path": "/"}}))
            .script("exec chroot /volume sh /root/plugins.sh")
            .start(cluster)?;
        let require_plugins = || {
            wait_for("the plugins' network", vm.patience(), || {
                let seen = vm.run(NETWORK)?.mentions("-A -t 10.96.0.1:443")?;
                seen.mentions("wireguard.cali")?
                    .mentions("tunl0 10.245.21.0/32")?
                    .mentions("kubepods.slice")
            })
        };
        require_plugins()?.mentions("-A -t 10.77.0.21:8080")?;

        vm.install_hook("look", &format!("exec >/root/cleaned\n{NETWORK}"))?;
        world.begin("rejoin", &["method: Rejoin", "steps: [{hook: look}]"])?;
        coordinator.expect(0, "watch rejoin")?;
        assert_eq!(vm.sh("cat /root/cleaned")?, operators);
        require_plugins()?;
        plugins.remove(cluster)?;
        cluster.require_back_after_reboot(vm, "vm")
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_step_that_sets_the_clock_is_named_and_holds_the_node_until_it_is_set_back() -> Result<()>
{
    WORLD.test(|_, world| {
        let World { cluster, coordinator, vm } = world;
        world.begin("clock", &["steps: [{run: date --set=+2hours}]"])?;
        wait_for("why to name the clock", vm.patience(), || {
            let why = coordinator.expect(0, "why vm")?.mentions("vm: Verify")?;
            why.mentions("the host's clock is 2h ahead of the coordinator's")
        })?;
        coordinator.wait_status("clock", "vm", "the host's clock")?;
        assert!(cluster.is_cordoned("vm")?);
        vm.sh("date --set=-2hours")?;
        coordinator.expect(0, "watch clock")?;
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_reboot_starts_a_new_kernel_and_only_once() -> Result<()> {
    WORLD.test(|_, world| {
        let World { cluster, coordinator, vm } = world;
        let new = vm.sh("ls /opt/next-kernel/usr/lib/modules")?;
        assert_ne!(vm.sh("uname -r")?, new);
        vm.install_hook(
            "install",
            "cd /opt/next-kernel; mv usr/lib/modules/* /usr/lib/modules; cp boot/* /boot",
        )?;

        world.begin("kernel", &["steps: [{hook: install}, {reboot: IfRequired}]"])?;
        coordinator.expect(0, "watch kernel")?;
        assert_eq!(cluster.node("vm")?["status"]["nodeInfo"]["kernelVersion"], new);

        let boot = vm.boot_id()?;
        world.begin("no-kernel", &["steps: [{reboot: IfRequired}]"])?;
        coordinator.expect(0, "watch no-kernel")?;
        assert_eq!(vm.boot_id()?, boot);
        cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_power_cuts_that_lose_writes_lose_no_step_and_no_join() -> Result<()> {
    WORLD.test(|_, world| {
        let World { cluster, coordinator, vm } = world;
        // The kernel is to write nothing back of its own accord.
        vm.write("/etc/sysctl.d/lazy.conf", "vm.dirty_writeback_centisecs = 0\n")?;
        vm.install_counted_hook("change", "echo changed >/etc/changed")?;
        vm.install_hook("long", "echo waiting >/run/waiting; until [ -e /root/go ]; do sleep 1; done")?;
        // The cleaning stands still at its first unmount, so that the cut cannot miss it.
        vm.write_executable("/run/umount", "#!/bin/sh\ntouch /run/held; sleep infinity\n")?;
        vm.sh("ln -s /run/umount /usr/local/bin; mkdir -p /run/calico/held; mount -t tmpfs none /run/calico/held")?;
        vm.sh("systemctl restart systemd-sysctl; sync")?;
        let steps = "steps: [{hook: change}, {hook: long, rerunnable: true}]";
        world.begin("cuts", &["method: Rejoin", steps])?;

        world.cut_power_when("[ -e /run/held ]")?;
        // In a step, just after another has ended.
        world.cut_power_when("[ -e /run/waiting ]")?;
        assert_eq!((vm.read("/etc/changed")?, vm.runs("change")?), ("changed\n".into(), 1));
        // In the join, once the kubelet has begun to write.
        vm.sh("touch /root/go; sync /root")?;
        world.cut_power_when("[ -e /var/lib/kubelet/pki/kubelet-client-current.pem ]")?;

        coordinator.expect(0, "watch cuts")?;
        cluster.require_back_after_reboot(vm, "vm")?;
        vm.sh("grep -q 'cgroupDriver: systemd' /var/lib/kubelet/config.yaml")?;
        assert_eq!(vm.runs("change")?, 1);
        cluster.require_no_traces()
    })
}
