//! One rollout, as metrics, Events, the webhook, the report and the live page show it.

use anyhow::Result;
use noderoll_tests::{
    Browser, METRICS, PATIENCE, Run, WEB, WEBHOOK_PORT, WORKERS, repository, rollout, wait_for,
};
use serde_json::json;

use crate::FLEET;

#[test]
#[ignore = "needs root and the lab"]
fn a_rollout_shows_everywhere_and_its_hooks_words_stay_text() -> Result<()> {
    FLEET.test(|lab, fleet| {
        let (cluster, coordinator) = (&fleet.cluster, &fleet.coordinator);
        lab.offer_tool("promtool", "promtool")?;
        let webhook = lab.spawn("webhook", lab.command("python3").arg(repository("tests/tests/hosts/webhook.py")).arg(WEBHOOK_PORT.to_string()))?;
        // The messages of earlier tests are still being tried.
        coordinator.restart()?;
        fleet.install_hook("upgrade", r#"[ $NODEROLL_NODE != w3 ] || printf '<img src=x onerror="document.title=1">\033[2J\n'; sleep 2"#)?;
        let tell = "#!/bin/sh\necho $NODEROLL_NODE ${0##*/} $NODEROLL_FAILURE >>$LAB/balancer\n";
        ["take-out", "put-in", "page"].iter().try_for_each(|hook| coordinator.install_hook(hook, tell))?;
        cluster.apply(WEB).and_then(|()| cluster.wait_available("deployment/web"))?;
        for worker in &fleet.workers {
            coordinator.wait_connected(worker.name())?;
        }
        let hooks = "hooks: {beforeDrain: {hook: take-out, runOn: Coordinator}, afterJoin: {hook: put-in, runOn: Coordinator}, onFailure: {hook: page, runOn: Coordinator}}";
        let file = rollout("kernel", &[WORKERS, "method: Rejoin", "canary: {approve: true}", "steps: [{hook: upgrade}]", hooks]);
        coordinator.apply(&file)?.exited(4)?;
        webhook.wait_for("Rollout kernel, run 1, in cluster default: Running. w2: waiting for approval of the canary")?;

        let ui = lab.spawn("ui", coordinator.command().args(["ui", "kernel"]))?;
        ui.wait_for("/kernel\n")?;
        let url = ui.log()?.trim().to_owned();
        lab.run(&format!("curl -fsS {}/kernel", url.rsplitn(3, '/').last().unwrap()))?.mentions("404")?;
        lab.run(&format!("curl -fsS -X POST {url}"))?.mentions("405")?;
        coordinator.expect(2, "ui --listen 10.77.0.1:8080")?;
        let mut page = Browser::open(lab.command("sh"), &url)?;
        page.evaluate("document.querySelector('#node-0 summary').click()")?;
        coordinator.expect(0, "approve kernel --wait")?;
        page.wait_until("document.title == 'kernel: Succeeded' && document.querySelector('#node-0').open")?;
        assert_eq!(page.evaluate("[document.images.length, document.querySelectorAll('.track i.Drain').length]")?, json!([0, 3]));
        assert_eq!(page.evaluate("document.querySelector('#node-2 pre').textContent.includes('<img src=x')")?, true);
        page.evaluate("document.querySelector('#node-0 summary').click()")?;
        page.picture("report")?;

        let report = coordinator.expect(0, "report kernel -o json")?.json()?;
        let [before, after] = ["before", "after"].map(|when| &report["nodes"][0][when]);
        assert!(before["nodeUid"] != after["nodeUid"] && before["kubelet"] == after["kubelet"] && after["kubelet"].is_string());
        coordinator.expect(0, "report kernel")?.mentions("| admin |  | approved the canary |")?.mentions(r"\u{1b}[2J")?;
        lab.run("kubectl --kubeconfig default.kubeconfig describe node w1")?.mentions("Rollout kernel: Drain")?;
        assert_eq!(lab.sh("head -n 3 balancer")?, "w1 take-out\nw1 put-in\nw2 take-out");
        cluster.delete(WEB)?;

        fleet.install_hook("fussy", "[ -e /root/mended ]")?;
        let file = rollout("halts", &["nodes: {names: [w1]}", "steps: [{manual: <!channel>}, {hook: fussy}]", hooks]);
        coordinator.apply(&file)?.exited(4)?;
        let scrape = || lab.run(&format!("curl -fsS {METRICS}/metrics | tee metrics; promtool check metrics <metrics"))?.exited(0);
        scrape()?.mentions(r#"phase_start_time_seconds{node="w1",phase="Steps",rollout="halts"}"#)?;
        coordinator.expect(1, "approve halts --wait")?;
        let metrics = scrape()?.mentions(r#"noderoll_rollout_state{cluster="default",rollout="halts",state="Halted"} 1"#)?.stdout;
        webhook.wait_for("&lt;!channel&gt;").and_then(|()| webhook.wait_for("Halted. w1: hook fussy failed"))?;
        wait_for("the hook of a failure", PATIENCE, || lab.run("cat balancer")?.mentions("w1 page hook fussy failed"))?;

        lab.command("promtool").args(["test", "rules"]).arg(repository("tests/tests/hosts/alerts.yaml")).succeed()?;
        let alerts = noderoll_tests::example("prometheus/alerts.yaml")?;
        for name in alerts.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("noderoll_")) {
            // The tests of unattended rollouts, and of power, see all but the first.
            let is_absent_now = ["phase_start", "schedule_blocked", "request_refused", "power", "repair"].iter().any(|it| name.contains(it));
            assert!(is_absent_now || metrics.contains(&format!("# TYPE {name} ")), "no metric is called {name}");
        }

        drop(webhook);
        fleet.workers[0].write("/root/mended", "")?;
        coordinator.expect(0, "retry halts w1 --wait")?;
        assert!(coordinator.log()?.contains("the webhook failed") && !coordinator.log()?.contains("secret-path"));
        cluster.require_back_after_restart(&fleet.workers)?;
        cluster.require_no_traces()
    })
}
