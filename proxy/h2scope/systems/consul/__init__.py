"""All that is known of Consul."""

from h2scope.catalogue import System
from h2scope.diagnosis.rows import rows_in
from h2scope.systems.consul import blocking, causes, errors, limits, openings, probed, subscriptions, survey
from h2scope.systems.consul.dialect import ConsulDialect
from h2scope.systems.consul.survey import ConsulSurvey

# fmt: off
PRODUCT = System("Consul", rank=2, dialect=ConsulDialect, survey=ConsulSurvey, ports=[8300, 8500, 8501, 8502, 8503],
    rows=rows_in(causes, errors, limits, openings, subscriptions, blocking, probed, survey),
    hints={
        "connection-limit": "Consul: http_max_conns_per_client and rpc_max_conns_per_client",
        "grpc-port": "Consul on 8502",
        "listen-address": "Consul: client_addr",
        "long-wait": "A blocking query of Consul is silent for its `wait`, by default 5m, and a sixteenth more.",
        "no-proxy-header": "Consul cannot read it.",
        "rate-limit": "Consul: limits.request_limits, limits.rpc_rate",
        "trusted-ca": "Consul: tls.defaults.ca_file, or ca_file before 1.12",
    },
    prints={
        "unrecognized RPC byte: byte=80 | invalid msgType (80)": causes.RPC_PORT,
        "all SubConns are in TransientFailure": [causes.TLS_BYTE, causes.STREAMING_OFF],
        "failed to decode response: EOF | first record does not look like a TLS handshake": causes.TLS_BYTE,
        "connection closed": [causes.RPC_PORT, causes.TLS_BYTE, causes.STREAMING_OFF],
        "stream reset requested": subscriptions.RESUBSCRIBING,
    })
