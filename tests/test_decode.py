import io
import os
import struct
import tracemalloc
import warnings
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import headrace as hr
from headrace import formats
from headrace import transforms as T

SUBSAMPLINGS = ["444", "422", "420", "440", "411"]


@pytest.fixture(params=["turbojpeg", "opencv"])
def decoder(request, monkeypatch):
    if request.param == "opencv":
        monkeypatch.setattr("headrace.transforms.turbojpeg.functions", lambda: None)


def files_in(variable, pattern):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    paths = sorted(Path(os.environ[variable]).glob(pattern))
    assert paths
    return paths


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, shape, dtype)


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def subsampled(image, subsampling, progressive=False):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{subsampling}")
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor, cv2.IMWRITE_JPEG_PROGRESSIVE, int(progressive)]
    return cv2.imencode(".jpg", image, options)[1].tobytes()


def with_segment(jpeg, marker, payload):
    return jpeg[:2] + marker + struct.pack(">H", len(payload) + 2) + payload + jpeg[2:]


def with_thumbnail(jpeg):
    no_tags = b"Exif\0\0II*\0\x08\0\0\0" + bytes(6)
    return with_segment(jpeg, b"\xff\xe1", no_tags + encode(noise(8, 8), optimize=True))


def pillow(file, mode="RGB", apply_exif=False):
    image = Image.open(io.BytesIO(file))
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = (ImageOps.exif_transpose(image) if apply_exif else image).convert("RGBA")
    return np.atleast_3d(image.convert(mode))


def gap(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b)


def run(samples, *transforms):
    with hr.Pipeline(samples).map(*transforms).open(workers=0) as items:
        return list(items)


def assert_regions_match(files, draws, mode="RGB"):
    """Crops of files, which decode a region, equal the same crops of the decoded images."""
    wholes = [T.DecodeImage(mode)(file) for file in files]
    for crop in (
        T.RandomCrop(1),
        T.RandomCrop((9, 18), padding=20),
        T.RandomResizedCrop(12, scale=(0.001, 1), ratio=(0.1, 10), interpolation="bicubic"),
    ):
        regions = run(files * draws, T.DecodeImage(mode), crop)
        np.testing.assert_array_equal(regions, run(wholes * draws, crop))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_every_type_in_every_mode(kind, decoder):
    file = encode(cv2.resize(noise(3, 4, 3) // 2 + 64, (37, 21)), kind)
    np.testing.assert_array_equal(T.DecodeImage()(file), pillow(file))
    np.testing.assert_array_equal(T.DecodeImage("BGR")(file), pillow(file)[..., ::-1])
    np.testing.assert_array_equal(T.DecodeImage("UNCHANGED")(file)[..., :3], pillow(file))
    assert gap(T.DecodeImage("GRAY")(file), pillow(file, "L")).max() <= 1


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("L", "CMYK")]
    + [(kind, mode) for kind in ("PNG", "TIFF") for mode in ("1", "L", "LA", "P", "RGBA")]
    + [("TIFF", "CMYK"), ("WEBP", "RGBA"), ("BMP", "P"), ("GIF", "L"), ("PPM", "L"), ("PPM", "1")],
)
def test_every_colour_model(kind, mode, decoder):
    file = encode(Image.fromarray(noise(21, 37, 4)).convert(mode), kind)
    assert gap(T.DecodeImage()(file), pillow(file)).max() <= 3
    assert T.DecodeImage("GRAY")(file).shape == (21, 37, 1)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_unchanged_keeps_depth_and_alpha(kind):
    for image in (noise(9, 7, dtype=np.uint16), noise(9, 7), noise(9, 7, 4)):
        decoded = T.DecodeImage("UNCHANGED")(encode(image, kind))
        np.testing.assert_array_equal(decoded, np.atleast_3d(image), strict=True)


