"""JSON Lines. msgspec parses a line, and Python's `json` decides on any line that msgspec refuses."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace.formats.access import DataFiles, StorageOptions
from headrace.formats.columns import Columns, field_names
from headrace.formats.description import Format, head_of, inflated_head_of, some
from headrace.formats.errors import FormatError
from headrace.formats.file_records import ScannedFiles, check_compression
from headrace.formats.indexed import Damage
from headrace.formats.paths import Path, digest, without_sidecars
from headrace.formats.source import Ids, Source
from headrace.formats.storage.blocks import check_lanes
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import Records
from headrace.formats.text_lines import TextFormat, line_ends

MAX_LINE_BYTES = 64 << 20  # Parsing holds the GIL, and the values may take 25 times the line's size.
MAX_DEPTH = 256  # Copying or pickling a much deeper value would pass Python's recursion limit.

_HEAD_BYTES = 4096
_BOM = "\ufeff"
# Besides whitespace: the mark of a JSON text sequence (RFC 7464), and the Ctrl-Z that Windows' `copy` adds.
_FILLERS = " \t\r\n\v\f\x1e\x1a"
_INDENTED = re.compile(r'\s*(\[ *[\r\n]|\[?\s*\{ *[\r\n]\s*")')
_NAMED = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


class _JsonFiles(DataFiles):
    sidecars = r"_.*|(README|LICENSE).*|.*\.(md|crc|lock|ya?ml|py)|(dataset_infos?|dataset_dict|state)\.json"


class JsonLines(ScannedFiles):
    r"""What `json.loads` gives for each line. Blank lines are passed over.

    Args:
        files: A path, a URL, a glob, a folder or a list of them. They may be compressed.
        fields: The keys to keep, which every line must have. None keeps all.
        lanes: How many lanes a shuffle of compressed files has (see `Blocks`). By default, over 32 files have
            8. For more ranks than that, give a multiple of the world size.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: If `fields` or `lanes` is none of those.
        FormatError: When a line is read that is not JSON, lacks one of `fields`, is over 64 MiB or is nested
            more than 256 deep. On first use, if a file is indented JSON, with a value over many lines.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("rows.jsonl").write_text('{"text": "a", "n": 1}\n\n{"text": "b", "n": NaN}\n')
        >>> list(formats.JsonLines("rows.jsonl"))
        [{'text': 'a', 'n': 1}, {'text': 'b', 'n': nan}]
    """

    stateless = immutable = fresh_columns = True
    _kind, _file_set = "jsonl", _JsonFiles

    def __init__(
        self,
        files: Path | Iterable[Path],
        fields: str | Iterable[str] | None = None,
        *,
        lanes: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(files, storage_options=storage_options)
        if lanes is not None:
            check_lanes(lanes)
        self._fields, self._lanes = field_names(fields, "fields"), lanes

    def _find(self, contents: Contents) -> Iterator[Ids | Damage]:
        """An entry has a third column: the line's number, which counts the blank lines too."""
        from headrace.formats.json_scan import written_lines  # It loads Numba.

        head = contents.read(0, _HEAD_BYTES)
        check_compression(contents.path, head)
        if _INDENTED.match(_text(head, "replace")):
            raise FormatError(
                f"{contents.path} is JSON with a value over many lines, and not JSON Lines. "
                "Convert it with `jq -c '.[]'` if it is one array, and otherwise with `jq -c .`"
            )
        unit, line = _unit_of(head), np.array([0, 1, 0])
        for at, units, ends in line_ends(contents, 0, unit):
            yield from _within_limit(written_lines(units, ends, at, line))
        start, number, has_text = line.tolist()
        if contents.damage is not None:
            yield Damage((start, 0, number), "")
        elif has_text or contents.size() % unit.itemsize:  # The last line has no line ending.
            yield from _within_limit(np.array([[start, contents.size() - start, number]]))

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        import msgspec

        from headrace.formats.json_scan import too_deep

        lines, values = Records.of(records), []
        view, decode = lines.data.data, msgspec.json.Decoder().decode
        deep = too_deep(lines.data, lines.starts, lines.ends, MAX_DEPTH).tolist()
        for start, end, is_deep in zip(lines.starts.tolist(), lines.ends.tolist(), deep, strict=True):
            try:
                values.append(_loaded(view[start:end]) if is_deep else decode(view[start:end]))
            except (msgspec.DecodeError, ValueError):
                values.append(_loaded(view[start:end]))
        return values if self._fields is None else _chosen(values, self._fields)

    def key(self, index: int) -> str | int:
        (file,), ((offset, _, number),) = self._entries(np.array([index]), damaged=True)
        return self._key(file, number, offset)

    def _record_name(self, record: int) -> str:
        return f"line {record}"

    def fingerprint(self) -> str:
        return digest(super().fingerprint().encode(), repr(self._mixing()).encode())

    def __repr__(self) -> str:
        fields = "" if self._fields is None else f", {self._fields}"
        lanes = "" if self._lanes is None else f", lanes={self._lanes}"
        return f"{type(self).__name__}({self._files!r}{fields}{lanes})"


