"""A format that the command has never heard of, described with public names alone."""

import struct

import numpy as np
import pytest
from command import LABELS, PIXELS, encoded, put, refusal, result

from headrace import formats

MAGIC = b"ALBUM1"


class Albums(formats.Source):
    """After the magic bytes, each record is its length, a float32 label and an image file."""

    def __init__(self, files):
        self.extents = []
        for file in files:
            with open(file, "rb") as album:
                album.seek(len(MAGIC))
                while length := int.from_bytes(album.read(4), "little"):
                    self.extents.append(formats.Extent(file, album.tell(), length))
                    album.seek(length, 1)

    def __len__(self):
        return len(self.extents)

    def locate(self, ids):
        return [self.extents[index] for index in ids]

    def parse(self, records, ids):
        return [{"photo": {"file": it[4:]}, "target": struct.unpack("<f", it[:4])[0]} for it in records]


class AlbumFormat(formats.Format):
    name, signature = "album", MAGIC

    def open(self):
        return Albums(self.files)


def album(path, images, labels):
    records = [struct.pack("<f", label) + image for image, label in zip(images, labels, strict=True)]
    return put(path, MAGIC + b"".join(struct.pack("<I", len(record)) + record for record in records))


@pytest.fixture
def folder(tmp_path):
    for part in (slice(0, 4), slice(4, 6)):
        album(tmp_path / f"in/{part.start}.album", map(encoded, PIXELS[part]), LABELS[part])
    return put(tmp_path / "in/README", b"Holidays").parent


def test_it_is_recognised_and_inspected(folder):
    found = result("inspect", folder)
    assert (found["format"], found["files"], found["count"]) == ("album", 2, 6)
    assert (found["image"], found["label"], found["labels"]) == ("photo/file", "target", {"0": 4, "1": 2})
    assert found["fields"]["photo/file"]["max_shape"] == [12, 16, 3] and "README" in found["notes"][0]


def test_it_is_checked(folder):
    assert result("check", folder, "--format", "album")["good"] == 6
    image = encoded(PIXELS[0])
    album(folder / "6.album", [image[:100], image], [1, np.nan])
    found = result("check", folder, status=1)
    assert found["good"] == 6 and ["NaN" in bad["reason"] for bad in found["bad"]] == [False, True]
    assert all("6.album" in bad["key"] for bad in found["bad"])


def test_the_other_commands_read_it(tmp_path, folder):
    assert result("preview", folder, tmp_path / "sheet.png")["captions"] == list("000011")
    assert result("bench", folder, "--seconds", 0, "--batch", 4, "--workers", 0)["runs"][0]["items"] == 8
    result("convert", folder, tmp_path / "db", "--to", "lmdb")
    written = list(formats.Datums(tmp_path / "db"))
    np.testing.assert_array_equal([sample["image"] for sample in written], PIXELS[..., ::-1])
    assert [sample["label"] for sample in written] == LABELS
    assert "is being read" in refusal("mean", folder, folder / "0.album", "--force")


def test_an_unknown_name_lists_it_among_the_formats(folder):
    assert "'albun' is not one of album, arrow, audio, " in refusal("inspect", folder, "--format", "albun")