def test_sixteen_bits_give_their_high_byte():
    image = noise(9, 7, 3, dtype=np.uint16)
    file = cv2.imencode(".png", image)[1]
    np.testing.assert_array_equal(T.DecodeImage("BGR")(file), (image >> 8).astype(np.uint8), strict=True)


def test_floats_need_unchanged():
    image = noise(9, 7).astype(np.float32) / 7
    np.testing.assert_array_equal(T.DecodeImage("UNCHANGED")(encode(image, "TIFF"))[..., 0], image)
    with pytest.raises(hr.FormatError, match="UNCHANGED"):
        T.DecodeImage()(encode(image, "TIFF"))


def test_gray_is_a_jpegs_own_luma(decoder):
    file = encode(noise(21, 37, 3))
    luma = Image.open(io.BytesIO(file))
    luma.draft("L", luma.size)
    np.testing.assert_array_equal(T.DecodeImage("GRAY")(file)[..., 0], luma)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_is_applied_only_on_request(kind, orientation, decoder):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encode(noise(21, 37, 3), kind, exif=exif)
    np.testing.assert_array_equal(T.DecodeImage()(file), pillow(file))
    np.testing.assert_array_equal(T.DecodeImage(apply_exif=True)(file), pillow(file, apply_exif=True))


def test_damaged_exif_leaves_the_image_upright(decoder):
    file = encode(noise(21, 37, 3), dpi=(72, 72))
    damaged = with_segment(file, b"\xff\xe1", b"Exif\0\0not a TIFF header")
    np.testing.assert_array_equal(T.DecodeImage(apply_exif=True)(damaged), pillow(file))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_a_region_equals_that_part_of_the_whole(subsampling, progressive):
    sizes = [(1, 1), (2, 3), (40, 4), (17, 17), (33, 34), (64, 64), (67, 99)]
    files = [subsampled(noise(*size, 3), subsampling, progressive) for size in sizes]
    for file in files:
        np.testing.assert_array_equal(T.DecodeImage()(file), pillow(file))
    assert_regions_match(files, draws=40)
    assert_regions_match(files, draws=5, mode="GRAY")


def test_large_and_small_files_of_several_types_share_a_batch(decoder):
    large = encode(cv2.resize(noise(30, 30, 3), (1300, 1200)))
    files = [encode(noise(9, 7, 3)), large, encode(noise(5, 6), "PNG"), large, encode(noise(20, 20))]
    for image, file in zip(T.DecodeImage()(files), files, strict=True):
        np.testing.assert_array_equal(image, pillow(file))


@pytest.mark.parametrize("tail", [b"\0" * 7, b"\n", b"<html>\xff\xd9", encode(noise(8, 8))], ids=len)
def test_bytes_after_the_end_marker_are_ignored(tail, decoder):
    file = encode(noise(40, 40, 3))
    np.testing.assert_array_equal(T.DecodeImage()(file + tail), pillow(file))
    assert_regions_match([file + tail], draws=5)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_cut_anywhere_is_an_error_wherever_the_crop_falls(progressive, decoder):
    file = with_thumbnail(encode(noise(48, 16, 3), quality=20, optimize=True, progressive=progressive))
    cuts = [file[:length] for length in range(len(file))]
    for cut in cuts:
        with pytest.raises(hr.FormatError):
            T.DecodeImage()(cut)
    pipe = hr.Pipeline([file, cuts[-1], cuts[-2], cuts[-30]]).map(T.DecodeImage(), T.RandomCrop(2)).repeat(15)
    with pipe.open(workers=0, on_error="skip") as items:
        assert [items.ids.tolist() for _ in items] == [[0]] * 15


