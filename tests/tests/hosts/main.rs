//! The operator's day, on three workers whose agents real Ansible has installed from the .deb.

#![cfg(test)]

mod ansible;
mod guides;
mod install;
mod puppet;
mod requests;
mod seeing;

use anyhow::Result;
use noderoll_tests::{Coordinator, Fleet, Lab, Outcome, Run, Shared, repository, require};

static FLEET: Shared<Fleet> = Shared::new(|lab| {
    let (cluster, workers) = std::thread::scope(|scope| {
        let tools = scope.spawn(|| {
            require(&["ansible-playbook:ansible-core"])?;
            lab.offer_packages()?;
            lab.command("ansible-galaxy")
                .args(["collection", "install"])
                .arg(repository("ansible"))
                .succeed()
        });
        Fleet::without_noderoll(lab, 3).and_then(|formed| tools.join().unwrap().map(|_| formed))
    })?;
    let coordinator = Coordinator::start(&cluster)?;
    let ssh = repository("tests/standins/ssh");
    let settings = format!(
        "ansible_ssh_executable={}\nansible_ssh_transfer_method=piped\nansible_pipelining=true\nansible_user=root\nansible_python_interpreter=/usr/bin/python3",
        ssh.display()
    );
    lab.write("inventory", format!("[workers]\nw[1:3]\n[workers:vars]\n{settings}\n"))?;
    install(lab)?.exited(0)?;
    for worker in &workers {
        coordinator.wait_host(worker.name(), "to be bound", |host| {
            host["connected"] == true && host["node"] == worker.name()
        })?;
    }
    Ok(Fleet { server: cluster.server().clone(), cluster, coordinator, workers })
});

fn playbook(lab: &Lab, file: impl AsRef<std::ffi::OsStr>, variables: &str) -> Result<Outcome> {
    let mut command = lab.command("ansible-playbook");
    command.env("NODEROLL_CONFIG", lab.dir().join("coordinator/admin.yaml"));
    command.args(["-i", "inventory", "-e", variables]).arg(file).outcome()
}

fn install(lab: &Lab) -> Result<Outcome> {
    let package = lab.sh("echo $LAB/programs/packages/noderoll-agent_*.deb")?;
    playbook(
        lab,
        repository("examples/ansible/install.yml"),
        &format!("coordinator={} package={package}", Coordinator::address()),
    )
}
