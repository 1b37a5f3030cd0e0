"""Decoding TIFF images. tifffile gives the stored samples, and the tags say how they become colours."""

import io
import math
import struct
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from headrace.formats.errors import FormatError
from headrace.transforms.codecs import whole_jpeg
from headrace.transforms.raster import Raster, by_opencv, check_pixel_limit, from_cmyk, turned

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MASK, PHOTOMETRIC.CFA)
_COMMON_SCHEMES = (
    *(COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.JPEG),
    *(COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE),
)
_OLD_SCHEMES = (2, 3, 4, 6, 32766, 32809)  # Fax, old JPEG, NeXT, ThunderScan. Their names vary by version.
# The tags that decide the pixels. tifffile skips a tag that it cannot read, and would use a default.
_NEEDED_TAGS = {258, 259, 262, 273, 277, 279, 284, 317, 320, 324, 325, 338, 339, 347}


def decode(file: bytes, mode: str, indices: bool) -> Raster:
    # These flags keep tifffile from looking for the other files of a microscope's series.
    with tifffile.TiffFile(io.BytesIO(file), _multifile=False, is_mmstack=False, is_ndtiff=False) as tiff:
        page: Any = tiff.pages.first
        if page.is_dng or (page.is_reduced and page.subifds):
            raise NotImplementedError("its first page is only a preview, as in a camera's raw file")
        _check_tags(file, tiff.tiff, page)
        _check_data(file, page)
        if _is_for_libtiff(page):
            return Raster(by_opencv(file, cv2.IMREAD_ANYCOLOR))  # libtiff applies the orientation.
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise NotImplementedError(f"its compression is {page.compression!r}")
        samples = _bands_in_pages(file, tiff, page)
        if samples is None:
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # The first slice of a volume.
            samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        return _interpreted(turned(samples, page.tags.valueof("Orientation")), page, mode, indices)


def _check_tags(file: bytes, layout: Any, page: Any) -> None:
    (count,) = struct.unpack_from(layout.tagnoformat, file, page.offset)
    for index in range(count):
        at = page.offset + layout.tagnosize + index * layout.tagsize
        (code,) = struct.unpack_from(f"{layout.byteorder}H", file, at)
        if code in _NEEDED_TAGS and code not in page.tags:
            raise ValueError(f"its tag {code} cannot be read")
    if not page.size:
        raise ValueError("it has no pixels")
    if page.dtype is None:
        raise NotImplementedError(f"its samples have {page.bitspersample} bits in format {page.sampleformat}")
    check_pixel_limit(page.imagelength, page.imagewidth, page.samplesperpixel * page.imagedepth)
    check_pixel_limit(page.tilelength, page.tilewidth, page.samplesperpixel * page.tiledepth)


def _check_data(file: bytes, page: Any) -> None:
    """tifffile would put zeros in place of a strip or a tile that is missing."""
    offsets, sizes = page.dataoffsets, page.databytecounts
    if page.is_contiguous and page.keyframe.compression == COMPRESSION.NONE:
        return  # tifffile reads such a page in one piece, ignores the byte counts, and raises if it is short.
    if min(len(offsets), len(sizes)) < math.prod(page.keyframe.chunked):
        raise ValueError("some of its strips or tiles are not listed")
    if any(offset + size > len(file) for offset, size in zip(offsets, sizes, strict=False)):
        raise ValueError("a strip or a tile runs past the end of the file")
    if page.keyframe.compression == COMPRESSION.JPEG and page.keyframe.jpegheader is None:
        # tifffile and libtiff ignore libjpeg's warnings.
        start = page.jpegtables[:-2] if page.jpegtables else b"\xff\xd8"
        for offset, size in zip(offsets, sizes, strict=False):
            if offset and size:
                whole_jpeg(start + file[offset + 2 : offset + size])


def _check_chain(file: bytes, layout: Any, offset: int) -> None:
    """Raise if a page's link to the next leads out of the file. tifffile would just give fewer pages."""
    seen = set()
    while offset and offset not in seen:
        seen.add(offset)
        (count,) = struct.unpack_from(layout.tagnoformat, file, offset)
        end = offset + layout.tagnosize + count * layout.tagsize
        (offset,) = struct.unpack_from(layout.offsetformat, file, end)


def _colour_model(page: Any) -> Any:
    """The colour model of the decoded samples. tifffile converts a JPEG's interleaved YCbCr to RGB."""
    converted = page.compression == COMPRESSION.JPEG and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
    return PHOTOMETRIC.RGB if converted and page.photometric == PHOTOMETRIC.YCBCR else page.photometric


