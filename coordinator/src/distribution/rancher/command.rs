//! Takes the values out of Rancher's registration command, which is shell text and is never run.
//!
//! The command holds a secret, so no error quotes any of it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use noderoll_proto::v1::RancherInvitation;

/// The result has an `image` for a `docker run`, and none for the system agent's installer.
pub fn parse(command: &str) -> Result<RancherInvitation> {
    let words = shlex::split(command).context("its quotes do not match")?;
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let mut invitation = RancherInvitation::default();
    // What comes before a pipe only downloads the installer.
    let last = words.rsplit(|word| *word == "|").next().unwrap_or_default();
    let mut rest = last.strip_prefix(&["sudo"]).unwrap_or(last);
    while let [word, tail @ ..] = rest
        && add_variable(&mut invitation.environment, word)
    {
        rest = tail;
    }
    let options = match rest {
        ["docker", "run", tail @ ..] => read_docker_run(&mut invitation, tail)?,
        ["sh", "-s", "-" | "--", tail @ ..] => tail,
        _ => bail!("it is neither a `docker run` nor the system agent's installer"),
    };
    read_options(&mut invitation, options)?;
    ensure!(
        invitation.server.starts_with("https://"),
        "it names no server; set Rancher's server-url"
    );
    ensure!(
        !invitation.token.is_empty() && invitation.token != "{token}",
        "it has no token; the API key may not be allowed to read it"
    );
    Ok(invitation)
}

/// Reads up to the image, and returns what follows it.
fn read_docker_run<'a>(
    invitation: &mut RancherInvitation,
    mut rest: &'a [&'a str],
) -> Result<&'a [&'a str]> {
    loop {
        rest = match rest {
            ["-d" | "--privileged" | "--net=host" | "--restart=unless-stopped", tail @ ..] => tail,
            ["-v", bind, tail @ ..] => {
                invitation.binds.push((*bind).to_owned());
                tail
            }
            ["-e", pair, tail @ ..] if add_variable(&mut invitation.environment, pair) => tail,
            [image, tail @ ..] if !image.starts_with('-') => {
                (*image).clone_into(&mut invitation.image);
                return Ok(tail);
            }
            _ => bail!("its `docker run` has an option that this noderoll does not know"),
        }
    }
}

fn read_options(invitation: &mut RancherInvitation, mut rest: &[&str]) -> Result<()> {
    while let [option, value, tail @ ..] = rest {
        let value = (*value).to_owned();
        match *option {
            "--server" => invitation.server = value,
            "--token" => invitation.token = value,
            "--ca-checksum" => invitation.ca_checksum = value,
            "--label" => invitation.labels.push(value),
            _ => break,
        }
        rest = tail;
    }
    ensure!(rest.is_empty(), "it gives the agent an option that this noderoll does not know");
    Ok(())
}

/// Adds `word` if it is `NAME=VALUE`.
fn add_variable(environment: &mut BTreeMap<String, String>, word: &str) -> bool {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let variable = word.split_once('=').filter(|(name, _)| is_name(name));
    environment.extend(variable.map(|(name, value)| (name.to_owned(), value.to_owned())));
    variable.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCKER: &str = "sudo docker run -d --privileged --restart=unless-stopped --net=host \
        -v /etc/kubernetes:/etc/kubernetes -v /var/run:/var/run -e \"NO_PROXY=a, b\" \
        registry.example/rancher/rancher-agent:v2.9.9 --server https://r.example --token s3cret";

    const SYSTEM_AGENT: &str = "HTTP_PROXY=\"http://p:3128\" curl -fL \
        https://r.example/system-agent-install.sh | sudo HTTP_PROXY=\"http://p:3128\" sh -s - \
        --server https://r.example --label 'cattle.io/os=linux' --token s3cret --ca-checksum abc";

    #[test]
    fn reads_a_docker_run() {
        let read = parse(DOCKER).unwrap();
        assert_eq!(read.image, "registry.example/rancher/rancher-agent:v2.9.9");
        assert_eq!(read.binds, ["/etc/kubernetes:/etc/kubernetes", "/var/run:/var/run"]);
        assert_eq!(read.environment["NO_PROXY"], "a, b");
        assert_eq!(
            [read.server, read.token, read.ca_checksum],
            ["https://r.example", "s3cret", ""]
        );
    }

    #[test]
    fn reads_the_system_agents_command() {
        let read = parse(SYSTEM_AGENT).unwrap();
        assert!(!format!("{read:?}").contains("s3cret"));
        assert_eq!(read.labels, ["cattle.io/os=linux"]);
        assert_eq!(read.environment["HTTP_PROXY"], "http://p:3128");
        assert_eq!([read.image, read.token, read.ca_checksum], ["", "s3cret", "abc"]);
    }

    #[test]
    fn shell_syntax_stays_text() {
        let read = parse(&DOCKER.replace("a, b", "$(date) `date`")).unwrap();
        assert_eq!(read.environment["NO_PROXY"], "$(date) `date`");
    }

    #[test]
    fn anything_unknown_is_refused_without_being_quoted() {
        for command in [
            String::new(),
            format!("{DOCKER} --etcd"),
            format!("{DOCKER} ; date"),
            format!("{DOCKER} '"),
            format!("{SYSTEM_AGENT} | tee log"),
            DOCKER.replace("--net=host", "--pid=host"),
            DOCKER.replace("--token ", "--token="),
            SYSTEM_AGENT.replace("s3cret", "{token}"),
            SYSTEM_AGENT.replace("--server https://r.example", ""),
        ] {
            let refusal = parse(&command).expect_err(&command);
            assert!(!format!("{refusal:#}").contains("s3cret"));
        }
    }
}
