"""What the commands do to one image. Arrays are height by width by channel, with red first."""

from typing import Any

import numpy as np

import headrace as hr
from headrace import transforms as T
from headrace.formats.detect import is_jpeg
from headrace.transforms import codecs


def decode(picture: bytes | np.ndarray, mode: Any = "RGB", apply_exif: bool = False) -> np.ndarray:
    """An image file's pixels. Pixels stay as they are."""
    if isinstance(picture, np.ndarray):
        return picture
    if mode == "UNCHANGED":  # The commands resize and average, which makes nonsense of a palette's indices.
        return codecs.decode(picture, mode, apply_exif, colours=True)
    return np.asarray(T.DecodeImage(mode, apply_exif=apply_exif)({"image": picture})["image"])


def visible(picture: bytes | np.ndarray) -> np.ndarray:
    """Three channels or one, to be drawn. Of many bands, that is the first."""
    try:
        pixels = decode(picture)
    except hr.FormatError:  # Floats and bands have no RGB. A damaged file raises again.
        pixels = decode(picture, "UNCHANGED")
    return pixels[..., :3] if pixels.shape[2] in (3, 4) else pixels[..., :1]


def swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    """Pixels that are not in colour stay as they are."""
    channels = pixels.shape[2]
    return pixels[..., ::-1] if channels == 3 else pixels[..., [2, 1, 0, 3]] if channels == 4 else pixels


def augmentation(size: int) -> list[Any]:
    """The usual geometry for training a classifier."""
    return [T.RandomResizedCrop(size), T.RandomFlip()]


def as_caffe_reads(picture: bytes | np.ndarray, side: int | None, mode: str = "RGB") -> np.ndarray:
    """Turned and resized as by `convert_imageset`, and by the layers. In uint8 or float32."""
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
