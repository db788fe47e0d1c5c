//! A steady stream of HTTP requests, to learn whether a rollout loses any.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::{Lab, PATIENCE, wait_for};

const PAUSE: Duration = Duration::from_millis(50);

/// A slow answer from a loaded machine is not a lost one.
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

/// Requests are spread at random, so this many in a row show that every way to a small Service is open.
const WARM_UP_REQUESTS: usize = 20;

pub struct Traffic {
    stop: Sender<()>,
    thread: JoinHandle<Result<Tally>>,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub answered: usize,
    /// When and how each lost request failed.
    pub failures: Vec<String>,
}

impl Traffic {
    /// Waits until the port answers, then asks for `/` over and over, each time on a new connection.
    pub fn start(lab: &Lab, address: Ipv4Addr, port: u16) -> Result<Self> {
        let target = SocketAddr::from((address, port));
        let warm_up = move || (0..WARM_UP_REQUESTS).try_for_each(|_| request(target));
        finish(lab.thread(move || wait_for(&format!("{target} to answer"), PATIENCE, warm_up))?)?;

        let (stop, stopped) = mpsc::channel();
        let thread = lab.thread(move || {
            let (start, mut tally) = (Instant::now(), Tally::default());
            while stopped.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                match request(target) {
                    Ok(()) => tally.answered += 1,
                    Err(error) => {
                        tally.failures.push(format!("after {:.1?}: {error}", start.elapsed()))
                    }
                }
            }
            Ok(tally)
        })?;
        Ok(Self { stop, thread })
    }

    pub fn stop(self) -> Result<Tally> {
        drop(self.stop);
        finish(self.thread)
    }
}

impl Tally {
    /// Fails unless there were requests and every one was answered.
    pub fn none_lost(&self) -> Result<()> {
        ensure!(self.answered > 0 && self.failures.is_empty(), "requests were lost: {self:#?}");
        Ok(())
    }
}

fn finish<T>(thread: JoinHandle<Result<T>>) -> Result<T> {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

fn request(target: SocketAddr) -> Result<()> {
    let mut stream = TcpStream::connect_timeout(&target, REQUEST_DEADLINE)?;
    stream.set_read_timeout(Some(REQUEST_DEADLINE))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    ensure!(answer.split(' ').nth(1) == Some("200"), "the answer was {answer:?}");
    Ok(())
}
