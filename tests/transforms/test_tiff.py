"""TIFFs as scanners, microscopes and satellites store them."""

import io
import struct

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import headrace as hr
from headrace import transforms as T

unchanged = T.DecodeImage("UNCHANGED")


def values(shape, dtype="u2", bits=None):
    top = 2 ** (bits or min(8 * np.dtype(dtype).itemsize, 16))
    numbers = np.random.default_rng(0).integers(0, top, shape)
    return (numbers / 7 if np.dtype(dtype).kind == "f" else numbers).astype(dtype)


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 2, 3, 4, 5, 13])),
    st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "u8", "f2", "f4", "f8"]),
    st.sampled_from([None, "lzw", "zlib", "zstd", "packbits", "lzma"]),
    st.sampled_from([{}, {"tile": (16, 32)}, {"rowsperstrip": 3}]),
    st.sampled_from("<>"),
    *[st.booleans()] * 3,
)
def test_every_layout_gives_the_stored_values(shape, dtype, compression, parts, order, planar, big, predict):
    image, bands = values(shape, dtype), shape[2]
    file = tiff(
        image[..., 0] if bands == 1 else image.transpose(2, 0, 1) if planar else image,
        photometric="rgb" if bands == 3 else "minisblack",
        planarconfig=None if bands == 1 else "separate" if planar else "contig",
        compression=compression,
        predictor=predict and compression in ("lzw", "zstd") and dtype != "u8",
        byteorder=order,
        bigtiff=big,
        **parts,
    )
    assert_array_equal(unchanged(file), image, strict=True)
    if dtype in ("u1", "u2") and bands <= 4:
        colours = image[..., [0, 1, 2] if bands > 2 else [0, 0, 0]] >> 8 * (image.itemsize - 1)
        assert_array_equal(T.DecodeImage("BGR")(file), colours[..., ::-1].astype("u1"), strict=True)
    else:
        with pytest.raises(hr.FormatError, match="mode='UNCHANGED'"):
            T.DecodeImage()(file)


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000", "jpegxl", "webp", "png", "lerc"])
def test_image_codecs_inside_a_tiff(compression):
    file = tiff(values((40, 36, 3), "u1"), photometric="rgb", compression=compression, tile=(32, 32))
    assert_array_equal(T.DecodeImage()(file), tifffile.imread(io.BytesIO(file)), strict=True)


PAGES = {
    "a line in each page": ((12, 10, 5), (0, 1, 2), {}),
    "a band in each page": ((5, 12, 10), (1, 2, 0), {}),
    "a square of many bands, last": ((9, 9, 30), (0, 1, 2), {}),
    "a square of many bands, first": ((30, 9, 9), (1, 2, 0), {}),
    "one band, first": ((1, 12, 10), (1, 2, 0), {}),
    "a line in each page, with no shape stored": ((12, 10, 5), (0, 1, 2), {"metadata": None}),
    "a square of many bands, with no shape stored": ((9, 9, 30), (0, 1, 2), {"metadata": None}),
    "a band in each page, with no shape stored": ((5, 12, 10), (1, 2, 0), {"metadata": None}),
    "named axes": ((5, 12, 10), (1, 2, 0), {"metadata": {"axes": "CYX"}}),
    "ImageJ": ((5, 12, 10), (1, 2, 0), {"imagej": True, "metadata": {"axes": "CYX"}}),
    "OME": ((5, 12, 10), (1, 2, 0), {"ome": True, "metadata": {"axes": "CYX"}}),
}


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("writer", PAGES)
def test_bands_that_are_stored_as_pages_are_gathered(writer, compression):
    shape, axes, options = PAGES[writer]
    file = tiff(values(shape), compression=compression, **options)
    assert_array_equal(unchanged(file), values(shape).transpose(axes), strict=True)


@pytest.mark.parametrize("metadata", [{}, None])
@pytest.mark.parametrize("shape", [(9, 9, 9), (12, 9, 30)])
def test_an_array_whose_bands_could_be_either_end_is_refused(shape, metadata):
    with pytest.raises(hr.FormatError, match="does not say which axis is the bands"):
        unchanged(tiff(values(shape), metadata=metadata))
    assert_array_equal(unchanged(tiff(values(shape), metadata={"axes": "YXC"})), values(shape))


def test_an_array_of_four_unnamed_axes_is_refused():
    with pytest.raises(hr.FormatError, match="does not say which axis is the bands"):
        unchanged(tiff(values((2, 5, 12, 10))))


def test_a_damaged_jpeg_inside_a_tiff_is_refused():
    Image.fromarray(values((40, 36, 3), "u1")).save(by_libtiff := io.BytesIO(), "TIFF", compression="jpeg")
    for file in (by_libtiff.getvalue(), tiff(values((40, 36, 3), "u1"), compression="jpeg")):
        at = file.index(b"\xff\xda") + 99
        with pytest.raises(hr.FormatError, match="damaged or cut short"):
            unchanged(file[:at] + b"\xff\xd9" + file[at + 2 :])


