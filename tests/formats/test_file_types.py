"""Files are told by their bytes, in the same way by ImageFolder, the sources and the command."""

import io
import struct
import sys
import tarfile

import imagecodecs
import numpy as np
import pytest
import tifffile
from command import PIXELS, decoded, encoded, put, result, run
from PIL import Image

import headrace as hr
from headrace import formats
from headrace import transforms as T

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

OTHER_IMAGES = {
    ".heic": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    ".jxl": imagecodecs.jpegxl_encode(PIXELS[0]),
    ".dcm": bytes(128) + b"DICM\x02\0\0\0UL",
    ".exr": b"v/1\x01\x02\0\0\0channels\0",
    ".CR2": b"II*\0\x10\0\0\0CR\x02\0",
    ".raf": b"FUJIFILMCCD-RAW 0201",
    ".svg": b'<?xml version="1.0"?>\n<!-- A logo -->\n<svg xmlns="x"/>',
    ".qoi": imagecodecs.qoi_encode(PIXELS[0]),
}


def folder(root, files):
    for name, data in files.items():
        put(root / name, data)
    return root


def names(source):
    return [source.key(index).rpartition("/")[2] for index in range(len(source))]


def test_a_folder_has_every_image_whatever_its_name(tmp_path):
    kinds = {
        "a.avif": "AVIF",
        "b.JP2": "JPEG2000",
        "c": "JPEG",
        "d.jpg_large": "JPEG",
        "e.php?id=3": "WEBP",
        "f.1": "TIFF",
    }
    images = {f"cat/{name}": encoded(PIXELS[0], kind) for name, kind in kinds.items()}
    others = {
        "README": b"BMW",
        "a.wav": b"RIFF\0\0\0\0WAVEfmt ",
        "a.mp4": b"\0\0\0\x18ftypisom",
        "empty": b"",
    }
    source = formats.ImageFolder(folder(tmp_path, images | {f"cat/{k}": v for k, v in others.items()}))
    assert names(source) == list(kinds)
    with hr.Pipeline(source).map(T.DecodeImage()).open(workers=0) as items:
        for item, file in zip(items, images.values(), strict=True):
            np.testing.assert_array_equal(item["image"], Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("extension", OTHER_IMAGES)
def test_an_image_that_we_do_not_decode_is_listed_and_then_named(tmp_path, extension, named):
    name = f"b{extension * named}"
    root = folder(tmp_path, {"cat/a.png": encoded(PIXELS[0]), f"cat/{name}": OTHER_IMAGES[extension]})
    assert formats.ImageFolder(root)[1] == {"image": OTHER_IMAGES[extension], "label": 0}
    pipe = hr.Pipeline(formats.ImageFolder(root)).map(T.DecodeImage())
    with pytest.raises(hr.SampleError, match=f"cat/{name}.*does not decode"), pipe.open(workers=0) as items:
        list(items)


@pytest.mark.parametrize("extensions", [[".png", ".npy"], ("PNG", "*.npy"), {"npy", "png"}])
def test_extensions_choose_the_files(tmp_path, extensions):
    root = folder(
        tmp_path, {f"cat/{name}": encoded(PIXELS[0]) for name in ("a.Png", "b.jpg", "c.npy", "dpng")}
    )
    assert names(formats.ImageFolder(root, extensions=extensions)) == ["a.Png", "c.npy"]
    assert names(formats.ImageFolder(root, extensions=".jpg")) == ["b.jpg"]
    with pytest.raises(hr.FormatError, match=r"no images with a name that ends in \.gif"):
        len(formats.ImageFolder(root, extensions=".gif"))


@pytest.mark.parametrize("extensions", [[], "", 3, [b".png"], ["."]])
def test_bad_extensions_are_refused_at_once(extensions):
    with pytest.raises(ValueError, match="extensions must be"):
        formats.ImageFolder("photos", extensions=extensions)


def test_a_binary_file_of_no_known_type_is_refused_until_extensions_choose(tmp_path, caplog):
    files = {"README.md": b"Cells", "a/0.png": encoded(PIXELS[0]), "a/0.json": b"{}", "a/LICENCE": b"MIT\r\n"}
    assert len(formats.ImageFolder(folder(tmp_path, files))) == 1 and not caplog.text
    put(tmp_path / "a/1.czi", b"ZISRAWFILE" + bytes(99))
    assert len(formats.ImageFolder(tmp_path, extensions=[".png", ".czi"])) == 2 and not caplog.text
    assert len(formats.ImageFolder(tmp_path, extensions=".png")) == 1 and not caplog.text
    with pytest.raises(hr.FormatError, match=r"1 binary file\(s\) .*'a/1\.czi'.*extensions="):
        len(formats.ImageFolder(tmp_path))


def test_what_tools_leave_among_images_is_passed_over(tmp_path):
    names = [
        "n01.tar",
        "all.ZIP",
        "b.tar.gz",
        "labels.cache",
        "features.h5",
        "__pycache__/x.pyc",
        "Thumbs.db",
        "a.csv.gz",
    ]
    files = {f"a/{name}": bytes(99) for name in names} | {"a/README": "Cells".encode("utf-16")}
    assert len(formats.ImageFolder(folder(tmp_path, files | {"a/n01/0.png": encoded(PIXELS[0])}))) == 1
    put(tmp_path / "b/n02.tar", bytes(99))  # This one was not unpacked.
    with pytest.raises(hr.FormatError, match=r"1 binary file\(s\) .*'b/n02\.tar'"):
        len(formats.ImageFolder(tmp_path))


def test_a_state_from_a_shorter_listing_is_refused_or_resumes_exactly(tmp_path):
    files = ("a.jpg", "b.avif", "c.png", "d.heic", "e.jpg")
    root = folder(tmp_path, {f"cat/{name}": name.encode() for name in files})
    # As version 0.1.0 saved it, which listed neither AVIF nor HEIC.
    state = {"version": 1, "seed": 0, "data": "3 samples (2064a9a47ead698f)", "recipe": "shuffle()"}

    def rest(**options):
        pipe = hr.Pipeline(formats.ImageFolder(root, **options)).shuffle()
        with pipe.open(workers=0, state=state | {"cursor": [1]}) as items:
            return [item["image"] for item in items]

    with pytest.raises(ValueError, match=r"3 samples.*not '5 samples"):
        rest()
    assert rest(extensions=[".jpg", ".png"]) == [b"e.jpg", b"c.png"]


def shard():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for index, pixels in enumerate(PIXELS):
            member = tarfile.TarInfo(f"{index}.png")
            member.size = len(data := encoded(pixels))
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def as_pzstd(data):
    frames = [zstd.compress(data[at : at + 200]) for at in range(0, len(data), 200)]
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames)


