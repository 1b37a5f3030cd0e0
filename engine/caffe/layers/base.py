"""The bases of the data layers."""

import copy
import os
from collections.abc import Generator, Mapping
from numbers import Integral
from typing import Any, ClassVar

from headrace import FormatError, Pipeline
from headrace.caffe.blob import swap_in
from headrace.caffe.errors import naming
from headrace.caffe.layer import Blobs, Layer
from headrace.caffe.layers.feed import BatchBlobs, Feed, LoadingFeed
from headrace.caffe.transformer import DataTransformer, TransformationParameter
from headrace.formats import label_table


class BaseDataLayer(Layer):
    """A layer with no bottoms. Override `data_layer_setup` and `forward`.

    After `setup` it has a `data_transformer`, and `output_labels` says whether it has a second top.
    """

    messages: ClassVar[Mapping[str, type]] = {"transform_param": TransformationParameter}
    transform_param = TransformationParameter()

    _tops: ClassVar[tuple[int, ...] | None] = None

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Check the blobs, make `data_transformer`, and call `data_layer_setup`."""
        self._check_blobs(bottom, top, self._tops)
        self.output_labels = len(top) > 1
        with naming(self._title):
            seed = self.seed + self.rank
            self.data_transformer = DataTransformer(self.transform_param, self.phase, seed=seed)
            self.data_layer_setup(bottom, top)

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Open the data, and shape the tops."""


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


class StoredDataLayer(BasePrefetchingDataLayer):
    """`data_layer_setup` shapes the tops, and makes `_samples`: this rank's, without end."""

    _samples: Pipeline

    def _new_feed(self, top: Blobs) -> Feed:
        return Feed(self._title, self._pipeline(top))

    def _pipeline(self, top: Blobs) -> Pipeline:
        if type(self).load_batch is not BasePrefetchingDataLayer.load_batch:
            raise self._error(
                "a built-in layer never calls load_batch. Override forward, or subclass "
                "BasePrefetchingDataLayer."
            )
        return self._samples.batch(top[0].shape[0]).prefetch(self.prefetch).to_device(self.device)

    def _in_turn(self, samples: Pipeline) -> Pipeline:
        """One rule for every type and phase, so that layers side by side keep their rows paired."""
        return samples.shard(self.rank, self.world_size)


def lines_of(file: str) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank, with its number. As in Caffe, a path can be any bytes."""
    with open(os.path.expanduser(file), encoding="utf-8-sig", errors="surrogateescape") as text:
        try:
            yield from ((number, line.lstrip()) for number, line in label_table.lines_of(text))
        except label_table.LineError as error:
            raise FormatError(f"{file}, line {error.args[0]}: {error.args[1]}") from None


def path_of(start: str, name: str) -> str:
    """`start` is the working directory when the layer was set up. It may have changed since."""
    return os.path.join(start, os.path.expanduser(name))
