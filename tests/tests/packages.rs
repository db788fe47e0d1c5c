//! The `packages` step with the real apt, dnf and zypper, on a host with no cluster. `hosts/guides.rs` has it in a rollout.

#![cfg(test)]

use anyhow::Result;
use noderoll_proto::v1::built_in_call::Call;
use noderoll_proto::v1::{self, built_in};
use noderoll_tests::{Host, Outcome, PATIENCE, alone, wait_until};
use prost::Message;

const UNNEEDED: i32 = noderoll_proto::UNNEEDED as i32;
/// `fixed` has a security fix, and a still newer version among the other updates. `plugin` needs the new kubelet.
const REPOSITORIES: &str = "
    for name in fixed plain kubelet kubeadm plugin; do package installed $name 1; done
    package security fixed 2; publish security fixed 2
    package updates fixed 3; package updates kubelet 2; package updates kubeadm 2
    package updates plugin 2 true kubelet; package updates helper 2; package updates plain 2 true helper; publish updates
    subscribe security updates";
const NAMES: [&str; 6] = ["fixed", "plain", "helper", "kubelet", "kubeadm", "plugin"];

struct Manager {
    format: &'static str,
    family: Option<&'static str>,
    install: &'static str,
    hold_kubeadm: &'static str,
    /// It fails unless kubeadm is held.
    is_held: &'static str,
    /// It holds the lock until /root/go exists.
    lock: &'static str,
    break_database: &'static str,
}

fn packages(security_only: bool, names: &[&str]) -> v1::BuiltIn {
    let names = names.iter().map(|it| (*it).to_owned()).collect();
    v1::BuiltIn { step: Some(built_in::Step::Packages(v1::Packages { security_only, names })) }
}

fn call(host: &Host, call: Call) -> Result<Outcome> {
    host.write("/root/step/call", v1::BuiltInCall { call: Some(call) }.encode_to_vec())?;
    host.run("noderoll-agent built-in /root/step </dev/null >/root/said 2>&1 || status=$?; cat /root/said; exit ${status:-0}")
}

fn prepare(host: &Host, step: &v1::BuiltIn) -> Result<Outcome> {
    call(
        host,
        Call::Prepare(v1::Preparation { steps: vec![step.clone()], reboot_if_required: false }),
    )
}

fn apply(host: &Host, step: &v1::BuiltIn) -> Result<Outcome> {
    call(host, Call::Apply(step.clone()))
}

impl Manager {
    /// The version of each of `NAMES`, or a dash.
    fn versions(&self, host: &Host) -> Result<String> {
        let query = match self.format {
            "deb" => "dpkg-query --show --showformat='${Version}'",
            _ => "rpm --query --queryformat='%{VERSION}'",
        };
        host.sh(&format!(
            "for name in {}; do version=$({query} $name) || version=-; printf %s $version; done",
            NAMES.join(" ")
        ))
    }

    fn does_its_job(&self) -> Result<()> {
        alone(|lab| {
            let host = &lab.boot("h1", 21)?;
            host.install_agent()?;
            self.family.map_or(Ok(()), |family| host.pose_as(lab, family))?;
            host.with_packages(self.format, REPOSITORIES)?;
            host.sh(&format!(
                "{}; {}; echo own >/etc/plain.conf",
                self.install, self.hold_kubeadm
            ))?;
            let [all, security] = [false, true].map(|only| packages(only, &[]));

            host.sh("mv /srv/security /srv/away")?;
            prepare(host, &all)?.exited(1)?.mentions("security")?;
            host.sh("mv /srv/away /srv/security")?;

            prepare(host, &security)?.exited(0)?;
            assert_eq!(self.versions(host)?, "11-111");
            apply(host, &security)?.exited(0)?.mentions("upgraded fixed from 1")?;
            assert_eq!(self.versions(host)?, "31-111");
            prepare(host, &security)?.exited(UNNEEDED)?;

            prepare(host, &all)?.exited(0)?;
            host.write("/root/lock.py", self.lock)?;
            host.sh("systemd-run -q python3 /root/lock.py; until [ -e /root/locked ]; do sleep 0.1; done")?;
            std::thread::scope(|scope| {
                let applied = scope.spawn(|| apply(host, &all));
                wait_until("the step to wait for the lock", PATIENCE, || {
                    Ok(host.read("/root/said")?.contains("package lock"))
                })?;
                host.write("/root/go", "")?;
                applied.join().unwrap()?.exited(0)?.mentions("installed helper 2")
            })?;
            assert_eq!(self.versions(host)?, "322111");
            assert_eq!(host.read("/etc/plain.conf")?, "own\n");
            prepare(host, &all)?.exited(UNNEEDED)?;

            prepare(host, &packages(false, &["plugin"]))?.exited(1)?;
            apply(host, &packages(false, &["plugin"]))?.exited(1)?;
            let named = packages(false, &["kubeadm", "absent"]);
            prepare(host, &named)?.exited(0)?;
            apply(host, &named)?.exited(0)?;
            assert_eq!(self.versions(host)?, "322121");
            host.sh(self.is_held)?;
            prepare(host, &named)?.exited(UNNEEDED)?;

            host.with_packages(self.format, self.break_database)?;
            prepare(host, &all)?.exited(1)?.mentions("its package database is broken")?;
            apply(host, &all)?.exited(1)?.mentions("its package database is broken").map(drop)
        })
    }
}

