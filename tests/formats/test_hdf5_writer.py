import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import headrace as hr
from headrace.formats import HDF5, Arrays, HDF5Writer

NUMBERS = st.sampled_from(["?", "u1", "i2", ">i4", "i8", "u8", "f2", "f4", ">f8", "c8"])


@settings(max_examples=40)
@given(st.data(), NUMBERS, st.lists(st.integers(0, 3), max_size=3), st.sampled_from([None, "gzip"]))
def test_blocks_come_back(tmp_path_factory, data, dtype, row, compression):
    path = tmp_path_factory.mktemp("blocks") / "a.h5"
    counts = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=4))
    blocks = [data.draw(arrays.arrays(dtype, (count, *row))) for count in counts]
    with HDF5Writer(path, compression) as writer:
        for block in blocks:
            writer.write({"group/x": block})
        assert not path.exists()
    with h5py.File(path) as file:
        assert (file["group/x"].dtype, file["group/x"].compression) == (dtype, compression)
        np.testing.assert_array_equal(file["group/x"], whole := np.concatenate(blocks))
    rows = [sample["group/x"] for sample in HDF5(path, "group/x")]
    np.testing.assert_array_equal(np.reshape(rows, whole.shape), whole)
    assert path.read_bytes()[8] == 0  # The oldest superblock, which every HDF5 reads.


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.lists(st.tuples(st.text().filter(lambda t: "\0" not in t), st.binary())), min_size=1))
def test_strings_and_bytes_come_back(tmp_path_factory, blocks):
    path = tmp_path_factory.mktemp("text") / "a.h5"
    blocks = [*blocks, [("naïve", b"\0a\0")]]
    with HDF5Writer(path) as writer:
        for block in blocks:
            writer.write({"text": [text for text, _ in block], "data": [data for _, data in block]})
    rows = [row for block in blocks for row in block]
    assert [(sample["text"], sample["data"]) for sample in HDF5(path, ["text", "data"])] == rows


def test_batches_nested_dicts_ragged_rows_and_records(tmp_path):
    source = Arrays(x=np.arange(10, dtype="f4").reshape(5, 2), name=list("abcde"))
    with HDF5Writer(tmp_path / "a.h5") as writer, hr.Pipeline(source).batch(2).open(workers=0) as run:
        for batch in run:
            writer.write(batch)
    copy = HDF5(tmp_path / "a.h5", ["x", "name"])
    assert [(s["x"].tolist(), s["name"]) for s in copy] == [(s["x"].tolist(), s["name"]) for s in source]

    records = np.array([(1, b"a"), (2, b"b")], [("n", "i4"), ("s", "S2")])
    with HDF5Writer(tmp_path / "b.h5") as writer:
        for ids in [[1], [2, 3]], np.array([[4, 5], [6, 7]]), [np.arange(2), np.arange(0)]:
            writer.write({"in": {"ids": ids, "tags": np.array([["a", "b"], ["c", "é"]])}, "r": records})
    samples = list(HDF5(tmp_path / "b.h5", {"ids": "in/ids", "tags": "in/tags", "r": "r"}))
    assert [sample["ids"].tolist() for sample in samples] == [[1], [2, 3], [4, 5], [6, 7], [0, 1], []]
    assert (samples[5]["tags"], samples[5]["r"]) == (["c", "é"], {"n": 2, "s": b"b"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"more": [1]}, "fields are"),
        ({"n": [1, 2]}, r"'x' is \(1, 2\), 'n' is \(2,\)"),
        ({"x": np.zeros((1, 3), "f4")}, r"\(3,\), and not \(2,\)"),
        ({"x": [[0.1, 0.2]]}, "would change as float32"),
        ({"n": [256]}, "would change as uint8"),
        ({"n": np.array([-1], "i1")}, "would change as uint8"),
        ({"n": [1.0]}, "float64, and not uint8"),
        ({"n": ["1"]}, "str, and not uint8"),
        ({"n": 1}, "single value"),
        ({"n": [None]}, "must hold"),
        ({"n": np.array([1], "M8[s]")}, "no type"),
        ({"s": [b"a"]}, "bytes, and not str"),
        ({"s": ["a\0"]}, "NUL"),
        ({"s": ["\udc80"]}, "must hold"),
        ({"s": ["a", 1]}, "mixed"),
        ({"n": [2**53 + 1, 0.5]}, "rounded"),
        ({"x/y": [1]}, "as a group"),
        ({"/x": [1]}, "twice"),
        ({3: [1]}, "name"),
    ],
)
def test_a_block_that_does_not_fit_is_refused_whole(tmp_path, change, message):
    good = {"x": np.ones((1, 2), "f4"), "n": np.array([1], "u1"), "s": ["a"]}
    with HDF5Writer(path := tmp_path / "a.h5") as writer:
        writer.write(good)
        with pytest.raises(ValueError, match=rf"a\.h5.*{message}"):
            writer.write(good | change)
        writer.write({"s": ["b"], "n": [255], "x": [[0.5, np.nan]]})
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["x"], [[1, 1], [0.5, np.nan]])
        assert (file["n"][:].tolist(), file["s"][:].tolist()) == ([1, 255], [b"a", b"b"])


def test_an_error_or_a_kill_leaves_the_old_file(tmp_path):
    with HDF5Writer(path := tmp_path / "a.h5") as writer:
        writer.write({"x": [1]})
    with pytest.raises(ValueError, match="closed"):
        writer.write({"x": [2]})
    with pytest.raises(KeyError), HDF5Writer(path) as writer:
        writer.write({"x": [3]})
        raise KeyError
    assert list(tmp_path.iterdir()) == [path]
    code = (
        "import os, sys; from headrace.formats import HDF5Writer; writer = HDF5Writer(sys.argv[1]);"
        "writer.write({'x': [4] * 10_000}); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert list(HDF5(tmp_path, "x")) == [{"x": 1}]


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="compression"):
        HDF5Writer(tmp_path / "a.h5", "zip")
    with pytest.raises(IsADirectoryError):
        HDF5Writer(tmp_path)
