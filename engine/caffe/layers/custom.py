"""The layers whose batches come from the user's code: a Pipeline, or a class that the prototxt names."""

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
    """Fills its tops from a Pipeline, which it starts again when it ends. `Net(sources=...)` makes these.

    If it is set up inside a running event loop, the pipeline starts later: on that loop under `Net.aforward`
    or `async with`, and otherwise on its own thread.

    Args:
        pipeline: A batched Pipeline. The fields of each batch become the tops, in order.
        **options: `prefetch`, and the keywords of `Layer`.

    Raises:
        ValueError: `pipeline` is not a Pipeline.

    Example:
        >>> from headrace import caffe
        >>> top = [caffe.Blob()]
        >>> with caffe.PipelineLayer(hr.Pipeline(range(6)).batch(3)) as layer:
        ...     layer.setup([], top)
        ...     layer.forward([], top)
        >>> top[0].data.tolist()
        [0.0, 1.0, 2.0]
    """

    type = "Pipeline"
    messages = {}  # noqa: RUF012
    _top_counts = None

    def __init__(self, pipeline: Pipeline, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(pipeline, Pipeline):
            raise self._error(f"its source must be a batched Pipeline, not {type(pipeline).__name__}.")
        self.pipeline = pipeline

    def _new_feed(self, top: Blobs) -> Feed:
        convert, pipeline = partial(_as_tops, [blob.dtype for blob in top]), self.pipeline
        try:
            pipeline = pipeline.map(convert, on="thread")
        except ValueError:  # The pipeline ends on a GPU, where `on=` is refused.
            pipeline = pipeline.map(convert)
        device = device_name(self.device)
        with suppress(ValueError):  # The pipeline already has a `to_device`.
            pipeline = pipeline.to_device(device)
        try:
            pipeline, restorable = pipeline.repeat(), True
        except ValueError:  # The source can be read only once.
            restorable = False
        feed = Feed(self._title, pipeline.prefetch(self.prefetch), restorable=restorable)
        if _in_event_loop():
            feed.deferred, feed.peek_on_enter = True, _has_known_first_batch(self.pipeline)
        return feed


def _in_event_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _has_known_first_batch(pipeline: Pipeline) -> bool:
    """Whether it is safe to wait for the first batch. A stream may depend on code that has not run yet."""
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
    """`type: "Python"`: imports a class, and passes every call to an instance of it, `instance`.

    Args:
        module: The module to import.
        layer: The name of the class in it.
        param_str: Any text. As in pycaffe, the instance has `param_str` and `phase` before its `setup`.
        share_in_parallel: Accepted and ignored.
        **options: As for `Layer`.

    Example:
        >>> from headrace import caffe
        >>> layer = caffe.PythonLayer(module="headrace.caffe", layer="InputLayer", param_str="size: 2")
        >>> layer.setup([], [caffe.Blob()])
        >>> type(layer.instance).__name__, layer.instance.param_str
        ('InputLayer', 'size: 2')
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
        self._after_setup(self.instance).reshape(bottom, top)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Have `instance` fill the tops."""
        self._after_setup(self.instance).forward(bottom, top)

    def state_dict(self) -> dict[str, Any] | None:
        """The state of `instance`, or None if it has no `state_dict`."""
        return self.instance.state_dict() if hasattr(self.instance, "state_dict") else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Pass the state to `instance`."""
        self._after_setup(self.instance).load_state_dict(state)

    def close(self) -> None:
        """Close `instance`, if it has a `close`."""
        if hasattr(self.instance, "close"):
            self.instance.close()
