"""A third system, whole in this file: a reader, a cause and a probe step. Nothing else knows of it."""

from dataclasses import dataclass

import trio

from h2scope.app.app import App
from h2scope.builtin import CATALOGUE
from h2scope.catalogue import Catalogue, System
from h2scope.config.load import load_config
from h2scope.config.model import make_upstream
from h2scope.connection.dialect import Dialect
from h2scope.connection.reader import MessageReader
from h2scope.diagnosis.cause import Kind
from h2scope.diagnosis.facts import ProbeCall, ProbeFacts, Survey
from h2scope.diagnosis.signs import Sign, ends
from h2scope.probe.report import report_of
from h2scope.probe.runner import probe
from tests.support.grpc_client import Client
from tests.support.grpc_service import ECHO, STATUS
from tests.support.watched import fails


class OrderReader(MessageReader):
    def request(self, link, stream, data, start, end, now):
        stream.add_detail("order", data[start:end].split()[-1].decode())


class ToyDialect(Dialect):
    name = "Toy"

    def describe(self, route):
        return OrderReader(request_bytes=100) if route.name == STATUS else None


@dataclass
class ToySurvey(Survey):
    first_calls = (ProbeCall(ECHO, b"0 in stock"),)
    stock: int = 0

    async def identify(self, ask, answers):
        if answers and answers[0].body.endswith(b"in stock"):
            ask.facts.survey, self.identity, self.stock = self, "a toy shop", int(answers[0].body.split()[0])

    def steps(self):
        yield "stock", self.stock > 0, f"{self.stock} toys"


SOLD_OUT = Kind(
    "toy-sold-out",
    "error",
    "The shop has none left.",
    "Order more ({toy-supplier}).",
    when=ends("trailers", status=["NOT_FOUND"], saying=["sold out"]),
    summary=lambda call: f"{call.sender} has no {call.detail['order']}",
    confidence="certain",
)
EMPTY = Kind(
    "toy-shop-empty",
    "warning",
    "The shop has nothing.",
    "Close it.",
    when=Sign(ProbeFacts, lambda facts: isinstance(facts.survey, ToySurvey) and not facts.survey.stock),
    summary="{target} has nothing in stock",
    evidence=lambda facts: [step.detail for step in facts.steps if not step.ok],
)
TOY = System("Toy", dialect=ToyDialect, survey=ToySurvey, rows=[SOLD_OUT, EMPTY], hints={"toy-supplier": "by post"})
WITH_TOY = Catalogue([*CATALOGUE.products, TOY])


async def test_its_reader_and_its_cause_work_in_a_running_proxy(service, start, nursery):
    flags = {"upstream": service.address, "listen": "127.0.0.1:0", "admin": "off", "drain_time": "0"}
    app, found = App(load_config(None, flags, {}), WITH_TOY), trio.Event()
    app.observers.append(lambda event: event.event == "finding" and found.set())
    await nursery.start(app.run)
    client = start(Client(app.ready.listeners[0].listen))
    for order in (b"NOT_FOUND never heard of yo-yos", b"NOT_FOUND sold out of kites"):
        await trio.to_thread.run_sync(fails, client.unary, STATUS, order)
    await found.wait()
    (finding,) = app.diagnosis.findings()
    assert (finding.kind, finding.severity, finding.advice) == ("toy-sold-out", "error", "Order more (by post).")
    assert finding.summary == f"The upstream {service.address} has no kites."


async def test_its_probe_step_is_taken_and_judged(service):
    report = report_of(await probe(make_upstream(service.address), WITH_TOY), WITH_TOY.rows, cluster=False)
    assert report.identity == "a toy shop"
    assert (report.steps[-1].step, report.steps[-1].ok) == ("stock", False)
    assert [(finding.kind, finding.evidence) for finding in report.findings] == [("toy-shop-empty", ["0 toys"])]
