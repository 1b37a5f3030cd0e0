"""Tar archives in WebDataset's convention. We parse the headers, since `tarfile` takes ten times as long."""

import io
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple, cast

import numpy as np

from headrace.formats.access import StorageOptions
from headrace.formats.columns import Columns, field_names
from headrace.formats.description import Fields, Format, some
from headrace.formats.detect import SUFFIXES, is_decodable
from headrace.formats.errors import FormatError
from headrace.formats.file_records import ScannedFiles
from headrace.formats.indexed import Damage
from headrace.formats.paths import Path
from headrace.formats.source import Ids, Source
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES
from headrace.formats.storage.versions import CHANGED

_SAMPLES_AT_ONCE = 256
_KEYS_REMEMBERED = 100_000

_BLOCK = 512

_MOST_EXTENDED_BYTES = 1 << 20
_PADDING_BYTES = 64 << 10
_ZEROS = bytes(_BLOCK)
_FILES, _LINKS, _SPARSE = b"0\x007", b"12", b"S"
_LONG_NAME, _PAX, _OTHER_EXTENDED = b"L", b"xX", b"gK"

_USUAL_MEMBERS = {
    "image": ";".join(SUFFIXES["image"]),
    "audio": ";".join(SUFFIXES["audio"] + SUFFIXES["video"]),
    "video": ";".join(SUFFIXES["video"]),
    "label": "cls;class;label;json/label",
}
_PARSERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["cls", "cls2", "class", "label", "count", "index", "inx", "id"], int),
    **dict.fromkeys(["txt", "text", "transcript"], lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(["json", "jsn"], json.loads),
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}


class Member(NamedTuple):
    """A file or a link. `data` is the offset of its bytes."""

    name: str
    start: int
    """Where its first header is."""
    data: int
    size: int
    flaw: str | None
    """Why the data cannot stand for the file, such as "a link"."""

    @property
    def end(self) -> int:
        """Where the next member's first header is."""
        return self.data + self.size + -self.size % _BLOCK


Group = dict[str, Member]
"""A sample's members, by extension."""


