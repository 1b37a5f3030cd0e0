"""One epoch of a DataLoader: which batches are asked for, of whom, and when."""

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
    Answer,
    MapReader,
    Reader,
    StreamReader,
    Task,
    checksum,
    pinned,
)
from headrace.dataloader.state import Order
from headrace.formats.errors import Error
from headrace.loader import Loader
from headrace.pipeline import Pipeline
from headrace.runtime.waiting import call_soon, wake

_FAR = 256  # Batches for each worker, so that the engine can put many quick ones in a chunk.
_TURNS = 3  # Of the loop, until the engine has made a chunk of what a stream gave it.


class Lane:
    """The tasks that one reader has yet to answer. Only the consumer adds and removes them."""

    def __init__(self, reader: Reader, *, singly: bool = True) -> None:
        """With few tasks under way they go `singly`, or one worker could get them all."""
        self.reader, self._singly = reader, singly
        self.tasks: dict[int, Task] = {}
        self.first = 0
        self.marks: tuple[int, ...] = ()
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
        """It never ends. The consumer knows when the epoch has, and just stops reading."""
        for position in itertools.count(self.first):
            while position not in self.tasks:
                self._waiters.append(waiter := asyncio.get_running_loop().create_future())
                if position not in self.tasks:  # It may have been added just before the waiter.
                    await waiter
            yield self.tasks[position]
            for _ in range(_TURNS if self._singly else 0):
                await asyncio.sleep(0)


class _Tasks:
    """The engine's source, which outlasts the lanes."""

    stream: Callable[[], AsyncIterator[Task]]

    def __aiter__(self) -> AsyncIterator[Task]:
        return self.stream()


class _Dataset:
    """The engine's function, which outlasts the readers."""

    reader: Any = None
    seeds_itself = True

    def __call__(self, task: Task) -> Answer:
        answer: Answer = self.reader(task)
        return answer


async def _greeting(answers: AsyncIterator[Answer]) -> AsyncIterator[Answer | None]:
    yield None
    async for answer in answers:
        yield answer


class Crew:
    """A Loader, whose workers stay warm and serve one lane at a time."""

    def __init__(self, workers: int, ready: int, timeout: float, device: int | None, greets: bool) -> None:
        """If it `greets`, its first answer is None, and comes as soon as the work has been started."""
        self.terms = workers, ready, timeout, device, greets
        self._tasks, self._dataset = _Tasks(), _Dataset()
        pipe: Pipeline[Any] = Pipeline(self._tasks).shard(0, 1).map(self._dataset)
        if device is not None:
            pipe = pipe.map(partial(pinned, device), on="thread", concurrency=1)
        pipe = pipe.stage(_greeting) if greets else pipe
        self.loader = Loader(pipe.prefetch(ready), workers=workers, timeout=timeout or None)
        self.answers: Any = None
        self.lane: Lane | None = None
        self.user: Callable[[], Any] = lambda: None
        """A weak reference to the iterator that it last served."""

    def serve(self, lane: Lane) -> None:
        if not lane.reader.is_like(self._dataset.reader):  # Any other object would be sent again.
            self._dataset.reader = lane.reader
        self.lane, self._tasks.stream, self.answers = lane, lane.stream, iter(self.loader)


