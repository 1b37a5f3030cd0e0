import os
import struct

import lmdb
import numpy as np
import pytest
from datum_cases import datum, decoded, library_samples, numbered, samples, start_lmdb, surviving, write_lmdb

import headrace as hr
from headrace.formats import Datums

PAGE = 4096
each_version = pytest.mark.parametrize("version", [0, 1])


def patch(file, offset, data):
    with file.open("r+b") as output:
        output.seek(offset)
        output.write(data)


@pytest.fixture
def file(tmp_path):
    """One commit, so that the second meta page counts, and a root over some leaves."""
    return write_lmdb(start_lmdb(tmp_path, 0, PAGE), numbered(100, 300)) / "data.mdb"


def children(file):
    """The root's number, and the offset of each of its nodes."""
    data = file.read_bytes()
    (root,) = struct.unpack_from("<Q", data, PAGE + 128)
    (lower,) = struct.unpack_from("<H", data, root * PAGE + 12)
    return root, [root * PAGE + int(node) for node in np.frombuffer(data[root * PAGE :][16:lower], "<u2")]


@each_version
@pytest.mark.parametrize("page_bytes", [1024, 4096, 32768])
def test_any_history_reads_as_in_the_library(tmp_path, version, page_bytes):
    rng, depths = np.random.default_rng([version, page_bytes]), []
    keys = [rng.bytes(rng.integers(1, 200)) for _ in range(600)]
    start_lmdb(tmp_path, version, page_bytes)
    for deletions in (0, 0.3, 0.9, 0.5, 1):
        with lmdb.open(str(tmp_path), 1 << 30, sync=False) as database:
            with database.begin(write=True) as writes:
                for key in keys:
                    if rng.random() < deletions:
                        writes.delete(key)
                    elif rng.random() < 0.7:
                        writes.put(key, datum(int(rng.integers(1000)), int(2 ** rng.uniform(0, 15))))
            assert database.stat()["psize"] == page_bytes
            depths.append(database.stat()["depth"])
        assert samples(tmp_path) == library_samples(tmp_path)
    assert (depths[0] > 1, depths[-1]) == (True, 0)


@each_version
def test_offsets_past_4_gib_in_a_sparse_file(tmp_path, version):
    records = numbered(20, 500) | {b"long": datum(20, 10_000)}
    write_lmdb(start_lmdb(tmp_path, version, PAGE, last_page=(5 << 30) // PAGE), records)
    mark = Datums(tmp_path).fingerprint()
    os.truncate(tmp_path / "data.mdb", 1 << 40)  # As Caffe leaves it on Windows.
    assert samples(tmp_path) == list(map(decoded, records.values()))
    assert int(Datums(tmp_path).key(20).split()[-1]) > 5 << 30
    assert Datums(tmp_path).fingerprint() == mark


def test_a_file_can_be_named(tmp_path, file):
    write_lmdb(tmp_path / "alone", numbered(100, 300), subdir=False)
    assert samples(tmp_path / "alone") == samples(file) == library_samples(tmp_path)


def test_a_lost_commit_number_does_not_empty_the_database(file):
    patch(file, PAGE + 144, bytes(8))
    assert len(Datums(file)) == 100


def test_a_key_names_the_values_place(file):
    path, _, offset = Datums(file).key(42).partition(": record 42 at byte ")
    assert (path, file.read_bytes()[int(offset) :].startswith(datum(42, 300))) == (str(file), True)


def test_named_databases_are_not_records(tmp_path):
    with (
        lmdb.open(str(tmp_path), max_dbs=1) as database,
        database.begin(database.open_db(b"train"), write=True) as writes,
    ):
        writes.put(b"0", datum(0))
    with pytest.raises(hr.FormatError, match="only named databases"):
        len(Datums(tmp_path))
    assert samples(write_lmdb(tmp_path, {b"z": datum(1)})) == [decoded(datum(1))]


@pytest.mark.parametrize(
    ("offset", "data", "cause"),
    [
        (16, b"\xbe\xef\xc0\xde", "big-endian"),
        (12, b"\xde\xc0\xef\xbe\1\0\0\0", "32-bit"),
        (20, b"\2", "data version 2"),
        (40, b"\1", "damaged"),
        (PAGE + 16, b"x", "damaged"),
        (PAGE + 45, b"\x20", "encrypted"),
        (PAGE + 92, b"\4", "dupsort"),
    ],
)
def test_what_cannot_be_read_is_refused(file, offset, data, cause):
    patch(file, offset, data)
    with pytest.raises(hr.FormatError, match=rf"data.mdb.*{cause}"):
        len(Datums(file))


@pytest.mark.parametrize("target", ["root", "sibling", "nowhere"])
def test_a_wrong_branch_costs_only_its_records(file, target):
    whole, (root, nodes) = samples(file), children(file)
    sibling = struct.unpack_from("<I", file.read_bytes(), nodes[0])[0]
    patch(file, nodes[1], struct.pack("<I", {"root": root, "sibling": sibling, "nowhere": 2**31}[target]))
    good, (error,) = surviving(file)
    assert "damaged" in error
    assert good == [sample for sample in whole if sample in good]
    assert (good[0], good[-1], 85 < len(good) < 100) == (whole[0], whole[-1], True)


def test_records_are_never_lost_silently(file):
    root, nodes = children(file)
    patch(file, root * PAGE + 12, struct.pack("<H", 16 + 2 * (len(nodes) - 1)))
    with pytest.raises(hr.FormatError, match="should have 100 records"):
        samples(file)


def test_a_file_that_is_cut_short_is_an_error(file):
    for size in range(file.stat().st_size - 1, 0, -3001):
        os.truncate(file, size)
        with pytest.raises(hr.FormatError, match="cut short"):
            samples(file)


def test_a_false_length_allocates_nothing(tmp_path):
    file = write_lmdb(tmp_path, {b"first": datum(0, 9000), b"second": datum(1)}) / "data.mdb"
    node = file.read_bytes().index(b"first") - 8
    for length, cause in [(2**32 - 1, "the limit"), (2**29, "file ends")]:
        patch(file, node, struct.pack("<I", length))
        with pytest.raises(hr.FormatError, match=f"record 0 .*{cause}"):
            Datums(file)[0]
        assert Datums(file)[1]["label"] == 1


def test_a_commit_while_reading_is_noticed(tmp_path, file):
    source = Datums(file)
    assert source[0]["label"] == 0
    write_lmdb(tmp_path, {b"00000000": datum(7)})
    with pytest.raises(hr.FormatError, match="has changed since"):
        source[0]
    assert Datums(file)[0]["label"] == 7
