"""`Pipeline`: the methods that check their arguments and record operations in a recipe."""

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
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, Self, TypedDict, TypeVar, Unpack, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from headrace.execution import Options, Runtime
from headrace.explain import plan_text
from headrace.formats.paths import absolute
from headrace.formats.urls import scrubbed
from headrace.memory.devices import device_name
from headrace.ops.batch import Batch
from headrace.ops.cache import Cache
from headrace.ops.concat import Concat
from headrace.ops.delivery import Prefetch, ToDevice, device_of
from headrace.ops.flat_map import FlatMap
from headrace.ops.map import Filter, Map
from headrace.ops.mix import UNTIL, Mix, are_weights
from headrace.ops.pack.bucket import Bucket
from headrace.ops.pack.indexed import indexed_pack
from headrace.ops.pack.rows import Packing
from headrace.ops.pack.windows import WINDOW
from headrace.ops.repeat import Repeat
from headrace.ops.sample import Sample, as_indices
from headrace.ops.select import Select
from headrace.ops.shard import Shard
from headrace.ops.shuffle import Shuffle
from headrace.ops.slice import Skip, Take
from headrace.ops.source import start_of
from headrace.ops.stage import Stage
from headrace.ops.unordered import Unordered, check_order, is_unordered
from headrace.ops.zip import Zip
from headrace.plan.recipe import Op, Recipe, Start
from headrace.plan.state import check_format, epoch_of
from headrace.plan.text import declared, is_async, name_of
from headrace.run import Run, T_co
from headrace.runtime.step import AUTO
from headrace.runtime.values import copied
from headrace.source_epochs import SourceEpochs
from headrace.workers.launchers import usable_cpus
from headrace.workers.process import Pool

On = Literal["process", "thread", "loop", "ray"]
Concurrency = int | Literal["auto"] | None
Last = Literal["keep", "drop", "pad"]

_ON_CHOICES = (None, "process", "thread", "loop", "ray")
_LAST_CHOICES = ("keep", "drop", "pad")
_COUNT_LIMIT = 2**62


U = TypeVar("U")
_Items = Iterable[U] | AsyncIterable[U]
_Rng = np.random.Generator


