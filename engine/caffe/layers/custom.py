"""Layers that run the user's code."""

import asyncio
import importlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headrace import Pipeline
from headrace.caffe.errors import LayerError
from headrace.caffe.layer import Blobs, Layer, register_layer
from headrace.caffe.layers.base import BasePrefetchingDataLayer
from headrace.caffe.layers.feed import Feed, Tops
from headrace.memory.devices import device_name


class PipelineLayer(BasePrefetchingDataLayer, _inherits=False):
    """The fields of each batch of `pipeline` become the tops, in order. It starts again when it ends.

    Set up inside a running event loop, it waits to see whether it is to run on that loop.
    """

    type = "Pipeline"
    messages = {}  # noqa: RUF012
    _tops = None

    def __init__(self, pipeline: Pipeline, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(pipeline, Pipeline):
            raise self._error(f"its source must be a batched Pipeline, not {type(pipeline).__name__}.")
        self.pipeline = pipeline

    def _new_feed(self, top: Blobs) -> Feed:
        convert, pipeline = partial(_as_tops, [blob.dtype for blob in top]), self.pipeline
        try:
            pipeline = pipeline.map(convert, on="thread")
        except ValueError:  # It is on a GPU, where the engine places the maps.
            pipeline = pipeline.map(convert)
        device = device_name(self.device)
        with suppress(ValueError):  # It names a device of its own.
            pipeline = pipeline.to_device(device)
        try:
            pipeline, restorable = pipeline.repeat(), True
        except ValueError:  # It is a one-shot stream.
            restorable = False
        feed = Feed(self._title, pipeline.prefetch(self.prefetch), restorable=restorable)
        if _in_event_loop():
            feed.deferred, feed.shapes_are_due = True, _is_at_hand(self.pipeline)
        return feed


def _in_event_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _is_at_hand(pipeline: Pipeline) -> bool:
    """Whether its first batch is sure to come. A stream's may wait on code that has yet to run."""
    try:
        return len(pipeline.take(1)) > 0
    except TypeError:
        return False


def _as_tops(dtypes: list[np.dtype[Any]], batch: Any) -> Tops:
    fields = [*batch.values()] if isinstance(batch, dict) else batch if isinstance(batch, tuple) else [batch]
    if len(fields) != len(dtypes):
        names = f" ({', '.join(map(str, batch))})" if isinstance(batch, dict) else ""
        raise LayerError(
            f"it has {len(dtypes)} tops, but the pipeline's batches have {len(fields)} fields{names}. "
            "Choose them with select()."
        )
    return tuple(map(_as_top, fields, dtypes))


def _as_top(field: Any, dtype: np.dtype[Any]) -> Any:
    array = field if hasattr(field, "flags") else np.asarray(field)
    if array.dtype.kind not in "buif" or not array.shape:
        raise LayerError(f"a top needs an array of numbers, not {field!r:.60}. Is the pipeline batched?")
    return array if array.dtype == dtype and array.flags.c_contiguous else array.astype(dtype, order="C")


@dataclass(frozen=True)
class PythonParameter:
    module: str
    layer: str
    param_str: str = ""
    share_in_parallel: bool = False


@register_layer("Python")
class PythonLayer(Layer):
    """Imports `module`, and hands every call to an `instance` of its class `layer`.

    As in pycaffe, that has `param_str` and `phase` by the time of its `setup`.
    """

    messages = {"python_param": PythonParameter}  # noqa: RUF012
    python_param: PythonParameter
    instance: Any = None

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Import the class, make `instance`, and set it up."""
        param = self.python_param
        try:
            module = importlib.import_module(param.module)
        except (ImportError, ValueError) as error:
            pycaffe = getattr(error, "name", None) == "caffe"
            remedy = "Write `from headrace import caffe` in it." if pycaffe else "Is it on PYTHONPATH?"
            raise self._error(f"the module {param.module!r} cannot be imported: {error}. {remedy}") from error
        if not isinstance(kind := getattr(module, param.layer, None), type):
            raise self._error(f"the module {param.module!r} has no class {param.layer!r}.")
        names = "name", "tops", "phase", "seed", "device", "rank", "world_size"
        self.instance = kind(**{n: getattr(self, n) for n in names}) if issubclass(kind, Layer) else kind()
        self.instance.param_str, self.instance.phase = param.param_str, self.phase
        self.instance.setup(bottom, top)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Have `instance` shape the tops."""
        self._from_setup(self.instance).reshape(bottom, top)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Have `instance` fill the tops."""
        self._from_setup(self.instance).forward(bottom, top)

    def state_dict(self) -> dict[str, Any] | None:
        """The state of `instance`, or None if it has no `state_dict`."""
        return self.instance.state_dict() if hasattr(self.instance, "state_dict") else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give `instance` its state back."""
        self._from_setup(self.instance).load_state_dict(state)

    def close(self) -> None:
        """Close `instance`, if it has a `close`."""
        if hasattr(self.instance, "close"):
            self.instance.close()
