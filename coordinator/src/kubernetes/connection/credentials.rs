//! Gets a [`Login`] from where the kubeconfig says, and keeps it until it expires or is refused.
//!
//! Every client of a cluster shares one [`Credentials`], also across reconnections, since a plugin
//! may open a browser or ask for a second factor each time that it runs.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::Mutex;

use super::kubeconfig::User;
use super::login::{Login, MARGIN};
use super::oidc::Oidc;
use super::plugin::Plugin;

/// After a failure or a refusal, the source is not asked again until this long after the last time.
const RETRY: SignedDuration = SignedDuration::from_secs(10);
/// A token in a file may be rotated, as a pod's is.
const REREAD: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, PartialEq)]
pub(super) enum Source {
    Nothing,
    Token(String),
    /// The token that the kubeconfig itself has stands in while the file cannot be read.
    TokenFile(String, Option<String>),
    Password(String, String),
    Plugin(Box<Plugin>),
    Oidc(Oidc),
}

pub(super) struct Credentials {
    /// This is as the kubeconfig had it, so that a change there can be told.
    pub source: Source,
    state: Arc<Mutex<State>>,
}

struct State {
    source: Source,
    last: Option<Attempt>,
}

struct Attempt {
    outcome: Result<Arc<Login>, String>,
    at: Timestamp,
    kept_for: SignedDuration,
}

impl Source {
    /// The order is kubectl's, which runs no plugin for a user that has anything else to show.
    pub fn of(user: &User, plugin: Option<Plugin>) -> Result<Self> {
        Ok(if let Some(file) = &user.token_file {
            Self::TokenFile(file.clone(), user.token.clone())
        } else if let Some(token) = &user.token {
            Self::Token(token.clone())
        } else if let Some(name) = &user.username {
            Self::Password(name.clone(), user.password.clone().unwrap_or_default())
        } else if let Some(provider) = &user.auth_provider {
            match provider.name.as_deref().unwrap_or_default() {
                "oidc" => Self::Oidc(Oidc::new(user)),
                other => {
                    bail!("kubectl has dropped the auth provider {other:?}; use its exec plugin")
                }
            }
        } else {
            plugin.map_or(Self::Nothing, |plugin| Self::Plugin(Box::new(plugin)))
        })
    }

    async fn log_in(&mut self) -> Result<Login> {
        match self {
            Self::Nothing => Ok(Login::default()),
            Self::Token(token) => Login::with_token(token),
            Self::TokenFile(file, spare) => {
                let token = std::fs::read_to_string(&*file).or_else(|it| spare.clone().ok_or(it));
                let token = token.with_context(|| format!("cannot read `tokenFile`, {file}"))?;
                Ok(Login {
                    expires_at: Some(Timestamp::now() + REREAD),
                    ..Login::with_token(&token)?
                })
            }
            Self::Password(name, password) => {
                let pair = BASE64_STANDARD.encode(format!("{name}:{password}"));
                Login::with_authorization(&format!("Basic {pair}"))
            }
            Self::Plugin(plugin) => plugin.log_in().await,
            Self::Oidc(provider) => provider.log_in().await,
        }
    }
}

impl Credentials {
    pub fn new(source: Source) -> Arc<Self> {
        let state = Arc::new(Mutex::new(State { source: source.clone(), last: None }));
        Arc::new(Self { source, state })
    }

    pub async fn login(&self) -> Result<Arc<Login>> {
        let mut state = Arc::clone(&self.state).lock_owned().await;
        let outcome = match state.last.as_ref().filter(|last| last.holds(Timestamp::now())) {
            Some(last) => last.outcome.clone(),
            None => {
                // It has its own task, so that a request which gives up does not end a person's login.
                let renewal = tokio::spawn(async move {
                    let outcome = state.source.log_in().await;
                    state.last.insert(Attempt::new(outcome, Timestamp::now())).outcome.clone()
                });
                renewal.await?
            }
        };
        outcome.map_err(|message| anyhow!(message))
    }

    /// Notes that the server has answered 401 to `login`.
    pub async fn refused(&self, login: &Arc<Login>) {
        if let Some(last) = &mut self.state.lock().await.last
            && last.outcome.as_ref().is_ok_and(|kept| Arc::ptr_eq(kept, login))
        {
            last.kept_for = last.kept_for.min(RETRY);
        }
    }
}

impl Attempt {
    fn new(outcome: Result<Login>, at: Timestamp) -> Self {
        let kept_for = match &outcome {
            Ok(Login { expires_at: None, .. }) => SignedDuration::MAX,
            Ok(Login { expires_at: Some(end), .. }) if *end > at => {
                let life = end.duration_since(at);
                (life - MARGIN).max(life / 2)
            }
            // A login that has expired by our clock may still be good by the server's.
            Ok(_) | Err(_) => RETRY,
        };
        Self { outcome: outcome.map(Arc::new).map_err(|cause| format!("{cause:#}")), at, kept_for }
    }

    /// One from the future means that the clock was set back, so its age is unknown.
    fn holds(&self, now: Timestamp) -> bool {
        let is_for_ever = self.kept_for == SignedDuration::MAX;
        is_for_ever || (SignedDuration::ZERO..self.kept_for).contains(&now.duration_since(self.at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_login_is_kept_until_shortly_before_it_expires_and_a_failure_for_a_while() {
        let until = |end| Ok(Login { expires_at: Some(at(end)), ..Login::default() });
        for (outcome, last_second) in
            [(until(3600), 3589), (until(4), 1), (until(-5), 9), (Err(anyhow!("no")), 9)]
        {
            let attempt = Attempt::new(outcome, at(0));
            assert!(attempt.holds(at(last_second)) && !attempt.holds(at(last_second + 1)));
        }
    }

    #[tokio::test]
    async fn a_login_that_never_expires_is_kept_until_the_server_refuses_it() -> Result<()> {
        let credentials = Credentials::new(Source::Token("a".into()));
        let is_kept_for_an_hour = async || {
            let state = credentials.state.lock().await;
            let last = state.last.as_ref().unwrap();
            last.holds(last.at + SignedDuration::from_hours(1))
        };
        let login = credentials.login().await?;
        credentials.refused(&Arc::default()).await;
        assert!(is_kept_for_an_hour().await);
        credentials.refused(&login).await;
        assert!(!is_kept_for_an_hour().await);
        Ok(())
    }
}
