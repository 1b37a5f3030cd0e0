import re

import cv2
import h5py
import lmdb
import numpy as np
import pytest
from command import (
    CONFORMANCE,
    LABELS,
    PIXELS,
    datums,
    decoded,
    encoded,
    examples,
    hdf5,
    image_folder,
    put,
    refusal,
    result,
)
from PIL import Image

from headrace import formats


@pytest.fixture
def folder(tmp_path):
    return image_folder(tmp_path / "in")


def parsed(path):
    return [formats.parse_example(record) for record in formats.TFRecord(path)]


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_image_files_are_not_encoded_again(tmp_path):
    jpeg = encoded(PIXELS[0, :12, :12], "JPEG")
    put(tmp_path / "in/cat/a.jpg", jpeg)
    for number, options in enumerate([[], ["--resize", 12, "--encoded"]]):
        result("convert", tmp_path / "in", out := tmp_path / f"{number}.tf", "--to", "tfrecord", *options)
        assert (parsed(out)[0]["image"], parsed(out)[0]["class"]) == ([jpeg], [b"cat"])
        result("convert", tmp_path / "in", out := tmp_path / f"{number}.h5", "--to", "hdf5", *options)
        assert formats.HDF5(out, "image")[0]["image"] == jpeg
        result(
            "convert",
            tmp_path / "in",
            out := tmp_path / f"{number}.db",
            "--to",
            "lmdb",
            "--encoded",
            *options,
        )
        assert formats.Datums(out)[0]["image"] == jpeg


def test_resizing(tmp_path, folder):
    for target in ("lmdb", "tfrecord", "hdf5"):
        result("convert", folder, tmp_path / target, "--to", target, "--resize", 5)
    np.testing.assert_array_equal(
        formats.Datums(tmp_path / "lmdb")[1]["image"], cv2.resize(PIXELS[1], (5, 5))[..., ::-1]
    )
    pixels = formats.HDF5(tmp_path / "hdf5", "image")[1]["image"]
    assert pixels.shape == (5, 5, 3)
    np.testing.assert_array_equal(decoded(parsed(tmp_path / "tfrecord")[1]["image"][0]), pixels)


def test_a_resize_keeps_the_layout_and_corrects_the_sizes(tmp_path):
    planar = hdf5(tmp_path / "a", data=PIXELS.transpose(0, 3, 1, 2) / 255)
    result("convert", planar, tmp_path / "b", "--to", "hdf5", "--resize", 7)
    assert formats.HDF5(tmp_path / "b", "data")[0]["data"].shape == (3, 7, 7)
    source = examples(tmp_path / "c", [{"image/encoded": encoded(PIXELS[0]), "image/height": 12, "id": "x"}])
    result("convert", source, tmp_path / "d", "--to", "tfrecord", "--resize", 7)
    (example,) = parsed(tmp_path / "d")
    assert (example["image/height"], example["id"]) == ([7], [b"x"])


@pytest.mark.parametrize("case", ["data_lmdb_color", "data_lmdb_gray", "data_leveldb_color", "data_float"])
def test_caffes_databases_survive_a_trip_through_tfrecords(tmp_path, case):
    result("convert", source := CONFORMANCE / "caffe" / case / "db", tmp_path / "a", "--to", "tfrecord")
    result("convert", tmp_path / "a", tmp_path / "b", "--to", "lmdb", "--image", "image")
    np.testing.assert_equal(list(formats.Datums(tmp_path / "b")), list(formats.Datums(source)))


def test_fields_are_kept_or_named(tmp_path):
    rows = [{"image": encoded(PIXELS[0]), "label": 0.5, "boxes": [1, 2], "tags": ["a"], "id": "x"}] * 40
    source = examples(
        tmp_path / "in", [*rows, {"image": encoded(PIXELS[1]), "label": 1.5, "tags": ["a", "b"]}]
    )
    notes = result("convert", source, tmp_path / "h5", "--to", "hdf5")["notes"]
    assert [note.split()[0] for note in notes] == ["'id'", "'tags'"]
    with h5py.File(tmp_path / "h5") as file:
        assert [row.tolist() for row in file["boxes"][39:]] == [[1, 2], []]
        assert (file["label"][40], "tags" in file) == (1.5, False)
    to_lmdb = "convert", source, tmp_path / "db", "--to", "lmdb"
    assert "'label' is not one 32-bit integer" in refusal(*to_lmdb)
    assert not (tmp_path / "db").exists()
    notes = " ".join(result(*to_lmdb, "--label", "")["notes"])
    assert "'boxes' is left out" in notes and "'label' is left out" in notes and "label is 0" in notes


