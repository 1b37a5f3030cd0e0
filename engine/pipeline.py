"""The pipeline: an immutable recipe."""

import copy
import math
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
)
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, Self, TypedDict, TypeVar, Unpack, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from headrace.execution import Options, Runtime
from headrace.explain import plan_text
from headrace.formats.paths import absolute
from headrace.formats.source import is_ours
from headrace.formats.urls import scrubbed
from headrace.memory.devices import device_name
from headrace.ops.batch import Batch
from headrace.ops.cache import Cache
from headrace.ops.delivery import Prefetch, ToDevice, device_of
from headrace.ops.flat_map import FlatMap
from headrace.ops.map import Filter, Map
from headrace.ops.mix import Mix
from headrace.ops.repeat import Repeat
from headrace.ops.sample import Sample, as_indices
from headrace.ops.select import Select
from headrace.ops.shard import Shard
from headrace.ops.shuffle import Shuffle
from headrace.ops.slice import Skip, Take
from headrace.ops.source import start_of
from headrace.ops.stage import Stage
from headrace.plan.recipe import Op, Recipe, Start
from headrace.plan.state import check_format, epoch_of
from headrace.plan.text import is_async, name_of
from headrace.run import Run, T_co
from headrace.runtime.step import AUTO
from headrace.source_epochs import SourceEpochs
from headrace.transforms import Apply, DecodeImage
from headrace.workers.launchers import usable_cpus
from headrace.workers.pool import Pool

On = Literal["process", "thread", "loop", "ray"]
Concurrency = int | Literal["auto"] | None
Last = Literal["keep", "drop", "pad"]

_PLACES = (None, "process", "thread", "loop", "ray")
_LASTS = ("keep", "drop", "pad")
_LARGEST = 2**62


U = TypeVar("U")
_Items = Iterable[U] | AsyncIterable[U]
_Rng = np.random.Generator


