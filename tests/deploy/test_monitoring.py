"""The alerts and the dashboard, against promtool and against a real Prometheus that scrapes a real proxy."""

import json
import re

import grpc
import pytest
import yaml

from h2scope.builtin import CATALOGUE
from tests.support import programs
from tests.support.etcd_client import PUT, EtcdClient
from tests.support.prometheus import Prometheus
from tests.support.waiting import wait_until

DEPLOY = programs.ROOT / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yml"
ALERT_TESTS = DEPLOY / "prometheus/alerts_test.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())


def queries() -> list[tuple[str, str]]:
    """Each expression, with the text that shows its labels."""
    found = [(rule["expr"], json.dumps(rule["annotations"])) for rule in RULES]
    found += [(target["expr"], target["legendFormat"]) for panel in DASHBOARD["panels"] for target in panel["targets"]]
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]):
            found.append((match[1], "{{" + match[2] + "}}"))
    return [(re.sub(r"\$instance|\$listener", ".*", e.replace("$__rate_interval", "1m")), text) for e, text in found]


def test_promtool_accepts_the_configuration():
    assert "SUCCESS" in programs.run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml").stdout


def test_promtool_fires_every_alert():
    programs.run("promtool", "test", "rules", ALERT_TESTS)
    cases = [case for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == {rule["alert"] for rule in RULES}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_the_runbook_exists(rule):
    page, _, anchor = rule["annotations"]["runbook"].partition("#")
    headings = re.findall(r"^#+ (.*)", (programs.ROOT / page).read_text(), re.MULTILINE)
    anchors = {heading.lower().replace("`", "").replace(" ", "-") for heading in headings}
    assert {anchor.replace("{{ $labels.kind }}", cause.kind.name) for cause in CATALOGUE.rows.causes} <= anchors


def test_every_query_names_series_that_exist_and_only_the_real_failure_alerts(
    start, run_proxy, etcd, etcd_tls, certs, tmp_path
):
    keys = {"listen_cert": str(certs.server.cert), "listen_key": str(certs.server.key)}
    listeners = [
        {"name": "good", "listen": "127.0.0.1:0", "upstream": etcd.address, **keys},
        {"name": "mismatched", "listen": "127.0.0.1:0", "upstream": etcd_tls.address},
    ]
    (tmp_path / "h2scope.json").write_text(json.dumps({"listeners": listeners}))
    proxy = run_proxy("--config", tmp_path / "h2scope.json", "--faults", "api")
    prometheus = start(Prometheus(proxy.admin, config={"rule_files": [str(ALERTS)]}))
    good = start(EtcdClient(proxy.addresses["good"], ca=certs.ca))
    good.put("key", "value")
    proxy.arm({"name": "no-trailers", "match": {"method": PUT}, "at": "trailers", "do": "end_stream"})
    with pytest.raises(grpc.RpcError):
        good.put("key", "value")
    proxy.wait_for("finding", kind="missing-trailers", injected=True)
    with pytest.raises(grpc.RpcError):
        start(EtcdClient(proxy.addresses["mismatched"])).get("key")

    def alerts():
        return [alert for alert in prometheus.api("alerts")["alerts"] if alert["state"] == "firing"]

    wait_until(lambda: [a for a in alerts() if a["labels"].get("kind") == "plaintext-to-tls"], 60, interval=0.2)
    assert {(a["labels"]["listener"], a["annotations"]["runbook"]) for a in alerts()} == {
        ("mismatched", "docs/findings.md#plaintext-to-tls")
    }

    # The labels that this run's findings happen to have say nothing about the others.
    values_of_findings = r'(severity|injected)!?="\w+"'
    for expression, shown in queries():
        prometheus.query(expression)
        selectors = re.findall(r"\b((?:h2scope_\w+|process_\w+|up)\b(?:\{[^}]*\})?)", expression)
        assert selectors, expression
        labels = set()
        for selector in selectors:
            series = prometheus.query(re.sub(values_of_findings, r'\1=~".+"', selector))
            assert series, f"{selector} matches nothing"
            labels.update(*(found["metric"] for found in series))
        used = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", shown)
        used += [name for names in re.findall(r"\b(?:by|on) \(([^)]*)\)", expression) for name in names.split(", ")]
        assert set(used) <= labels, expression
