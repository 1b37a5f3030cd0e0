"""Reading a prototxt into a tree with line numbers, and upgrading its older syntaxes to modern layers.

The parser has no schema, so it reads the files of any fork of Caffe.
"""

import dataclasses
import io
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from google.protobuf import text_encoding, text_format

from headrace import FormatError
from headrace.formats import urls

_log = logging.getLogger("headrace")

MAX_CHARACTERS = 16 << 20
MAX_DEPTH = 64

_CLOSERS = {"{": "}", "<": ">"}
_QUOTES = ("'", '"')
_NAME, _WORD = re.compile(r"[A-Za-z_]\w*"), re.compile(r"[\w.+-]+", re.ASCII)


@dataclasses.dataclass(frozen=True, slots=True)
class Node:
    """A field. A message has `fields`; a scalar has `text`, which is as written unless it was `quoted`."""

    name: str
    file: str
    line: int
    text: str | None = None
    quoted: bool = False
    fields: tuple["Node", ...] = ()

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"

    def error(self, message: str) -> FormatError:
        return FormatError(f"{self.where}: {urls.scrubbed(message)}")

    def all(self, name: str) -> list["Node"]:
        return [field for field in self.fields if field.name == name]

    def get(self, name: str) -> "Node | None":
        """The field of this name, or None. It is an error to give the field twice."""
        found = self.all(name)
        if len(found) > 1:
            raise found[1].error(f"{name} is given twice, here and on line {found[0].line}. Remove one.")
        return found[0] if found else None

    def only(self, *names: str) -> Self:
        return dataclasses.replace(self, fields=tuple(field for field in self.fields if field.name in names))

    def without(self, *names: str) -> Self:
        return dataclasses.replace(self, fields=tuple(f for f in self.fields if f.name not in names))


def read(path: str | os.PathLike[str]) -> Node:
    """The whole file, as a message with no name."""
    urls.check_local(os.fsdecode(path), "the prototxt")
    # Bytes that are not UTF-8 do no harm in a comment.
    with open(os.path.expanduser(path), encoding="utf-8-sig", errors="surrogateescape") as opened:
        file, text = os.fspath(path), opened.read(MAX_CHARACTERS + 1)
    if "\0" in text:
        raise FormatError(
            f"{file} is not UTF-8 text. Give the prototxt, not a binary model; or save it as UTF-8."
        )
    if len(text) > MAX_CHARACTERS:
        raise FormatError(f"{file} is over the limit of {MAX_CHARACTERS:,} characters for a prototxt.")
    return Node("", file, 1, fields=tuple(_Parser(text, file).fields(None, "", 0)))


class _Parser:
    def __init__(self, text: str, file: str) -> None:
        self._file, self._line = file, 1
        self._tokens = text_format.Tokenizer(self._lines(text))

    def _lines(self, text: str) -> Iterator[str]:
        # The tokenizer reads lines lazily, so its current token is on the last line that it took.
        for number, line in enumerate(io.StringIO(text), 1):
            self._line = number
            yield line.rstrip("\n")

    def fields(self, parent: Node | None, closer: str, depth: int) -> Iterator[Node]:
        tokens = self._tokens
        while not tokens.TryConsume(closer):
            if parent and tokens.AtEnd():
                raise parent.error(f"{parent.name} is never closed: the file ends before its {closer!r}.")
            if not _NAME.fullmatch(name := tokens.token):
                raise self._expected(f"a field's name or {closer!r}" if closer else "a field's name")
            line = self._line
            tokens.NextToken()
            tokens.TryConsume(":")
            if tokens.TryConsume("["):
                while not tokens.TryConsume("]"):
                    yield self._value(name, self._line, depth)
                    if not tokens.TryConsume(",") and tokens.token != "]":
                        raise self._expected(f"',' or ']' in the list of {name}")
            else:
                yield self._value(name, line, depth)
            if tokens.token in (",", ";"):
                tokens.NextToken()

    def _value(self, name: str, line: int, depth: int) -> Node:
        tokens = self._tokens
        if closer := _CLOSERS.get(tokens.token):
            node = Node(name, self._file, line)
            if depth == MAX_DEPTH:
                raise node.error(f"messages are nested deeper than the limit of {MAX_DEPTH}.")
            tokens.NextToken()
            return Node(name, self._file, line, fields=tuple(self.fields(node, closer, depth + 1)))
        if tokens.token.startswith(_QUOTES):
            return Node(name, self._file, line, self._string(), quoted=True)
        if tokens.TryConsume("$"):
            # Keep a template's `${name}` as a word, so that it is an error only in a field that is used.
            braced = tokens.TryConsume("{")
            word = self._word(name)
            if braced and not tokens.TryConsume("}"):
                raise self._expected(f"'}}' after ${{{word}")
            return Node(name, self._file, line, f"${{{word}}}")
        word = self._word(name)
        if tokens.token == ":" or tokens.token in _CLOSERS:
            raise Node(name, self._file, line).error(f"{name} has no value before the field {word}.")
        return Node(name, self._file, line, word)

    def _word(self, name: str) -> str:
        if not _WORD.fullmatch(word := self._tokens.token):
            raise self._expected(f"a value for {name} (text goes in straight quotes)")
        self._tokens.NextToken()
        return str(word)

    def _string(self) -> str:
        """A quoted string. As in protobuf, adjacent strings are joined."""
        value = bytearray()
        try:
            while self._tokens.token.startswith(_QUOTES):
                token = self._tokens.token
                if len(token) < 2 or token[-1] != token[0]:
                    raise self._expected("a string that is closed on its line")
                # Split, because CUnescape takes quadratic time on a run of backslashes.
                value += b"\\".join(map(text_encoding.CUnescape, token[1:-1].split("\\\\")))
                self._tokens.NextToken()
        except UnicodeError:
            raise self._expected(
                "a UTF-8 string with valid escapes (double each backslash of a path)"
            ) from None
        return os.fsdecode(bytes(value))

    def _expected(self, what: str) -> FormatError:
        found = repr(self._tokens.token[:60]) if self._tokens.token else "the end of the file"
        return Node("", self._file, self._line).error(f"expected {what}, but found {found}.")


