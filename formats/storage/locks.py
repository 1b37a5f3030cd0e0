"""A lock for sources, which torch's DataLoader forks while a run may be reading them."""

import os
import threading
from typing import Any


class Lock:
    """Each process has its own, so a forked one never waits for a thread that was left behind."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def here(self) -> "threading.Lock":
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()
