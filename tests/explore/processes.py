"""Whether the processes that a test's command started are still there."""

from pathlib import Path


def pids_in(file):
    return [int(word) for word in Path(file).read_text().split()] if Path(file).exists() else []


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
