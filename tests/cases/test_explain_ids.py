"""Like calls through a real hop between two proxies, which only their ids tell apart."""

import json
import uuid

import grpc
import pytest

from tests.support.cli import h2scope
from tests.support.gateways import Envoy, typed
from tests.support.grpc_client import Client
from tests.support.grpc_service import ECHO, STATUS, Service
from tests.support.hops import Nginx
from tests.support.waiting import wait_until

CALLS = 6
ALWAYS = {"percentage": {"numerator": 100}}
FAULTS = typed(
    "filters.http.fault.v3.HTTPFault", delay={"header_delay": {}, **ALWAYS}, abort={"header_abort": {}, **ALWAYS}
)
# No client is internal, so it replaces every request id.
AT_THE_EDGE = {
    "use_remote_address": True,
    "internal_address_config": {"cidr_ranges": [{"address_prefix": "192.0.2.0", "prefix_len": 24}]},
}


def ids(kinds):
    headers = {"x-request-id": str(uuid.uuid4()), "traceparent": f"00-{uuid.uuid4().hex}-{'ab' * 8}-01"}
    return [(name, headers[name]) for name in kinds]


@pytest.fixture
def logs_of(start, run_proxy, tmp_path):
    def logs_of(hop, kinds, scenario):
        logs = [tmp_path / "front.log", tmp_path / "back.log"]
        with Service() as service:
            back = run_proxy("--upstream", service.address, "--name=back", "--log", logs[1], "--log-calls")
            address = start(hop(back.address)).address
            front = run_proxy("--upstream", address, "--name=front", "--log", logs[0], "--log-calls")
            with Client(front.address) as client:
                for size in range(1, 9):
                    client.unary(ECHO, b"x" * size, metadata=ids(kinds), wait_for_ready=True, timeout=30)
                call = client.channel.unary_unary(STATUS).future
                for future in scenario(lambda *more: call(b"UNAVAILABLE no", metadata=[*ids(kinds), *more]), service):
                    assert future.exception(60).code() == grpc.StatusCode.UNAVAILABLE
            front.stop()
            back.stop()
        return logs

    return logs_of


def calls_in(log):
    return [event for event in map(json.loads, log.read_text().splitlines()) if event["event"] == "call"]


def blamed(logs):
    """The streams in front that the hop is blamed for, and how many failures are certainly the server's."""
    account = json.loads(h2scope("explain", "--json", *logs).stdout)
    faults = [finding for finding in account["findings"] if finding["kind"] == "hop-fault"]
    origins = [one for line in account["timeline"] if line["seen_by"] == "front" for one in line["origins"]]
    servers = sum(one["count"] for one in origins if (one["made_by"], one["confidence"]) == ("back", "certain"))
    return {one["stream"] for fault in faults for one in fault["occurrences"]}, servers


def without_ids(logs):
    for log in logs:
        events = [json.loads(line) | {"trace_id": None, "request_id": None} for line in log.read_text().splitlines()]
        log.write_text("".join(json.dumps(event) + "\n" for event in events))
    return logs


@pytest.mark.parametrize(
    ("kinds", "manager", "keeps"),
    [
        (["x-request-id"], {}, True),
        (["traceparent"], {}, False),
        (["x-request-id", "traceparent"], AT_THE_EDGE, False),
    ],
    ids=["keeps the request id", "adds one", "replaces it"],
)
def test_envoy_holds_some_calls_back_and_refuses_others_as_they_arrive(logs_of, kinds, manager, keeps):
    def scenario(call, service):
        held = [call(("x-envoy-fault-delay-request", "1000")) for _ in range(CALLS)]
        wait_until(lambda: STATUS in service.calls)
        return held + [call(("x-envoy-fault-abort-grpc-request", "14")) for _ in range(CALLS)]

    logs = logs_of(lambda upstream: Envoy(upstream, filters=(FAULTS,), manager=manager), kinds, scenario)
    front, back = map(calls_in, logs)
    assert all(call["request_id"] for call in back)
    assert bool({call.get("request_id") for call in front} & {call["request_id"] for call in back}) == keeps
    refused = {call["stream"] for call in front if call["method"] == STATUS and call["message"] != "no"}
    assert len(refused) == CALLS
    assert blamed(logs) == (refused, CALLS)
    assert blamed(without_ids(logs))[0] != refused


def test_nginx_refuses_every_other_call_of_a_burst(logs_of):
    def scenario(call, service):
        return [call(("x-refuse", str(number % 2))) for number in range(4 * CALLS)]

    location = "grpc_set_header x-request-id $request_id; if ($http_x_refuse = 1) { return 503; }"
    logs = logs_of(lambda upstream: Nginx(upstream, location=location), ["traceparent", "x-request-id"], scenario)
    refused = {call["stream"] for call in calls_in(logs[0]) if call["method"] == STATUS and call["message"] != "no"}
    assert len(refused) == 2 * CALLS
    assert blamed(logs) == (refused, 2 * CALLS)
