"""Caffe's Net, with only its data layers."""

import asyncio
import logging
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import anyio
import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace import Error, Pipeline
from headrace.caffe import prototxt
from headrace.caffe.assembly import Assembly
from headrace.caffe.blob import Blob
from headrace.caffe.errors import LayerError
from headrace.caffe.layer import Layer, Setting, title_of
from headrace.caffe.layers.base import BasePrefetchingDataLayer, feed_of, finish_setup
from headrace.caffe.layers.feed import Feed
from headrace.caffe.layers.in_memory import DummyDataLayer, InputLayer, MemoryDataLayer
from headrace.caffe.parameters import NetState, build
from headrace.caffe.synced_memory import place, preserve
from headrace.runtime.waiting import completion

_log = logging.getLogger("headrace")

# A forward of any other layer may write to the arrays that the last one gave out.
_NEVER_IN_PLACE = BasePrefetchingDataLayer, DummyDataLayer, InputLayer, MemoryDataLayer


class _Unclaimed(NamedTuple):
    """A forward that `aforward` began. If that is cancelled, the next call takes it over."""

    state_before: dict[str, Any]
    done: Future[None]


class Net:
    """The data layers of a prototxt, which start to prefetch at once. It passes over the other layers.

    `phase`, `stages` and `level` choose the layers. `sources` maps a layer's name to a batched Pipeline that
    takes its place. Without `strict`, unknown fields and unknown data layers are only warned of. A `Python`
    layer needs `allow_python`, because it imports what the file names.

    `blobs` has a Blob for each top, by name. `layers` is a list, `layer_dict` has them by name, and `inputs`
    names the tops of `Input` layers.
    """

    def __init__(
        self,
        prototxt_path: str | os.PathLike[str],
        phase: Any = "TRAIN",
        *,
        stages: Iterable[str] = (),
        level: int = 0,
        seed: int = 0,
        device: Any = "cpu",
        rank: int = 0,
        world_size: int = 1,
        sources: Mapping[str, Pipeline] | None = None,
        strict: bool = True,
        allow_python: bool = False,
    ) -> None:
        given = {"phase": phase, "seed": seed, "rank": rank, "world_size": world_size}
        setting = build(Setting, given, name="Net")
        stage = stages if isinstance(stages, str) else list(stages or ())
        state = build(NetState, {"phase": setting.phase, "level": level, "stage": stage}, name="Net")
        if not isinstance(sources, Mapping | None):
            raise ValueError(
                f"sources must map a layer's name to a Pipeline, not be a {type(sources).__name__}"
            )
        found = place(device or "cpu")
        self._gpu = None if isinstance(found, str) else found
        where = "cpu" if self._gpu is None else f"cuda:{self._gpu.index}"
        assembly = Assembly(setting, state, where, sources or {}, strict, allow_python)
        placed = assembly.layers(prototxt.read(prototxt_path))

        self.layers = [layer for layer, _ in placed]
        self.layer_dict = {layer.name: layer for layer in self.layers}
        self.blobs = {name: Blob(device=self._gpu) for layer in self.layers for name in layer.tops}
        self.inputs = [name for layer in self.layers if isinstance(layer, InputLayer) for name in layer.tops]
        self._wired = [
            (layer, [self.blobs.get(name) or Blob() for name in bottoms], [self.blobs[n] for n in layer.tops])
            for layer, bottoms in placed
        ]
        self._seed, self._closed = setting.seed, False
        self._turn, self._async_turn = threading.RLock(), asyncio.Lock()
        self._unclaimed: _Unclaimed | None = None
        self._helper = ThreadPoolExecutor(1, "aforward")  # Its thread starts with its first job.
        try:
            for layer, bottom, top in self._wired:
                layer.setup(bottom, top)
                finish_setup(layer, bottom, top)
                layer.reshape(bottom, top)
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise

    def forward(self, **inputs: ArrayLike) -> dict[str, Any]:
        """The next batch of each top, by name. Later forwards leave these arrays as they are.

        They are NumPy arrays, or CuPy arrays on a GPU. Keywords fill the blobs of `Input` layers.
        """
        with self._turn:
            self._check(inputs)
            self._undo_if_outdated(inputs)
            if self._unclaimed is None:
                self._step(inputs)
            else:
                self._claim(inputs)
            return self._outputs()

    async def aforward(self, **inputs: ArrayLike) -> dict[str, Any]:
        """`forward`, without blocking the loop. If it is cancelled, the next call gets its batch."""
        async with self._async_turn:
            self._check(inputs)
            await self._await_unclaimed()
            self._undo_if_outdated(inputs)
            if self._unclaimed is None:
                for feed in self._feeds():
                    await feed.apeek()
                self._unclaimed = _Unclaimed(self.state_dict(), self._helper.submit(self._step, inputs))
                inputs = {}
            await self._await_unclaimed()
            self._claim(inputs)
            return self._outputs()

    async def _await_unclaimed(self) -> None:
        if self._unclaimed is not None:
            await completion(self._unclaimed.done)
            self._check({})  # The Net may have been closed meanwhile.

    def _feeds(self) -> list[Feed]:
        return [feed for layer, _, _ in self._wired if (feed := feed_of(layer))]

    def _check(self, inputs: Mapping[str, Any]) -> None:
        if self._closed:
            raise Error("this Net is closed")
        for name, values in inputs.items():
            if name not in self.inputs:
                raise LayerError(f"{name!r} is not one of the net's inputs, which are {self.inputs}")
            if (shape := np.shape(values)) != self.blobs[name].shape:
                raise LayerError(f"the input {name!r} has the shape {self.blobs[name].shape}, not {shape}")

    def _undo_if_outdated(self, inputs: Mapping[str, Any]) -> None:
        """A cancelled forward cannot be taken over if its layers read other inputs than these."""
        if self._unclaimed is not None:
            self._unclaimed.done.exception()
            read = [blob for _, bottom, _ in self._wired for blob in bottom]
            given = [(self.blobs[name], np.asarray(values, np.float32)) for name, values in inputs.items()]
            if any(blob in read and not np.array_equal(blob.cpu_data(), new, True) for blob, new in given):
                self._undo()

    def _undo(self) -> None:
        if self._unclaimed is not None:
            self.load_state_dict(self._unclaimed.state_before)

    def _step(self, inputs: Mapping[str, Any]) -> None:
        for feed in self._feeds():
            feed.peek()  # For all before any moves on, so that an interruption leaves them in step.
        self._fill(inputs)
        for layer, bottom, top in self._wired:
            for blob in () if isinstance(layer, _NEVER_IN_PLACE) else top:
                preserve(blob.data_memory)
            layer.reshape(bottom, top)
            layer.forward(bottom, top)

    def _fill(self, inputs: Mapping[str, Any]) -> None:
        for name, values in inputs.items():
            self.blobs[name].data = values

    def _claim(self, inputs: Mapping[str, Any]) -> None:
        if self._unclaimed is not None:
            error, self._unclaimed = self._unclaimed.done.exception(), None
            if error is not None:
                raise error
        self._fill(inputs)

    def _outputs(self) -> dict[str, Any]:
        blobs = dict(self.blobs)
        for name in self.inputs:  # The caller writes to these again, perhaps through a view that it kept.
            blobs[name] = Blob(device=self._gpu)
            blobs[name].copy_from(self.blobs[name], reshape=True)
        return {name: blob.data if self._gpu is None else blob.gpu_data() for name, blob in blobs.items()}

    def set_input_arrays(self, data: NDArray[Any], labels: ArrayLike) -> None:
        """Give the first `MemoryData` layer these arrays. `data` is float32, and is not copied."""
        for layer in self.layers:
            if isinstance(layer, MemoryDataLayer):
                self._undo()  # A cancelled forward has rows of the old arrays.
                return layer.reset(data, labels)
        raise LayerError("set_input_arrays needs a MemoryData layer, and this Net has none")

    def state_dict(self) -> dict[str, Any]:
        """Where each layer stands after the last forward, fit for JSON. None, if a layer cannot tell."""
        unclaimed = self._unclaimed
        return save(self.layers, self._seed) if unclaimed is None else unclaimed.state_before

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. One that does not fit is a ValueError, and changes nothing."""
        with self._turn:
            self._check({})
            if self._unclaimed is not None:
                self._unclaimed.done.exception()
            load(self.layers, self._seed, state)
            self._unclaimed = None

    def close(self) -> None:
        """Stop prefetching, and publish any output. Arrays from earlier forwards stay valid."""
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """`close`, without blocking the loop."""
        await self.__aexit__(None, None, None)

    def __enter__(self) -> Self:
        try:
            for layer, bottom, top in self._wired:
                if (feed := feed_of(layer)) and feed.shapes_are_due:
                    feed.peek()
                    layer.reshape(bottom, top)
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    async def __aenter__(self) -> Self:
        try:
            for feed in self._feeds():
                if feed.shapes_are_due:
                    await feed.apeek()
        except BaseException:
            await self.__aexit__(*sys.exc_info())
            raise
        return self.__enter__()

    def __exit__(self, *error: Any) -> None:
        if not self._closed:
            self._closed = True
            for feed in self._feeds():
                feed.close()  # A forward that is waiting for it then ends.
            self._helper.shutdown()
            self._close_layers(error)

    async def __aexit__(self, *error: Any) -> None:
        if not self._closed:
            self._closed = True
            with anyio.CancelScope(shield=True):
                for feed in self._feeds():
                    await feed.aclose()
                closed = self._helper.submit(self._close_layers, error)
                await completion(closed)
            self._helper.shutdown()
            closed.result()

    def _close_layers(self, error: tuple[Any, ...]) -> None:
        with ExitStack() as stack:  # Each is closed, even if another raises.
            for layer in self.layers:
                stack.callback(layer.__exit__, *error)


VERSION = 1


def save(layers: Sequence[Layer], seed: int) -> dict[str, Any]:
    entries = [{"name": layer.name, "type": layer.type, "state": layer.state_dict()} for layer in layers]
    return {"version": VERSION, "seed": seed, "layers": entries}


def load(layers: Sequence[Layer], seed: int, state: Any) -> None:
    """All of it, or none."""
    before = save(layers, seed)
    _check(state, before)
    done: list[tuple[Layer, Any]] = []
    try:
        for layer, ours, theirs in zip(layers, before["layers"], state["layers"], strict=True):
            if theirs.get("state") is None:
                _log.warning("%s saves no state, so it goes on from where it is now.", title_of(layer))
            else:
                layer.load_state_dict(theirs["state"])
                done.append((layer, ours["state"]))
    except BaseException:
        for layer, earlier in done:
            layer.load_state_dict(earlier)
        raise


def _check(state: Any, ours: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"state must be what Net.state_dict() gave, not {state!r:.200}")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, but this release reads {VERSION}"
        )
    entries = state.get("layers")
    if not isinstance(entries, list) or not all(
        isinstance(entry, Mapping) and isinstance(entry.get("state", 0), Mapping | None) for entry in entries
    ):
        raise ValueError(f"the state is damaged, or not a Net's: its 'layers' is {entries!r:.200}")
    for name, saved, wanted in (
        ("seed", state.get("seed"), ours["seed"]),
        ("the layers", *([(e.get("name"), e.get("type")) for e in s["layers"]] for s in (state, ours))),
    ):
        if saved != wanted:
            raise ValueError(f"the state does not fit: it was saved with {name} {saved!r}, not {wanted!r}")
