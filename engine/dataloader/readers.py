"""Reading and collating one batch of a DataLoader, in a worker or in the consumer's thread."""

import contextlib
import operator
import random
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial, reduce
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate
from torch.utils.data._utils import pin_memory, worker

from headrace.dependencies import Dependencies
from headrace.formats.errors import Error, SampleError
from headrace.runtime.chunk import size_of
from headrace.runtime.failure import Failure, describe
from headrace.transforms.random import derive
from headrace.workers.inherited import worker_number
from headrace.workers.seeding import Seeder

COLLATE = "collate_fn"
_QUICK_SECONDS = 0.0005  # A sample that takes longer is always seeded, since that adds little to it.
_NOT_REPEATED = (
    "the data set has begun to draw random numbers, so a batch had to be read again with its seeds, but it "
    "gives another sample each time for one index. Make it an IterableDataset"
)


@dataclass(slots=True)
class Task:
    """The request for one batch."""

    seed: int
    """The epoch's base seed."""
    reuses: int
    """How many earlier epochs had that seed. With `persistent_workers`, torch draws only one."""
    position: int
    indices: Any = None
    checksum: int = 0
    generation: int = 0
    """A new number makes the worker check that its data set is as it was sent. 0 asks for no check."""


@dataclass(slots=True)
class Result:
    """A batch, or the reason why there is none. The engine treats it as opaque, and converts nothing."""

    batch: Any = None
    failure: Failure | None = None
    error_key: int | str | None = None
    """The `SampleError.key` of the failure. None if no sample is to blame."""
    ended: bool = False
    """The stream has no more batches."""
    checksums: tuple[int, ...] = ()
    """Checksums of the stream's batches 1, 2, 4, 8 and so on, to check that a replay is the same."""
    drew: bool = False
    """The stream has drawn from the global generators in this epoch."""
    stale: bool = False
    """The worker's copy of the data set changed itself in an earlier epoch, and so was not read."""
    samples: int = 0
    read_seconds: float = 0.0
    collate_seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def nbytes(self) -> int:
        return size_of(self.batch)


