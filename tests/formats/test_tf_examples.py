import base64
import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from example_wire import (
    PARSER,
    check_against_protobuf,
    example,
    ints,
    mutated,
    parse,
    plain,
    random_example,
    sized,
    varint,
)
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace.formats import (
    Fixed,
    Raw,
    TFRecord,
    TFRecordWriter,
    VarLen,
    encode_example,
    parse_example,
    parse_sequence_example,
)

CASES = {
    path.parent: case
    for path in sorted((Path(__file__).parents[1] / "data/conformance/tfrecord").glob("*/case.json"))
    if not (case := json.loads(path.read_text())).get("error")
    and case["kind"] != "raw"
    and not path.parent.name.startswith("damaged")  # A cut header is an error for us.
}
KEY = sized(1, b"a")


@pytest.fixture
def source(tmp_path):
    def write(records, features):
        with TFRecordWriter(path := tmp_path / f"{len(os.listdir(tmp_path))}.tfrecord") as writer:
            for record in records:
                writer.write(record if isinstance(record, bytes) else encode_example(record))
        return TFRecord(path, features)

    return write


def batches(pipeline):
    with pipeline.open(workers=0) as run:
        return list(run)


def values_of(feature):
    for kind, values in feature.items():
        if kind == "bytes":
            return list(map(base64.b64decode, values))
        return (
            np.array(list(map(float, values)), np.float32) if kind == "float" else np.array(values, np.int64)
        )
    return []


def empty(kind):
    return [] if kind == "bytes" else np.empty(0, kind)


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_conformance(folder):
    files, expected = sorted(folder.glob("data*")), json.loads((folder / "expected.json").read_text())
    records = list(TFRecord(files))
    assert len(records) == len(expected)
    for row, (record, features) in enumerate(zip(records, expected, strict=True)):
        if CASES[folder]["kind"] == "sequence":
            features, lists = features["context"], features["feature_lists"]
            context, steps = parse_sequence_example(record)
            assert plain(steps) == plain({key: list(map(values_of, lists[key])) for key in lists})
            assert plain(context) == plain(parse_example(record))
        values = {key: values_of(feature) for key, feature in features.items()}
        assert plain(parse_example(record)) == plain(values)
        assert plain(parse_example(encode_example(values))) == plain(values)

        kinds = {key: next(iter(features[key]), "bytes").replace("float", "float32") for key in features}
        wanted = {key: VarLen(kind) for key, kind in kinds.items()} | {"absent": VarLen("int64")}
        assert plain(TFRecord(files, wanted)[row]) == plain(values | {"absent": empty("int64")})
        if wanted := {key: Fixed(kinds[key], len(values[key])) for key in values if len(values[key])}:
            assert plain(TFRecord(files, wanted)[row]) == plain({key: values[key] for key in wanted})


@pytest.fixture
def wild():
    if "HEADRACE_WILD" not in os.environ:
        pytest.skip("HEADRACE_WILD is not set")
    return lambda name, features=None: TFRecord(f"{os.environ['HEADRACE_WILD']}/tfrecord/{name}", features)


@pytest.mark.parametrize(
    ("name", "count"),
    [("tfx__taxi*", 424), ("tfx__penguin*", 100), ("tfx__seq*", 4500), ("tfx__cifar*", 128)],
)
def test_wild_examples(wild, name, count):
    expected = list(map(parse_example, wild(name)))
    kinds = {
        key: getattr(values, "dtype", "bytes")
        for row in expected
        for key, values in row.items()
        if len(values)
    }
    found = list(wild(name, {key: VarLen(kind) for key, kind in kinds.items()}))
    assert len(found) == count
    for sample, row in zip(found, expected, strict=True):
        assert plain(sample) == plain(
            {key: row[key] if len(row[key]) else empty(kinds[key]) for key in kinds}
        )


def test_wild_missing_values_and_sequences(wild):
    assert [row["company"] for row in wild("tfx__taxi*", {"company": Fixed("bytes", default="?")})].count(
        b"?"
    ) == 131
    with pytest.raises(hr.FormatError, match=r"taxi.*'company' is missing.*no kind.*default"):
        list(wild("tfx__taxi*", {"company": Fixed("bytes")}))
    with pytest.raises(hr.FormatError, match="parse_sequence_example"):
        wild("tfx__seq*", {"s": Fixed("bytes")})[0]
    assert len(parse_sequence_example(wild("tfx__seq*")[0])[1]["s"]) == 2


@pytest.mark.parametrize("name", ["tfx__events*", "ranking*", "magenta*", "nucleus*"])
def test_wild_records_that_are_not_examples(wild, name):
    source = wild(name, {"label": Fixed("int64")})
    for row in range(len(source)):
        with pytest.raises(hr.FormatError, match=r"(not an|not be an|not a valid) Example.*features=None"):
            source[row]


