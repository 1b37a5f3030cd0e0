"""TFRecord's framing, checksums, compression and writer."""

import base64
import gzip
import json
import os
import re
import resource
import struct
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.formats import TFRecord, TFRecordWriter, parse_example

CASES = sorted((Path(__file__).parents[1] / "data/conformance/tfrecord").iterdir())
RECORDS = [b"first", b"", b"a longer third record", b"last"]


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(*records):
    return b"".join(header(len(record)) + record + checksum(record) for record in records)


def write(path, records, compression=None):
    with TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


def until_error(source):
    records = []
    try:
        records.extend(source)
    except hr.FormatError as error:
        return records, str(error)
    return records, None


def skipping(path):
    with hr.Pipeline(TFRecord(path)).open(workers=0, on_error="skip") as run:
        return list(run), run.errors


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_records_are_those_that_tensorflow_reads(case):
    about, expected = (json.loads((case / name).read_text()) for name in ("case.json", "expected.json"))
    records, error = until_error(TFRecord(case / "data*.tfrecord"))
    assert len(records) == len(expected)
    # TensorFlow takes a cut in a header for the end of the file.
    assert (error is not None) == (about.get("error", False) or case.name == "damaged_truncated_header")
    if about["kind"] == "raw":
        assert records == list(map(base64.b64decode, expected))
    if about["kind"] == "example":
        assert [parse_example(record).keys() for record in records] == [each.keys() for each in expected]


@settings(max_examples=40)
@given(st.lists(st.binary(max_size=70), max_size=8), st.sampled_from([None, "gzip", "ZLIB"]))
def test_what_is_written_is_the_format_and_reads_back(tmp_path, records, compression):
    data = write(tmp_path / "data", records, compression).read_bytes()
    assert (zlib.decompress(data, 47) if compression else data) == framed(*records)
    assert list(TFRecord(tmp_path / "data")) == records


@pytest.mark.parametrize("length", [0x9C78, 0x088B1F])
def test_a_length_that_looks_like_a_magic_number_is_a_length(tmp_path, length):
    assert list(TFRecord(write(tmp_path / "data", [bytes(length)]))) == [bytes(length)]


@pytest.mark.slow
def test_a_cut_at_any_byte_gives_the_whole_records_and_names_the_place(tmp_path):
    data, path = framed(*RECORDS), tmp_path / "cut"
    starts = [len(framed(*RECORDS[:count])) for count in range(len(RECORDS) + 1)]
    for size in range(len(data)):
        path.write_bytes(data[:size])
        whole = sum(end <= size for end in starts[1:])
        records, error = until_error(TFRecord(path))
        assert records == RECORDS[:whole]
        if size in starts:
            assert error is None
        else:
            assert error.startswith(f"{path}: record {whole} at byte {starts[whole]}: the file ends")


@pytest.mark.slow
@pytest.mark.parametrize("mask", [0x01, 0x80, 0xFF])
def test_a_flip_of_any_byte_costs_its_record_and_no_other(tmp_path, mask):
    data, path = framed(*RECORDS), tmp_path / "flipped"
    starts = [len(framed(*RECORDS[:count])) for count in range(len(RECORDS))]
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])
        bad = sum(start <= at for start in starts) - 1
        key = f"{path}: record {bad} at byte {starts[bad]}"
        records, error = until_error(TFRecord(path))
        assert records == RECORDS[:bad]
        assert error.startswith(key) and "checksum" in error
        if mask == 0xFF:
            records, errors = skipping(path)
            assert records == RECORDS[:bad] + RECORDS[bad + 1 :]
            assert [error.key for error in errors] == [key]


@pytest.mark.slow
@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_damage_to_compressed_data_is_never_silent_and_never_gives_a_false_record(tmp_path, compress):
    data, path = compress(framed(*RECORDS)), tmp_path / "packed"
    for at in range(1, len(data)):
        path.write_bytes(data[:at])
        records, error = until_error(TFRecord(path))
        assert records == RECORDS[: len(records)] and str(path) in error
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        records, error = until_error(TFRecord(path))
        assert records == RECORDS[: len(records)]
        assert records == RECORDS or str(path) in error  # A gzip header's date may be anything.


def test_a_cut_gzip_file_is_one_bad_sample_and_the_next_file_is_read(tmp_path):
    records = [os.urandom(50) for _ in range(100)]
    (tmp_path / "a").write_bytes(gzip.compress(framed(*records))[:3000])
    write(tmp_path / "b", RECORDS)
    delivered, (error,) = skipping(tmp_path)
    assert len(delivered) > 40 and delivered == records[: len(delivered) - 4] + RECORDS
    assert "gzip data is cut short" in str(error)


