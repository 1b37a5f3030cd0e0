"""One measurement: the program that a fresh process runs, in the contender's own interpreter."""

import multiprocessing
import pickle
import re
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from harness.workload import Entry, Workload, cores, evict, load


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
    """The length of the batch's first field."""
    if hasattr(batch, "keys"):
        return rows(next(iter(batch.values())))
    return rows(batch[0]) if _is_tuple(batch) else len(batch)


def _is_tuple(batch: Any) -> bool:
    """Whether it holds fields, and not samples. torch's DataLoader gives a tuple's fields as a list."""
    if not isinstance(batch, list):
        return isinstance(batch, tuple)
    return bool(batch) and _starts_with_tensor(batch[0])


def _starts_with_tensor(field: Any) -> bool:
    if hasattr(field, "keys") or isinstance(field, tuple | list):
        return any(map(_starts_with_tensor, islice(field.values() if hasattr(field, "keys") else field, 1)))
    return type(field).__module__ == "torch" and field.ndim > 0


def rate(batches: Iterator[Any], seconds: float) -> float:
    """Items a second, from now to the first batch that arrives after `seconds`."""
    items, start = 0, time.perf_counter()
    for batch in batches:
        items += rows(batch)
        if (elapsed := time.perf_counter() - start) >= seconds:
            return items / elapsed
    raise RuntimeError("the batches ran out; a contender must repeat for ever")


def warm_up(batches: Iterator[Any], seconds: float) -> None:
    """Take batches until every worker has started and whatever was prefetched meanwhile is used up."""
    for _ in islice(batches, 2 * cores()):
        pass
    rate(batches, seconds / 2)


def steady_rate(batches: Iterator[Any], seconds: float) -> float:
    warm_up(batches, seconds)
    return rate(batches, seconds)


def cold_rate(batches: Iterator[Any], seconds: float, path: Path, evict_every: int) -> dict[str, float]:
    """The steady rate while the files keep leaving the page cache, and the disk's reads to show it."""
    items = 0

    def evicting() -> Iterator[Any]:
        nonlocal items
        due = 0  # At once too, because making an index has warmed the files.
        for batch in batches:
            if items >= due:
                evict(path)
                due += evict_every
            items += rows(batch)
            yield batch

    cold = evicting()
    warm_up(cold, seconds)
    items_before, kb_before = items, _disk_kb()
    value = rate(cold, seconds)
    return {"value": value, "disk_kb": (_disk_kb() - kb_before) / (items - items_before)}


def _disk_kb() -> float:
    """What the whole machine has read from its disks."""
    return 1.024 * int(re.findall(r"pgpgin (\d+)", Path("/proc/vmstat").read_text())[0])


def time_contender(
    workload: Workload, entry: Entry, path: Path, seconds: float, check: bool
) -> dict[str, Any]:
    if workload.evict_every:
        evict(path)
    with opened(entry.function(path)) as batches:
        first = next(batches)
        figures: dict[str, Any] = {"first_batch_at": time.time()}
        if check:
            figures["batches"] = first_batches(workload, chain([first], batches))
        del first
        if workload.evict_every:
            return figures | cold_rate(batches, seconds, path, workload.evict_every)
        return figures | {"value": steady_rate(batches, seconds)}


def time_limit(name: str, entry: Entry, path: Path, seconds: float, check: bool) -> dict[str, Any]:
    # Forked after a first batch, the copies have nothing to import or compile, so they run in step.
    next(iter(entry.function(path)))
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("fork")) as pool:
        copies = [pool.submit(_time_copy, name, path, seconds, check) for _ in range(cores())]
        figures = [copy.result() for copy in copies]
    del figures[0]["first_batch_at"]
    return figures[0] | {"value": sum(each["value"] for each in figures)}


def _time_copy(name: str, path: Path, seconds: float, check: bool) -> dict[str, Any]:
    workload = load(name)  # By name, because a workload need not pickle.
    return time_contender(workload, workload.entries["limit"], path, seconds, check)


def first_batches(workload: Workload, batches: Iterator[Any]) -> Any:
    """Output for the harness to check, since a peer's environment lacks what the reference needs."""
    # Copied at once, because some peers reuse a batch's memory for the next.
    return _join([_copy(batch) for batch in islice(batches, workload.checked_batches)])


def _copy(batch: Any) -> Any:
    if hasattr(batch, "keys"):
        return {key: _copy(batch[key]) for key in batch}
    if _is_tuple(batch):
        return tuple(map(_copy, batch))
    if hasattr(batch, "__cuda_array_interface__"):
        return batch.cpu().numpy() if hasattr(batch, "cpu") else batch.get()
    return np.asarray(batch).copy()


def _join(batches: list[Any]) -> Any:
    if isinstance(batches[0], dict):
        return {key: _join([batch[key] for batch in batches]) for key in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(_join(list(field)) for field in zip(*batches, strict=True))
    return np.concatenate(batches)


def measure(name: str, contender: str, task: str, path: Path, seconds: float) -> dict[str, Any]:
    workload = load(name)
    entry, check = workload.entries[contender], task in ("check", "check-and-time")
    if entry.role == "probe":
        return {"value": float(entry.function(path, seconds))}
    if task == "check":
        with opened(entry.function(path)) as batches:
            figures = {"batches": first_batches(workload, batches)}
    elif entry.role == "limit":
        figures = time_limit(name, entry, path, seconds, check)
    else:
        figures = time_contender(workload, entry, path, seconds, check)
    if check and entry.role == "headrace" and workload.check_headrace:
        workload.check_headrace(path)
    return figures


def main(name: str, contender: str, task: str, path: str, seconds: str, reply: str) -> None:
    try:
        figures = measure(name, contender, task, Path(path), float(seconds))
    except Exception as error:
        Path(reply).write_bytes(pickle.dumps({"error": f"{type(error).__name__}: {error}"}))
        raise
    Path(reply).write_bytes(pickle.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
