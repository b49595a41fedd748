"""A row that cannot work fails as it is loaded, and the manual says what the rows say."""

import importlib
import pkgutil
import re

import pytest

import h2scope
from h2scope.builtin import CATALOGUE
from h2scope.catalogue import Catalogue, Product
from h2scope.diagnosis.calls.failing import FAILING_CALLS, SHEDDING
from h2scope.diagnosis.calls.goaways import CONNECTION_CUT
from h2scope.diagnosis.cause import Also, Cause, Kind
from h2scope.diagnosis.rows import rows_in
from h2scope.diagnosis.signs import ends, said
from h2scope.rules.faults.base import FAULTS, BaseFault
from scripts import reference
from tests.support.programs import ROOT

UNLISTED = Kind("unlisted", "info", "", "")
FLAWED = {
    "UNAVAILABEL": lambda: ends(status=["UNAVAILABEL"]),
    "OK": lambda: ends(code="OK"),
    "reset": lambda: ends("reset"),
    "server": lambda: ends(by="server"),
    "in place of a list": lambda: ends(saying="no leader"),
    "severity": lambda: Cause("a", FAILING_CALLS, severity="critical"),
    "{methods}": lambda: Cause("a", FAILING_CALLS, when=said("x"), summary="{methods} fails"),
    "{link.client.name}": lambda: Cause(
        "a", FAILING_CALLS, when=said("x"), summary="b", evidence=["{link.client.name}"]
    ),
    "sise": lambda: Cause("a", FAILING_CALLS, when=said("x"), summary="{request.bytes:sise}"),
    "no sign": lambda: Cause("a", FAILING_CALLS, summary="it fails"),
    "refinable parent": lambda: Cause("a", CONNECTION_CUT, when=said("x")),
    "a sign needs a summary": lambda: Also(CONNECTION_CUT, said("x")),
    "no-such-topic": lambda: Cause("a", FAILING_CALLS, "Raise {no-such-topic}."),
    "no product ngnix": lambda: Cause("a", FAILING_CALLS, when=ends(product="ngnix")),
    "two causes are named login-refused": lambda: Cause("login-refused", FAILING_CALLS),
    "has the cause unlisted": lambda: Cause("a", FAILING_CALLS, follows=[UNLISTED]),
}


@pytest.mark.parametrize("named", FLAWED)
def test_a_flawed_row_is_refused_by_name(named):
    with pytest.raises(ValueError, match=re.escape(named)):
        Catalogue([*CATALOGUE.products, Product("new", rows=[FLAWED[named]()])])


def test_a_hint_that_no_advice_uses_is_refused():
    with pytest.raises(ValueError, match="idle-timout"):
        Catalogue([*CATALOGUE.products, Product("new", hints={"idle-timout": "new: idle"})])


def test_a_fault_that_does_nothing_is_refused():
    with pytest.raises(TypeError, match="needs an `apply`"):

        class Idle(BaseFault, frozen=True):
            name = "idle"

    assert "idle" not in FAULTS


def test_no_row_is_left_out_of_the_catalogue():
    names = [module.name for module in pkgutil.walk_packages(h2scope.__path__, "h2scope.")]
    modules = [importlib.import_module(name) for name in names if name.split(".")[1] in ("diagnosis", "systems")]
    rows = [row for row in rows_in(*modules) if getattr(row, "__name__", "") != "Detector"]
    assert len(rows) > 100
    assert [row for row in rows if row not in CATALOGUE.rows.all and row not in CATALOGUE.rows.causes] == []


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_generated_pages_are_current(page):
    assert (ROOT / "docs" / page).read_text() == reference.renewed(page), "run `make docs`"


def test_the_manual_has_every_cause_and_links_only_to_kinds_that_exist():
    findings, kinds = (ROOT / "docs/findings.md").read_text(), {cause.kind.name for cause in CATALOGUE.rows.causes}
    assert sorted(re.findall(r"^### (\S+)$", findings, re.MULTILINE)) == sorted(kinds)
    settings = (ROOT / "docs/settings.md").read_text()
    assert all(cause.name in findings + settings for cause in CATALOGUE.rows.causes)
    linked = {
        kind
        for page in (ROOT / "docs").rglob("*.md")
        for kind in re.findall(r"findings\.md#([\w-]+)", page.read_text())
    }
    assert len(linked) > 30
    assert linked <= kinds


def test_a_row_is_marked_as_confirmed_only_if_a_case_names_it():
    cases = "".join(path.read_text() for path in (ROOT / "tests/cases").glob("*.py"))
    confirmed = [cause.name for cause in CATALOGUE.rows.causes if cause.confirmed]
    assert [name for name in confirmed if f'"{name}"' not in cases] == []


def test_advice_names_no_product_that_was_not_found():
    rows = CATALOGUE.rows
    names = re.compile("nginx|HAProxy|Envoy|Traefik|Linkerd|Istio|Caddy|Consul|etcd|grpc-(go|java|js)|grpcio")
    general = [cause for cause in rows.causes if cause not in rows.owners and cause.kind not in rows.owners]
    assert len(general) > 80
    assert [cause.name for cause in general if names.search(rows.advice(cause, ()))] == []
    advice = rows.advice(SHEDDING, ["etcd"])
    assert "Consul" not in advice
    assert "limits.request_limits" in rows.advice(SHEDDING, ["Consul"])
