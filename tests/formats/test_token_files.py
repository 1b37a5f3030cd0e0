"""Flat files of tokens, as NumPy, llm.c and Megatron write them."""

import gzip
import io
from itertools import pairwise

import numpy as np
import pytest
from command import put
from documents import megatron
from faulty_server import Server
from hypothesis import given, settings
from hypothesis import strategies as st
from running import collect

import headrace as hr
from headrace import formats


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def shard(tokens):
    header = np.zeros(256, "<i4")
    header[:3] = {2: (20240520, 1, len(tokens)), 4: (20240801, 7, len(tokens))}[tokens.itemsize]
    return header.tobytes() + tokens.tobytes()


def lists(samples):
    return [sample["input_ids"].tolist() for sample in samples]


def closed(tokens, end):
    parts = np.split(tokens, np.flatnonzero(tokens == end) + 1)
    return [part.tolist() for part in parts if len(part)]


@pytest.mark.slow
@settings(max_examples=60)
@given(
    files=st.lists(st.lists(st.integers(0, 4), max_size=12), min_size=1, max_size=4),
    dtype=st.sampled_from(["u1", "<u2", ">u2", "<i4", "<u4", "<i8"]),
    form=st.sampled_from(["raw", "npy", "gzip", "shard"]),
    length=st.integers(1, 5),
)
def test_windows_and_documents_are_the_files_tokens(tmp_path_factory, files, dtype, form, length):
    folder = tmp_path_factory.mktemp("tokens")
    dtype = "<u2" if form == "shard" and dtype != "<u4" else dtype
    arrays = [np.array(tokens, dtype) for tokens in files]
    write = {"raw": bytes, "npy": npy, "gzip": lambda it: gzip.compress(npy(it)), "shard": shard}[form]
    for at, array in enumerate(arrays):
        put(folder / f"{at}.bin", write(array))
    given = dtype if form == "raw" else None
    windows = [
        it[at : at + length].tolist() for it in arrays for at in range(0, len(it) - length + 1, length)
    ]
    documents = [document for array in arrays for document in closed(array, 0)]
    for options, expected in ({"length": length}, windows), ({"end": 0}, documents):
        source = formats.Tokens(folder, given, **options)
        assert lists(source) == expected
        assert source.list_lengths("input_ids").tolist() == list(map(len, expected))
        assert sorted(lists(collect(hr.Pipeline(source).shuffle()))) == sorted(expected)
        assert {sample["input_ids"].dtype for sample in source} <= {np.dtype(dtype).newbyteorder("=")}


@pytest.mark.parametrize(("dtype", "modes"), [("uint16", False), ("int32", True), ("uint8", False)])
def test_megatrons_documents_join_their_sequences(tmp_path, dtype, modes):
    path = megatron(tmp_path / "a_text_document", [[[1, 2], [3]], [], [[]], [[4, 0, 5]]], dtype, modes)
    megatron(tmp_path / "b_text_document", [[[6]]], dtype)
    for name in ("tokenizer.model", "meta.pkl", "README.md", "vocab"):
        put(tmp_path / name, b"1234")
    expected = [[1, 2, 3], [], [], [4, 0, 5], [6]]
    source = formats.Tokens(tmp_path)
    assert lists(source) == expected and source[0]["input_ids"].dtype == dtype
    assert lists(formats.Tokens(f"{tmp_path}/*.idx")) == expected
    assert lists(formats.Tokens([path, path.with_suffix(".idx")], dtype)) == expected[:4]
    assert lists(formats.Tokens(path, length=4)) == [[1, 2, 3, 4]]
    assert lists(formats.Tokens(path, end=0)) == [[1, 2, 3, 4, 0], [5]]
    (batch,) = collect(hr.Pipeline(source).batch(5, pad_value=9), 2)
    assert batch["input_ids"].tolist() == [[*row, 9, 9, 9][:3] for row in expected]


