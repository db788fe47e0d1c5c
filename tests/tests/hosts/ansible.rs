//! The collection, under Debian's `ansible-playbook`.

use anyhow::Result;
use noderoll_tests::{Host, OutageWatch, example, in_parallel, repository};

use crate::{FLEET, install, playbook};

#[test]
#[ignore = "needs root and the lab"]
fn a_second_install_changes_nothing() -> Result<()> {
    FLEET.test(|lab, fleet| {
        assert_eq!(install(lab)?.success()?.matches(" changed=0 ").count(), 3);
        assert_eq!(fleet.coordinator.host("w1")?["labels"]["managed-by"], "ansible");
        fleet.workers[0].run("journalctl | grep -F nr1.")?.exited(1).map(drop)
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn three_workers_ask_at_once_and_reboot_one_at_a_time() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let lockstep = lab.write(
            "lockstep.yml",
            example("ansible/change.yml")?.replace("host_pinned", "linear"),
        )?;
        playbook(lab, lockstep, "{}")?
            .exited(2)?
            .mentions("Give it `strategy: host_pinned` or `serial: 1`")?;

        let (boots, watch) =
            (in_parallel(&fleet.workers, Host::boot_id)?, OutageWatch::start(&fleet.cluster)?);
        playbook(lab, repository("examples/ansible/change.yml"), "{}")?.exited(0)?;
        let (outages, rebooted) = (watch.stop()?, in_parallel(&fleet.workers, Host::boot_id)?);
        assert_eq!((outages.most_at_once, outages.order.len()), (1, 3));
        assert!(boots.iter().all(|boot| !rebooted.contains(boot)));
        let last = fleet
            .coordinator
            .expect(0, &format!("report file-limits@{} -o json", outages.order[2]))?
            .json()?;
        assert!(
            last["nodes"][0]["queuedFor"].to_string().contains("a slot"),
            "it asked while another was out: {last}"
        );

        let again = playbook(lab, repository("examples/ansible/change.yml"), "{}")?.success()?;
        assert_eq!(
            (again.matches(" changed=0 ").count(), in_parallel(&fleet.workers, Host::boot_id)?),
            (3, rebooted)
        );
        fleet.cluster.require_no_traces()
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn a_failing_task_or_handler_leaves_its_node_cordoned_until_the_play_is_run_again() -> Result<()> {
    FLEET.test(|lab, fleet| {
        lab.write(
            "roles/fussy/tasks/main.yml",
            "- {name: Be picky, command: 'test {{ mended }} -gt 0', notify: Be fussy}",
        )?;
        lab.write(
            "roles/fussy/handlers/main.yml",
            "- {name: Be fussy, assert: {that: mended | int > 1}}",
        )?;
        let role = "{role: noderoll.hosts.change, noderoll_change: fussy, noderoll_roles: [fussy]}";
        let play = lab.write(
            "fussy.yml",
            format!("- {{hosts: w1, gather_facts: false, serial: 1, roles: [{role}]}}"),
        )?;

        for (variables, reason) in
            [("mended=0", "the task 'Be picky' failed"), ("mended=1", "a handler failed")]
        {
            playbook(lab, &play, variables)?.exited(2)?.mentions("the node stays cordoned")?;
            fleet.coordinator.expect(0, "status fussy@w1")?.mentions(reason)?;
            assert!(fleet.cluster.is_cordoned("w1")?);
        }

        playbook(lab, &play, "mended=2")?.exited(0)?;
        fleet.cluster.require_no_traces()
    })
}
