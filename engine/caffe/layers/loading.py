"""The feed of a user's layer, whose batches come from its `load_batch`."""

import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace import Pipeline
from headrace.caffe.blob import Blob
from headrace.caffe.layer import Blobs
from headrace.caffe.layers.feed import Feed, Tops


class BatchBlobs(NamedTuple):
    """What `load_batch` fills."""

    data: Blob
    label: Blob


class LoadingFeed(Feed):
    """The layer is never more than its `prefetch` batches ahead of those taken."""

    def __init__(self, title: str, layer: Any, top: Blobs) -> None:
        batch = BatchBlobs(Blob(dtype=top[0].dtype), Blob(dtype=top[-1].dtype))
        for ours, theirs in zip(batch, top, strict=False):
            ours.reshape_like(theirs)
        self._room, self._stopped = threading.Semaphore(layer.prefetch), threading.Event()
        stream = _load(weakref.ref(layer), self._room, self._stopped, batch, len(top))
        # All that `load_batch` gives is this rank's. Saying so keeps the run from warning of other ranks.
        pipeline = Pipeline(stream).shard(0, 1).prefetch(layer.prefetch).to_device(layer.device)
        super().__init__(title, pipeline, restorable=False)

    def start(self) -> None:
        super().start()
        # Made after the run's own, so that at exit it comes first, and the run need not wait for the loader.
        weakref.finalize(self, self._room.release)

    def take(self) -> Tops:
        tops = super().take()
        self._room.release()
        return tops

    def _stop(self) -> None:
        super()._stop()
        self._stopped.set()
        self._room.release()


def _load(
    layer: weakref.ref[Any], room: threading.Semaphore, stopped: threading.Event, batch: BatchBlobs, tops: int
) -> Iterator[Tops]:
    """The engine copies each item. Were the layer held between them, dropping it could not end the run."""
    while room.acquire() and not stopped.is_set() and (loader := layer()) is not None:
        loader.load_batch(batch)
        del loader
        yield tuple(blob.cpu_data() for blob in batch[:tops])
