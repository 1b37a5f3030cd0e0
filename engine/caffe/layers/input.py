"""`type: "Input"`, and a net's own `input` fields: blobs that the caller fills."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.caffe.layer import Blobs, Layer, register_layer
from headrace.caffe.parameters import Unsigned
from headrace.caffe.shape import checked_count


@dataclass(frozen=True)
class BlobShape:
    dim: tuple[Unsigned, ...] = ()

    def __post_init__(self) -> None:
        checked_count(self.dim)


@dataclass(frozen=True)
class InputParameter:
    shape: tuple[BlobShape, ...] = ()


@register_layer("Input")
class InputLayer(Layer):
    """Only shapes its tops. It takes one `shape`, such as `[1, 3]`, or one for each, or none."""

    messages = {"input_param": InputParameter}  # noqa: RUF012
    input_param: InputParameter

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Give each top its `shape`, if there is one."""
        self._check_blobs(bottom, top, tops=None)
        for blob, shape in zip(top, self._per_top("shape", self.input_param.shape, top), strict=False):
            blob.reshape(shape.dim)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Leave the tops as the caller filled them."""

    def state_dict(self) -> dict[str, Any]:
        """Empty, since the tops' values are the caller's."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """There is nothing to restore."""
