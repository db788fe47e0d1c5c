//! What both kinds of registration with Rancher are given: `docker run`, and the system agent's installer.

use noderoll_proto::v1::{Join, RancherInvitation};

/// The token goes in the environment.
pub fn arguments(join: &Join, invitation: &RancherInvitation) -> Vec<String> {
    let options = [
        ("--server", &invitation.server),
        ("--ca-checksum", &invitation.ca_checksum),
        ("--node-name", &join.node_name),
        ("--address", &invitation.address),
        ("--internal-address", &invitation.internal_address),
    ];
    let given = options
        .into_iter()
        .chain(invitation.labels.iter().map(|label| ("--label", label)))
        .filter(|(_, value)| !value.is_empty());
    given
        .flat_map(|(option, value)| [option.to_owned(), value.clone()])
        .chain(["--worker".into()])
        .chain(join.extra_args.iter().cloned())
        .collect()
}

pub fn environment(invitation: &RancherInvitation) -> impl Iterator<Item = (&str, &String)> {
    invitation
        .environment
        .iter()
        .map(|(name, value)| (name.as_str(), value))
        .chain([("CATTLE_TOKEN", &invitation.token)])
}