class _Indexed(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


class _Placement(TypedDict, total=False):
    on: On | None
    concurrency: Concurrency


class Pipeline(Generic[T_co]):
    """A recipe over a source. Each method returns a new pipeline, and their order matters.

    A source is indexed (it has `__len__` and `__getitem__`) or a stream: an iterable, an async iterable, or
    a function that returns one. `on` says where an indexed source is read; with `"process"`, a stream is
    read in a worker of its own, with the global random generators seeded. With `"ray"`, Ray's actors read the
    source, so every node must share its files.
    """

    @overload
    def __init__(self, source: _Indexed[T_co], *, seed: int = 0, on: On | None = None) -> None: ...

    @overload
    def __init__(self, source: _Items[T_co], *, seed: int = 0, on: On | None = None) -> None: ...

    @overload
    def __init__(
        self, source: Callable[[], _Items[T_co]], *, seed: int = 0, on: On | None = None
    ) -> None: ...

    def __init__(self, source: Any, *, seed: int = 0, on: On | None = None) -> None:
        if isinstance(source, str | bytes | os.PathLike):
            raise ValueError(f"{_shown(source)} is not a source. For files, use one from headrace.formats")
        if isinstance(source, dict):
            raise ValueError("a dict is not a source. For a dict of arrays, use formats.Arrays(**arrays)")
        if not isinstance(seed, Integral):
            raise ValueError(f"seed must be an integer, not {_shown(seed)}")
        on = _choice("on", on, _PLACES)
        start = source if isinstance(source, Start) else start_of(source, on)
        self._recipe: Recipe = Recipe(start, int(seed) % 2**64)
        self._loops: int = 0

    def _then(self, *operations: Op) -> Self:
        pipeline = copy.copy(self)
        pipeline._recipe, pipeline._loops = self._recipe.then(*operations), 0
        return pipeline

    def shuffle(self, buffer: int | None = None) -> Self:
        """A new permutation of everything, each epoch; or, with `buffer`, a window of that many items."""
        if buffer is None and (not self._recipe.folds or self._recipe.has(Repeat)):
            raise ValueError(
                "shuffle needs a buffer on a stream, and after repeat, batch, filter, flat_map, stage or "
                "mix. Shuffle earlier, or pass buffer=."
            )
        return self._then(Shuffle(None if buffer is None else _count("buffer", buffer, 1)))

    def sample(self, indices: ArrayLike | Callable[[int, np.random.Generator], ArrayLike]) -> Self:
        """Only these rows, in this order: a sequence, or `fn(epoch, rng)` for one of constant length."""
        if not self._recipe.folds:
            raise ValueError(
                "sample needs an indexed source, and comes before batch, filter, flat_map and stage"
            )
        return self._then(Sample(indices if callable(indices) else as_indices(indices)))

    def shard(self, rank: int | None = None, world_size: int | None = None, *, last: Last = "pad") -> Self:
        """One item in every `world_size`. The defaults come from torch.distributed or the environment."""
        shard = Shard(
            None if rank is None else _count("rank", rank, 0),
            None if world_size is None else _count("world_size", world_size, 1),
            _choice("last", last, _LASTS),
        )
        if rank is not None and world_size is not None:
            shard.resolved()
        return self._then(shard)

    def repeat(self, epochs: int | None = None) -> Self:
        """Everything so far, `epochs` times or for ever."""
        if self._recipe.one_shot:
            raise ValueError("this stream can be read only once. To repeat it, pass a function that makes it")
        return self._then(Repeat(None if epochs is None else _count("epochs", epochs, 0)))

    def take(self, n: int) -> Self:
        """Only the first `n` items."""
        return self._then(Take(_count("n", n, 0)))

    def skip(self, n: int) -> Self:
        """All but the first `n` items."""
        return self._then(Skip(_count("n", n, 0)))

    @overload
    def map(
        self,
        fn: Callable[[T_co], Awaitable[U]],
        /,
        *,
        rng: Literal[False] = False,
        **placement: Unpack[_Placement],
    ) -> "Pipeline[U]": ...

    @overload
    def map(
        self, fn: Callable[[T_co], U], /, *, rng: Literal[False] = False, **placement: Unpack[_Placement]
    ) -> "Pipeline[U]": ...

    @overload
    def map(
        self,
        fn: Callable[[T_co, _Rng], Awaitable[U]],
        /,
        *,
        rng: Literal[True],
        **placement: Unpack[_Placement],
    ) -> "Pipeline[U]": ...

    @overload
    def map(
        self, fn: Callable[[T_co, _Rng], U], /, *, rng: Literal[True], **placement: Unpack[_Placement]
    ) -> "Pipeline[U]": ...

    @overload
    def map(
        self,
        fn: Callable[..., Any],
        then: Callable[..., Any],
        /,
        *more: Callable[..., Any],
        rng: bool = False,
        **placement: Unpack[_Placement],
    ) -> "Pipeline[Any]": ...

    def map(
        self,
        *fns: Callable[..., Any],
        on: On | None = None,
        concurrency: Concurrency = None,
        rng: bool = False,
    ) -> "Pipeline[Any]":
        """Apply each function in turn. With `rng`, it is called as `fn(item, generator)`.

        Your functions run in worker processes, and an `async def` on the loop, unless `on` says otherwise.
        With `on="ray"` they run in `concurrency` actors of the Ray that you are connected to.
        With `concurrency="auto"`, calls that mostly wait grow in number while that speeds them up.
        """
        if not fns:
            raise ValueError("map needs at least one function")
        return self._then(*(self._function(Map, fn, on, concurrency, rng) for fn in fns))

    @overload
    def filter(
        self, fn: Callable[[T_co], object], *, rng: Literal[False] = False, **placement: Unpack[_Placement]
    ) -> Self: ...

    @overload
    def filter(
        self, fn: Callable[[T_co, _Rng], object], *, rng: Literal[True], **placement: Unpack[_Placement]
    ) -> Self: ...

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        on: On | None = None,
        concurrency: Concurrency = None,
        rng: bool = False,
    ) -> Self:
        """Only the items for which `fn` is true."""
        return self._then(self._function(Filter, fn, on, concurrency, rng))

    @overload
    def flat_map(
        self,
        fn: Callable[[T_co], _Items[U] | Awaitable[Iterable[U]]],
        *,
        rng: Literal[False] = False,
        **placement: Unpack[_Placement],
    ) -> "Pipeline[U]": ...

    @overload
    def flat_map(
        self,
        fn: Callable[[T_co, _Rng], _Items[U] | Awaitable[Iterable[U]]],
        *,
        rng: Literal[True],
        **placement: Unpack[_Placement],
    ) -> "Pipeline[U]": ...

    def flat_map(
        self,
        fn: Callable[..., Any],
        *,
        on: On | None = None,
        concurrency: Concurrency = None,
        rng: bool = False,
    ) -> "Pipeline[Any]":
        """In place of each item, all that `fn` returns or yields for it."""
        return self._then(self._function(FlatMap, fn, on, concurrency, rng))

    def _function(self, kind: Any, fn: Any, on: On | None, concurrency: Concurrency, rng: bool) -> Any:
        if _decodes(fn):
            self._refuse_on_device("DecodeImage")
        _callable(fn)
        _choice("on", on, _PLACES)
        if is_async(fn) and on not in (None, "loop"):
            raise ValueError(f"{name_of(fn)} is an `async def`, so it runs on the loop, not on={on!r}")
        if on is not None or is_async(fn):
            self._refuse_on_device("a function with `on`, or an `async def`,")
        if isinstance(concurrency, str) and concurrency == "auto":
            if on == "ray":
                raise ValueError("concurrency='auto' is not for on='ray': give a number of actors, or none")
            return kind(fn, on, AUTO, bool(rng))
        return kind(fn, on, None if concurrency is None else _count("concurrency", concurrency, 1), bool(rng))

    def select(self, *fields: Hashable, **renames: Hashable) -> "Pipeline[Any]":
        """A tuple of `fields`, or a dict with the names on the left of `renames`."""
        if bool(fields) == bool(renames):
            raise ValueError("select takes either field names, for a tuple, or keywords, for a dict")
        for name in fields or renames.values():
            if not isinstance(name, Hashable):
                raise ValueError(f"select takes each field name as an argument, not {_shown(name)}")
        return self._then(Select(fields or renames))

    def stage(self, fn: Callable[[AsyncIterator[T_co]], AsyncIterable[U]]) -> "Pipeline[U]":
        """A stage of your own, on the loop: `async def fn(items)` iterates the items, and yields its own."""
        self._refuse_on_device("stage")
        return cast("Pipeline[U]", self._then(Stage(_callable(fn))))

    def batch(
        self,
        size: int,
        *,
        last: Last = "keep",
        max_wait: float | None = None,
        pad_value: Any = None,
        collate: Callable[[list[T_co]], Any] | None = None,
    ) -> "Pipeline[Any]":
        """Collate `size` items at a time.

        `last` is for a short final batch, and `max_wait` seconds flushes a slow stream's. `pad_value`, one
        or a dict by field, pads unequal shapes. `collate` takes the list of items, in place of all that.
        """
        self._refuse_on_device("batch")
        if collate is not None and _callable(collate) and pad_value is not None:
            raise ValueError("pass pad_value or collate, not both: a collate function does its own padding")
        max_wait = None if max_wait is None else _seconds("max_wait", max_wait, allow_zero=True)
        return self._then(
            Batch(_count("size", size, 1), _choice("last", last, _LASTS), max_wait, pad_value, collate)
        )

    def cache(self, path: str | os.PathLike[str] | None = None) -> Self:
        """Keep each sample as it is here, in memory or in the folder `path`. Its draws are epoch 0's."""
        self._refuse_on_device("cache")
        if path is not None and not isinstance(path, str | os.PathLike):
            raise ValueError(f"path must name a folder, not {_shown(path)}")
        return self._then(Cache(None if path is None else Path(absolute(path or ".", "path"))))

    def prefetch(self, n: int) -> Self:
        """Keep `n` more of these items ready than the few that always are."""
        return self._then(Prefetch(_count("n", n, 0)))

    def to_device(self, device: Any) -> "Pipeline[Any]":
        """Deliver on `"cpu"`, `"cuda"`, `"cuda:1"`, a torch device or `"auto"`. Later maps run there."""
        if self._recipe.has(ToDevice):
            raise ValueError("a pipeline can have only one to_device")
        return self._then(ToDevice(device_name(device)))

    def _refuse_on_device(self, what: str) -> None:
        if device_of(self._recipe) != "cpu":
            raise ValueError(f"{what} cannot run on the device. Put it before to_device")

    def open(
        self,
        *,
        workers: int | Pool | None = None,
        state: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = 100,
        timeout: float | None = None,
        memory_limit: int | None = None,
        join: bool = True,
        trace: str | os.PathLike[str] | None = None,
        epoch: int = 0,
    ) -> Run[T_co]:
        """A run of this pipeline, which starts when it is entered.

        `workers` defaults to the CPUs that this process may use; 0 runs your functions in the consumer's
        thread. `timeout` is seconds for each call of a function, and `memory_limit` bytes of data not yet
        delivered. With `join=False`, every step is a stage apart: slower, with the same output. `trace`
        names a file for a timeline of the run, which Perfetto opens. The run gives what a Loader would in
        `epoch`, or goes on from `state`, in that state's epoch.
        """
        if state is not None:
            check_format(state)
        options = Options(
            workers if workers is None or isinstance(workers, Pool) else _count("workers", workers, 0),
            copy.deepcopy(state),
            _choice("on_error", on_error, ("raise", "skip", "replace")),
            None if max_errors is None else _count("max_errors", max_errors, 0),
            None if timeout is None else _seconds("timeout", timeout),
            None if memory_limit is None else _count("memory_limit", memory_limit, 1),
            join,
            None if trace is None else absolute(trace, "trace"),
            epoch_of(state, epoch),
        )
        return Run(Runtime(self._recipe, options))

    def explain(self, *, workers: int | None = None) -> str:
        """The stages that this compiles to: what is fused, what runs where, and how it resumes.

        It lists the source's files, but reads no sample and starts no worker.
        """
        workers = usable_cpus() if workers is None else _count("workers", workers, 0)
        return plan_text(self._recipe, workers)

    def __repr__(self) -> str:
        return str(self._recipe)

    def __iter__(self) -> Iterator[T_co]:
        """Each loop that starts is this object's next epoch, as with a Loader."""
        epoch, self._loops = self._loops, self._loops + 1
        if not epoch:
            self._source_epochs = SourceEpochs(self._recipe)
        self._source_epochs.pass_on(epoch)
        yield from self._epoch(epoch)

    def _epoch(self, epoch: int) -> Iterator[T_co]:
        with self.open(epoch=epoch) as run:
            yield from run

    def __len__(self) -> int:
        """The items that a run yields; under `on_error="skip"`, at most this many."""
        return self._recipe.length()

    def __bool__(self) -> bool:
        return True


