"""JSON Lines give what `json.loads` gives for each line."""

import bz2
import gzip
import json
import lzma
import pickle
import re
from functools import partial

import numpy as np
import pytest
from command import put
from faulty_server import Server
from hypothesis import given, settings
from hypothesis import strategies as st
from running import collect

import headrace as hr
from headrace import formats

try:
    from compression import zstd
except ImportError:
    from backports import zstd

ROWS = [{"id": at, "text": f"caf\xe9 \u2028\u010a\U0001f600 {at}\n", "tags": [at, {}]} for at in range(4)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TEXT = "\n".join(LINES) + "\n"

texts = st.text(st.characters() | st.characters(categories=["Cs"]) | st.sampled_from('"\\[{\r\n'))
numbers = st.integers() | st.integers(-(10**40), 10**40) | st.floats()
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def numbered(ids):
    return "".join(f'{{"id": {id}}}\n' for id in ids).encode()


def skipping(source):
    with hr.Pipeline(source).open(workers=0, on_error="skip", max_errors=None) as run:
        return list(run), [str(error) for error in run.errors]


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(values, max_size=5), st.booleans(), st.sampled_from(["\n", "\r\n", "\r", "\n \n"]))
def test_values_equal_those_of_json(tmp_path_factory, rows, escaped, ending):
    lines = [json.dumps(row, ensure_ascii=escaped).encode("utf-8", "surrogatepass") for row in rows]
    path = put(tmp_path_factory.mktemp("values") / "a", ending.encode().join(lines))
    # A `repr` tells 1 from 1.0 and 0.0 from -0.0, and makes NaN equal to itself.
    assert repr(list(formats.JsonLines(path))) == repr(list(map(json.loads, lines)))


def test_odd_spellings_are_taken_or_refused_as_by_json(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        *("-0", "-0.0", "1E5", "1e400", "-1e-400", "NaN", "-Infinity", "nan", "01", "1.", ".5", "+1", "[1,]"),
        *(str(sign * 2**bits + step) for sign in (1, -1) for bits in (63, 64, 200) for step in (-1, 0, 1)),
        *(str(sign * int(top * 10**17)) for sign in (1, -1) for top in rng.uniform(80, 1100, 200)),
        *(f"{rng.integers(10**17)}{rng.integers(10**9)}.5e{rng.integers(-345, 290)}" for _ in range(300)),
        *('{"a":1,"b":2,"a":3}', r'"\ud83d"', r'"\ude00\ud83d"', r'"\ud83dx"', r'"\u0000\/"', r'"\x41"'),
        *('"a\tb"', "{'a': 1}", "{} {}", "// note", "9" * 4300, "9" * 4301, "0." + "3" * 900),
    ]
    expected = []
    for line in lines:
        try:
            expected.append(json.loads(line))
        except ValueError:
            continue
    found, errors = skipping(formats.JsonLines(put(tmp_path / "a", "\n".join(lines).encode())))
    assert list(map(repr, found)) == list(map(repr, expected))
    assert len(errors) == len(lines) - len(expected) == 12


SAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "bom and blank": ("\r\n" + TEXT).encode("utf-8-sig"),
    "crlf": TEXT.replace("}\n", "}\r\n").encode(),
    "crcrlf": TEXT.replace("}\n", "}\r\r\n").encode(),
    "no last ending": TEXT[:-1].encode(),
    "padded": ("\n\t \n" + TEXT.replace("}\n", "} \t\n\n  ") + "\f\n ").encode(),
    "joined with boms": b"".join(part.encode("utf-8-sig") for part in [*(f"{it}\n" for it in LINES), ""]),
    "ctrl-z": (TEXT + "\x1a").encode(),
    "sequence": "".join(f"\x1e{line}\n" for line in LINES).encode(),
    "powershell": TEXT.replace("}\n", "}\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff\n" + TEXT).encode("utf-16-be"),
    "utf-16 with no bom": TEXT[:-1].encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip members": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "zstd frames": b"".join(zstd.compress(f"{line}\n".encode()) for line in LINES),
    "bzip2": bz2.compress(TEXT.encode("utf-8-sig")),
    "xz": lzma.compress(TEXT.encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED)
def test_other_ways_to_save_a_file(tmp_path, way):
    path = put(tmp_path / "a", SAVED[way])
    assert list(formats.JsonLines(path)) == ROWS
    assert sorted(collect(hr.Pipeline(formats.JsonLines(path)).shuffle()), key=lambda it: it["id"]) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_and_blanks_cross_the_scans_windows(tmp_path, encoding):
    for shift in range(4):
        size = (1 << 20) // (1 if encoding == "utf-8" else 2) - 5 + shift
        text = f'"{"a" * size}"\r\n{" " * 2 * size}\r\n{" " * size}1\r\nbad\r\n'
        found, (error,) = skipping(formats.JsonLines(put(tmp_path / f"{shift}", text.encode(encoding))))
        assert found == ["a" * size, 1] and "line 4 " in error


