//! HTTP requests to addresses that an operator gave.

use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::{Client, ClientBuilder, StatusCode, redirect};

const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

/// It follows no redirect, since the login page at the end of one would answer 200.
pub fn client() -> ClientBuilder {
    Client::builder().timeout(REQUEST_DEADLINE).redirect(redirect::Policy::none())
}

/// The target stays out of the error, since it often repeats the URL, which may be a secret.
pub fn refuse_redirect(status: StatusCode) -> Result<()> {
    ensure!(
        !status.is_redirection(),
        "it answered {status}, and noderoll follows no redirect; give the URL that answers by itself"
    );
    Ok(())
}

/// A site on loopback. `/STATUS/...` answers with that status, and points to a page that looks like a pass.
#[cfg(test)]
pub async fn redirecting_site() -> Result<String> {
    use axum::extract::Path;
    use axum::routing::any;

    const PASS: &str =
        r#"{"status": "success", "data": {"resultType": "scalar", "result": [1, "1"]}}"#;
    let answer = async |Path((status, _)): Path<(u16, String)>| {
        (
            StatusCode::from_u16(status).unwrap_or_default(),
            [("location", "/200/login?next=hunter2")],
            PASS,
        )
    };
    noderoll_proto::tls::install_provider();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let site = format!("http://{}", listener.local_addr()?);
    let routes = axum::Router::new().route("/{status}/{*rest}", any(answer));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(site)
}