def mix(pipes: Iterable[Pipeline[U]], weights: Iterable[float], *, seed: int = 0) -> Pipeline[U]:
    """Draw each item from one of `pipes`, by weight. It ends when a draw finds its pipeline at an end."""
    pipes, weights = [] if isinstance(pipes, Pipeline) else list(pipes), list(weights)
    if not pipes or not all(isinstance(pipe, Pipeline) for pipe in pipes):
        raise ValueError("mix needs a list of one or more pipelines")
    numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights)
    if len(weights) != len(pipes) or not numbers or not any(weights):
        raise ValueError(
            f"mix needs {len(pipes)} weights, none negative and not all 0, not {_shown(weights)}"
        )
    for pipe in pipes:
        pipe._refuse_on_device("mix")
    start: Any = Mix(tuple(pipe._recipe for pipe in pipes), tuple(map(float, weights)))
    return Pipeline(start, seed=seed)


def _shown(value: Any) -> str:
    return scrubbed(repr(value)[:2000])[:200]


def _decodes(fn: Any) -> bool:
    """Whether it is `DecodeImage`, or holds one as a list, a partial or torchvision's `Compose` does."""
    if isinstance(fn, list | tuple):
        return any(map(_decodes, fn))
    inner = fn.func if isinstance(fn, partial) else fn.fn if isinstance(fn, Apply) else None
    inner = inner or getattr(fn, "__dict__", {}).get("transforms")
    return isinstance(fn, DecodeImage) or (inner is not None and _decodes(inner))


def _count(name: str, value: Any, least: int) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or not least <= int(value) < _LARGEST:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {_shown(value)}")
    return int(value)


def _seconds(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= math.inf or (value == 0 and not allow_zero):
        raise ValueError(f"{name} must be a positive number of seconds, not {_shown(value)}")
    return float(value)


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, filter(None, choices)))}, not {_shown(value)}"
        )
    return value


def _callable(fn: Any) -> Any:
    if not callable(fn):
        raise ValueError(f"expected a function, not {_shown(fn)}")
    if isinstance(fn, type) and is_ours(fn):
        raise ValueError(f"{fn.__name__} is a class. Pass {fn.__name__}(...)")
    return fn