class Tar(ScannedFiles):
    """A sample for each run of members whose names agree up to the first dot, as in WebDataset.

    The sample is a dict with that name as `"__key__"`, and each member's bytes under its extension.

    Args:
        files: A path, a URL, a glob, a folder or a list of them. They may be compressed.
        fields: The fields to give instead, as a dict such as `{"image": "jpg;png", "size": "json/size"}`.
            Each takes the first of its extensions that the sample has, and a slash leads into JSON. A class
            becomes an int, and JSON, text and `.npy` are parsed. In a list of names, `"image"`,
            `"audio"` and `"video"` are any such file, `"label"` is the class or the JSON's `"label"`, and any
            other name is its own extension.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: `fields` is not a list or a dict of strings.
        FormatError: When a sample is read that is damaged, has a link, has its members apart, or lacks one
            of `fields`.

    Example:
        >>> import pathlib, tarfile
        >>> _ = pathlib.Path("pug.cls").write_text("3")
        >>> with tarfile.open("shard.tar", "w") as archive:
        ...     archive.add("pug.cls")
        >>> formats.Tar("shard.tar")[0]
        {'__key__': 'pug', 'cls': b'3'}
        >>> formats.Tar("shard.tar", fields=["label"])[0]
        {'label': 3}
    """

    stateless = immutable = fresh_columns = True
    _kind = "tar"
    _choices: dict[str, list[str]] | None = None  # Set only if given, so that older caches keep their names.

    def __init__(
        self,
        files: Path | Iterable[Path],
        fields: Mapping[str, str] | Iterable[str] | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(files, storage_options=storage_options)
        if names := field_names(fields, "fields"):
            members = (
                fields if isinstance(fields, Mapping) else {it: _USUAL_MEMBERS.get(it, it) for it in names}
            )
            if not all(isinstance(choices, str) and choices for choices in members.values()):
                raise ValueError(
                    f"fields must give each name its extensions, as in 'jpg;png', not {fields!r}"
                )
            self._choices = {name: [it.strip() for it in members[name].split(";")] for name in names}

    def _find(self, contents: Contents) -> Iterator[Ids | Damage]:
        for is_damage, run in groupby(_spans(contents), lambda found: isinstance(found, Damage)):
            while found := list(islice(run, _SAMPLES_AT_ONCE)):
                yield from cast(list[Damage], found) if is_damage else [np.array(found)]

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        if self._choices is None:
            return list(map(_sample, records))
        samples = list(map(_sample, records))
        return {
            name: [_chosen(it, name, choices) for it in samples] for name, choices in self._choices.items()
        }


class TarFormat(Format):
    name, signature, numbers_as_text = "tar", rb".{257}ustar[\0 ]", True

    def open(self) -> Source:
        return Tar(self.files)

    def peek(self, samples: list[Any]) -> None:
        self._usual: dict[str, str] = {}  # The commonest extension of each medium.
        for medium, suffixes in SUFFIXES.items():
            if found := Counter(key for sample in samples for key in sample if key in suffixes):
                self._usual[medium] = usual = found.most_common(1)[0][0]
                if any(usual not in sample and usual in self.fields(sample) for sample in samples):
                    self.notes.append(
                        f"not every {medium} is a {usual!r}. "
                        f"Tar(..., fields=[{medium!r}]) gives them one field."
                    )

    def fields(self, sample: Any) -> Fields:
        """A PNG among JPEGs goes in the field of the JPEGs, as a WAV does among FLACs. A class is parsed."""
        fields = dict(sample)
        for medium, usual in self._usual.items():
            if usual not in fields and (other := next((it for it in fields if it in SUFFIXES[medium]), None)):
                fields[usual] = fields.pop(other)
        for key in fields.keys() & {"cls", "class", "label"}:
            with suppress(ValueError):
                fields[key] = int(fields[key])
        return fields

    def medium_in(self, name: str) -> str | None:
        return next((medium for medium in SUFFIXES if name.rpartition(".")[2] in SUFFIXES[medium]), None)

    def verify(self, fields: Fields, decode: Callable[[bytes], object]) -> None:
        """A member must be the image or the JSON that its extension says."""
        for name, value in fields.items():
            if self.medium_in(name) == "image" and name != self.image and not is_decodable(value):
                decode(value)  # Raises, with the reason.
            elif name.rpartition(".")[2] == "json":
                try:
                    json.loads(value)
                except (ValueError, RecursionError) as error:
                    raise FormatError(f"its {name!r} is not JSON: {error}") from None


def _spans(contents: Contents) -> Iterator[tuple[int, int] | Damage]:
    seen: dict[str, tuple[str, ...]] = {}
    key, group, end = "", Group(), 0
    try:
        for member in _members(contents.read, whole=True):
            name = _split(member.name)
            if group and name and name[0] != key:
                yield _span(key, group, seen)
                group = {}
            if name and name[1] in group:  # A dict would keep only the later member.
                group[name[1]] = group[name[1]]._replace(flaw="there twice")
            elif name:
                key, group[name[1]] = name[0], member
            if member.size > MAX_RECORD_BYTES:
                raise FormatError(f"{member.name!r} is over the limit of {MAX_RECORD_BYTES >> 30} GiB")
            if contents.reach(end := member.end) < end:
                raise FormatError(f"the archive ends inside {member.name!r}")
    except FormatError as error:
        # The members that were lost may belong to the current sample, so that sample is bad too.
        start = min((member.start for member in group.values()), default=end)
        yield Damage((start, 0), f"{error}. Copy the file again, or leave it out with a glob.")
    else:
        yield from [_span(key, group, seen)] if group else []


def _span(key: str, group: Group, seen: dict[str, tuple[str, ...]]) -> tuple[int, int] | Damage:
    """The offset and length of a sample. `seen` has the extensions of the latest samples, by key."""
    first, *_, last = [*group.values()] * 2
    if len(seen) == _KEYS_REMEMBERED:
        seen.clear()
    before, seen[key] = seen.get(key), tuple(group)
    if flawed := [member for member in group.values() if member.flaw]:
        reason = (
            f"{flawed[0].name!r} is {flawed[0].flaw}. Make the archive with each file once, "
            "with --dereference --hard-dereference, and without --sparse."
        )
    elif before and group.keys().isdisjoint(before):
        reason = f"the members of {key!r} are not next to each other. Make the archive with --sort=name."
    elif last.end - first.start > MAX_RECORD_BYTES:
        reason = f"the sample {key!r} is over the limit of {MAX_RECORD_BYTES >> 30} GiB."
    else:
        return first.start, last.end - first.start
    return Damage((first.start, 0), reason)


def _split(path: str) -> tuple[str, str] | None:
    """The key and the extension. None for a file with no extension, or a hidden one such as macOS adds."""
    folder, slash, name = path.rpartition("/")
    stem, _, extension = name.partition(".")
    return (folder + slash + stem, extension.lower()) if stem and extension else None


def _sample(record: bytes) -> dict[str, Any]:
    sample: dict[str, Any] = {}
    end = 0
    with suppress(FormatError):  # The scan found good headers here, so a bad one means a changed file.
        for member in _members(lambda offset, length: record[offset : offset + length], whole=False):
            if name := _split(member.name):
                if sample.setdefault("__key__", name[0]) != name[0]:
                    break
                sample[name[1]], end = record[member.data : member.data + member.size], member.end
    if end != len(record):
        raise FormatError(f"the file {CHANGED}")
    return sample


def _chosen(sample: dict[str, Any], field: str, choices: list[str]) -> Any:
    """The parsed value of the first of `choices` that the sample has."""
    for choice in choices:
        member, *keys = choice.split("/")
        if (value := sample.get(member := member.lstrip(".").lower())) is None:
            continue
        if parse := _PARSERS.get(member.rpartition(".")[2]):
            try:
                value = parse(value)
            except (ValueError, RecursionError) as error:
                raise FormatError(f"{sample['__key__']}.{member} cannot be parsed: {error}") from None
        with suppress(KeyError, IndexError, TypeError, ValueError):
            for key in keys:
                value = value[int(key) if isinstance(value, list) else key]
            return value
    members = some(list(sample)[1:], 10)
    raise FormatError(
        f"{sample['__key__']!r} has no {some(choices)} for {field!r}. Its members are {members}."
    )


def _members(read: Callable[[int, int], bytes], *, whole: bool) -> Iterator[Member]:
    """The files and links that `read(offset, length)` holds. A `whole` archive must end in zeros."""
    start = at = 0
    extended: dict[bytes, bytes] = {}
    ended = True
    while header := read(at, _BLOCK):
        at += _BLOCK
        if ended := _ZEROS.startswith(header) and start == at - _BLOCK:  # `cat` may have added an archive.
            padding = read(at, _PADDING_BYTES)
            start = at = at + (len(padding) - len(padding.lstrip(b"\0"))) // _BLOCK * _BLOCK
            continue
        kind, size = header[156:157], _checked_size(header, at - _BLOCK)
        if kind in _LONG_NAME + _PAX + _OTHER_EXTENDED:
            if size > _MOST_EXTENDED_BYTES:
                raise FormatError(f"the extended header at byte {at - _BLOCK} claims {size} bytes")
            if kind == _LONG_NAME:
                extended[b"path"] = _text(read(at, size))
            elif kind in _PAX:
                extended |= _pax_fields(read(at, size), at)
            at += size + -size % _BLOCK
            continue
        more = kind == _SPARSE and header[482]
        while more:  # GNU's list of holes runs on, in blocks that the size does not count.
            more, at = any(read(at + 504, 1)), at + _BLOCK
        prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path")
        name = name or (prefix and prefix + b"/") + _text(header[:100])
        sparse = kind == _SPARSE or any(field.startswith(b"GNU.sparse.") for field in extended)
        flaw = "a link" if kind in _LINKS else "a sparse file" if sparse else None
        size = 0 if kind in b"123456" else int(extended.get(b"size", size))
        member = Member(name.decode("utf-8", "surrogateescape"), start, at, size, flaw)
        if kind in _FILES or flaw:
            yield member
        start = at = member.end
        extended = {}
    if whole and not ended:
        raise FormatError("the archive ends without its end marker, so it is cut short")


def _checked_size(header: bytes, at: int) -> int:
    # Adler-32's low half is one more than the sum of the bytes, if they are too few for it to wrap round.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(header[148:156])
    try:
        if len(header) == _BLOCK and total == _octal(header[148:156]):
            size = int.from_bytes(header[125:136]) if header[124] == 0x80 else _octal(header[124:136])
            if size >= 0:
                return size
    except ValueError:
        pass
    if not at:
        raise FormatError("this is not a tar archive, or its start is damaged")
    raise FormatError(f"the header at byte {at} is {'damaged' if len(header) == _BLOCK else 'cut short'}")


def _pax_fields(data: bytes, at: int) -> dict[bytes, bytes]:
    """A field is its own length in digits, a space, a name, "=", a value and a newline."""
    fields, start = {}, 0
    while start < len(data):
        digits = data[start : start + 8].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        name, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if not equals or (name == b"size" and not (value[:-1].isdigit() and len(value) < 20)):
            raise FormatError(f"the extended header at byte {at} is damaged")
        fields[name], start = value[:-1], end
    return fields


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _octal(field: bytes) -> int:
    return int(_text(field).strip() or b"0", 8)
