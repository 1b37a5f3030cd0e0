"""The values in a sample's fields: their types and shapes, and the pixels of images.

Pixels are height by width by channel, with red first.
"""

import io
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.formats.description import Fields
from headrace.formats.detect import is_decodable, is_jpeg
from headrace.transforms import codecs
from headrace.transforms.codecs import type_of

Shape = tuple[int, ...]
Form = tuple[str | None, Shape]
"""A value's type and shape. An empty list has no type."""

SIZE_KEYS = (
    ("height", "image/height", "rows"),
    ("width", "image/width", "cols"),
    ("channels", "image/channels", "depth"),
)
"""The fields that give the shape of an image that is stored as raw bytes."""

_RAW_TYPES = {1: "uint8", 4: "float32"}  # By the bytes of a value.


def form_of(value: Any) -> Form:
    """The form of a stored value. A list has the form of its first item, with its length in front."""
    if value is None:
        return None, ()
    if isinstance(value, bytes | str):
        return "bytes" if isinstance(value, bytes) else "str", ()
    if isinstance(value, list | tuple):
        kind, shape = form_of(value[0]) if value else (None, ())
        return f"steps of {kind}" if isinstance(value, tuple) else kind, (len(value), *shape)
    array = np.asarray(value)
    return array.dtype.name, array.shape


def encoded_form_of(value: Any) -> Form:
    """As `form_of`, but an image file has its own type and shape."""
    if is_decodable(value):
        from PIL import Image

        with suppress(Exception):  # Pillow's readers raise many types of error.
            if type_of(value) == "TIFF":  # Pillow knows no more than four bands.
                return "TIFF", decode(value, "UNCHANGED").shape
            with Image.open(io.BytesIO(value)) as image:
                return image.format, (image.height, image.width, len(image.getbands()))
    return form_of(value)


@dataclass
class Alike:
    """Refuses an image whose form is not the first one's."""

    source: formats.Source
    first: tuple[Form, int] | None = None

    def check(self, form: Form, index: int, remedy: str) -> None:
        """Raise, with `remedy`, unless the image at `index` is like the first."""
        self.first = self.first or (form, index)
        if form != self.first[0]:
            found, first = self._describe(form, index), self._describe(*self.first)
            raise hr.Error(f"the images differ: {found}, but {first}. {remedy}.")

    def _describe(self, form: Form, index: int) -> str:
        words = filter(None, [" x ".join(map(str, form[1])), form[0]])
        return f"{self.source.key(index)} has {' '.join(words)}"


@dataclass
class Survey:
    """How often each field has each form."""

    samples: int = 0
    forms: dict[str, Counter[Form]] = field(default_factory=dict)

    def add(self, forms: Fields) -> None:
        """Count one sample, given as the form of each field."""
        self.samples += 1
        for name, form in forms.items():
            if name not in self.forms:
                self.forms[name] = Counter()
            self.forms[name][form] += 1

    def types(self, name: str) -> list[str]:
        """The types that the field has had, sorted."""
        return sorted({kind for kind, _ in self.forms[name] if kind})

    def shapes(self, name: str) -> set[Shape]:
        """The shapes that the field has had."""
        return {shape for _, shape in self.forms[name]}

    def missing(self, name: str) -> int:
        """In how many samples the field is absent, or an empty list."""
        return self.samples - sum(count for (kind, _), count in self.forms[name].items() if kind)


def bytes_in(value: Any) -> int:
    """About how much memory a value takes, with all that is nested in it."""
    if isinstance(value, dict | list | tuple):
        return sum(map(bytes_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 8)


def raw_image(value: bytes, fields: Fields) -> np.ndarray | None:
    """`value` as pixels, if other fields give a shape that fits its length."""
    found = [next((fields[key] for key in keys if key in fields), None) for keys in SIZE_KEYS]
    height, width, channels = (int(size) if isinstance(size, np.integer) else 0 for size in found)
    if min(height, width) < 1 or channels < 0 or len(value) % (height * width):
        return None
    depth = len(value) // (height * width)
    channels = channels or (depth if depth <= 4 else depth // 4)
    if not channels or depth % channels or depth // channels not in _RAW_TYPES:
        return None
    return np.frombuffer(value, _RAW_TYPES[depth // channels]).reshape(height, width, channels)


def decode(picture: bytes | np.ndarray, mode: Any = "RGB", apply_exif: bool = False) -> np.ndarray:
    """An image file's pixels. Pixels stay as they are."""
    if isinstance(picture, np.ndarray):
        return picture
    if mode == "UNCHANGED":  # The commands resize and average, which makes nonsense of a palette's indices.
        return codecs.decode(picture, mode, apply_exif, colours=True)
    return np.asarray(T.DecodeImage(mode, apply_exif=apply_exif)({"image": picture})["image"])


def swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    """Between RGB and BGR, with or without alpha. Other pixels stay as they are."""
    channels = pixels.shape[2]
    return pixels[..., ::-1] if channels == 3 else pixels[..., [2, 1, 0, 3]] if channels == 4 else pixels


def augmentation(size: int, field: Any = "image") -> list[Any]:
    """The usual geometry for training a classifier."""
    return [T.RandomResizedCrop(size, field=field), T.RandomFlip(field=field)]


def as_caffe_reads(picture: bytes | np.ndarray, side: int | None, mode: str = "RGB") -> np.ndarray:
    """Pixels in uint8 or float32, turned by EXIF and resized as Caffe's `convert_imageset` does it."""
    from headrace.caffe import transformer  # It loads protobuf.

    pixels = decode(picture, mode, apply_exif=mode == "RGB" and is_jpeg(picture))
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32)
    if side is None or pixels.shape[:2] == (side, side):
        return pixels
    return transformer.resize_image(np.ascontiguousarray(pixels), side, side)


def encode(pixels: np.ndarray, like: bytes | np.ndarray) -> bytes:
    """A JPEG if `like` is one, at Caffe's quality of 95, and otherwise a PNG."""
    import cv2

    if pixels.dtype not in (np.uint8, np.uint16) or pixels.shape[2] not in (1, 3, 4):
        raise hr.FormatError(f"no PNG can hold {pixels.dtype} pixels of shape {pixels.shape}")
    suffix = ".jpg" if is_jpeg(like) else ".png"
    _, file = cv2.imencode(suffix, np.ascontiguousarray(swap_red_and_blue(pixels)))
    return file.tobytes()
