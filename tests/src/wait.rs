//! Waiting, always with a deadline, and doing several slow things at once.

use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

/// Enough for anything that normally takes seconds, on a machine that is busy compiling.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Most probes start a program or two, so a shorter pause would slow what they wait for.
const PAUSE: Duration = Duration::from_millis(300);

/// Repeats `probe` until it succeeds. At the deadline, its last error is given as the cause.
pub fn wait_for<T>(
    what: &str,
    patience: Duration,
    mut probe: impl FnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        match probe() {
            Ok(value) => return Ok(value),
            Err(error) if Instant::now() >= deadline => {
                return Err(error.context(anyhow!("waited {patience:?} for {what}")));
            }
            Err(_) => thread::sleep(PAUSE),
        }
    }
}

/// Repeats `probe` until it gives true.
pub fn wait_until(
    what: &str,
    patience: Duration,
    mut probe: impl FnMut() -> Result<bool>,
) -> Result<()> {
    wait_for(what, patience, || {
        ensure!(probe()?, "it did not happen");
        Ok(())
    })
}

/// Calls `work` for each item on a thread of its own, and gives the results in order.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}
