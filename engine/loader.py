"""The Loader, which stands in for a torch DataLoader."""

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sized
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar, overload

import numpy as np

from headrace import fit_loop
from headrace.batch import Batch, as_array, as_tensor
from headrace.epoch_run import EpochRun, Sign
from headrace.formats.columns import like
from headrace.formats.errors import Error, SampleError
from headrace.formats.storage.locks import Lock
from headrace.loader_state import place_in, state_at
from headrace.ops.batch import Batch as BatchOp
from headrace.ops.batch import ends_in_collate
from headrace.pipeline import Pipeline
from headrace.plan.state import checked_epoch, identity
from headrace.run import T_co
from headrace.runtime.chunk import is_tensor
from headrace.runtime.stats import Stats
from headrace.runtime.waiting import in_thread
from headrace.source_epochs import SourceEpochs
from headrace.stages.epochs import Place

_READ_ONCE = "this stream can be read only once. For more epochs, give the Pipeline a function that makes it"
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


class Loader(Generic[T_co]):
    """Each `for` or `async for` over it is one epoch of `pipe`, as in `pipe.repeat()`.

    It yields plain dicts and tuples of tensors, or of arrays with `output="numpy"`. What a `collate` returns
    stays as it is. `with_mask` yields `(batch, mask)`. `open_options` are those of `Pipeline.open`.

    The workers start with the first batch, and stay until `close`. Each epoch sees the source and the
    functions as they are when it starts.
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
            raise ImportError("a Loader needs torch to yield tensors. Install it, or pass output='numpy'")
        if hints := [f"For {name}, {_INSTEAD[name]}." for name in open_options if name in _INSTEAD]:
            raise TypeError(" ".join(["a Loader does not take a DataLoader's options.", *hints]))
        state, epoch = open_options.pop("state", None), checked_epoch(open_options.pop("epoch", 0))
        pipe.open(**open_options)  # It starts nothing, and refuses a bad option now.
        self._pipe, self._recipe, self._options = pipe, pipe._recipe, open_options
        self._convert = as_tensor if output == "torch" else _as_array
        self._with_mask, self._as_collated = with_mask, output == "torch" and ends_in_collate(self._recipe)
        self._source_epochs, self._named = SourceEpochs(self._recipe), epoch > 0
        self._run: EpochRun | None = None
        self._renewing = Lock()
        self._upcoming = Place(epoch)  # Where the next `for` starts.
        self._place: Place | None = self._upcoming  # What a state names. None is after the run's last item.
        self._turn = 0  # How many iterators have started. Only the latest may go on.
        self._restored = self._closed = False
        self._from_lightning: tuple[int, Place] | None = (
            None  # The step at which it loaded a state, and that.
        )
        if state is not None:
            self.load_state_dict(state)

    def __iter__(self) -> Iterator[T_co]:
        if fit_loop.reenters(self):
            return iter(())
        if (state := fit_loop.withheld(self)) is not None:
            self.load_state_dict(state)
        elif self._from_lightning is not None and self._from_lightning[0] == fit_loop.steps():
            # It may have read ahead from an iterator that it never used.
            self._restore(self._from_lightning[1])
        return _Epoch(self)

    def __aiter__(self) -> AsyncIterator[T_co]:
        return _Epoch(self)

    def __len__(self) -> int:
        """The batches in an epoch, as `len(pipe)`. A stream that has a length is taken at its word."""
        source = self._recipe.source
        return self._recipe.length(len(source) if isinstance(source, Sized) else None)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Loader({self._pipe!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own. Models that hold a Loader get copied and pickled."""
        return vars(self) | {"_run": None, "_turn": 0, "_place": self._here()}

    def set_epoch(self, epoch: int) -> None:
        """Name the epoch of the next `for`. If a restored position lies in it, that is kept."""
        if self._from_lightning is not None and fit_loop.names_epoch():
            return
        if (epoch := checked_epoch(epoch)) != self._upcoming.epoch:
            self._upcoming = Place(epoch)
        self._place, self._named = self._upcoming, True

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the position after the last batch delivered, as a small dict for JSON."""
        run = self._run
        known = run.state_dict() if run is not None and self._place is None else identity(self._recipe)
        place, progress = self._here(), fit_loop.progress()
        if progress is not None and progress.next_epoch is not None:
            place = self._upcoming
        elif progress is not None and progress.unused and run is not None:
            place = run.place_before
        return state_at(place, known)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next batch the one that followed when `state` was saved."""
        place = place_in(state, identity(self._recipe))
        if self._recipe.one_shot and self._run is not None:
            raise Error(_READ_ONCE)
        self._from_lightning = None if (steps := fit_loop.steps()) is None else (steps, place)
        self._restore(place)

    def _restore(self, place: Place) -> None:
        self._place, self._upcoming, self._restored = place, place, True

    def _here(self) -> Place:
        return self._started().place if self._place is None else self._place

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

    def _check_sized(self, name: str) -> None:
        if not self._recipe.has_length():
            raise Error(
                f"frameworks read a Loader that has no len a batch ahead, so its {name} may be the next "
                "batch's. Pass with_mask=True to get (batch, mask), and put any ids in the samples."
            )

    @property
    def errors(self) -> list[SampleError]:
        """The latest errors that `on_error` let through; at most 1,000."""
        return [] if self._run is None else self._run.errors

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

    def _started(self) -> EpochRun:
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
        """Have a run that fits the upcoming epoch: a new one after an error or a change, or on a new loop."""
        with self._renewing.here():  # A cancelled `anext` leaves its call running.
            if self._closed:
                raise Error("this Loader is closed. Make another")
            old = self._run
            if old is not None and self._recipe.one_shot:
                if not old.serves(loop):
                    raise Error(_READ_ONCE)
                return
            self._source_epochs.pass_on(self._upcoming.epoch, named=self._named)
            if old is not None and old.serves(loop) and not old.is_stale(self._upcoming):
                return
            run = EpochRun(self._pipe.open(**self._options), loop)
            if old is not None and old.serves(loop):
                run.follow(old)
            self._place, self._run = self._here(), run
            if old is not None:
                old.close()

    def _begin(self) -> EpochRun:
        """Send the run to the upcoming place."""
        run, self._turn = self._started(), self._turn + 1
        # A one-shot stream cannot start again, so it goes on from where the last loop broke off.
        if self._turn == 1 or not self._recipe.one_shot:
            self._place, self._upcoming = self._upcoming, Place(self._upcoming.epoch + 1)
            self._restored = self._named = False
            run.go_to(self._place)
        return run


