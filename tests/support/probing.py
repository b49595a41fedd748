"""`h2scope probe`, with the checks that hold for every report."""

import json

from tests.support.cli import h2scope


def probed(address, *flags, env=None):
    """The report, with its findings by cause as `found`, its failed steps and members as `failed`, and its `text`."""
    done = h2scope("probe", address, "--json", *flags, env=env)
    report = json.loads(done.stdout)
    findings = report["findings"]
    report["found"] = {finding["cause"]: finding for finding in findings}
    report["failed"] = [
        own.get("step") or own["name"] for own in (*report["steps"], *report["members"]) if not own["ok"]
    ]
    report["details"] = {step["step"]: step["detail"] for step in report["steps"]}
    report["status"], report["text"] = done.returncode, done.stdout + done.stderr
    assert done.returncode == any(finding["severity"] == "error" for finding in findings), report
    assert findings or not report["failed"], report
    assert all(bool(finding.get("candidates")) == (finding["confidence"] == "possible") for finding in findings), report
    return report


def outcome(report):
    return report["status"], set(report["found"]), report["failed"]
