import contextlib
import functools
import io
import os
import re
import struct
import tracemalloc
import warnings
import wave
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.transforms import libjpeg

SUBSAMPLINGS = ["444", "422", "420", "440", "411"]
END = b"\xff\xd9"


@pytest.fixture(params=["PIL", "imagecodecs"])
def decoder(request, monkeypatch):
    """The two wheels' copies of libjpeg-turbo have different versions of the ABI."""
    modules = [name for name in libjpeg._LINKED_MODULES if name.startswith(request.param)]
    monkeypatch.setattr(libjpeg, "_LINKED_MODULES", modules)
    monkeypatch.setattr(libjpeg, "functions", functools.cache(libjpeg.functions.__wrapped__))
    libjpeg._found_whole[:] = 0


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


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000"])
def test_every_type_in_every_mode(kind, decoder):
    file = encode(cv2.resize(noise(3, 4, 3) // 2 + 64, (37, 21)), kind)
    np.testing.assert_array_equal(T.DecodeImage()(file), pillow(file))
    np.testing.assert_array_equal(T.DecodeImage("BGR")(file), pillow(file)[..., ::-1])
    np.testing.assert_array_equal(
        T.DecodeImage("UNCHANGED")(file), np.atleast_3d(Image.open(io.BytesIO(file)))
    )
    assert gap(T.DecodeImage("GRAY")(file), pillow(file, "L")).max() <= 1


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("L", "CMYK")]
    + [(kind, mode) for kind in ("PNG", "TIFF") for mode in ("1", "L", "LA", "P", "RGBA")]
    + [("TIFF", "CMYK"), ("WEBP", "RGBA"), ("BMP", "P"), ("GIF", "L"), ("PPM", "L"), ("PPM", "1")]
    + [(kind, mode) for kind in ("AVIF", "JPEG2000") for mode in ("L", "RGBA")]
    + [("JPEG2000", "LA"), ("JPEG2000", "CMYK")],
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


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_cut_anywhere_is_an_error_wherever_the_crop_falls(progressive, decoder):
    file = with_thumbnail(encode(noise(48, 16, 3), quality=20, optimize=True, progressive=progressive))
    cuts = [file[:length] + end for length in range(len(file) - 2) for end in (b"", END)]
    for cut in cuts:
        with pytest.raises(hr.FormatError):
            T.DecodeImage()(cut)
    pipe = hr.Pipeline([file, cuts[-1], cuts[-2], cuts[-59]]).map(T.DecodeImage(), T.RandomCrop(2)).repeat(15)
    with pipe.open(workers=0, on_error="skip") as items:
        assert [items.ids.tolist() for _ in items] == [[0]] * 15


def test_a_download_that_stopped_in_a_preallocated_file_is_an_error(decoder):
    file = with_thumbnail(encode(noise(48, 48, 3)))
    with pytest.raises(hr.FormatError, match="cut short"):
        T.DecodeImage()(file[:-300] + bytes(5000))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000"])
def test_other_types_cut_short_are_errors_or_whole(kind, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # As many training scripts do.
    file = encode(noise(6, 6, 3), kind)
    assert_cuts_are_errors_or_whole(file, "RGB", pillow(file))


def assert_cuts_are_errors_or_whole(file, mode, expected):
    for length in range(len(file)):
        try:
            image = T.DecodeImage(mode)(file[:length])
        except hr.FormatError:
            continue
        np.testing.assert_array_equal(image, expected, f"cut at {length} of {len(file)}")


@pytest.mark.parametrize(
    "trailer",
    [bytes(8) + b"panorama notes" + bytes(300), b"\0\0\x01\x0aImage_UTC_Data1600000000SEFT", bytes(99)],
    ids=len,
)
def test_a_trailer_may_stand_in_place_of_the_end_marker(trailer):
    for options in ({}, {"subsampling": 0, "optimize": True}, {"restart_marker_rows": 1}):
        file = with_thumbnail(encode(noise(40, 56, 3), **options))
        for mode in ("RGB", "GRAY", "UNCHANGED"):
            np.testing.assert_array_equal(T.DecodeImage(mode)(file[:-2] + trailer), T.DecodeImage(mode)(file))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("filler", [b"\0", b"\xff", b" "])
def test_a_cut_jpeg_that_was_padded_never_gives_other_pixels(filler, progressive):
    file = encode(noise(24, 16, 3), quality=30, optimize=True, progressive=progressive)
    for length in range(len(file)):
        with contextlib.suppress(hr.FormatError):
            np.testing.assert_array_equal(T.DecodeImage()(file[:length] + filler * 2000), pillow(file))


JUNK = {
    "text": b"<html><body><h1>502 Bad Gateway</h1></body></html>" * 40,
    "text and zeros": b"Connection reset by peer. " * 40 + bytes(500),
    "noise": (noise(2000) % 255).tobytes(),
    "a trailer": b"\0\0\x01\x0aImage_UTC_Data1600000000SEFT" + bytes(500),
}


@pytest.mark.parametrize("junk", JUNK)
def test_what_follows_a_cut_is_not_taken_for_pixels(junk):
    file = encode(noise(24, 32, 3), quality=60)
    for length in range(file.index(b"\xff\xda") + 14, len(file) - 3):
        with pytest.raises(hr.FormatError, match="cut short"):
            T.DecodeImage()(file[:length] + JUNK[junk])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["baseline", "progressive", "CMYK"])
@pytest.mark.parametrize("values", [(-500, 500), (0, 1000), (0, 1 << 16), (0, 1 << 20)], ids=str)
def test_binary_data_after_a_cut_is_not_taken_for_pixels(values, kind):
    image = Image.fromarray(noise(24, 32, 3)).convert("CMYK" if kind == "CMYK" else "RGB")
    file, rng = encode(image, quality=60, progressive=kind == "progressive"), np.random.default_rng(0)
    for length in range(file.index(b"\xff\xda") + 16, len(file) - 3):
        with pytest.raises(hr.FormatError, match="cut short"):
            T.DecodeImage()(file[:length] + bytes(2) + rng.integers(*values, 2000).astype("<i4").tobytes())


@pytest.mark.parametrize("mode", ["RGB", "UNCHANGED"])
def test_a_cut_that_another_jpeg_follows_is_an_error(mode):
    file = encode(noise(24, 32, 3))
    with pytest.raises(hr.FormatError, match="cut short"):
        T.DecodeImage(mode)(file[:-100] + file)


TRAILERS = {
    "a JPEG": encode(noise(8, 8)),
    "a video": b"\0\0\0\x18ftypmp42" + noise(200_000).tobytes(),
    "notes": bytes(8) + b"panorama notes" + bytes(300),
}


@pytest.mark.parametrize("trailer", [*TRAILERS.values(), b"\n", noise(999).tobytes()], ids=len)
def test_a_whole_jpeg_may_have_any_trailer(trailer, decoder):
    image = Image.fromarray(noise(40, 56, 3))
    plain = encode(image)
    scan = plain.index(b"\xff\xda") + 14
    for file in [
        plain,
        encode(image, progressive=True),
        encode(image.convert("CMYK")),
        encode(image.crop((0, 0, 9, 1))),
        plain[:-2] + b"padding" + plain[-2:],
        plain[:-2] + b"\xff\xd0" + plain[-2:],  # A last restart marker, as some webcams write.
        plain[:-2] + bytes(500) + plain[-2:],
        plain[: scan - 3] + bytes(3) + plain[scan:],  # Scan parameters as some Samsung phones write them.
        plain[:20] + b"stray" + plain[20:],
        imagecodecs.jpeg8_encode(noise(40, 56, 3), lossless=True),
    ]:
        np.testing.assert_array_equal(T.DecodeImage()(file + trailer), T.DecodeImage()(file))


@pytest.mark.parametrize("trailer", TRAILERS)
def test_another_file_may_stand_in_place_of_the_end_marker(trailer):
    file = encode(noise(40, 56, 3))
    np.testing.assert_array_equal(T.DecodeImage("UNCHANGED")(file[:-2] + TRAILERS[trailer]), pillow(file))


@pytest.mark.parametrize("padding", [b"\r\n", bytes(300)], ids=["line end", "zeros"])
def test_a_padded_jpeg_may_have_a_comment_after_its_pixels_but_may_not_be_cut(padding):
    file = encode(noise(40, 56, 3))
    commented = file[:-2] + b"\xff\xfe\0\x05abc" + file[-2:]
    np.testing.assert_array_equal(T.DecodeImage()(commented + padding), pillow(file))
    with pytest.raises(hr.FormatError, match="cut short"):
        T.DecodeImage()(file[:-200] + file[-2:] + padding)


def test_a_trailer_is_found_after_zeros_among_the_pixels():
    image = np.zeros((320, 64), np.uint8)
    image[::80] = image[-1] = noise(64)
    file = encode(image, optimize=True)
    assert len(re.findall(rb"\0{4,}", file[file.index(b"\xff\xda") + 10 :])) > 2
    trailer = JUNK["a trailer"] + JUNK["text and zeros"] * 3
    np.testing.assert_array_equal(T.DecodeImage()(file[:-2] + trailer), pillow(file))


def test_regions_are_decoded_by_the_library_in_pillows_wheel(monkeypatch):
    file = encode(noise(40, 56, 3))
    monkeypatch.delattr(cv2, "imdecode")
    np.testing.assert_array_equal(
        run([file], T.DecodeImage(), T.CenterCrop(8))[0], pillow(file)[16:24, 24:32]
    )


def test_damage_inside_jpegs_leaves_their_neighbours_whole():
    rng = np.random.default_rng(0)
    good = [subsampled(noise(40, 56, 3), kind, scans) for kind in SUBSAMPLINGS for scans in (False, True)]
    files = []
    for file in good * 30:
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[rng.integers(2, rng.choice([150, 700, len(file)]), 2)] = rng.integers(0, 256, 2)
        size = slice(at := re.search(rb"\xff[\xc0\xc2]", file).start() + 5, at + 4)
        damaged[size] = list(file[size])  # A huge image would only be slow.
        files += [damaged.tobytes(), file]
    pipe = hr.Pipeline(files).map(T.DecodeImage(), T.CenterCrop(8))
    with pipe.open(workers=0, on_error="skip", max_errors=None) as items:
        crops = {items.ids.item(): crop for crop in items}
    assert len(files) // 2 < len(crops) < len(files)
    for index in range(1, len(files), 2):
        np.testing.assert_array_equal(crops[index], pillow(files[index])[16:24, 24:32])


def kinds_of_jpeg():
    image = Image.fromarray(cv2.resize(noise(24, 8, 3), (24, 96)))
    deep = np.asarray(image).astype("u2") << 4
    return {
        "baseline": encode(image),
        "grey": encode(image.convert("L"), optimize=True),
        "progressive": encode(image, progressive=True),
        "restarts": encode(image, restart_marker_rows=1),
        "CMYK": encode(image.convert("CMYK")),
        "12 bits": imagecodecs.jpeg8_encode(deep, bitspersample=12),
        "lossless": imagecodecs.jpeg8_encode(np.asarray(image), lossless=True),
    }


KINDS = kinds_of_jpeg()


def assert_refused_on_every_path(file):
    for mode in ("RGB", "GRAY", "UNCHANGED"):
        with pytest.raises(hr.FormatError, match="cut short"):
            T.DecodeImage(mode)(file)
    pipe = hr.Pipeline([KINDS["baseline"], *[file] * 6]).map(T.DecodeImage(), T.RandomCrop(2))
    with pipe.open(workers=0, on_error="skip") as items:
        assert [items.ids.tolist() for _ in items] == [[0]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_damage_that_libjpeg_sees_is_refused_wherever_the_crop_falls(kind, decoder):
    file = KINDS[kind]
    T.DecodeImage()(file)  # That the sound file was found whole must not count for its damaged copies.
    scan = file.rindex(b"\xff\xda") + 16
    at = (scan + len(file)) // 2
    for damaged in [
        file[:at] + END,
        file[:at] + END + bytes(99),
        file[:at] + bytes(5000) + END,
        file[:at] + b"502 Bad Gateway " * 500 + END,
        file[:scan] + file[at:],
        file[:at] + file[scan:],
        file[:at] + b"\xff\xd5" + file[at + 2 :],
        file[:at] + b"\xff\0" * 8 + file[at + 16 :],
        file[:30] + encode(noise(96, 24, 3), comment=bytes(99)),
    ]:
        assert_refused_on_every_path(damaged)


def test_a_jpeg_that_lacks_a_scan_is_refused(decoder):
    file = KINDS["progressive"]
    scans = [found.start() for found in re.finditer(rb"\xff\xda", file)]
    for at in scans[1:]:
        assert_refused_on_every_path(file[:at] + END)
    assert_refused_on_every_path(file[: scans[1]] + file[file.index(b"\xff\xc4", scans[1]) :])
    # A sequential file may have a scan for each component. This one has only the first of three.
    grey = KINDS["grey"]
    frame = grey.index(b"\xff\xc0")
    colour = b"\xff\xc0\0\x11" + grey[frame + 4 : frame + 9] + b"\3\1\x11\0\2\x11\0\3\x11\0"
    assert_refused_on_every_path(grey[:frame] + colour + grey[frame + 13 :])


def test_a_shorter_scan_script_is_not_called_damage():
    file = KINDS["progressive"]
    with pytest.raises(hr.FormatError, match="saved without its finer detail") as error:
        T.DecodeImage()(file[: file.rindex(b"\xff\xc4")] + END)
    assert "damaged" not in str(error.value)


@pytest.mark.slow
def test_an_arithmetic_jpeg_cut_anywhere_is_an_error(decoder):
    # The file is `noise(33, 47, 3)`, saved by `cjpeg -arithmetic`.
    file = (Path(__file__).parents[1] / "data" / "arithmetic.jpg").read_bytes()
    np.testing.assert_array_equal(T.DecodeImage()(file), pillow(file))
    for length in range(file.index(b"\xff\xda") + 14, len(file) - 2):
        for trailer in (b"", TRAILERS["notes"], TRAILERS["a JPEG"]):
            with pytest.raises(hr.FormatError, match="cut short"):
                T.DecodeImage()(file[:length] + trailer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_harmless_warnings_do_not_refuse_a_jpeg(kind, decoder):
    file = KINDS[kind]
    scan = file.index(b"\xff\xda")
    for odd in [
        file[:-2],
        file[:-1],
        file[:-2] + b"stray bytes" + END,
        *(file[:-2] + bytes(count) + END + bytes(count) for count in (1, 9, 17, 30, 500)),
        file[:-2] + b" " * 500 + END + b"\r\n",
        file[:scan] + b"stray" * 99 + file[scan:],
        with_thumbnail(file[:scan] + b"stray" + file[scan:]),
        file.replace(b"JFIF\0\1", b"JFIF\0\3"),
        *(re.sub(rb"(?=\xff[\xd0-\xd7])", stray, file) for stray in (b"abc", b"a" * 12, bytes(60))),
    ]:
        np.testing.assert_array_equal(T.DecodeImage("UNCHANGED")(odd), T.DecodeImage("UNCHANGED")(file))
        crops = run([odd, file], T.DecodeImage(), T.CenterCrop(8))
        np.testing.assert_array_equal(*crops)


def test_stray_bytes_of_many_restart_intervals_do_not_add_up(decoder):
    file = encode(noise(320, 16, 3), restart_marker_rows=1)
    odd = re.sub(rb"(?=\xff[\xd0-\xd7])", b"ab", file)[:-2] + b"stray bytes" + END
    np.testing.assert_array_equal(T.DecodeImage()(odd), pillow(file))


def test_padding_may_follow_pixels_that_end_in_a_zero_byte():
    files = [encode(Image.fromarray(noise(16, 16) // scale).convert("RGB")) for scale in range(1, 60)]
    files = [file for file in files if file[-3] == 0]
    assert files
    for file in files:
        for tail in (TRAILERS["notes"], bytes(99) + END):
            np.testing.assert_array_equal(T.DecodeImage()(file[:-2] + tail), pillow(file))


def test_jpegs_are_refused_without_a_library_that_can_check_them(decoder, monkeypatch):
    monkeypatch.setattr(libjpeg, "_LINKED_MODULES", ["PIL._imagingmath"])
    with pytest.raises(ImportError, match="libjpeg-turbo 3"):
        T.DecodeImage()(KINDS["baseline"])


def palette_image(indices, kind, **options):
    image = Image.fromarray(indices)
    image.putpalette(noise(indices.max().item() + 1, 3).tobytes())
    return encode(image, kind, **options)


@pytest.mark.parametrize("colours", [2, 3, 16, 21, 256])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("PNG", {}), ("PNG", {"transparency": 1}), ("GIF", {"optimize": False}), ("BMP", {}), ("TIFF", {})],
)
def test_unchanged_gives_a_palettes_indices(kind, options, colours):
    indices = (np.arange(17 * 19).reshape(17, 19) % colours).astype(np.uint8)
    file = palette_image(indices, kind, **options)
    np.testing.assert_array_equal(T.DecodeImage("UNCHANGED")(file), indices[..., None], strict=True)
    np.testing.assert_array_equal(T.DecodeImage()(file), pillow(file))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "TIFF"])
def test_a_cut_mask_is_an_error_or_whole(kind, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    indices = noise(8, 8) % 5
    assert_cuts_are_errors_or_whole(palette_image(indices, kind), "UNCHANGED", indices[..., None])


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_palette_mask_moves_with_its_image_and_keeps_its_classes(batch_first):
    classes = np.array([0, 7, 15, 255], np.uint8)[noise(5, 6) % 4].repeat(9, 0).repeat(9, 1)
    joint = {"image": "image", "seg": "mask"}
    moves = T.RandomResizedCrop(32, field=joint), T.RandomFlip(field=joint), T.RandomCrop(30, 4, field=joint)

    def moved(seg, *decoders):
        pipe = hr.Pipeline([{"image": encode(noise(45, 54, 3)), "seg": seg}] * 8)
        steps = T.DecodeImage(), *decoders, *moves
        with (pipe.batch(8).map(*steps) if batch_first else pipe.map(*steps).batch(8)).open(
            workers=0
        ) as items:
            return next(items)["seg"]

    masks = moved(palette_image(classes, "PNG"), T.DecodeImage("UNCHANGED", field="seg"))
    np.testing.assert_array_equal(masks, moved(classes)[..., None], strict=True)
    assert np.unique(masks).tolist() == [0, 7, 15, 255]


@pytest.mark.parametrize("bits", [10, 12])
def test_a_deep_avif_keeps_its_values_or_gives_their_top_bits(bits):
    image = noise(16, 18, 3, dtype=np.uint16) >> 16 - bits
    file = imagecodecs.avif_encode(image, 100, bitspersample=bits, speed=10)
    np.testing.assert_array_equal(T.DecodeImage("UNCHANGED")(file), image, strict=True)
    assert gap(T.DecodeImage()(file), image >> bits - 8).max() <= 1  # libavif rounds.


@pytest.mark.parametrize("kind", ["AVIF", "GIF", "PNG", "TIFF", "WEBP"])
def test_several_frames_give_the_first(kind):
    frames = [Image.fromarray(noise(3, 16, 18, 3)[index]) for index in range(3)]
    file = encode(frames[0], kind, save_all=True, append_images=frames[1:])
    np.testing.assert_array_equal(T.DecodeImage()(file), pillow(file))


@pytest.mark.parametrize("container", ["JP2", "J2K"])
@pytest.mark.parametrize(("bits", "bands"), [(8, 3), (12, 1), (12, 3), (16, 3), (16, 4), (15, 6)])
def test_jpeg_2000_of_any_depth(container, bits, bands):
    image = (noise(33, 35, bands, dtype=np.uint16) >> 16 - bits).astype("u1" if bits == 8 else "u2")
    file = imagecodecs.jpeg2k_encode(image, codecformat=container, bitspersample=bits, planar=False)
    np.testing.assert_array_equal(T.DecodeImage("UNCHANGED")(file), image, strict=True)
    if bands <= 4:
        np.testing.assert_array_equal(T.DecodeImage()(file), image[..., np.arange(3) % bands] >> bits - 8)


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(("bits", "lossless"), [(12, False), (8, True), (12, True), (16, True)])
def test_deep_and_lossless_jpegs(bits, lossless, bands, decoder):
    image = (noise(17, 19, bands, dtype=np.uint16) >> 16 - bits).astype("u1" if bits == 8 else "u2")
    options = {"lossless": True} if lossless else {"level": 100, "subsampling": "444"}
    file = imagecodecs.jpeg8_encode(image, bitspersample=bits, **options)
    assert gap(T.DecodeImage("UNCHANGED")(file), image).max() <= (0 if lossless else 8)
    assert gap(T.DecodeImage()(file), image[..., np.arange(3) % bands] >> bits - 8).max() <= (not lossless)


@pytest.mark.parametrize("white", [15, 255, 1023, 4095])
def test_a_pgm_is_scaled_by_its_own_maximum(white):
    values, header = np.array([0, white // 3, white]), b" 3 1 %d\n" % white
    for file in (
        b"P5" + header + values.astype(">u2" if white > 255 else "u1").tobytes(),
        b"P2" + header + b"%d %d %d\n" % tuple(values),
    ):
        assert T.DecodeImage("GRAY")(file).ravel().tolist() == [0, 85, 255]


def test_a_gif_needs_no_trailer():
    file = encode(noise(9, 7, 3), "GIF")
    np.testing.assert_array_equal(T.DecodeImage()(file[:-1]), pillow(file))


def test_a_file_that_is_sound_is_not_called_damaged():
    bitmap = bytearray(encode(noise(8, 8, 3), "BMP"))
    bitmap[30] = 4  # Its pixels are a JPEG.
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(100))
    for file, reason in [
        (sound.getvalue(), "WAVE.*is no image"),
        (b"BMW and MINI sales, by quarter", "is no image"),
        (b"II. The second chapter", "is no image"),
        (imagecodecs.jpegxl_encode(noise(8, 8, 3)), "JPEG XL, which headrace does not decode"),
        (encode(noise(8, 8, 3), "DDS"), "DDS, which headrace does not decode"),
        (bytes(128) + b"DICM" + bytes(50), "DICOM, which headrace does not decode"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIF, which headrace does not decode"),
        (bytes(bitmap), "this kind of BMP image cannot be decoded"),
    ]:
        with pytest.raises(hr.FormatError, match=reason) as caught:
            T.DecodeImage()(file)
        assert "damaged" not in str(caught.value)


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
    elif kind == "JPEG2000":
        struct.pack_into(">II", file, file.index(b"\xff\x4f\xff\x51") + 8, side, side)
    elif kind == "TIFF":
        for tag in (256, 257):
            struct.pack_into("<I", file, file.index(struct.pack("<HHI", tag, 4, 1)) + 8, side)
    else:
        struct.pack_into(">II", file, 16, side, side)
        struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize("mode", ["RGB", "UNCHANGED"])
@pytest.mark.parametrize("side", [12_248, 60_000])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "JPEG2000", "TIFF"])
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
        if original.mode.startswith(("I;16", "P")) or (
            original.mode == "RGBA" and unchanged.dtype == np.uint8
        ):
            np.testing.assert_array_equal(unchanged, np.atleast_3d(original), str(path))


def test_regions_of_wild_jpegs():
    assert_regions_match([path.read_bytes() for path in files_in("HEADRACE_WILD", "images/jpeg/*")], draws=30)


def test_photographs():
    files = [path.read_bytes() for path in files_in("HEADRACE_PHOTOS", "*.JPEG")[::40]]
    assert_regions_match(files, draws=1)
    for image, file in zip(run(files, T.DecodeImage(), T.Resize((224, 224))), files, strict=True):
        expected = Image.fromarray(pillow(file)).resize((224, 224), Image.Resampling.BILINEAR)
        assert gap(image, np.asarray(expected)).mean() <= 1.5
