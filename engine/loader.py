"""The Loader, which stands in for a torch DataLoader."""

import asyncio
import copy
import math
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar, overload

import numpy as np

from headrace import fit_loop
from headrace.batch import Batch, as_array, as_tensor
from headrace.formats.columns import like
from headrace.formats.errors import Error, LibraryError, SampleError
from headrace.formats.storage.versions import Lock
from headrace.ops.batch import Batch as BatchOp
from headrace.ops.batch import ends_in_collate
from headrace.ops.changes import fitted
from headrace.ops.ranks import common_name
from headrace.pipeline import Pipeline
from headrace.plan.state import (
    checked_epoch,
    cursor_of,
    identity,
    loader_parts,
    loader_state,
)
from headrace.run import Run, T_co
from headrace.runtime.agreement import numbered
from headrace.runtime.chunk import Chunk, is_tensor
from headrace.runtime.epochs import Position
from headrace.runtime.progress import Progress, keys_of
from headrace.runtime.stats import Stats
from headrace.runtime.waiting import in_thread
from headrace.source_epochs import SourceEpochs

_READ_ONCE = "this stream can be read only once. For more epochs, give the Pipeline a function that makes it"
_END: Any = object()
_INSTEAD = {
    "batch_size": "end the Pipeline with .batch(size)",
    "shuffle": "give the Pipeline .shuffle()",
    "num_workers": "pass workers=",
    "drop_last": "use .batch(size, last='drop')",
    "collate_fn": "use .batch(size, collate=fn)",
    "sampler": "give the Pipeline .shard() or .sample()",
    "pin_memory": "end the Pipeline with .to_device('cuda')",
    "prefetch_factor": "end the Pipeline with .prefetch(n)",
    "persistent_workers": "leave it out, since workers always stay",
}


U = TypeVar("U")