class _Indexed(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


class _Placement(TypedDict, total=False):
    on: On | None
    concurrency: Concurrency
    ordered: bool
    retries: int


class Pipeline(Generic[T_co]):
    """An immutable description of how to read and prepare data. Each method returns a new pipeline.

    Iterate over it, or call `open` for a run with options. Every method raises `ValueError` for a bad
    argument.

    Args:
        source: An indexed source, which has `__len__` and `__getitem__`, or a stream: an iterable, an async
            iterable, or a function that returns one.
        seed: Fixes every shuffle and random draw.
        on: Where the source is read. With `"process"`, a stream is read in a worker of its own, with the
            global random generators seeded. With `"ray"`, every node must share the source's files.

    Raises:
        ValueError: `source` is a path, a dict or something else that is not a source.

    Example:
        >>> pipe = hr.Pipeline(range(5)).map(lambda n: n * n).batch(2)
        >>> [batch.tolist() for batch in pipe]
        [[0, 1], [4, 9], [16]]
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
            raise ValueError(
                f"{_safe_repr(source)} is not a source. For files, use one from headrace.formats"
            )
        if isinstance(source, dict):
            raise ValueError("a dict is not a source. For a dict of arrays, use formats.Arrays(**arrays)")
        if isinstance(source, Pipeline) and is_unordered(source._recipe):
            raise ValueError(
                "a pipeline with ordered=False cannot be a source, since a resume would replay it in another "
                "order. Add the steps to that pipeline itself."
            )
        if not isinstance(seed, Integral):
            raise ValueError(f"seed must be an integer, not {_safe_repr(seed)}")
        on = _choice("on", on, _ON_CHOICES)
        start = source if isinstance(source, Start) else start_of(source, on)
        self._recipe: Recipe = Recipe(start, int(seed) % 2**64)
        self._loops: int = 0

    def _then(self, *operations: Op) -> Self:
        pipeline = copy.copy(self)
        pipeline._loops = 0
        for operation in operations:
            check_order(pipeline._recipe, operation)
            pipeline._recipe = pipeline._recipe.then(operation)
        return pipeline

    def shuffle(self, buffer: int | None = None) -> Self:
        """Put the items in a random order, which differs in each epoch.

        Args:
            buffer: Shuffle within a window of this many items. By default all the items are permuted.

        Raises:
            ValueError: There is no `buffer`, and the pipeline is not indexed, or an earlier step is
                `repeat`, `batch`, `filter`, `flat_map` or `stage`.

        Example:
            >>> sorted(hr.Pipeline(range(5)).shuffle())
            [0, 1, 2, 3, 4]
        """
        if buffer is None:
            check_order(self._recipe, Shuffle(None))
        if buffer is None and (not self._recipe.folds or self._recipe.has(Repeat)):
            raise ValueError(
                "shuffle needs a buffer on a stream, and after repeat, batch, filter, flat_map, stage or "
                "mix. Shuffle earlier, or pass buffer=."
            )
        return self._then(Shuffle(None if buffer is None else _count("buffer", buffer, 1)))

    def sample(self, indices: ArrayLike | Callable[[int, np.random.Generator], ArrayLike]) -> Self:
        """Keep only the items at some indices, in the order given. An index may repeat.

        Args:
            indices: A sequence, or `fn(epoch, rng)`, which returns one of the same length for each epoch.

        Raises:
            ValueError: The source is not indexed, or an earlier step is `batch`, `filter`, `flat_map` or
                `stage`.

        Example:
            >>> list(hr.Pipeline(["a", "b", "c"]).sample([2, 0, 0]))
            ['c', 'a', 'a']
        """
        if not self._recipe.folds:
            raise ValueError(
                "sample needs an indexed source, and comes before batch, filter, flat_map and stage"
            )
        return self._then(Sample(indices if callable(indices) else as_indices(indices)))

    def shard(self, rank: int | None = None, world_size: int | None = None, *, last: Last = "pad") -> Self:
        """Keep one rank's share of the items: one in every `world_size`.

        A table of many row groups that is not shuffled is first cut into lanes, which take turns, so that
        ranks do not decode each other's groups. With `lanes=1`, the source is dealt out in its own order.

        Args:
            rank: This process's rank. The default comes from `torch.distributed` or the launcher.
            world_size: The number of ranks, with its default from the same place.
            last: How to give all ranks equally many items. `"pad"` adds repeats whose mask is False,
                `"drop"` leaves the remainder out, and `"keep"` lets the counts differ. If a later step
                changes the count, the ranks agree on the end through `torch.distributed`.

        Raises:
            ValueError: `rank` is not less than `world_size`. Ranks that must agree, and have no
                `torch.distributed`, are refused when the run starts.

        Example:
            >>> list(hr.Pipeline(range(5)).shard(rank=1, world_size=2, last="keep"))
            [1, 3]
        """
        shard = Shard(
            None if rank is None else _count("rank", rank, 0),
            None if world_size is None else _count("world_size", world_size, 1),
            _choice("last", last, _LAST_CHOICES),
        )
        if rank is not None and world_size is not None:
            shard.resolved()
        return self._then(shard)

    def repeat(self, epochs: int | None = None) -> Self:
        """Run all the earlier steps again, with new shuffles and draws each time.

        Args:
            epochs: How many times in all. By default, for ever.

        Raises:
            ValueError: The source can be read only once, as a generator object can.

        Example:
            >>> list(hr.Pipeline(range(2)).repeat(2))
            [0, 1, 0, 1]
        """
        if self._recipe.one_shot:
            raise ValueError("this stream can be read only once. To repeat it, pass a function that makes it")
        return self._then(Repeat(None if epochs is None else _count("epochs", epochs, 0)))

    def take(self, n: int) -> Self:
        """Keep only the first items.

        Args:
            n: How many to keep.

        Example:
            >>> list(hr.Pipeline(range(5)).take(2))
            [0, 1]
        """
        return self._then(Take(_count("n", n, 0)))

    def skip(self, n: int) -> Self:
        """Leave out the first items.

        Args:
            n: How many to leave out.

        Example:
            >>> list(hr.Pipeline(range(5)).skip(2))
            [2, 3, 4]
        """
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
        ordered: bool = True,
        retries: int = 0,
    ) -> "Pipeline[Any]":
        """Apply functions to each item. The calls run in parallel, and by default the items keep their order.

        Args:
            *fns: Functions or built-in transforms, which are applied in turn.
            on: `"process"`, `"thread"`, `"loop"` or `"ray"`. By default a plain function runs in worker
                processes, and an `async def` on the loop.
            concurrency: How many calls run at once, or with `on="ray"` the number of actors. With `"auto"`,
                calls that mostly wait grow in number for as long as that speeds them up.
            rng: Call `fn(item, generator)`, with a NumPy generator that is seeded for the item.
            ordered: With False, each item is delivered as soon as its call ends. A resume is still exact.
            retries: How many more times to call a function that raises, with the same item and draws, after
                a wait that doubles each time.

        Raises:
            ValueError: A function cannot run where `on` says, or cannot run after `to_device`.

        Example:
            >>> list(hr.Pipeline([-1, 2]).map(abs, str, on="thread"))
            ['1', '2']
        """
        if not fns:
            raise ValueError("map needs at least one function")
        calls = (self._function_ops(Map, fn, on, concurrency, rng, ordered, retries) for fn in fns)
        return self._then(*chain.from_iterable(calls))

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
        ordered: bool = True,
        retries: int = 0,
    ) -> Self:
        """Keep only the items for which a function returns true.

        Args:
            fn: The function.
            on: As for `map`.
            concurrency: As for `map`.
            rng: As for `map`.
            ordered: As for `map`.
            retries: As for `map`.

        Example:
            >>> list(hr.Pipeline(range(5)).filter(lambda n: n % 2))
            [1, 3]
        """
        return self._then(*self._function_ops(Filter, fn, on, concurrency, rng, ordered, retries))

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
        ordered: bool = True,
        retries: int = 0,
    ) -> "Pipeline[Any]":
        """Replace each item with any number of items.

        Args:
            fn: A function that returns or yields the new items.
            on: As for `map`.
            concurrency: As for `map`.
            rng: As for `map`.
            ordered: As for `map`.
            retries: As for `map`.

        Example:
            >>> list(hr.Pipeline(["a b", "", "c"]).flat_map(str.split))
            ['a', 'b', 'c']
        """
        return self._then(*self._function_ops(FlatMap, fn, on, concurrency, rng, ordered, retries))

    def _function_ops(
        self,
        kind: Any,
        fn: Any,
        on: On | None,
        concurrency: Concurrency,
        rng: bool,
        ordered: bool,
        retries: int,
    ) -> list[Op]:
        if (on_host := _host_step_in(fn)) is not None:
            self._refuse_on_device(name_of(on_host))
        _callable(fn)
        _choice("on", on, _ON_CHOICES)
        if is_async(fn) and on not in (None, "loop"):
            raise ValueError(f"{name_of(fn)} is an `async def`, so it runs on the loop, not on={on!r}")
        if on is not None or is_async(fn):
            self._refuse_on_device("a function with `on`, or an `async def`,")
        if isinstance(concurrency, str) and concurrency == "auto":
            if on == "ray":
                raise ValueError("concurrency='auto' is not for on='ray': give a number of actors, or none")
            concurrency = AUTO
        elif concurrency is not None:
            concurrency = _count("concurrency", concurrency, 1)
        if not _choice("ordered", ordered, (True, False)):
            self._refuse_on_device("a function with ordered=False")
        call = kind(fn, on, concurrency, bool(rng), _count("retries", retries, 0), bool(ordered))
        return [call] if ordered else [Unordered(), call]

    def select(self, *fields: Hashable, **renames: Hashable) -> "Pipeline[Any]":
        """Keep some fields of each item, as a tuple or as a dict with new names.

        Args:
            *fields: The fields of the tuple.
            **renames: The fields of the dict, as `new="old"`.

        Raises:
            ValueError: Both kinds of argument are given, or neither is.

        Example:
            >>> pipe = hr.Pipeline([{"x": 1, "y": 2}])
            >>> list(pipe.select("y", "x")), list(pipe.select(label="y"))
            ([(2, 1)], [{'label': 2}])
        """
        if bool(fields) == bool(renames):
            raise ValueError("select takes either field names, for a tuple, or keywords, for a dict")
        for name in fields or renames.values():
            if not isinstance(name, Hashable):
                raise ValueError(f"select takes each field name as an argument, not {_safe_repr(name)}")
        return self._then(Select(fields or renames))

    def stage(self, fn: Callable[[AsyncIterator[T_co]], AsyncIterable[U]]) -> "Pipeline[U]":
        """Pass all the items, in order, through an async generator that runs on the loop.

        Args:
            fn: An `async def` that takes an async iterator of the items, and yields new items. If it is an
                object with `state_dict` and `load_state_dict`, a resume goes on from a recent state of it.
                Over a one-shot stream it needs those methods if the run's state is ever taken.

        Raises:
            ValueError: It comes after `to_device`, or the object's state is not fit for JSON.

        Example:
            >>> async def running_total(items):
            ...     total = 0
            ...     async for item in items:
            ...         yield (total := total + item)
            >>> list(hr.Pipeline([1, 2, 3]).stage(running_total))
            [1, 3, 6]
        """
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
        """Collate items into batches. Numbers and arrays are stacked, and dicts become a `Batch`.

        Args:
            size: The number of items in a batch.
            last: What happens to a short final batch: `"keep"`, `"drop"`, or `"pad"`, which fills it with
                repeats whose mask is False.
            max_wait: Seconds after which a slow stream's batch is delivered short.
            pad_value: Pads arrays of unequal shape. It is one value, or a dict with a value for each field.
            collate: A function from the list of items to the batch, in place of the default collation.

        Raises:
            ValueError: Both `pad_value` and `collate` are given, or it comes after `to_device`.

        Example:
            >>> rows = [np.array([1, 2]), np.array([3]), np.array([4])]
            >>> [batch.tolist() for batch in hr.Pipeline(rows).batch(2, pad_value=0)]
            [[[1, 2], [3, 0]], [[4]]]
        """
        self._refuse_on_device("batch")
        if collate is not None and _callable(collate) and pad_value is not None:
            raise ValueError("pass pad_value or collate, not both: a collate function does its own padding")
        max_wait = None if max_wait is None else _seconds("max_wait", max_wait, allow_zero=True)
        return self._then(
            Batch(_count("size", size, 1), _choice("last", last, _LAST_CHOICES), max_wait, pad_value, collate)
        )

    def pack(
        self,
        length: int,
        *,
        field: Hashable = "input_ids",
        how: Literal["best_fit", "concat"] = "best_fit",
        long: Literal["split", "truncate", "error"] = "split",
        pad_value: Any = 0,
        window: int = WINDOW,
    ) -> "Pipeline[dict[Any, Any]]":
        """Lay documents side by side in rows of one length, with `segment_ids` and `position_ids`.

        Segments count from 1, and 0 is padding. Other arrays as long as `field` are packed beside it, and the
        remaining fields are left out. Items whose mask is False are not packed. Straight after a source that
        knows its lengths, or after its `shuffle()`, the result is indexed.

        Args:
            length: The number of tokens in a row.
            field: The name of each document's array or list of tokens.
            how: `"best_fit"` keeps a document whole if it fits in a row. `"concat"` fills every row but the
                last, by cutting documents where a row ends.
            long: For a document that is longer than a row: `"split"` it, `"truncate"` it, or `"error"`,
                which makes it a bad sample.
            pad_value: The token that pads a row, or a dict with a value for each field. The default for any
                other field is 0, or -100 for `labels`.
            window: The most documents that wait to be packed together. Lower it for a slow stream.

        Raises:
            ValueError: It comes after `to_device`. After `batch`, it is refused when the run starts.

        Example:
            >>> documents = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
            >>> [row] = hr.Pipeline(documents).pack(6)
            >>> row["input_ids"].tolist(), row["segment_ids"].tolist(), row["position_ids"].tolist()
            ([5, 6, 7, 8, 9, 0], [1, 1, 1, 2, 2, 0], [0, 1, 2, 0, 1, 0])
        """
        self._refuse_on_device("pack")
        packing = Packing(
            *_window_options(field, pad_value, window),
            _count("length", length, 1),
            _choice("how", how, ("best_fit", "concat")),
            _choice("long", long, ("split", "truncate", "error")),
        )
        pipeline = cast("Pipeline[Any]", self._then(packing))
        pipeline._recipe = indexed_pack(self._recipe, packing) or pipeline._recipe
        return pipeline

    def bucket(
        self, budget: int, *, field: Hashable = "input_ids", pad_value: Any = 0, window: int = WINDOW
    ) -> "Pipeline[Any]":
        """In place of `batch`: collate items of like lengths into padded batches, which have `lengths`.

        Args:
            budget: The most that a batch's rows times its longest row may be. A longer item goes alone.
            field: The name of the array or list whose length counts.
            pad_value: The value that pads `field`, or a dict with a value for each field. The default for any
                other field is 0, or -100 for `labels`.
            window: The most items that wait to be sorted together. Lower it for a slow stream.

        Raises:
            ValueError: It comes after `to_device`. After `batch`, it is refused when the run starts.

        Example:
            >>> items = [{"input_ids": [1] * length} for length in (2, 6, 3, 5)]
            >>> sorted(batch["lengths"].tolist() for batch in hr.Pipeline(items).bucket(12))
            [[3, 2], [6, 5]]
        """
        self._refuse_on_device("bucket")
        return self._then(Bucket(*_window_options(field, pad_value, window), _count("budget", budget, 1)))

    def cache(self, path: str | os.PathLike[str] | None = None, key: str | None = None) -> Self:
        """Keep the items as they are at this step, so that later epochs skip the earlier steps.

        The earlier steps draw their random numbers as in epoch 0, so put augmentation after the cache.

        Args:
            path: A folder in which to keep the items, for later programs too. By default they stay in memory
                for as long as the pipeline lives. A cache on disk is rebuilt when its files, its code or its
                libraries change, and each run makes a few dozen of its samples again to compare them.
            key: With a key, that string alone names the cache in `path`, and nothing is checked. It is for
                steps that do not give the same result twice, and for a one-shot stream.

        Raises:
            ValueError: It comes after `to_device`, or has a `key` and no `path`. Or it would keep a one-shot
                stream on disk with no `key`.

        Example:
            >>> noise = hr.Pipeline(range(3)).map(lambda n, rng: rng.random(), rng=True, on="thread").cache()
            >>> list(noise) == list(noise)
            True
        """
        self._refuse_on_device("cache")
        if path is not None and not isinstance(path, str | os.PathLike):
            raise ValueError(f"path must name a folder, not {_safe_repr(path)}")
        if not isinstance(key, str | None):
            raise ValueError(f"key must be a string, not a {type(key).__name__}")
        if key is not None and path is None:
            raise ValueError("key names a cache on disk, so it needs a path")
        if key is None and path is not None and self._recipe.one_shot:
            raise ValueError(
                "a one-shot stream cannot be read again, so nothing can tell whether a cache on disk holds "
                "its items or another stream's. Name the cache with key=, give Pipeline the function that "
                "makes the stream, or cache in memory."
            )
        return self._then(Cache(None if path is None else Path(absolute(path or ".", "path")), key))

    def prefetch(self, n: int) -> Self:
        """Keep more items ready than the few that always are.

        Args:
            n: How many more.

        Example:
            >>> len(list(hr.Pipeline(range(100)).batch(10).prefetch(4)))
            10
        """
        return self._then(Prefetch(_count("n", n, 0)))

    def to_device(self, device: Any) -> "Pipeline[Any]":
        """Copy each item's arrays to a device, as CuPy arrays on a GPU. Later maps run on that device.

        Args:
            device: `"cpu"`, `"cuda"`, `"cuda:1"`, a `torch.device`, or `"auto"` for a GPU if one works.

        Raises:
            ValueError: The pipeline already has a `to_device`.

        Example:
            >>> [batch.tolist() for batch in hr.Pipeline(range(4)).batch(2).to_device("auto")]
            [[0, 1], [2, 3]]
        """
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
        max_ahead: int | None = None,
        join: bool = True,
        trace: str | os.PathLike[str] | None = None,
        epoch: int = 0,
    ) -> Run[T_co]:
        """Make a run of this pipeline. The run starts when it is entered with `with` or `async with`.

        Args:
            workers: A number of workers, or a `Pool`. The default is the CPUs that this process may use.
                With 0, your functions run in the consumer's thread.
            state: A run's `state_dict()`. The new run goes on from there, in that state's epoch.
            on_error: What a bad sample does. `"raise"` ends the run, `"skip"` leaves the sample out, and
                `"replace"` gives a good sample's data in its place, with a False mask.
            max_errors: How many distinct bad samples may be skipped or replaced. None is no limit.
            timeout: The seconds allowed for each call of your function or `__getitem__`.
            memory_limit: Roughly the most bytes of data that may wait for delivery.
            max_ahead: The most source items that may be taken and not yet delivered or dropped. The run
                refuses to start if a batch or a shuffle buffer needs more, and ends if a stage may hold more.
            join: False runs each step as a separate stage, which is slower and gives the same output.
            trace: A file for a timeline of the run, which Perfetto opens.
            epoch: Give the items that a `Loader` gives in this epoch.

        Raises:
            ValueError: `state` is malformed. A state from another pipeline is refused when the run starts.

        Example:
            >>> pipe = hr.Pipeline(["1", "two", "3"]).map(int, on="thread")
            >>> with pipe.open(on_error="skip") as run:
            ...     list(run), [error.key for error in run.errors]
            ([1, 3], [1])
        """
        if state is not None:
            check_format(state)
        options = Options(
            workers if workers is None or isinstance(workers, Pool) else _count("workers", workers, 0),
            None if state is None else copied(dict(state)),
            _choice("on_error", on_error, ("raise", "skip", "replace")),
            None if max_errors is None else _count("max_errors", max_errors, 0),
            None if timeout is None else _seconds("timeout", timeout),
            None if memory_limit is None else _count("memory_limit", memory_limit, 1),
            join,
            None if trace is None else absolute(trace, "trace"),
            epoch_of(state, epoch),
            None if max_ahead is None else _count("max_ahead", max_ahead, 1),
        )
        return Run(Runtime(self._recipe, options))

    def explain(self, *, workers: int | None = None) -> str:
        """Describe the stages that a run would have: what is fused, what runs where, and how it resumes.

        It lists the source's files, but reads no sample and starts no worker.

        Args:
            workers: The number of workers to plan for. The default is that of `open`.

        Example:
            >>> print(hr.Pipeline(range(8)).shuffle().map(str).explain(workers=2))
            Pipeline(range(0, 8), seed=0).shuffle().map(str)
            ...in processes, 2 at once...
        """
        workers = usable_cpus() if workers is None else _count("workers", workers, 0)
        return plan_text(self._recipe, workers)

    def __repr__(self) -> str:
        return str(self._recipe)

    def __iter__(self) -> Iterator[T_co]:
        """Run the pipeline with default options. Each loop over this object is its next epoch."""
        epoch, self._loops = self._loops, self._loops + 1
        if not epoch:
            self._source_epochs = SourceEpochs(self._recipe)
        self._source_epochs.propagate(epoch)
        yield from self._epoch(epoch)

    def _epoch(self, epoch: int) -> Iterator[T_co]:
        with self.open(epoch=epoch) as run:
            yield from run

    def __len__(self) -> int:
        """The number of items in a run. Under `on_error="skip"` there may be fewer.

        Raises:
            TypeError: The number cannot be known in advance, as with a stream or a `filter`.
        """
        return self._recipe.length()

    def __bool__(self) -> bool:
        return True


def mix(
    pipes: Iterable[Pipeline[U]],
    weights: Iterable[float],
    *,
    until: Literal["first", "all"] = "first",
    seed: int = 0,
) -> Pipeline[U]:
    """Make a pipeline that draws each item from one of several, at random.

    Args:
        pipes: The pipelines. They must be all batched, or all not batched.
        weights: The relative chance of drawing each pipeline. They may change at a resume.
        until: With `"first"`, the mix ends when it draws a pipeline that has ended, so `repeat` those that
            should not end it. With `"all"`, it goes on until every pipeline with a weight above 0 has ended.
        seed: Fixes the draws, and those of later steps.

    Raises:
        ValueError: The weights do not match the pipelines, or a pipeline has a `to_device` for a GPU.

    Example:
        >>> common, rare = hr.Pipeline(["a"]).repeat(), hr.Pipeline(["b"]).repeat()
        >>> round(list(hr.mix([common, rare], [4, 1]).take(10_000)).count("b") / 10_000, 1)
        0.2
        >>> sorted(hr.mix([common.take(3), rare.take(1)], [1, 9], until="all"))
        ['a', 'a', 'a', 'b']
    """
    recipes, weights = _recipes_of(pipes, "mix"), list(weights)
    if not are_weights(weights, len(recipes)):
        raise ValueError(
            f"mix needs {len(recipes)} weights, none negative and not all 0, not {_safe_repr(weights)}"
        )
    start: Any = Mix(recipes, tuple(map(float, weights)), _choice("until", until, UNTIL))
    return Pipeline(start, seed=seed)


def concat(pipes: Iterable[Pipeline[U]], *, seed: int | None = None) -> Pipeline[U]:
    """Make a pipeline that gives the items of several, one pipeline after another.

    If the pipelines are indexed, so is the result: `shuffle()` then permutes all their items together.

    Args:
        pipes: The pipelines. They must be all batched, or all not batched.
        seed: Fixes the draws of later steps. By default it is the first pipeline's.

    Raises:
        ValueError: A pipeline before the last never ends, or a pipeline has a `to_device` for a GPU.

    Example:
        >>> both = hr.concat([hr.Pipeline(["a", "b"]), hr.Pipeline(["c"])])
        >>> list(both), len(both), sorted(both.shuffle())
        (['a', 'b', 'c'], 3, ['a', 'b', 'c'])
    """
    recipes = _recipes_of(pipes, "concat")
    start: Any = Concat(recipes)
    return Pipeline(start, seed=recipes[0].seed if seed is None else seed)


def zip(pipes: Iterable[Pipeline[Any]], *, seed: int | None = None) -> Pipeline[tuple[Any, ...]]:
    """Make a pipeline of tuples, with one item of each of several pipelines. It ends with the shortest.

    If the pipelines are indexed, so is the result: `shuffle()` then permutes the tuples. Each pipeline gives
    what it would alone, so two with the same seed and steps make the same draws.

    Args:
        pipes: The pipelines.
        seed: Fixes the draws of later steps. By default it is the first pipeline's.

    Raises:
        ValueError: Two pipelines read the same iterator, or a pipeline has a `to_device` for a GPU.

    Example:
        >>> list(hr.zip([hr.Pipeline(["a", "b"]), hr.Pipeline(range(5))]))
        [('a', 0), ('b', 1)]
    """
    recipes = _recipes_of(pipes, "zip")
    start: Any = Zip(recipes)
    return Pipeline(start, seed=recipes[0].seed if seed is None else seed)


def _recipes_of(pipes: Iterable[Pipeline[Any]], name: str) -> tuple[Recipe, ...]:
    pipes = [] if isinstance(pipes, Pipeline) else list(pipes)
    if not pipes or not all(isinstance(pipe, Pipeline) for pipe in pipes):
        raise ValueError(f"{name} needs a list of one or more pipelines")
    for pipe in pipes:
        pipe._refuse_on_device(name)
    return tuple(pipe._recipe for pipe in pipes)


def _safe_repr(value: Any) -> str:
    return scrubbed(repr(value)[:2000])[:200]


def _host_step_in(fn: Any) -> Any:
    """A step that works only on the host: `fn`, or one inside a list, partial, `Apply` or `Compose`."""
    if declared(fn, "decodes_files", False) or declared(fn, "needs_host", False):
        return fn
    if isinstance(fn, list | tuple):
        return next(filter(None, map(_host_step_in, fn)), None)
    held = getattr(fn, "__dict__", {})
    inner = fn.func if isinstance(fn, partial) else held.get("fn", held.get("transforms"))
    return None if inner is None else _host_step_in(inner)


def _count(name: str, value: Any, least: int) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or not least <= int(value) < _COUNT_LIMIT:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {_safe_repr(value)}")
    return int(value)


def _window_options(field: Any, pad_value: Any, window: Any) -> tuple[Hashable, Any, int]:
    if not isinstance(field, Hashable):
        raise ValueError(f"field must be one name, not {_safe_repr(field)}")
    values = pad_value.values() if isinstance(pad_value, Mapping) else [pad_value]
    if not all(isinstance(value, Real | np.bool_) for value in values):
        raise ValueError(f"pad_value must be a number, or a dict of numbers, not {_safe_repr(pad_value)}")
    return (
        field,
        dict(pad_value) if isinstance(pad_value, Mapping) else pad_value,
        _count("window", window, 1),
    )


def _seconds(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= math.inf or (value == 0 and not allow_zero):
        raise ValueError(f"{name} must be a positive number of seconds, not {_safe_repr(value)}")
    return float(value)


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{name} must be one of {listed}, not {_safe_repr(value)}")
    return value


def _callable(fn: Any) -> Any:
    if not callable(fn):
        raise ValueError(f"expected a function, not {_safe_repr(fn)}")
    if isinstance(fn, type) and hasattr(fn, "reads_images"):  # A transform's class, and not an instance.
        raise ValueError(f"{fn.__name__} is a class. Pass {fn.__name__}(...)")
    return fn
