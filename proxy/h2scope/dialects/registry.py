"""The dialects that the proxy speaks."""

from __future__ import annotations

from h2scope.dialects.base import Dialect
from h2scope.dialects.consul import ConsulDialect
from h2scope.dialects.etcd.api import METHODS
from h2scope.dialects.etcd.dialect import EtcdDialect

DIALECTS: list[Dialect] = [EtcdDialect(), ConsulDialect()]


MESSAGES = METHODS
