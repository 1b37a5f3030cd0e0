"""Tar archives in WebDataset's convention: neighbours whose names agree up to the first dot are a sample."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, cast

import numpy as np

from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES
from headrace.formats.storage.file_records import ScannedFiles
from headrace.formats.storage.indexed import Damage
from headrace.formats.storage.versions import CHANGED
from headrace.formats.tar_members import Member, members

_SAMPLES_AT_ONCE = 256
_KEYS_REMEMBERED = 100_000

Group = dict[str, Member]
"""A sample's members, by extension."""


class Tar(ScannedFiles):
    """`{"__key__": str, extension: bytes, ...}` for each run of members that share a name."""

    _kind = "tar"

    def _find(self, contents: Contents) -> Iterator[Ids | Damage]:
        for is_damage, run in groupby(_spans(contents), lambda found: isinstance(found, Damage)):
            while found := list(islice(run, _SAMPLES_AT_ONCE)):
                yield from cast(list[Damage], found) if is_damage else [np.array(found)]

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return list(map(_sample, records))


def _spans(contents: Contents) -> Iterator[tuple[int, int] | Damage]:
    seen: dict[str, tuple[str, ...]] = {}
    key, group, end = "", Group(), 0
    try:
        for member in members(contents.read, whole=True):
            name = _split(member.name)
            if group and name and name[0] != key:
                yield _span(key, group, seen)
                group = {}
            if name and name[1] in group:  # Only the later would be seen.
                group[name[1]] = group[name[1]]._replace(flaw="there twice")
            elif name:
                key, group[name[1]] = name[0], member
            if member.size > MAX_RECORD_BYTES:
                raise FormatError(f"{member.name!r} is over the limit of {MAX_RECORD_BYTES >> 30} GiB")
            if contents.reach(end := member.end) < end:
                raise FormatError(f"the archive ends inside {member.name!r}")
    except FormatError as error:
        # What is lost may belong to the sample in hand.
        start = min((member.start for member in group.values()), default=end)
        yield Damage((start, 0), f"{error}. Copy the file again, or leave it out with a glob.")
    else:
        yield from [_span(key, group, seen)] if group else []


def _span(key: str, group: Group, seen: dict[str, tuple[str, ...]]) -> tuple[int, int] | Damage:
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
    with suppress(FormatError):  # The scan found these headers to be good.
        for member in members(lambda offset, length: record[offset : offset + length], whole=False):
            if name := _split(member.name):
                if sample.setdefault("__key__", name[0]) != name[0]:
                    break
                sample[name[1]], end = record[member.data : member.data + member.size], member.end
    if end != len(record):
        raise FormatError(f"the file {CHANGED}")
    return sample
