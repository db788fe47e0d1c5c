//! `get -o yaml`, the differences that `plan` shows, and `status` with no name, as each role sees them.

use std::fs;

use anyhow::Result;
use noderoll_tests::{Installation, Run, document};

#[test]
fn a_document_comes_back_as_applied_and_only_to_those_who_may_see_it() -> Result<()> {
    let ours = Installation::start(&[])?;
    for (name, role) in [("viewer", "viewer"), ("dana", "operator"), ("otto", "operator")] {
        ours.expect(0, &format!("user create {name} --role {role} --out {name}.yaml"))?;
    }
    let by = |user, code, line| ours.command(user, line)?.outcome()?.exited(code);
    let template = |rack: &str| {
        let labels = format!("labels: {{rack: {rack}}}");
        document("NodeTemplate", "metal", &[&labels, "steps: [{run: login hunter2}]"])
    };
    fs::write(ours.path("file"), template("a"))?;
    by("viewer", 0, "plan -f file")?.mentions("(create)")?;
    by("viewer", 3, "apply -f file")?.mentions("only an operator")?;
    by("admin", 2, "get template metal -o yaml")?;
    by("dana", 0, "apply -f file")?;

    let back = by("dana", 0, "get template metal -o yaml")?.mentions("hunter2")?.stdout;
    assert_eq!(by("admin", 0, "get templates -o yaml")?.stdout, back);
    fs::write(ours.path("back"), back)?;
    by("dana", 0, "apply -f back")?.mentions("(unchanged)")?;
    by("dana", 2, "get template metl -o yaml")?;
    by("dana", 2, "get leases -o yaml")?;
    by("dana", 0, "get template metal")?.mentions("dana")?;
    by("dana", 2, "get template other")?;

    fs::write(ours.path("file"), template("b"))?;
    by("dana", 0, "plan -f file")?.mentions("-    rack: a\n")?.mentions("+    rack: b\n")?;
    for user in ["viewer", "otto"] {
        by(user, 3, "get template metal -o yaml")?.mentions("belongs to dana")?;
        by(user, 3, "plan -f file")?.mentions("belongs to dana")?;
        assert!(!by(user, 0, "get templates -o yaml")?.stdout.contains("metal"));
    }
    by("viewer", 0, "status")?.mentions("Nothing needs a person.")?;
    by("viewer", 2, "status --run 1").map(drop)
}
