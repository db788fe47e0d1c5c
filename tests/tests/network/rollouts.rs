//! The step in a rollout.

use anyhow::Result;
use noderoll_tests::{Cluster, Coordinator, WORKERS, alone, in_parallel, rollout};

use crate::{boot, require_state, state};

const MANAGERS: [&str; 4] = ["networkd", "netplan", "nm", "ifupdown"];

#[test]
#[ignore = "needs root and the lab"]
fn slow_with_each_manager_a_wrong_gateway_reverts_and_the_right_one_lasts() -> Result<()> {
    alone(|lab| {
        let server = lab.boot("cp1", 11)?;
        let workers = in_parallel(MANAGERS.into_iter().zip(21..), |(manager, octet)| {
            boot(lab, manager, octet, "")
        })?;
        let cluster = Cluster::form(lab, &server, &workers)?;
        let coordinator = Coordinator::start(&cluster)?;
        coordinator.enrol_nodes(workers.iter().chain([&server]), &[])?;
        let states = in_parallel(&workers, state)?;
        let address_of = |node: &str| -> Result<_> {
            Ok(cluster.node(node)?["status"]["addresses"][0]["address"].clone())
        };
        let require_old = || {
            workers.iter().zip(&states).try_for_each(|(host, before)| {
                assert_eq!(address_of(host.name())?, host.address().to_string());
                require_state(host, before)
            })
        };
        let overrides = MANAGERS
            .iter()
            .zip(121..)
            .map(|(it, octet)| format!("{it}: {{name: new-{it}, address: 10.77.0.{octet}}}"));
        let overrides = format!("overrides: {{{}}}", overrides.collect::<Vec<_>>().join(", "));
        let file = |network: &str| {
            let steps = format!("steps: [{{network: {network}}}, {{reboot: Always}}]");
            rollout(
                "renumber",
                &[
                    WORKERS,
                    "method: Rejoin",
                    "maxUnavailable: 4",
                    "canary: {count: 4}",
                    &steps,
                    &overrides,
                ],
            )
        };

        // The coordinator is in the hosts' own network, so they would reach it through any gateway.
        let wrong = file("{gateway: 10.77.0.254, unlessReconnectedWithin: 20s}");
        let outcome =
            coordinator.apply(&wrong)?.exited(1)?.mentions("10.77.0.254 does not answer now")?;
        println!("{}", outcome.stdout);
        for manager in MANAGERS {
            coordinator.wait_status(
                "renumber",
                manager,
                "reverted its change: the gateway 10.77.0.254 does not answer",
            )?;
            cluster.wait_ready(manager)?;
            assert!(cluster.is_cordoned(manager)?);
        }
        require_old()?;

        let boots = in_parallel(&workers, |host| host.boot_id())?;
        coordinator.begin(&file("{}"))?;
        MANAGERS
            .iter()
            .try_for_each(|it| coordinator.expect(0, &format!("retry renumber {it}")).map(drop))?;
        coordinator.expect(0, "watch renumber")?;
        for ((host, boot), octet) in workers.iter().zip(boots).zip(121..) {
            let name = format!("new-{}", host.name());
            assert_ne!(host.boot_id()?, boot);
            assert_eq!(host.sh("hostname")?, name);
            assert_eq!(address_of(&name)?, format!("10.77.0.{octet}"));
        }
        println!("{}", coordinator.expect(0, "logs new-nm")?.stdout);

        coordinator.expect(0, "rollback renumber --wait")?;
        require_old()?;
        cluster.require_no_traces()
    })
}
