//! The real coordinator, store, gRPC and TLS, with thousands of simulated agents.

mod agents;
mod api;
mod cluster;
mod objects;
mod real_api;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use noderoll_tests::{Fleet, Installation, PATIENCE, alone, end_the_kept_lab, rollout, wait_for};
use procfs::process::Process;

use self::agents::Agents;
use self::objects::PODS_PER_NODE;
use crate::figures::{Figures, quantile, seconds};

pub fn simulated(sizes: [usize; 2], rounds: u32) -> Result<()> {
    let mut figures = Figures::new("With a simulated API server", &sizes.map(heading));
    // It would take its share of the cores.
    end_the_kept_lab();
    for (column, nodes) in sizes.into_iter().enumerate() {
        let (server, kubeconfig) = (api::Server::start(nodes)?, tempfile::NamedTempFile::new()?);
        std::fs::write(&kubeconfig, server.kubeconfig())?;
        let mut trial = Trial::start(kubeconfig.path(), nodes)?;
        let mut note = |measure, value| figures.note(measure, column, value);
        trial.plan_and_restart(rounds, &mut note)?;
        trial.roll(&mut note)?;
        note("Most nodes out at once", server.most_cordoned() as f64);
        note("Coordinator's peak MiB", trial.peak_memory()?);
    }
    figures.print();
    Ok(())
}

/// It has Node and Pod objects and no kubelets, so nothing is rolled.
pub fn with_a_real_api(nodes: usize, rounds: u32) -> Result<()> {
    alone(|lab| {
        let (cluster, _) = Fleet::without_noderoll(lab, 0)?;
        real_api::stop_controllers(&cluster)?;
        let measuring = lab.thread(move || {
            let mut figures = Figures::new("With a real API server", &[heading(nodes)]);
            real_api::populate(cluster.kubeconfig(), nodes)?;
            let mut trial = Trial::start(&cluster.coordinators_kubeconfig(), nodes)?;
            let mut note = |measure, value| figures.note(measure, 0, value);
            trial.plan_and_restart(rounds, &mut note)?;
            note("Coordinator's peak MiB", trial.peak_memory()?);
            figures.print();
            Ok(())
        })?;
        measuring.join().map_err(|_| anyhow!("the benchmark panicked"))?
    })
}

fn heading(nodes: usize) -> String {
    format!("{nodes} nodes, {} pods", nodes * PODS_PER_NODE)
}

struct Trial {
    installation: Installation,
    agents: Agents,
    /// Of the coordinators that were killed.
    earlier_peak: f64,
}

impl Trial {
    fn start(kubeconfig: &Path, nodes: usize) -> Result<Self> {
        let installation =
            Installation::start(&["--kubeconfig", &kubeconfig.display().to_string()])?;
        // A canary of the full width, so that the window need not grow first.
        let (out, steps) = (nodes / 10, "steps: [{hook: first}, {hook: second}]");
        let pace = [format!("maxUnavailable: {out}"), format!("canary: {{count: {out}}}")];
        let selector = "nodes: {selector: simulated}";
        for (name, spec) in
            [("wide", &[selector, steps, &pace[0], &pace[1]][..]), ("narrow", &[selector, steps])]
        {
            std::fs::write(installation.path(name), rollout(name, spec))?;
        }
        let agents = Agents::start(&installation, nodes)?;
        let trial = Self { installation, agents, earlier_peak: 0.0 };
        trial.agents.wait_connected_since(None)?;
        trial.wait_in_sight().map(|()| trial)
    }

    fn plan_and_restart(
        &mut self,
        rounds: u32,
        note: &mut impl FnMut(&'static str, f64),
    ) -> Result<()> {
        for _ in 0..rounds {
            let plan = |file| seconds(|| self.installation.expect(0, &format!("plan -f {file}")));
            note("Seconds to plan, a tenth at a time", plan("wide")?);
            note("Seconds to plan, one at a time", plan("narrow")?);
            self.earlier_peak = self.peak_memory()?;
            let killed_at = Instant::now();
            self.installation.restart()?;
            let last = self.agents.wait_connected_since(Some(killed_at))?;
            note("Seconds until every agent is back", (last - killed_at).as_secs_f64());
            self.wait_in_sight()?;
            note("Seconds until the cluster is listed too", killed_at.elapsed().as_secs_f64());
        }
        Ok(())
    }

    fn roll(&self, note: &mut impl FnMut(&'static str, f64)) -> Result<()> {
        let before = self.processor_time()?;
        let taken = seconds(|| self.installation.expect(0, "apply --yes --wait -o json -f wide"))?;
        note("Seconds for the rollout", taken);
        note("Coordinator's processor seconds for it", self.processor_time()? - before);
        let mut gaps: Vec<_> =
            self.agents.gaps()?.iter().map(|gap: &Duration| gap.as_secs_f64() * 1000.0).collect();
        gaps.sort_by(f64::total_cmp);
        let at = |share| quantile(&gaps, share).context("no step ran");
        note("Milliseconds from an outcome to the next command, median", at(0.5)?);
        note("The same, 99th percentile", at(0.99)?);
        Ok(())
    }

    fn wait_in_sight(&self) -> Result<()> {
        wait_for("the cluster to be listed", PATIENCE, || {
            let clusters = self.installation.expect(0, "get clusters -o json")?.json()?;
            ensure!(clusters[0]["trouble"].is_null(), "{clusters}");
            Ok(())
        })
    }

    fn coordinator(&self) -> Result<Process> {
        Ok(Process::new(self.installation.serve.id().cast_signed())?)
    }

    fn peak_memory(&self) -> Result<f64> {
        let kib = self.coordinator()?.status()?.vmhwm.context("the coordinator has ended")?;
        Ok(self.earlier_peak.max(kib as f64 / 1024.0))
    }

    fn processor_time(&self) -> Result<f64> {
        let stat = self.coordinator()?.stat()?;
        Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
    }
}
