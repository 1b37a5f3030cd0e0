"""One epoch of a DataLoader: which batches are requested, from which workers, and when."""

import asyncio
import itertools
import operator
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from headrace.dataloader.readers import (
    MapReader,
    Reader,
    Result,
    StreamReader,
    Task,
    checksum,
    pinned,
)
from headrace.dataloader.state import Sampling
from headrace.formats.errors import Error
from headrace.loader import Loader
from headrace.pipeline import Pipeline
from headrace.runtime.waiting import call_soon, wake

_LOOKAHEAD_BATCHES = 256  # For each worker, so that the engine can put many quick batches in a chunk.
_LOOP_ITERATIONS = 3  # The event loop takes this many to make a chunk of what a stream has yielded.


class TaskQueue:
    """The tasks that one reader has not finished. Only the consumer's thread adds and removes them."""

    def __init__(self, reader: Reader, *, one_per_chunk: bool = True) -> None:
        """Use `one_per_chunk` when few tasks are queued, or one worker could get them all."""
        self.reader, self._one_per_chunk = reader, one_per_chunk
        self.tasks: dict[int, Task] = {}
        self.first = 0
        self.checksums: tuple[int, ...] = ()
        self._waiters: deque[asyncio.Future[None]] = deque()

    @property
    def end(self) -> int:
        return self.first + len(self.tasks)

    def add(self, task: Task) -> None:
        self.tasks[task.position] = task
        while self._waiters:
            waiter = self._waiters.popleft()
            call_soon(waiter.get_loop(), wake, waiter)

    def pop(self) -> Task:
        self.first += 1
        return self.tasks.pop(self.first - 1)

    async def stream(self) -> AsyncIterator[Task]:
        """The tasks, as they are added. It never ends: the consumer stops reading when the epoch does."""
        for position in itertools.count(self.first):
            while position not in self.tasks:
                self._waiters.append(waiter := asyncio.get_running_loop().create_future())
                if position not in self.tasks:  # The task may have been added just before the waiter was.
                    await waiter
            yield self.tasks[position]
            for _ in range(_LOOP_ITERATIONS if self._one_per_chunk else 0):
                await asyncio.sleep(0)


class _TaskSource:
    """The pipeline's source. It is one object in all epochs, so that the Loader keeps its workers."""

    stream: Callable[[], AsyncIterator[Task]]

    def __aiter__(self) -> AsyncIterator[Task]:
        return self.stream()


class _ReadBatch:
    """The pipeline's function, which calls the current reader. It too is one object in all epochs."""

    reader: Any = None
    seeds_itself = True

    def __call__(self, task: Task) -> Result:
        result: Result = self.reader(task)
        return result


async def _with_start_signal(results: AsyncIterator[Result]) -> AsyncIterator[Result | None]:
    yield None
    async for result in results:
        yield result


class WorkerGroup:
    """A Loader, whose workers stay warm and serve one queue at a time."""

    def __init__(
        self, workers: int, ready: int, timeout: float, device: int | None, signals_start: bool
    ) -> None:
        """With `signals_start`, the first result is None, and comes as soon as the work has started."""
        self.settings = workers, ready, timeout, device, signals_start
        self._tasks, self._read_batch = _TaskSource(), _ReadBatch()
        pipe: Pipeline[Any] = Pipeline(self._tasks).shard(0, 1).map(self._read_batch)
        if device is not None:
            pipe = pipe.map(partial(pinned, device), on="thread", concurrency=1)
        pipe = pipe.stage(_with_start_signal) if signals_start else pipe
        self.loader = Loader(pipe.prefetch(ready), workers=workers, timeout=timeout or None)
        self.results: Any = None
        self.replaced_workers = 0
        """How many the DataLoader has counted."""
        self.queue: TaskQueue | None = None
        self.last_iterator: Callable[[], Any] = lambda: None
        """A weak reference to the iterator that these workers last served."""

    def serve(self, queue: TaskQueue) -> None:
        # Keep the old reader if it is equal, since a new object would be sent to the workers again.
        if not queue.reader.is_like(self._read_batch.reader):
            self._read_batch.reader = queue.reader
        self.queue, self._tasks.stream, self.results = queue, queue.stream, iter(self.loader)