def test_records_inside_a_damaged_record_are_not_taken_for_the_files_own(tmp_path):
    data = bytearray(framed(b"before", framed(b"inner", b"ones"), b"after"))
    data[len(framed(b"before"))] ^= 1
    (tmp_path / "nested").write_bytes(data)
    assert skipping(tmp_path / "nested")[0] == [b"before", b"after"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [10**9, 2**40, 2**63, 2**64 - 1])
def test_a_false_length_allocates_nothing_large(tmp_path, length, compress):
    (tmp_path / "liar").write_bytes(compress(framed(b"good") + header(length) + b"short"))
    list(TFRecord(write(tmp_path / "warm", RECORDS, "gzip")))
    tracemalloc.start()
    records, error = until_error(TFRecord(tmp_path / "liar"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert records == [b"good"] and "record 1 at byte 20" in error
    assert peak < 10_000_000


def test_another_kind_of_file_is_called_that(tmp_path):
    (tmp_path / "dataset_info.json").write_text('{"name": "not records at all"}')
    with pytest.raises(hr.SampleError, match=r"dataset_info\.json.*not a TFRecord file.*glob"):
        list(hr.Pipeline(TFRecord(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_record_of_100_mb(tmp_path, compression):
    records = [b"small", bytes(range(256)) * 400_000, b"again"]
    assert list(hr.Pipeline(TFRecord(write(tmp_path / "large", records, compression)))) == records
    (tmp_path / "large").unlink()


def test_offsets_past_4_gib(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        for _ in range(5):
            file.write(header(10**9))
            file.seek(10**9 + 4, os.SEEK_CUR)
        file.write(framed(*RECORDS))
    source = TFRecord(tmp_path / "sparse")
    assert list(hr.Pipeline(source).skip(5)) == RECORDS
    assert source.key(5).endswith(f"at byte {5 * (10**9 + 16)}")


@pytest.mark.slow
def test_checksums_hold_on_a_processor_with_no_instruction_for_them(tmp_path):
    (tmp_path / "data").write_bytes(framed(*RECORDS))
    code = "import sys, headrace as hr; print(list(hr.formats.TFRecord(sys.argv[1])))"
    generic = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "data"], env=generic, text=True)
    assert output.strip() == repr(RECORDS)


@pytest.mark.slow
def test_a_killed_writer_leaves_the_old_file_and_nothing_that_a_source_sees(tmp_path):
    path = write(tmp_path / "data", RECORDS)
    code = (
        "import os, sys, headrace as hr\n"
        "writer = hr.formats.TFRecordWriter(sys.argv[1])\n"
        "writer.write(bytes(100_000))\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -9
    assert list(TFRecord(tmp_path)) == RECORDS


def test_a_writer_publishes_nothing_after_an_error_or_if_it_is_never_closed(tmp_path, caplog):
    with pytest.raises(ValueError, match="must be bytes, not str"):
        write(tmp_path / "failed", [b"good", "text"])
    with pytest.warns(ResourceWarning):
        TFRecordWriter(tmp_path / "dropped").write(b"lost")
    assert list(tmp_path.iterdir()) == []
    assert "dropped was not written" in caplog.text


def test_a_writer_refuses_what_it_cannot_do(tmp_path):
    with pytest.raises(ValueError, match="'gzip' or 'zlib'"):
        TFRecordWriter(tmp_path / "data", "snappy")
    with pytest.raises(IsADirectoryError, match=re.escape(str(tmp_path))):
        TFRecordWriter(tmp_path)
    writer = TFRecordWriter(tmp_path / "new" / "data")
    writer.close()
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")
    assert list(TFRecord(tmp_path)) == []


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_writer_whose_disk_was_full_publishes_nothing(tmp_path, compression):
    writer, limits = TFRecordWriter(tmp_path / "out", compression), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.write(b"first")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.write(os.urandom(1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(hr.Error, match="an earlier write failed"):
        writer.close()
    assert not os.listdir(tmp_path)


def test_threads_may_share_a_writer(tmp_path):
    records = [os.urandom(50_000) for _ in range(300)]
    with TFRecordWriter(tmp_path / "out", "gzip") as writer, ThreadPoolExecutor(4) as threads:
        list(threads.map(writer.write, records))
    assert sorted(TFRecord(tmp_path / "out")) == sorted(records)
