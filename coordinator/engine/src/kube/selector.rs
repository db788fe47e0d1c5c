//! Label selectors, in kubectl's syntax and with Kubernetes' meaning.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Labels, Node};

/// With no requirements it matches everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operator {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    Above(i64),
    Below(i64),
}

/// One term of a node affinity.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeTerm {
    pub labels: Selector,
    /// Requirements on the Node's own name.
    pub name: Vec<Operator>,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| {
            requirement.operator.accepts(labels.get(&requirement.key).map(String::as_str))
        })
    }

    /// Whatever it matches has a label with one of these values. Empty if it asks for no value.
    pub(super) fn telling_values(&self) -> &[String] {
        let listed = self.0.iter().filter_map(|requirement| match &requirement.operator {
            Operator::In(values) => Some(&values[..]),
            _ => None,
        });
        listed.min_by_key(|values| values.len()).unwrap_or_default()
    }
}

impl Operator {
    fn accepts(&self, value: Option<&str>) -> bool {
        let among = |values: &[String]| {
            value.is_some_and(|value| values.iter().any(|listed| listed == value))
        };
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::In(values) => among(values),
            Self::NotIn(values) => !among(values),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
            Self::Above(bound) => number().is_some_and(|number| number > *bound),
            Self::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl NodeTerm {
    /// No terms at all leave every node open.
    pub fn any_matches(terms: &[Self], node: &Node) -> bool {
        let matches = |term: &Self| {
            term.labels.matches(&node.labels)
                && term.name.iter().all(|operator| operator.accepts(Some(node.name.as_str())))
        };
        terms.is_empty() || terms.iter().any(matches)
    }

    pub fn goes_by_name(&self) -> bool {
        !self.name.is_empty()
            || self.labels.0.iter().any(|requirement| requirement.key == "kubernetes.io/hostname")
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_list = false;
        let parts = text.split(|character| {
            in_list = (in_list || character == '(') && character != ')';
            character == ',' && !in_list
        });
        // An empty one would select every node, which an unset variable in a template should not do.
        let requirements: Option<_> = parts.map(|part| requirement(part.trim())).collect();
        requirements.map(Self).ok_or_else(|| format!("{text:?} is not a label selector; write KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY or !KEY"))
    }
}

fn requirement(text: &str) -> Option<Requirement> {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    let (negated, text) =
        text.strip_prefix('!').map_or((false, text), |rest| (true, rest.trim_start()));
    let (key, rest) = text.split_at(
        text.find(|character| !is_plain(character) && character != '/').unwrap_or(text.len()),
    );
    let value =
        |text: &str| Some(text.trim().to_owned()).filter(|value| value.chars().all(is_plain));
    let list = |text: &str| {
        text.trim()
            .strip_prefix('(')?
            .strip_suffix(')')?
            .split(',')
            .map(value)
            .collect::<Option<Vec<_>>>()
    };
    let rest = rest.trim_start();
    let sign = ["==", "!=", "=", ">", "<", "notin", "in", ""]
        .into_iter()
        .find(|sign| rest.starts_with(sign))?;
    let operator = match (negated, sign, &rest[sign.len()..]) {
        (true, "", "") => Operator::DoesNotExist,
        (false, "", "") => Operator::Exists,
        (false, "=" | "==", text) => Operator::In(vec![value(text)?]),
        (false, "!=", text) => Operator::NotIn(vec![value(text)?]),
        (false, "in", text) => Operator::In(list(text)?),
        (false, "notin", text) => Operator::NotIn(list(text)?),
        (false, ">", text) => Operator::Above(text.trim().parse().ok()?),
        (false, "<", text) => Operator::Below(text.trim().parse().ok()?),
        _ => return None,
    };
    (!key.is_empty()).then(|| Requirement { key: key.to_owned(), operator })
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = self.0.iter().map(|Requirement { key, operator }| match operator {
            Operator::In(values) if values.len() == 1 => format!("{key}={}", values.concat()),
            Operator::In(values) => format!("{key} in ({})", values.join(",")),
            Operator::NotIn(values) => format!("{key} notin ({})", values.join(",")),
            Operator::Exists => key.clone(),
            Operator::DoesNotExist => format!("!{key}"),
            Operator::Above(bound) => format!("{key}>{bound}"),
            Operator::Below(bound) => format!("{key}<{bound}"),
        });
        f.write_str(&written.collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_selector_reads_back_however_it_is_spaced_and_no_text_panics() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..3000 {
            let mut requirement = |_| {
                let key =
                    random.choice(["in", "notin", "index", "a.io/b-c", "Z_9"]).unwrap().to_owned();
                let values = (0..random.usize(1..4))
                    .map(|_| random.choice(["", "in", "1.5", "a-b"]).unwrap().to_owned())
                    .collect();
                let operator = match random.u8(..6) {
                    0 => Operator::In(values),
                    1 => Operator::NotIn(values),
                    2 => Operator::Exists,
                    3 => Operator::DoesNotExist,
                    4 => Operator::Above(random.i64(..)),
                    _ => Operator::Below(random.i64(..)),
                };
                Requirement { key, operator }
            };
            let selector = Selector([0, 1, 2].map(&mut requirement).into());
            let spaced = |c: char| {
                if ",()=<>".contains(c) && random.bool() { format!(" {c}\t") } else { c.into() }
            };
            let text: String = selector.to_string().chars().map(spaced).collect();
            assert_eq!(text.parse(), Ok(selector), "{text}");

            let mut damaged: Vec<char> = text.chars().collect();
            let place = random.usize(..damaged.len());
            damaged[place] = random.choice("!=(), ü\0".chars().collect::<Vec<_>>()).unwrap();
            if let Ok(read) = String::from_iter(damaged).parse::<Selector>() {
                assert_eq!(read.to_string().parse(), Ok(read));
            }
        }
    }

    #[test]
    fn means_what_it_means_to_kubectl() {
        let labels = [("zone", "a"), ("x.io/role", ""), ("size", "8")]
            .map(|(key, value)| (key.into(), value.into()))
            .into();
        let matching = [
            "zone=a",
            "zone == a, x.io/role",
            "x.io/role=",
            "rack!=1",
            "!rack",
            "zone in (b, a),size>4",
            "rack notin (1)",
        ];
        let other = [
            "zone=b",
            "zone!=a",
            "!x.io/role",
            "rack",
            "zone notin (a,b)",
            "size<8",
            "zone=a,rack=",
        ];
        for text in matching.into_iter().chain(other) {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.matches(&labels), matching.contains(&text), "{text}");
            assert_eq!(selector.to_string().parse::<Selector>().unwrap(), selector);
        }
        for text in ["", "a=b,", "=b", "a: b", "a in b", "a in (b", "!a=b", "a=b c", "a>b"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
