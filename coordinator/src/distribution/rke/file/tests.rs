use super::*;

const BY_HAND: &str = "\
# Produktion – Frankfurt
cluster_name: fra
nodes:
  - address: 10.0.0.1
    user: ops
    role: [controlplane, etcd]

  # Rack 4
  - address: 10.0.0.2   # the loud one
    hostname_override: W1
#   port: 2200
    user: ops
    port: 2222
    role:
      - worker
    labels:
      rack: '4'
    ssh_key: |-
      -----BEGIN KEY-----
      # not a comment
      - nor an entry

      -----END KEY-----
    # taints: []
  # - address: 10.0.0.9
  - {address: \"10.0.0.3\", user: ops, role: [worker]}
  -
    role: [worker]
    user: ops
    internal_address: '192.168.0.4'
    address: w4.example

# Leave these alone.
services:
  kubelet: {extra_args: {max-pods: 200}}
";

const GENERATED: &str = r#"nodes:
- address: 10.0.0.1
  port: "22"
  internal_address: ""
  role:
  - controlplane
  - etcd
  hostname_override: ""
  user: ops
- address: 10.0.0.2
  port: "22"
  internal_address: ""
  role:
  - worker
  hostname_override: ""
  user: ops
  ssh_key: ""
  ssh_key_path: ~/.ssh/id_rsa
  labels: {}
  taints: []
"#;

const ANCHORED: &str = "\
---
x-worker: &worker
    user: ops
    role: [worker]
\"nodes\":   # all of them
    -   <<: *worker
        address: 10.0.0.2
    -   address: 10.0.0.3
        hostname_override:
        <<: *worker
    -   {address: 10.0.0.1, user: ops, role: [etcd, controlplane]}
...
";

fn file(text: &str) -> ClusterFile {
    ClusterFile::parse(text.to_owned()).unwrap()
}

/// Each file as Unix, Windows and a careless editor would save it.
fn as_saved() -> impl Iterator<Item = ClusterFile> {
    [BY_HAND, GENERATED, ANCHORED].into_iter().flat_map(|text| {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        [file(text), file(&windows), file(text.trim_end())]
    })
}

fn workers(file: &ClusterFile) -> Vec<Entry> {
    file.items().iter().filter(|item| entry::is_worker_only(item)).map(Entry::read).collect()
}

fn rejoin(file: &ClusterFile, old: &str, name: &str, address: &str) -> Result<ClusterFile> {
    let (rest, entry_text) = file.take_out(old)?;
    let moved = entry_text.entry.clone().with_node_address(address);
    rest.put_in(&entry_text, &Entry { name: name.into(), ..moved })
}

fn refusal<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("it should have been refused"))
}

#[test]
fn every_worker_goes_and_comes_back_to_the_same_bytes() {
    for file in as_saved() {
        file.check_editable().unwrap();
        assert!(!workers(&file).is_empty());
        for worker in workers(&file) {
            let (rest, entry_text) = file.take_out(&worker.name).unwrap();
            assert!(!rest.text().contains(&worker.address), "{}", rest.text());
            assert_eq!(rest.put_in(&entry_text, &worker).unwrap().text(), file.text());
        }
    }
}

#[test]
fn every_worker_can_take_a_new_name_and_address() {
    for file in as_saved() {
        for worker in workers(&file) {
            let edited = rejoin(&file, &worker.name, "123", "fd00::21").unwrap();
            let entry = edited.entries().find(|entry| entry.name == "123").unwrap();
            assert_eq!(entry.node_address(), "fd00::21");
            let crlf = edited.text().matches("\r\n").count();
            assert!(crlf == 0 || crlf == edited.text().matches('\n').count());
        }
    }
}

#[test]
fn a_change_touches_only_its_values() {
    for (old, name, from, to) in [
        (
            "w1",
            "fra-w1",
            "10.0.0.2   # the loud one\n    hostname_override: W1",
            "10.4.0.2   # the loud one\n    hostname_override: fra-w1",
        ),
        // Its name was its address, and has to outlast it.
        ("10.0.0.3", "10.0.0.3", "\"10.0.0.3\",", "\"10.4.0.2\", hostname_override: 10.0.0.3,"),
        ("w4.example", "w4.example", "'192.168.0.4'", "\"10.4.0.2\""),
    ] {
        let edited = rejoin(&file(BY_HAND), old, name, "10.4.0.2").unwrap();
        assert_eq!(edited.text(), BY_HAND.replace(from, to));
    }
}

#[test]
fn comments_around_an_entry_stay() {
    let (rest, _) = file(BY_HAND).take_out("w1").unwrap();
    assert!(rest.text().contains("etcd]\n\n  # Rack 4\n  # - address: 10.0.0.9\n  - {address"));
}

#[test]
fn an_entry_returns_after_its_neighbour_has_gone() {
    let (rest, entry_text) = file(BY_HAND).take_out("10.0.0.3").unwrap();
    let (rest, _) = rest.take_out("w1").unwrap();
    let back = rest.put_in(&entry_text, &entry_text.entry).unwrap();
    let names: Vec<_> = back.entries().map(|entry| entry.name).collect();
    assert_eq!(names, ["10.0.0.1", "w4.example", "10.0.0.3"]);
}

#[test]
fn a_blank_host_is_reached_like_its_peer() {
    for file in as_saved() {
        let peer = workers(&file).remove(0);
        let entry_text = file.new_entry(Some(&peer.name), "w9", "10.0.0.19").unwrap();
        let added = file.put_in(&entry_text, &entry_text.entry).unwrap();
        let peer = file.items().iter().find(|item| Entry::read(item) == peer).unwrap();
        let new = added.items().last().unwrap();
        assert_eq!(Entry::read(new), entry_text.entry);
        assert!(entry::is_worker_only(new) && new["labels"].is_null());
        for key in ["user", "port", "ssh_key", "ssh_key_path"] {
            assert_eq!(entry::text(&new[key]), entry::text(&peer[key]), "{key}");
        }
    }
}

#[test]
fn what_cannot_be_edited_is_refused_with_its_cause() {
    let shared = "nodes:\n- &w {address: a, role: [worker]}\n- {<<: *w, address: b}\n";
    assert!(refusal(file(shared).check_editable()).contains("anchor outside `nodes`"));
    let json = r#"{"nodes": [{"address": "a", "role": ["worker"]}]}"#;
    assert!(refusal(file(json).check_editable()).contains("begin a line with `-`"));

    let file = file(BY_HAND);
    assert!(refusal(file.take_out("10.0.0.1")).contains("other than worker"));
    assert!(refusal(file.take_out("w7")).contains("no entry for the node w7"));
    assert!(refusal(rejoin(&file, "w1", "w4.example", "10.0.0.2")).contains("already called"));
    assert!(refusal(rejoin(&file, "w1", "w1", "192.168.0.4")).contains("already has the address"));
}

#[test]
fn a_broken_file_is_located_but_not_quoted() {
    let message = refusal(ClusterFile::parse("password: hunter2\nnodes:\n\t- [\n".into()));
    assert!(message.contains("line 3") && !message.contains("hunter2"), "{message}");
}
