//! The arguments and variables for registering with Rancher, by `docker run` or by the system agent's installer.

use noderoll_proto::v1::{Join, RancherInvitation};

/// The token is not among these: it goes in the environment.
pub fn arguments(join: &Join, invitation: &RancherInvitation) -> Vec<String> {
    let options = [
        ("--server", &invitation.server),
        ("--ca-checksum", &invitation.ca_checksum),
        ("--node-name", &join.node_name),
        ("--address", &invitation.address),
        ("--internal-address", &invitation.internal_address),
    ];
    let labels = invitation.labels.iter().map(|label| ("--label", label));
    let given = options.into_iter().chain(labels).filter(|(_, value)| !value.is_empty());
    let words = given.flat_map(|(option, value)| [option.to_owned(), value.clone()]);
    words.chain(["--worker".into()]).chain(join.extra_args.iter().cloned()).collect()
}

pub fn environment(invitation: &RancherInvitation) -> impl Iterator<Item = (&str, &String)> {
    let given = invitation.environment.iter().map(|(name, value)| (name.as_str(), value));
    given.chain([("CATTLE_TOKEN", &invitation.token)])
}