def test_an_event_does_not_pass_for_an_example_of_defaults(source):
    with pytest.raises(hr.FormatError, match="not an Example"):
        source([b"\x09" + bytes(8) + sized(3, b"brain.Event:2")], {"a": Fixed("int64", default=0)})[0]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (example(KEY + sized(2, ints(1)), KEY + sized(2, ints(2))), [2]),
        (example(KEY + sized(2, ints(1))) + example(KEY + sized(2, ints(2))), [2]),
        (example(KEY + sized(2, ints(1)), KEY + sized(2)), []),
        (example(sized(2, ints(1)) + KEY), [1]),
        (example(KEY), []),
        (example(sized(2, ints(1))), []),
        (example(KEY + sized(2, ints(1), ints(2)) + sized(2, ints(3))), [1, 2, 3]),
        (example(KEY + sized(2, ints(1, 2, 3), sized(1, sized(1, b"x")), ints(4))), [4]),
        (
            example(KEY + sized(2, sized(3, b"\x08\x01", sized(1, b"\2\3"), b"\x0d1234\x08", varint(-4)))),
            [1, 2, 3, -4],
        ),
        (b"\x23\x0a\x01x\x2b\x2c\x24" + example(KEY + b"\x11" + bytes(8) + sized(2, ints(1))), [1]),
    ],
)
def test_wire_format_rules(source, record, expected):
    assert list(parse_example(record).get("a", [])) == expected
    assert source([record], {"a": VarLen("int64")})[0]["a"].tolist() == expected


@pytest.mark.parametrize(
    "record",
    [
        b"hello world",
        b"\0\0",
        b"\x23",
        b"\x23\x2c",
        b"\x0a" + varint(-1),
        b"\x0a" + varint(2**63 - 1),
        example(KEY + sized(2, ints(1)))[:-1],
        example(KEY + sized(2, sized(3, sized(1, b"\x80")))),
        example(KEY + sized(2, sized(3, sized(1, b"\x80" * 10 + b"\1")))),
        example(KEY + sized(2, sized(2, sized(1, b"123")))),
    ],
)
def test_malformed_records(source, record):
    for read in (
        parse_example,
        parse_sequence_example,
        lambda _: source([record], {"a": VarLen("int64")})[0],
    ):
        with pytest.raises(hr.FormatError, match=r"Example.*features=None"):
            read(record)


@pytest.mark.parametrize("seed", range(3))
def test_random_and_mutated_records_agree_with_protobuf(seed):
    rng = random.Random(seed)
    records = [random_example(rng) for _ in range(300)]
    assert all(isinstance(parse_example(record), dict) for record in records)
    records += [mutated(record, rng) for record in records for _ in range(8)]
    read = [(record, sample) for record in records if (sample := check_against_protobuf(record))]
    assert len(read) > 400
    assert plain(parse(PARSER, [record for record, _ in read])) == plain([sample for _, sample in read])


def test_many_similar_keys(source):
    keys = [prefix + "x" * size for size in range(30) for prefix in "abcdefghij"] + [
        f"k/{n:018}" for n in range(300)
    ]
    wanted = {key: Fixed("int64") for key in keys[::2]}
    assert source([dict(zip(keys, range(600), strict=True))], wanted)[0] == dict(
        zip(wanted, range(0, 600, 2), strict=True)
    )


def test_samples_and_batches(source):
    lengths = [2] * 40 + [0] * 40 + [1, 3, 0, 2] * 10
    rows = [
        {"n": size, "grid": np.arange(4.0) + row, "ids": [row] * size, "tags": ["t\0"] * size}
        | {"pixels": np.full((size, 2), row, "<u2").tobytes(), "name": f"{row}\0"}
        | ({"pair": ["a", "b"], "score": [1, 2]} if row % 3 else {})
        for row, size in enumerate(lengths)
    ]
    features = {
        "grid": Fixed("float32", (2, 2)),
        "ids": VarLen("int64"),
        "tags": VarLen("bytes"),
        "pixels": Raw("uint16", ("n", 2)),
        "name": Fixed("bytes"),
        "pair": Fixed("bytes", (2, 1), default=b"\0"),
        "score": Fixed("int64", 2, default=[7, 8]),
    }
    expected = [
        {
            "grid": np.arange(4, dtype=np.float32).reshape(2, 2) + row,
            "ids": np.full(size, row),
            "tags": [b"t\0"] * size,
            "pixels": np.full((size, 2), row, np.uint16),
            "name": b"%d\0" % row,
            "pair": [[b"a"], [b"b"]] if row % 3 else [[b"\0"], [b"\0"]],
            "score": np.array([1, 2] if row % 3 else [7, 8]),
        }
        for row, size in enumerate(lengths)
    ]
    data = source(rows, features)
    assert plain(list(data)) == plain([data[row] for row in range(120)]) == plain(expected)
    assert plain(list(pickle.loads(pickle.dumps(data)))) == plain(expected)
    for size in (1, 7, 40, 120):
        found = batches(hr.Pipeline(data).batch(size, pad_value=9))
        reference = batches(hr.Pipeline(expected).batch(size, pad_value=9))
        assert plain(list(map(dict, found))) == plain(list(map(dict, reference)))
    assert found[0]["ids"][79:82].tolist() == [[9, 9, 9], [80, 9, 9], [81, 81, 81]]


