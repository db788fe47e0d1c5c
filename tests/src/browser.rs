//! Headless Chromium, driven over the pipe of its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{PATIENCE, wait_until};

/// It resolves no name, and so reaches nothing but loopback. Its own sandbox does not work for root.
const LAUNCH: &str = r#"exec chromium --headless --no-sandbox --disable-gpu --hide-scrollbars --disable-background-networking \
    --no-proxy-server --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' --window-size=1200,900 \
    --remote-debugging-pipe --user-data-dir="$0" about:blank 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;

pub struct Browser {
    chromium: Child,
    requests: ChildStdin,
    answers: Receiver<Value>,
    session: Option<Value>,
    calls: u64,
    _profile: TempDir,
}

impl Browser {
    /// `shell` is `sh`, on this machine or on the lab's network.
    pub fn open(mut shell: Command, url: &str) -> Result<Self> {
        crate::require(&["chromium:chromium"])?;
        let profile = tempfile::tempdir()?;
        let mut chromium = shell
            .args(["-c", LAUNCH])
            .arg(profile.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (requests, output) =
            chromium.stdin.take().zip(chromium.stdout.take()).context("Chromium has no pipes")?;
        let (heard, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let messages = BufReader::new(output).split(0).map_while(Result::ok);
            messages
                .flat_map(|message| serde_json::from_slice(&message))
                .try_for_each(|message| heard.send(message))
        });
        let mut browser =
            Self { chromium, requests, answers, session: None, calls: 0, _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": url}))?["targetId"].take();
        browser.session = Some(browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))?["sessionId"].take());
        browser
            .wait_until("document.readyState == 'complete' && document.URL != 'about:blank'")
            .map(|()| browser)
    }

    pub fn evaluate(&mut self, expression: &str) -> Result<Value> {
        let mut answer = self
            .call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}))?;
        ensure!(
            answer["exceptionDetails"].is_null(),
            "{expression}: {}",
            answer["result"]["description"]
        );
        Ok(answer["result"]["value"].take())
    }

    pub fn wait_until(&mut self, condition: &str) -> Result<()> {
        wait_until(condition, PATIENCE, || Ok(self.evaluate(condition)? == true))
    }

    /// Saves the page as `NAME.png`, if `NODEROLL_PICTURES` names a directory.
    pub fn picture(&mut self, name: &str) -> Result<()> {
        let Some(directory) = std::env::var_os("NODEROLL_PICTURES") else { return Ok(()) };
        let clip = self.evaluate(
            "({x: 0, y: 0, width: innerWidth, height: document.body.offsetHeight + 48, scale: 1})",
        )?;
        let taken = self
            .call("Page.captureScreenshot", json!({"clip": clip, "captureBeyondViewport": true}))?;
        let picture = BASE64_STANDARD.decode(taken["data"].as_str().unwrap_or_default())?;
        Ok(std::fs::write(Path::new(&directory).join(format!("{name}.png")), picture)?)
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": params});
        self.session.iter().for_each(|session| request["sessionId"] = session.clone());
        write!(self.requests, "{request}\0")?;
        loop {
            let mut answer =
                self.answers.recv_timeout(PATIENCE).context("Chromium does not answer")?;
            if answer["id"] == self.calls {
                ensure!(answer["error"].is_null(), "{method}: {}", answer["error"]);
                return Ok(answer["result"].take());
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session = None;
        let _ = self.call("Browser.close", json!({}));
        let _ = crate::process::exit_code_within(&mut self.chromium, PATIENCE);
    }
}
