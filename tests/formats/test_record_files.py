"""FixedLength, CIFAR, MNIST, text and tar files."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import os
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import transforms as T
from headrace.formats import Cifar10, Cifar100, FixedLength, Mnist, Tar, TextLines

FIXED = Path(__file__).parents[1] / "data/conformance/fixed"
WILD = Path(os.environ.get("HEADRACE_WILD", "/nowhere")) / "tar"
zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
COMPRESSORS = [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress]


def saved(path, data):
    path.write_bytes(data)
    return path


def skipping(source):
    with hr.Pipeline(source).open(workers=0, on_error="skip") as run:
        return list(run), [str(error) for error in run.errors]


@pytest.mark.parametrize("compress", COMPRESSORS)
@pytest.mark.parametrize("case", sorted(FIXED.iterdir()), ids=lambda case: case.name)
def test_fixed_length_records_are_tensorflows(case, compress, tmp_path):
    sizes = {
        name: size for name, size in json.loads((case / "case.json").read_text()).items() if "_bytes" in name
    }
    source = FixedLength(saved(tmp_path / "data", compress((case / "data.bin").read_bytes())), **sizes)
    expected = np.load(case / "expected.npz")["records"]
    np.testing.assert_array_equal(np.stack(list(source)), expected, strict=True)
    (batch,) = hr.Pipeline(source).batch(len(expected))
    np.testing.assert_array_equal(batch, expected, strict=True)


@pytest.mark.parametrize(("kind", "labels"), [(Cifar10, ["label"]), (Cifar100, ["coarse_label", "label"])])
def test_cifar_is_labels_and_then_planes(kind, labels):
    case = FIXED / kind.__name__.lower()
    records, source = np.load(case / "expected.npz")["records"], kind([case / "data.bin"] * 2)
    planes = np.tile(records[:, len(labels) :].reshape(-1, 3, 32, 32), (2, 1, 1, 1))
    (batch,) = hr.Pipeline(source).shuffle().map(T.ChannelsFirst()).batch(1000)
    np.testing.assert_array_equal(batch["image"], planes[batch.ids], strict=True)
    for column, name in enumerate(labels):
        assert batch[name].tolist() == records[batch.ids % len(records), column].tolist()
    assert source[-1]["image"].shape == (32, 32, 3) and type(source[-1]["label"]) is int


def test_a_file_that_is_not_whole_records_is_named(tmp_path):
    saved(tmp_path / "data_batch_1.bin", bytes(3073 * 2))
    saved(tmp_path / "readme.html", b"<html>")
    with pytest.raises(hr.FormatError, match=r"readme\.html: its 6 bytes .* 3073.*binary version.*glob"):
        len(Cifar10(tmp_path))
    with pytest.raises(hr.FormatError, match="header of 4 and a footer of 4"):
        len(FixedLength(tmp_path / "readme.html", 2, 4, 4))
    with pytest.raises(hr.FormatError, match="gzip data is cut short"):
        len(FixedLength(saved(tmp_path / "cut", gzip.compress(bytes(100))[:-3]), 1))
    for sizes in [(0,), (1.5,), (4, -1), (4, 0, True)]:
        with pytest.raises(ValueError, match="must be a whole number"):
            FixedLength(tmp_path, *sizes)


def test_a_label_that_cifar_does_not_have_is_a_bad_sample(tmp_path):
    path = saved(tmp_path / "batch", bytes(3073) + b"\x0a" + bytes(3072))
    samples, (error,) = skipping(Cifar10(path))
    assert len(samples) == 1 and f"{path}: record 1 at byte 3073" in error and "label is 10" in error


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_mnist(tmp_path, compress, pool):
    images, labels = np.random.default_rng(0).integers(0, 256, (300, 5, 7)), np.arange(300) % 10
    source = Mnist(saved(tmp_path / "x", compress(idx(images))), saved(tmp_path / "y", compress(idx(labels))))
    with hr.Pipeline(source).shuffle().map(lambda sample: sample).batch(300).open(workers=pool) as run:
        (batch,) = run
    np.testing.assert_array_equal(batch["image"], images[batch.ids, ..., None].astype("u1"), strict=True)
    assert batch["label"].tolist() == labels[batch.ids].tolist() and sorted(batch.ids) == list(range(300))


def test_mnist_files_that_do_not_belong_together(tmp_path):
    images, labels = saved(tmp_path / "x", idx(np.zeros((3, 2, 2)))), saved(tmp_path / "y", idx(np.zeros(4)))
    with pytest.raises(hr.FormatError, match=r"has 3 images, but .* 4 labels"):
        len(Mnist(images, labels))
    with pytest.raises(hr.FormatError, match="The images come first"):
        len(Mnist(labels, images))
    with pytest.raises(hr.FormatError, match=r"\(3, 2, 2\).*has fewer"):
        len(Mnist(saved(images, images.read_bytes()[:-1]), labels))


@settings(max_examples=60)
@given(st.text("ab é\r\n\x0b\u2028", max_size=30), st.booleans(), st.sampled_from(COMPRESSORS[:2]))
def test_lines_are_those_that_open_gives(tmp_path, text, bom, compress):
    path = saved(tmp_path / "text", compress(text.encode("utf-8-sig" if bom else "utf-8")))
    assert list(TextLines(path)) == [line.rstrip("\n") for line in io.StringIO(text, newline=None)]


@pytest.mark.parametrize("shift", [-2, -1, 0, 1])
def test_a_line_may_end_anywhere_in_a_large_file(tmp_path, shift):
    lines = ["x" * (2**20 + shift), "y" * (2**21 + 5), "", "z"]
    assert list(TextLines(saved(tmp_path / "text", "\r\n".join(lines).encode()))) == lines


def test_a_line_that_is_not_utf8_or_not_whole_is_named(tmp_path):
    lines, (error,) = skipping(TextLines(saved(tmp_path / "latin", b"one\ncaf\xe9\nthree\n")))
    assert lines == ["one", "three"] and "latin: line 2 at byte 4" in error and "UTF-8" in error
    written = [os.urandom(30).hex() for _ in range(99)]
    lines, (error,) = skipping(
        TextLines(saved(tmp_path / "cut", gzip.compress("\n".join(written).encode())[:999]))
    )
    assert lines and lines == written[: len(lines)] and "cut short" in error


@pytest.mark.slow
def test_inflation_has_a_limit(tmp_path):
    bomb = saved(tmp_path / "bomb", gzip.compress(bytes(2**25)) * 200)  # 6 GiB, in under 8 MiB.
    with pytest.raises(hr.FormatError, match="bomb inflates past the limit of 2 GiB"):
        len(FixedLength(bomb, 1024))


def archive(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=format) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                member.size = len(data)
            else:
                member.type, member.linkname = (tarfile.LNKTYPE, data) if data else (tarfile.DIRTYPE, "")
            tar.addfile(member, io.BytesIO(data) if member.size else None)
    return buffer.getvalue()


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.dictionaries(
        st.tuples(
            st.sampled_from(["", "./", "v1.2/", "d" * 120 + "/"]), st.text("ab é=\n", min_size=1, max_size=9)
        ),
        st.dictionaries(st.sampled_from(["jpg", "cls", "seg.png"]), st.binary(max_size=600), min_size=1),
        max_size=4,
    ),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from(COMPRESSORS),
)
def test_tar_gives_back_what_tarfile_stored(tmp_path, samples, format, compress):
    members = [
        (f"{''.join(key)}.{name}", data) for key, fields in samples.items() for name, data in fields.items()
    ]
    source = Tar(saved(tmp_path / "shard", compress(archive(members, format))))
    assert list(source) == [{"__key__": "".join(key), **fields} for key, fields in samples.items()]


def test_tar_as_people_make_it(tmp_path):
    first = [("d", None), ("d/._1.JPG", b"mac"), ("d/1.JPG", b"a"), ("d/._1.cls", b"mac"), ("d/1.cls", b"0")]
    second = [("README", b"text"), ("d/2.jpg", b"b"), ("d/2.cls", b"1")]
    (batch,) = hr.Pipeline(Tar(saved(tmp_path / "joined", archive(first) + archive(second)))).batch(9)
    assert batch == {"__key__": ["d/1", "d/2"], "jpg": [b"a", b"b"], "cls": [b"0", b"1"]}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("2.jpg", "0.jpg")], "'2.jpg' is a link"),
        ([("2.jpg", b"x"), ("2.JPG", b"y")], "'2.jpg' is there twice"),
        ([("0.cls", b"x")], "members of '0' are not next to each other"),
    ],
)
def test_a_tar_sample_that_would_be_wrong_is_bad(tmp_path, members, message):
    data = archive([("0.jpg", b"a"), ("1.jpg", b"b"), *members, ("3.jpg", b"c")])
    samples, (error,) = skipping(Tar(saved(tmp_path / "shard", data)))
    assert [sample["__key__"] for sample in samples] == ["0", "1", "3"] and message in error


@pytest.mark.slow
def test_a_damaged_tar_never_gives_part_of_a_sample(tmp_path):
    data = archive([(f"{'n' * 101}{key}.{name}", b"x" * 700) for key in range(3) for name in "ab"])
    expected, end = list(Tar(saved(tmp_path / "shard", data))), len(data.rstrip(b"\0"))
    cuts = [data[:size] for size in range(128, end, 128)]
    flips = [data[:at] + b"\xff" + data[at + 1 :] for at in range(1024 + 124, end, 2560)]
    for damaged in cuts + flips:
        samples = []
        with pytest.raises(hr.FormatError, match=r"shard: record \d at byte"):
            samples.extend(Tar(saved(tmp_path / "shard", damaged)))
        assert samples == expected[: len(samples)]


@pytest.mark.skipif(not WILD.is_dir(), reason="HEADRACE_WILD is not set")
@pytest.mark.parametrize(
    ("name", "count"), [("webdataset__sample.tgz", 90), ("webdataset__compressed.tar", 3)]
)
def test_wild_tars(name, count):
    samples = list(Tar(WILD / name))
    with tarfile.open(WILD / name) as tar:
        expected = {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
    found = {
        f"{each['__key__']}.{field}": each[field] for each in samples for field in each.keys() - {"__key__"}
    }
    assert len(samples) == count and found == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it needs GNU tar")
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_member_with_many_holes_costs_only_its_sample(tmp_path, format):
    with open(tmp_path / "2.bin", "wb") as file:
        for island in range(40):
            file.seek(island << 16)
            file.write(b"x")
    names = [saved(tmp_path / "1.txt", b"a").name, "2.bin", saved(tmp_path / "3.txt", b"c").name]
    subprocess.run(["tar", "-H", format, "-Scf", "shard", *names], cwd=tmp_path, check=True)
    samples, (error,) = skipping(Tar(tmp_path / "shard"))
    assert [sample["txt"] for sample in samples] == [b"a", b"c"] and "'2.bin' is a sparse file" in error


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        (TextLines, b"aaa\nbbb\n", b"x\nyyyyyy\n"),
        (Tar, archive([("1.a", b"x")]), archive([("1.a", b"x" * 600)])),
        (Tar, archive([("1.a", b"x" * 600)]), archive([("1.a", b""), ("2.b", b"x")])),
        (Tar, archive([("1.a", b"x")]), archive([])),
    ],
    ids=["lines", "longer member", "two samples", "no member"],
)
def test_a_file_that_is_rewritten_under_a_source_is_named(tmp_path, kind, before, after):
    source = kind(saved(tmp_path / "data", before))
    len(source)
    saved(tmp_path / "data", after)
    with pytest.raises(hr.FormatError, match=r"data: .* has changed .* new source"):
        source[0]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_no_line_of_utf16_passes_for_text(tmp_path, encoding):
    files = [saved(tmp_path / "wide", "\ufeffa\nb\n".encode(encoding)), saved(tmp_path / "plain", b"c\n")]
    lines, (error,) = skipping(TextLines(files))
    assert lines == ["c"] and "wide: line 1" in error and "UTF-16" in error


def test_a_pipe_is_neither_waited_for_nor_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.txt")
    saved(tmp_path / "text.txt", b"a\n")
    assert list(TextLines(tmp_path / "*.txt")) == list(TextLines(tmp_path)) == ["a"]
    with pytest.raises(hr.FormatError, match=r"pipe\.txt is a pipe"):
        len(TextLines(pipe))
    with pytest.raises(ValueError, match=r"pipe\.txt is a pipe"):
        hr.formats.TFRecordWriter(pipe)


@pytest.mark.slow
@pytest.mark.parametrize("on", ["thread", "process"])
def test_kept_batches_of_a_cold_file_outlast_the_reuse_of_its_buffers(tmp_path, pool, on):
    records = np.random.default_rng(0).integers(0, 256, (400, 30_000), np.uint8)
    with open(tmp_path / "data", "wb") as file:
        records.tofile(file)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    pipe = hr.Pipeline(FixedLength(tmp_path / "data", 30_000), on=on).shuffle().batch(50).repeat(20)
    with pipe.open(workers=pool) as run:
        kept = [(batch[1:], run.ids[1:]) for number, batch in enumerate(run) if number % 7 == 0]
    assert len(kept) == 23 and all((batch == records[ids]).all() for batch, ids in kept)


@pytest.mark.parametrize("before_step", [0, 1, 5, 11, 14, 20, 27])
def test_a_gzip_header_may_lie_anywhere(tmp_path, before_step):
    plain = gzip.compress(b"b\nc\n")
    named_and_commented = plain[:3] + b"\x18" + plain[4:10] + b"name.txt\0comment\0" + plain[10:]
    first = gzip.compress(b"a\n").ljust((128 << 10) - before_step, b"\0")
    assert list(TextLines(saved(tmp_path / "a.gz", first + named_and_commented))) == ["a", "b", "c"]


def test_zstd_frames_may_be_joined_and_have_long_windows(tmp_path):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    skippable = struct.pack("<II", 0x184D2A50, 3) + b"abc"
    data = packer.compress(b"a\n") + packer.flush() + skippable + zstd.compress(b"b\n")
    assert list(TextLines(saved(tmp_path / "a.zst", data))) == ["a", "b"]
    lines, (error,) = skipping(TextLines(saved(tmp_path / "cut.zst", data[:-2])))
    assert lines == ["a"] and "cut short" in error
