//! The built-in tests of `needed`. They go by the host's own clock.

use anyhow::{Context, Result};
use jiff::Timestamp;
use noderoll_proto::terminal::say;
use noderoll_proto::v1;

use crate::distribution;
use crate::host::boot;

pub async fn any_holds(tests: &v1::Tests) -> Result<bool> {
    let now = Timestamp::now().as_second();
    let mut holds = false;
    if let Some(limit) = tests.uptime_over_seconds {
        let booted_at = boot::booted_at()?;
        say(format!("it has been up since {}", Timestamp::from_second(booted_at)?));
        holds |= booted_at.saturating_add_unsigned(limit) < now;
    }
    if let Some(within) = tests.certificates_expire_within_seconds {
        let expiry = distribution::first_expiry(&distribution::installed().await?.1)?;
        let expiry =
            expiry.context("noderoll cannot find its distribution's certificates; use a hook")?;
        say(format!("its first certificate expires at {expiry}"));
        holds |= expiry.as_second() <= now.saturating_add_unsigned(within);
    }
    Ok(holds || tests.reboot_required && boot::reboot_is_required().await?)
}
