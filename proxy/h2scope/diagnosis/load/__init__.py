"""Trouble in which no call fails: calls that have become slow, and clients that load the server."""
