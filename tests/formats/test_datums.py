import math
import os
import pickle
import shutil
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import lmdb
import numpy as np
import pytest
from datum_cases import (
    WRITERS,
    Datum,
    PackedDatum,
    datum,
    decoded,
    library_samples,
    numbered,
    open_leveldb,
    plain,
    samples,
    surviving,
    write_leveldb,
    write_lmdb,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from watching import script

import headrace as hr
from headrace.formats import Datums

CASES = Path(__file__).parents[1] / "data/conformance/caffe"
each_kind = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS.keys())


def in_order(values):
    return {b"%08d" % number: value for number, value in enumerate(values)}


@pytest.mark.parametrize(("backend", "name"), [("lmdb", "data.mdb"), ("leveldb", "CURRENT")])
def test_caffes_databases_read_as_in_their_libraries(tmp_path, backend, name):
    folders = [file.parent for file in CASES.glob(f"*/*/{name}")]
    assert len(folders) > 10
    for number, folder in enumerate(folders):
        assert Datums(folder).backend == backend
        assert samples(folder) == library_samples(shutil.copytree(folder, tmp_path / str(number))), folder


@pytest.mark.skipif("HEADRACE_WILD" not in os.environ, reason="HEADRACE_WILD names no folder of real files")
def test_a_leveldb_from_windows(tmp_path):
    folder = Path(os.environ["HEADRACE_WILD"], "leveldb/caffe-windows__mnist-test-leveldb")
    found = samples(folder)
    assert (len(found), [label for label, _ in found[:5]]) == (10_000, [7, 2, 1, 0, 4])
    for file in folder.iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    assert found == library_samples(tmp_path)


@st.composite
def serialized(draw):
    shape = dict(zip(["channels", "height", "width"], draw(st.tuples(*[st.integers(1, 2)] * 3)), strict=True))
    count, kind = math.prod(shape.values()), draw(st.sampled_from([Datum, PackedDatum]))
    floats = draw(st.lists(st.floats(width=32, allow_nan=False), min_size=count, max_size=count))
    data = draw(st.binary(min_size=count, max_size=count))
    images = [
        [kind(data=data)],
        [kind(data=data), kind(float_data=[1])],
        [kind(data=data * 3), kind(encoded=True)],
        [kind(float_data=floats[:1]), Datum(float_data=floats[1:2]), kind(float_data=floats[2:])],
    ]
    labels = [Datum(label=label) for label in draw(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=2))]
    parts = [part.SerializeToString() for part in [Datum(**shape), *draw(st.sampled_from(images)), *labels]]
    unknown = [b"\x40\x96\x01", b"\x4a\x02ab", b"\x51" + bytes(8), b"\x5d" + bytes(4), b"\x0a\x01x"]
    return b"".join(draw(st.permutations(parts + draw(st.lists(st.sampled_from(unknown), max_size=2)))))


@settings(max_examples=40)
@given(st.lists(serialized(), min_size=1, max_size=3), st.integers(1, 4))
def test_datums_parse_as_in_protobuf(tmp_path_factory, values, copies):
    values = [value for value in values for _ in range(copies)]
    assert samples(write_lmdb(tmp_path_factory.mktemp("db"), in_order(values))) == list(map(decoded, values))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"", "no image"),
        (b"hello world", "not a Datum"),
        (datum(1)[:-4], "not a Datum"),
        (b"\x22" + b"\xff" * 9 + b"\x01", "not a Datum"),
        (b"\x32\x03abc", "not a Datum"),
        (Datum(encoded=True, float_data=[1]), "no image"),
        (Datum(data=b"\xff\xd8"), "holds 2 values, but its shape is 0 by 0 by 0"),
        (Datum(channels=1, height=2, width=2, data=b"12345"), "holds 5 values"),
        (Datum(channels=1, height=2, width=2, float_data=[1]), "holds 1 values"),
        (Datum(channels=-1, height=-2, width=1, data=b"12"), "shape is -1 by -2 by 1"),
    ],
)
def test_a_value_that_is_no_datum_is_named(tmp_path, value, cause):
    value = value if isinstance(value, bytes) else value.SerializeToString()
    source = Datums(write_lmdb(tmp_path, in_order([datum(0), value, datum(2)])))
    with pytest.raises(hr.FormatError, match=rf"data.mdb: record 1 at byte \d+: .*{cause}"):
        source[1]
    good, errors = surviving(tmp_path)
    assert (good, len(errors)) == ([decoded(datum(0)), decoded(datum(2))], 1)


