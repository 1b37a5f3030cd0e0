"""The bases of the data layers, and the reading of the text files that list their data."""

import copy
import os
from collections.abc import Generator, Mapping
from numbers import Integral
from typing import Any, ClassVar

from headrace import FormatError, Pipeline
from headrace.caffe.blob import adopt
from headrace.caffe.errors import error_prefix
from headrace.caffe.layer import Blobs, Layer
from headrace.caffe.layers.feed import BatchBlobs, Feed, LoadingFeed
from headrace.caffe.transformer import DataTransformer, TransformationParameter
from headrace.formats import label_table


class BaseDataLayer(Layer):
    """The base of layers that have no bottoms. Override `data_layer_setup` and `forward`.

    Args:
        transform_param: A dict of the fields that `DataTransformer` takes. They can also be keywords.
        **options: As for `Layer`.

    Attributes:
        data_transformer: The DataTransformer for `transform_param`, once `setup` has run.
        output_labels: Whether the layer has a second top, once `setup` has run.

    Example:
        >>> from headrace import caffe
        >>> class Grey(caffe.BaseDataLayer):
        ...     def forward(self, bottom, top):
        ...         self.data_transformer.transform(np.full((1, 2), 128, np.uint8), top[0])
        >>> layer, top = Grey(scale=0.5), [caffe.Blob()]
        >>> layer.setup([], top)
        >>> layer.forward([], top)
        >>> top[0].data.tolist()
        [[[[64.0, 64.0]]]]
    """

    messages: ClassVar[Mapping[str, type]] = {"transform_param": TransformationParameter}
    transform_param = TransformationParameter()

    _top_counts: ClassVar[tuple[int, ...] | None] = None  # As `_check_blobs` takes them.

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Check the blobs, make `data_transformer`, and call `data_layer_setup`."""
        self._check_blobs(bottom, top, self._top_counts)
        self.output_labels = len(top) > 1
        with error_prefix(self._title):
            seed = self.seed + self.rank
            self.data_transformer = DataTransformer(self.transform_param, self.phase, seed=seed)
            self.data_layer_setup(bottom, top)

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Open the data, and shape the tops. The arguments are those of `setup`."""


class BasePrefetchingDataLayer(BaseDataLayer):
    """The base of layers that load batches ahead. Override `load_batch`, and perhaps `data_layer_setup`.

    Args:
        prefetch: How many batches to load ahead. In a prototxt, this is `data_param.prefetch`.
        **options: As for `BaseDataLayer`.

    Raises:
        ValueError: `prefetch` is not a whole number, at least 1.

    Example:
        >>> from headrace import caffe
        >>> class Fives(caffe.BasePrefetchingDataLayer):
        ...     def load_batch(self, batch):
        ...         batch.data.data = 5
        >>> top = [caffe.Blob(2)]
        >>> with Fives() as layer:
        ...     layer.setup([], top)
        ...     layer.forward([], top)
        >>> top[0].data.tolist()
        [5.0, 5.0]
    """

    _top_counts: ClassVar[tuple[int, ...] | None] = (1, 2)
    _feed: Feed | None = None

    def __init__(self, *, prefetch: int = 4, **options: Any) -> None:
        if isinstance(nested := options.get("data_param"), Mapping) and "prefetch" in nested:
            prefetch = nested["prefetch"]  # Caffe reads `data_param.prefetch` for every type of layer.
            options["data_param"] = {name: value for name, value in nested.items() if name != "prefetch"}
            if not options["data_param"]:
                del options["data_param"]
        super().__init__(**options)
        if not isinstance(prefetch, Integral) or prefetch < 1:
            raise self._error(f"prefetch must be a whole number, at least 1, not {prefetch!r}.")
        self.prefetch: int = int(prefetch)

    def load_batch(self, batch: BatchBlobs) -> None:
        """Load the next batch. One of the engine's threads calls this, for one batch after another.

        Args:
            batch: Has the Blobs to fill, `data` and `label`. They start with the shapes of the tops.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a load_batch(batch)")

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Call `data_layer_setup`, and start to prefetch."""
        BasePrefetchingDataLayer.close(self)  # An override might close what `load_batch` reads.
        super().setup(bottom, top)
        with error_prefix(self._title):
            self._feed = feed = self._new_feed(top)
            if not feed.deferred:
                feed.start()
                if not all(blob.count for blob in top):
                    feed.peek()
                    self.reshape([], top)

    def _new_feed(self, top: Blobs) -> Feed:
        """A feed that calls `load_batch`. The built-in layers override this."""
        return LoadingFeed(self._title, self, top)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Shape any top that is still empty, if the next batch has arrived."""
        if self._feed is not None and self._feed.next is not None:
            for blob, array in zip(top, self._feed.next, strict=False):
                if not blob.count:
                    blob.reshape(array.shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Wait for the next batch, and swap it into the tops."""
        finish_setup(self, bottom, top)
        for blob, array in zip(top, self._after_setup(self._feed).take(), strict=False):
            adopt(blob, array)

    def state_dict(self) -> dict[str, Any] | None:
        """The position after the last forward. None for `load_batch`, or a stream that is read only once."""
        feed = self._after_setup(self._feed)
        return {"run": copy.deepcopy(feed.state)} if feed.restorable else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Drop the prefetched batches, and resume from what `state_dict` returned."""
        if not (feed := self._after_setup(self._feed)).restorable:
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
    """The layer's feed, or None if it does not prefetch or is not set up."""
    return layer._feed if isinstance(layer, BasePrefetchingDataLayer) else None


def finish_setup(layer: Layer, bottom: Blobs, top: Blobs) -> None:
    """Start to prefetch, if the layer overrides `setup` and did not call the base class's."""
    if isinstance(layer, BasePrefetchingDataLayer) and feed_of(layer) is None:
        BasePrefetchingDataLayer.setup(layer, bottom, top)


class SourceDataLayer(BasePrefetchingDataLayer):
    """The base of the built-in layers that batch the samples of a Source.

    Their `data_layer_setup` shapes the tops and sets `_samples`, an endless pipeline of this rank's samples.
    """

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

    def _shard(self, samples: Pipeline) -> Pipeline:
        """Every type shards alike in both phases, so that two layers of one net keep their rows paired."""
        return samples.shard(self.rank, self.world_size)


def lines_of(file: str) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank, with its number. Invalid UTF-8 is kept, since a path can be any bytes."""
    with open(os.path.expanduser(file), encoding="utf-8-sig", errors="surrogateescape") as text:
        try:
            yield from ((number, line.strip()) for number, line in label_table.lines_of(text))
        except label_table.LineError as error:
            raise FormatError(f"{file}, line {error.args[0]}: {error.args[1]}") from None


def path_of(start: str, name: str) -> str:
    """The path of `name` from `start`, the working directory at setup, which may have changed since."""
    return os.path.join(start, os.path.expanduser(name))