def test_the_rows_of_an_array_are_documents(tmp_path):
    path = put(tmp_path / "a.npy", npy(rows := np.arange(12, dtype=np.int32).reshape(3, 4)))
    assert lists(formats.Tokens(path)) == rows.tolist()
    assert lists(formats.Tokens(path, length=6)) == rows.reshape(2, 6).tolist()


def test_documents_cross_the_scans_windows_and_their_index_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokens = np.ones(2**21 + 9, np.uint16)
    tokens[[5, 2**21 - 1, 2**21]] = 0
    path = put(tmp_path / "a.bin", bytes(tokens))
    assert formats.Tokens(path, "uint16", end=0).list_lengths("input_ids").tolist() == [6, 2**21 - 6, 1, 8]
    (index,) = (tmp_path / "cache").rglob("*.ends")
    saved = index.stat().st_ino
    assert len(formats.Tokens(path, "uint16", end=0)) == 4 and index.stat().st_ino == saved
    assert len(formats.Tokens(path, "uint16", end=7)) == 1
    assert lists(formats.Tokens(put(path, bytes(np.uint16([0, 3]))), "uint16", end=0)) == [[0], [3]]


SIX = np.arange(6, dtype=np.uint16)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (bytes(SIX), {"length": 2}, "nothing gives its tokens' type"),
        (bytes(SIX), {"dtype": "uint16"}, "nothing says where a sample ends"),
        (bytes(SIX), {"dtype": "int64", "length": 1}, "cut short, or has another dtype"),
        (bytes(SIX), {"dtype": "uint16", "end": 70000}, "none of those can be end=70000"),
        (npy(SIX), {"dtype": "int32", "length": 1}, "are uint16, not int32"),
        (npy(SIX)[:-2], {"length": 1}, "cut short"),
        (npy(SIX) * 2, {"length": 1}, "would take"),
        (npy(SIX)[:30], {"length": 1}, "damaged .npy header"),
        (npy(SIX.astype(float)), {"length": 1}, "Tokens are integers"),
        (npy(SIX.reshape(2, 3).T), {}, "Fortran's order"),
        (shard(SIX)[:-2], {"length": 1}, "cut short"),
        (shard(SIX), {"dtype": "uint32", "length": 1}, "another dtype"),
        (gzip.compress(bytes(SIX))[:-4], {"dtype": "uint16", "length": 1}, "cut short"),
        (b"PK\x03\x04" + bytes(SIX), {"dtype": "uint16", "length": 1}, "zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, data, options, cause):
    with pytest.raises(hr.FormatError, match=rf"a\.bin.*{cause}"):
        len(formats.Tokens(put(tmp_path / "a.bin", data), **options))


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        (".bin", lambda data: data[:-2], "lists 3 tokens"),
        (".idx", lambda data: data[:-8], "cut short"),
        (".idx", lambda data: data[:20], "cut short"),
        (".idx", lambda data: b"TNTIDX" + data[6:], "not Megatron's"),
        (".idx", lambda data: data[:17] + b"\x07" + data[18:], "integer tokens"),
        (".idx", lambda data: data[:34] + b"\x01" + data[35:], "do not agree"),
        (".idx", lambda data: data[:-8] + bytes(8), "do not agree"),
    ],
)
def test_a_damaged_megatron_pair_is_refused(tmp_path, suffix, change, cause):
    path = megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    put(path.with_suffix(suffix), change(path.with_suffix(suffix).read_bytes()))
    with pytest.raises(hr.FormatError, match=cause):
        len(formats.Tokens(path))


def test_files_of_two_dtypes_are_both_named(tmp_path):
    put(tmp_path / "a.npy", npy(SIX))
    put(tmp_path / "b.npy", npy(SIX.astype(np.int32)))
    with pytest.raises(hr.FormatError, match=r"uint16 in .*a\.npy, but int32 in .*b\.npy"):
        len(formats.Tokens(tmp_path, length=2))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32"},
        {"dtype": int},
        {"dtype": "word"},
        {"length": 0},
        {"end": 1.5},
        {"length": 1, "end": 0},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        formats.Tokens("a.bin", **options)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["best_fit", "concat"])
