//! Making a machine and deleting one, so that no crash leaks it or makes it twice.

use anyhow::{Context, Result, ensure};
use noderoll_engine::Wait;
use noderoll_engine::pools::{Machine, Standing};
use tokio::time::timeout;

use super::Worker;
use crate::drivers::{self, Driver};

impl Worker {
    pub(super) async fn provide(&self, machine: &Machine) -> Result<()> {
        let (control, host) = (&self.control, &self.host);
        if !machine.is_made {
            return control.record_machine(host, machine).await;
        }
        ensure!(
            self.begins_here(&self.id).await,
            "another coordinator began to make it, and has its driver's files; check for the machine by hand"
        );
        let (driver, log) = (self.driver(machine).await?, self.scribe("driver", "its driver"));
        if driver.was_tried_before(&self.id) {
            driver
                .delete(&log)
                .await
                .context("what an earlier attempt left could not be deleted")?;
            control.strike_off(host).await?;
        }
        control.record_machine(host, machine).await?;
        let patience = driver.timeout();
        let bootstrap = control.bootstrap(host, machine, patience.plus(patience)).await?;
        driver.create(&self.id, &bootstrap, &log).await?;
        self.waiting(Wait::For("its agent to enrol".into()));
        let enrolled = timeout(patience.duration(), control.hub.next_session(host)).await;
        enrolled.map(drop).ok().with_context(|| {
            format!(
                "it runs, but no agent enrolled from it within {patience}; \
                 check that it runs the enrolment script, and can reach the coordinator"
            )
        })
    }

    pub(super) async fn destroy(&self, or_revoke: bool) -> Result<()> {
        let (control, log) = (&self.control, self.scribe("driver", "its driver"));
        let Some(machine) = control.machine(&self.host).await else { return Ok(()) };
        // A host that its driver cannot stop may come back, and must then be cleaned.
        if !machine.is_made || or_revoke && machine.lasting_host().is_some() {
            return control.set_standing(&self.host, Standing::Revoked).await;
        }
        // Without them a driver would find nothing to delete, and the machine would be lost track of.
        let files = drivers::directory(&control.paths.data, &machine);
        let lacks_its_files = machine.standing == Standing::Member
            && control.is_enrolled(&self.host).await
            && !files.exists();
        ensure!(
            or_revoke || !lacks_its_files,
            "{} is missing; copy it from the coordinator that made the machine",
            files.display()
        );
        if lacks_its_files {
            return control.set_standing(&self.host, Standing::Revoked).await;
        }
        control.set_standing(&self.host, Standing::Retiring).await?;
        match async { self.driver(&machine).await?.delete(&log).await }.await {
            Err(cause) if or_revoke => {
                log(&format!(
                    "The machine could not be deleted ({cause:#}), and is revoked instead.\n"
                ));
                control.set_standing(&self.host, Standing::Revoked).await
            }
            deleted => deleted,
        }
    }

    /// Its credential may be in a cluster that has yet to be listed, as after a restart.
    async fn driver(&self, machine: &Machine) -> Result<Driver> {
        self.control.await_clusters().await;
        self.control.driver_for(machine).await
    }
}