def test_a_download_that_stopped_in_a_preallocated_file_is_an_error(decoder):
    file = with_thumbnail(encode(noise(48, 48, 3)))
    with pytest.raises(hr.FormatError, match="cut short"):
        T.DecodeImage()(file[:-300] + bytes(5000))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the tags of a cut TIFF.
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_other_types_cut_short_are_errors_or_whole(kind):
    file = encode(noise(6, 6, 3), kind)
    for length in range(len(file)):
        try:
            image = T.DecodeImage()(file[:length])
        except hr.FormatError:
            continue
        np.testing.assert_array_equal(image, pillow(file))


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", "empty"), (b"<!DOCTYPE html><p>404", "DOCTYPE"), (encode(noise(64, 64, 3))[:-99], "cut short")],
    ids=["empty", "html", "truncated"],
)
def test_a_bad_file_is_named(tmp_path, content, reason, pool):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/a.JPEG").write_bytes(encode(noise(9, 9, 3), "PNG"))
    (tmp_path / "cat/b.jpg").write_bytes(content)
    pipe = hr.Pipeline(formats.ImageFolder(tmp_path)).map(T.DecodeImage(), T.CenterCrop(9))
    with pipe.open(workers=pool) as items:
        np.testing.assert_array_equal(next(items)["image"], noise(9, 9, 3))
        with pytest.raises(hr.SampleError, match=rf"cat/b\.jpg.*{reason}"):
            next(items)


def claiming(kind, side):
    """A small file whose header says that it is `side` pixels square."""
    file = bytearray(encode(noise(8, 8, 3), kind))
    if kind == "JPEG":
        struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into(">II", file, 16, side, side)
        struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize("mode", ["RGB", "UNCHANGED"])
@pytest.mark.parametrize("side", [12_248, 60_000])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_too_many_pixels_are_refused_before_allocation(kind, side, mode, decoder):
    T.DecodeImage(mode)(claiming(kind, 8))  # Imports and compiles.
    tracemalloc.start()
    try:
        with pytest.raises(hr.FormatError, match=f"{side} by {side}, over the limit of 150,000,000"):
            T.DecodeImage(mode)(claiming(kind, side))
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_pillows_own_pixel_limit_plays_no_part(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50)
    with warnings.catch_warnings(action="error"):
        for side in (8, 20):
            assert T.DecodeImage()(encode(noise(side, side), "PNG")).shape == (side, side, 3)


def test_input_that_is_not_a_files_bytes():
    file = encode(noise(8, 8, 3))
    for kind in (bytearray, memoryview):
        np.testing.assert_array_equal(T.DecodeImage()({"image": kind(file)})["image"], pillow(file))
    for wrong in ("cat.jpg", noise(8, 8, 3), None):
        with pytest.raises(ValueError, match="must hold a file's bytes"):
            T.DecodeImage()(wrong)
    with pytest.raises(hr.SampleError, match="already decoded"):
        run([file], T.DecodeImage(), T.DecodeImage())


def test_wild_images_match_pillow(decoder):
    for path in files_in("HEADRACE_WILD", "images/*/*"):
        file = path.read_bytes()
        for exif in (False, True):
            assert gap(T.DecodeImage(apply_exif=exif)(file), pillow(file, apply_exif=exif)).max() <= 3, path
        assert T.DecodeImage("GRAY")(file).shape == pillow(file, "L").shape, path
        original, unchanged = Image.open(io.BytesIO(file)), T.DecodeImage("UNCHANGED")(file)
        if original.mode.startswith("I;16") or (original.mode == "RGBA" and unchanged.dtype == np.uint8):
            np.testing.assert_array_equal(unchanged, np.atleast_3d(original), str(path))


def test_regions_of_wild_jpegs():
    assert_regions_match([path.read_bytes() for path in files_in("HEADRACE_WILD", "images/jpeg/*")], draws=30)


def test_photographs():
    files = [path.read_bytes() for path in files_in("HEADRACE_PHOTOS", "*.JPEG")[::40]]
    assert_regions_match(files, draws=1)
    for image, file in zip(run(files, T.DecodeImage(), T.Resize((224, 224))), files, strict=True):
        expected = Image.fromarray(pillow(file)).resize((224, 224), Image.Resampling.BILINEAR)
        assert gap(image, np.asarray(expected)).mean() <= 1.5
