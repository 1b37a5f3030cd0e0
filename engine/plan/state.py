"""Saved states. A run's has a cursor, and enough about the data and the recipe to tell when it does not fit.

A Loader's has an epoch, and the state of a run within that epoch.
"""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from headrace.plan.contents import sample_contents
from headrace.plan.recipe import Op, Recipe
from headrace.runtime.cursor import Cursor, Noted, decode, encode, needs_notes
from headrace.runtime.epochs import Position

VERSION = 1
NEWER_VERSION = 2
"""That of a state which a reader of version 1 alone would misread."""
LOADER_VERSION = 1
_EPOCHS = 2**40  # An endless repeat numbers a million epochs for each, and those must fit in an int64.
_FIELDS = {"seed": int, "data": str, "recipe": str, "cursor": list}


def identity(recipe: Recipe) -> dict[str, Any]:
    """A state, less its cursor."""
    known, contents = description(recipe), sample_contents(recipe)
    mixes = [settings for part, _ in recipe.parts() if (settings := part.start.settings())]
    ranks = dict.fromkeys(filter(None, (op.rank_token(before, later) for op, before, later in recipe.walk())))
    counts = [op.saved_count() for op, _, _ in recipe.walk() if hasattr(op, "saved_count")]
    optional = {"contents": contents, "mixes": mixes, "ranks": ", ".join(ranks), "counts": counts}
    # After a change at a resume, the items depend on the earlier weights or count too.
    changed = any("phases" in each for each in mixes) or any(isinstance(each, list) for each in counts)
    version = NEWER_VERSION if changed else VERSION
    return {"version": version, **known, **{name: value for name, value in optional.items() if value}}


def description(recipe: Recipe) -> dict[str, Any]:
    """What the cursor's meaning depends on. Maps may change, as may a size that nothing later counts in."""
    shaping = shaping_operations(recipe)
    tokens = (operation.state_token(shaping[at + 1 :]) for at, operation in enumerate(shaping))
    return {"seed": recipe.seed, "data": recipe.start.data_token(), "recipe": " ".join(filter(None, tokens))}


def shaping_operations(recipe: Recipe) -> list[Op]:
    shaping: list[Op] = []
    for operation in recipe.arranged():
        if operation.shapes_cursor(recipe, shaping):
            shaping.append(operation)
    return shaping


def checked_epoch(epoch: Any) -> int:
    if not isinstance(epoch, Integral) or isinstance(epoch, bool) or not 0 <= int(epoch) < _EPOCHS:
        raise ValueError(f"an epoch must be a whole number from 0 to {_EPOCHS - 1}, not {epoch!r:.200}")
    return int(epoch)


def epoch_of(state: Mapping[str, Any] | None, wanted: Any) -> int:
    """The epoch that a run starts at. A state names its own, unless that is 0."""
    wanted = checked_epoch(wanted)
    saved = wanted if state is None else checked_epoch(state.get("epoch", 0))
    if wanted not in (0, saved):
        raise ValueError(f"the state does not fit: it was saved with epoch {saved}, not {wanted}")
    return saved


def check_format(state: Any) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"state must be what Run.state_dict() gave, not {state!r:.200}")
    if state["version"] not in (VERSION, NEWER_VERSION):
        raise ValueError(
            f"the state has format version {state['version']!r}, "
            f"but this release reads {VERSION} and {NEWER_VERSION}"
        )
    for name, kind in _FIELDS.items():
        if not isinstance(state.get(name), kind):
            raise ValueError(f"the state is damaged: its {name!r} is {state.get(name)!r:.200}")
    decode(state, needed=False)
    heads = state.get("heads", [])
    if not isinstance(heads, list) or not all(isinstance(head, str) for head in heads):
        raise ValueError(f"the state is damaged: its 'heads' is {heads!r:.200}")


def cursor_of(state: Mapping[str, Any], ours: Mapping[str, Any], width: int) -> Cursor:
    if state["cursor"] and state.get("ranks", ours.get("ranks")) != ours.get("ranks"):
        raise ValueError(
            f"the state does not fit: it was saved on rank {state['ranks']!s:.200}, and the ranks are not at "
            "the same place in the data. Load each rank's own state, at the same world size."
        )
    for name in ("seed", "data", "recipe"):
        if state[name] != ours[name]:
            raise ValueError(
                f"the state does not fit: it was saved with {name} {state[name]!r}, not {ours[name]!r}"
            )
    if "contents" in state and "contents" in ours and state["contents"] != ours["contents"]:
        raise ValueError(
            "the state does not fit: it was saved with other data of the same size, or in another order. "
            "If every sample still has its place, delete the state's key 'contents'."
        )
    if len(state["cursor"]) not in (0, width):
        raise ValueError(
            f"the state does not fit: its cursor has {len(state['cursor'])} numbers, not {width}"
        )
    cursor = decode(state, needed=state["version"] == NEWER_VERSION)
    for entry in cursor if state.get("check_replays") is False else ():
        if isinstance(entry, Noted) and isinstance(entry.note, dict):
            entry.note.pop("streams", None)
    return cursor


def run_state(identity: Mapping[str, Any], position: Position) -> dict[str, Any]:
    """Less the epoch."""
    version = {"version": NEWER_VERSION} if needs_notes(position.cursor) else {}
    return {**identity, **version, **encode(position.cursor)}


def loader_state(position: Position, identity: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": LOADER_VERSION, "epoch": position.epoch, "run": run_state(identity, position)}


def loader_parts(state: Any) -> tuple[int, Mapping[str, Any]]:
    """The epoch and the run's state."""
    if isinstance(state, Mapping) and state.get("version", LOADER_VERSION) != LOADER_VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, but this release reads {LOADER_VERSION}"
        )
    if not isinstance(state, Mapping) or not {"version", "epoch", "run"} <= state.keys():
        raise ValueError(f"state must be what Loader.state_dict() gave, not {state!r:.200}")
    check_format(run := state["run"])
    return checked_epoch(state["epoch"]), run