def test_a_missing_label_never_becomes_class_0(tmp_path):
    rows = [{"image": encoded(PIXELS[0]), "label": 3}] * 40 + [{"image": encoded(PIXELS[1])}]
    to_lmdb = "convert", examples(tmp_path / "in", rows), tmp_path / "db", "--to", "lmdb"
    assert "'label' is missing" in refusal(*to_lmdb)
    assert result(*to_lmdb, "--skip-bad")["skipped"] == 1
    assert [sample["label"] for sample in formats.Datums(tmp_path / "db")] == [3] * 40


def test_shards_and_a_seeded_shuffle(tmp_path):
    source = examples(tmp_path / "in", [{"n": n} for n in range(50)])

    def order(*options):
        done = result("convert", source, tmp_path / "out", "--to", "tfrecord", "--force", *options)
        return list(done["files"].values()), [int(example["n"][0]) for example in parsed(tmp_path / "out")]

    assert order("--shards", 4) == ([13, 13, 12, 12], list(range(50)))
    counts, shuffled = order("--shards", 2, "--shuffle")
    assert counts == [25, 25] and shuffled != sorted(shuffled) == list(range(50))
    assert order("--shuffle")[1] == shuffled != order("--shuffle", "--seed", 1)[1]
    assert "too few" in refusal("convert", source, tmp_path / "new", "--to", "hdf5", "--shards", 51)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tfrecord", "lmdb", "hdf5"])
@pytest.mark.parametrize("shards", [[], ["--shards", 2]])
def test_a_failure_changes_nothing(tmp_path, folder, target, shards):
    command = "convert", folder, tmp_path / "out", "--to", target, *shards
    result(*command)
    put(folder / "dog/9.png", b"not a picture")
    before = contents(tmp_path)
    assert "--force" in refusal(*command)
    line = refusal(*command, "--force")
    assert "9.png" in line and "--skip-bad" in line
    assert contents(tmp_path) == before
    done = result(*command, "--force", "--skip-bad")
    assert (done["count"], done["skipped"]) == (6, 1)


def test_force_spares_the_input_and_other_folders(tmp_path, folder):
    database, records = datums(tmp_path / "db"), examples(tmp_path / "records", [{"n": 1}])
    (tmp_path / "link").symlink_to(records)
    before = contents(tmp_path)
    for source, out in [(database, database), (records, tmp_path / "link"), (folder, folder / "cat/0.png")]:
        assert "is being read" in refusal("convert", source, out, "--to", "tfrecord", "--force")
    for out in (folder, tmp_path):
        assert "other things in it" in refusal("convert", records, out, "--to", "tfrecord", "--force")
    assert contents(tmp_path) == before


def test_images_of_several_sizes(tmp_path):
    source = datums(tmp_path / "in", [*PIXELS[:5], PIXELS[5, :9]])
    for command, *options in (["mean"], *(["convert", "--to", "hdf5", "--shards", n] for n in (1, 6))):
        line = refusal(command, source, tmp_path / "out", *options)
        assert re.search("record 5.* 9 x 16 x 3.*record 0.* 12 x 16 x 3.*--resize", line)
    assert result("mean", source, tmp_path / "out", "--resize", 4)["shape"] == [3, 4, 4]


@pytest.mark.parametrize(
    "case", ["data_mean_file", "data_mean_file_crop", "data_png_mean_file", "data_combo_0"]
)
def test_the_mean_is_caffes(tmp_path, case):
    result("mean", CONFORMANCE / "caffe" / case / "db", tmp_path / "mean")
    assert (tmp_path / "mean").read_bytes() == (
        CONFORMANCE / "caffe" / case / "mean.binaryproto"
    ).read_bytes()


