//! Reaches an API server wherever kubectl would, with the same kubeconfig and variables.
//!
//! kube's own loader and transport differ from client-go in how they merge files, choose a proxy,
//! take certificates and run plugins. So kube is given this transport, and only makes the requests.

mod credentials;
mod kubeconfig;
mod login;
mod oidc;
mod plugin;
mod transport;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::client::ConfigExt;
use kube::config::AuthInfo;
use kube::{Client, Config};
use reqwest::Url;
use rustls::pki_types::ServerName;
use tower::ServiceBuilder;

use self::credentials::{Credentials, Source};
use self::kubeconfig::{Cluster, Kubeconfig, Selection, User, data_or_file};
use self::plugin::Plugin;
pub use self::plugin::Terminal;
use self::transport::Transport;
pub use self::transport::Unanswered;
use crate::proxy::{self, Proxies};
use crate::trust::{self, Check, Identity, Trust};

pub const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// Every API server's certificate has this name, but it may lack the server's address.
const SERVER_NAME: &str = "kubernetes";

/// Selects a cluster as kubectl's flags do.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct KubeconfigArgs {
    /// The kubeconfig to use. The default is the files in KUBECONFIG, or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use. The default is the current one
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

/// Where a server is, how to know it, and who to be there.
#[derive(Clone)]
pub struct Connection {
    pub url: Url,
    route: Route,
    server_name: Option<ServerName<'static>>,
    trust: Arc<Trust>,
    /// kubectl checks a proxy that speaks TLS against the kubeconfig's authority.
    proxy_trust: Arc<Trust>,
    identity: Option<Identity>,
    credentials: Arc<Credentials>,
    impersonation: AuthInfo,
}

#[derive(Clone)]
enum Route {
    Direct,
    /// The kubeconfig's `proxy-url`, to which `no_proxy` does not apply.
    Given(Url),
    FromVariables(Url),
}

impl KubeconfigArgs {
    pub fn read(&self) -> Result<Kubeconfig> {
        self.kubeconfig.as_deref().map_or_else(Kubeconfig::find, Kubeconfig::read)
    }

    pub fn select(&self) -> Result<Selection> {
        self.read()?.select(self.context.as_deref())
    }
}

impl Selection {
    /// Reads the certificates and keys. It sends nothing, and runs no plugin.
    pub fn connection(&self, terminal: Terminal) -> Result<Connection> {
        Connection::new(&self.cluster, &self.user, terminal)
            .with_context(|| format!("cannot use the context {}", self.context))
    }
}

impl Connection {
    fn new(cluster: &Cluster, user: &User, terminal: Terminal) -> Result<Self> {
        let authority = data_or_file(
            "certificate-authority",
            cluster.certificate_authority_data.as_ref(),
            cluster.certificate_authority.as_ref(),
        )?;
        let is_insecure = cluster.insecure_skip_tls_verify == Some(true);
        let url = server_url(cluster, authority.is_some() || is_insecure)?;
        let check = if is_insecure { Check::Nothing } else { Check::Name };
        let trust = Trust::new(authority.as_deref(), check).context("`certificate-authority`")?;
        let server_name = cluster.tls_server_name.clone().map(ServerName::try_from).transpose();
        let route = match &cluster.proxy_url {
            Some(text) => Route::Given(proxy::parse(text).context("`proxy-url` is no URL")?),
            None => Route::by_variables(&url),
        };

        // Like kubectl, we send no credential where anyone on the way could read it.
        let (mut identity, mut source) = (None, Source::Nothing);
        if url.scheme() == "https" {
            identity = client_certificate(user).with_context(|| format!("user {}", user.name))?;
            let exec = if identity.is_some() { None } else { user.exec.clone() };
            let plugin = exec.map(|it| Plugin::new(it, cluster, authority.as_deref(), terminal));
            source = Source::of(user, plugin)?;
        }
        Ok(Self {
            url,
            route,
            server_name: server_name.context("`tls-server-name` is no host name")?,
            proxy_trust: Arc::clone(&trust),
            trust,
            identity,
            credentials: Credentials::new(source),
            impersonation: AuthInfo {
                impersonate: user.as_user.clone(),
                impersonate_uid: user.as_uid.clone(),
                impersonate_groups: user.as_groups.clone(),
                impersonate_user_extra: user.as_user_extra.clone(),
                ..AuthInfo::default()
            },
        })
    }

