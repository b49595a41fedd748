"""Runs a command under faults until its bugs show. Only `runner` does I/O; `search` decides what it runs."""