def _is_for_libtiff(page: Any) -> bool:
    """libtiff, which OpenCV has, reads the old schemes, and converts 8-bit YCbCr and Lab to RGB."""
    converts = _colour_model(page) in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB) and page.bitspersample == 8
    return page.compression in _OLD_SCHEMES or (converts and page.compression in _COMMON_SCHEMES)


def _bands_in_pages(file: bytes, tiff: Any, page: Any) -> NDArray[Any] | None:
    """The first image of a file in which one image takes several pages. None for any other file."""
    is_array = page.is_shaped or page.software == "tifffile.py"  # With `metadata=None`, no shape is stored.
    if not (is_array or page.is_imagej or page.is_ome) or page.samplesperpixel > 1:
        return None
    _check_chain(file, tiff.tiff, page.offset)
    series = tiff.series[0]
    axes, shape = series.axes, series.shape
    if axes == "QYX" or (axes == "IYX" and not (page.is_shaped or page.is_imagej)):
        axes = _unnamed_axes(*shape)
    elif "Q" in axes and "C" not in axes and series.size > page.size:
        raise _unknown_bands(shape)
    if not {*"YXC"} <= {*axes}:
        return None
    height, width = (shape[axes.index(axis)] for axis in "YX")
    check_pixel_limit(height, width, series.size // (height * width))
    for part in series if series.dataoffset is None else ():
        if part is None:
            raise NotImplementedError("some of its channels are in other files")
        _check_data(file, part)
    whole = series.asarray(maxworkers=1).reshape(shape)
    whole = np.moveaxis(whole, [axes.index(axis) for axis in "YXC"], [0, 1, 2])
    first: NDArray[Any] = whole[(..., *[0] * (whole.ndim - 3))]
    return first


def _unnamed_axes(first: int, middle: int, last: int) -> str:
    """The axes of a 3-D array, from its shape. tifffile writes a page for each index of the first axis."""
    if first == middle != last or last < min(first, middle):
        return "YXC"
    if first != middle == last or first < min(middle, last):
        return "CYX"
    raise _unknown_bands((first, middle, last))


def _unknown_bands(shape: tuple[int, ...]) -> FormatError:
    return FormatError(
        f"the TIFF holds an array of shape {shape}, and does not say which axis is the bands. "
        "Save it with its axes named, as in metadata={'axes': 'YXC'} or 'CYX', or 'TYX' for frames"
    )


def _interpreted(samples: NDArray[Any], page: Any, mode: str, indices: bool) -> Raster:
    model, bits, extras = _colour_model(page), page.bitspersample, page.extrasamples
    if samples.dtype == bool:
        samples, bits = samples.astype(np.uint8) * (1 if model == PHOTOMETRIC.PALETTE else 255), 8
    if model == PHOTOMETRIC.PALETTE:
        return Raster(samples[..., 0] if indices else _looked_up(samples[..., 0], page.colormap))
    # Samples of several depths, as in RGB 565, come stretched to their dtype.
    bits = bits if isinstance(bits, int) else 8 * samples.itemsize
    white = 2**bits - 1 if samples.dtype.kind == "u" else None
    if white and model == PHOTOMETRIC.MINISWHITE and (bits <= 8 or mode != "UNCHANGED"):
        samples = np.dstack([white - samples[..., 0], samples[..., 1:]])
    elif white and model == PHOTOMETRIC.SEPARATED and samples.shape[2] - len(extras) == 4 and bits <= 16:
        samples = from_cmyk(samples, white)
    elif model == PHOTOMETRIC.RGB:
        if bits == 8 and white and extras == (EXTRASAMPLE.ASSOCALPHA,):  # Premultiplied alpha.
            colours = samples[..., :3].astype(np.uint16) * 255 // np.maximum(samples[..., 3:], 1)
            samples = np.dstack([np.minimum(colours, 255).astype(np.uint8), samples[..., 3:]])
        samples = samples if mode == "UNCHANGED" else samples[..., :3]
    elif model not in _GREY and mode != "UNCHANGED":
        name = getattr(model, "name", model)
        raise FormatError(f"the image's colour model is {name}; decode it with mode='UNCHANGED'")
    return Raster(samples, white, alpha=any(extras))


def _looked_up(indices: NDArray[Any], colour_map: NDArray[Any]) -> NDArray[Any]:
    # The map should have 16 bits, but some writers store 8.
    colours: NDArray[Any] = (colour_map >> 8 if colour_map.max() > 255 else colour_map).astype(np.uint8).T
    return colours.take(indices, axis=0)
