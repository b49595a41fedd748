"""Envoy, which is also the proxy of Istio and of other meshes."""

from h2scope.catalogue import Product
from h2scope.diagnosis import symptoms
from h2scope.diagnosis.calls import failing, timeouts
from h2scope.diagnosis.cause import Also, Cause
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends, said

# fmt: off
PRODUCT = Product("Envoy", header="envoy",
    rows=[
        Also(timeouts.SAYS_TIMEOUT, ends("trailers", saying=[
            "upstream request timeout", "stream timeout", "upstream max stream duration", "downstream duration"])),
        setting("envoy-stream-timeout", "stream_idle_timeout", "idle age", "5m",
            "Raise Envoy's stream_idle_timeout (quiet streams), or set the route's timeout to 0s (busy ones)."),
        Cause("envoy-no-backend", failing.FAILING_CALLS,
            "This is Envoy's own answer: it cannot reach the server behind it. `connection termination` often means "
            "that one of the two expects TLS and the other does not.",
            when=said("upstream connect error", "no healthy upstream")),
    ],
    hints={
        "hop-timers": "Envoy: stream_idle_timeout and the route's timeout",
        "idle-timeout": "Envoy: stream_idle_timeout",
        "select-h2": "Envoy: alpn_protocols",
        "total-timeout": "Envoy: the route's timeout and max_stream_duration",
    },
    prints={"upstream request timeout": timeouts.STREAM_TIMEOUT,
    "reset reason: connection termination": symptoms.CLOSED})