def with_long_note(data):
    return struct.pack("<II", 0x184D2A5E, 70_000) + bytes(70_000) + zstd.compress(data)


@pytest.mark.parametrize("compress", [zstd.compress, as_pzstd, with_long_note])
def test_zstd_is_known_to_the_sources_and_the_command(tmp_path, compress):
    path = put(tmp_path / "shard", compress(shard()))
    np.testing.assert_array_equal([decoded(sample["png"]) for sample in formats.Tar(path)], PIXELS)
    assert result("inspect", path)["format"] == "tar"


def test_the_command_takes_no_sound_for_an_image(tmp_path):
    root = folder(tmp_path, {"a.wav": b"RIFF\x24\0\0\0WAVEfmt \x10\0\0\0"})
    found = result("inspect", root)
    assert (found["format"], found["image"]) == ("audio", None)


def test_convert_resizes_a_palettes_colours_and_not_its_indices(tmp_path):
    image = Image.fromarray(PIXELS[0]).quantize(8)
    image.save(file := io.BytesIO(), "PNG")
    root = folder(tmp_path / "photos", {"cat/a.png": file.getvalue()})
    result("convert", root, tmp_path / "out.tfrecord", "--to", "tfrecord", "--resize", 8)
    (record,) = formats.TFRecord(tmp_path / "out.tfrecord")
    expected = T.Resize((8, 8))(np.asarray(image.convert("RGB")))
    np.testing.assert_array_equal(decoded(record[record.index(b"\x89PNG") :]), expected)


def test_the_command_finds_the_classes_of_images_with_no_extension(tmp_path):
    root = folder(tmp_path, {"cat/1": encoded(PIXELS[0], "JPEG"), "dog/2": encoded(PIXELS[1], "AVIF")})
    assert result("inspect", root)["format"] == "folder"


@pytest.mark.parametrize(("bands", "dtype"), [(13, "u2"), (3, "f4")])
def test_the_command_describes_checks_and_draws_a_scientific_tiff(tmp_path, bands, dtype):
    image = np.resize(PIXELS, (12, 16, bands)).astype(dtype)
    tifffile.imwrite(file := io.BytesIO(), image, photometric="minisblack", planarconfig="contig")
    root = folder(tmp_path / "tiles", {"forest/a.tif": file.getvalue()})
    assert f"12 x 16 x {bands}" in run("inspect", root).out
    assert run("check", root).status == 0
    assert result("preview", root, tmp_path / "sheet.png")["count"] == 1
