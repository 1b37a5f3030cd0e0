import ctypes
import json
import os
import pickle
import subprocess
import sys
import textwrap
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.formats import HDF5

RECORD = np.dtype({"names": ["a", "b"], "formats": [">i2", ("<f4", (2,))], "offsets": [0, 5], "itemsize": 15})
DTYPES = ["u1", "<i2", ">i2", ">u4", "<i8", "<f2", "<f4", ">f8", "<c8", "?", "S3", RECORD]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"fletcher32": True},
    {"shuffle": True},
    {"compression": "lzf"},
]


def save(path, options=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options or {}).get(name, {}))
    return path


def gzip(*chunks, **more):
    return {"chunks": chunks, "compression": "gzip", **more}


def batches(pipe, **options):
    with pipe.open(**{"workers": 0, **options}) as run:
        return list(run)


def column(source, field):
    (batch,) = batches(hr.Pipeline(source).batch(len(source)))
    return batch[field]


def assert_same(found, expected):
    if expected.dtype.names:
        assert list(found) == list(expected.dtype.names)
        for name in found:
            assert_same(found[name], expected[name])
    elif expected.dtype.kind == "S":
        assert found == expected.tolist()
    else:
        np.testing.assert_array_equal(found, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


def python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@settings(max_examples=100)
@given(st.data())
def test_rows_are_what_h5py_reads(tmp_path_factory, data):
    folder, draw = tmp_path_factory.mktemp("any"), data.draw
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    axis, dtype = draw(st.integers(-len(shape), len(shape) - 1)), np.dtype(draw(st.sampled_from(DTYPES)))
    rng, expected = np.random.default_rng(draw(st.integers(0, 99))), {"x": [], "y": []}
    for number in range(draw(st.integers(1, 3))):
        shape[axis] = draw(st.integers(1, 12))
        opening = {"libver": draw(st.sampled_from(["earliest", "latest"]))}
        with h5py.File(
            folder / f"{number}.h5", "w", userblock_size=draw(st.sampled_from([0, 512])), **opening
        ) as f:
            for name, parts in expected.items():
                options = {}
                if draw(st.integers(0, 3)):
                    endless = [draw(st.booleans()) for _ in shape]
                    chunks = [draw(st.integers(1, n + 3 * e)) for n, e in zip(shape, endless, strict=True)]
                    most = [None if e else n for n, e in zip(shape, endless, strict=True)]
                    options = {"chunks": (*chunks,), "maxshape": most, **draw(st.sampled_from(FILTERS))}
                if dtype.kind in "iuf" and draw(st.booleans()):
                    options["fillvalue"] = 7
                dataset = f.create_dataset(name, shape, dtype, **options)
                box = tuple(slice(draw(st.sampled_from([0, 0, 0, n // 2, n])), n) for n in shape)
                values = rng.integers(0, 120, shape).astype(dtype)[box]
                if values.size:
                    dataset[box] = values
                parts.append(np.moveaxis(dataset[...], axis, 0))
    source = HDF5(folder, ["x", "y"], axis=axis)
    found = batches(hr.Pipeline(source).shuffle().batch(draw(st.integers(1, 20))))
    assert sorted(np.concatenate([batch.ids for batch in found])) == list(range(sum(map(len, expected["x"]))))
    for batch in found:
        for name, parts in expected.items():
            assert_same(batch[name], np.concatenate(parts)[batch.ids])


def test_names_paths_and_renames(tmp_path):
    path = save(tmp_path / "a.h5", **{"train/x": np.arange(6).reshape(3, 2), "y": [5, 6, 7]})
    assert HDF5(path, "y")[-1] == {"y": 7}
    assert list(HDF5(path, ["y", "/train/x"])[0]) == ["y", "/train/x"]
    sample = pickle.loads(pickle.dumps(HDF5(path, {"input": "train/x", "target": "train/x"})))[1]
    sample["input"] += 1
    assert (sample["input"].tolist(), sample["target"].tolist()) == ([3, 4], [2, 3])
    for datasets, axis in [([], 0), (None, 0), ([1], 0), (b"y", 0), ("y", 0.5)]:
        with pytest.raises(ValueError, match="must be"):
            HDF5(path, datasets, axis)


@pytest.mark.parametrize("options", [{}, gzip(2)])
def test_strings_ragged_rows_and_enums(tmp_path, pool, options):
    words, rows = ["", "naïve", "猫"], [[1, 2], [], [300]]
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        encoded = [word.encode() for word in words]
        for name, kind in {"text": ("utf-8", None), "fixed": ("utf-8", 8), "raw": ("ascii", None)}.items():
            file.create_dataset(name, data=np.array(encoded, h5py.string_dtype(*kind)), **options)
        for name, dtype in {"ragged": "<i2", "big": ">i2"}.items():
            dataset = file.create_dataset(name, (3,), h5py.vlen_dtype(np.dtype(dtype)), **options)
            dataset[0], dataset[2] = np.array(rows[0], dtype), np.array(rows[2], dtype)
        file.create_dataset("enum", data=[2, 0, 2], dtype=h5py.enum_dtype({"a": 0, "b": 2}, ">i2"), **options)
        file["record"] = np.array([*enumerate(words)], [("n", ">i4"), ("word", h5py.string_dtype())])
        file.create_dataset("pairs", (3,), np.dtype((">i4", (2,))), **options)[...] = [[0, 1], [2, 3], [4, 5]]
        names = list(file)
    source = HDF5(path, names)
    assert [sample["ragged"].tolist() for sample in source] == rows
    (batch,) = batches(hr.Pipeline(source).sample([2, 0, 1, 2]).batch(4, pad_value=-1), workers=pool)
    assert batch["text"] == batch["fixed"] == batch["record"]["word"] == ["猫", "", "naïve", "猫"]
    assert batch["raw"] == [word.encode() for word in batch["text"]]
    assert batch["ragged"].tolist() == batch["big"].tolist() == [[300, -1], [1, 2], [-1, -1], [300, -1]]
    assert_same(batch["enum"], np.array([2, 2, 0, 2], "i2"))
    assert_same(batch["pairs"], np.array([[4, 5], [0, 1], [2, 3], [4, 5]], "i4"))


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_ragged_rows_of_arrays(tmp_path, dtype):
    """As in PyTables' VLArray with a shaped atom. h5py cannot write one from arrays."""
    rows = [np.array(row, dtype) for row in ([[1, 2], [3, 4]], [[5, 6], [7, 8], [9, 10]])]
    kind = h5py.h5t.vlen_create(h5py.h5t.py_create(np.dtype((dtype, (2,)))))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((3,)))
        lengths_and_addresses = np.array([*((len(row), row.ctypes.data) for row in rows), (0, 0)])
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, lengths_and_addresses, kind)
    assert [sample["x"].tolist() for sample in HDF5(path, "x")] == [*(row.tolist() for row in rows), []]


def test_compact_data_odd_types_and_other_filters(tmp_path):
    values = np.arange(-6, 6, dtype="i2")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        compact, reordered = (h5py.h5p.create(h5py.h5p.DATASET_CREATE) for _ in range(2))
        compact.set_layout(h5py.h5d.COMPACT)
        (
            reordered.set_chunk((5,)),
            reordered.set_fletcher32(),
            reordered.set_shuffle(),
            reordered.set_deflate(),
        )
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        for name, kind, properties in [
            (b"compact", h5py.h5t.STD_I16LE, compact),
            (b"narrow", narrow, None),
            (b"reordered", h5py.h5t.STD_I64LE, reordered),
        ]:
            h5py.h5d.create(file.id, name, kind, h5py.h5s.create_simple((12,)), properties)
            file[name][...] = values
        file.create_dataset("scaled", data=values, chunks=(5,), scaleoffset=0)
        file.create_dataset("outside", data=values, external=str(tmp_path / "raw"))
        skipped = file.create_dataset("skipped", data=values, **gzip(6))
        skipped.id.write_direct_chunk((6,), values[6:].tobytes(), filter_mask=1)
        file["hollow"] = np.zeros((12, 0))
        names = set(file) - {"hollow"}
    for name in names:
        assert column(HDF5(path, name), name).tolist() == values.tolist(), name
    assert column(HDF5(path, "hollow"), "hollow").shape == (12, 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_virtual_and_linked_data(tmp_path, axis):
    values = np.arange(48).reshape(12, 4)
    save(tmp_path / "a.h5", {"x": gzip(5, 3)}, **{"x": values, "g/flat": np.arange(8) + 100})
    with h5py.File(path := tmp_path / "v.h5", "w", libver="latest") as file:
        file["own"] = [-5, -6, -7, -8]
        layout, source = h5py.VirtualLayout((24, 4), "i8"), h5py.VirtualSource("a.h5", "x", (12, 4))
        layout[:12], layout[12:20:2, 1:3] = source, source[1:9:2, ::2]
        layout[20], layout[22:] = h5py.VirtualSource(file["own"]), h5py.VirtualSource("a.h5", "g/flat", (8,))
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
        file["far"], file["soft"] = h5py.ExternalLink("a.h5", "/"), h5py.SoftLink("/far/x")
    with h5py.File(path) as file:
        expected = {name: np.moveaxis(file[name][...], axis, 0) for name in ("virtual", "far/x", "soft")}
    assert expected["virtual"].max() == 107
    with h5py.File(path, "r+"), h5py.File(tmp_path / "a.h5", "r+"):
        for name, rows in expected.items():
            for batch in batches(hr.Pipeline(HDF5(path, name, axis)).shuffle().batch(5)):
                assert_same(batch[name], rows[batch.ids])
    (tmp_path / "a.h5").unlink()
    for name in expected:
        with pytest.raises(FileNotFoundError, match=r"v\.h5.*a\.h5"):
            len(HDF5(path, name))


def test_virtual_strings_have_empty_gaps(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["words"] = ["a", "é"]
        layout = h5py.VirtualLayout((3,), h5py.string_dtype())
        layout[1:] = h5py.VirtualSource(file["words"])
        file.create_virtual_dataset("x", layout)
    assert column(HDF5(path, "x"), "x") == ["", "a", "é"]


def test_a_data_set_that_shrinks_is_an_error(tmp_path):
    options = {"x": {"chunks": (8,), "compression": "lzf"}}
    source = HDF5(path := save(tmp_path / "a.h5", options, x=np.arange(16)), "x")
    assert len(source) == 16
    save(path, options, x=np.arange(10))
    with pytest.raises(hr.FormatError, match=r"row 15.*changed"):
        source[15]


@pytest.mark.parametrize("filters", [["shuffle"], ["fletcher32"], ["shuffle", "deflate"]])
@pytest.mark.parametrize("chunks", [(4, 6), (5, 4)])
def test_edge_chunks_that_were_left_unfiltered(tmp_path, filters, chunks):
    values, properties = np.arange(60, dtype="i4").reshape(10, 6), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk(chunks)
    for name in filters:
        getattr(properties, f"set_{name}")()
    dont_filter_partial_chunks = 2  # h5py has no way to set it.
    library = ctypes.CDLL(h5py.h5p.__file__)
    assert library.H5Pset_chunk_opts(ctypes.c_int64(properties.id), dont_filter_partial_chunks) == 0
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, h5py.h5s.create_simple(values.shape), properties)
        file["x"][...] = values
    assert values[-1, -2:].tobytes() in path.read_bytes()
    assert_same(column(HDF5(path, "x"), "x"), values)


@pytest.mark.parametrize("options", [{}, {"chunks": (4,)}, gzip(4)])
def test_a_file_that_is_written_again_is_not_misread(tmp_path, options):
    for arrays in {"a": np.ones(999), "x": np.arange(16)}, {"x": np.arange(16) + 1}, {"x": np.arange(15)}:
        source = HDF5(path := save(tmp_path / "a.h5", {"x": options}, x=np.arange(16)), "x")
        assert len(source) == 16
        save(path, {"x": options}, **arrays)
        with pytest.raises(hr.SampleError, match=r"a\.h5.*changed"):
            column(source, "x")


def test_a_new_source_reads_what_was_appended_to_a_file_that_is_still_open(tmp_path):
    source = HDF5(path := save(tmp_path / "a.h5", {"x": gzip(4, maxshape=(None,))}, x=np.arange(8)), "x")
    assert len(source) == 8
    with h5py.File(path, "a") as file:
        file["x"].resize((20,))
        file["x"][8:] = np.arange(8, 20)
        file.flush()
        with pytest.raises(hr.SampleError, match=r"a\.h5.*changed"):
            column(source, "x")
        assert_same(column(HDF5(path, "x"), "x"), np.arange(20))


@pytest.mark.parametrize("options", [{"chunks": (4, 64)}, gzip(4, 64)])
@pytest.mark.parametrize("values", [np.arange(1024), np.arange(1024) // 400], ids=["distinct", "alike"])
def test_chunk_addresses_that_leave_out_the_user_block(tmp_path, monkeypatch, options, values):
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=(values := values.reshape(16, 64)), **options)

    class OldId:
        """Lists chunks as HDF5 1.14.2 does."""

        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            return getattr(self.real, name)

        def chunk_iter(self, visit):
            self.real.chunk_iter(lambda chunk: visit(chunk._replace(byte_offset=chunk.byte_offset - 512)))

    def id_for_headrace(dataset, real=h5py.Dataset.id.fget):
        caller = sys._getframe(1).f_globals["__name__"]
        return OldId(real(dataset)) if caller.startswith("headrace") else real(dataset)

    monkeypatch.setattr(h5py.Dataset, "id", property(id_for_headrace))
    assert_same(column(HDF5(path, "x"), "x"), values)


def test_files_that_disagree(tmp_path):
    def source(*arrays):
        return HDF5([save(tmp_path / f"{n}.h5", x=array) for n, array in enumerate(arrays)], "x")

    mixed = source(np.array([1, 2], "u1"), np.zeros((0, 9)), np.array([-300], ">i2"))
    assert [(sample["x"], sample["x"].dtype) for sample in mixed] == [(1, "i2"), (2, "i2"), (-300, "i2")]
    assert column(source(np.array([b"a"]), ["é"]), "x") == ["a", "é"]
    wide = source([0.5], [3, 2**53 + 1])
    assert wide[1] == {"x": 3.0}
    with pytest.raises(hr.FormatError, match=r"1\.h5: row 1.*round"):
        wide[2]
    with pytest.raises(hr.FormatError, match=r"\(1, 2\) in .*0\.h5.*\(1, 3\) in .*1\.h5"):
        len(source([[1, 2]], [[1, 2, 3]]))
    with pytest.raises(hr.FormatError, match=r"int64.*0\.h5.*str.*1\.h5"):
        len(source([1], ["a"]))


def test_mistakes_are_explained(tmp_path):
    path = save(tmp_path / "a.h5", **{"x": np.zeros((3, 2)), "g/y": np.zeros(4), "z": np.zeros(3), "one": 1})
    with h5py.File(path, "r+") as file:
        file["loop"] = h5py.SoftLink("/loop")
        file["refs"] = [file["x"].ref]
        file.create_dataset("filtered", (4,), "u1", compression=60000, allow_unknown_filter=True)
        file.create_dataset("vast", (1 << 20, 1 << 14), "u1", **gzip(1 << 19, 1))
        file.create_dataset("crumbs", (1 << 40,), "u1", **gzip(2))
        layout, endless = h5py.VirtualLayout((4,), "f8", (None,)), slice(h5py.h5s.UNLIMITED)
        layout[endless] = h5py.VirtualSource(".", "g/y", (4,), maxshape=(None,))[endless]
        file.create_virtual_dataset("endless", layout)
    for datasets, message in [
        (["x", "g/y", "z"], r"'x' is \(3, 2\), 'g/y' is \(4,\), 'z' is \(3,\)"),
        ("y", "no data set 'y'.*'g/y'.*'x'"),
        ("x/y/z", "no data set"),
        ("g", "group.*'g/y'"),
        ("one", "no axis 0"),
        ("loop", "circle"),
        ("refs", "object references"),
        ("filtered", "60000.*hdf5plugin"),
        ("vast", "4 GiB.*h5repack"),
        ("crumbs", "limit.*h5repack"),
        ("endless", "unlimited"),
    ]:
        with pytest.raises(hr.FormatError, match=rf"a\.h5.*{message}"):
            len(HDF5(path, datasets))
    whole = path.read_bytes()
    for data, message in [
        (b"", "not an HDF5"),
        (b"MATLAB 5.0" * 99, "v7.3"),
        (whole[:-9], "truncated.*copy"),
    ]:
        path.write_bytes(data)
        with pytest.raises(hr.FormatError, match=rf"a\.h5.*{message}"):
            len(HDF5(path, "x"))
    with pytest.raises(FileNotFoundError):
        len(HDF5(tmp_path / "b.h5", "x"))


@pytest.mark.parametrize("rows", [1, 4, 10, 25])
@pytest.mark.parametrize("options", [FILTERS[1], FILTERS[4], {"compression": "lzf", "fletcher32": True}])
def test_a_damaged_chunk_costs_its_own_rows(tmp_path, rows, options):
    layouts = {"x": gzip(10, 8), "y": {"chunks": (rows,), **options}}
    path = save(tmp_path / "a.h5", layouts, x=np.ones((60, 8)), y=np.arange(60))
    with h5py.File(path) as file:
        chunk = file["y"].id.get_chunk_info(1)
    data = bytearray(path.read_bytes())
    data[chunk.byte_offset + chunk.size - 3] ^= 0x10
    path.write_bytes(data)
    pipe, lost = hr.Pipeline(HDF5(path, ["x", "y"])).shuffle().batch(16), range(rows, 2 * rows)
    with pipe.open(workers=0, on_error="skip") as run:
        assert sorted(np.concatenate([batch["y"] for batch in run])) == sorted({*range(60)} - {*lost})
        assert {error.key for error in run.errors} == {f"{path}: row {row}" for row in lost}
    with pytest.raises(hr.SampleError, match=r"a\.h5: row"):
        batches(pipe)


@pytest.mark.parametrize("size", [3, 9, 1 << 20])
def test_a_chunk_that_inflates_to_another_size(tmp_path, size):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=np.ones(16, "u1"), **gzip(8))
        dataset.id.write_direct_chunk((8,), zlib.compress(bytes(size)))
    assert HDF5(path, "x")[7] == {"x": 1}
    with pytest.raises(hr.FormatError, match=r"row 8.*damaged"):
        HDF5(path, "x")[8]


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """More blocks than a window holds. Row n is all n."""
    folder = tmp_path_factory.mktemp("big")
    for number in range(2):
        ids = np.arange(1500) + 1500 * number
        layouts = {"x": gzip(32, 4096, compression_opts=1), "y": gzip(1000)}
        save(folder / f"{number}.h5", layouts, x=ids.astype("f4")[:, None].repeat(4096, 1), y=ids, z=ids)
    return folder


@pytest.mark.parametrize("datasets", [["x", "y", "z"], ["z"]])
def test_shuffle_shard_and_resume_at_any_worker_count(big, pool, datasets):
    def ids(pipe, **options):
        found = []
        with pipe.open(**options) as run:
            for batch in run:
                assert all((batch.ids == rows.T).all() for rows in batch.values())
                found.append(batch.ids.tolist())
                states.append(json.dumps(run.state_dict()))
        return found

    pipe, states = hr.Pipeline(HDF5(big, datasets), seed=3).shuffle(), []
    whole = ids(pipe.batch(100), workers=0)
    order = np.concatenate(whole)
    assert sorted(order) == list(range(3000))
    assert len({id // 32 for id in whole[0]}) > 20
    assert ids(pipe.batch(100), workers=pool, state=json.loads(states[10])) == whole[11:]
    assert ids(pipe.shard(1, 3).batch(1000), workers=pool) == [order[1::3].tolist()]


def test_threads_share_a_source(big):
    source, ids = HDF5(big, ["x", "y"]), np.random.default_rng(0).integers(0, 3000, 400)
    with ThreadPoolExecutor(8) as threads:
        for index, sample in zip(ids, threads.map(source.__getitem__, ids), strict=True):
            assert sample["y"] == index and (sample["x"] == index).all()


@pytest.mark.parametrize("chunks", [(2500, 16), (2500, 4096)])
def test_chunks_of_more_rows_than_a_block_holds(tmp_path, chunks):
    ids = np.arange(2600, dtype="f4")
    layouts = {"x": gzip(*chunks, compression_opts=1), "y": gzip(2600)}
    path = save(tmp_path / "a.h5", layouts, x=ids[:, None].repeat(4096, 1), y=ids)
    found = batches(hr.Pipeline(HDF5(path, ["x", "y"])).shuffle().batch(500))
    assert all((batch.ids == rows.T).all() for batch in found for rows in batch.values())
    assert sorted(np.concatenate([batch.ids for batch in found])) == ids.tolist()


def test_the_order_is_the_same_in_every_release(big):
    pipe = hr.Pipeline(HDF5(big, ["x", "y"]), seed=3).shuffle().take(6).batch(6)
    assert batches(pipe)[0].ids.tolist() == [1071, 482, 2852, 1507, 401, 2605]


def test_an_epoch_reads_the_file_about_once(big):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    pipe = hr.Pipeline(HDF5(big, ["x", "y"])).shuffle().batch(50).select("y")
    batches(pipe.take(1))
    before = bytes_read()
    assert sum(len(y) for (y,) in batches(pipe)) == 3000
    assert bytes_read() - before < 1.2 * sum(path.stat().st_size for path in big.iterdir())


@pytest.mark.parametrize(("mode", "locking"), [("r", True), ("r", False), ("r+", True), ("a", False)])
def test_other_handles_and_pipelines_share_the_file(tmp_path, mode, locking):
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        file["word"] = [str(n) for n in range(40)]
        file.create_dataset("x", data=np.arange(40), compression="lzf", chunks=(4,))
    before, pipe = path.read_bytes(), hr.Pipeline(HDF5(path, ["x", "word"])).batch(4)
    with h5py.File(path, mode, locking=locking) as held, pipe.open(workers=0) as first:
        found = [next(first)]
        second = batches(hr.Pipeline(HDF5(path, ["x", "word"])).batch(4))
        found += [*first, *second]
        assert held["x"][39] == 39
    assert [word for batch in found for word in batch["word"]] == [str(n) for n in range(40)] * 2
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["a.h5"]
    assert path not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


@pytest.mark.slow
def test_many_files_and_huge_ones_take_few_descriptors_and_little_memory(tmp_path):
    (many := tmp_path / "many").mkdir()
    data = save(tmp_path / "one.h5", {"y": gzip(2)}, x=[1, 2], y=[3, 4], word=["a", "b"]).read_bytes()
    for number in range(300):
        (many / f"{number}.h5").write_bytes(data)
    with h5py.File(huge := tmp_path / "huge.h5", "w") as file:
        for name, options in {"flat": {}, "chunked": {"chunks": (1, 1024)}, "gzip": gzip(20_000, 4)}.items():
            file.create_dataset(name, (5_000_000, 1024), "f4", fill_time="never", **options)[-1] = 5
        # The chunks that h5py picks: a row crosses 600 MB of them. Zeros would take no memory.
        file.create_dataset("images", (133_000, 224, 224, 3), "u1", fillvalue=7, **gzip(4157, 7, 14, 1))
    code = """
        import resource, sys
        import headrace as hr
        from headrace.formats import HDF5

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with hr.Pipeline(HDF5(sys.argv[1], ["x", "y", "word"])).shuffle().batch(600).open(workers=0) as run:
            assert next(run)["y"].sum() == 2100
        for name in "flat", "chunked", "gzip":
            source = HDF5(sys.argv[2], name)
            assert source[-1][name].tolist() == [5] * 1024
            with hr.Pipeline(source).shuffle().take(30_000).batch(250).open(workers=0) as run:
                assert sum(len(batch[name]) for batch in run) == 30_000
        with hr.Pipeline(HDF5(sys.argv[2], "images")).shuffle().take(1600).batch(16).open(workers=0) as run:
            assert [(batch["images"] == 7).all() for batch in run] == [True] * 100
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(python(code, many, huge)) < 500_000
    huge.unlink()


def test_workers_load_filters_from_hdf5plugin(tmp_path, pool):
    plugin = pytest.importorskip("hdf5plugin")
    values = np.arange(4000).reshape(4, 1000)
    path = save(tmp_path / "a.h5", {"x": {"chunks": (1, 1000), **plugin.Zstd()}}, x=values)
    (batch,) = batches(hr.Pipeline(HDF5(path, "x"), on="process").batch(4), workers=pool)
    assert_same(batch["x"], values)


@pytest.fixture
def wild():
    if "HEADRACE_WILD" not in os.environ:
        pytest.skip("set HEADRACE_WILD to a folder of real files")
    return Path(os.environ["HEADRACE_WILD"], "hdf5")


def as_lists(value):
    if isinstance(value, np.void):
        value = {name: value[name] for name in value.dtype.names}
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [as_lists(item) for item in value]
    return value.encode() if isinstance(value, str) else value


def test_real_files(wild):
    pytest.importorskip("hdf5plugin")
    refused, read = {"cell": "object references", "empty": "empty MATLAB"}, 0
    for path in wild.iterdir():
        # h5py refuses the one that was left open. Its twin has the same values.
        with h5py.File(str(path).replace("left_open", "shuffle_gzip")) as file:
            file.visit((names := []).append)
            for name in (n for n in names if isinstance(file[n], h5py.Dataset) and n[0] != "#"):
                if name in refused:
                    with pytest.raises(hr.FormatError, match=refused[name]):
                        len(HDF5(path, name))
                    continue
                for axis in 0, -1:
                    rows = [sample[name] for sample in HDF5(path, name, axis)]
                    assert as_lists(rows) == as_lists(np.moveaxis(file[name][...], axis, 0)), (path, name)
                read += 1
    assert read == 57


@pytest.mark.slow
def test_a_real_file_without_its_filter(wild):
    code = """
        import sys
        sys.modules["hdf5plugin"] = None
        import headrace as hr
        try:
            len(hr.formats.HDF5(sys.argv[1], "i4"))
        except hr.FormatError as error:
            print(error)
    """
    message = python(code, wild / "pytables__blosc_bigendian.h5")
    assert "Blosc (32001)" in message and "pip install hdf5plugin" in message
