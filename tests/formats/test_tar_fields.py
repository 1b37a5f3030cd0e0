"""`Tar(fields=)`: a WebDataset's members as labels and images."""

import io
import tarfile

import numpy as np
import pytest
from command import PIXELS, encoded
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T


def shard(folder, members):
    with tarfile.open(path := folder / "shard.tar", "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_mixed_images_and_labels_batch_with_no_function(tmp_path, pool):
    members = {
        **{"a.jpg": encoded(PIXELS[0], "JPEG"), "a.cls": b"3\n", "a.seg.png": b"other"},
        **{"b.PNG": encoded(PIXELS[1]), "b.json": b'{"label": 4}'},
        **{"c.cls": b"5", "c.jpeg": encoded(PIXELS[2], "JPEG")},
    }
    source = formats.Tar(shard(tmp_path, members), ["image", "label"])
    for workers in (0, pool):
        (batch,) = collect(hr.Pipeline(source).map(T.DecodeImage(), on="process").batch(3), workers)
        assert batch["label"].tolist() == [3, 4, 5]
        assert (batch["image"][1] == PIXELS[1]).all()


def test_each_member_is_parsed_by_its_extension(tmp_path):
    np.save(array := io.BytesIO(), np.arange(3))
    members = {"a.meta.json": b'{"size": [4, 5], "note": null}', "a.txt": "é".encode(), "a.bin": b"1"}
    path = shard(tmp_path, members | {"a.npy": array.getvalue()})
    fields = {"all": "meta.json", "width": "meta.json/wide;meta.json/size/1", "note": "meta.json/note"}
    assert formats.Tar(path, fields)[0] == {"all": {"size": [4, 5], "note": None}, "width": 5, "note": None}
    sample = formats.Tar(path, ["__key__", "txt", "bin", "npy"])[0]
    assert sample.pop("npy").tolist() == [0, 1, 2] and sample == {"__key__": "a", "txt": "é", "bin": b"1"}
    assert formats.Tar(path)[0]["txt"] == "é".encode()


@pytest.mark.parametrize(
    ("member", "data", "said"),
    [
        ("b.cls", b"cat", r"b\.cls cannot be parsed"),
        ("b.json", b"{", r"b\.json cannot be parsed"),
        ("b.json", b"[1]", "'b' has no cls, .* for 'label'. Its members are json"),
    ],
)
def test_a_sample_with_no_good_label_is_bad(tmp_path, member, data, said):
    pipe = hr.Pipeline(formats.Tar(shard(tmp_path, {"a.cls": b"1", member: data, "c.cls": b"2"}), "label"))
    with pytest.raises(hr.SampleError, match=said):
        collect(pipe)
    assert collect(pipe, on_error="skip") == [{"label": 1}, {"label": 2}]


def test_other_fields_have_another_cache(tmp_path):
    path = shard(tmp_path, {"a.cls": b"1", "a.id": b"2"})
    for member, value in (("cls", 1), ("id", 2)):
        pipe = hr.Pipeline(formats.Tar(path, {"label": member})).cache(tmp_path / "cache")
        assert collect(pipe) == [{"label": value}]


@pytest.mark.parametrize("fields", [[], [1], {"image": ""}, {"image": 3}])
def test_bad_fields_are_refused(fields):
    with pytest.raises(ValueError, match="fields"):
        formats.Tar("shard.tar", fields)
