//! HTTP requests to addresses that an operator gave.

use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::{Client, ClientBuilder, Proxy, StatusCode, redirect};

use crate::proxy::Proxies;

const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

/// It follows no redirect, since the login page at the end of one would answer 200.
pub fn client() -> ClientBuilder {
    client_behind(Proxies::from_environment())
}

fn client_behind(proxies: Proxies) -> ClientBuilder {
    Client::builder()
        .timeout(REQUEST_DEADLINE)
        .redirect(redirect::Policy::none())
        .proxy(Proxy::custom(move |url| proxies.for_url(url)))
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

#[cfg(test)]
mod tests {
    use http::HeaderMap;
    use http::header::PROXY_AUTHORIZATION;

    use super::*;

    #[tokio::test]
    async fn a_request_takes_the_proxy_with_its_password_unless_it_is_for_loopback() -> Result<()> {
        let site = redirecting_site().await?;
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let proxy = format!("dana:p%40ss@{}", listener.local_addr()?);
        let echo = async |headers: HeaderMap| headers[PROXY_AUTHORIZATION].as_bytes().to_vec();
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(echo)).into_future());

        let proxies = Proxies::from_variables(|name| (name == "http_proxy").then(|| proxy.clone()));
        let client = client_behind(proxies).build()?;
        let text = async |url: &str| client.get(url).send().await?.text().await;
        assert_eq!(text("http://webhook.test/").await?, "Basic ZGFuYTpwQHNz");
        assert!(text(&format!("{site}/200/gate")).await?.contains("success"));
        Ok(())
    }
}