def test_a_stack_gives_its_first_frame():
    stack = values((2, 5, 12, 10))
    for metadata in ({"axes": "IYX"}, {"axes": "TYX"}, {"axes": "ZYX"}):
        assert_array_equal(unchanged(tiff(stack[0], metadata=metadata)), stack[0, 0, ..., None])
    assert_array_equal(unchanged(tiff(stack[0], volumetric=True, tile=(16, 16))), stack[0, 0, ..., None])
    movie = tiff(stack, imagej=True, metadata={"axes": "TCYX"})
    assert_array_equal(unchanged(movie), stack[0].transpose(1, 2, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"planarconfig": "contig"},
        {"planarconfig": "separate", "rowsperstrip": 4},
        {"planarconfig": "contig", "tile": (16, 16)},
        {"planarconfig": "separate", "compression": "lzw"},
        {"compression": "zlib"},
        {"imagej": True},
        {"metadata": None},
    ],
    ids=str,
)
def test_a_cut_anywhere_is_an_error_or_the_whole_image(options):
    file = tiff(values((6, 7, 5), "u1"), photometric="minisblack", **options)
    whole, refused = unchanged(file), 0
    for length in range(0, len(file), 3):
        try:
            assert_array_equal(unchanged(file[:length]), whole, f"cut at {length}", strict=True)
        except hr.FormatError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("bits", [2, 4, 12])
def test_odd_depths_keep_their_values_or_fill_a_byte(bits):
    image = values((9, 11), "u1" if bits < 8 else "u2", bits)
    entries = {256: 11, 257: 9, 258: bits, 259: 1, 262: 1, 273: 8, 277: 1, 278: 9}
    data = np.packbits((image[..., None] >> np.arange(bits)[::-1] & 1).reshape(9, -1), axis=1).tobytes()
    tags = [struct.pack("<HHII", tag, 3, 1, value) for tag, value in (entries | {279: len(data)}).items()]
    file = b"".join([b"II*\0", struct.pack("<I", 8 + len(data)), data, b"\x09\0", *tags, bytes(4)])
    assert_array_equal(unchanged(file)[..., 0], image, strict=True)
    expected = image >> 4 if bits > 8 else image * (255 // (2**bits - 1))
    assert_array_equal(T.DecodeImage("GRAY")(file)[..., 0], expected)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("1", "group3"),
        ("YCbCr", "raw"),
        ("YCbCr", "jpeg"),
        ("CMYK", "jpeg"),
        ("P", "tiff_lzw"),
    ],
)
def test_colour_models_agree_with_pillow(mode, compression):
    image = Image.fromarray(values((3, 4, 3), "u1")).resize((40, 24)).convert(mode)
    image.save(
        file := io.BytesIO(),
        "TIFF",
        compression=compression,
        **{"quality": 100} if compression == "jpeg" else {},
    )
    expected = np.asarray(image.convert("RGB"))
    assert np.abs(T.DecodeImage()(file.getvalue()).astype(int) - expected).max() <= 6


def test_white_may_be_zero_and_alpha_may_be_multiplied_in():
    grey = values((9, 11), "u1")
    assert_array_equal(unchanged(tiff(grey, photometric="miniswhite"))[..., 0], 255 - grey)
    assert_array_equal(unchanged(tiff(grey > 99, photometric="miniswhite"))[..., 0], (grey <= 99) * 255)
    faded = np.full((2, 2, 4), (10, 20, 51, 51), "u1")
    assert unchanged(tiff(faded, extrasamples=["assocalpha"]))[0, 0].tolist() == [50, 100, 255, 51]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_is_always_applied(orientation):
    file = tiff(values((5, 7, 3), "u1"), extratags=[(274, "H", 1, orientation)])
    for decode in (unchanged, T.DecodeImage(), T.DecodeImage(apply_exif=True)):
        assert_array_equal(decode(file), np.asarray(Image.open(io.BytesIO(file))))


def test_a_raw_files_preview_is_not_taken_for_the_photograph():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(values((6, 8, 3), "u1"), subfiletype=1, subifds=1, metadata=None)
        writer.write(values((60, 80)), photometric="cfa", metadata=None)
    with pytest.raises(hr.FormatError, match="cannot be decoded: its first page is only a preview"):
        T.DecodeImage()(file.getvalue())


def test_too_many_values_are_refused_from_the_header():
    file = io.BytesIO(
        tiff(values((2, 2, 200), "u1"), planarconfig="contig", compression="zlib", metadata=None)
    )
    with tifffile.TiffFile(file, mode="r+") as opened:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            opened.pages.first.tags[name].overwrite(9000)
    with pytest.raises(hr.FormatError, match="9000 by 9000 by 200, over the limit of 600,000,000 values"):
        unchanged(file.getvalue())
