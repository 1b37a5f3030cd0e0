"""The memory of this process and all its descendants."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PERIOD_SECONDS = 0.5


@contextmanager
def watching_memory() -> Iterator[Callable[[], int]]:
    """Gives a function that tells the most bytes seen so far. Shared pages count once."""
    peak, done = 0, threading.Event()

    def look() -> int:
        nonlocal peak
        peak = max(_bytes_under(str(os.getpid())), peak)
        return peak

    def watch() -> None:
        while not done.wait(_PERIOD_SECONDS):
            look()

    thread = threading.Thread(target=watch, name="headrace memory", daemon=True)
    thread.start()
    try:
        yield look
    finally:
        done.set()
        thread.join()


def _bytes_under(root: str) -> int:
    children: dict[str, list[str]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # It has ended.
            parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(parent.decode(), []).append(pid)
    total, pending = 0, [root]
    while pending:
        pending += children.get(pid := pending.pop(), [])
        with suppress(OSError):
            maps = Path("/proc", pid, "smaps_rollup").read_bytes()
            total += 1024 * sum(map(int, re.findall(rb"^Pss: +(\d+)", maps, re.MULTILINE)))
    return total
