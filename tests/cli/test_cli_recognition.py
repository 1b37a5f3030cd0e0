import gzip
import io
import os
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from command import (
    CONFORMANCE,
    LABELS,
    PIXELS,
    datums,
    encoded,
    examples,
    hdf5,
    image_folder,
    put,
    refusal,
    result,
    run,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import formats

ROWS = [{"image/encoded": encoded(p), "image/class/label": n} for p, n in zip(PIXELS, LABELS, strict=True)]


def listed(folder):
    lines = [f"{'dog' if label else 'cat'}/{index}.png,{label}\r\n" for index, label in enumerate(LABELS)]
    return put(image_folder(folder) / "x", "".join(["\ufeffpath,label\r\n", *lines]).encode())


def raw_examples(folder):
    rows = [
        {"img": p.tobytes(), "height": 12, "width": 16, "Label": n}
        for p, n in zip(PIXELS, LABELS, strict=True)
    ]
    return examples(folder / "x", rows)


def shards(folder):
    examples(folder / "a-0-of-2", ROWS[:2], "gzip")
    examples(folder / "a-1-of-2", ROWS[2:])
    put(folder / "README", b"See cat.png")
    put(folder / "info.json", b"{}")
    return folder


def tar(folder):
    with tarfile.open(folder / "x", "w:gz") as archive:
        for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
            for suffix, data in {"png" if index else "bmp": encoded(pixels), "cls": b"%d\n" % label}.items():
                member = tarfile.TarInfo(f"{index}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return folder / "x"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "make"),
    [
        ("folder", image_folder),
        ("list", listed),
        ("tfrecord", lambda folder: examples(folder / "x.h5", ROWS)),
        ("tfrecord", lambda folder: examples(folder / "x.txt", ROWS, "zlib")),
        ("tfrecord", raw_examples),
        ("tfrecord", shards),
        ("tfrecord", lambda folder: shards(folder) / "a-*"),
        ("lmdb", lambda folder: datums(folder / "x")),
        ("hdf5", lambda folder: hdf5(folder / "x.tfrecord", images=PIXELS, y=LABELS)),
        (
            "hdf5",
            lambda folder: hdf5(folder / "x", data=PIXELS.transpose(0, 3, 1, 2), label=np.c_[LABELS] * 1.0),
        ),
        ("tar", tar),
    ],
)
def test_the_same_data_in_any_format(tmp_path, format, make):
    (tmp_path / "in").mkdir()
    path = make(tmp_path / "in")
    found = result("inspect", path)
    assert (found["format"], found["count"], list(found["labels"].values())) == (format, 6, [4, 2])
    assert not found["labels_sampled"]
    assert result("check", path)["good"] == 6
    assert result("bench", path, "--seconds", 0, "--batch", 4, "--workers", 0)["runs"][0]["items"] == 8
    for target in ("tfrecord", "hdf5"):
        result("convert", path, tmp_path / target, "--to", target)
        result("convert", tmp_path / target, tmp_path / "db", "--to", "lmdb", "--force")
        written = list(formats.Datums(tmp_path / "db"))
        np.testing.assert_array_equal([sample["image"] for sample in written], PIXELS[..., ::-1])
        assert [sample["label"] for sample in written] == LABELS


@pytest.mark.parametrize(
    ("path", "format", "image"),
    [
        ("fixed/cifar10/data.bin", "cifar10", "image"),
        ("fixed/cifar100/data.bin", "cifar100", "image"),
        ("caffe/data_leveldb_color/db", "leveldb", "image"),
        ("tfrecord/imagenet_style", "tfrecord", "image/encoded"),
        ("tfrecord/sequence", "tfrecord", None),
        ("README.md", "text", None),
    ],
)
def test_files_that_other_programs_wrote(path, format, image):
    found = result("inspect", CONFORMANCE / path)
    assert (found["format"], found["image"], found["unreadable"]) == (format, image, 0)


def test_an_mnist_pair_in_either_order(tmp_path):
    def idx(array):
        return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()

    labels, images = (
        put(tmp_path / "a", idx(np.uint8(LABELS))),
        put(tmp_path / "b", gzip.compress(idx(PIXELS[..., 0]))),
    )
    for paths in ([labels, images], [images, labels], [tmp_path]):
        found = result("inspect", *paths)
        assert (found["labels"], found["fields"]["image"]["max_shape"]) == ({"0": 4, "1": 2}, [12, 16, 1])
    assert "one of labels" in refusal("inspect", images)


def test_a_flat_folder_keeps_its_damaged_images(tmp_path):
    for name, data in {"a": encoded(PIXELS[0]), "b.jpg": b"<html>", "c.PNG": b"", "notes.txt": b"hi"}.items():
        put(tmp_path / name, data)
    (tmp_path / "d.png").symlink_to("nowhere")
    found = result("check", tmp_path, status=1)
    assert [Path(bad["key"]).name for bad in found["bad"]] == ["b.jpg", "c.PNG", "d.png"]
    assert found["good"] == 1 and "notes.txt" in found["notes"][0]


def test_a_shard_with_a_damaged_start_is_not_passed_over(tmp_path):
    put(shards(tmp_path) / "a-2-of-2", b"\xff" * 100)
    (bad,) = result("check", tmp_path, status=1)["bad"]
    assert "a-2-of-2" in bad["key"]


def test_what_is_ambiguous_names_the_option_that_settles_it(tmp_path):
    examples(tmp_path / "a" / "records", [{"left": encoded(PIXELS[0]), "right": encoded(PIXELS[1])}])
    put(tmp_path / "docs" / "logo.png", encoded(PIXELS[0]))
    assert "images (logo.png); tfrecord (records). Choose one with --format" in refusal("inspect", tmp_path)
    found = result("inspect", tmp_path, "--format", "tfrecord")
    assert (
        found["image"] is None and "left, right could be the image. Choose with --image" in found["notes"][1]
    )
    assert "--image" in refusal("preview", tmp_path / "a", tmp_path / "out.png")
    assert result("inspect", tmp_path / "a", "--image", "right")["image"] == "right"
    assert "only left, right" in refusal("inspect", tmp_path / "a", "--label", "up")
    assert "--format" in refusal("inspect", put(tmp_path / "x.tfrecord", b"\0\xff" * 50))
    assert "No file was found" in refusal("inspect", tmp_path / "*.none")


def test_hdf5_data_sets_of_two_lengths(tmp_path):
    with h5py.File(path := tmp_path / "x", "w") as file:
        file.update(
            {"train/x": PIXELS, "train/y": LABELS, "test/x": PIXELS[:2], "test/y": [7, 7], "version": 1}
        )
    found = result("inspect", path)
    assert (found["image"], found["label"], found["count"]) == ("train/x", "train/y", 6)
    assert "test/x, test/y, version" in found["notes"][0]
    assert result("inspect", path, "--image", "/test/x")["labels"] == {"7": 2}


def test_records_that_are_not_examples(tmp_path):
    found = result("inspect", examples(tmp_path / "x", [b"hello", b"", b"world"]))
    assert (found["examples"], found["count"], list(found["fields"])) == (False, 3, ["record"])


def test_a_list_with_its_images_elsewhere(tmp_path):
    path = listed(tmp_path / "images").rename(tmp_path / "list")
    found = result("inspect", path)
    assert found["labels"] == {"0": 4, "1": 2} and "--root" in found["notes"][0]
    assert result("check", path, "--root", tmp_path / "images")["good"] == 6


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.sampled_from([shards, tar, raw_examples]), st.integers(0, 600), st.binary(max_size=8), st.booleans()
)
def test_damage_is_never_a_traceback(tmp_path_factory, make, at, patch, cut):
    path = make(tmp_path_factory.mktemp("damaged"))
    file = path / "a-0-of-2" if path.is_dir() else path
    data = file.read_bytes()
    file.write_bytes(data[:at] + patch + (b"" if cut else data[at + len(patch) :]))
    done = run("check", path)
    assert done.out.endswith(" 0 bad\n") if done.status == 0 else done.out or done.err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.skipif("HEADRACE_WILD" not in os.environ, reason="needs HEADRACE_WILD")
