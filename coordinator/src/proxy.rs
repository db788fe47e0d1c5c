//! Which proxy a request takes. The rules are those of Go, and so of kubectl.

use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Url;

/// What `https_proxy`, `http_proxy` and `no_proxy` say.
#[derive(Clone)]
pub struct Proxies {
    https: Option<Url>,
    http: Option<Url>,
    exceptions: String,
}

impl Proxies {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// The name in capitals comes first, and an empty variable counts as unset.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| {
            let values = [variable(&name.to_uppercase()), variable(name)];
            values.into_iter().flatten().find(|value| !value.is_empty()).unwrap_or_default()
        };
        Self {
            https: parse(&read("https_proxy")),
            http: parse(&read("http_proxy")),
            exceptions: read("no_proxy").to_lowercase(),
        }
    }

    pub fn for_url(&self, url: &Url) -> Option<Url> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        let (host, port) = (unbracketed(url.host_str()?), url.port_or_known_default()?);
        let is_local = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        if is_local || self.exceptions.split(',').any(|entry| covers(entry.trim(), host, port)) {
            return None;
        }
        proxy.clone()
    }
}

/// A proxy with no scheme speaks HTTP.
pub fn parse(text: &str) -> Option<Url> {
    let url = match text.trim().split_once("://") {
        None => format!("http://{}", text.trim()),
        // Go leaves it to a SOCKS proxy to look up names, which others write as `socks5h`.
        Some(("socks5", rest)) => format!("socks5h://{rest}"),
        Some(_) => text.trim().to_owned(),
    };
    Url::parse(&url).ok().filter(Url::has_host)
}

/// Returns `HOST:PORT`, which leaves out the password.
pub fn address(proxy: &Url) -> String {
    const SOCKS_PORT: u16 = 1080;
    let port = proxy.port_or_known_default().unwrap_or(SOCKS_PORT);
    format!("{}:{port}", proxy.host_str().unwrap_or_default())
}

fn covers(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let name = match entry.rsplit_once(':') {
        Some((name, only)) if name.ends_with(']') || !name.contains(':') => {
            if only != port.to_string() {
                return false;
            }
            unbracketed(name)
        }
        _ => entry,
    };
    if address.is_some() {
        return name.parse().ok() == address;
    }
    // A leading dot, with or without a star, leaves out the domain itself.
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    }
}

fn unbracketed(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(url: &str, variables: &[(&str, &str)]) -> Option<String> {
        let find = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        Proxies::from_variables(find).for_url(&url.parse().unwrap()).map(String::from)
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (exceptions, host, is_direct) in [
            ("", "localhost", true),
            ("", "127.0.0.2", true),
            ("", "[::1]", true),
            (",", "api.example.", false),
            ("*", "10.0.0.1", true),
            ("a, API.example ,", "api.example", true),
            ("example", "api.example", true),
            ("ample", "api.example", false),
            (".example", "api.example", true),
            (".api.example", "api.example", false),
            ("*.example", "api.example", true),
            ("api.example:6443", "api.example:6443", true),
            ("api.example:443", "api.example", true),
            ("api.example:443", "api.example:6443", false),
            ("10.0.0.0/8", "10.1.2.3:6443", true),
            ("10.0.0.0/8", "11.1.2.3", false),
            ("10.1.2.3:6443", "10.1.2.3:6443", true),
            ("2.3", "10.1.2.3", false),
            ("fd00::1", "[fd00::1]:6443", true),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("fd00::/8", "[fd00::1]", true),
        ] {
            let variables = [("https_proxy", "proxy:3128"), ("no_proxy", exceptions)];
            let proxy = proxy_for(&format!("https://{host}"), &variables);
            assert_eq!(proxy.is_none(), is_direct, "{host} under {exceptions}");
        }
    }

    #[test]
    fn each_scheme_has_its_own_variable() {
        let variables =
            [("HTTPS_PROXY", ""), ("https_proxy", "socks5://one"), ("ALL_PROXY", "other")];
        assert_eq!(proxy_for("https://api", &variables).as_deref(), Some("socks5h://one"));
        assert_eq!(proxy_for("http://api", &variables), None);
        let variables = [("HTTP_PROXY", "one:3128"), ("http_proxy", "other")];
        assert_eq!(proxy_for("http://api", &variables).as_deref(), Some("http://one:3128/"));
    }
}