def test_a_bad_line_is_named_by_its_file_and_line(tmp_path):
    put(tmp_path / "0.jsonl", numbered([0]))
    put(tmp_path / "1.jsonl", b'\n{"id": 1}\n\n{"id": \n"caf\xe9"\n\0\0\0\n{"id": 2}\n{"id')
    for _ in range(2):  # The second source has the saved index.
        found, errors = skipping(formats.JsonLines(tmp_path))
        assert found == [{"id": id} for id in range(3)]
        assert [re.search(r"1\.jsonl: line (\d)", error)[1] for error in errors] == list("4568")
        assert "not JSON: Expecting value at column 7" in errors[0] and "not UTF-8" in errors[1]
    with pytest.raises(hr.SampleError, match=r"1\.jsonl: line 4 at byte 12"):
        collect(hr.Pipeline(formats.JsonLines(tmp_path)).batch(2), workers=2)


def test_a_compressed_file_that_is_cut_short_is_named(tmp_path):
    found, (error,) = skipping(
        formats.JsonLines(put(tmp_path / "a", gzip.compress(numbered(range(9999)))[:-99]))
    )
    assert found == [{"id": id} for id in range(len(found))] and len(found) > 9000
    assert f"line {len(found) + 1} " in error and "cut short" in error


@pytest.mark.parametrize("text", [json.dumps(ROWS, indent=1), json.dumps(ROWS[0], indent=2) * 2])
def test_indented_json_is_refused_whole(tmp_path, text):
    with pytest.raises(hr.FormatError, match=r"over many lines.*jq -c"):
        skipping(formats.JsonLines(put(tmp_path / "a.json", text.encode())))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_line_past_the_depth_is_refused(tmp_path, encoding, pool):
    good = ["[" * 256 + "]" * 256, json.dumps(['\\"', "[{" * 999]), json.dumps([[1]] * 999)]
    bad = ["[" * 257 + "]" * 257, '{"a":' * 10**6, '["\\\\",' + "[" * 300 + "]" * 301]
    source = formats.JsonLines(put(tmp_path / "a", "\n".join(good + bad).encode(encoding)))
    found, errors = skipping(source)
    assert found == list(map(json.loads, good))
    assert len(errors) == 3 and all("more than 256 deep" in error for error in errors)
    assert collect(hr.Pipeline(source).take(3).map(list), pool) == found


def test_a_line_past_the_size_is_refused_and_later_lines_are_read(tmp_path):
    with open(path := tmp_path / "a", "wb") as file:
        file.write(b'{"id": 0}\n"')
        file.seek(65 << 20)
        file.write(b'"\n{"id": 1}\n')
    found, (error,) = skipping(formats.JsonLines(path))
    assert found == [{"id": 0}, {"id": 1}] and "line 2 " in error and "limit of 64 MiB" in error


