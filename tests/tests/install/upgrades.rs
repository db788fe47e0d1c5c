//! Hosts that have an agent already.

use anyhow::Result;
use noderoll_tests::{UNTIL_RELEASED, rollout};

use crate::{agent_process, install, results, with_no_agents};

#[test]
#[ignore = "needs root and the lab"]
fn slow_an_agent_is_upgraded_while_its_hook_runs_and_never_to_a_worse_one() -> Result<()> {
    with_no_agents(|lab, fleet, w1| {
        let coordinator = &fleet.coordinator;
        assert_eq!(results(fleet, "w1")?, ["Installed"]);
        let (id, first) = (coordinator.host("w1")?["id"].take(), agent_process(w1)?);
        w1.install_counted_hook("change", UNTIL_RELEASED)?;
        coordinator
            .begin(&rollout("change", &["nodes: {names: [w1]}", "steps: [{hook: change}]"]))?;
        w1.wait_runs("change", 1)?;

        lab.sh("{ cat programs/noderoll-agent; echo newer; } >programs/newer")?;
        assert_eq!(results(fleet, "w1 --agent programs/newer")?, ["Upgraded"]);
        let second = agent_process(w1)?;
        assert_ne!(second, first);
        w1.sh(&format!("cmp /proc/{second}/exe /opt/noderoll/newer"))?;
        w1.release_hook()?;
        coordinator.expect(0, "watch change")?;
        assert_eq!((w1.runs("change")?, coordinator.host("w1")?["id"].take()), (1, id));
        coordinator.expect(0, "delete rollout change")?;

        // On this host, only the program that it has now can start.
        let drop_in = "/run/systemd/system/noderoll-agent.service.d/only.conf";
        w1.write(
            drop_in,
            "[Service]\nExecStartPre=cmp /usr/bin/noderoll-agent /opt/noderoll/newer\n",
        )?;
        w1.sh("systemctl daemon-reload")?;
        install(fleet, "w1")?.exited(1)?.mentions("is back in place")?;
        coordinator.wait_connected("w1")?;
        w1.write(drop_in, "[Service]\nExecStart=\nExecStart=/usr/bin/nice noderoll-agent serve\n")?;
        w1.sh("systemctl daemon-reload")?;
        install(fleet, "w1")?.exited(1)?.mentions("starts /usr/bin/nice")?;
        w1.sh(&format!("rm {drop_in}; systemctl daemon-reload"))?;

        w1.write_executable("/usr/bin/noderoll-agent", "#!/bin/sh\necho noderoll-agent 99.0.0\n")?;
        install(fleet, "w1")?.exited(1)?.mentions("its agent is 99.0.0")?;
        assert!(w1.read("/usr/bin/noderoll-agent")?.contains("99.0.0"));
        assert_eq!(results(fleet, "w1 --allow-downgrade")?, ["Upgraded"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs root and the lab"]
fn slow_a_host_keeps_its_id_through_new_settings_and_repairs() -> Result<()> {
    with_no_agents(|_, fleet, w1| {
        let coordinator = &fleet.coordinator;
        let seen = || {
            let mut host = coordinator.host("w1")?;
            assert_eq!(coordinator.get("hosts")?.len(), 2, "it and the server's Node");
            anyhow::Ok((host["id"].take(), host["allowScripts"] == true))
        };
        let stop = |then: &str| {
            w1.sh(&format!("systemctl -q disable --now noderoll-agent; {then}"))?;
            coordinator.wait_host("w1", "to be away", |host| host["connected"] == false)
        };
        assert_eq!(results(fleet, "w1")?, ["Installed"]);
        let (id, allows_scripts) = seen()?;
        assert!(!allows_scripts);

        assert_eq!(results(fleet, "w1 --allow-scripts")?, ["Changed"]);
        stop("")?;
        assert_eq!(results(fleet, "w1")?, ["Changed"]);
        assert_eq!(seen()?, (id.clone(), true));
        w1.sh("systemctl is-enabled noderoll-agent")?;

        stop("rm -r /var/lib/noderoll-agent")?;
        assert_eq!(results(fleet, "w1")?, ["Changed"]);
        assert_eq!(seen()?, (id.clone(), false));

        coordinator.expect(0, "delete host w1")?;
        assert_eq!(results(fleet, "w1")?, ["Changed"]);
        let (new_id, _) = seen()?;
        assert_ne!(new_id, id);

        // The server now looks as if it had been made from the worker's disk.
        let identity = "/var/lib/noderoll-agent/identity.json";
        fleet.server.write(identity, w1.read(identity)?)?;
        assert_eq!(results(fleet, "")?, ["Installed", "Unchanged"]);
        assert_eq!(seen()?.0, new_id);
        assert_ne!(coordinator.host("cp1")?["id"], new_id);
        Ok(())
    })
}
