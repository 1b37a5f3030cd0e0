"""Sending elsewhere what is printed past Python, by C libraries and by workers."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """libpng and its like print remarks that name no file. What Python prints to stderr still shows."""
    with (
        open(os.devnull, "wb") as nowhere,
        _redirected(2, nowhere.fileno()) as saved,
        open(saved, "w", 1, getattr(sys.stderr, "encoding", None), "backslashreplace", closefd=False) as real,
        redirect_stderr(real if sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        yield


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """What the user's code prints, here or in a worker, stays out of the result."""
    with _redirected(1, 2), redirect_stdout(sys.stderr):
        yield


@contextmanager
def _redirected(descriptor: int, target: int) -> Iterator[int]:
    """Gives another descriptor for where it led before."""
    saved = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield saved
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)