@pytest.mark.parametrize(
    ("path", "count", "image"),
    [
        ("tfrecord/tfx__cifar10_test.tfrecord", 128, "image"),
        ("tfrecord/tfx__taxi-00000-of-00012.gz", 424, None),
        ("tfrecord/ranking__eval_elwc.tfrecord", 10, None),
        ("tar/webdataset__sample.tgz", 90, "png"),
        ("hdf5/mat.jl__v7.3_array.mat", 2, None),
        ("hdf5/pytables__compound.h5", 6, None),
        ("images", 69, "image"),
    ],
)
def test_files_from_the_wild(tmp_path, path, count, image):
    path = Path(os.environ["HEADRACE_WILD"], path)
    assert result("inspect", path)["image"] == image
    for target in ("tfrecord", "hdf5"):
        result("convert", path, tmp_path / target, "--to", target)
        assert result("check", tmp_path / target)["good"] == count


def test_a_url_of_a_kind_that_cannot_be_read_is_refused(tmp_path):
    assert "root must be a path or" in refusal("inspect", listed(tmp_path), "--root", "file:///data")
    assert "line 2" in refusal("inspect", put(tmp_path / "y", b"a.png 0\nftp://127.0.0.1/b.png 1"))


@pytest.mark.parametrize(("given", "notes"), [({}, 1), ({"channels": 1}, 0), ({"channels": 4}, 0)])
def test_four_bytes_a_pixel_are_noted_unless_the_channels_are_given(tmp_path, given, notes):
    source = examples(tmp_path / "x", [{"image": bytes(8 * 8 * 4), "height": 8, "width": 8} | given])
    assert ["float32" in note for note in result("inspect", source)["notes"]] == [True] * notes


