"""One measurement: the program that a fresh process runs, in the contender's own interpreter."""

import multiprocessing
import pickle
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from harness.workload import Entry, Workload, cores, load

CHECKED_BATCHES = 2


@contextmanager
def opened(batches: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """Iterate, then close: workers left running would keep the process from exiting."""
    iterator = iter(batches)
    try:
        yield iterator
    finally:
        if hasattr(iterator, "close"):
            iterator.close()


def rows(batch: Any) -> int:
    return len(next(iter(batch.values())) if hasattr(batch, "keys") else batch)


def rate(batches: Iterator[Any], seconds: float) -> float:
    """Items a second, from now to the first batch that arrives after `seconds`."""
    items, start = 0, time.perf_counter()
    for batch in batches:
        items += rows(batch)
        if (elapsed := time.perf_counter() - start) >= seconds:
            return items / elapsed
    raise RuntimeError("the batches ran out; a contender must repeat for ever")


def steady_rate(batches: Iterator[Any], seconds: float) -> float:
    """The rate once every worker has started and whatever was prefetched meanwhile is used up."""
    for _ in islice(batches, 2 * cores()):
        pass
    rate(batches, seconds / 2)
    return rate(batches, seconds)


def time_contender(entry: Entry, path: Path, seconds: float) -> dict[str, float]:
    with opened(entry.function(path)) as batches:
        next(batches)
        first_batch_at = time.time()
        return {"value": steady_rate(batches, seconds), "first_batch_at": first_batch_at}


def time_limit(entry: Entry, path: Path, seconds: float) -> dict[str, float]:
    # Forked after a first batch, the copies have nothing to import or compile, so they run in step.
    next(iter(entry.function(path)))
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("fork")) as pool:
        copies = [pool.submit(time_contender, entry, path, seconds) for _ in range(cores())]
        return {"value": sum(copy.result()["value"] for copy in copies)}


def first_batches(entry: Entry, path: Path) -> Any:
    """Output for the harness to check, since a peer's environment lacks what the reference needs."""
    with opened(entry.function(path)) as batches:
        # Copied at once, because some peers reuse a batch's memory for the next.
        return _join([_copy(batch) for batch in islice(batches, CHECKED_BATCHES)])


def _copy(batch: Any) -> Any:
    if hasattr(batch, "keys"):
        return {key: _copy(batch[key]) for key in batch}
    if hasattr(batch, "__cuda_array_interface__"):
        return batch.cpu().numpy() if hasattr(batch, "cpu") else batch.get()
    return np.asarray(batch).copy()


def _join(batches: list[Any]) -> Any:
    if isinstance(batches[0], dict):
        return {key: _join([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def measure(workload: Workload, entry: Entry, task: str, path: Path, seconds: float) -> dict[str, Any]:
    if entry.role == "probe":
        return {"value": float(entry.function(path, seconds))}
    if task == "check":
        if entry.role == "headrace" and workload.check_headrace:
            workload.check_headrace(path)
        return {"batches": first_batches(entry, path)}
    return (time_limit if entry.role == "limit" else time_contender)(entry, path, seconds)


def main(name: str, contender: str, task: str, path: str, seconds: str, reply: str) -> None:
    workload = load(name)
    try:
        figures = measure(workload, workload.entries[contender], task, Path(path), float(seconds))
    except Exception as error:
        Path(reply).write_bytes(pickle.dumps({"error": f"{type(error).__name__}: {error}"}))
        raise
    Path(reply).write_bytes(pickle.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
