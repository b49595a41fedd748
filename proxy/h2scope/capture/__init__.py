"""Packet captures, replayed through the same core and detectors as live traffic."""
