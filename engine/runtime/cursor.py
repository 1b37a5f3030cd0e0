"""Cursors whose numbers carry notes, and their form in a saved state.

An array of cursors has the dtype `object` once it holds a `Noted`. A note therefore lives for just as long as
some item's cursor refers to it. Code that builds such an array must take the dtype from the cursors it has.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.runtime.values import copied

Cursor = tuple[Any, ...]
"""Each entry is an int or a `Noted`."""
ALL_DRAWS = 2**53  # More than a mix makes in an epoch, and still exact in any reader of JSON.


@dataclass(slots=True)
class Noted:
    """A cursor's number, with a value that its stage gets back as `Context.note` on a resume."""

    number: int
    note: Any
    """Fit for JSON, and never changed afterwards."""
    needed: bool = True
    """The number alone would resume wrongly, so the state gets format version 2."""

    def saved(self) -> Any:
        """The note for a state. A subclass can override this to do the work only when a state is taken."""
        return self.note

    def __reduce__(self) -> tuple[Any, ...]:
        return Noted, (self.number, self.saved(), self.needed)


class Deferred(Noted):
    """Its `note` is a function from the number to the note, which is called only when a state is taken."""

    __slots__ = ()

    def saved(self) -> Any:
        return self.note(self.number)


class Reaching(Noted):
    """Its `note` is the cursor of the furthest item that its stage has read."""

    __slots__ = ()

    def saved(self) -> Any:
        return reach(self.note)


def reach(cursor: Iterable[Any], *, ended: str | None = None) -> dict[str, Any]:
    """For the note of a stage that reads its input again on a resume, and has read up to `cursor`.

    "reach" has the epoch and the count of draws of each earlier mix, so that new weights can start after
    those draws. "streams" has the epoch, the count, the rank and the checksum of each stream, which its
    replay must arrive at. "ended" names the stages that have met the end of their input, so that no more
    items may come to them. A stage that has met it passes its own name.
    """
    draws: dict[str, list[int]] = {}
    streams: dict[str, list[int]] = {}
    names = [ended] if ended else []
    for note in (entry.saved() for entry in cursor if isinstance(entry, Noted)):
        match note:
            case {"ended": list(earlier)}:
                names += [name for name in earlier if name not in names]
        match note:
            case {"reach": dict(mixes)}:
                for mix, place in mixes.items():
                    match place:
                        case [int(epoch), int(count)]:
                            draws[mix] = max(draws.get(mix, []), [epoch, ALL_DRAWS if ended else count])
        match note:
            case {"streams": dict(places)}:
                for stream, place in places.items():
                    match place:
                        case [int(), int(), int(), int()]:
                            streams[stream] = max(streams.get(stream, []), list(place))
    return {key: value for key, value in [("reach", draws), ("streams", streams), ("ended", names)] if value}


def column(entries: Sequence[Any]) -> NDArray[Any]:
    """Entries as an array, such as `Chunk.counted` takes."""
    return np.fromiter(entries, object, len(entries))


def number_of(entry: Any) -> int:
    return entry.number if isinstance(entry, Noted) else int(entry)


def needs_notes(cursor: Iterable[Any]) -> bool:
    return any(isinstance(entry, Noted) and entry.needed for entry in cursor)


def encode(cursor: Sequence[Any]) -> dict[str, Any]:
    """The keys of a state: the numbers, and any notes by their places."""
    notes = {str(at): entry.saved() for at, entry in enumerate(cursor) if isinstance(entry, Noted)}
    return {"cursor": list(map(number_of, cursor)), **({"notes": copied(notes)} if notes else {})}


def decode(saved: Mapping[str, Any], *, needed: bool) -> Cursor:
    """The inverse of `encode`. It raises ValueError if `saved` is damaged."""
    numbers, notes = saved.get("cursor"), saved.get("notes", {})
    if not isinstance(numbers, list) or not all(type(each) is int and 0 <= each < 2**62 for each in numbers):
        raise ValueError(f"the state is damaged: its cursor is {numbers!r:.200}")
    if not isinstance(notes, Mapping) or not notes.keys() <= set(map(str, range(len(numbers)))):
        raise ValueError(f"the state is damaged: its notes are {notes!r:.200}")
    return tuple(
        Noted(number, copied(notes[str(at)]), needed) if str(at) in notes else number
        for at, number in enumerate(numbers)
    )
