"""The prototxt reader, and the parameters that are built from its nodes or from keywords."""

import dataclasses
import enum
import os
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from google.protobuf import text_encoding
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace.caffe import prototxt
from headrace.caffe.parameters import Unsigned, build


class Backend(enum.Enum):
    LEVELDB = 0
    LMDB = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    dim: tuple[Unsigned, ...] = ()

    def __post_init__(self):
        if len(self.dim) > 4:
            raise ValueError("too many axes")


@dataclasses.dataclass(frozen=True)
class Param:
    source: str
    batch_size: Unsigned | None = None
    level: int = 0
    scale: float = 1.0
    mirror: bool = False
    backend: Backend = Backend.LEVELDB
    mode: Literal["warp", "square"] = "warp"
    mean_value: tuple[float, ...] = ()
    shape: tuple[Shape, ...] = ()


EXPECTED = Param("a/b#é", 8, -1, 0.001, True, Backend.LMDB, "square", (1000.0, 0.5), (Shape((1, 2)), Shape()))
PLAIN = """source: "a/b#é" # café
batch_size: 8 level: -1 scale: 0.001 mirror: true backend: LMDB mode: "square"
mean_value: 1000 mean_value: 0.5
shape { dim: 1 dim: 2 } shape { }
"""
ODD = """source: 'a/' # between
  "b#\\303\\251"; batch_size: 0x8, level: -1 scale: 1e-3f mirror: True backend: 1 mode: 'square'
mean_value: [1000., .5] shape: [<dim: [1] dim: 2>, {dim: []}]"""


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        ODD.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").replace("LMDB", "lmdb").replace("true", "TRUE").encode(),
        b"# \xb2\xe2 in another encoding\n\n\t" + PLAIN.encode(),
    ],
)
def test_any_spelling_of_a_file_gives_the_same_parameters(content, tmp_path):
    (tmp_path / "net.prototxt").write_bytes(content)
    assert build(Param, prototxt.read(tmp_path / "net.prototxt")) == EXPECTED


def test_keywords_give_the_same_parameters():
    keywords = {
        "source": Path("a/b#é"),
        "batch_size": np.int64(8),
        "level": -1,
        "scale": 1e-3,
        "mirror": True,
    }
    keywords |= {"backend": "lmdb", "mode": "square", "mean_value": np.array([1000, 0.5])}
    assert (
        build(Param, keywords | {"shape": [{"dim": (1, 2)}, Shape()]}) == EXPECTED == build(Param, EXPECTED)
    )
    assert build(Param, {"source": "", "mean_value": 3, "batch_size": None}) == Param("", mean_value=(3.0,))


@pytest.mark.parametrize(
    ("text", "value", "message"),
    [
        ("batch_sise: 1", 1, "no field 'batch_sise'. Did you mean batch_size"),
        ("batch_size: -1", -1, "batch_size must be a whole number, 0 or more, not -1"),
        ("level: 1.5", 1.5, "level must be a whole number, not 1.5"),
        ("level: true", True, "level must be a whole number"),
        ('scale: "2"', "2", "scale must be a number"),
        ("scale: { }", {}, "scale must be a number"),
        ("mirror: 2", 2, "mirror must be true or false"),
        ("backend: ROCKSDB", "ROCKSDB", "one of LEVELDB, LMDB, not '?ROCKSDB"),
        ("mode: 'round'", "round", "one of warp, square"),
        ("shape: 3", 3, "shape must be a"),
        ("shape: { dims: 1 }", {"dims": 1}, "shape has no field 'dims'. Did you mean dim"),
        ("shape: { dim: [1, 1, 1, 1, 1] }", {"dim": [1] * 5}, "shape: too many axes"),
    ],
)
def test_a_bad_field_is_named_with_its_line_or_as_an_argument(text, value, message):
    with pytest.raises(hr.FormatError, match=f"net.txt, line 3: .*{message}"):
        build(Param, prototxt.parse(f'source: "x"\n\n{text}\n', "net.txt"))
    with pytest.raises(ValueError, match=message):
        build(Param, {"source": "x", text.partition(":")[0]: value})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: Param needs a source"),
        ("source: 'a'\nsource: 'b'", "line 2: .*twice, here and on line 1"),
        ("source: train", "string in quotes, not train"),
        ("\nbatch_size: ${SIZE}", "line 2: .*template"),
        ("\nshape {\n dim: 1\n", "line 2: shape is never closed"),
        ("shape { dim: 1 >", "'}', but found '>'"),
        ("shape { }\n}", "line 2: expected a field's name"),
        ("level:\nscale: 1", "line 1: level has no value"),
        ("level:", "end of the file"),
        ("\nsource: 'abc\n'", "line 2: .*closed on its line"),
        ("source: \u201cabc\u201d", "straight quotes"),
        (r"source: 'C:\Users'", "backslash"),
        ("mean_value: [1 2]", "',' or ']'"),
        ("a {" * 65, "nested deeper"),
        ("level: 1".encode("utf-16-le").decode(), "not UTF-8"),
    ],
)
def test_a_malformed_file_is_refused_with_the_cause(text, message):
    with pytest.raises(hr.FormatError, match=message):
        build(Param, prototxt.parse(text))


def test_a_huge_file_is_refused():
    with pytest.raises(hr.FormatError, match="limit"):
        prototxt.parse(" " * (17 << 20))


def test_without_strict_only_an_unknown_field_is_let_through(caplog):
    tree = prototxt.parse("source: 'x'\nshape {\n fork { a: B } }")
    assert build(Param, tree, strict=False) == Param("x", shape=(Shape(),))
    assert "line 3: Param.shape has no field 'fork'" in caplog.text
    with pytest.raises(hr.FormatError, match="level"):
        build(Param, prototxt.parse("source: 'x' level: HIGH"), strict=False)


@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\\\"'xu")))
def test_any_string_that_protobuf_writes_is_read_back(value):
    written = text_encoding.CEscape(value.encode(), as_utf8=False)
    assert prototxt.parse(f'a: "{written}"').get("a").text == value


@given(st.lists(st.sampled_from([*"{}<>[]:,;$#\n'\"\\-", "source", "shape", "dim", "1", "'x'"]), max_size=20))
def test_any_text_gives_parameters_or_names_a_line(tokens):
    try:
        assert isinstance(build(Param, prototxt.parse(" ".join(tokens))).source, str)
    except hr.FormatError as error:
        assert ", line " in str(error)


@pytest.mark.skipif("HEADRACE_WILD" not in os.environ, reason="needs HEADRACE_WILD")
def test_real_files_are_read_with_the_line_of_every_field():
    paths = sorted(Path(os.environ["HEADRACE_WILD"], "prototxt").glob("*.prototxt"))
    assert paths
    for path in paths:
        lines, nodes = path.read_text().split("\n"), list(prototxt.read(path).fields)
        assert nodes
        while nodes:
            node = nodes.pop()
            assert node.name in lines[node.line - 1]
            nodes += node.fields