macro_rules! holding {
    ($take:literal) => {
        concat!(
            "import fcntl, os, time\n",
            $take,
            "\nopen('/root/locked', 'w')\nwhile not os.path.exists('/root/go'): time.sleep(0.1)"
        )
    };
}

#[test]
#[ignore = "needs root and the lab"]
fn apt_upgrades_what_is_asked_and_no_more() -> Result<()> {
    Manager {
        format: "deb",
        family: None,
        install: "dpkg -i /srv/installed/*.deb",
        hold_kubeadm: "apt-mark hold kubeadm",
        is_held: "test $(apt-mark showhold) = kubeadm",
        lock: holding!(
            "lock = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(lock, fcntl.LOCK_EX)"
        ),
        break_database: "package local broken 1 false; ! dpkg -i /srv/local/*.deb",
    }
    .does_its_job()
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_dnf_upgrades_what_is_asked_and_no_more() -> Result<()> {
    Manager {
        format: "rpm",
        family: Some("rhel fedora"),
        install: "rpm -i /srv/installed/noarch/*.rpm",
        hold_kubeadm: "echo exclude=kubeadm >>/etc/yum.repos.d/lab.repo",
        is_held: "grep exclude=kubeadm /etc/yum.repos.d/lab.repo",
        lock: holding!("open('/var/lib/dnf/rpmdb_lock.pid', 'w').write(str(os.getpid()))"),
        break_database: "rpm -i --force /srv/installed/noarch/fixed-*.rpm",
    }
    .does_its_job()
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_zypper_upgrades_what_is_asked_and_no_more() -> Result<()> {
    Manager {
        format: "rpm",
        family: Some("suse opensuse"),
        install: "rpm -i /srv/installed/noarch/*.rpm",
        hold_kubeadm: "zypper addlock kubeadm",
        is_held: "zypper locks | grep kubeadm",
        lock: holding!("open('/run/zypp.pid', 'w').write(str(os.getpid()))"),
        break_database: "rm -f /var/lib/rpm/rpmdb.sqlite-*; echo damaged >/var/lib/rpm/rpmdb.sqlite",
    }
    .does_its_job()
}

#[test]
#[ignore = "needs root and the lab"]
fn an_upgrade_that_a_power_cut_has_interrupted_is_finished() -> Result<()> {
    alone(|lab| {
        let host = &lab.boot("h1", 21)?;
        host.install_agent()?;
        let script = "package updates sample 1; dpkg -i /srv/updates/*.deb; subscribe updates
                      package updates sample 2 'if mkdir /root/begun; then sleep 600; fi'; publish updates";
        host.with_packages("deb", script)?;
        let all = packages(false, &[]);
        std::thread::scope(|scope| {
            scope.spawn(|| apply(host, &all));
            wait_until("the package's script", PATIENCE, || host.exists("/root/begun"))?;
            host.power_off()
        })?;
        host.power_on()?;
        apply(host, &all)?.exited(0)?;
        assert_eq!(
            host.sh("dpkg-query --show --showformat='${Status} ${Version}' sample")?,
            "install ok installed 2"
        );
        Ok(())
    })
}
