"""The base of the layers whose batches the engine makes ahead of time."""

import copy
import threading
import weakref
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

from headrace import Pipeline
from headrace.caffe.blob import Blob
from headrace.caffe.errors import naming
from headrace.caffe.layer import Blobs, swap_in
from headrace.caffe.layers.base_data import BaseDataLayer
from headrace.caffe.layers.feed import Feed, Tops


class BatchBlobs(NamedTuple):
    """What `load_batch` fills."""

    data: Blob
    label: Blob


class BasePrefetchingDataLayer(BaseDataLayer):
    """Override `load_batch`, and perhaps `data_layer_setup`. `prefetch` batches are loaded ahead."""

    _tops: ClassVar[tuple[int, ...] | None] = (1, 2)
    _writes_in_place = False
    _feed: Feed | None = None
    _restorable = True
    _shapes_are_due = False  # Entering the Net should wait for the first batch, to shape the tops.

    def __init__(self, *, prefetch: int = 4, **options: Any) -> None:
        if isinstance(nested := options.get("data_param"), Mapping) and "prefetch" in nested:
            prefetch = nested["prefetch"]  # Where Caffe has it, for every type.
            options["data_param"] = {name: value for name, value in nested.items() if name != "prefetch"}
            if not options["data_param"]:
                del options["data_param"]
        super().__init__(**options)
        if not isinstance(prefetch, Integral) or prefetch < 1:
            raise self._error(f"prefetch must be a whole number, at least 1, not {prefetch!r}.")
        self.prefetch: int = int(prefetch)

    def load_batch(self, batch: BatchBlobs) -> None:
        """Fill the Blobs `batch.data` and `batch.label`, which start with the shapes of the tops.

        It is called on one of the engine's threads, for one batch after another.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a load_batch(batch)")

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Call `data_layer_setup`, and start to prefetch."""
        self._stop()
        self._room = threading.Semaphore(self.prefetch)
        super().setup(bottom, top)
        with naming(self._title):
            self._feed = Feed(self._pipeline(top))
            self._start(self._feed, top)
        # Made after the run's own, so that at exit it comes first, and the run need not wait for the loader.
        weakref.finalize(self, self._room.release)

    def _finish_setup(self, bottom: Blobs, top: Blobs) -> None:
        """For a subclass whose `setup` shapes the tops and does not call ours."""
        if self._feed is None:
            BasePrefetchingDataLayer.setup(self, bottom, top)

    def _start(self, feed: Feed, top: Blobs) -> None:
        feed.start()
        if not all(blob.count for blob in top):
            feed.peek()
            self.reshape([], top)

    def _pipeline(self, top: Blobs) -> Pipeline:
        """Endless, with an array for each top in each batch. The built-in layers have their own."""
        batch = BatchBlobs(Blob(dtype=top[0].dtype), Blob(dtype=top[-1].dtype))
        for ours, theirs in zip(batch, top, strict=False):
            ours.reshape_like(theirs)
        self._restorable = False
        stream = _load(weakref.ref(self), self._room, batch, len(top))
        # All that `load_batch` gives is this rank's. Saying so keeps the run from warning of other ranks.
        return Pipeline(stream).shard(0, 1).prefetch(self.prefetch).to_device(self.device)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Shape any top that is still empty, if the next batch has come."""
        if self._feed is not None and self._feed.next is not None:
            for blob, array in zip(top, self._feed.next, strict=False):
                if not blob.count:
                    blob.reshape(array.shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Wait for the next batch, and swap it into the tops."""
        self._finish_setup(bottom, top)
        self._wait()
        for blob, array in zip(top, self._opened().take(), strict=False):
            swap_in(blob, array)
        if not self._restorable:
            self._room.release()

    def _wait(self) -> None:
        if (feed := self._opened()).next is None:
            with naming(self._title):
                self._peek(feed)

    def _peek(self, feed: Feed) -> None:
        feed.peek()

    async def _await(self) -> None:
        with naming(self._title):
            await self._opened().apeek()

    def _opened(self) -> Feed:
        return self._from_setup(self._feed)

    def state_dict(self) -> dict[str, Any] | None:
        """The position after the last forward. None for `load_batch` or a one-shot stream."""
        return {"run": copy.deepcopy(self._opened().state)} if self._restorable else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Drop what was prefetched, and go on from what `state_dict` gave."""
        if not self._restorable:
            return super().load_state_dict(state)
        try:
            self._opened().seek(copy.deepcopy(state.get("run", {})))
        except ValueError as error:
            raise self._error(str(error)) from None

    def close(self) -> None:
        """Stop prefetching."""
        self._stop()

    def _stop(self) -> None:
        if self._feed is not None:
            self._stop_loading(self._feed).close()

    async def _astop(self) -> None:
        if self._feed is not None:
            await self._stop_loading(self._feed).aclose()

    def _stop_loading(self, feed: Feed) -> Feed:
        feed.closed = True
        self._room.release()
        return feed


def _load(
    layer: weakref.ref[BasePrefetchingDataLayer], room: threading.Semaphore, batch: BatchBlobs, tops: int
) -> Iterator[Tops]:
    """The engine copies each item. Were the layer held between them, dropping it could not end the run."""
    while room.acquire() and (loader := layer()) is not None and not loader._opened().closed:
        loader.load_batch(batch)
        del loader
        yield tuple(blob.cpu_data() for blob in batch[:tops])