def test_samples_can_be_written_into(source):
    features = {
        "a": Fixed("int64", 1, 5),
        "b": Raw("uint8", -1),
        "c": VarLen("float32"),
        "d": Fixed("bytes", 1, ""),
    }
    data = source([{"b": b"\1", "c": 1.0}] * 20, features)
    for _ in range(2):
        for sample in data:
            assert [list(values) for values in sample.values()] == [[5], [1], [1], [b""]]
            for values in sample.values():
                values[0] = 0


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float64", "complex64", "bool", ">i4"])
@pytest.mark.parametrize("shape", [(2, 3), (-1, 3), ("h", "w"), ("h", -1)])
def test_raw(source, dtype, shape):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    features = {"x": Raw(dtype, shape), "w": Fixed("int64", default=3)}
    for sample in source([{"x": array.tobytes(), "h": 2}] * 5, features):
        assert plain(sample) == plain({"x": array, "w": np.int64(3)})
        assert sample["x"].dtype.isnative


@pytest.mark.parametrize(
    ("feature", "record", "message"),
    [
        (Fixed("int64"), {"xx": 1, "y": 1}, "'x' is missing. The record has 'xx', 'y'.*default"),
        (Fixed("int64"), {"x": []}, "no kind"),
        (Fixed("int64"), {"x": 1.0}, "holds float32, not int64"),
        (VarLen("int64"), {"x": np.empty(0)}, "holds float32, not int64"),
        (Fixed("float32", 2), {"x": b"12345678"}, "holds bytes.*Raw"),
        (Fixed("int64", 2), {"x": [1, 2, 3]}, "has 3 values, not 2.*VarLen"),
        (Fixed("int64", 2**40, 0), {"x": 1}, "has 1 value, not"),
        (Fixed("int64", default=0), {"x": np.empty(0, int)}, "0 values.*not for an empty list"),
        (Raw("uint8", 1), {"x": [b"1", b"2"]}, "2 values, not 1"),
        (Raw("uint8", 1), {"x": 1}, "holds int64, not bytes"),
        (Raw("int16", (2, 2)), {"x": b"123"}, r"has 3 bytes, but int16 of shape \(2, 2\) takes 8"),
        (Raw("int16", -1), {"x": b"123"}, "a multiple of 2"),
        (Raw("uint8", "n"), {"x": b"1"}, "'n' is missing"),
        (Raw("uint8", "n"), {"x": b"1", "n": [1, 1]}, "'n' has 2 values.*dimension"),
        (Raw("uint8", "n"), {"x": b"1", "n": -1}, "impossible"),
        (Raw("uint8", ("n", "n")), {"x": b"", "n": 2**32}, f"takes {2**64}"),
        (Raw("uint8", ("n", "m")), {"x": b"", "n": 0, "m": 2**62}, "impossible"),
        (Raw("uint8", ("n", -1)), {"x": b"1", "n": 0}, "has 1 byte,"),
    ],
)
def test_bad_records(source, feature, record, message):
    with pytest.raises(hr.FormatError, match=rf"0\.tfrecord.*{message}"):
        source([record], {"x": feature})[0]


def test_only_the_bad_records_are_skipped(source):
    rows = [{"a": [row] * (1 + (row == 33))} if row != 70 else b"junk" for row in range(100)]
    with hr.Pipeline(source(rows, {"a": Fixed("int64")})).batch(100).open(workers=0, on_error="skip") as run:
        assert [batch["a"].tolist() for batch in run] == [[row for row in range(100) if row not in (33, 70)]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Fixed("int32"),
        lambda: VarLen("string"),
        lambda: VarLen(None),
        lambda: Fixed("int64", (-1,)),
        lambda: Fixed("int64", None),
        lambda: Fixed("int64", default=0.5),
        lambda: Fixed("bytes", default=0),
        lambda: Fixed("int64", 3, [1, 2]),
        lambda: Raw("bytes", 1),
        lambda: Raw("uint8", (-1, -1)),
        lambda: Raw("uint8", (2.0,)),
        lambda: TFRecord("x", {}),
        lambda: TFRecord("x", ["a"]),
        lambda: TFRecord("x", {"a": "int64"}),
        lambda: TFRecord("x", {1: VarLen("int64")}),
        lambda: TFRecord("x", {"a": Raw("uint8", "n"), "n": Fixed("float32")}),
        lambda: TFRecord("x", {"a": Raw("uint8", "a")}),
    ],
)
def test_bad_features(make):
    with pytest.raises(ValueError, match=r"must be|Give one"):
        make()


