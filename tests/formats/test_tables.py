"""Parquet and Arrow files give what pyarrow reads from them."""

import datetime as dt
import decimal
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faulty_server import Server
from PIL import Image

import headrace as hr
from headrace import formats
from headrace import transforms as T


class Kind:
    """Writes and opens one kind of file."""

    def __init__(self, name):
        self.name, self.open = name, formats.Parquet if name == "parquet" else formats.Arrow

    def write(self, path, table, rows=None, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.name == "parquet":
            pq.write_table(table, path, row_group_size=rows, **options)
        else:
            packed = pa.ipc.IpcWriteOptions(compression="zstd" if self.name == "file" else None)
            with getattr(pa.ipc, f"new_{self.name}")(path, table.schema, options=packed) as writer:
                writer.write_table(table, rows)
        return path


@pytest.fixture(params=["parquet", "file", "stream"])
def kind(request):
    return Kind(request.param)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def rows_of(pipe, **options):
    with pipe.open(**options) as run:
        return list(run)


def varied():
    when, words = dt.datetime(2024, 5, 6, 7, 8, 9), ["a", None, "é", "", "a", "b"]
    lists = [[1, 2], [3, 4], [], None, [5, None], [6]]
    points = [{"x": 1, "y": [1.5]}, None, {"x": None, "y": []}] * 2
    return pa.table(
        {
            "id": pa.array(range(6), pa.int16()),
            "big": [2**62 + 1, 1, 2, None, 4, 5],
            "half": np.arange(6, dtype=np.float32) / 2,
            "flag": [True, False, None, True, True, False],
            "text": words,
            "large": pa.array(words, pa.large_string()),
            "view": pa.array(words, pa.string_view()),
            "coded": pa.array(words).dictionary_encode(),
            "blob": [b"\0\xff", b"", None, b"a\0", b"b", b"c"],
            "nothing": pa.nulls(6),
            "ints": pa.array(lists, pa.list_(pa.int32())),
            "tokens": pa.array([[1], [2], [3, 4], [], [5, 6], [7, 8]], pa.large_list(pa.uint16())),
            "fixed": pa.array([[n, n + 0.5] for n in range(6)], pa.list_(pa.float32(), 2)),
            "grid": [[[1, 2], [3, 4]], [[1], [2, 3]], [], None, [None], [[]]],
            "names": [["a", "b"], [], None, [None], ["c"], ["d"]],
            "point": points,
            "turns": [[point] for point in points],
            "pairs": pa.array([[("k", n)] for n in range(6)], pa.map_(pa.string(), pa.int8())),
            "when": [when, when, None, when, when, when],
            "zoned": pa.array([when] * 6, pa.timestamp("us", "UTC")),
            "day": [when.date()] * 6,
            "span": [dt.timedelta(seconds=n) for n in range(6)],
            "price": [decimal.Decimal("1.25")] * 6,
            "a.b": range(6),
        }
    )


@pytest.mark.parametrize("rows", [1, 2, 6])
def test_values_equal_pyarrows_however_they_are_read(tmp_path, kind, rows):
    source = kind.open(kind.write(tmp_path / "t", table := varied(), rows))
    alone = [source[index] for index in range(6)]
    assert plain(alone) == table.to_pylist()
    together = source._samples(np.array([5, 0, 3, 1, 4, 2]))
    assert repr(sorted(together, key=lambda row: row["id"])) == repr(alone)
    first = alone[0]
    assert [first[name].dtype for name in ("id", "big", "half", "ints", "tokens")] == [*"hlfiH"]
    assert first["grid"].shape == (2, 2)
    assert plain(pickle.loads(pickle.dumps(source))[3]) == table.to_pylist()[3]


def test_each_column_can_be_read_alone(tmp_path, kind):
    table = varied().drop_columns("view")
    path = kind.write(tmp_path / "t", table, 4)
    for name in table.column_names:
        assert plain(list(kind.open(path, name))) == table.select([name]).to_pylist()
    assert list(kind.open(path, ["text", "id"])[0]) == ["text", "id"]


def test_batches_keep_dtypes_and_pad_lists(tmp_path, kind):
    source = kind.open(kind.write(tmp_path / "t", varied(), 2), ["id", "tokens", "fixed", "text", "day"])
    for workers in (0, 2):
        (batch,) = rows_of(hr.Pipeline(source).batch(6, pad_value={"tokens": 9}), workers=workers)
        assert batch["tokens"].tolist() == [[1, 9], [2, 9], [3, 4], [9, 9], [5, 6], [7, 8]]
        assert [batch[name].dtype for name in ("id", "tokens", "fixed", "day")] == [*"hHf", "M8[D]"]
        assert batch["text"] == varied()["text"].to_pylist()


def test_a_sample_may_be_changed_in_place(tmp_path, kind):
    source = kind.open(kind.write(tmp_path / "t", varied()))
    for name in ("fixed", "tokens", "ints", "grid"):
        source[0][name][...] = 99
    assert plain(source[0]) == varied().to_pylist()[0]


def test_empty_files_and_groups_have_no_rows(tmp_path, kind):
    table = pa.table({"n": [1, 2]})
    kind.write(tmp_path / "0", table.slice(0, 0))
    kind.write(tmp_path / "1", table)
    with pq.ParquetWriter(tmp_path / "gaps", table.schema) as writer:
        for part in (table.slice(0, 0), table, table.slice(0, 0), table):
            writer.write_table(part)
    assert len(kind.open(tmp_path / "0")) == 0
    assert rows_of(hr.Pipeline(kind.open(tmp_path / "0")).shuffle()) == []
    assert plain(list(kind.open(tmp_path / "[01]"))) == table.to_pylist()
    assert plain(list(formats.Parquet(tmp_path / "gaps"))) == table.to_pylist() * 2


def test_unequal_schemas_name_both_files(tmp_path, kind):
    one = kind.write(tmp_path / "one", pa.table({"n": [1], "s": ["a"], "o": pa.nulls(1)}))
    alike = pa.table({"o": [5], "s": pa.array(["b"], pa.large_string()), "n": [2]})
    rows = rows_of(hr.Pipeline(kind.open([one, kind.write(tmp_path / "alike", alike)])))
    assert plain(rows) == [{"n": 1, "s": "a", "o": None}, {"n": 2, "s": "b", "o": 5}]
    for other in ({"n": [1.5], "s": ["a"], "o": [1]}, {"s": ["a"]}):
        two = kind.write(tmp_path / "two", pa.table(other))
        for columns in (None, ["n"]):
            with pytest.raises(hr.FormatError) as caught:
                len(kind.open([one, two], columns))
            assert str(one) in str(caught.value)
            assert str(two) in str(caught.value)
        assert len(kind.open([one, two], "s")) == 2


def test_hive_folders_give_columns(tmp_path):
    table = pa.table({"n": range(4), "year": [2020, 2020, 2021, 2021], "lang": ["a/b", "c", None, "c"]})
    pq.write_to_dataset(table, folder := tmp_path / "run=1", ["year", "lang"])
    (folder / "_SUCCESS").touch()
    assert sorted(plain(list(formats.Parquet(folder))), key=lambda row: row["n"]) == table.to_pylist()
    assert list(formats.Parquet(folder / "year=2020")[0]) == ["n", "lang"]
    assert [row["year"] for row in formats.Parquet(folder, "year")] == table["year"].to_pylist()


def test_a_hugging_face_folder_feeds_the_decoder(tmp_path):
    datasets = pytest.importorskip("datasets")
    Image.new("RGB", (3, 2), (7, 8, 9)).save(tmp_path / "a.png")
    Image.new("RGB", (3, 2), (1, 2, 3)).save(file := io.BytesIO(), "PNG")
    images = [{"bytes": file.getvalue(), "path": None}, {"bytes": None, "path": str(tmp_path / "a.png")}]
    features = {"image": datasets.Image(), "grid": datasets.Array2D((1, 2), "int8")}
    data = datasets.Dataset.from_dict({"image": images, "grid": [[[1, 2]]] * 2}, datasets.Features(features))
    data.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"n": 1})  # It leaves a cache-*.arrow.
    pq.write_table(data.data.table, tmp_path / "t.parquet")
    for source in (formats.Arrow(tmp_path / "saved"), formats.Parquet(tmp_path / "t.parquet")):
        (batch,) = rows_of(hr.Pipeline(source).map(T.DecodeImage()).batch(4), workers=0)
        assert batch["image"][:, 0, 0].tolist() == [[1, 2, 3], [7, 8, 9]]
        assert (batch["grid"].shape, batch["grid"].dtype) == ((2, 1, 2), np.int8)