class Epoch:
    """Its `place` is enough to make it again."""

    lanes: list[Lane]

    def __init__(self, loader: Any, order: Order, number: int) -> None:
        self._order, self.number, self._fits = order, number, fits(loader, order)
        self._near = (loader.prefetch_factor or 2) * loader.num_workers
        self.seed = self.reuses = self.delivered = self._drawn = 0
        self.ended = False
        self.paused = False
        """The last that its consumer got was a batch, and no error."""
        self._opened = self._started = order.snapshot()

    def begin(self, loader: Any, kept_seed: int | None) -> None:
        """Draw from the generators what torch's `iter` would, in the same order."""
        if kept_seed is None:
            self.seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        else:
            self.seed, self.reuses = kept_seed, self.number

    def resume(self, place: Mapping[str, Any], *, own: bool) -> None:
        """Only this rank's `own` checksums can match."""
        self.seed, self.reuses, self.delivered = place["seed"], place["reuses"], place["delivered"]
        self._opened, self._started = place["opened"], place["started"]

    def place(self) -> dict[str, Any]:
        return {
            "fits": self._fits,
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

    def turn(self) -> Lane | None:
        """The lane whose answer comes next, or None at the end."""
        raise NotImplementedError

    def take(self, lane: Lane, answer: Answer) -> bool:
        """Count the answer to the lane's first task. True if it is for the consumer."""
        lane.pop()
        self.delivered += 1
        return True


class MapEpoch(Epoch):
    """The consumer's thread reads the sampler, so that it draws from the global generators at fixed times."""

    def __init__(self, loader: Any, order: Order, number: int, edition: int) -> None:
        super().__init__(loader, order, number)
        self._sampler, self._batched = loader._index_sampler, loader._auto_collation
        self._indices: Iterator[Any] | None = None
        self._checksum = 0
        self._far = _FAR * loader.num_workers if order.draws_at_once else 0
        # Its last batch waits for its turn, since a sampler that runs out may draw once more.
        self._most = len(self._sampler) - 1 if self._far else 0
        init = loader.worker_init_fn
        # `worker_init_fn` needs a fresh copy every time. Otherwise the workers say when they need one.
        self._edition = 0 if init or loader.persistent_workers else edition
        reader = MapReader(
            loader.dataset, loader.collate_fn, self._batched, loader.num_workers, init, edition if init else 0
        )
        self.lanes = [Lane(reader, singly=not self._far)]

    def begin(self, loader: Any, kept_seed: int | None) -> None:
        self._indices = iter(self._sampler)
        super().begin(loader, kept_seed)
        if loader.num_workers and kept_seed is None:  # New workers make torch ask for a second iterator.
            self._opened, self._indices = self._order.snapshot(), iter(self._sampler)
        self._draw(self._near)

    def resume(self, place: Mapping[str, Any], *, own: bool) -> None:
        super().resume(place, own=own)
        order, self.lanes[0].first = self._order, self.delivered
        current = order.generator_states()
        try:
            order.restore(self._opened)
            self._indices = iter(self._sampler)
            if place["drawn"]:
                order.restore(self._started)
                self._draw(place["drawn"])
            borrows = not self._opened["generators"] and order.generator_states() != current
        finally:
            order.set_generators(current)
        if borrows:
            raise _from_another_rank("sampler")
        if own and [self._checksum] != place["checksums"]:
            raise ValueError(
                "the state does not fit: the sampler does not repeat the indices that it gave. If it is the "
                "same sampler, give it a generator of its own as an attribute, or state_dict and "
                "load_state_dict"
            )

    def _checksums(self) -> list[Any]:
        return [self._checksum]

    def _draw(self, count: int) -> None:
        """Until the sampler has been asked `count` times."""
        while self._indices is not None and self._drawn < count:
            if not self._drawn:  # With no workers, that is some time after `iter`.
                self._started = self._order.snapshot()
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
            mark = checksum(indices)
            self._checksum = checksum([mark], self._checksum)
            if position >= self.delivered:
                self.lanes[0].add(Task(self.seed, self.reuses, position, indices, mark, self._edition))

    def turn(self) -> Lane | None:
        self._draw(max(self.delivered + 1 + self._near, min(self.delivered + self._far, self._most)))
        return self.lanes[0] if self.lanes[0].tasks else None

    def take(self, lane: Lane, answer: Answer) -> bool:
        if answer.stale:
            lane.reader = replace(lane.reader, edition=lane.reader.edition + 1)
        return not answer.stale and super().take(lane, answer)


class StreamEpoch(Epoch):
    """Each replica of the data set makes its own batches, and they take turns."""

    def __init__(self, loader: Any, order: Order, number: int, edition: int) -> None:
        super().__init__(loader, order, number)
        shared = loader.dataset, loader.collate_fn, loader._auto_collation, loader.num_workers
        self.lanes = [
            Lane(
                StreamReader(
                    *shared, loader.worker_init_fn, edition, replica, loader.batch_size or 1, loader.drop_last
                )
            )
            for replica in range(loader.num_workers or 1)
        ]
        self._turns, self._ahead = deque(self.lanes), self._near // len(self.lanes)
        self._to_skip, self._own = 0, True
        self._unrestored: dict[str, Any] | None = None
        """The states of this rank's generators, if it resumes from a rank that was seeded apart."""

    def resume(self, place: Mapping[str, Any], *, own: bool) -> None:
        super().resume(place, own=own)
        self._to_skip, self._own = self.delivered, own
        for lane, marks in zip(self.lanes, place["checksums"] if own else (), strict=False):
            lane.marks = tuple(marks)
        generators = {
            path: state for path, state in self._started["generators"].items() if path.startswith("dataset")
        }
        self._order.restore(self._started | {"generators": generators})
        self._unrestored = None if self._started["generators"] else self._order.generator_states()

    def _checksums(self) -> list[Any]:
        return [list(lane.marks) for lane in self.lanes]

    def turn(self) -> Lane | None:
        if not self._drawn:  # The data set may have been changed since `iter`.
            self._drawn, self._started = 1, self._order.snapshot()
            for lane in self._turns:
                self._ask(lane, self._ahead)
        if not self._turns:
            if self._to_skip and self._own:
                raise ValueError("the state does not fit: the data set ended before the saved position")
            return None
        self._ask(self._turns[0], self._ahead + 1)
        return self._turns[0]

    def _ask(self, lane: Lane, count: int) -> None:
        while len(lane.tasks) < count:
            lane.add(Task(self.seed, self.reuses, lane.end))

    def take(self, lane: Lane, answer: Answer) -> bool:
        if any(map(operator.ne, lane.marks, answer.marks)):
            kind = ValueError if self._to_skip else Error
            raise kind(
                "the IterableDataset was read again to find its place, after a resume or a lost worker, and "
                "gave another batch. If it is the same data set, make its order depend only on its "
                "attributes, its epoch and the global generators"
            )
        borrows = self._to_skip and self._unrestored is not None
        if borrows and (answer.drew or self._order.generator_states() != self._unrestored):
            raise _from_another_rank("IterableDataset")
        lane.pop()
        lane.marks = max(lane.marks, answer.marks, key=len)
        if answer.ended:
            self._turns.popleft()
            return answer.failure is not None
        self._turns.rotate(-1)
        if self._to_skip:
            self._to_skip -= 1
            return False
        self.delivered += 1
        return True


def _from_another_rank(drawer: str) -> ValueError:
    return ValueError(
        "the state does not fit: it is from another rank, whose generators were seeded differently, "
        f"and the {drawer} draws from them. Load each rank's own state, or seed all ranks alike"
    )


def fits(loader: Any, order: Order) -> dict[str, Any]:
    """What must be the same wherever a position in an epoch is loaded."""
    if order.streams:
        names = ("batch_size", "drop_last", "num_workers")
        return {name: getattr(loader, name) for name in names} | {"samples": _length(loader.dataset)}
    return {"samples": _length(loader.dataset), **order.settings()}


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
