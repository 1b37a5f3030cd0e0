"""What a DataLoader calls for each batch, in a worker or in the consumer's thread."""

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
_QUICK_SECONDS = 0.0005  # For a sample. Seeding costs a slower one too little to be worth avoiding.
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
    edition: int = 0
    """A new number asks for a copy of the data set that is as it was sent. With 0, any will do."""


@dataclass(slots=True)
class Answer:
    """A batch, or why there is none. The engine does not look into it, and so converts nothing."""

    batch: Any = None
    failure: Failure | None = None
    culprit: int | str | None = None
    """The index that failed, or words for one that is no integer. None if no sample is to blame."""
    ended: bool = False
    """The stream has no more."""
    marks: tuple[int, ...] = ()
    """Checksums of the stream's batches 1, 2, 4, 8 and so on, which tell whether it repeats itself."""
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
    """Answers tasks from one data set. Workers get it again whenever it has changed."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    workers: int
    worker_init_fn: Callable[[int], None] | None
    edition: int
    """A new number makes each worker take a fresh copy of the data set."""

    stage = ""

    def __post_init__(self) -> None:
        self._info: Any = None
        self._broken: Failure | None = None

    def __call__(self, task: Task) -> Answer:
        started, cpu_before = time.perf_counter(), time.thread_time()
        answer = self._answer(task)
        answer.read_seconds = time.perf_counter() - started - answer.collate_seconds
        answer.cpu_seconds = time.thread_time() - cpu_before
        return answer

    def is_like(self, other: Any) -> bool:
        if type(other) is not type(self):
            return False
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)

    def _answer(self, task: Task) -> Answer:
        raise NotImplementedError

    def _become_worker(self, number: int, seed: int) -> bool:
        """Make `get_worker_info` answer. True if this copy was new, and so met `worker_init_fn`."""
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
            self._broken = Failure(error, "worker_init_fn")
        return True

    def _collated(self, samples: Any, count: int, culprit: Callable[[], int | str]) -> Answer:
        started, info = time.perf_counter(), worker._worker_info
        if self.collate is default_collate:
            # In a worker it would make a shared segment for each tensor. The engine has its own way back.
            worker._worker_info = None
        try:
            answer = Answer(self.collate(samples), samples=count)
        except Exception as error:
            answer = Answer(failure=Failure(error, COLLATE), culprit=culprit())
        finally:
            worker._worker_info = info
        answer.collate_seconds = time.perf_counter() - started
        return answer


@dataclass(eq=False, repr=False)
class MapReader(Reader):
    """Reads each sample with a seed of its own, so that it does not matter which worker does."""

    stage = "__getitem__"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._seeder = Seeder((self.dataset, self.collate))
        self._first, self._quick, self._draws = True, False, False
        self._as_sent: Dependencies | None = None
        self._checked, self._stale = 0, False

    def _is_stale(self, edition: int) -> bool:
        """torch forks new workers for each epoch, so a data set may change its samples in place."""
        if edition != self._checked:
            self._checked = edition
            if self._as_sent is None:
                self._as_sent = Dependencies(self.dataset, self.collate, watch=True)
            else:
                self._stale = self._stale or self._as_sent.changed()
        return self._stale

    def _answer(self, task: Task) -> Answer:
        if self.workers:
            if self._is_stale(task.edition):
                return Answer(stale=True)
            if self._info is None:
                _seed_as_worker(task.seed, worker_number() or 0)
            if self._become_worker(worker_number() or 0, task.seed):
                self._seeder = Seeder((self.dataset, self.collate))  # It may hold new generators now.
        if self._broken is not None:
            return Answer(failure=self._broken)
        quick = self._quick and not self._draws
        answer: Answer = self._seeder.run(partial(self._read, task, quick), quick=quick, repeatable=True)
        return answer

    def _read(self, task: Task, tried_unseeded: bool, seeded: bool) -> Answer:
        self._draws |= tried_unseeded and seeded
        dataset, started = self.dataset, time.perf_counter()
        together = self.batched and _reads_together(dataset)
        indices = task.indices if self.batched and not together else [task.indices]
        read = dataset.__getitems__ if together else partial(operator.getitem, dataset)
        samples: list[Any] = []
        keys = _keys(task, len(indices) + 1) if seeded else []
        try:
            if tried_unseeded and seeded and not self._repeats(keys[0], read, index := indices[0]):
                return Answer(failure=Failure(Error(_NOT_REPEATED), self.stage))
            if seeded or together:
                for index in indices:
                    samples.append(self._seeded(keys[len(samples)], read, index) if seeded else read(index))
            else:
                for index in indices:
                    samples.append(dataset[index])
        except Exception as error:
            culprit = named(index, self.batched and together)
            return Answer(failure=Failure(error, self.stage), culprit=culprit)
        self._quick = time.perf_counter() - started < _QUICK_SECONDS * len(indices)
        collate = partial(
            self._collated,
            count=len(task.indices) if self.batched else 1,
            culprit=partial(named, task.indices, self.batched),
        )
        whole = samples if self.batched and not together else samples[0]
        answer: Answer = self._seeded(keys[-1], collate, whole) if seeded else collate(whole)
        self._first = False
        return answer

    def _repeats(self, key: int, read: Callable[[Any], Any], index: Any) -> bool:
        """Reading a batch again loses its samples if the data set moves on with each call."""
        return checksum(self._seeded(key, read, index)) == checksum(self._seeded(key, read, index))

    def _seeded(self, key: int, call: Callable[[Any], Any], argument: Any) -> Any:
        self._seeder.seed(key)
        if not self._first or self._draws:
            return call(argument)
        # The first batch shows whether the code draws. Finding that out later costs a second reading.
        before = self._seeder.saved()
        result = call(argument)
        self._draws = before.have_moved()
        return result


@dataclass(eq=False, repr=False)
class StreamReader(Reader):
    """One replica of an IterableDataset. Asked for any batch but its next, it reads up to there afresh."""

    number: int = 0
    batch_size: int = 1
    drop_last: bool = False

    stage = "__iter__"

    def __post_init__(self) -> None:
        super().__post_init__()
        # Replicas often shuffle alike and then each take a share, so their own generators are left alone.
        self._globals = Seeder(None)
        self._next: Task | None = None
        self._drew = False

    def _answer(self, task: Task) -> Answer:
        with self._globals.saved():
            if task == self._next:
                self._generators.restore()
                answer = self._read()
            else:
                self._start(task)
                for _ in range(task.position + 1):
                    answer = self._read()
            self._generators: Any = self._globals.saved()
            answer.drew = self._drew = self._drew or self._as_seeded.have_moved()
        self._next = Task(task.seed, task.reuses, task.position + 1)
        return answer

    def _start(self, task: Task) -> None:
        self._samples: Iterator[Any] | None = None  # Its clean-up may draw, so that comes before the seeding.
        self._count, self._batches, self._ended = 0, 0, False
        self._marks: tuple[int, ...] = ()
        _seed_as_worker(task.seed, self.number)
        if self.workers:
            self._become_worker(self.number, task.seed)
        if task.reuses:  # Last, so that it does not matter whether this copy has just met `worker_init_fn`.
            _seed_as_worker(derive(task.seed, task.reuses).item() >> 1, self.number)
        self._as_seeded, self._drew = self._globals.saved(), False

    def _read(self) -> Answer:
        if self._broken is not None:
            return Answer(failure=self._broken)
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
            return Answer(failure=Failure(error, self.stage), culprit=max(self._count - 1, 0))
        if not samples or (self.drop_last and len(samples) < self.batch_size):
            return Answer(ended=True)
        answer = self._collated(
            samples if self.batched else samples[0],
            len(samples),
            lambda: named(list(range(first, first + len(samples))), True),
        )
        self._batches += 1
        if self._batches.bit_count() == 1:  # A checksum of every batch would slow a quick stream.
            self._marks += (checksum(answer.batch),)
        answer.marks = self._marks
        return answer


def pinned(device: int, answer: Answer) -> Answer:
    with torch.cuda.device(device):  # Or a new thread would make a context on the first GPU.
        answer.batch = pin_memory.pin_memory(answer.batch)
    return answer


def checksum(value: Any, start: int = 0) -> int:
    """Alike in every process. An object of another class counts only by its type and its arrays."""
    if type(value) in (list, tuple):
        try:
            return zlib.crc32(struct.pack(f"<{len(value)}q", *value), start)
        except (struct.error, TypeError):  # They are not all integers.
            return reduce(lambda so_far, part: checksum(part, so_far), value, start)
    if isinstance(value, Mapping):
        return checksum(sorted(value.items(), key=lambda item: checksum(item[0])), start)
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such array.
            value = value.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), start)
    if isinstance(value, str | bytes | Number | range | slice):
        return zlib.crc32(ascii(value).encode(), start)
    held = () if isinstance(value, torch.Tensor) else getattr(value, "__dict__", {}).values()
    arrays = [each for each in held if isinstance(each, torch.Tensor | np.ndarray)]
    return checksum([type(value).__name__, *arrays], start)


def named(index: Any, several: bool) -> int | str:
    """What `SampleError.key` is for an index, or for a batch of them."""
    if several:
        return f"the batch of samples {[_plain(each) for each in index]}"
    return index if type(index := _plain(index)) is int else f"sample {index!r:.200}"


def sample_error(failure: Failure, key: int | str, whose: str = "") -> SampleError:
    """It is also of the original's type where that can be, so a handler written for torch still works."""
    cause, where = failure.error, key if isinstance(key, str) else f"sample {key}"
    message = f"{where}{whose}: {failure.stage} failed: {describe(cause)}"
    error = SampleError(message, key, failure.stage)
    if not isinstance(cause, StopIteration | StopAsyncIteration):  # It would pass for the epoch's end.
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
    # The indices count too, since ranks that were seeded alike have the same seed and position.
    batch = derive(derive(task.seed, task.reuses), task.position << 31 ^ task.checksum)
    keys: list[int] = derive(batch, np.arange(count)).tolist()
    return keys


def _seed_as_worker(seed: int, number: int) -> None:
    """The global generators get the states that they have in torch's worker of that number."""
    random.seed(seed + number)
    torch.default_generator.manual_seed(seed + number)
    np.random.seed(np.random.SeedSequence([number, seed % 2**32, seed >> 32, 0]).generate_state(4))