def test_describing_features_loads_nothing_heavy():
    code = (
        "import sys; from headrace.formats import *; TFRecord('x', {'a': Fixed('int64', default=1)}); "
        "assert not {'numba', 'google.protobuf', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, np.array([1])),
        ([[1, 2], (3, np.uint64(2**63 - 1))], np.array([1, 2, 3, 2**63 - 1])),
        (np.arange(4, dtype=">u2").reshape(2, 2).T, np.array([0, 2, 1, 3])),
        ([1, 0.5, float("inf"), 1e-60], np.float32([1, 0.5, np.inf, 0])),
        (np.empty((0, 2)), np.float32([])),
        (["é", b"\0", bytearray(b"x")], ["é".encode(), b"\0", b"x"]),
        (np.array([["a"], ["b"]]), [b"a", b"b"]),
        (np.array([b"a\0"], object), [b"a\0"]),
    ],
)
def test_encoding(value, expected):
    assert plain(parse_example(encode_example({"a": value}))) == plain({"a": expected})


def test_encoding_tensors():
    torch = pytest.importorskip("torch")
    values = {"a": torch.ones(2, 1, dtype=torch.bfloat16, requires_grad=True), "b": [torch.tensor(3)]}
    assert encode_example(values) == encode_example({"b": 3, "a": [1.0, 1.0]})


@pytest.mark.parametrize(
    "value", [2**63, [-1, 2**63], np.uint64([2**63]), 1e39, [1, b"x"], None, {}, 1j, [[1], [1, 2]], "\ud800"]
)
def test_what_cannot_be_encoded(value):
    with pytest.raises(ValueError, match="cannot store the feature 'a'"):
        encode_example({"a": value})


@pytest.fixture(scope="module")
def tensorflow_example():
    """As TensorFlow defines it: proto3, with a map, in the default pool."""

    def field(name, number, label, kind):
        kind = f"type: TYPE_{kind}" if kind.isupper() else f"type_name: '{kind}'"
        return f"field {{ name: '{name}' number: {number} label: LABEL_{label} {kind} }}"

    lists = {"Bytes": "BYTES", "Float": "FLOAT", "Int64": "INT64"}
    kinds = [field(name.lower(), n, "OPTIONAL", f"{name}List") for n, name in enumerate(lists, 1)]
    entry = field("key", 1, "OPTIONAL", "STRING") + field("value", 2, "OPTIONAL", "Feature")
    messages = {f"{name}List": field("value", 1, "REPEATED", kind) for name, kind in lists.items()} | {
        "Feature": "oneof_decl { name: 'kind' }" + "".join(kinds).replace("}", "oneof_index: 0 }"),
        "Features": field("feature", 1, "REPEATED", "FeatureEntry")
        + f"nested_type {{ name: 'FeatureEntry' options {{ map_entry: true }} {entry} }}",
        "Example": field("features", 1, "OPTIONAL", "Features"),
    }
    text = "".join(f"message_type {{ name: '{name}' {body} }}" for name, body in messages.items())
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="tensorflow", syntax="proto3")
    descriptor_pool.Default().Add(text_format.Merge(text, file))
    return message_factory.GetMessageClass(
        descriptor_pool.Default().FindMessageTypeByName("tensorflow.Example")
    )


@given(
    st.dictionaries(
        st.text(max_size=12),
        st.lists(st.integers(-(2**63), 2**63 - 1)) | st.lists(st.floats(width=32)) | st.lists(st.binary()),
        max_size=4,
    )
)
def test_round_trip_through_tensorflows_message(tensorflow_example, features):
    record = encode_example(features)
    assert record == encode_example(dict(reversed(features.items())))
    theirs = tensorflow_example.FromString(record)
    assert set(theirs.features.feature) == set(features)
    for key, feature in theirs.features.feature.items():
        kind = feature.WhichOneof("kind")
        assert repr(list(getattr(feature, kind).value) if kind else []) == repr(features[key])
    assert encode_example(parse_example(theirs.SerializeToString())) == record
