"""Protobuf's text format, read into a tree with line numbers. With no schema, any fork's file can be read."""

import dataclasses
import io
import os
import re
from collections.abc import Iterator
from typing import Self

from google.protobuf import text_encoding, text_format

from headrace import FormatError
from headrace.formats import urls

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
        """A field that may be given once."""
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
        # The tokenizer takes a line only when it needs one, so the latest is that of its current token.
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
            # A template's blank is kept as a word, so that it matters only in a field that is used.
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
        """Adjacent strings are one."""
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