def competition(folder, header="id,breed", row="{id},{label}"):
    for index, pixels in enumerate(PIXELS):
        put(folder / f"train/{index:03}.png", encoded(pixels))
    put(folder / "test/000.png", encoded(PIXELS[5]))
    put(folder / "sample_submission.csv", b"id,label\n000,0\n")
    rows = [row.format(id=f"{index:03}", label=label) for index, label in enumerate(LABELS)]
    return put(folder / "train.csv", "\n".join([header, *rows]).encode())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("id,breed", "{id},{label}", []),
        ("Nummer;Klasse", "{id};{label}", []),
        ("Survey\n,label,image_id,split", "0,{label},{id}.png,train", []),
        ("image,age,kind", "{id},young,{label}", ["--label", "kind"]),
        ("kind,shot,age", "{label},{id},young", ["--image", "shot", "--label", "0"]),
        ("path,kind", "{id},{label}", ["--image", "image", "--label", "label"]),
    ],
)
def test_every_command_reads_a_label_table(tmp_path, header, row, options):
    table = competition(tmp_path / "in", header, row)
    found = result("inspect", table, *options)
    assert (found["format"], found["labels"], found["unreadable"]) == ("list", {"0": 4, "1": 2}, 0)
    assert result("check", table.parent, *options)["good"] == 6
    assert result("preview", table, tmp_path / "out.png", *options)["captions"] == list("000011")
    result("convert", table, tmp_path / "db", "--to", "lmdb", *options)
    written = list(formats.Datums(tmp_path / "db"))
    np.testing.assert_array_equal([sample["image"] for sample in written], PIXELS[..., ::-1])
    assert [sample["label"] for sample in written] == LABELS


def test_an_ambiguous_table_names_its_columns_and_the_options(tmp_path):
    table = competition(tmp_path, "image,age,x,y", "{id},young,{label},7")
    assert "'image', 'age', 'x', 'y'. Choose with --image and --label." in refusal("check", table)
    assert result("inspect", table, "--label", "x,y")["fields"]["label"]["max_shape"] == [2]
    assert result("inspect", table, "--label", "")["label"] is None


def test_a_folder_is_read_through_its_compressed_table(tmp_path):
    (image_folder(tmp_path / "all") / "cat").rename(put(tmp_path / "data/README", b"").with_name("images"))
    table = b"label,file\n5,0.png\n"
    for name, content in [("labels.csv.gz", gzip.compress(table)), ("labels.csv", table)]:
        put(tmp_path / "data" / name, content)
        found = result("inspect", tmp_path / "data")
        assert (found["format"], found["count"]) == ("list", 1) and f"{name} lists" in found["notes"][0]


def test_class_folders_stay_classes_beside_a_table(tmp_path):
    put(image_folder(tmp_path) / "labels.csv", b"path,label\ncat/0.png,5\n")
    found = result("inspect", tmp_path)
    assert found["format"] == "folder" and "labels.csv is a label table" in found["notes"][0]


@pytest.mark.parametrize(
    "text",
    [
        "id,text,label\n1,a film that I would gladly see again,1\n",
        "Image quality matters\nto some of us\n",
        '{"id": 1, "label": 2}\n{"id": 2, "label": 3}\n',
        "height,weight\n170,60\n",
    ],
)
@pytest.mark.parametrize("name", ["x.csv", "x.txt"])
def test_other_text_is_no_label_table(tmp_path, text, name):
    expected = "jsonl" if text.startswith("{") else "text"
    assert result("inspect", put(tmp_path / name, text.encode()))["format"] == expected


@pytest.mark.parametrize("heading", ["id_code", "GalaxyID", "StudyInstanceUID", "Image Name", "name"])
def test_a_table_whose_images_are_absent_is_not_passed_as_text(tmp_path, heading):
    said = refusal("check", put(tmp_path / "x.csv", f"{heading},label\n17,3\n".encode()))
    assert "--root" in said and "--format text" in said


def test_a_table_that_is_read_as_text_says_so(tmp_path):
    assert "--format list" in result("check", put(tmp_path / "x.csv", b"Nummer;Klasse\n17;3\n"))["notes"][0]


def test_braces_stand_for_shards_and_none_may_be_missing(tmp_path):
    for index in range(3):
        examples(tmp_path / f"s-{index:02}", ROWS[: index + 1])
    assert result("check", tmp_path / "s-{01..02}")["count"] == 5
    assert "s-03" in refusal("check", tmp_path / "s-{00..03}")
    assert "limit" in refusal("check", tmp_path / "s-{0..99999999999}")
