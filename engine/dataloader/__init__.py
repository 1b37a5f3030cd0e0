"""`hr.DataLoader`: torch's DataLoader, with headrace's workers behind it.

For each batch, an `Epoch` (`epochs.py`) makes a `Task` from the sampler's indices, a `Reader` (`readers.py`)
turns it into a `Result` in a worker, and `_Iterator` delivers that. `state.py` saves and restores samplers.
"""

import asyncio
import copy
import time
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self, TypeVar

import torch

from headrace import fit_loop
from headrace.dataloader.epochs import Epoch, MapEpoch, StreamEpoch, TaskQueue, WorkerGroup, required_settings
from headrace.dataloader.readers import COLLATE, Result, StreamReader, error_key_of, pinned, sample_error
from headrace.dataloader.state import VERSION, Sampling, checked
from headrace.formats.errors import Error, SampleError
from headrace.loader import CopiedIterator
from headrace.runtime.failure import Failure, raisable
from headrace.runtime.stats import DATALOADER, DATALOADER_INLINE, Meter, Stats, Work, summarise
from headrace.workers.launchers import usable_cpus

T = TypeVar("T", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T]):  # type: ignore[misc]
    """A subclass of torch's DataLoader, with the same arguments, order and batches.

    A worker that dies is replaced, each sample has a seed of its own, and the loader resumes exactly. The
    workers stay until `close`. `with`, `async with` and `async for` work too.

    Args:
        dataset: A map-style `Dataset` or an `IterableDataset`. The other arguments are torch's too.

    Raises:
        SampleError: Reading or collating a batch failed. It is also of the original error's type.
        ValueError: `dataset` is a DataPipe.

    Example:
        >>> with hr.DataLoader(range(5), batch_size=2) as loader:
        ...     list(loader)
        [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    # There is no `__init__`, because frameworks inspect the signature, which must be the installed torch's.

    @cached_property
    def _history(self) -> "_History":
        return _History(self)

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if fit_loop.reenters_finished_epoch(self) else _Iterator(self)

    def _get_iterator(self) -> Iterator[Any]:
        """torch's private hook, which subclasses that keep one iterator call to start a new epoch."""
        return _Iterator(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return _Iterator(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch, and the generators' states, as a dict for JSON."""
        history = self._history
        sampling, epoch = history.sampling, history.latest
        number, place, now = history.next_epoch, None, sampling.snapshot()
        if history.restored is not None:
            number, place = history.restored["epoch"], history.restored["place"]
        elif epoch is not None and not epoch.ended:
            number, place = epoch.number, epoch.place() | {"next_epoch": history.next_epoch}
        if history.restored is None and (progress := fit_loop.progress()) is not None:
            if progress.next_epoch is not None:
                number, place = history.next_epoch, None
                now["counters"] |= dict.fromkeys(sampling.epochs(), progress.next_epoch)
            elif place is not None:
                place["delivered"] = max(min(place["delivered"] - progress.unused, progress.trained), 0)
        seeds = {"seed": history.seed, "rank": sampling.rank, "origin": sampling.origin}
        return {"version": VERSION, "epoch": number, **seeds, "now": now, "place": copy.deepcopy(place)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next batch the one that followed when `state` was saved.

        The generators that the loader draws from are restored too, since they decide the later epochs.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: `state` is malformed, or is from a loader with another length or other settings.

        Example:
            >>> first, second = (hr.DataLoader(range(5), batch_size=2) for _ in range(2))
            >>> batch = next(iter(first))
            >>> second.load_state_dict(first.state_dict())
            >>> list(second)
            [tensor([2, 3]), tensor([4])]
        """
        history, state = self._history, checked(state)
        sampling, place = history.sampling, state["place"]
        if place is not None:
            ours, theirs = required_settings(self, sampling), place["fits"]
            for name in {**ours, **theirs}:
                if ours.get(name) != theirs.get(name):
                    raise ValueError(
                        f"the state does not fit: it was saved with {name} {theirs.get(name)!r}, "
                        f"not {ours.get(name)!r}"
                    )
        if state["rank"] != sampling.rank and state["origin"] != sampling.origin:
            # The ranks were given different seeds, so this rank must not take another's generators.
            for snapshot in [state["now"], *([place["opened"], place["started"]] if place else [])]:
                snapshot["generators"] = {}
        history.restore(state)

    def stats(self) -> Stats:
        """Return the time spent reading and collating in all epochs so far, the bottleneck and advice."""
        history = self._history
        ready = history.poll_workers()
        return summarise(
            [history.meter],
            history.waiting,
            history.working,
            usable_cpus(),
            fetched=ready,
            errors=0,  # As in torch, every error is raised.
            replaced_workers=history.replaced_workers,
        )

    def close(self) -> None:
        """Stop the workers, for good. Batches that were delivered stay valid, and so does `state_dict`."""
        for group in self._history.close():
            group.loader.close()

    async def aclose(self) -> None:
        """Close the loader without blocking the event loop."""
        for group in self._history.close():
            await group.loader.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own, and its next loop is the same epoch as the original's."""
        state = dict(vars(self))
        if "_history" in state:
            state["_history"] = copy.copy(state["_history"])
        return state


class _History:
    """What a DataLoader keeps from one loop to the next. Dropping it stops the workers."""

    def __init__(self, loader: Any) -> None:
        if isinstance(loader.dataset, torch.utils.data.IterDataPipe | torch.utils.data.MapDataPipe):
            raise ValueError("hr.DataLoader does not shard or seed DataPipes. Use torch's for them")
        self.sampling = Sampling(loader)
        self.next_epoch = self.generations = 0
        self.seed: int | None = None
        self.restored: dict[str, Any] | None = None
        """A loaded state that no loop has resumed from yet."""
        self.from_lightning: tuple[int, dict[str, Any]] | None = None
        """The step at which Lightning loaded a state, and that state."""
        self.closed = False
        stage = "__iter__" if self.sampling.streams else "__getitem__"
        self.meter = Meter([Work(stage, True), Work(COLLATE, True)])
        self.waiting = self.working = 0.0
        self.replaced_workers = 0
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None, "groups": None, "all_groups": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.latest: Epoch | None = None
        """The epoch that `state_dict` describes."""
        self.groups: dict[int, WorkerGroup] = {}
        self.all_groups: weakref.WeakSet[WorkerGroup] = weakref.WeakSet()

    def restore(self, state: dict[str, Any]) -> None:
        place = state["place"]
        self.sampling.restore(state["now"])
        self.restored, self.seed = state, state["seed"]
        self.next_epoch = state["epoch"] if place is None else place["next_epoch"]
        self.from_lightning = None if (steps := fit_loop.trained_steps()) is None else (steps, state)

    def open(self, loader: Any) -> Epoch | None:
        """Begin the epoch for a new iterator. Return None if a restored epoch must wait for the first `next`.

        Frameworks make iterators that they never use, and Lightning sets the epoch only after making one.
        """
        if (state := fit_loop.unloaded_state(loader)) is not None:
            loader.load_state_dict(state)
        elif (
            self.from_lightning
            and self.restored is None
            and self.from_lightning[0] == fit_loop.trained_steps()
        ):
            self.restore(self.from_lightning[1])  # Lightning read ahead, and then discarded that iterator.
        waits = self.restored is not None and (self.restored["place"] or self.from_lightning)
        return None if waits else self.begin(loader)

    def begin(self, loader: Any) -> Epoch:
        """Resume the restored epoch, if there is one, and otherwise start the next."""
        state, sampling = self.restored, self.sampling
        place = state and state["place"]
        if state and place and not self.from_lightning:
            saved_epochs = state["now"]["counters"]
            if any(epoch > saved_epochs.get(path, epoch) for path, epoch in sampling.epochs().items()):
                place = None  # The caller has moved on to a later epoch.
        self.generations += bool(place) or not loader.persistent_workers
        kind = StreamEpoch if sampling.streams else MapEpoch
        epoch = kind(
            loader, sampling, state["epoch"] if state and place else self.next_epoch, self.generations
        )
        if state and place:
            sampling.keep_unsaved(state["now"])
            epoch.resume(place, same_rank=state["rank"] == sampling.rank)
        else:
            epoch.begin(loader, self.seed if loader.persistent_workers else None)
            self.next_epoch, self.seed = self.next_epoch + 1, epoch.seed
        self.latest, self.restored = epoch, None
        self.meter.width = loader.num_workers or 1
        self.meter.place = DATALOADER if loader.num_workers else DATALOADER_INLINE
        return epoch

    def poll_workers(self) -> int:
        """Count the workers that were replaced since the last call. Return how many batches are ready."""
        ready = 0
        for group in list(self.all_groups):
            with suppress(Error):  # The group's run has not started.
                stats = group.loader.stats()
                self.replaced_workers += stats.replaced_workers - group.replaced_workers
                group.replaced_workers, ready = stats.replaced_workers, ready + stats.stages[-1].depth
        return ready

    def close(self) -> list[WorkerGroup]:
        self.closed = True
        return list(self.all_groups)


class _Iterator:
    """One `for` loop over a DataLoader."""

    _epoch: Epoch | None = None

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._history = loader, loader._history
        self._device = (
            torch.cuda.current_device() if loader.pin_memory and torch.cuda.is_available() else None
        )
        self._groups: dict[TaskQueue, WorkerGroup] = {}
        self._delivered_at: float | None = None
        self._check_open()
        # Weak, so that the earlier epoch lives only as long as its own iterator does.
        self._outer = self._history.latest and weakref.ref(self._history.latest)
        self._epoch = self._history.open(loader)

    def __del__(self) -> None:
        """When a nested loop is left, make `state_dict` describe the outer loop again."""
        if (epoch := self._epoch) is None or self._history.latest is not epoch:
            return
        outer = self._outer and self._outer()
        # An iterator that gave only one batch may be left over from `next(iter(loader))`.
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
        while (queue := self._next_queue()) is not None:
            try:
                result = next(self._groups[queue].results) if queue.reader.workers else self._inline(queue)
            except BaseException as error:
                result = self._failed_result(queue, error)
            if result is not None and self._accept(queue, result, asked_at):
                return result.batch
        raise StopIteration

    async def __anext__(self) -> Any:
        asked_at = time.perf_counter()
        while (queue := self._next_queue()) is not None:
            if not queue.reader.workers:
                # Reading inline blocks the event loop, so let other tasks run before each batch.
                await asyncio.sleep(0)
            try:
                if queue.reader.workers:
                    result = await anext(self._groups[queue].results)
                else:
                    result = self._inline(queue)
            except Exception as error:  # Not BaseException: the run survives a cancellation.
                result = self._failed_result(queue, error)
            if result is not None and self._accept(queue, result, asked_at):
                return result.batch
        raise StopAsyncIteration

    def _check_open(self) -> None:
        if self._history.closed:
            raise Error("this DataLoader is closed. Make another")

    def _next_queue(self) -> TaskQueue | None:
        """The queue whose result comes next, with its workers started. None at the end of the epoch."""
        history, epoch = self._history, self._epoch
        if epoch is not None and epoch.ended:
            return None
        self._check_open()
        if epoch is None or history.restored is not None:
            epoch = self._epoch = history.begin(self._loader)
            self._groups.clear()
        history.latest, epoch.paused = epoch, False
        if (queue := epoch.next_queue()) is None:
            epoch.ended = True
            history.poll_workers()  # Before any group is dropped.
            self._groups.clear()
        elif queue.reader.workers:
            if len(self._groups) < len(epoch.queues):  # Start every replica before waiting for any.
                queue = epoch.queues[len(self._groups)]
            if queue not in self._groups or self._groups[queue].queue is not queue:
                self._assign_workers(queue, epoch.queues.index(queue))
        return queue

    def _assign_workers(self, queue: TaskQueue, number: int) -> None:
        """Give a queue its workers. A new loop takes the warm ones, and an older loop then gets new ones."""
        loader, history = self._loader, self._history
        history.poll_workers()  # Before any group is dropped.
        workers = 1 if history.sampling.streams else queue.reader.workers
        ready, signals_start = (loader.prefetch_factor or 2) * workers, workers < queue.reader.workers
        settings = workers, ready, loader.timeout, self._device, signals_start
        group = self._groups.get(queue)
        if group is None:
            if (group := history.groups.get(number)) is None or group.settings != settings:
                group = history.groups[number] = WorkerGroup(*settings)
        elif (other := group.last_iterator()) not in (None, self) and group.queue in other._groups:
            group = WorkerGroup(*settings)
        history.all_groups.add(group)
        self._groups[queue], group.last_iterator = group, weakref.ref(self)
        group.serve(queue)

    def _inline(self, queue: TaskQueue) -> Result:
        result = queue.reader(queue.tasks[queue.first])
        return result if self._device is None else pinned(self._device, result)

    def _failed_result(self, queue: TaskQueue, error: BaseException) -> Result:
        """Turn the engine's error over one batch into a result, so that the loop can go on. Raise others."""
        if queue in self._groups:
            self._groups[queue].queue = None
        self._check_open()
        if type(error) is Error:  # The engine's message names a step and an option that the user never sees.
            message = str(error).replace("transformer(_ReadBatch)", "the data set or collate_fn")
            error.args = (message.replace(" workers=0", " num_workers=0"),)
        if not isinstance(error, SampleError) or error.__cause__ is None:
            raise error
        task, reader = queue.tasks[queue.first], queue.reader
        streams = isinstance(reader, StreamReader)
        error_key = f"batch {task.position}" if streams else error_key_of(task.indices, reader.batched)
        # torch raises a RuntimeError for a worker that dies or overruns the timeout.
        cause = RuntimeError(error.__cause__) if type(error.__cause__) is Error else error.__cause__
        return Result(failure=Failure(cause, reader.stage), error_key=error_key, ended=streams)

    def _accept(self, queue: TaskQueue, result: Result, asked_at: float) -> bool:
        """Record a result, and raise its error if it has one. Return whether it has a batch to deliver."""
        history, now = self._history, time.perf_counter()
        history.meter.add((result.samples, result.read_seconds), (result.samples, result.collate_seconds))
        history.meter.cpu_seconds += result.cpu_seconds
        if result.stale:
            self._groups[queue].queue = None
        if self._epoch is None or not self._epoch.accept(queue, result):
            return False
        if self._delivered_at is not None:
            history.working += asked_at - self._delivered_at
            history.waiting += now - asked_at
        self._delivered_at = now
        if result.failure is None:
            self._epoch.paused = True
            return True
        if result.error_key is None:
            raise raisable(result.failure.error)
        reader = queue.reader
        which_worker = (
            f" of worker {reader.number}" if isinstance(reader, StreamReader) and reader.workers else ""
        )
        raise sample_error(result.failure, result.error_key, which_worker)