def test_each_channels_mean_and_deviation(tmp_path, folder):
    found = result("mean", folder, tmp_path / "a")
    assert (found["channels"], found["count"]) == (["blue", "green", "red"], len(LABELS))
    assert found["mean"] == pytest.approx(PIXELS.mean(axis=(0, 1, 2))[::-1])
    assert found["std"] == pytest.approx(PIXELS.std(axis=(0, 1, 2))[::-1])
    result("mean", datums(tmp_path / "db"), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def as_lmdb(source, out, *options):
    result("convert", source, out, "--to", "lmdb", "--force", *options)
    with lmdb.open(str(out), readonly=True, lock=False) as database, database.begin() as reads:
        return {key.decode(): value for key, value in reads.cursor()}


def test_an_lmdb_has_caffes_keys_and_values(tmp_path):
    for name in ("a b.png", "sub/é.png"):
        put(tmp_path / name, encoded(np.uint8([[[1, 2, 3]]])))
    listed = put(tmp_path / "list", f"./a b.png 0\r\nabsent.png 1\n{tmp_path}/sub//é.png 2\n".encode())
    datum = b"\x08\x03\x10\x01\x18\x01\x22\x03\x03\x02\x01\x28%c\x38\x00"
    assert as_lmdb(listed, tmp_path / "db", "--skip-bad") == {
        "00000000_./a b.png": datum % 0,
        f"00000002_{tmp_path}/sub//é.png": datum % 2,
    }
    table = put(tmp_path / "table", "path,label\na b.png,0\nsub/é.png,2\n".encode())
    assert list(as_lmdb(table, tmp_path / "db")) == ["00000000_a b.png", "00000001_sub/é.png"]


def test_shuffled_keys_name_their_own_images(tmp_path, folder):
    keys = list(as_lmdb(folder, tmp_path / "db", "--shuffle", "--encoded"))
    assert [key[:9] for key in keys] == [f"{number:08d}_" for number in range(6)]
    images = [sample["image"] for sample in formats.Datums(tmp_path / "db")]
    assert images == [(folder / key[9:]).read_bytes() for key in keys]
    assert images != [sample["image"] for sample in formats.ImageFolder(folder)]
    assert list(as_lmdb(tmp_path / "db", tmp_path / "again")) == [key[:8] for key in keys]


@pytest.mark.parametrize(
    "text", ["./cat/0.png\t0", "path,label\n./cat/0.png,0", "# Cats\n./cat/0.png  0", r'".\cat\0.png" 0']
)
def test_keys_do_not_depend_on_how_the_list_was_saved(tmp_path, folder, text):
    assert list(as_lmdb(put(folder / "list", text.encode()), tmp_path / "db")) == ["00000000_./cat/0.png"]


def test_a_folder_is_not_lost_to_a_file(tmp_path, folder):
    (empty := tmp_path / "empty").mkdir()
    database = datums(tmp_path / "db")
    before = contents(tmp_path)
    assert "is a folder" in refusal("convert", folder, empty, "--to", "tfrecord")
    for command in ("mean", "preview"):
        assert "is a folder" in refusal(command, folder, database, "--force")
    assert contents(tmp_path) == before and empty.is_dir()
    assert result("convert", folder, empty, "--to", "lmdb")["count"] == 6


def test_a_folder_that_cannot_be_renamed_is_refused(tmp_path, folder, monkeypatch):
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    assert "working directory" in refusal("convert", folder, ".", "--to", "lmdb")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.path.ismount", lambda path: path == empty)
    assert "mount point" in refusal("convert", folder, empty, "--to", "hdf5", "--shards", 2)


def test_force_spares_a_file_that_the_input_links_to(tmp_path):
    part, layout = hdf5(tmp_path / "part.h5", n=np.arange(6)), h5py.VirtualLayout((3,), "i8")
    layout[:] = h5py.VirtualSource(part, "n", (6,))[:3]
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("n", layout)
    assert "is being read" in refusal("convert", tmp_path / "virtual.h5", part, "--to", "hdf5", "--force")


@pytest.mark.parametrize(("kind", "shape"), [("JPEG", (16, 12)), ("PNG", (12, 16)), ("WEBP", (12, 16))])
def test_exif_turns_only_a_jpeg_as_in_caffe(tmp_path, kind, shape):
    (exif := Image.Exif())[0x112] = 6
    Image.fromarray(PIXELS[0]).save(tmp_path / "image", kind, exif=exif)
    result("convert", tmp_path / "image", tmp_path / "db", "--to", "lmdb")
    assert formats.Datums(tmp_path / "db")[0]["image"].shape[:2] == shape


@pytest.mark.parametrize(
    "target", [["tfrecord"], ["hdf5"], ["lmdb", "--encoded"], ["hdf5", "--resize", 4]], ids=str
)
def test_skip_bad_leaves_out_an_image_that_would_only_be_copied(tmp_path, target):
    good = encoded(PIXELS[0], "JPEG")
    pairs = [(good, good), (good[:-50], good), (good, good[:-50])]
    source = examples(tmp_path / "in", [{"image": image, "mask": mask} for image, mask in pairs])
    done = result("convert", source, tmp_path / "out", "--to", *target, "--skip-bad")
    assert done["skipped"] == (1 if "lmdb" in target else 2)  # A Datum has no use for the mask.
