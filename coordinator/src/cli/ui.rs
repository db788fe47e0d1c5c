//! `ui`: the reports and the hosts as live pages. It only reads, and with the rights of whoever runs it.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use clap::Args;
use jiff::Timestamp;
use noderoll_proto::terminal::say;
use noderoll_proto::{Exit, random, v1};
use tokio::net::TcpListener;

use super::client::{Remote, answer};
use crate::report::html;

#[derive(Args)]
pub struct Ui {
    /// Print the address of this rollout's page instead of the list's
    rollout: Option<String>,
    /// The loopback address to listen on. By default, any free port is used
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
}

type Page = Result<Html<String>, (StatusCode, String)>;

impl Ui {
    pub async fn run(self, remote: Remote) -> Result<Exit> {
        if !self.listen.ip().is_loopback() {
            return Err(Exit::BadInput.because(
                "the pages have no login, so they are served on loopback alone; \
                 reach them through `ssh -L`",
            ));
        }
        let mut client = remote.connect().await?;
        if let Some(name) = self.rollout.clone() {
            answer(client.get_report(v1::RunName { name, run: None }).await)?;
        }
        let listener = TcpListener::bind(self.listen)
            .await
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        // Every user of this machine, and every site in its browser, can reach loopback, so the
        // path is a secret.
        let secret = hex::encode(random::<16>()?);
        let pages = Router::new()
            .route(&format!("/{secret}/"), get(list))
            .route(&format!("/{secret}/{}", html::SCRIPT_NAME), get(script))
            .route(&format!("/{secret}/{}", html::HOSTS_NAME), get(hosts))
            .route(&format!("/{secret}/{{rollout}}"), get(report))
            .with_state(Arc::new(remote));
        let page = self.rollout.as_deref().map(html::link).unwrap_or_default();
        say(format!("http://{}/{secret}/{page}", listener.local_addr()?));
        axum::serve(listener, pages).await?;
        Ok(Exit::Done)
    }
}

async fn list(State(remote): State<Arc<Remote>>) -> Page {
    let listed = async { answer(remote.connect().await?.list_rollouts(v1::Nothing {}).await) };
    Ok(Html(html::index(&listed.await.map_err(failure)?.rollouts)))
}

async fn hosts(State(remote): State<Arc<Remote>>) -> Page {
    let listed = async { answer(remote.connect().await?.list_hosts(v1::Nothing {}).await) };
    Ok(Html(html::hosts(&listed.await.map_err(failure)?.hosts, Timestamp::now())))
}

async fn report(State(remote): State<Arc<Remote>>, Path(name): Path<String>) -> Page {
    let asked =
        async { answer(remote.connect().await?.get_report(v1::RunName { name, run: None }).await) };
    Ok(Html(html::page(&asked.await.map_err(failure)?, html::Kind::Live)))
}

async fn script() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/javascript")], html::SCRIPT)
}

fn failure(cause: anyhow::Error) -> (StatusCode, String) {
    let code = if Exit::of(&cause) == Exit::BadInput {
        StatusCode::NOT_FOUND
    } else {
        StatusCode::BAD_GATEWAY
    };
    (code, format!("{cause:#}"))
}
