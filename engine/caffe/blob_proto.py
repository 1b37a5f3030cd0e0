"""Caffe's limits on a blob's shape, and its BlobProto message."""

import math
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from headrace import FormatError
from headrace.caffe.errors import LayerError
from headrace.formats.messages import message_classes

Dims = tuple[int, ...]

LEGACY_AXES = ("num", "channels", "height", "width")  # Early Caffe had only these four axes.
MAX_AXES, MAX_COUNT = 32, 2**31 - 1  # Caffe's own limits.

_SHAPE = [
    *(f"optional int32 {name} {n}" for n, name in enumerate(LEGACY_AXES, 1)),
    "optional BlobShape shape 7",
]
_VALUES = {"data 5": "float", "diff 6": "float", "double_data 8": "double", "double_diff 9": "double"}
_MESSAGES = message_classes(
    "caffe",
    {
        "BlobShape": ["packed int64 dim 1"],
        "BlobProto": [*_SHAPE, *(f"packed {kind} {field}" for field, kind in _VALUES.items())],
        # A packed list has the same encoding as `bytes`. Reading it as bytes avoids a Python float per value.
        "Packed": [*_SHAPE, *(f"optional bytes {field}" for field in _VALUES)],
    },
)


def checked_count(shape: Dims) -> int:
    """The number of values in a blob of this shape. A shape that Caffe refuses is a ValueError."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"a Blob has at most {MAX_AXES} axes, not {len(shape)}")
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative dimension")
    if math.prod(filter(None, shape)) > MAX_COUNT:
        raise LayerError(f"the shape {shape} is over the limit of {MAX_COUNT:,} values")
    return math.prod(shape)


class BlobProto(NamedTuple):
    """A parsed message. `data` and `diff` are flat, read-only, and empty if the message has none."""

    shape: Dims
    legacy: bool
    data: NDArray[Any]
    diff: NDArray[Any]

    def check_counts(self) -> None:
        if len(self.data) != (count := checked_count(self.shape)) or len(self.diff) not in (0, count):
            raise FormatError(
                f"this BlobProto's shape {self.shape} needs {count:,} values, but it has "
                f"{len(self.data):,} of data and {len(self.diff):,} of diff. It is damaged, or not one."
            )


def parse(proto: bytes) -> BlobProto:
    if not isinstance(proto, bytes | bytearray | memoryview):
        raise ValueError(f"expected the bytes of a BlobProto, not {type(proto).__name__}")
    try:
        # Serializing the message again packs each list into one run, however the file stored it.
        message = _MESSAGES["BlobProto"].FromString(bytes(proto))
        message.DiscardUnknownFields()
        message = _MESSAGES["Packed"].FromString(message.SerializeToString())
        legacy = any(map(message.HasField, LEGACY_AXES))
        shape = tuple(getattr(message, name) for name in LEGACY_AXES) if legacy else tuple(message.shape.dim)
        checked_count(shape)
    except (DecodeError, ValueError) as error:
        raise FormatError(f"this is not a BlobProto, or it is damaged or cut short: {error}") from error

    def values(name: str) -> NDArray[Any]:
        doubles = getattr(message, f"double_{name}")
        return np.frombuffer(doubles, "<f8") if doubles else np.frombuffer(getattr(message, name), "<f4")

    return BlobProto(shape, legacy, values("data"), values("diff"))


def encode(data: NDArray[Any], diff: NDArray[Any] | None, *, legacy: bool = False) -> bytes:
    """A BlobProto's bytes. `legacy` stores the shape as num, channels, height and width, for old scripts."""
    shape = dict(zip(LEGACY_AXES, data.shape, strict=True)) if legacy else {"shape": {"dim": data.shape}}
    message = _MESSAGES["Packed"](**shape)
    for name, array in (("data", data), ("diff", diff)):
        if array is not None and array.size:
            field = name if array.dtype == np.float32 else f"double_{name}"
            setattr(message, field, array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return bytes(message.SerializeToString())
