"""A Loader's saved state: an epoch, and the state of a run within it."""

from collections.abc import Mapping
from typing import Any

from headrace.plan import state as states
from headrace.stages.epochs import Place

VERSION = 1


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
    return Place(states.checked_epoch(state["epoch"]), states.cursor_of(run, identity, len(run["cursor"])))