class _LoaderRun(Run):
    """The run behind a Loader. It stays open at an epoch's end, and can seek to any position."""

    _closes_at_end = False

    def __init__(self, unstarted: Run, loop: asyncio.AbstractEventLoop | None) -> None:
        """It replaces `unstarted`, and runs on `loop` or else on a private one."""
        super().__init__(unstarted._runtime)
        self._runtime.for_loader = True
        self._before: tuple[Chunk, int] | None = None  # As `_last` was before the last item.
        self._fresh = True  # No item has been delivered since the last `seek`.
        self._home = os.getpid(), loop

    def serves(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Whether it can still be read, from this process and that loop."""
        return not self._closed and self._home == (os.getpid(), loop)

    def is_stale(self, position: Position) -> bool:
        """Whether it would give other batches from `position` than a new run would. It blocks."""
        runtime = self._runtime
        if not runtime.prepared:
            return False
        changes, follows = runtime.changes, position == Position(runtime.output.request.position.epoch + 1)
        if changes.any() or (changes.samples and not follows):
            return True
        if (
            changes.has_users_data
        ):  # A source that this process reads may change without making the run stale.
            runtime.identity = identity(runtime.recipe)
        runtime.output.reads_ahead = changes.allow_reading_ahead
        runtime.prepare_steps()
        return False

    def follow(self, stale: "_LoaderRun") -> None:
        """Take over the workers and the stats of a run that is about to be closed."""
        self._runtime.follow(stale._runtime)
        self._waiting, self._working = stale._waiting, stale._working

    def seek(self, position: Position, loader: str) -> None:
        self._runtime.begin(position, loader)
        self._items, self._before, self._fresh = deque(), None, True

    @property
    def position(self) -> Position:
        return self._position(None if self._fresh else self._last)

    @property
    def position_before(self) -> Position:
        """The position before the last item."""
        return self._position(self._before)

    def _deliver(self) -> Any:
        self._before, self._fresh = None if self._fresh else self._last, False
        return super()._deliver()


class Loader(Generic[T_co]):
    """A pipeline's epochs, one for each `for` or `async for`, as from a torch DataLoader.

    The workers start with the first batch, and stay until `close`. Each epoch sees the source and the
    functions as they are when it starts.

    Args:
        pipe: The pipeline. Its epochs are those of `pipe.repeat()`.
        output: `"torch"` yields plain dicts and tuples of tensors, and `"numpy"` of arrays. With `"torch"`,
            what a `collate` function returns stays as it is.
        with_mask: Yield `(batch, mask)`.
        **open_options: Those of `Pipeline.open`.

    Raises:
        ImportError: `output` is `"torch"`, and torch is not installed.
        TypeError: An option is a DataLoader's. The message names what takes its place.

    Example:
        >>> with hr.Loader(hr.Pipeline(range(4)).batch(2), output="numpy") as loader:
        ...     for epoch in range(2):
        ...         print(loader.epoch, *loader)
        0 [0 1] [2 3]
        1 [0 1] [2 3]
    """

    batch_sampler = None
    """There is none. Frameworks ask for it wherever they find a `sampler`."""

    @overload
    def __init__(
        self, pipe: Pipeline[T_co], *, with_mask: Literal[False] = False, **options: Any
    ) -> None: ...

    @overload
    def __init__(
        self: "Loader[tuple[U, Any]]", pipe: Pipeline[U], *, with_mask: Literal[True], **options: Any
    ) -> None: ...

    @overload
    def __init__(self: "Loader[Any]", pipe: Pipeline[Any], *, with_mask: bool, **options: Any) -> None: ...

    def __init__(
        self,
        pipe: Pipeline[Any],
        *,
        output: Literal["torch", "numpy"] = "torch",
        with_mask: bool = False,
        **open_options: Any,
    ) -> None:
        if not isinstance(pipe, Pipeline):
            raise ValueError(
                f"a Loader takes a Pipeline, not {type(pipe).__name__}. "
                "For a Dataset, pass hr.Pipeline(dataset).shuffle().batch(size)"
            )
        if output not in ("torch", "numpy"):
            raise ValueError(f"output must be one of 'torch', 'numpy', not {output!r}")
        if output == "torch" and find_spec("torch") is None:
            raise LibraryError("a Loader needs torch for tensors: pip install torch, or pass output='numpy'")
        if hints := [f"For {name}, {_INSTEAD[name]}." for name in open_options if name in _INSTEAD]:
            raise TypeError(" ".join(["a Loader does not take a DataLoader's options.", *hints]))
        state, epoch = open_options.pop("state", None), checked_epoch(open_options.pop("epoch", 0))
        pipe.open(**open_options)  # Opening starts nothing, but refuses a bad option now.
        self._pipe, self._recipe, self._options = pipe, pipe._recipe, open_options
        self._convert = as_tensor if output == "torch" else _as_array
        self._with_mask, self._as_collated = with_mask, output == "torch" and ends_in_collate(self._recipe)
        self._source_epochs, self._named = SourceEpochs(self._recipe), epoch > 0
        self._name = numbered(f"loader/{common_name(self._recipe)}")  # The same on every rank.
        self._run: _LoaderRun | None = None
        self._loaded: tuple[Position, Mapping[str, Any]] | None = None  # A run's state, and its position.
        self._renewing = Lock()
        self._upcoming = Position(epoch)  # Where the next `for` starts.
        # What a state saves. None stands for the position after the run's last item.
        self._position: Position | None = self._upcoming
        self._generation = 0  # How many iterators have started. Only the latest may go on.
        self._restored = self._closed = False
        # The training step at which Lightning loaded a state, and that state's position.
        self._from_lightning: tuple[int, Position] | None = None
        if state is not None:
            self.load_state_dict(state)

    def __iter__(self) -> Iterator[T_co]:
        if fit_loop.reenters_finished_epoch(self):
            return iter(())
        if (state := fit_loop.unloaded_state(self)) is not None:
            self.load_state_dict(state)
        elif self._from_lightning is not None and self._from_lightning[0] == fit_loop.trained_steps():
            # Lightning may have read ahead from an iterator that it never used.
            self._restore(self._from_lightning[1])
        return _Epoch(self)

    def __aiter__(self) -> AsyncIterator[T_co]:
        return _Epoch(self)

    def __len__(self) -> int:
        """The batches in an epoch, as `len(pipe)`. A stream that has a length is taken at its word."""
        return self._recipe.length(claimed=True)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Loader({self._pipe!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own. Models that hold a Loader get copied and pickled."""
        here = self._here()
        loaded = here, {"cursor": list(here.cursor), **self._progress_at(here)}
        return vars(self) | {"_run": None, "_generation": 0, "_position": here, "_loaded": loaded}

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next `for`. A restored position in that epoch is kept."""
        if self._from_lightning is not None and fit_loop.is_setting_epoch():
            return
        if (epoch := checked_epoch(epoch)) != self._upcoming.epoch:
            self._upcoming = Position(epoch)
        self._position, self._named = self._upcoming, True

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the position after the last batch delivered, as a small dict for JSON.

        Raises:
            ValueError: A stage over a one-shot stream has no `state_dict`, so no state could resume.
        """
        if (run := self._run) is not None:
            run._runtime.progress.check_savable()
        known = (
            run._runtime.identity if run is not None and self._position is None else identity(self._recipe)
        )
        position, progress = self._here(), fit_loop.progress()
        if progress is not None and progress.next_epoch is not None:
            position = self._upcoming
        elif progress is not None and progress.unused and run is not None:
            position = run.position_before
        return loader_state(position, known | self._progress_at(position))

    def _progress_at(self, position: Position) -> dict[str, Any]:
        """A state's keys about one-shot streams. The next epoch expects each stream to start again."""
        run = self._run
        if run is None or not run._runtime.prepared:
            return keys_of(self._loaded_at(position) or {})
        if position.epoch != run._runtime.output.request.position.epoch:
            return {}
        return run._runtime.progress.saved(before_last=position != self._here())

    def _loaded_at(self, position: Position) -> Mapping[str, Any] | None:
        """The state that was loaded, if it has this position and is not that of an epoch's start."""
        at, state = self._loaded or (None, {})
        return state if at == position and (position.cursor or "progress" in state) else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next batch the one that followed when `state` was saved.

        Raises:
            ValueError: The state is damaged, or was saved with other data, another seed or another order.
        """
        epoch, saved = loader_parts(state)
        recipe, saved = fitted(self._recipe, saved, epoch)
        # The cursor's length is checked later, once the plan is compiled.
        position = Position(epoch, cursor_of(saved, identity(recipe), len(saved["cursor"])))
        if self._recipe.one_shot and self._run is not None:
            raise Error(_READ_ONCE)
        Progress(saved)  # It refuses the state now, and not at the first batch.
        self._pipe, self._loaded = copy.copy(self._pipe), (position, saved)
        self._pipe._recipe = self._recipe = recipe
        self._from_lightning = None if (steps := fit_loop.trained_steps()) is None else (steps, position)
        self._restore(position)

    def _restore(self, position: Position) -> None:
        self._position, self._upcoming, self._restored = position, position, True

    def _here(self) -> Position:
        return self._started().position if self._position is None else self._position

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or after its loop has ended, the next. A state restores it."""
        return self._here().epoch

    @property
    def ids(self) -> Any:
        """The source index of each row of the last batch, on the CPU."""
        self._check_sized("ids")
        return self._convert(np.empty(0, np.int64) if self._run is None else self._run.ids)

    @property
    def mask(self) -> Any:
        """False for each row of the last batch that is padding or stands in for a bad sample, on the CPU."""
        self._check_sized("mask")
        return self._convert(np.empty(0, bool) if self._run is None else self._run.mask)

    @property
    def sources(self) -> Any:
        """For each row of the last batch, its pipeline's number in a `mix` or `concat`, on the CPU."""
        self._check_sized("sources")
        return self._convert(np.empty(0, np.int64) if self._run is None else self._run.sources)

    def _check_sized(self, name: str) -> None:
        if not self._recipe.has_length():
            raise Error(
                f"frameworks read a Loader that has no len a batch ahead, so its {name} may be the next "
                "batch's. Pass with_mask=True to get (batch, mask), and put such values in the samples."
            )

    @property
    def errors(self) -> list[SampleError]:
        """The latest errors that `on_error` let through; at most 1,000."""
        return [] if self._run is None else self._run.errors

    @property
    def undelivered(self) -> list[Any]:
        """The items that were taken from one-shot streams and not delivered. The next run gets them first."""
        return [] if self._run is None else self._run.undelivered

    @property
    def sampler(self) -> SimpleNamespace:
        """It has only `set_epoch`, which is what training loops and frameworks call on a sampler."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def dataset(self) -> Any:
        """The pipeline's source, or None for a mix."""
        return self._recipe.source

    @property
    def batch_size(self) -> int | None:
        """The samples in a full batch, or None if the pipeline has no `batch`."""
        sizes = [operation.size for operation in self._recipe.operations if isinstance(operation, BatchOp)]
        return math.prod(sizes) if sizes else None

    def stats(self) -> Stats:
        """Each stage's items and times over the epochs so far, and the bottleneck."""
        return self._started().stats()

    def _started(self) -> _LoaderRun:
        if self._run is None:
            raise Error("the Loader has not started. Take a batch from it first")
        return self._run

    def close(self) -> None:
        """Stop the workers, for good. Batches that were delivered stay valid, and so does `state_dict`."""
        self._closed = True
        if self._run is not None:
            self._run.close()

    async def aclose(self) -> None:
        """`close`, without blocking the loop."""
        self._closed = True
        if self._run is not None:
            await self._run.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _renew(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Keep the run for the upcoming epoch, or open a new one after an error, a change or a new loop."""
        with self._renewing.here():  # A cancelled `anext` leaves its call running.
            if self._closed:
                raise Error("this Loader is closed. Make another")
            old = self._run
            if old is not None and self._recipe.one_shot:
                if not old.serves(loop):
                    raise Error(_READ_ONCE)
                return
            self._source_epochs.propagate(self._upcoming.epoch, named=self._named)
            same = (
                old is not None and old._runtime.recipe is self._recipe
            )  # A state may change a mix's draws.
            if old is not None and same and old.serves(loop) and not old.is_stale(self._upcoming):
                return
            run = _LoaderRun(self._pipe.open(**self._options), loop)
            run._runtime.progress = progress = Progress(self._loaded_at(self._upcoming))
            progress.remembers_last = fit_loop.trained_steps() is not None  # Lightning reads a batch ahead.
            if old is not None and old.serves(loop):
                run.follow(old)
            self._position, self._run = self._here(), run
            if old is not None:
                old.close()

    def _begin(self) -> _LoaderRun:
        """Send the run to the upcoming position."""
        run, self._generation = self._started(), self._generation + 1
        # A one-shot stream cannot start again, so it goes on from where the last loop broke off.
        if self._generation == 1 or not self._recipe.one_shot:
            run.seek(self._upcoming, self._name)
            self._position, self._upcoming = self._upcoming, Position(self._upcoming.epoch + 1)
            self._restored = self._named = False
        return run


class CopiedIterator(Iterator[Any]):
    """What a loader's iterator pickles as, when a collate method refers to a trainer that holds it."""

    def __next__(self) -> NoReturn:
        raise Error("a copy of a loader's iterator cannot be read. Copy the loader, or its state")


class _Epoch:
    """One `for` over a Loader. It starts at its first `next`, since frameworks make unused iterators."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._run: _LoaderRun | None = None
        self._generation, self._number, self._ended = 0, 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return CopiedIterator, ()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        while not self._ended:
            if self._starts():
                self._loader._renew(None)
            run = self._current_run()
            if (item := next(run, _END)) is not _END:
                return self._deliver(item)
            if self._end_epoch(run):
                run.close()
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._ended:
            loop = asyncio.get_running_loop()
            if self._starts():
                await in_thread(partial(self._loader._renew, loop))
            run = self._current_run()
            if (item := await anext(run, _END)) is not _END:
                return self._deliver(item)
            if self._end_epoch(run):
                await run.aclose()
        raise StopAsyncIteration

    def _starts(self) -> bool:
        if self._run is not None and self._generation != self._loader._generation:
            raise Error(
                "a newer loop over this Loader has ended this one's epoch. "
                "To read in two places at once, make two Loaders"
            )
        return self._run is None or self._loader._restored

    def _current_run(self) -> _LoaderRun:
        if self._run is None or self._loader._restored:
            self._run = self._loader._begin()
            self._generation, self._number = self._loader._generation, self._loader.epoch
        return self._run

    def _deliver(self, item: Any) -> Any:
        if self._loader._position is not None:
            self._advance()
        loader = self._loader
        if loader._as_collated:
            item = dict(item) if type(item) is Batch else item
        else:
            item = _converted(loader._convert, item)
        return (item, loader._convert(loader._started().mask)) if loader._with_mask else item

    def _advance(self) -> None:
        # Lightning takes a first batch and only then calls `set_epoch`, which must not repeat the epoch.
        loader = self._loader
        if loader._upcoming.epoch == self._number:
            loader._upcoming = Position(self._number + 1)
        loader._position = None

    def _end_epoch(self, run: _LoaderRun) -> bool:
        """Call it when `run` gives no item. True if the run has no later epoch either."""
        loader = self._loader
        if run._closed:
            self._ended = True
        elif not self._starts():
            restored = loader._from_lightning and loader._from_lightning[1]
            # Lightning counts an epoch as done at its last batch, so a resume from there starts the next.
            at_once = bool(restored and restored.cursor) and loader._position is restored
            self._advance()
            self._ended, loader._restored, loader._position = not at_once, at_once, loader._upcoming
        return self._ended and loader._recipe.one_shot


def _converted(convert: Callable[[Any], Any], item: Any) -> Any:
    """A Batch becomes a plain dict. Any other container keeps its type."""
    if isinstance(item, dict):
        fields = {name: _converted(convert, value) for name, value in item.items()}
        if type(item) in (dict, Batch):
            return fields
        if changed := {name: value for name, value in fields.items() if value is not item[name]}:
            item = copy.copy(item)
            for name, value in changed.items():
                item[name] = value
        return item
    if type(item) is tuple or (isinstance(item, tuple) and hasattr(item, "_make")):
        return like(item, [_converted(convert, value) for value in item])
    return convert(item)


def _as_array(leaf: Any) -> Any:
    return as_array(leaf) if is_tensor(type(leaf)) else leaf
