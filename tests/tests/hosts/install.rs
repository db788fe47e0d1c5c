//! `noderoll install`, beside the agents that Ansible has installed. The `install` tests have the rest.

use anyhow::Result;
use noderoll_tests::Run;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn install_reaches_a_tainted_server_once_and_leaves_a_packages_agent_alone() -> Result<()> {
    FLEET.test(|_, fleet| {
        let (coordinator, server, w1) = (&fleet.coordinator, &fleet.server, &fleet.workers[0]);
        let install = |nodes: &[&str]| {
            coordinator
                .install(&fleet.cluster)
                .args(nodes)
                .args(["-o", "json"])
                .outcome()?
                .exited(0)
        };
        let process = "systemctl show --value --property=MainPID noderoll-agent";
        let packaged = w1.sh(process)?;

        let lines = install(&["cp1", "w1"])?.mentions("a package owns that agent")?.json()?;

        assert_eq!([&lines[0]["result"], &lines[1]["result"]], ["Installed", "Unchanged"]);
        assert_eq!(w1.sh(process)?, packaged);
        assert!(!w1.sh("dpkg --verify noderoll-agent")?.contains("/usr/bin/"));
        assert_eq!(coordinator.host("cp1")?["node"], "cp1");
        assert!(fleet.cluster.list(&["jobs,pods", "-A", "-l", "noderoll/install"])?.is_empty());

        let before = (server.sh(process)?, coordinator.get("audit")?);
        let again = install(&["cp1"])?;
        assert_eq!((&again.json()?[0]["result"], again.stderr.as_str()), (&"Unchanged".into(), ""));
        assert_eq!((server.sh(process)?, coordinator.get("audit")?), before);

        server.remove_agent()?;
        coordinator.expect(0, "delete host cp1").map(drop)
    })
}
