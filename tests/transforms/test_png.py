"""PNGs that are built byte by byte, so that every filter and every kind of damage is met."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import headrace as hr
from headrace import transforms as T


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(filters, width, channels, seed=0, piece=40, before=b"", rows=None):
    """Any bytes are a valid line. Small ones make the ties that Paeth's filter must break in order."""
    rng = np.random.default_rng(seed)
    lines = rng.integers(0, rng.choice([3, 256]), (len(filters), 1 + width * channels), np.uint8)
    lines[:, 0] = filters
    data = zlib.compress(lines.tobytes())
    header = struct.pack(">IIBB3x", width, rows or len(filters), 8, {3: 2, 4: 6}[channels])
    parts = b"".join(chunk(b"IDAT", data[at : at + piece]) for at in range(0, len(data), piece))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + before + parts + chunk(b"IEND")


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=12),
    st.integers(1, 20),
    st.sampled_from([3, 4]),
    st.integers(0, 1000),
    st.sampled_from([1, 40, 10_000]),
    st.sampled_from([b"", chunk(b"gAMA", struct.pack(">I", 100_000)), chunk(b"miNe", b"?")]),
)
def test_every_filter_agrees_with_pillow(filters, width, channels, seed, piece, before):
    file = png(filters, width, channels, seed, piece, before)
    expected = np.asarray(Image.open(io.BytesIO(file)))[..., :3]
    np.testing.assert_array_equal(T.DecodeImage()(file), expected)
    np.testing.assert_array_equal(T.DecodeImage("BGR")(file), expected[..., ::-1])


def test_a_crop_of_the_file_equals_that_crop_of_the_image():
    Image.new("RGB", (30, 20), "teal").save(jpeg := io.BytesIO(), "JPEG")
    files = [png([4, 3, 2, 1, 0] * 4, 23, 3), jpeg.getvalue(), png([0, 4, 1, 3, 2] * 5, 17, 4)] * 20
    crop = T.RandomResizedCrop(8, scale=(0.01, 1))
    fused = hr.Pipeline(files).map(T.DecodeImage(), crop)
    unfused = hr.Pipeline([np.asarray(Image.open(io.BytesIO(file)))[..., :3] for file in files]).map(crop)
    with fused.open(workers=0) as crops, unfused.open(workers=0) as expected:
        np.testing.assert_array_equal(list(crops), list(expected))


def test_a_cut_or_a_changed_byte_never_gives_other_pixels():
    file = png([4, 3, 2, 1, 0], 3, 3)
    expected = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
    refused = 0
    for at in range(len(file)):
        for damaged in (file[:at], file[:at] + bytes([file[at] ^ 0x10]) + file[at + 1 :]):
            try:
                np.testing.assert_array_equal(T.DecodeImage("BGR")(damaged), expected)
            except hr.FormatError:
                refused += 1
    assert refused >= 2 * (len(file) - len(chunk(b"IEND")))


@pytest.mark.parametrize("file", [png([0, 5], 4, 3), png([0, 1], 4, 3, rows=3)], ids=["filter", "short"])
def test_wrong_lines_under_right_checksums_are_refused(file):
    with pytest.raises(hr.FormatError, match="damaged"):
        T.DecodeImage()(file)


@pytest.mark.parametrize(
    ("kind", "start", "compress"),
    [
        (b"iCCP", b"printer\0\0", zlib.compress),
        (b"zTXt", b"Raw profile type icc\0\0", zlib.compress),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0", bytes),
        (b"mkBT", b"", bytes),
    ],
)
def test_a_large_profile_or_note_changes_nothing(kind, start, compress):
    exif = Image.Exif()
    exif[0x0112] = 6
    turn = chunk(b"eXIf", exif.tobytes()[6:])
    plain = png([0, 1, 2], 5, 3, before=turn)
    large = png([0, 1, 2], 5, 3, before=chunk(kind, start + compress(b"notes " * 1_500_000)) + turn)
    for mode in ("RGB", "GRAY", "UNCHANGED"):
        expected = T.DecodeImage(mode)(plain)
        np.testing.assert_array_equal(T.DecodeImage(mode)(large), expected)
        np.testing.assert_array_equal(T.DecodeImage(mode, apply_exif=True)(large), np.rot90(expected, -1))
