"""A Loader's saved state: an epoch, and the state of a run within it."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from headrace.plan import state as states
from headrace.stages.epochs import Place

VERSION = 1
_EPOCHS = 2**40  # An endless repeat numbers a million epochs for each, and those must fit in an int64.


def checked_epoch(epoch: Any) -> int:
    if not isinstance(epoch, Integral) or isinstance(epoch, bool) or not 0 <= int(epoch) < _EPOCHS:
        raise ValueError(f"an epoch must be a whole number from 0 to {_EPOCHS - 1}, not {epoch!r:.200}")
    return int(epoch)


def state_at(place: Place, identity: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, "epoch": place.epoch, "run": {**identity, "cursor": list(place.cursor)}}


def place_in(state: Any, identity: Mapping[str, Any]) -> Place:
    if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, but this release reads {VERSION}"
        )
    if not isinstance(state, Mapping) or not {"version", "epoch", "run"} <= state.keys():
        raise ValueError(f"state must be what Loader.state_dict() gave, not {state!r:.200}")
    states.check_format(run := state["run"])
    # How long a cursor should be is known only once the plan is compiled, and is checked then.
    return Place(checked_epoch(state["epoch"]), states.cursor_of(run, identity, len(run["cursor"])))
