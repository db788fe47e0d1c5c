//! Carries kube's requests to a [`Connection`]'s server: through its proxy, over its TLS, and with
//! its current login.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::AUTHORIZATION;
use http::{Request, Response, StatusCode, Uri};
use hyper::body::Incoming;
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream,
    ResolveServerName,
};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::Body;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use super::login::Login;
use super::{CONNECT_DEADLINE, Connection, Route};
use crate::kubernetes::root_message;
use crate::proxy;
use crate::trust::{Distrust, Trust};

const WRITE_DEADLINE: Duration = Duration::from_secs(295);

/// It opens a stream to the server, on which TLS has yet to begin.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
type Pool = Client<TimeoutConnector<HttpsConnector<Dialer>>, Body>;

pub(super) struct Transport {
    connection: Connection,
    read_deadline: Option<Duration>,
    /// A new login gets new connections, since an open one keeps the certificate that it began with.
    pool: Mutex<Option<(Arc<Login>, Pool)>>,
}

/// A request that got no answer. The message has the cause, and the cure where one is known.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Unanswered {
    message: String,
    pub is_untrusted: bool,
}

impl Transport {
    pub fn new(connection: Connection, read_deadline: Option<Duration>) -> Arc<Self> {
        Arc::new(Self { connection, read_deadline, pool: Mutex::default() })
    }

    pub async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Unanswered> {
        let unsent = |cause| Unanswered { message: format!("{cause:#}"), is_untrusted: false };
        let credentials = &self.connection.credentials;
        let login = credentials.login().await.map_err(unsent)?;
        if let Some(value) = &login.authorization {
            request.headers_mut().insert(AUTHORIZATION, value.clone());
        }
        let sent = self.pool(&login).map_err(unsent)?.request(request);
        let response = sent.await.map_err(|cause| self.explain(&cause))?;
        if response.status() == StatusCode::UNAUTHORIZED {
            credentials.refused(&login).await;
        }
        Ok(response)
    }

    fn pool(&self, login: &Arc<Login>) -> Result<Pool> {
        let mut kept = self.pool.lock();
        if let Some((_, pool)) = kept.as_ref().filter(|(of, _)| Arc::ptr_eq(of, login)) {
            return Ok(pool.clone());
        }
        let Connection { trust, identity, server_name, route, .. } = &self.connection;
        let tls = trust.config(login.identity.clone().or_else(|| identity.clone()))?;
        let name: Arc<dyn ResolveServerName + Send + Sync> = match server_name {
            Some(name) => Arc::new(FixedServerNameResolver::new(name.clone())),
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        let dialer = dialer(route.proxy(), &self.connection.proxy_trust)?;
        let mut connector = TimeoutConnector::new(HttpsConnector::new(dialer, tls, false, name));
        connector.set_connect_timeout(Some(CONNECT_DEADLINE));
        connector.set_read_timeout(self.read_deadline);
        connector.set_write_timeout(Some(WRITE_DEADLINE));
        let pool =
            Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
        *kept = Some((Arc::clone(login), pool.clone()));
        Ok(pool)
    }

    fn explain(&self, error: &(dyn Error + 'static)) -> Unanswered {
        let distrust = Distrust::behind(error);
        let cause = match &distrust {
            Some(it @ Distrust::UnknownAuthority) => {
                format!("{it}; check the kubeconfig's `certificate-authority`")
            }
            Some(it @ Distrust::OtherName(_)) => {
                format!("{it}; give one of its names as the kubeconfig's `tls-server-name`")
            }
            Some(other) => other.to_string(),
            None => root_message(error).to_string(),
        };
        let message = match &self.connection.route {
            Route::Direct => cause,
            Route::Given(proxy) => {
                format!("through the kubeconfig's `proxy-url`, {}: {cause}", proxy::address(proxy))
            }
            Route::FromVariables(proxy) => format!(
                "through the proxy {}: {cause}; to go without it, add {} to no_proxy",
                proxy::address(proxy),
                self.connection.url.host_str().unwrap_or_default()
            ),
        };
        Unanswered { message, is_untrusted: matches!(distrust, Some(Distrust::UnknownAuthority)) }
    }
}

fn dialer(proxy: Option<&Url>, trust: &Arc<Trust>) -> Result<Dialer> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let Some(proxy) = proxy else {
        return Ok(Dialer::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    };
    let address: Uri = format!("{}://{}", proxy.scheme(), proxy::address(proxy))
        .parse()
        .context("the proxy's address is bad")?;
    let [user, password] = [proxy.username(), proxy.password().unwrap_or_default()]
        .map(|text| percent_decode_str(text).decode_utf8_lossy().into_owned());
    match proxy.scheme() {
        "http" | "https" => {
            let to_proxy = HttpsConnector::from((tcp, trust.config(None)?));
            let mut tunnel = Tunnel::new(address, to_proxy);
            if !user.is_empty() {
                let pair = BASE64_STANDARD.encode(format!("{user}:{password}"));
                tunnel = tunnel.with_auth(format!("Basic {pair}").parse()?);
            }
            Ok(Dialer::new(tunnel.map_err(BoxError::from)))
        }
        "socks5h" => {
            let mut socks = SocksV5::new(address, tcp);
            if !user.is_empty() {
                socks = socks.with_auth(user, password);
            }
            let socks = socks.map_request(with_port).map_response(MaybeHttpsStream::Http);
            Ok(Dialer::new(socks.map_err(BoxError::from)))
        }
        other => bail!("a proxy speaks http, https or socks5, and not {other}; correct its URL"),
    }
}

/// The SOCKS client knows no default port.
fn with_port(server: Uri) -> Uri {
    let port = if server.scheme_str() == Some("http") { 80 } else { 443 };
    let host = server.host().unwrap_or_default();
    format!("socks://{host}:{}", server.port_u16().unwrap_or(port)).parse().unwrap_or(server)
}