def test_fields_are_chosen_and_must_be_there(tmp_path):
    path = put(tmp_path / "a", TEXT.encode() + b'{"id": 9}\n[1]\n"text"\n')
    found, errors = skipping(formats.JsonLines(path, ["tags", "id"]))
    assert found == [{"tags": row["tags"], "id": row["id"]} for row in ROWS] and list(found[0]) == [
        "tags",
        "id",
    ]
    assert "no field 'tags'. It has id" in errors[0] and "is a list" in errors[1] and "is a str" in errors[2]
    assert formats.JsonLines(path, "id")[4] == {"id": 9}
    for options in ({"fields": []}, {"fields": [1]}, {"lanes": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            formats.JsonLines(path, **options)


def test_a_folder_gives_its_data_and_not_its_paperwork(tmp_path):
    for name in ("README.md", "_SUCCESS", "dataset_info.json"):
        put(tmp_path / name, b"{}")
    for name, data in (
        ("a.json", numbered([0])),
        ("b.jsonl", b""),
        ("c.jsonl", b"\n"),
        ("d.txt", numbered([1])),
    ):
        put(tmp_path / name, data)
    assert list(formats.JsonLines(tmp_path)) == [{"id": 0}, {"id": 1}]


def test_batches_are_made_on_threads_and_in_any_worker(tmp_path, pool):
    source = pickle.loads(pickle.dumps(formats.JsonLines(put(tmp_path / "a", TEXT.encode()))))
    pipe = hr.Pipeline(source).shuffle().batch(4)
    assert "thread" in pipe.explain(workers=2) and "process" not in pipe.explain(workers=2)
    ((batch,), (other,)) = (
        collect(pipe, 2),
        collect(hr.Pipeline(source, on="process").shuffle().batch(4), pool),
    )
    assert batch["id"].dtype == np.int64 and batch["id"].tolist() == other["id"].tolist()
    assert batch["text"] == other["text"] == [ROWS[id]["text"] for id in batch["id"]]


def test_lists_of_tokens_are_packed(tmp_path):
    path = put(tmp_path / "a", b'{"input_ids": [1, 2, 3]}\n{"input_ids": [4]}\n')
    (row,) = collect(hr.Pipeline(formats.JsonLines(path)).pack(4))
    assert row["input_ids"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("stored", [bytes, gzip.compress])
@pytest.mark.parametrize("seed", range(3))
def test_ranks_share_an_epoch_and_resume_at_another_world_size(tmp_path, stored, seed):
    rng = np.random.default_rng(seed)
    bounds = np.append(0, rng.integers(0, 9, [5, 40, 70][seed]).cumsum())
    for at in range(len(bounds) - 1):
        put(tmp_path / f"{at:02}", stored(numbered(range(*bounds[at : at + 2]))))
    pipe, seen = hr.Pipeline(formats.JsonLines(tmp_path), seed=seed).shuffle(), []
    for rank in range(3):
        with pipe.shard(rank, 3, last="keep").open(workers=0) as run:
            seen += [next(run)["id"] for _ in range(2)]
            state = run.state_dict()
    for rank in range(2):
        seen += [row["id"] for row in collect(pipe.shard(rank, 2, last="keep"), state=state)]
    assert sorted(seen) == list(range(bounds[-1])) != seen
    with pytest.raises(ValueError, match="state"):
        collect(
            hr.Pipeline(formats.JsonLines(tmp_path, lanes=3), seed=seed).shuffle().shard(0, 2, last="keep"),
            state=state,
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "order"),
    [
        (bytes, hr.Pipeline.shuffle),
        (partial(gzip.compress, compresslevel=0), hr.Pipeline.shuffle),
        (partial(gzip.compress, compresslevel=0), lambda pipe: pipe),
    ],
    ids=["plain", "gzip", "gzip in order"],
)
def test_each_of_eight_ranks_fetches_its_share(tmp_path, stored, order):
    rng = np.random.default_rng(0)
    rows = [{"id": id, "text": rng.bytes(16000).hex()} for id in range(64 * 8)]
    for at in range(64):
        put(tmp_path / f"{at:02}", stored("\n".join(map(json.dumps, rows[8 * at : 8 * at + 8])).encode()))
    server = Server(tmp_path)
    try:
        assert len(formats.JsonLines(f"{server.url}/{{00..63}}")) == len(
            rows
        )  # Another rank saves the index.
        server.asked.clear()
        found = collect(order(hr.Pipeline(formats.JsonLines(f"{server.url}/{{00..63}}"))).shard(3, 8), 2)
        assert len(found) == 64 and found == [rows[row["id"]] for row in found]
        assert server.sent() < 1.5 / 8 * sum(path.stat().st_size for path in tmp_path.iterdir())
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    "source", [formats.JsonLines, formats.TextLines, lambda path: formats.Tokens(path, "uint8", length=2)]
)
@pytest.mark.parametrize(
    ("name", "codec", "said"),
    [
        ("a.jsonl.lz4", "lz4", "LZ4"),
        ("part-0", "lz4", "LZ4"),
        ("a.br", "brotli", "Brotli"),
        ("a.snappy", "snappy", "Snappy"),
    ],
)
def test_a_compression_that_is_not_read_is_named(source, name, codec, said, tmp_path):
    packed = pytest.importorskip("pyarrow").compress(TEXT.encode() * 9, codec, asbytes=True)
    with pytest.raises(hr.FormatError, match=f"{name} is compressed with {said}, which cannot be read"):
        collect(hr.Pipeline(source(put(tmp_path / name, packed))), on_error="skip")
    assert list(formats.JsonLines(put(tmp_path / f"plain-{name}", TEXT.encode()))) == ROWS


def test_compressed_files_in_order_resume_at_another_world_size(tmp_path):
    for at in range(40):
        put(tmp_path / f"{at:02}", gzip.compress(numbered(range(3 * at, 3 * at + 3))))
    pipe, seen = hr.Pipeline(formats.JsonLines(tmp_path)), []
    for rank in range(3):
        with pipe.shard(rank, 3).open(workers=0) as run:
            seen += [next(run)["id"] for _ in range(7)]
            state = run.state_dict()
    seen += [row["id"] for row in collect(pipe.shard(0, 1), state=state)]
    assert sorted(seen) == [row["id"] for row in collect(pipe)] == list(range(120))
