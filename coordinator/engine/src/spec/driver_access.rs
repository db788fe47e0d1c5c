//! What an operator may hand to a driver.
//!
//! A driver's program runs on the coordinator, and we cannot know what it does with each value. So an operator gives
//! only what can name no file, URL or option there, unless the admin who added the driver has allowed more.

use super::DriverSpec;

/// The variables in which machine drivers take a login end in one of these.
const LOGIN_ENDINGS: [&str; 11] = [
    "_USERNAME",
    "_PASSWORD",
    "_TOKEN",
    "_SECRET",
    "_API_KEY",
    "_SECRET_KEY",
    "_ACCESS_KEY",
    "_ACCESS_KEY_ID",
    "_CLIENT_ID",
    "_CREDENTIAL_ID",
    "_CREDENTIAL_NAME",
];

impl DriverSpec {
    /// `docker-machine` then makes no machine, but logs in to a host that exists, and runs commands there as root.
    pub fn takes_over_hosts(&self) -> bool {
        self.machine_driver.as_deref() == Some("generic")
    }

    pub fn operator_may_set(&self, parameter: &str, value: &str) -> bool {
        // The program's other flags choose the plugin, or scripts for it to read.
        let is_the_plugins = self.machine_driver.as_ref().is_none_or(|plugin| {
            parameter.starts_with(&format!("{plugin}-")) || parameter.starts_with("engine-")
        });
        let is_word =
            parameter.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        self.operator_parameters.iter().any(|allowed| allowed == parameter)
            || is_the_plugins && is_word && is_plain(value)
    }

    /// A machine driver gets its credential as variables, and some of those name a file or a program.
    pub fn takes_credential(&self, key: &str, value: &str) -> bool {
        let is_login = LOGIN_ENDINGS.iter().any(|ending| key.ends_with(ending));
        // A user's name may be passed on to `ssh`, which would take this for an option.
        let is_option = key.ends_with("_USERNAME") && value.starts_with('-');
        self.machine_driver.is_none()
            || self.credential_keys.iter().any(|allowed| allowed == key)
            || is_login && !is_option
    }
}

/// A driver runs in an empty directory, so a relative path that does not go up names nothing.
fn is_plain(value: &str) -> bool {
    let mut before = ' ';
    for letter in value.chars() {
        let fits = match letter {
            '/' | '-' | '.' => before.is_alphanumeric(),
            _ => letter.is_alphanumeric() || " _:,=+".contains(letter),
        };
        if !fits {
            return false;
        }
        before = letter;
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vsphere() -> DriverSpec {
        DriverSpec { machine_driver: Some("vmwarevsphere".into()), ..DriverSpec::default() }
    }

    #[test]
    fn an_operator_names_no_file_url_or_option() {
        let plain = ["", "8", "VM Network", "vcenter.example:443", "10.0.0.0/24", "a=b,c=d-1"];
        let others = [
            "/etc/key",
            "../key",
            "a/../../key",
            "~/key",
            "file:///etc/key",
            "http://shop.example",
            "a,/etc/key",
            "a=/etc/key",
            "@key",
            "$HOME",
            "-oOption=x",
            "a -oOption=x",
            "a\nb",
        ];
        for driver in [vsphere(), DriverSpec::default()] {
            let may_set = |value| driver.operator_may_set("vmwarevsphere-cloudinit", value);
            assert_eq!(plain.into_iter().find(|value| !may_set(value)), None);
            assert_eq!(others.into_iter().find(|value| may_set(value)), None);
        }
        for parameter in ["driver", "tls-ca-key", "vmwarevsphere-cloudinit=/etc/key"] {
            assert!(!vsphere().operator_may_set(parameter, "x"), "{parameter}");
        }
    }

    #[test]
    fn a_machine_driver_takes_a_login_and_what_its_admin_has_listed() {
        let driver = DriverSpec { credential_keys: vec!["OS_AUTH_URL".into()], ..vsphere() };
        for key in ["VSPHERE_USERNAME", "VSPHERE_PASSWORD", "AWS_ACCESS_KEY_ID", "OS_AUTH_URL"] {
            assert!(driver.takes_credential(key, "x"), "{key}");
        }
        for key in ["VSPHERE_CLOUDINIT", "GENERIC_SSH_KEY", "SSH_ASKPASS", "HTTPS_PROXY"] {
            assert!(!driver.takes_credential(key, "x"), "{key}");
        }
        assert!(!driver.takes_credential("GOOGLE_USERNAME", "-oOption=x"));
    }
}