class Epoch:
    """One pass over the data set. `place` returns all that `resume` needs to rebuild it."""

    queues: list[TaskQueue]

    def __init__(self, loader: Any, sampling: Sampling, number: int) -> None:
        self._sampling, self.number, self._settings = sampling, number, required_settings(loader, sampling)
        self._prefetch = (loader.prefetch_factor or 2) * loader.num_workers
        self.seed = self.reuses = self.delivered = self._drawn = 0
        self.ended = False
        self.paused = False
        """The consumer last got a batch, not an error, so its loop may still go on."""
        self._opened = self._started = sampling.snapshot()

    def begin(self, loader: Any, kept_seed: int | None) -> None:
        """Draw from the generators what torch's `iter` would, in the same order."""
        if kept_seed is None:
            self.seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        else:
            self.seed, self.reuses = kept_seed, self.number

    def resume(self, place: Mapping[str, Any], *, same_rank: bool) -> None:
        """Go on from a state's `place`. Its checksums can match only if it is from the same rank."""
        self.seed, self.reuses, self.delivered = place["seed"], place["reuses"], place["delivered"]
        self._opened, self._started = place["opened"], place["started"]

    def place(self) -> dict[str, Any]:
        return {
            "fits": self._settings,
            "seed": self.seed,
            "reuses": self.reuses,
            "delivered": self.delivered,
            "drawn": self._drawn,
            "checksums": self._checksums(),
            "opened": self._opened,
            "started": self._started,
        }

    def _checksums(self) -> list[Any]:
        raise NotImplementedError

    def next_queue(self) -> TaskQueue | None:
        """The queue whose result comes next, or None at the end of the epoch."""
        raise NotImplementedError

    def accept(self, queue: TaskQueue, result: Result) -> bool:
        """Count the result of the queue's first task. Return whether the consumer should get it."""
        queue.pop()
        self.delivered += 1
        return True


class MapEpoch(Epoch):
    """An epoch of a map-style data set.

    The consumer's thread reads the sampler, so the sampler draws from the global generators at fixed times.
    """

    def __init__(self, loader: Any, sampling: Sampling, number: int, generation: int) -> None:
        super().__init__(loader, sampling, number)
        self._sampler, self._batched = loader._index_sampler, loader._auto_collation
        self._indices: Iterator[Any] | None = None
        self._checksum = 0
        self._lookahead = _LOOKAHEAD_BATCHES * loader.num_workers if sampling.can_read_ahead else 0
        # The last batch is not read early, since a sampler may draw once more as it runs out.
        self._lookahead_end = len(self._sampler) - 1 if self._lookahead else 0
        init = loader.worker_init_fn
        # `worker_init_fn` needs a fresh data set in each epoch. Without it, workers report a stale one.
        self._generation = 0 if init or loader.persistent_workers else generation
        reader = MapReader(
            loader.dataset,
            loader.collate_fn,
            self._batched,
            loader.num_workers,
            init,
            generation if init else 0,
        )
        self.queues = [TaskQueue(reader, one_per_chunk=not self._lookahead)]

    def begin(self, loader: Any, kept_seed: int | None) -> None:
        self._indices = iter(self._sampler)
        super().begin(loader, kept_seed)
        if loader.num_workers and kept_seed is None:  # With new workers, torch calls `iter` a second time.
            self._opened, self._indices = self._sampling.snapshot(), iter(self._sampler)
        self._draw(self._prefetch)

    def resume(self, place: Mapping[str, Any], *, same_rank: bool) -> None:
        super().resume(place, same_rank=same_rank)
        sampling, self.queues[0].first = self._sampling, self.delivered
        current = sampling.generator_states()
        try:
            sampling.restore(self._opened)
            self._indices = iter(self._sampler)
            if place["drawn"]:
                sampling.restore(self._started)
                self._draw(place["drawn"])
            needs_generators = not self._opened["generators"] and sampling.generator_states() != current
        finally:
            sampling.set_generators(current)
        if needs_generators:
            raise _from_another_rank("sampler")
        if same_rank and [self._checksum] != place["checksums"]:
            raise ValueError(
                "the state does not fit: the sampler does not repeat the indices that it gave. If it is the "
                "same sampler, give it a generator of its own as an attribute, or state_dict and "
                "load_state_dict"
            )

    def _checksums(self) -> list[Any]:
        return [self._checksum]

    def _draw(self, count: int) -> None:
        """Read the sampler until it has been asked `count` times in all, and queue a task for each batch."""
        while self._indices is not None and self._drawn < count:
            if not self._drawn:  # With no workers, the first draw comes some time after `iter`.
                self._started = self._sampling.snapshot()
            position, self._drawn = self._drawn, self._drawn + 1
            try:
                indices = next(self._indices)
            except StopIteration:
                self._indices = None
                return
            except BaseException:
                self._drawn = position
                raise
            if self._batched and (type(indices) is list or isinstance(indices, Iterator)):
                indices = list(indices)  # The sampler may fill the same list again.
            of_batch = checksum(indices)
            self._checksum = checksum([of_batch], self._checksum)
            if position >= self.delivered:
                self.queues[0].add(
                    Task(self.seed, self.reuses, position, indices, of_batch, self._generation)
                )

    def next_queue(self) -> TaskQueue | None:
        self._draw(
            max(
                self.delivered + 1 + self._prefetch,
                min(self.delivered + self._lookahead, self._lookahead_end),
            )
        )
        return self.queues[0] if self.queues[0].tasks else None

    def accept(self, queue: TaskQueue, result: Result) -> bool:
        if result.stale:
            queue.reader = replace(queue.reader, generation=queue.reader.generation + 1)
        return not result.stale and super().accept(queue, result)


