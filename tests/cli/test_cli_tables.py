"""The command reads Parquet, Arrow, JSON Lines and tokens, and writes Parquet."""

import datetime as dt
import gzip
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from command import LABELS, PIXELS, decoded, encoded, examples, hdf5, image_folder, put, refusal, result, run

from headrace import formats


def photos(folder, write):
    images = [{"bytes": encoded(pixels), "path": f"{at}.png"} for at, pixels in enumerate(PIXELS)]
    folder.mkdir()
    write(pa.table({"image": images, "label": LABELS}), folder / "part-0")
    (folder / "_SUCCESS").touch()
    (folder / "state.json").write_text("{}")
    return folder


@pytest.mark.parametrize(
    ("name", "write"), [("parquet", pq.write_table), ("arrow", pa.feather.write_feather)]
)
def test_every_command_takes_a_table(tmp_path, name, write):
    folder = photos(tmp_path / "data", write)
    found = result("inspect", folder)
    assert (found["format"], found["count"], found["image"], found["label"]) == (name, 6, "image", "label")
    assert run("check", folder).status == 0
    assert run("preview", folder, tmp_path / "sheet.png").status == 0
    assert (tmp_path / "sheet.png").exists()
    assert run("bench", folder, "--workers", "0", "--seconds", "0.05", "--batch", "2").status == 0


def test_a_folder_becomes_shards_with_one_schema(tmp_path):
    done = result(
        "convert", image_folder(tmp_path / "in"), tmp_path / "out", "--to", "parquet", "--shards", 2
    )
    rows = list(formats.Parquet(tmp_path / "out"))
    assert done["count"] == len(rows) == 6
    assert [(row["label"], row["class"]) for row in rows] == [(at, ["cat", "dog"][at]) for at in LABELS]
    assert np.array_equal([decoded(row["image"]) for row in rows], PIXELS)


def test_raw_pixels_keep_their_shape_and_dtype(tmp_path):
    source = hdf5(tmp_path / "in.h5", image=PIXELS, label=np.array(LABELS, np.int16))
    result("convert", source, tmp_path / "out", "--to", "parquet")
    row = formats.Parquet(tmp_path / "out")[4]
    assert (row["image"].dtype, row["label"].dtype) == (np.uint8, np.int16)
    assert np.array_equal(row["image"], PIXELS[4])


def test_uneven_examples_get_nulls_and_lists(tmp_path):
    source = examples(tmp_path / "in", [{"n": 1, "odd": 1}, {"n": [2, 3], "odd": b"a", "late": 0.5}])
    done = run("convert", source, tmp_path / "out", "--to", "parquet")
    assert "'odd' is left out" in done.err + done.out
    assert pq.read_table(tmp_path / "out").to_pylist() == [
        {"n": [1], "late": None},
        {"n": [2, 3], "late": 0.5},
    ]


def test_a_table_is_copied_with_its_types(tmp_path):
    table = pa.table(
        {
            "n": pa.array([1, None], pa.int8()),
            "point": [{"x": [[1.5]], "day": dt.date(2024, 1, 2)}, None],
            "pairs": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "when": pa.array([1, 2], pa.timestamp("ns")),
            "word": pa.array(["a", "b"]).dictionary_encode(),
        }
    )
    pa.feather.write_feather(table, tmp_path / "in")
    assert run("inspect", tmp_path / "in").status == 0
    (bad,) = result("check", tmp_path / "in", status=1)["bad"]  # Its nulls could not be batched.
    assert bad["key"].endswith("record batch 0, row 1")
    result("convert", tmp_path / "in", tmp_path / "out", "--to", "parquet")
    written = pq.read_table(tmp_path / "out")
    assert written.column_names == table.column_names
    for ours, given in zip(written.columns, table.columns, strict=True):
        if pa.types.is_timestamp(given.type):  # Python's datetime has no nanoseconds.
            assert ours.equals(given)
        else:
            assert ours.to_pylist() == given.to_pylist()
    assert written.schema.field("n").type == pa.int8()