    /// Takes over the login that `earlier` has, unless the kubeconfig now gives another source.
    pub fn keep_login_of(&mut self, earlier: &Self) {
        if self.credentials.source == earlier.credentials.source {
            self.credentials = Arc::clone(&earlier.credentials);
        }
    }

    /// A login may take longer than a request is given, so this comes before the first one.
    pub async fn log_in(&self) -> Result<()> {
        self.credentials.login().await.map(drop)
    }

    /// The client repeats no request by itself. A watch needs one with no `read_deadline`.
    pub fn client(&self, read_deadline: Option<Duration>) -> Result<Client> {
        let mut config = Config::new(self.url.as_str().parse()?);
        config.auth_info = self.impersonation.clone();
        let transport = Transport::new(self.clone(), read_deadline);
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .layer(config.extra_headers_layer()?)
            .service_fn(move |request| Arc::clone(&transport).send(request));
        Ok(Client::new(service, config.default_namespace))
    }

    /// An API server has no path of its own, so one shows that a gateway such as Rancher is in
    /// between, whose credentials mean nothing to the servers behind it.
    pub fn is_through_gateway(&self) -> bool {
        self.url.path() != "/"
    }

    /// Returns the same connection, to one API server of the cluster.
    pub fn at(&self, address: &SocketAddr) -> Result<Self> {
        let url = Url::parse(&format!("https://{address}"))?;
        // If `no_proxy` names the load balancer, the servers behind it need no proxy either.
        let route = match &self.route {
            Route::FromVariables(_) => Route::by_variables(&url),
            same => same.clone(),
        };
        Ok(Self { url, route, server_name: Some(SERVER_NAME.try_into()?), ..self.clone() })
    }

    /// Returns a connection that trusts only `authority`, and shows nothing of the kubeconfig's user.
    pub fn as_stranger(&self, authority: &str, token: Option<String>) -> Result<Self> {
        Ok(Self {
            trust: Trust::new(Some(authority.as_bytes()), Check::Name)?,
            identity: None,
            credentials: Credentials::new(token.map_or(Source::Nothing, Source::Token)),
            impersonation: AuthInfo::default(),
            ..self.clone()
        })
    }
}

impl Route {
    fn by_variables(url: &Url) -> Self {
        Proxies::from_environment().for_url(url).map_or(Self::Direct, Self::FromVariables)
    }

    fn proxy(&self) -> Option<&Url> {
        match self {
            Self::Direct => None,
            Self::Given(proxy) | Self::FromVariables(proxy) => Some(proxy),
        }
    }
}

fn server_url(cluster: &Cluster, has_tls_settings: bool) -> Result<Url> {
    let server = cluster.server.as_deref().context("its cluster has no `server`")?;
    let scheme = match (server.contains("://"), has_tls_settings) {
        (true, _) => "",
        (false, true) => "https://",
        (false, false) => "http://",
    };
    let mut url = Url::parse(&format!("{scheme}{server}")).context("`server` is no URL")?;
    ensure!(matches!(url.scheme(), "http" | "https"), "`server` must begin with https://");
    url.set_query(None);
    url.set_fragment(None);
    Ok(url)
}

fn client_certificate(user: &User) -> Result<Option<Identity>> {
    let (data, file) = (&user.client_certificate_data, &user.client_certificate);
    let Some(certificate) = data_or_file("client-certificate", data.as_ref(), file.as_ref())?
    else {
        return Ok(None);
    };
    let key = data_or_file("client-key", user.client_key_data.as_ref(), user.client_key.as_ref())?;
    let key = key.context("it has a `client-certificate`, and so needs a `client-key`")?;
    trust::identity(&certificate, &key).map(Some)
}