def _text(data: bytes, errors: str = "surrogatepass") -> str:
    """Decoded as `json.loads` decodes bytes: from UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    return data.decode(json.detect_encoding(data), errors)


def _unit_of(head: bytes) -> np.dtype[Any]:
    """The code unit of a file that starts with `head`."""
    encoding = json.detect_encoding(head)
    is_big = encoding.endswith("be") or head.startswith((b"\xfe\xff", b"\0\0\xfe\xff"))
    return np.dtype(f"{'>' if is_big else '<'}u{int(encoding.split('-')[1]) // 8}")


def _within_limit(entries: Ids) -> Iterator[Ids | Damage]:
    """Only a window's first line can be over the limit, since the others lie inside the window."""
    if len(entries) and entries[0, 1] > MAX_LINE_BYTES:
        start, length, number = entries[0].tolist()
        reason = f"the line has {length:,} bytes, over the limit of {MAX_LINE_BYTES >> 20} MiB."
        yield Damage((start, 0, number), reason)
        entries = entries[1:]
    if len(entries):
        yield entries


def _loaded(line: memoryview) -> Any:
    """The value of a line that msgspec cannot take, as with a NaN, a lone surrogate, a BOM or UTF-16."""
    from headrace.formats.json_scan import too_deep

    try:
        text = _text(bytes(line)).lstrip(_FILLERS + _BOM).rstrip(_FILLERS)
    except UnicodeDecodeError as error:
        raise FormatError(
            f"the line is not {error.encoding.upper()} ({error.reason}). Save the file as UTF-8."
        ) from None
    utf8 = Records.of([text.encode("utf-8", "surrogatepass")])
    if too_deep(utf8.data, utf8.starts, utf8.ends, MAX_DEPTH)[0]:
        raise FormatError(f"the line is nested more than {MAX_DEPTH} deep, which is the limit.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FormatError(
            f"the line is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        ) from None
    except ValueError as error:  # An integer of thousands of digits.
        raise FormatError(f"the line cannot be parsed: {error}") from None


def _chosen(values: list[Any], fields: list[str]) -> Columns:
    try:
        return {name: [value[name] for value in values] for name in fields}
    except (KeyError, TypeError):
        value = next(each for each in values if not isinstance(each, dict) or not each.keys() >= {*fields})
    if not isinstance(value, dict):
        raise FormatError(f"the line is a {type(value).__name__}, which has no fields.")
    missing = some(repr(name) for name in fields if name not in value)
    raise FormatError(f"the line has no field {missing}. It has {some(value, 20) or 'none'}.")


class JsonLinesFormat(Format):
    """It is told from other text last, so that a manifest beside images stays a stray file."""

    name, plain_text, documents = "jsonl", True, True
    extensions, sidecars = (".jsonl", ".ndjson"), _JsonFiles.sidecars

    @classmethod
    def takes_over(cls, paths: list[str], found: Format) -> list[str] | None:
        files = without_sidecars(found.files, map(os.path.abspath, paths), cls.sidecars)
        if isinstance(found, TextFormat) and files and _has_objects(files[0]):
            return files
        return None

    def open(self) -> Source:
        return JsonLines(self.files)


def _has_objects(path: str) -> bool:
    """Whether it is named as JSON Lines, or most of its first lines start an object."""
    text = _text(inflated_head_of(path) or head_of(path), "replace")
    lines = [line for line in re.split("[\r\n]", text) if line.strip(_FILLERS)]
    objects = sum(bool(re.match(r'\x1e?\s*\{\s*"', line)) for line in lines)
    return bool(_NAMED.search(path)) or (2 * objects > len(lines) and not _INDENTED.match(text))
