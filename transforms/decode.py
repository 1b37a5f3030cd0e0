"""Decoding an image file's bytes, as late as possible so that a crop can skip most of a JPEG."""

import copy
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.formats.columns import Ints, to_samples
from headrace.formats.errors import FormatError
from headrace.formats.paths import file_in, is_file_struct
from headrace.transforms import codecs
from headrace.transforms.fields import Fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.kernels.pixels import Regions
from headrace.transforms.random import Draws
from headrace.transforms.raster import check_pixel_limit
from headrace.transforms.transform import Transform

_MODES = ("RGB", "BGR", "GRAY", "UNCHANGED")


@dataclass(frozen=True)
class DecodeImage(Transform, pure=True):
    """Decode a JPEG, PNG, WebP, AVIF, JPEG 2000, GIF, BMP, TIFF or PNM to height, width, channel.

    Of a JPEG, only the region that later crops need is decoded.

    Args:
        mode: `"RGB"`, `"BGR"` and `"GRAY"` give uint8, dropping alpha and all but the top 8 bits.
            `"UNCHANGED"` keeps the depth, the alpha, every band and a palette's indices.
        apply_exif: Whether to turn the image as its EXIF orientation says.
        field: The name or position of the file's bytes in a sample.

    Raises:
        ValueError: The mode is unknown, or the field does not hold bytes.
        FormatError: A file is damaged, too large or of another type.

    Example:
        >>> T.DecodeImage()({"image": b"P5 1 1 255 A"})["image"].tolist()
        [[[65, 65, 65]]]
    """

    mode: str = "RGB"
    apply_exif: bool = False
    decodes_files = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {self.mode!r}")

    def edit(self, fields: Fields, draws: Draws) -> None:
        files = files_in(fields, self.field)
        if self.mode == "UNCHANGED":
            fields[self.field] = [codecs.decode(file, self.mode, self.apply_exif) for file in files]
        else:
            fields[self.field] = FusedParams(EncodedPixels(files, self.mode, self.apply_exif))


def files_in(fields: Fields, field: Hashable) -> list[bytes]:
    """The bytes of each sample's file, for a decoder."""
    if fields.has_params(field):
        raise ValueError(f"the field {field!r} is already decoded")
    return [_as_bytes(file, field) for file in to_samples(fields[field])]


def _as_bytes(file: object, field: Hashable) -> bytes:
    if is_file_struct(file):
        file = file_in(file)
    if isinstance(file, bytes | bytearray | memoryview) or (
        isinstance(file, np.ndarray) and file.ndim == 1 and file.dtype == np.uint8
    ):
        return bytes(file)
    raise ValueError(f"the field {field!r} must hold a file's bytes, not {type(file).__name__}")


_RUN_BYTES = 4 << 20  # This much is decoded at once, and rendered while it is still in the CPU's cache.
_KEPT_BYTES = 48 << 20  # The size of a thread's buffer, which holds a whole 16-megapixel image.
_MARGIN = 2  # Extra columns at a region's edge, where chroma upsampling lacks neighbouring pixels.
_scratch = threading.local()  # Buffers are reused, because fresh pages add a tenth to a decode's time.


class EncodedPixels:
    """The `Pixels` of image files. Ordinary JPEGs and PNGs are decoded by region, and others whole."""

    dtype: np.dtype[Any] = np.dtype(np.uint8)
    frames: Ints | None = None

    def __init__(self, files: list[bytes], mode: str, apply_exif: bool) -> None:
        from headrace.transforms import libjpeg, png  # Importing these loads Numba.
        from headrace.transforms.kernels import cpu

        self.kernels: Any = cpu
        self.channels = 1 if mode == "GRAY" else 3
        self.steps = np.array([[self.channels, 1]])
        self._files, self._mode = files, mode
        self._located = libjpeg.locate(files)
        headers = libjpeg.read_headers(self._located)
        self._whole: dict[int, Any] = {}
        self._pngs: dict[int, png.Lines] = {}
        for row, (file, (height, width, _)) in enumerate(zip(files, headers.tolist(), strict=True)):
            if height and not (apply_exif and codecs.is_turned(file)):
                check_pixel_limit(height, width)
            elif not apply_exif and (lines := png.inflate(file, mode)):
                self._pngs[row], headers[row] = lines, (len(lines.data), lines.width, 1)
            else:
                self._whole[row] = codecs.decode(file, mode, apply_exif)
                headers[row] = *self._whole[row].shape[:2], 1
        self.sizes: Ints = headers[:, :2]
        self._mcu_widths = headers[:, 2]

    def packed(self) -> "EncodedPixels":
        return self

    def take(self, rows: Ints) -> "EncodedPixels":
        part, places = copy.copy(self), list(enumerate(rows.tolist()))
        part._files = [self._files[row] for _, row in places]
        part._whole = {place: self._whole[row] for place, row in places if row in self._whole}
        part._pngs = {place: self._pngs[row] for place, row in places if row in self._pngs}
        part._located, part.sizes = self._located[rows], self.sizes[rows]
        part._mcu_widths = self._mcu_widths[rows]
        return part

    def load(self, regions: Regions) -> Iterator[tuple[slice, Ints, Ints]]:
        from headrace.transforms import libjpeg

        starts, ends = regions()
        starts[:, 1] = np.maximum(starts[:, 1] - _MARGIN, 0) // self._mcu_widths * self._mcu_widths
        ends[:, 1] = np.minimum(ends[:, 1] + _MARGIN, self.sizes[:, 1])
        whole, is_png = np.zeros((2, len(starts)), bool)
        is_png[list(self._pngs)] = True
        starts[is_png] = 0
        sizes = ends - starts
        whole[list(self._whole)] = True
        pitches = sizes[:, 1] * self.channels
        offsets = np.concatenate([[0], np.cumsum(sizes[:, 0] * pitches * ~whole)])
        corners = starts[:, 0] * pitches + starts[:, 1] * self.channels
        first = 0
        while first < len(sizes):
            last = max(int(offsets.searchsorted(offsets[first] + _RUN_BYTES, "right")) - 1, first + 1)
            rows = slice(first, last)
            buffer = _buffer(offsets[last] - offsets[first])
            targets = offsets[rows] + (buffer.ctypes.data - offsets[first])
            undone = whole[rows] | is_png[rows]
            libjpeg.decode_regions(
                self._located[rows], starts[rows], sizes[rows], targets, self._mode, undone
            )
            sources = targets - corners[rows]
            for row in np.flatnonzero(undone).tolist():
                if lines := self._pngs.get(first + row):
                    lines.unfilter(
                        sizes[first + row, 0], sizes[first + row, 1], self._mode, int(targets[row])
                    )
                    continue
                image = self._decode_whole(first + row)
                sources[row], pitches[first + row] = image.ctypes.data, image.shape[1] * self.channels
            yield rows, sources, pitches[rows]
            first = last

    def _decode_whole(self, row: int) -> Any:
        if row not in self._whole:
            self._whole[row] = codecs.decode(self._files[row], self._mode, apply_exif=False)
            if self._whole[row].shape[:2] != tuple(self.sizes[row]):
                raise FormatError("the JPEG's size is not what its header says")
        return self._whole[row]


def _buffer(size: int) -> Any:
    if size > _KEPT_BYTES:
        return np.empty(size, np.uint8)
    if not hasattr(_scratch, "buffer"):
        _scratch.buffer = np.empty(_KEPT_BYTES, np.uint8)  # Pages take memory only once they are written.
    return _scratch.buffer