@pytest.mark.parametrize("side", [4, 100])
@pytest.mark.parametrize("workers", [0, 2, "pool"])
def test_samples_are_writable_views_of_planes_wherever_chunks_end(tmp_path, pool, side, workers):
    planes = np.random.default_rng(0).integers(0, 255, (40, 3, side, side), np.uint8)
    messages = [Datum(channels=3, height=side, width=side, data=image.tobytes()) for image in planes]
    source = Datums(write_lmdb(tmp_path, in_order(message.SerializeToString() for message in messages)))
    assert {sample["image"].strides for sample in source} == {(side, 1, side * side)}

    def brighten(sample):
        sample["image"] += 1
        return sample

    ids, on = np.arange(40).repeat(2), "process" if workers == "pool" else "thread"
    pipe = hr.Pipeline(source).sample(ids).map(brighten, on=on).batch(16)
    with pipe.open(workers=pool if workers == "pool" else workers) as run:
        images = np.concatenate([batch["image"] for batch in run])
    np.testing.assert_array_equal(images, planes[ids].transpose(0, 2, 3, 1) + 1)


@each_kind
def test_shuffle_shard_and_resume(tmp_path, write):
    records = numbered(300, 900)
    folder, expected = write(tmp_path / "db", records), list(map(decoded, records.values()))

    def rank(number):
        return hr.Pipeline(Datums(folder), seed=1).shuffle().shard(number, 2)

    with rank(0).open(workers=2) as run:
        found, state = list(map(plain, islice(run, 50))), run.state_dict()
    folder = folder.rename(tmp_path / "moved")
    with rank(0).open(workers=0, state=state) as run, rank(1).open(workers=0) as other:
        found += map(plain, [*run, *other])
    assert sorted(found) == expected
    assert np.abs(np.diff([label for label, _ in found])).mean() > 60  # Not by blocks.


@each_kind
def test_the_fingerprint_is_of_the_data_alone(tmp_path, write):
    folder = write(tmp_path / "db", numbered(5))
    mark = Datums(folder).fingerprint()
    for name in ("lock.mdb", "LOCK", "LOG", "LOG.old"):
        (folder / name).write_text("other")
    assert Datums(folder.rename(tmp_path / "moved")).fingerprint() == mark
    assert Datums(write(tmp_path / "other", numbered(5) | {b"00000002": datum(9)})).fingerprint() != mark


@each_kind
def test_nothing_is_written_beside_the_source(tmp_path, write):
    folder = write(tmp_path / "db", numbered(5))
    for name in ("lock.mdb", "LOCK", "LOG"):
        (folder / name).unlink(missing_ok=True)

    def state():
        return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in [folder, *folder.iterdir()]}

    folder.chmod(0o555)
    before = state()
    assert len(samples(folder)) == len(list(pickle.loads(pickle.dumps(Datums(folder))))) == 5
    assert state() == before


@each_kind
def test_the_index_follows_the_database(tmp_path, write):
    assert samples(write(tmp_path, {})) == []
    for count in (3, 6):
        assert len(Datums(write(tmp_path, numbered(count)))) == count


@pytest.mark.parametrize("workers", [0, 2])
def test_two_pipelines_and_the_users_handles_share_an_lmdb(tmp_path, workers):
    pipe = hr.Pipeline(Datums(write_lmdb(tmp_path, numbered(50)))).select("label")
    with ExitStack() as stack:
        with lmdb.open(str(tmp_path)) as before, before.begin() as reads:
            runs = [stack.enter_context(pipe.open(workers=workers)) for _ in range(2)]
            assert list(map(next, runs)) == [(0,), (0,)]
            assert reads.get(b"00000007") == datum(7)
        with lmdb.open(str(tmp_path)) as after, after.begin() as reads:
            assert list(zip(*runs, strict=True)) == [((label,), (label,)) for label in range(1, 50)]
            assert reads.get(b"00000007") == datum(7)


@pytest.mark.slow
def test_four_processes_share_a_leveldb_that_its_library_holds(tmp_path):
    folder = write_leveldb(tmp_path / "db", numbered(100))
    source = f"""
        from headrace.formats import Datums
        input()
        print(sum(sample["label"] for sample in Datums({str(folder)!r})))
    """
    with open_leveldb(folder), ExitStack() as stack:
        ranks = []
        for name in "abcd":
            (tmp_path / name).mkdir()
            ranks.append(stack.enter_context(script(tmp_path / name, source)))
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        assert [rank.communicate()[0] for rank in ranks] == ["4950\n"] * 4


def test_a_path_that_is_no_database(tmp_path):
    missing = Datums(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="missing"):
        len(missing)
    with pytest.raises(hr.FormatError, match="database's own folder"):
        len(Datums(tmp_path))
    (tmp_path / "CURRENT").write_text("text")
    with pytest.raises(hr.FormatError, match="CURRENT should name"):
        len(Datums(tmp_path))
    with pytest.raises(hr.FormatError, match="CURRENT is not an LMDB"):
        len(Datums(tmp_path / "CURRENT"))
    with pytest.raises(hr.FormatError, match="both"):
        len(Datums(write_lmdb(tmp_path, {})))
