//! The step on hosts that have no cluster, started as the agent starts it.

use anyhow::Result;
use noderoll_proto::v1::built_in_call::Call;
use noderoll_proto::v1::network::Stage;
use noderoll_proto::v1::{BuiltIn, BuiltInCall, Network, Preparation, built_in};
use noderoll_tests::{Host, Lab, Outcome, Shared, alone, in_parallel, wait_for};
use prost::Message;

use crate::{boot, power_cycle, require_state, script, state};

const MANAGERS: [&str; 5] = ["networkd", "netplan", "netplan-nm", "nm", "ifupdown"];
const UNNEEDED: i32 = noderoll_proto::UNNEEDED as i32;

static HOSTS: Shared<Vec<Host>> = Shared::new(|lab| {
    // The lab's router is in a second network too, and holds two addresses that the hosts will ask for.
    lab.sh("for it in 10.78.0.1/23 10.77.0.9/24 'fd77::1/64 nodad' 'fd77::9/64 nodad'; do ip address add $it dev br0; done")?;
    in_parallel(MANAGERS.into_iter().zip(21..), |(manager, octet)| {
        boot(lab, manager, octet, "MORE=yes")
    })
});

fn request(host: &Host, rollout: &str, address: &str) -> Network {
    Network {
        rollout: rollout.into(),
        run: format!("{rollout}.1"),
        node: host.name().into(),
        node_address: host.address().to_string(),
        new_address: address.into(),
        patience_seconds: 60,
        ..Network::default()
    }
}

fn call(host: &Host, call: Call) -> Result<Outcome> {
    host.write("/root/step/call", BuiltInCall { call: Some(call) }.encode_to_vec())?;
    host.run("/opt/noderoll/noderoll-agent built-in /root/step")
}

fn step(request: &Network) -> BuiltIn {
    BuiltIn { step: Some(built_in::Step::Network(request.clone())) }
}

fn prepare(host: &Host, request: &Network) -> Result<Outcome> {
    call(host, Call::Prepare(Preparation { steps: vec![step(request)], reboot_if_required: false }))
}

fn apply(host: &Host, request: &Network) -> Result<Outcome> {
    call(host, Call::Apply(step(request)))
}

fn undo(host: &Host, request: &Network) -> Result<Outcome> {
    let (run, new_address) = (format!("{}.2", request.rollout), String::new());
    apply(host, &Network { stage: Stage::Undo.into(), run, new_address, ..request.clone() })
}

fn revert(host: &Host, request: &Network) -> Result<()> {
    apply(host, &Network { stage: Stage::Revert.into(), ..request.clone() })?.exited(0).map(drop)
}

fn octet(host: &Host) -> u8 {
    host.address().octets()[3]
}

fn on_each(test: impl Fn(&Lab, &Host) -> Result<()> + Sync) -> Result<()> {
    HOSTS.test(|lab, hosts| each(hosts, |host| test(lab, host)))
}

