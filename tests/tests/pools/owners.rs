//! Operators manage their own templates and credentials, and admins everyone's.

use anyhow::Result;

use crate::YARD;
use crate::yard::{driver, made, pool};

#[test]
#[ignore = "needs root and the lab"]
fn an_operator_reaches_only_what_is_theirs() -> Result<()> {
    YARD.test(|lab, yard| {
        let admin = &yard.coordinator;
        let user = |name: &str, code, line: &str| {
            lab.run(&format!("noderoll --config {name}.yaml {line}"))?.exited(code)
        };
        admin.expect(0, "user create red --out red.yaml")?;
        admin.expect(0, "user create blue --out blue.yaml")?;
        lab.write("values", "PASSWORD: x\n")?;
        lab.write("template", made("reds", &["credential: reds"]))?;
        lab.write("borrowed", made("blues", &["credential: reds"]))?;
        lab.write("pool", pool("k", "reds", 0, &[]))?;
        lab.write("driver", driver("mine", "tests/tests/pools/driver", &[]))?;
        user("red", 0, "credential set reds -f values")?;
        user("red", 0, "apply -f template")?;

        for line in [
            "apply -f template",
            "apply -f borrowed",
            "apply -f pool",
            "delete template reds",
            "template clone reds x",
            "credential set reds -f values",
            "delete credential reds",
        ] {
            user("blue", 3, line)?.mentions("belongs to red")?;
        }
        for line in [
            "apply -f driver",
            "driver deactivate lab",
            "template assign reds blue",
            "credential set x --path /etc/shadow",
            "user create x --out x.yaml",
            "delete cluster default",
        ] {
            user("red", 3, line)?.mentions("only an admin")?;
        }
        assert_eq!(user("blue", 0, "get templates -o json")?.stdout.trim(), "[]");
        assert_eq!(user("blue", 0, "get credentials -o json")?.stdout.trim(), "[]");

        admin.expect(0, "template clone reds copy")?;
        admin.expect(0, "template assign copy blue")?;
        admin.restart()?;
        let owners: Vec<_> = admin
            .get("templates")?
            .iter()
            .map(|it| format!("{} {}", it["owner"], it["name"]))
            .collect();
        assert_eq!(owners, [r#""blue" "copy""#, r#""red" "reds""#]);
        user("blue", 0, "delete template copy")?;
        user("red", 0, "apply -f pool")?;
        yard.clear("k", &[])?;
        user("red", 0, "delete credential reds").map(drop)
    })
}