# V1's name for each type, with its enum number and its modern name.
_V1_TYPES = {
    "DATA": ("5", "Data"),
    "HDF5_DATA": ("9", "HDF5Data"),
    "HDF5_OUTPUT": ("10", "HDF5Output"),
    "IMAGE_DATA": ("12", "ImageData"),
    "WINDOW_DATA": ("24", "WindowData"),
    "MEMORY_DATA": ("29", "MemoryData"),
    "DUMMY_DATA": ("32", "DummyData"),
}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
# For each type: the message that held the transform in V1, and the fields of it that Caffe 1.0 ignores.
_IGNORED = {
    "Data": ("data_param", (*_TRANSFORM_FIELDS, "rand_skip", "force_encoded_color")),
    "ImageData": ("image_data_param", _TRANSFORM_FIELDS),
    "WindowData": ("window_data_param", _TRANSFORM_FIELDS[1:]),
}
_SOLVER_FIELDS = {"net", "net_param", "train_net", "train_net_param", "test_net", "base_lr", "max_iter"}


def layers_of(net: Node) -> list[Node]:
    """All the net's layers, in the modern syntax."""
    modern, old = net.all("layer"), net.all("layers")
    if modern and old:
        raise old[0].error(f"V1's `layers` cannot be mixed with `layer`, as on line {modern[0].line}.")
    if not modern and not old and (solver := [f for f in net.fields if f.name in _SOLVER_FIELDS]):
        raise solver[0].error(
            f"{solver[0].name} makes this a solver's file, not a net's. Give the file that its `net` names, "
            "or save what is inside its `net_param` as one."
        )
    return _inputs(net) + modern + [_from_v1(layer) for layer in old]


def text_of(layer: Node, name: str) -> str:
    return next((field.text or "" for field in layer.all(name)), "")


def with_caffe_defaults(layer: Node) -> Node:
    """The layer with Caffe's default backend, and without the fields that Caffe ignores, which are logged."""
    if text_of(layer, "type") == "HDF5Data" and (transform := layer.get("transform_param")):
        raise transform.error("HDF5Data takes no transform_param. Store the data as it is to be used.")
    name, unread = _IGNORED.get(text_of(layer, "type"), ("", ()))
    if (param := layer.get(name)) is None:
        return layer
    for field in param.only(*unread).fields:
        remedy = " It belongs in transform_param." if field.name in _TRANSFORM_FIELDS else ""
        _log.warning("%s: %s.%s is ignored, as in Caffe.%s", field.where, name, field.name, remedy)
    if name == "data_param" and not param.all("backend"):
        param = _with_fields(param, Node("backend", param.file, param.line, "LEVELDB"))
    return _with_fields(layer, param.without(*unread))


def _with_fields(message: Node, *fields: Node) -> Node:
    """The message with `fields` added, in place of any that have their names."""
    return replace(message, fields=message.without(*(field.name for field in fields)).fields + fields)


def _from_v1(layer: Node) -> Node:
    if layer.all("layer"):
        raise layer.error(
            "this is V0 syntax, from before 2014. Convert it with Caffe's upgrade_net_proto_text."
        )
    written = text_of(layer, "type").upper()
    kind = next((new for old, (number, new) in _V1_TYPES.items() if written in (old, number)), None)
    if kind is not None:
        layer = _with_fields(layer, replace(layer.all("type")[0], text=kind, quoted=True))
    name, _ = _IGNORED.get(text_of(layer, "type"), ("", ()))
    if (param := layer.get(name)) and (moved := param.only(*_TRANSFORM_FIELDS).fields):
        transform = layer.get("transform_param") or Node("transform_param", param.file, param.line)
        layer = _with_fields(layer, param.without(*_TRANSFORM_FIELDS), _with_fields(transform, *moved))
    return layer


def _inputs(net: Node) -> list[Node]:
    """The net's top-level `input` fields, as a list of at most one `Input` layer."""
    names, shapes, dims = net.all("input"), net.all("input_shape"), net.all("input_dim")
    if not (given := names + shapes + dims):
        return []
    if (len(shapes), len(dims)) not in ((len(names), 0), (0, 4 * len(names))):
        raise given[0].error(
            f"each input needs one input_shape, or else four input_dim, but there are {len(names)} of input, "
            f"{len(shapes)} of input_shape and {len(dims)} of input_dim."
        )

    def message(name: str, fields: list[Node]) -> Node:
        return Node(name, net.file, names[0].line, fields=tuple(fields))

    dims = [replace(dim, name="dim") for dim in dims]
    shapes += [message("shape", dims[at : at + 4]) for at in range(0, len(dims), 4)]
    fields = [replace(names[0], name="name", text="input"), replace(names[0], name="type", text="Input")]
    fields += [replace(name, name="top") for name in names]
    return [message("layer", [*fields, message("input_param", [replace(s, name="shape") for s in shapes])])]