class StreamEpoch(Epoch):
    """An epoch of an IterableDataset. Each worker reads a replica, and their batches alternate."""

    def __init__(self, loader: Any, sampling: Sampling, number: int, generation: int) -> None:
        super().__init__(loader, sampling, number)
        shared = loader.dataset, loader.collate_fn, loader._auto_collation, loader.num_workers
        self.queues = [
            TaskQueue(
                StreamReader(
                    *shared,
                    loader.worker_init_fn,
                    generation,
                    replica,
                    loader.batch_size or 1,
                    loader.drop_last,
                )
            )
            for replica in range(loader.num_workers or 1)
        ]
        self._rotation, self._ahead = deque(self.queues), self._prefetch // len(self.queues)
        self._to_skip, self._same_rank = 0, True
        self._unrestored: dict[str, Any] | None = None
        """The states of this rank's generators, if the state is from a rank with other seeds."""

    def resume(self, place: Mapping[str, Any], *, same_rank: bool) -> None:
        super().resume(place, same_rank=same_rank)
        self._to_skip, self._same_rank = self.delivered, same_rank
        for queue, checksums in zip(self.queues, place["checksums"] if same_rank else (), strict=False):
            queue.checksums = tuple(checksums)
        generators = {
            path: state for path, state in self._started["generators"].items() if path.startswith("dataset")
        }
        self._sampling.restore(self._started | {"generators": generators})
        self._unrestored = None if self._started["generators"] else self._sampling.generator_states()

    def _checksums(self) -> list[Any]:
        return [list(queue.checksums) for queue in self.queues]

    def next_queue(self) -> TaskQueue | None:
        if not self._drawn:  # The data set may have been changed since `iter`.
            self._drawn, self._started = 1, self._sampling.snapshot()
            for queue in self._rotation:
                self._ask(queue, self._ahead)
        if not self._rotation:
            if self._to_skip and self._same_rank:
                raise ValueError("the state does not fit: the data set ended before the saved position")
            return None
        self._ask(self._rotation[0], self._ahead + 1)
        return self._rotation[0]

    def _ask(self, queue: TaskQueue, count: int) -> None:
        while len(queue.tasks) < count:
            queue.add(Task(self.seed, self.reuses, queue.end))

    def accept(self, queue: TaskQueue, result: Result) -> bool:
        if any(map(operator.ne, queue.checksums, result.checksums)):
            kind = ValueError if self._to_skip else Error
            raise kind(
                "the IterableDataset was read again to find its place, after a resume or a lost worker, and "
                "gave another batch. If it is the same data set, make its order depend only on its "
                "attributes, its epoch and the global generators"
            )
        needs_generators = self._to_skip and self._unrestored is not None
        if needs_generators and (result.drew or self._sampling.generator_states() != self._unrestored):
            raise _from_another_rank("IterableDataset")
        queue.pop()
        queue.checksums = max(queue.checksums, result.checksums, key=len)
        if result.ended:
            self._rotation.popleft()
            return result.failure is not None
        self._rotation.rotate(-1)
        if self._to_skip:
            self._to_skip -= 1
            return False
        self.delivered += 1
        return True


def _from_another_rank(what: str) -> ValueError:
    return ValueError(
        "the state does not fit: it is from another rank, whose generators were seeded differently, "
        f"and the {what} draws from them. Load each rank's own state, or seed all ranks alike"
    )


def required_settings(loader: Any, sampling: Sampling) -> dict[str, Any]:
    """The settings that a loader must have to resume from a position within an epoch."""
    if sampling.streams:
        names = ("batch_size", "drop_last", "num_workers")
        return {name: getattr(loader, name) for name in names} | {"samples": _length(loader.dataset)}
    return {"samples": _length(loader.dataset), **sampling.settings()}


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
