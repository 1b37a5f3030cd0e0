"""A run's saved state: a cursor, and enough about the data and the recipe to tell when it does not fit."""

import hashlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from headrace.formats.source import Source
from headrace.formats.storage.stored import Stored
from headrace.plan import recipe as r
from headrace.plan.caching import by_sample
from headrace.plan.contents import sample_contents
from headrace.plan.rewrite import hoisted

VERSION = 1
_EPOCHS = 2**40  # An endless repeat numbers a million epochs for each, and those must fit in an int64.
_FIELDS = {"seed": int, "data": str, "recipe": str, "cursor": list}


def identity(recipe: r.Recipe) -> dict[str, Any]:
    """A state, less its cursor."""
    contents = sample_contents(recipe)
    return _description(recipe) | ({"contents": contents} if contents else {})


def _description(recipe: r.Recipe) -> dict[str, Any]:
    source, data = recipe.source, "stream"
    if isinstance(source, r.Mixture):
        parts = repr([source.weights, *([*_description(part).values()][1:] for part in source.recipes)])
        data = f"a mix of {len(source.recipes)} ({hashlib.sha256(parts.encode()).hexdigest()[:16]})"
    elif isinstance(source, Stored) and source.scans:  # Its length may not be known yet.
        data = f"records ({source.fingerprint()})"
    elif recipe.indexed:
        data = f"{len(source)} samples"
        data += f" ({mark})" if isinstance(source, Source) and (mark := source.fingerprint()) else ""
    return {"version": VERSION, "seed": recipe.seed, "data": data, "recipe": _outline(recipe)}


def _outline(recipe: r.Recipe) -> str:
    """What the cursor's meaning depends on. Maps may change, as may a size that nothing later counts in."""
    shaping: list[r.Operation] = []
    for operation in hoisted(recipe.operations):
        invisible = isinstance(operation, r.Cache) and by_sample(recipe, shaping)
        if not invisible and not isinstance(operation, r.Map | r.Select | r.Prefetch | r.ToDevice):
            shaping.append(operation)
    words = []
    for index, operation in enumerate(shaping):
        later = shaping[index + 1 :]
        free = all(isinstance(op, r.Repeat | r.Batch) for op in later)
        match operation:
            case r.Shuffle(buffer):
                words.append(f"shuffle({buffer or ''})")
            case r.Sample(np.ndarray() as indices):
                words.append(f"sample({hashlib.sha256(indices.astype('<i8').data).hexdigest()[:16]})")
            case r.Shard(last=last):
                rank, size = operation.resolved()
                in_step = not any(isinstance(op, r.Filter | r.FlatMap | r.Stage) for op in later)
                words.append(f"shard({last})" if free else f"shard({last},{'' if in_step else rank}/{size})")
            case r.Repeat(count):
                numbers_epochs = any(isinstance(op, r.Repeat | r.Sample) for op in later)
                words.append(f"repeat({count if numbers_epochs else ''})")
            case r.Take(count) | r.Skip(count):
                words.append(f"{type(operation).__name__.lower()}({count})")
            case r.Batch(size, last):
                words += [] if free else [f"batch({size},{last})"]
            case _:
                words.append(type(operation).__name__.lower())
    return " ".join(words)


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
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, but this release reads {VERSION}"
        )
    for name, kind in _FIELDS.items():
        if not isinstance(state.get(name), kind):
            raise ValueError(f"the state is damaged: its {name!r} is {state.get(name)!r:.200}")
    if not all(type(number) is int and 0 <= number < 2**62 for number in state["cursor"]):
        raise ValueError(f"the state is damaged: its cursor is {state['cursor']!r:.200}")


def cursor_of(state: Mapping[str, Any], ours: Mapping[str, Any], width: int) -> tuple[int, ...]:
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
    return tuple(state["cursor"])
