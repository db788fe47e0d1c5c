//! The `renewCertificates` step.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use async_trait::async_trait;
use jiff::Timestamp;
use noderoll_proto::terminal::say;
use noderoll_proto::v1;
use tokio::time::{Instant, sleep};

use super::{Need, Step};
use crate::distribution::{self, certificates::served_expiry};

/// The kubelet waits up to this long before it starts a container again.
const RESTART_DEADLINE: Duration = Duration::from_secs(6 * 60);
/// A server may start with its new certificate, and then load an old one from the cluster.
const STEADY_FOR: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const NOTHING: &str = "nothing, since its kubelet renews the only certificate that it has";

#[async_trait]
impl Step for v1::Renewing {
    async fn preview(&self) -> Result<String> {
        if distribution::upkeep().await?.certified_endpoints().await?.is_empty() {
            return Ok(NOTHING.into());
        }
        let expiry = distribution::first_expiry(&distribution::installed().await?.1)?;
        let day = expiry.map(|it| format!(", the first of which expires on {}", it.strftime("%F")));
        Ok(format!(
            "renews its certificates{}, and restarts what uses them",
            day.unwrap_or_default()
        ))
    }

    async fn prepare(&self) -> Result<Need> {
        Ok(Need::when(!distribution::upkeep().await?.certified_endpoints().await?.is_empty()))
    }

    async fn apply(&self) -> Result<()> {
        let upkeep = distribution::upkeep().await?;
        let mut before = Vec::new();
        for endpoint in upkeep.certified_endpoints().await? {
            before.push((served_expiry(&endpoint).await.ok(), endpoint));
        }
        if before.is_empty() {
            say(format!("it renews {NOTHING}"));
            return Ok(());
        }
        upkeep.renew_certificates().await?;
        let deadline = Instant::now() + RESTART_DEADLINE;
        for (old, endpoint) in &before {
            await_another(endpoint, *old, deadline).await?;
        }
        sleep(STEADY_FOR).await;
        for (old, endpoint) in before {
            let new = await_another(&endpoint, old, deadline).await?;
            let old = old.map(|it| format!(", in place of {it}")).unwrap_or_default();
            say(format!("{endpoint} serves a certificate that expires at {new}{old}"));
        }
        Ok(())
    }
}

async fn await_another(
    endpoint: &str,
    old: Option<Timestamp>,
    deadline: Instant,
) -> Result<Timestamp> {
    loop {
        let cause = match served_expiry(endpoint).await {
            Ok(new) if Some(new) != old && new > Timestamp::now() => return Ok(new),
            Ok(same) => anyhow!("it still serves one that expires at {same}"),
            Err(cause) => cause,
        };
        if Instant::now() >= deadline {
            bail!("{endpoint} serves no renewed certificate: {cause:#}");
        }
        sleep(POLL_INTERVAL).await;
    }
}