def every_command(tmp_path, *source):
    """What `inspect` says, and the rows that `convert` writes to Parquet."""
    assert run("check", *source).status == 0
    assert run("bench", *source, "--workers", "0", "--seconds", "0.05", "--batch", "2").status == 0
    found = result("inspect", *source)
    assert result("preview", *source, tmp_path / "sheet.png")["count"] == found["count"]
    assert decoded((tmp_path / "sheet.png").read_bytes())[:160].min() < 100  # Letters were drawn.
    for target in ("tfrecord", "hdf5", "parquet"):
        assert result("convert", *source, tmp_path / target, "--to", target)["count"] == found["count"]
    return found, pq.read_table(tmp_path / "parquet").to_pylist()


ROWS = [
    {"text": f"caf\xe9 {at}", "label": at % 2, "ids": list(range(at + 1)), "meta": {"score": at / 2}}
    for at in range(3)
]
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.json.gz", gzip.compress(JSONL.encode())),
        ("a.json", JSONL.encode()),
    ],
    ids=["utf-16", "gzip", "json"],
)
def test_every_command_takes_json_lines(tmp_path, name, data):
    put(tmp_path / "data/README.md", b"# Rows")
    found, rows = every_command(tmp_path, put(tmp_path / "data" / name, data).parent)
    assert (found["format"], found["count"], found["labels"]) == ("jsonl", 3, {"0": 2, "1": 1})
    assert list(found["fields"]) == ["text", "label", "ids", "meta/score"] and rows == ROWS


def test_check_names_bad_lines_and_a_manifest_beside_images_is_passed_over(tmp_path):
    path = put(image_folder(tmp_path) / "metadata.jsonl", b"{oops\n\n" + JSONL.encode() + b'{"text": 1}')
    bad = result("check", path, status=1)["bad"]
    assert [each["key"].split(": ")[1].split(" at")[0] for each in bad] == ["line 1", "line 6"]
    assert result("inspect", path, "--format", "text")["count"] == 6
    np.save(tmp_path / "labels.npy", LABELS)
    assert result("inspect", tmp_path)["format"] == "folder"


def test_every_command_takes_tokens(tmp_path):
    path = put(tmp_path / "data/train.bin", np.uint16([300, 0, 400, 500, 0]).tobytes())
    put(tmp_path / "data/meta.pkl", b"\x80\x04\0")
    assert "--format tokens:dtype=uint16" in refusal("inspect", path)
    assert "takes dtype=DTYPE" in run("inspect", path, "--format", "tokens:size=2").err
    found, rows = every_command(tmp_path, path.parent, "--format", "tokens:dtype=uint16,end=0")
    assert found["fields"]["input_ids"]["types"] == ["uint16"]
    assert rows == [{"input_ids": [300, 0]}, {"input_ids": [400, 500, 0]}]
    np.save(tmp_path / "rows.npy", np.ones((4, 9), np.int32))
    found = result("inspect", tmp_path / "rows.npy")
    assert (found["format"], found["count"]) == ("tokens", 4)


def test_json_that_fits_no_column_is_kept_as_text(tmp_path):
    rows = [{"v": 1, "big": 2**64 + 1, "meta": {}, "k": 1}, {"v": "a", "big": 0, "meta": {}, "k": 2}]
    rows = [row | {"flags": [1.5, True]} for row in rows]
    source = put(tmp_path / "in.jsonl", "\n".join(map(json.dumps, rows)).encode())
    assert len(result("convert", source, tmp_path / "out", "--to", "parquet")["notes"]) == 4
    found = pq.read_table(tmp_path / "out").to_pylist()
    assert [
        {name: it if name == "k" else json.loads(it) for name, it in row.items()} for row in found
    ] == rows


def test_without_pyarrow_a_command_names_the_extra(tmp_path, monkeypatch):
    pq.write_table(pa.table({"label": [1]}), tmp_path / "rows.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'headrace[arrow]'" in refusal("inspect", tmp_path / "rows.parquet")