class CopiedIterator(Iterator[Any]):
    """A method that collates may lead to the trainer, and so take its iterator to the workers."""

    def __next__(self) -> NoReturn:
        raise Error("a copy of a loader's iterator cannot be read. Copy the loader, or its state")


class _Epoch:
    """One `for` over a Loader. It starts at its first `next`, since frameworks make iterators to spare."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._run: EpochRun | None = None
        self._turn, self._number, self._ended = 0, 0, False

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
            if type(item := next(run)) is not Sign:
                return self._deliver(item)
            if self._ends_at(item):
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
            if type(item := await anext(run)) is not Sign:
                return self._deliver(item)
            if self._ends_at(item):
                await run.aclose()
        raise StopAsyncIteration

    def _starts(self) -> bool:
        if self._run is not None and self._turn != self._loader._turn:
            raise Error(
                "a newer loop over this Loader has ended this one's epoch. "
                "To read in two places at once, make two Loaders"
            )
        return self._run is None or self._loader._restored

    def _current_run(self) -> EpochRun:
        if self._run is None or self._loader._restored:
            self._run = self._loader._begin()
            self._turn, self._number = self._loader._turn, self._loader.epoch
        return self._run

    def _deliver(self, item: Any) -> Any:
        if self._loader._place is not None:
            self._go_on()
        loader = self._loader
        if loader._as_collated:
            item = dict(item) if type(item) is Batch else item
        else:
            item = _converted(loader._convert, item)
        return (item, loader._convert(loader._started().mask)) if loader._with_mask else item

    def _go_on(self) -> None:
        # Lightning takes a first batch and only then names its epoch. That was not a wish to read it again.
        loader = self._loader
        if loader._upcoming.epoch == self._number:
            loader._upcoming = Place(self._number + 1)
        loader._place = None

    def _ends_at(self, sign: Sign) -> bool:
        """Take note of `sign`. True if the run has nothing more to give, in any epoch."""
        loader = self._loader
        if sign is Sign.END:
            restored = loader._from_lightning and loader._from_lightning[1]
            at_once = bool(restored and restored.cursor) and loader._place is restored
            self._go_on()
            # Lightning counts an epoch as done at its last batch, so what it resumes from there is the next.
            self._ended, loader._restored, loader._place = not at_once, at_once, loader._upcoming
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
