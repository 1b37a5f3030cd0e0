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
from headrace.caffe.assembly import Assembly, NetState
from headrace.caffe.blob import Blob
from headrace.caffe.errors import LayerError
from headrace.caffe.layer import Layer
from headrace.caffe.layers.base import BasePrefetchingDataLayer, feed_of, finish_setup
from headrace.caffe.layers.feed import Feed
from headrace.caffe.layers.in_memory import DummyDataLayer, InputLayer, MemoryDataLayer
from headrace.caffe.parameters import Settings, build
from headrace.caffe.synced_memory import copy_on_next_write, place
from headrace.runtime.waiting import completion

_log = logging.getLogger("headrace")

# Any other layer may write into its tops, so the arrays that the last forward returned must be protected.
_NEVER_IN_PLACE = BasePrefetchingDataLayer, DummyDataLayer, InputLayer, MemoryDataLayer


class _PendingForward(NamedTuple):
    """A forward that `aforward` started on a thread. If the caller is cancelled, the next call returns it."""

    state_before: dict[str, Any]
    done: Future[None]


class Net:
    """Runs the data layers of a prototxt, and skips its other layers.

    The constructor opens the data, shapes the blobs and starts to prefetch.

    Args:
        prototxt_path: The net's file, in the `layer` syntax or V1's `layers`.
        phase: "TRAIN" or "TEST". It chooses the layers, and a random or a central crop.
        stages: The stages that `include` and `exclude` rules see, besides those in the file's `state`.
        level: The level that those rules see.
        seed: Fixes every random draw.
        device: Where the batches go, as in `Pipeline.to_device`.
        rank: This process's number. It takes records `rank`, `rank + world_size`, and so on.
        world_size: The number of processes that share the data.
        sources: Batched Pipelines that replace layers, by the layer's name.
        strict: If False, an unknown field or an unknown data layer is logged and left out.
        allow_python: Whether a `Python` layer may import the module that the file names.

    Attributes:
        blobs: A Blob for each top, by name.
        layers: The layers that run, in order.
        layer_dict: The same layers, by name.
        inputs: The names of the tops of `Input` layers.

    Raises:
        headrace.Error: The prototxt is invalid, has no active data layer, or does not fit its data.
        FileNotFoundError: The prototxt, or a file that it names, is missing.
        ValueError: An argument is invalid.

    Example:
        >>> from headrace import caffe
        >>> with formats.DatumWriter("lmdb") as writer:
        ...     for label in range(3):
        ...         writer.write(np.zeros((8, 8, 3), np.uint8), label)
        >>> with open("net.prototxt", "w") as file:
        ...     print('layer { type: "Data" top: "data" top: "label"', file=file)
        ...     print('  data_param { source: "lmdb" backend: LMDB batch_size: 4 } }', file=file)
        >>> with caffe.Net("net.prototxt") as net:
        ...     batch = net.forward()
        >>> batch["data"].shape, batch["label"].tolist()
        ((4, 3, 8, 8), [0.0, 1.0, 2.0, 0.0])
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
        settings = build(Settings, given, name="Net")
        stage = stages if isinstance(stages, str) else list(stages or ())
        state = build(NetState, {"phase": settings.phase, "level": level, "stage": stage}, name="Net")
        if not isinstance(sources, Mapping | None):
            raise ValueError(
                f"sources must map a layer's name to a Pipeline, not be a {type(sources).__name__}"
            )
        found = place(device or "cpu")
        self._gpu = None if isinstance(found, str) else found
        where = "cpu" if self._gpu is None else f"cuda:{self._gpu.index}"
        assembly = Assembly(settings, state, where, sources or {}, strict, allow_python)
        wired = assembly.layers(prototxt.read(prototxt_path))

        self.layers = [layer for layer, _ in wired]
        self.layer_dict = {layer.name: layer for layer in self.layers}
        self.blobs = {name: Blob(device=self._gpu) for layer in self.layers for name in layer.tops}
        self.inputs = [name for layer in self.layers if isinstance(layer, InputLayer) for name in layer.tops]
        self._wired = [
            (layer, [self.blobs.get(name) or Blob() for name in bottoms], [self.blobs[n] for n in layer.tops])
            for layer, bottoms in wired
        ]
        self._seed, self._closed = settings.seed, False
        self._lock, self._async_lock = threading.RLock(), asyncio.Lock()
        self._pending: _PendingForward | None = None
        self._executor = ThreadPoolExecutor(1, "aforward")  # No thread starts before the first `aforward`.
        try:
            for layer, bottom, top in self._wired:
                layer.setup(bottom, top)
                finish_setup(layer, bottom, top)
                layer.reshape(bottom, top)
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise

    def forward(self, **inputs: ArrayLike) -> dict[str, Any]:
        """Run each layer once.

        Args:
            **inputs: Values for the blobs of `Input` layers, by name.

        Returns:
            The array of each top, by name: NumPy's, or CuPy's on a GPU. Later forwards do not change them.

        Raises:
            headrace.Error: A layer cannot read its data, an input does not fit, or the Net is closed.
        """
        with self._lock:
            self._check(inputs)
            self._undo_if_outdated(inputs)
            if self._pending is None:
                self._run_layers(inputs)
            else:
                self._finish_pending(inputs)
            return self._outputs()

    async def aforward(self, **inputs: ArrayLike) -> dict[str, Any]:
        """Like `forward`, but the event loop stays free. If it is cancelled, the next call gets its batch."""
        async with self._async_lock:
            self._check(inputs)
            await self._await_pending()
            self._undo_if_outdated(inputs)
            if self._pending is None:
                for feed in self._feeds():
                    await feed.apeek()
                before = self.state_dict()
                self._pending = _PendingForward(before, self._executor.submit(self._run_layers, inputs))
                inputs = {}
            await self._await_pending()
            self._finish_pending(inputs)
            return self._outputs()

    async def _await_pending(self) -> None:
        if self._pending is not None:
            await completion(self._pending.done)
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
        """Undo a cancelled forward if one of its layers read an input that has now changed."""
        if self._pending is not None:
            self._pending.done.exception()  # Waits for the forward to end.
            read = [blob for _, bottom, _ in self._wired for blob in bottom]
            given = [(self.blobs[name], np.asarray(values, np.float32)) for name, values in inputs.items()]
            if any(blob in read and not np.array_equal(blob.cpu_data(), new, True) for blob, new in given):
                self._undo()

    def _undo(self) -> None:
        if self._pending is not None:
            self.load_state_dict(self._pending.state_before)

    def _run_layers(self, inputs: Mapping[str, Any]) -> None:
        for feed in self._feeds():
            feed.peek()  # Wait for all before taking any, so that Ctrl-C leaves the layers in step.
        self._fill(inputs)
        for layer, bottom, top in self._wired:
            for blob in () if isinstance(layer, _NEVER_IN_PLACE) else top:
                copy_on_next_write(blob.data_memory)
            layer.reshape(bottom, top)
            layer.forward(bottom, top)

    def _fill(self, inputs: Mapping[str, Any]) -> None:
        for name, values in inputs.items():
            self.blobs[name].data = values

    def _finish_pending(self, inputs: Mapping[str, Any]) -> None:
        if self._pending is not None:
            error, self._pending = self._pending.done.exception(), None
            if error is not None:
                raise error
        self._fill(inputs)

    def _outputs(self) -> dict[str, Any]:
        blobs = dict(self.blobs)
        for name in self.inputs:  # Copy them, since the caller may write to a view that it kept.
            blobs[name] = Blob(device=self._gpu)
            blobs[name].copy_from(self.blobs[name], reshape=True)
        return {name: blob.data if self._gpu is None else blob.gpu_data() for name, blob in blobs.items()}

    def set_input_arrays(self, data: NDArray[Any], labels: ArrayLike) -> None:
        """Give the first `MemoryData` layer its arrays.

        Args:
            data: A C-contiguous float32 array, indexed row, channel, height, width. It is not copied.
            labels: A number for each row.

        Raises:
            ValueError: The Net has no `MemoryData` layer, or the arrays do not fit it.
        """
        for layer in self.layers:
            if isinstance(layer, MemoryDataLayer):
                self._undo()  # A cancelled forward took its rows from the old arrays.
                return layer.reset(data, labels)
        raise LayerError("set_input_arrays needs a MemoryData layer, and this Net has none")

    def state_dict(self) -> dict[str, Any]:
        """Each layer's position after the last forward, as a dict that JSON can hold."""
        pending = self._pending
        return _save_state(self.layers, self._seed) if pending is None else pending.state_before

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position. A layer that saved no state logs a warning and stays where it is.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: The state is for other layers, other data or another seed. Nothing is changed then.
        """
        with self._lock:
            self._check({})
            if self._pending is not None:
                self._pending.done.exception()  # Waits for the forward to end.
            _load_state(self.layers, self._seed, state)
            self._pending = None

    def close(self) -> None:
        """Stop prefetching, and finish any output file. Arrays from earlier forwards stay valid."""
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """Like `close`, without blocking the event loop."""
        await self.__aexit__(None, None, None)

    def __enter__(self) -> Self:
        try:
            for layer, bottom, top in self._wired:
                if (feed := feed_of(layer)) and feed.peek_on_enter:
                    feed.peek()
                    layer.reshape(bottom, top)
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    async def __aenter__(self) -> Self:
        try:
            for feed in self._feeds():
                if feed.peek_on_enter:
                    await feed.apeek()
        except BaseException:
            await self.__aexit__(*sys.exc_info())
            raise
        return self.__enter__()

    def __exit__(self, *error: Any) -> None:
        if not self._closed:
            self._closed = True
            for feed in self._feeds():
                feed.close()  # This also ends a forward that is waiting for the feed.
            self._executor.shutdown()
            self._close_layers(error)

    async def __aexit__(self, *error: Any) -> None:
        if not self._closed:
            self._closed = True
            with anyio.CancelScope(shield=True):
                for feed in self._feeds():
                    await feed.aclose()
                closed = self._executor.submit(self._close_layers, error)
                await completion(closed)
            self._executor.shutdown()
            closed.result()

    def _close_layers(self, error: tuple[Any, ...]) -> None:
        with ExitStack() as stack:  # Closes every layer, even if one raises.
            for layer in self.layers:
                stack.callback(layer.__exit__, *error)


_STATE_VERSION = 1


def _save_state(layers: Sequence[Layer], seed: int) -> dict[str, Any]:
    entries = [{"name": layer.name, "type": layer.type, "state": layer.state_dict()} for layer in layers]
    return {"version": _STATE_VERSION, "seed": seed, "layers": entries}


def _load_state(layers: Sequence[Layer], seed: int, state: Any) -> None:
    """Load each layer's state. If one layer refuses its state, the others are put back."""
    before = _save_state(layers, seed)
    _check_state(state, before)
    done: list[tuple[Layer, Any]] = []
    try:
        for layer, current, saved_layer in zip(layers, before["layers"], state["layers"], strict=True):
            if saved_layer.get("state") is None:
                _log.warning("%s saves no state, so it goes on from where it is now.", layer._title)
            else:
                layer.load_state_dict(saved_layer["state"])
                done.append((layer, current["state"]))
    except BaseException:
        for layer, earlier in done:
            layer.load_state_dict(earlier)
        raise


def _check_state(state: Any, current: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"state must be what Net.state_dict() gave, not {state!r:.200}")
    if state["version"] != _STATE_VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, but this release reads {_STATE_VERSION}"
        )
    entries = state.get("layers")
    if not isinstance(entries, list) or not all(
        isinstance(entry, Mapping) and isinstance(entry.get("state", 0), Mapping | None) for entry in entries
    ):
        raise ValueError(f"the state is damaged, or not a Net's: its 'layers' is {entries!r:.200}")
    for name, saved, wanted in (
        ("seed", state.get("seed"), current["seed"]),
        ("the layers", *([(e.get("name"), e.get("type")) for e in s["layers"]] for s in (state, current))),
    ):
        if saved != wanted:
            raise ValueError(f"the state does not fit: it was saved with {name} {saved!r}, not {wanted!r}")