@pytest.mark.parametrize(("seed", "form"), list(enumerate(["megatron", "raw", "gzip"])))
def test_packing_is_indexed_and_resumes_at_another_world_size(tmp_path, how, seed, form):
    rng, tokens = np.random.default_rng(seed), 0
    for at in range(40 if form == "gzip" else 3):
        bounds = tokens + np.append(0, rng.integers(1, 50, 20).cumsum())
        documents, tokens = (
            [[*range(a + 2, b + 2), 1] for a, b in pairwise(bounds)],
            bounds[-1],
        )
        path = megatron(tmp_path / str(at), [[document] for document in documents], "int32")
        if form != "megatron":
            path.with_suffix(".idx").unlink()
            put(path, (gzip.compress if form == "gzip" else bytes)(path.read_bytes()))
    source = formats.Tokens(tmp_path) if form == "megatron" else formats.Tokens(tmp_path, "int32", end=1)
    pipe, rows = hr.Pipeline(source, seed=seed).shuffle().pack(32, how=how), []
    for rank in range(3):
        with pipe.shard(rank, 3, last="keep").open(workers=0) as run:
            rows += [next(run) for _ in range(4)]
            state = run.state_dict()
    for rank in range(2):
        rows += collect(pipe.shard(rank, 2, last="keep"), 2, state=state)
    found = np.concatenate([row["input_ids"][row["segment_ids"] > 0] for row in rows])
    assert len(rows) == len(pipe) and sorted(found) == [1] * len(source) + list(range(2, tokens + 2))


def test_a_state_and_a_cache_notice_another_index(tmp_path):
    path = megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    with hr.Pipeline(formats.Tokens(path)).open(workers=0) as run:
        next(run)
        state = run.state_dict()
    assert lists(collect(hr.Pipeline(formats.Tokens(path)).cache(tmp_path / "cache"))) == [[1, 2], [3]]
    put(
        path.with_suffix(".idx"), megatron(tmp_path / "b", [[[1]], [[2, 3]]]).with_suffix(".idx").read_bytes()
    )
    assert lists(collect(hr.Pipeline(formats.Tokens(path)).cache(tmp_path / "cache"))) == [[1], [2, 3]]
    with pytest.raises(ValueError, match="state"):
        collect(hr.Pipeline(formats.Tokens(path)), state=state)


def test_a_rank_fetches_only_its_own_documents(tmp_path, pool):
    documents = np.random.default_rng(0).integers(1, 60000, (160, 1, 4000)).tolist()
    megatron(tmp_path / "a", [*documents, []])
    put(tmp_path / "b.bin", bytes(SIX))
    server = Server(tmp_path)
    try:
        assert lists(formats.Tokens(f"{server.url}/b.bin", "uint16", end=2)) == [[0, 1, 2], [3, 4, 5]]
        signed = formats.Tokens([f"{server.url}/a.{suffix}?sig={suffix}" for suffix in ("bin", "idx")])
        assert lists([signed[3]]) == documents[3]
        assert {asked.path for asked in server.asked if "/a." in asked.path} == {
            "/a.bin?sig=bin",
            "/a.idx?sig=idx",
        }
        source = formats.Tokens(f"{server.url}/a.bin")
        assert len(source) == 161 and lists([source[160]]) == [[]]
        server.asked.clear()
        rows = lists(collect(hr.Pipeline(source).shuffle().pack(4000).shard(3, 8), 2))
        assert len(rows) == 20 and all([row] in documents for row in rows)
        assert server.sent() < 1.5 / 8 * 160 * 8000
        assert lists(collect(hr.Pipeline(source, on="process").skip(159), pool)) == [*documents[159], []]
    finally:
        server.shutdown()
        server.server_close()