/// The test must leave each host as it found it.
fn each(hosts: &[Host], test: impl Fn(&Host) -> Result<()> + Sync) -> Result<()> {
    let outcomes = in_parallel(hosts, |host| {
        let before = state(host)?;
        let outcome = test(host).and_then(|()| require_state(host, &before));
        Ok(outcome.err().map(|cause| format!("{}: {cause:#}", host.name())))
    })?;
    let failures: Vec<_> = outcomes.into_iter().flatten().collect();
    anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_move_to_another_network_lasts_and_is_rolled_back_around_later_edits() -> Result<()> {
    on_each(|_, host| {
        let (name, address) = (format!("new-{}", host.name()), format!("10.78.1.{}", octet(host)));
        let moved = Network {
            new_name: name.clone(),
            prefix_length: Some(23),
            gateway: "10.78.0.1".into(),
            nameservers: vec!["10.78.0.53".into()],
            ..request(host, "move", &address)
        };
        host.write(
            "/etc/keepalived/keepalived.conf",
            format!("unicast_src_ip {}\n", host.address()),
        )?;
        prepare(host, &moved)?.exited(0)?;
        apply(host, &moved)?.exited(0)?.mentions("is left in /etc/keepalived/keepalived.conf\n")?;
        let holds = || {
            let now = host
                .run(crate::STATE)?
                .mentions(&format!("{name}\n"))?
                .mentions(&format!("host0 {address}/23"))?;
            now.mentions(&format!("host0 10.77.0.{}/24", octet(host) + 30))?
                .mentions(&format!("host0 fd77::{}/64", octet(host)))?
                .mentions("default via 10.78.0.1")?
                .mentions("10.50.0.0/16 via 10.78.0.1")?
                .mentions("nameserver 10.78.0.53")?;
            host.sh(&format!(
                "grep -qw {name} /etc/hosts; [ -z \"$(ip -o address show to {})\" ]",
                host.address()
            ))
        };
        holds()?;
        // As after a power cut between two files, the step runs again.
        host.write("/etc/hostname", host.name())?;
        apply(host, &moved)?.exited(0)?;
        // With a new id, cloud-init does all that it does for a new machine.
        host.run("sed -i s/first/second/ /var/lib/cloud/seed/nocloud/meta-data")?;
        power_cycle(host)?;
        wait_for("the new settings", host.patience(), holds)?;
        prepare(host, &Network { rollout: "again".into(), ..moved.clone() })?.exited(UNNEEDED)?;

        host.sh("cp /etc/hosts /root; sed -i 's/new-[a-z-]*/other/' /etc/hosts")?;
        undo(host, &moved)?.exited(1)?.mentions("/etc/hosts has been changed since")?;
        host.sh("cp /root/hosts /etc; echo 10.1.1.1 later >>/etc/hosts")?;
        undo(host, &moved)?.exited(0)?;
        host.sh("grep -q later /etc/hosts; sed -i /later/d /etc/hosts").map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_an_address_in_use_is_refused_and_a_silent_gateway_is_reverted() -> Result<()> {
    on_each(|_, host| {
        for taken in ["10.77.0.9", "fd77::9"] {
            let taken = request(host, "taken", taken);
            prepare(host, &taken)?
                .exited(1)?
                .mentions("is in use on host0, by the machine with the MAC address 02:77")?;
            apply(host, &taken)?.exited(1)?.mentions("is in use")?;
        }
        let address = format!("10.77.0.{}", octet(host) + 100);
        let wrong = Network {
            gateway: "10.77.0.254".into(),
            patience_seconds: 10,
            new_name: "new".into(),
            ..request(host, "wrong", &address)
        };
        apply(host, &wrong)?
            .exited(1)?
            .mentions("the gateway 10.77.0.254 does not answer on host0")?;
        revert(host, &wrong)?;

        // The second address stays, and the host's traffic comes from the new one.
        let near = request(host, "near", &address);
        apply(host, &near)?.exited(0)?;
        host.run("ip route get 10.77.0.1")?.mentions(&format!("src {address} "))?;
        revert(host, &near)?;

        let address = format!("fd77::1:{}", octet(host));
        let six = Network { gateway: "fd77::1".into(), ..request(host, "six", &address) };
        apply(host, &six)?.exited(0)?;
        host.run(&format!("{}; ip -6 route", crate::STATE))?
            .mentions(&format!("host0 {address}/64"))?
            .mentions(&format!("host0 {}/24", host.address()))?
            .mentions("default via fd77::1")?;
        undo(host, &six)?.exited(0).map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_gateway_that_answers_and_does_not_forward_is_found_out() -> Result<()> {
    HOSTS.test(|lab, hosts| {
        let (host, idler) = (&hosts[0], &hosts[4]);
        lab.sh("ip address add 10.88.0.53/32 dev lo")?;
        let listen = ["-m", "http.server", "--bind", "10.88.0.53", "53"];
        let mut nameserver = lab.spawn("nameserver", lab.command("python3").args(listen))?;
        wait_for("the nameserver", host.patience(), || host.sh("</dev/tcp/10.88.0.53/53"))?;
        idler.sh("echo 0 >/proc/sys/net/ipv4/ip_forward")?;
        each(&hosts[..1], |host| {
            let wrong = Network {
                gateway: idler.address().to_string(),
                nameservers: vec!["10.88.0.53".into()],
                patience_seconds: 5,
                ..request(host, "idle", "")
            };
            apply(host, &wrong)?
                .exited(1)?
                .mentions("the nameserver 10.88.0.53 can no longer be reached")?;
            revert(host, &wrong)
        })?;
        nameserver.kill()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_link_goes_to_dhcp_and_keeps_its_lease_as_a_fixed_address() -> Result<()> {
    HOSTS.test(|lab, hosts| {
        let settings = "interface br0\nstart 10.77.0.200\nend 10.77.0.220\nlease_file /dev/null\npidfile /dev/null\n\
            option subnet 255.255.255.0\noption router 10.77.0.1\noption dns 10.77.0.54\noption mtu 1400\n";
        lab.write("udhcpd.conf", settings)?;
        let serve = r#"exec "$(head -n 1 layers)/bin/busybox" udhcpd -f -a 100 udhcpd.conf"#;
        let mut server = lab.spawn("dhcp", lab.command("sh").args(["-c", serve]))?;
        each(hosts, |host| {
            let leased = || host.sh("ip -o -4 address show host0 dynamic | grep -o '10.77.0.2[0-9][0-9]/' | tr -d /");
            let resolver = host.read("/etc/resolv.conf")?;
            let auto = request(host, "auto", "auto");
            apply(host, &auto)?.exited(0)?;
            let lease = leased()?;
            assert!(lease.starts_with("10.77.0.2"), "{}: {lease}", host.name());

            let mtu = || host.read("/sys/class/net/host0/mtu");
            let leased_mtu = mtu()?;
            let pin = Network { node_address: lease.clone(), ..request(host, "pin", &lease) };
            apply(host, &pin)?.exited(0)?.mentions("(DHCP) ->")?;
            power_cycle(host)?;
            let is_fixed = format!("ip -o address show host0 permanent | grep -qF {lease}/24; ip route | grep -q '^default via 10.77.0.1 '");
            wait_for("the fixed address", host.patience(), || host.sh(&is_fixed))?;
            assert_eq!((leased()?, mtu()?), (String::new(), leased_mtu), "{}", host.name());
            let elsewhere = Network { stage: Stage::Undo.into(), run: "pin.2".into(), new_address: "10.77.0.199".into(), ..pin.clone() };
            apply(host, &elsewhere)?.exited(1)?.mentions("did not get 10.77.0.199 back")?;
            undo(host, &pin)?.exited(0)?;
            assert_ne!(leased()?, "");
            undo(host, &auto)?.exited(0)?;
            assert_eq!(host.read("/etc/resolv.conf")?, resolver, "{}", host.name());
            Ok(())
        })?;
        server.kill()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_bond_and_its_vlan_are_renumbered_and_stay_up() -> Result<()> {
    alone(|lab| {
        let vm = lab.boot_virtual_machine_with_network_managers("vm", 21)?;
        let bond = |line: String| script(&vm, "bond", &line);
        let reaches = |from: &str, to: &str| {
            let ping = format!(
                "ip route | grep -q '^default via {to} dev bond0.40'; busybox ping -c 1 -I {from} {to}"
            );
            wait_for(&format!("{from} to reach {to}"), vm.patience(), || vm.sh(&ping))
        };
        bond("bond router start".into())?;
        for manager in ["networkd", "netplan", "nm", "ifupdown"] {
            bond(format!("bond {manager} write && bond {manager} start"))?;
            reaches("10.40.0.5", "10.40.0.1")?;
            // netplan writes all of its files anew, so systemd-networkd adds the member to the bond again.
            let links = if manager == "netplan" { "bond0*" } else { "{member,bond0*}" };
            let downs = &format!("cat /sys/class/net/{links}/{{ifindex,carrier_down_count}}");
            let before = vm.sh(downs)?;
            let of = |rollout, old: &str, new| Network {
                node_address: old.into(),
                ..request(&vm, &format!("{manager}-{rollout}"), new)
            };
            let moved =
                Network { gateway: "10.41.0.1".into(), ..of("vlan", "10.40.0.5", "10.41.0.7") };
            println!("{}", apply(&vm, &moved)?.exited(0)?.stdout);
            println!("{}", apply(&vm, &of("bond", "10.39.0.5", "10.39.0.7"))?.exited(0)?.stdout);
            reaches("10.41.0.7", "10.41.0.1")?;
            assert_eq!(vm.sh(downs)?, before, "{manager}");

            bond(format!("bond {manager} stop && bond {manager} start"))?;
            reaches("10.41.0.7", "10.41.0.1")?;
            vm.run("ip -o address show bond0")?.mentions("10.39.0.7/24")?;
            bond(format!("bond {manager} stop && bond {manager} remove"))?;
        }
        Ok(())
    })
}
