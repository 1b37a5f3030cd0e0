"""A layer that any batched Pipeline feeds."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from headrace import Pipeline
from headrace.caffe.errors import LayerError
from headrace.caffe.layer import Blobs
from headrace.caffe.layers.feed import Feed, Tops
from headrace.caffe.layers.prefetching import BasePrefetchingDataLayer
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
