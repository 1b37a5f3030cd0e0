"""A Net's saved state."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.caffe.layer import Layer, title_of

_log = logging.getLogger("headrace")

VERSION = 1


def save(layers: Sequence[Layer], seed: int) -> dict[str, Any]:
    entries = [{"name": layer.name, "type": layer.type, "state": layer.state_dict()} for layer in layers]
    return {"version": VERSION, "seed": seed, "layers": entries}


def load(layers: Sequence[Layer], seed: int, state: Any) -> None:
    """All of it, or none."""
    before = save(layers, seed)
    _check(state, before)
    done: list[tuple[Layer, Any]] = []
    try:
        for layer, ours, theirs in zip(layers, before["layers"], state["layers"], strict=True):
            if theirs.get("state") is None:
                _log.warning("%s saves no state, so it goes on from where it is now.", title_of(layer))
            else:
                layer.load_state_dict(theirs["state"])
                done.append((layer, ours["state"]))
    except BaseException:
        for layer, earlier in done:
            layer.load_state_dict(earlier)
        raise


def _check(state: Any, ours: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"state must be what Net.state_dict() gave, not {state!r:.200}")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, but this release reads {VERSION}"
        )
    entries = state.get("layers")
    if not isinstance(entries, list) or not all(
        isinstance(entry, Mapping) and isinstance(entry.get("state", 0), Mapping | None) for entry in entries
    ):
        raise ValueError(f"the state is damaged, or not a Net's: its 'layers' is {entries!r:.200}")
    for name, saved, wanted in (
        ("seed", state.get("seed"), ours["seed"]),
        ("the layers", *([(e.get("name"), e.get("type")) for e in s["layers"]] for s in (state, ours))),
    ):
        if saved != wanted:
            raise ValueError(f"the state does not fit: it was saved with {name} {saved!r}, not {wanted!r}")