@dataclass(eq=False, repr=False)
class Reader:
    """Turns tasks into results, from one data set. It is sent to the workers again when it changes."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    workers: int
    worker_init_fn: Callable[[int], None] | None
    generation: int
    """A new number makes each worker take a fresh copy of the data set."""

    stage = ""

    def __post_init__(self) -> None:
        self._info: Any = None
        self._init_failure: Failure | None = None

    def __call__(self, task: Task) -> Result:
        started, cpu_before = time.perf_counter(), time.thread_time()
        result = self._result_of(task)
        result.read_seconds = time.perf_counter() - started - result.collate_seconds
        result.cpu_seconds = time.thread_time() - cpu_before
        return result

    def is_like(self, other: Any) -> bool:
        """Whether `other` has the same objects and numbers in all its fields."""
        if type(other) is not type(self):
            return False
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)

    def _result_of(self, task: Task) -> Result:
        raise NotImplementedError

    def _become_worker(self, number: int, seed: int) -> bool:
        """Set what `get_worker_info` returns. Return whether this call ran `worker_init_fn`."""
        is_new = self._info is None
        if is_new or self._info.seed != seed + number:
            self._info = worker.WorkerInfo(
                id=number, num_workers=self.workers, seed=seed + number, dataset=self.dataset
            )
        worker._worker_info = self._info
        if is_new:
            torch.set_num_threads(1)
        if not is_new or self.worker_init_fn is None:
            return False
        try:
            self.worker_init_fn(number)
        except Exception as error:
            self._init_failure = Failure(error, "worker_init_fn")
        return True

    def _collated(self, samples: Any, count: int, error_key: Callable[[], int | str]) -> Result:
        started, info = time.perf_counter(), worker._worker_info
        if self.collate is default_collate:
            # In a worker, `default_collate` makes a shared segment for each tensor, which we do not need.
            worker._worker_info = None
        try:
            result = Result(self.collate(samples), samples=count)
        except Exception as error:
            result = Result(failure=Failure(error, COLLATE), error_key=error_key())
        finally:
            worker._worker_info = info
        result.collate_seconds = time.perf_counter() - started
        return result


@dataclass(eq=False, repr=False)
class MapReader(Reader):
    """Reads a map-style data set, with a seed for each sample, so that any worker gives the same batch."""

    stage = "__getitem__"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._seeder = Seeder((self.dataset, self.collate))
        self._first, self._quick, self._draws = True, False, False
        self._as_sent: Dependencies | None = None
        self._checked, self._stale = 0, False

    def _is_stale(self, generation: int) -> bool:
        """Whether this copy of the data set has changed itself since it was sent.

        torch forks new workers for each epoch, so data sets rely on such changes being undone.
        """
        if generation != self._checked:
            self._checked = generation
            if self._as_sent is None:
                self._as_sent = Dependencies(self.dataset, self.collate, watch=True)
            else:
                self._stale = self._stale or self._as_sent.changed()
        return self._stale

    def _result_of(self, task: Task) -> Result:
        if self.workers:
            if self._is_stale(task.generation):
                return Result(stale=True)
            if self._info is None:
                _seed_as_worker(task.seed, worker_number() or 0)
            if self._become_worker(worker_number() or 0, task.seed):
                self._seeder = Seeder((self.dataset, self.collate))  # `worker_init_fn` may add generators.
        if self._init_failure is not None:
            return Result(failure=self._init_failure)
        quick = self._quick and not self._draws
        result: Result = self._seeder.run(partial(self._read, task, quick), quick=quick, repeatable=True)
        return result

    def _read(self, task: Task, tried_unseeded: bool, seeded: bool) -> Result:
        self._draws |= tried_unseeded and seeded
        dataset, started = self.dataset, time.perf_counter()
        together = self.batched and _reads_together(dataset)
        indices = task.indices if self.batched and not together else [task.indices]
        read = dataset.__getitems__ if together else partial(operator.getitem, dataset)
        samples: list[Any] = []
        keys = _keys(task, len(indices) + 1) if seeded else []
        try:
            if tried_unseeded and seeded and not self._repeats(keys[0], read, index := indices[0]):
                return Result(failure=Failure(Error(_NOT_REPEATED), self.stage))
            if seeded or together:
                for index in indices:
                    samples.append(self._seeded(keys[len(samples)], read, index) if seeded else read(index))
            else:
                for index in indices:
                    samples.append(dataset[index])
        except Exception as error:
            error_key = error_key_of(index, self.batched and together)
            return Result(failure=Failure(error, self.stage), error_key=error_key)
        self._quick = time.perf_counter() - started < _QUICK_SECONDS * len(indices)
        collate = partial(
            self._collated,
            count=len(task.indices) if self.batched else 1,
            error_key=partial(error_key_of, task.indices, self.batched),
        )
        whole = samples if self.batched and not together else samples[0]
        result: Result = self._seeded(keys[-1], collate, whole) if seeded else collate(whole)
        self._first = False
        return result

    def _repeats(self, key: int, read: Callable[[Any], Any], index: Any) -> bool:
        """Whether one index and seed give the same sample twice. If not, reading again would lose samples."""
        return checksum(self._seeded(key, read, index)) == checksum(self._seeded(key, read, index))

    def _seeded(self, key: int, call: Callable[[Any], Any], argument: Any) -> Any:
        self._seeder.seed(key)
        if not self._first or self._draws:
            return call(argument)
        # See in the first batch whether the code draws. Finding out later means reading a batch twice.
        before = self._seeder.saved()
        result = call(argument)
        self._draws = before.have_moved()
        return result


@dataclass(eq=False, repr=False)
class StreamReader(Reader):
    """Reads one replica of an IterableDataset. For any batch but its next, it replays the epoch."""

    number: int = 0
    batch_size: int = 1
    drop_last: bool = False

    stage = "__iter__"

    def __post_init__(self) -> None:
        super().__post_init__()
        # Replicas often make the same shuffle and then split it, so the generators they hold are not seeded.
        self._globals = Seeder(None)
        self._next: Task | None = None
        self._drew = False

    def _result_of(self, task: Task) -> Result:
        with self._globals.saved():
            if task == self._next:
                self._generators.restore()
                result = self._read()
            else:
                self._start(task)
                for _ in range(task.position + 1):
                    result = self._read()
            self._generators: Any = self._globals.saved()
            result.drew = self._drew = self._drew or self._as_seeded.have_moved()
        self._next = Task(task.seed, task.reuses, task.position + 1)
        return result

    def _start(self, task: Task) -> None:
        # Drop the old iterator before seeding, since its clean-up may draw random numbers.
        self._samples: Iterator[Any] | None = None
        self._count, self._batches, self._ended = 0, 0, False
        self._checksums: tuple[int, ...] = ()
        _seed_as_worker(task.seed, self.number)
        if self.workers:
            self._become_worker(self.number, task.seed)
        if task.reuses:  # After `worker_init_fn`, so that the draws are the same whether or not that ran.
            _seed_as_worker(derive(task.seed, task.reuses).item() >> 1, self.number)
        self._as_seeded, self._drew = self._globals.saved(), False

    def _read(self) -> Result:
        if self._init_failure is not None:
            return Result(failure=self._init_failure)
        samples: list[Any] = []
        first = self._count
        try:
            if self._samples is None:
                self._samples = iter(())  # If `__iter__` raises, the stream has ended.
                self._samples = iter(self.dataset)
            while len(samples) < self.batch_size and not self._ended:
                self._count += 1
                samples.append(next(self._samples))
        except StopIteration:
            self._ended = True
        except Exception as error:
            return Result(failure=Failure(error, self.stage), error_key=max(self._count - 1, 0))
        if not samples or (self.drop_last and len(samples) < self.batch_size):
            return Result(ended=True)
        result = self._collated(
            samples if self.batched else samples[0],
            len(samples),
            lambda: error_key_of(list(range(first, first + len(samples))), True),
        )
        self._batches += 1
        if self._batches.bit_count() == 1:  # A checksum of every batch would slow a quick stream.
            self._checksums += (checksum(result.batch),)
        result.checksums = self._checksums
        return result


def pinned(device: int, result: Result) -> Result:
    with torch.cuda.device(device):  # Otherwise a new thread would make a context on the first GPU.
        result.batch = pin_memory.pin_memory(result.batch)
    return result


def checksum(value: Any, start: int = 0) -> int:
    """A CRC that is the same in every process. For an unknown class, it covers the name and any arrays."""
    if type(value) in (list, tuple):
        try:
            return zlib.crc32(struct.pack(f"<{len(value)}q", *value), start)
        except (struct.error, TypeError):  # The items are not all integers.
            return reduce(lambda so_far, part: checksum(part, so_far), value, start)
    if isinstance(value, Mapping):
        return checksum(sorted(value.items(), key=lambda item: checksum(item[0])), start)
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks this dtype or layout.
            value = value.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), start)
    if isinstance(value, str | bytes | Number | range | slice):
        return zlib.crc32(ascii(value).encode(), start)
    held = () if isinstance(value, torch.Tensor) else getattr(value, "__dict__", {}).values()
    arrays = [each for each in held if isinstance(each, torch.Tensor | np.ndarray)]
    return checksum([type(value).__name__, *arrays], start)


def error_key_of(index: Any, several: bool) -> int | str:
    """The `SampleError.key` for an index, or for `several` indices."""
    if several:
        return f"the batch of samples {[_plain(each) for each in index]}"
    return index if type(index := _plain(index)) is int else f"sample {index!r:.200}"


def sample_error(failure: Failure, key: int | str, which_worker: str = "") -> SampleError:
    """A SampleError that is also of the cause's type if possible, so handlers written for torch work."""
    cause, where = failure.error, key if isinstance(key, str) else f"sample {key}"
    message = f"{where}{which_worker}: {failure.stage} failed: {describe(cause)}"
    error = SampleError(message, key, failure.stage)
    if not isinstance(cause, StopIteration | StopAsyncIteration):  # These would look like the epoch's end.
        with contextlib.suppress(Exception):
            members = {
                "__module__": "headrace",
                "__str__": BaseException.__str__,
                "__reduce__": error.__reduce__,
            }
            kind: Any = type("SampleError", (SampleError, type(cause)), members)
            both = kind.__new__(kind)
            both.args = error.args
            vars(both).update(vars(cause), key=key, stage=failure.stage, __notes__=[])
            for name in ("errno", "strerror", "filename") if isinstance(cause, OSError) else ():
                setattr(both, name, getattr(cause, name))
            error = both
    error.__cause__ = cause
    return error


def _plain(index: Any) -> Any:
    return index.tolist() if isinstance(index, np.generic | torch.Tensor) else index


def _reads_together(dataset: Any) -> bool:
    if type(dataset) is Subset:  # Its `__getitems__` may be only a loop, which would hide the bad sample.
        return _reads_together(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def _keys(task: Task, count: int) -> list[int]:
    # The indices' checksum is included, since ranks with the same seed also have the same positions.
    batch = derive(derive(task.seed, task.reuses), task.position << 31 ^ task.checksum)
    keys: list[int] = derive(batch, np.arange(count)).tolist()
    return keys


def _seed_as_worker(seed: int, number: int) -> None:
    """Give the global generators the states that they have in torch's worker of that number."""
    random.seed(seed + number)
    torch.default_generator.manual_seed(seed + number)
    np.random.seed(np.random.SeedSequence([number, seed % 2**32, seed >> 32, 0]).generate_state(4))
