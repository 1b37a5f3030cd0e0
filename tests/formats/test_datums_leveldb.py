import mmap
import re
import shutil

import numpy as np
import pytest
from datum_cases import datum, decoded, numbered, open_leveldb, plain, samples, surviving, write_leveldb

import headrace as hr
from headrace.formats import Datums

PAGE = 32 << 10


def only(folder, pattern):
    (file,) = folder.glob(pattern)
    return file


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_history_reads_as_in_the_library(tmp_path, seed):
    rng, folder = np.random.default_rng(seed), tmp_path / "db"
    keys = [bytes(rng.choice([0, 1, 255], rng.integers(7)).tolist()) for _ in range(400)]
    options = {"compression": [None, "snappy"][seed % 2], "bloom_filter_bits": seed, "max_file_size": 1 << 20}
    for turn in range(5):
        with open_leveldb(folder, block_size=256 << seed, write_buffer_size=1 << 18, **options) as database:
            for _ in range(20):
                with database.write_batch() as writes:
                    for key in rng.integers(len(keys), size=rng.integers(30)):
                        value = datum(int(rng.integers(1000)), int(2 ** rng.uniform(0, 17)))
                        writes.put(keys[key], value) if rng.random() < 0.7 else writes.delete(keys[key])
            if turn == seed:
                database.compact_range(start=b"", stop=b"\1\1")
            expected = [decoded(value) for _, value in database]
        assert samples(folder) == expected
    with hr.Pipeline(Datums(folder)).sample(order := rng.permutation(len(expected))).open(workers=0) as run:
        assert list(map(plain, run)) == [expected[index] for index in order]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_log_record_may_end_anywhere_near_a_pages_end(tmp_path, batch):
    for size in range(PAGE - 76, PAGE - 40):
        records = {b"a": datum(0, size), b"b": datum(1), b"c": datum(2, 2 * PAGE)}
        folder = write_leveldb(tmp_path / str(size), records, tables=False, batch=batch)
        assert samples(folder) == list(map(decoded, records.values()))


def test_padding_and_leftovers_are_passed_over(tmp_path):
    write_leveldb(tmp_path, {b"gone": datum(9)}, tables=False)
    old_log = only(tmp_path, "*.log").read_bytes()
    with open_leveldb(tmp_path) as database:
        old_table = only(tmp_path, "*.ldb").read_bytes()
        database.delete(b"gone")
        database.compact_range(start=b"a", stop=b"z")
    expected = samples(write_leveldb(tmp_path, numbered(3), tables=False))
    for file in (only(tmp_path, "*.log"), only(tmp_path, "MANIFEST-*")):
        file.write_bytes(file.read_bytes().ljust(2 * PAGE, b"\0"))
    (tmp_path / "000001.log").write_bytes(old_log)
    (tmp_path / "000099.ldb").write_bytes(old_table)
    (tmp_path / "CURRENT").write_bytes((tmp_path / "CURRENT").read_bytes().replace(b"\n", b"\r\n"))
    assert samples(tmp_path) == expected == list(map(decoded, numbered(3).values()))


def test_the_fingerprint_outlives_the_librarys_visit(tmp_path):
    mark = Datums(write_leveldb(tmp_path, numbered(3))).fingerprint()
    open_leveldb(tmp_path).close()
    assert Datums(tmp_path).fingerprint() == mark


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.log", "*.ldb", "MANIFEST-*"])
def test_no_flipped_byte_gives_a_wrong_or_shorter_data_set(tmp_path, pattern):
    whole = samples(write_leveldb(tmp_path, numbered(3, 40), tables=pattern != "*.log", batch=2))
    file, refused = only(tmp_path, pattern), 0
    data = file.read_bytes()
    for offset in range(len(data)):
        file.write_bytes(flipped(data, offset))
        try:
            assert samples(tmp_path) == whole  # A table has bytes that nobody reads.
        except hr.FormatError as error:
            assert str(file) in str(error)
            refused += 1
    assert refused >= len(data) - (60 if pattern == "*.ldb" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.log", "*.ldb"])
def test_a_file_that_is_cut_short_is_an_error(tmp_path, pattern):
    file = only(write_leveldb(tmp_path, numbered(2), tables=pattern == "*.ldb"), pattern)
    data = file.read_bytes()
    for size in range(1, len(data)):
        file.write_bytes(data[:size])
        with pytest.raises(hr.FormatError, match=f"{file.name}: record .*cut short"):
            samples(tmp_path)


@pytest.mark.parametrize("damage", ["flip", "zeros"])
@pytest.mark.parametrize("pattern", ["*.log", "*.ldb"])
def test_skipping_gives_the_records_around_damage(tmp_path, pattern, damage):
    whole = samples(write_leveldb(tmp_path, numbered(400, 1000), tables=pattern == "*.ldb", batch=10))
    data = (file := only(tmp_path, pattern)).read_bytes()
    zeroed = data[: 2 * PAGE] + bytes(PAGE) + data[3 * PAGE :]
    file.write_bytes(flipped(data, 2 * PAGE + 100) if damage == "flip" else zeroed)
    good, errors = surviving(tmp_path)
    assert errors and all(re.search(rf"{file.name}: record \d+ in the block at byte \d+", e) for e in errors)
    assert good == [sample for sample in whole if sample in good]
    assert (390 if damage == "flip" else 320) <= len(good) < 400


@pytest.mark.parametrize("pattern", ["*.log", "*.ldb"])
def test_checksums_are_verified_after_indexing_too(tmp_path, pattern):
    source = Datums(write_leveldb(tmp_path, numbered(100, 1000), tables=pattern == "*.ldb"))
    with open(only(tmp_path, pattern), "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[100] ^= 0  # Only the first write to a mapped page changes the file's dates.
        assert len(source) == 100
        mapped[100] ^= 1
    with pytest.raises(hr.FormatError, match=r"record 0 .*checksum"):
        source[0]
    assert source[99]["label"] == 99


def test_missing_files_are_named(tmp_path, caplog):
    fresh = write_leveldb(tmp_path / "fresh", numbered(3), tables=False)
    opened = write_leveldb(tmp_path / "opened", numbered(3))
    for number, (folder, pattern) in enumerate([(fresh, "*.log"), (opened, "*.ldb"), (opened, "MANIFEST-*")]):
        (file := only(shutil.copytree(folder, tmp_path / str(number)), pattern)).unlink()
        with pytest.raises(hr.FormatError, match=f"{file.name}.* is missing"):
            len(Datums(file.parent))
    (log := only(opened, "*.log")).unlink()
    assert len(Datums(opened)) == 3
    assert f"{log.name} is missing" in caplog.text


def test_another_key_order_is_refused(tmp_path):
    open_leveldb(tmp_path, comparator=lambda a, b: (a < b) - (a > b), comparator_name=b"backwards").close()
    with pytest.raises(hr.FormatError, match="orders its keys by 'backwards'"):
        len(Datums(tmp_path))
