import os

import lmdb
import numpy as np
import pytest
from datum_cases import library_samples, plain, samples
from watching import output_of, script

from headrace.formats import Datums, DatumWriter

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


def test_what_is_written_reads_back(tmp_path):
    cases = [
        (PIXELS, 0, PIXELS),
        (PIXELS[::-1, ::2], -(2**31), PIXELS[::-1, ::2]),
        (PIXELS[..., 1], np.uint8(200), PIXELS[..., 1:2]),
        (PIXELS / 4, 2**31 - 1, np.float32(PIXELS / 4)),
        (PIXELS.astype(">f4"), 1, np.float32(PIXELS)),
        (bytearray(b"\xff\xd8 a JPEG"), 2, b"\xff\xd8 a JPEG"),
    ]
    with DatumWriter(path := tmp_path / "new" / "db") as writer:
        for image, label, _ in cases:
            writer.write(image, label)
        assert not path.exists()
    assert (os.listdir(path.parent), os.listdir(path)) == (["db"], ["data.mdb"])
    expected = [plain({"image": image, "label": int(label)}) for _, label, image in cases]
    assert samples(path) == library_samples(path) == expected
    with lmdb.open(str(path)) as database, database.begin() as reads:
        assert [key for key, _ in reads.cursor()] == [b"%08d" % number for number in range(6)]


def test_the_map_grows_and_memory_does_not(tmp_path):
    with DatumWriter(tmp_path / "db") as writer:
        for label in range(40):
            writer.write(np.full((1024, 1024), label, np.uint8), label)
        assert next(tmp_path.glob(".*/data.mdb")).stat().st_size > 20 << 20
    found = [(sample["label"], sample["image"].max()) for sample in Datums(tmp_path / "db")]
    assert found == [(label, label) for label in range(40)]


def test_the_format_is_caffes_whatever_the_librarys_default(tmp_path, monkeypatch):
    monkeypatch.setenv("LMDB_DEFAULT_LIB_VERSION", "1")
    output_of(tmp_path, f"from headrace.formats import DatumWriter; DatumWriter('{tmp_path}/db').close()")
    lmdb.open(str(tmp_path / "db"), lib_version=0).close()
    assert samples(tmp_path / "db") == []


@pytest.mark.parametrize(
    ("image", "label", "cause"),
    [
        (PIXELS.astype(int), 0, "int64"),
        (PIXELS[None], 0, r"\(1, 2, 4, 3\)"),
        ("cat.jpg", 0, "encoded bytes"),
        (PIXELS[:0], 0, "empty"),
        (b"", 0, "empty"),
        (np.broadcast_to(np.float32(0), (1 << 14, 1 << 14)), 0, "1 GiB"),
        (PIXELS, 1.5, "label"),
        (PIXELS, 2**31, "label"),
    ],
)
def test_a_refused_record_costs_no_other(tmp_path, image, label, cause):
    with DatumWriter(tmp_path) as writer:
        writer.write(PIXELS, 1)
        with pytest.raises(ValueError, match=cause):
            writer.write(image, label)
        writer.write(PIXELS, 2)
    assert [label for label, _ in samples(tmp_path)] == [1, 2]
    with pytest.raises(ValueError, match="closed"):
        writer.write(PIXELS, 3)


def test_only_an_empty_folder_is_replaced(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "file").touch()
    DatumWriter(tmp_path / "link").close()
    for name in ("empty", "link", "file"):
        with pytest.raises(FileExistsError):
            DatumWriter(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["empty", "file", "link"]


def test_an_error_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), DatumWriter(tmp_path / "db") as writer:
        writer.write(PIXELS, 0)
        raise KeyError
    assert os.listdir(tmp_path) == []


def test_a_killed_writer_leaves_nothing_under_the_name(tmp_path):
    source = f"""
        from headrace.formats import DatumWriter
        with DatumWriter("{tmp_path}/db") as writer:
            writer.write(bytes(20 << 20), 0)
            print("written", flush=True)
            input()
    """
    with script(tmp_path, source) as process:
        assert process.stdout.readline() == "written\n"
    assert not (tmp_path / "db").exists()


def test_keys_of_ones_own_must_keep_the_order(tmp_path):
    with DatumWriter(tmp_path / "db") as writer:
        writer.write(PIXELS, 0)
        writer.write(PIXELS, 1, key="00000005_é.jpg")
        for key in (None, "00000005_é.jpg", "00000004", "", "9" * 512, 7):
            with pytest.raises(ValueError, match="key"):
                writer.write(PIXELS, 9, key=key)
        writer.write(PIXELS, 2, key=b"\xff" * 511)
    assert [sample["label"] for sample in Datums(tmp_path / "db")] == [0, 1, 2]
    with lmdb.open(str(tmp_path / "db")) as database, database.begin() as reads:
        assert [key for key, _ in reads.cursor()] == [b"00000000", "00000005_é.jpg".encode(), b"\xff" * 511]
