"""The base of the layers whose batches the engine makes ahead of time."""

import copy
from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar

from headrace.caffe.errors import naming
from headrace.caffe.layer import Blobs, Layer
from headrace.caffe.layers.base_data import BaseDataLayer
from headrace.caffe.layers.feed import Feed
from headrace.caffe.layers.loading import BatchBlobs, LoadingFeed
from headrace.caffe.storage import swap_in


class BasePrefetchingDataLayer(BaseDataLayer):
    """Override `load_batch`, and perhaps `data_layer_setup`. `prefetch` batches are loaded ahead."""

    _tops: ClassVar[tuple[int, ...] | None] = (1, 2)
    _feed: Feed | None = None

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
        BasePrefetchingDataLayer.close(self)  # Not a subclass's, which may close what `load_batch` reads.
        super().setup(bottom, top)
        with naming(self._title):
            self._feed = feed = self._new_feed(top)
            if not feed.deferred:
                feed.start()
                if not all(blob.count for blob in top):
                    feed.peek()
                    self.reshape([], top)

    def _new_feed(self, top: Blobs) -> Feed:
        """The built-in layers have their own."""
        return LoadingFeed(self._title, self, top)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Shape any top that is still empty, if the next batch has come."""
        if self._feed is not None and self._feed.next is not None:
            for blob, array in zip(top, self._feed.next, strict=False):
                if not blob.count:
                    blob.reshape(array.shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Wait for the next batch, and swap it into the tops."""
        finish_setup(self, bottom, top)
        for blob, array in zip(top, self._from_setup(self._feed).take(), strict=False):
            swap_in(blob, array)

    def state_dict(self) -> dict[str, Any] | None:
        """The position after the last forward. None for `load_batch` or a one-shot stream."""
        feed = self._from_setup(self._feed)
        return {"run": copy.deepcopy(feed.state)} if feed.restorable else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Drop what was prefetched, and go on from what `state_dict` gave."""
        if not (feed := self._from_setup(self._feed)).restorable:
            return super().load_state_dict(state)
        try:
            feed.seek(copy.deepcopy(state.get("run", {})))
        except ValueError as error:
            raise self._error(str(error)) from None

    def close(self) -> None:
        """Stop prefetching."""
        if self._feed is not None:
            self._feed.close()


def feed_of(layer: Layer) -> Feed | None:
    """For the Net. As an attribute, it would be a public name."""
    return layer._feed if isinstance(layer, BasePrefetchingDataLayer) else None


def finish_setup(layer: Layer, bottom: Blobs, top: Blobs) -> None:
    """For a subclass whose `setup` shapes the tops and does not call ours."""
    if isinstance(layer, BasePrefetchingDataLayer) and feed_of(layer) is None:
        BasePrefetchingDataLayer.setup(layer, bottom, top)