@pytest.mark.parametrize("options", [{"workers": 0}, {}])
def test_a_cache_watches_the_files_that_structs_name(tmp_path, options):
    paths = [tmp_path / f"{number}.png" for number in range(200)]
    for path in paths:
        Image.new("L", (1, 1), 7).save(path)
    images = [{"bytes": None, "path": str(path)} for path in paths]
    pq.write_table(pa.table({"image": images}), tmp_path / "t.parquet")

    def levels():
        pipe = hr.Pipeline(formats.Parquet(tmp_path / "t.parquet")).map(T.DecodeImage())
        return [row["image"][0, 0, 0] for row in rows_of(pipe.cache(tmp_path / "cache"), **options)]

    assert levels() == [7] * 200
    Image.new("L", (1, 1), 9).save(paths[151])
    assert levels() == [7] * 151 + [9] + [7] * 48


def test_a_stream_may_replace_its_dictionary(tmp_path):
    parts = [
        pa.table({"w": pa.array(words).dictionary_encode()}) for words in (["a", "b"], ["c"], ["c", "d"])
    ]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_stream(tmp_path / "t", parts[0].schema, options=options) as writer:
        for part in parts:
            writer.write_table(part)
    assert [row["w"] for row in formats.Arrow(tmp_path / "t")] == [*"abccd"]


