"""torch's DataLoader, on the engine."""

import asyncio
import copy
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import cached_property
from typing import Any, Self, TypeVar

import torch

from headrace import fit_loop
from headrace.dataloader.epochs import Crew, Epoch, Lane, MapEpoch, StreamEpoch, fits
from headrace.dataloader.readers import COLLATE, Answer, StreamReader, named, pinned, sample_error
from headrace.dataloader.state import VERSION, Order, checked
from headrace.formats.errors import Error, SampleError
from headrace.loader import CopiedIterator
from headrace.runtime.failure import Failure, raisable
from headrace.runtime.stats import DATALOADER, DATALOADER_INLINE, Meter, Stats, Work, summarise
from headrace.workers.launchers import usable_cpus

T = TypeVar("T", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T]):  # type: ignore[misc]
    """torch's DataLoader, with its arguments, its order and its batches.

    Its workers are supervised and stay until `close`, each sample has a seed of its own, and it resumes
    exactly. `with`, `async with` and `async for` work too.
    """

    # It has no `__init__`, so its signature is always that of the torch in use. Frameworks read it.

    @cached_property
    def _history(self) -> "_History":
        return _History(self)

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if fit_loop.reenters(self) else _Iterator(self)

    def _get_iterator(self) -> Iterator[Any]:
        """Subclasses that keep one iterator call this of torch's to start again."""
        return _Iterator(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return _Iterator(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, and what decides later epochs, as a dict for JSON."""
        history = self._history
        order, epoch = history.order, history.latest
        number, place, now = history.next_epoch, None, order.snapshot()
        if history.restored is not None:
            number, place = history.restored["epoch"], history.restored["place"]
        elif epoch is not None and not epoch.ended:
            number, place = epoch.number, epoch.place() | {"next_epoch": history.next_epoch}
        if history.restored is None and (progress := fit_loop.progress()) is not None:
            if progress.next_epoch is not None:
                number, place = history.next_epoch, None
                now["counters"] |= dict.fromkeys(order.epochs(), progress.next_epoch)
            elif place is not None:
                place["delivered"] = max(min(place["delivered"] - progress.unused, progress.trained), 0)
        seeds = {"seed": history.seed, "rank": order.rank, "origin": order.origin}
        return {"version": VERSION, "epoch": number, **seeds, "now": now, "place": copy.deepcopy(place)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next batch the one that followed when `state` was saved.

        The generators that the loader draws from are put back too, since they decide the later epochs.
        """
        history, state = self._history, checked(state)
        order, place = history.order, state["place"]
        if place is not None:
            ours, theirs = fits(self, order), place["fits"]
            for name in {**ours, **theirs}:
                if ours.get(name) != theirs.get(name):
                    raise ValueError(
                        f"the state does not fit: it was saved with {name} {theirs.get(name)!r}, "
                        f"not {ours.get(name)!r}"
                    )
        if state["rank"] != order.rank and state["origin"] != order.origin:
            # The ranks were seeded apart on purpose, and one rank's generators would undo that.
            for snapshot in [state["now"], *([place["opened"], place["started"]] if place else [])]:
                snapshot["generators"] = {}
        history.restore(state)

    def stats(self) -> Stats:
        """The samples and times of reading and collating over the epochs so far, and the bottleneck."""
        history = self._history
        return summarise([history.meter], history.waiting, history.working, usable_cpus())

    def close(self) -> None:
        """Stop the workers, for good. Batches that were delivered stay valid, and so does `state_dict`."""
        for crew in self._history.close():
            crew.loader.close()

    async def aclose(self) -> None:
        """`close`, without blocking the loop."""
        for crew in self._history.close():
            await crew.loader.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own, and its next loop is the one that ours would be."""
        state = dict(vars(self))
        if "_history" in state:
            state["_history"] = copy.copy(state["_history"])
        return state


class _History:
    """What a DataLoader keeps from one loop to the next. Dropping it stops the workers."""

    def __init__(self, loader: Any) -> None:
        if isinstance(loader.dataset, torch.utils.data.IterDataPipe | torch.utils.data.MapDataPipe):
            raise ValueError("hr.DataLoader does not shard or seed DataPipes. Use torch's for them")
        self.order = Order(loader)
        self.next_epoch = self.editions = 0
        self.seed: int | None = None
        self.restored: dict[str, Any] | None = None
        """A state that no loop has taken up yet."""
        self.from_lightning: tuple[int, dict[str, Any]] | None = None
        """The step at which Lightning loaded a state, and that state."""
        self.closed = False
        stage = "__iter__" if self.order.streams else "__getitem__"
        self.meter = Meter([Work(stage, True), Work(COLLATE, True)])
        self.waiting = self.working = 0.0
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None, "crews": None, "all_crews": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.latest: Epoch | None = None
        """The epoch that a state describes."""
        self.crews: dict[int, Crew] = {}
        self.all_crews: weakref.WeakSet[Crew] = weakref.WeakSet()

    def restore(self, state: dict[str, Any]) -> None:
        place = state["place"]
        self.order.restore(state["now"])
        self.restored, self.seed = state, state["seed"]
        self.next_epoch = state["epoch"] if place is None else place["next_epoch"]
        self.from_lightning = None if (steps := fit_loop.steps()) is None else (steps, state)

    def open(self, loader: Any) -> Epoch | None:
        """What `iter` does. With None, a restored loop starts at its first `next`.

        Frameworks make iterators to spare, and Lightning names the epoch only after it has made one.
        """
        if (state := fit_loop.withheld(loader)) is not None:
            loader.load_state_dict(state)
        elif self.from_lightning and self.restored is None and self.from_lightning[0] == fit_loop.steps():
            self.restore(self.from_lightning[1])  # It read ahead from an iterator that it never used.
        waits = self.restored is not None and (self.restored["place"] or self.from_lightning)
        return None if waits else self.begin(loader)

    def begin(self, loader: Any) -> Epoch:
        state, order = self.restored, self.order
        place = state and state["place"]
        if state and place and not self.from_lightning:
            named_then = state["now"]["counters"]
            if any(epoch > named_then.get(path, epoch) for path, epoch in order.epochs().items()):
                place = None  # The caller has moved on to a later epoch.
        self.editions += bool(place) or not loader.persistent_workers
        kind = StreamEpoch if order.streams else MapEpoch
        epoch = kind(loader, order, state["epoch"] if state and place else self.next_epoch, self.editions)
        if state and place:
            order.keep_unsaved(state["now"])
            epoch.resume(place, own=state["rank"] == order.rank)
        else:
            epoch.begin(loader, self.seed if loader.persistent_workers else None)
            self.next_epoch, self.seed = self.next_epoch + 1, epoch.seed
        self.latest, self.restored = epoch, None
        self.meter.width = loader.num_workers or 1
        self.meter.place = DATALOADER if loader.num_workers else DATALOADER_INLINE
        return epoch

    def close(self) -> list[Crew]:
        self.closed = True
        return list(self.all_crews)


class _Iterator:
    """One `for` over a DataLoader."""

    _epoch: Epoch | None = None

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._history = loader, loader._history
        self._device = (
            torch.cuda.current_device() if loader.pin_memory and torch.cuda.is_available() else None
        )
        self._crews: dict[Lane, Crew] = {}
        self._delivered_at: float | None = None
        self._check_open()
        # Once this loop has begun, only its own iterator keeps the earlier epoch alive.
        self._outer = self._history.latest and weakref.ref(self._history.latest)
        self._epoch = self._history.open(loader)

    def __del__(self) -> None:
        """After a loop inside another, the state is the outer one's again."""
        if (epoch := self._epoch) is None or self._history.latest is not epoch:
            return
        outer = self._outer and self._outer()
        # An iterator that gave one batch may just be left over from a look at the data.
        if outer and outer.paused and outer.delivered >= min(epoch.delivered, 2):
            self._history.latest = outer

    def __reduce__(self) -> tuple[Any, ...]:
        return CopiedIterator, ()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        asked_at = time.perf_counter()
        while (lane := self._turn()) is not None:
            try:
                answer = next(self._crews[lane].answers) if lane.reader.workers else self._inline(lane)
            except BaseException as error:
                answer = self._lost(lane, error)
            if answer is not None and self._take(lane, answer, asked_at):
                return answer.batch
        raise StopIteration

    async def __anext__(self) -> Any:
        asked_at = time.perf_counter()
        while (lane := self._turn()) is not None:
            if not lane.reader.workers:
                await asyncio.sleep(
                    0
                )  # Reading blocks the loop, so other tasks get a turn before each batch.
            try:
                answer = await anext(self._crews[lane].answers) if lane.reader.workers else self._inline(lane)
            except Exception as error:  # The engine loses nothing by a cancellation.
                answer = self._lost(lane, error)
            if answer is not None and self._take(lane, answer, asked_at):
                return answer.batch
        raise StopAsyncIteration

    def _check_open(self) -> None:
        if self._history.closed:
            raise Error("this DataLoader is closed. Make another")

    def _turn(self) -> Lane | None:
        """The lane that has the next answer, with its workers at work."""
        history, epoch = self._history, self._epoch
        if epoch is not None and epoch.ended:
            return None
        self._check_open()
        if epoch is None or history.restored is not None:
            epoch = self._epoch = history.begin(self._loader)
            self._crews.clear()
        history.latest, epoch.paused = epoch, False
        if (lane := epoch.turn()) is None:
            epoch.ended = True
            self._crews.clear()
        elif lane.reader.workers:
            if len(self._crews) < len(epoch.lanes):  # All replicas are started before any is waited for.
                lane = epoch.lanes[len(self._crews)]
            if lane not in self._crews or self._crews[lane].lane is not lane:
                self._hire(lane, epoch.lanes.index(lane))
        return lane

    def _hire(self, lane: Lane, number: int) -> None:
        """A new loop takes over the warm workers. If the older one goes on beside it, that gets others."""
        loader, history = self._loader, self._history
        workers = 1 if history.order.streams else lane.reader.workers
        ready, greets = (loader.prefetch_factor or 2) * workers, workers < lane.reader.workers
        terms = workers, ready, loader.timeout, self._device, greets
        crew = self._crews.get(lane)
        if crew is None:
            if (crew := history.crews.get(number)) is None or crew.terms != terms:
                crew = history.crews[number] = Crew(*terms)
        elif (user := crew.user()) not in (None, self) and crew.lane in user._crews:
            crew = Crew(*terms)
        history.all_crews.add(crew)
        self._crews[lane], crew.user = crew, weakref.ref(self)
        crew.serve(lane)

    def _inline(self, lane: Lane) -> Answer:
        answer = lane.reader(lane.tasks[lane.first])
        return answer if self._device is None else pinned(self._device, answer)

    def _lost(self, lane: Lane, error: BaseException) -> Answer:
        """The engine has given up. If that was over one batch, the loop can go on with the next."""
        if lane in self._crews:
            self._crews[lane].lane = None
        self._check_open()
        if type(error) is Error:  # The engine's message names a step and an option that the user never sees.
            message = str(error).replace("transformer(_Dataset)", "the data set or collate_fn")
            error.args = (message.replace(" workers=0", " num_workers=0"),)
        if not isinstance(error, SampleError) or error.__cause__ is None:
            raise error
        task, reader = lane.tasks[lane.first], lane.reader
        streams = isinstance(reader, StreamReader)
        culprit = f"batch {task.position}" if streams else named(task.indices, reader.batched)
        # torch raises a RuntimeError for a worker that dies or overruns the timeout.
        cause = RuntimeError(error.__cause__) if type(error.__cause__) is Error else error.__cause__
        return Answer(failure=Failure(cause, reader.stage), culprit=culprit, ended=streams)

    def _take(self, lane: Lane, answer: Answer, asked_at: float) -> bool:
        history, now = self._history, time.perf_counter()
        history.meter.add((answer.samples, answer.read_seconds), (answer.samples, answer.collate_seconds))
        history.meter.cpu_seconds += answer.cpu_seconds
        if answer.stale:
            self._crews[lane].lane = None
        if self._epoch is None or not self._epoch.take(lane, answer):
            return False
        if self._delivered_at is not None:
            history.working += asked_at - self._delivered_at
            history.waiting += now - asked_at
        self._delivered_at = now
        if answer.failure is None:
            self._epoch.paused = True
            return True
        if answer.culprit is None:
            raise raisable(answer.failure.error)
        reader = lane.reader
        whose = f" of worker {reader.number}" if isinstance(reader, StreamReader) and reader.workers else ""
        raise sample_error(answer.failure, answer.culprit, whose)
