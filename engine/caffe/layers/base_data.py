"""The base of the layers that have a DataTransformer."""

from collections.abc import Mapping
from typing import ClassVar

from headrace.caffe.errors import naming
from headrace.caffe.layer import Blobs, Layer
from headrace.caffe.transformation import TransformationParameter
from headrace.caffe.transformer import DataTransformer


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