def test_a_flipped_bit_fails_the_rows_of_its_group(tmp_path):
    table, path = pa.table({"n": np.arange(300) + 10**12}), tmp_path / "t"
    pq.write_table(table, path, 100, compression="none", use_dictionary=False, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[data.index((10**12 + 150).to_bytes(8, "little"))] ^= 1
    path.write_bytes(data)
    pipe = hr.Pipeline(formats.Parquet(path))
    with pytest.raises(hr.SampleError, match=r"t: row group 1, row 0.*CRC"):
        rows_of(pipe)
    good = rows_of(pipe, on_error="skip")
    assert [row["n"] - 10**12 for row in good] == [*range(100), *range(200, 300)]


def test_a_file_that_is_cut_short_or_foreign_is_named(tmp_path, kind):
    data = kind.write(tmp_path / "whole", pa.table({"n": range(1000)})).read_bytes()
    for contents in (data[: len(data) // 2], b"", b"name,label\n" * 20):
        (tmp_path / "bad").write_bytes(contents)
        with pytest.raises(hr.FormatError, match="bad cannot be read as"):
            len(kind.open(tmp_path / "bad"))


def test_a_replaced_file_is_refused(tmp_path, kind):
    source = kind.open(path := kind.write(tmp_path / "t", pa.table({"n": range(10)}), 5))
    assert source[0]["n"] == 0
    assert source._file_stamps().files_of(np.array([7])).tolist() == [0]
    os.replace(kind.write(tmp_path / "new", pa.table({"n": range(10, 20)}), 5), path)
    with pytest.raises(hr.FormatError, match="has changed"):
        source[7]


@pytest.mark.slow
def test_each_of_eight_ranks_fetches_its_share_of_the_wanted_columns(tmp_path, kind):
    rng = np.random.default_rng(0)
    noise = {name: [rng.bytes(200) for _ in range(6400)] for name in ("wanted", "other")}
    kind.write(tmp_path / "t", pa.table({"n": range(6400), **noise}), 100)
    server = Server(tmp_path)
    try:
        source = kind.open(f"{server.url}/t", ["n", "wanted"])
        assert len(source) == 6400
        assert server.sent() < 100_000
        server.asked.clear()
        rows = rows_of(hr.Pipeline(source).shuffle().shard(3, 8))
        assert [row["wanted"] for row in rows] == [noise["wanted"][row["n"]] for row in rows]
        assert len(rows) == 800
        assert server.sent() < 1.5 * 6400 * 208 / 8
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.slow
@pytest.mark.parametrize("packs", [False, True])
def test_with_no_shuffle_a_rank_fetches_only_its_own_row_groups(packs, tmp_path):
    tokens = np.random.default_rng(0).integers(1, 2**31, (6400, 200), np.int32)
    column = pa.FixedSizeListArray.from_arrays(tokens.ravel(), 200)
    pq.write_table(pa.table({"input_ids": column}), tmp_path / "t", 100, use_dictionary=False)
    server, found = Server(tmp_path), []
    try:
        pipe = hr.Pipeline(formats.Parquet(f"{server.url}/t"))
        pipe = pipe.pack(400) if packs else pipe
        assert len(pipe) == (3200 if packs else 6400)
        for rank in range(8):
            server.asked.clear()
            found += [batch["input_ids"].reshape(-1, 200) for batch in rows_of(pipe.shard(rank, 8).batch(50))]
            assert server.sent() < 1.5 * tokens.nbytes / 8
        whole = np.concatenate([batch["input_ids"] for batch in rows_of(pipe.batch(800))])
    finally:
        server.shutdown()
        server.server_close()
    assert sorted(np.concatenate(found).tolist()) == sorted(tokens.tolist())
    assert np.array_equal(whole.ravel(), tokens.ravel())


def test_a_file_sorted_by_class_gives_mixed_batches(tmp_path):
    pq.write_table(pa.table({"label": np.arange(20_000) // 2000}), tmp_path / "t", 100)
    batches = rows_of(hr.Pipeline(formats.Parquet(tmp_path / "t")).shuffle().batch(200))
    assert max(np.bincount(batch["label"]).max() for batch in batches) < 60


def test_a_state_is_refused_under_other_lanes(tmp_path):
    pq.write_table(pa.table({"n": range(640)}), tmp_path / "t", 10)
    with hr.Pipeline(formats.Parquet(tmp_path / "t")).shuffle().open() as run:
        next(run)
        state = run.state_dict()
    with pytest.raises(ValueError, match="does not fit"):
        rows_of(hr.Pipeline(formats.Parquet(tmp_path / "t", lanes=16)).shuffle(), state=state)


@pytest.mark.slow
def test_large_groups_are_read_in_slices(tmp_path):
    n = np.arange(60_000)
    wide = pa.FixedSizeListArray.from_arrays(np.repeat(n, 48), 48)
    pq.write_table(pa.table({"n": n, "wide": wide, "s": (n % 7).astype(str)}), tmp_path / "t", 30_000)
    for lanes in (None, 3):
        source = formats.Parquet(tmp_path / "t", lanes=lanes)
        assert len(source.blocks().starts) == 7
        batches = rows_of(hr.Pipeline(source).shuffle().batch(5000))
        for batch in batches:
            assert (batch["wide"] == batch["n"][:, None]).all()
            assert batch["s"] == (batch["n"] % 7).astype(str).tolist()
        assert (np.sort(np.concatenate([batch["n"] for batch in batches])) == n).all()
    assert source.list_lengths("wide").tolist() == [48] * len(n)


def test_lengths_are_saved_until_the_file_changes(tmp_path, kind, monkeypatch):
    path = kind.write(tmp_path / "t", varied(), 4)
    assert kind.open(path).list_lengths("ints").tolist() == [2, 2, 0, 0, 2, 1]
    assert kind.open(path).list_lengths("tokens").tolist() == [1, 1, 2, 0, 2, 2]
    with monkeypatch.context() as patch:
        patch.setattr(kind.open, "_decode", None)
        assert kind.open(path).list_lengths("ints").tolist() == [2, 2, 0, 0, 2, 1]
    kind.write(path, varied().slice(1), 4)
    assert kind.open(path).list_lengths("ints").tolist() == [2, 0, 0, 2, 1]
    with pytest.raises(ValueError, match="no list column 'text'"):
        kind.open(path).list_lengths("text")


def test_bad_arguments_and_a_missing_pyarrow_are_explained(tmp_path, kind, monkeypatch):
    for options in ({"columns": []}, {"columns": [1]}, {"lanes": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            kind.open(tmp_path, **options)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"pip install 'headrace\[arrow\]'"):
        kind.open(tmp_path)


@pytest.mark.slow
def test_groups_of_a_million_rows_are_shuffled_in_under_a_gigabyte(tmp_path):
    values = np.random.default_rng(0).random(32 << 20, np.float32)
    pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 32)}), tmp_path / "0")
    assert pq.read_metadata(tmp_path / "0").num_row_groups == 1
    for number in range(1, 10):
        (tmp_path / str(number)).hardlink_to(tmp_path / "0")
    code = (
        "import sys, headrace as hr\n"
        "pipe = hr.Pipeline(hr.formats.Parquet(sys.argv[1])).shuffle().batch(1024)\n"
        "print(sum(len(batch['x']) for batch in pipe.open(workers=2)))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    rows, peak_kb = map(int, subprocess.check_output([sys.executable, "-c", code, tmp_path]).split())
    assert rows == 10 << 20 and peak_kb * 1024 < 1e9, peak_kb


def test_a_jobs_scratch_folders_are_passed_over_and_any_hive_folder_counts(tmp_path, kind):
    for name in ("y=1/sub/p", "_temporary/0/y=1/p", "_delta_log/0.checkpoint"):
        kind.write(tmp_path / "_data" / name, pa.table({"n": [7]}))
    assert plain(list(kind.open(tmp_path / "_data"))) == [{"n": 7, "y": 1}]
    assert len(kind.open(tmp_path / "_data/_temporary")) == 1


@pytest.mark.parametrize("name", ["json-{}.arrow", "{}/data-00000-of-00001.arrow", "{}-00000.parquet"])
def test_splits_are_joined_only_when_each_is_named(tmp_path, kind, name):
    files = [tmp_path / name.format(split) for split in ("train", "test")]
    for file in files:
        kind.write(file, pa.table({"n": [7]}))
    with pytest.raises(hr.FormatError, match="the splits test, train"):
        len(kind.open(tmp_path))
    globs = [tmp_path / name.format(f"*{split}*") for split in ("train", "test")]
    assert [len(kind.open(each)) for each in (files, globs, globs[0])] == [2, 2, 1]
