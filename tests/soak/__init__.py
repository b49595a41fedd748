"""Writes, watches and leases on three real members through the proxy, with random faults, restarts and storms."""
