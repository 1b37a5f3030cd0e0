"""Saving and restoring what decides a DataLoader's order: its samplers and their random generators."""

import base64
import copy
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from headrace.dataloader.readers import checksum
from headrace.dependencies import global_generators, is_generator
from headrace.workers.seeding import set_state, state_of

VERSION = 1
Snapshot = dict[str, dict[str, Any]]
"""The `generators`, the `counters` and the samplers' own `states`, each by its path from the loader."""

_TORCH_SAMPLERS = (BatchSampler, DistributedSampler, SequentialSampler)
_TORCH_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_SNAPSHOT = {"generators": dict, "counters": dict, "states": dict}
_STATE = {"epoch": int, "seed": int | None, "rank": int, "origin": int, "now": _SNAPSHOT}
_PLACE = {
    "fits": dict,
    "seed": int,
    "reuses": int,
    "next_epoch": int,
    "delivered": int,
    "drawn": int,
    "checksums": list,
    "opened": _SNAPSHOT,
    "started": _SNAPSHOT,
}


class Sampling:
    """A loader's samplers, or its IterableDataset, and the generators that they can draw from."""

    def __init__(self, loader: Any) -> None:
        self.streams = isinstance(loader.dataset, IterableDataset)
        self._root = ("dataset", loader.dataset) if self.streams else ("sampler", loader._index_sampler)
        self._generator = loader.generator
        self._initial = self._counters()
        self.origin = checksum(list(map(_origin, self._generators().items())))
        """A checksum of the generators' seeds, which is equal on ranks that were seeded alike."""

    def _parts(self) -> dict[str, Any]:
        return dict(_parts(*self._root, seen=set()))

    @property
    def has_only_torch_samplers(self) -> bool:
        return all(type(part) in _TORCH_SAMPLERS + _TORCH_RANDOM_SAMPLERS for part in self._parts().values())

    @property
    def can_read_ahead(self) -> bool:
        """Whether the samplers make all their draws at the start, so that reading ahead changes nothing."""
        return self.has_only_torch_samplers and not any(
            type(part) is RandomSampler
            and part.generator is not None
            and (part.replacement or part.num_samples > len(part.data_source))
            for part in self._parts().values()
        )

    @property
    def rank(self) -> int:
        for part in self._parts().values():
            if type(rank := getattr(part, "rank", None)) is int:
                return rank
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return int(torch.distributed.get_rank()) if distributed else 0

    def settings(self) -> dict[str, Any]:
        """The samplers' settings that give a position its meaning. They are the same on all ranks."""
        names = ("batch_size", "drop_last", "num_replicas", "seed", "shuffle", "replacement")
        return {
            f"{path}.{name}": value
            for path, part in self._parts().items()
            for name in (names if isinstance(part, _TORCH_SAMPLERS + _TORCH_RANDOM_SAMPLERS) else ())
            if type(value := getattr(part, name, None)) in (int, bool)
        }

    def _generators(self) -> dict[str, Any]:
        parts = self._parts()
        found = {} if self._generator is None else {"generator": self._generator}
        for path, part in parts.items():
            for name, value in getattr(part, "__dict__", {}).items():
                if is_generator(type(value)):
                    found[f"{path}.{name}"] = value
        if not self.streams and not self.has_only_torch_samplers:
            return found | dict(zip(("random", "numpy", "torch"), global_generators(), strict=True))
        unseeded = any(
            type(part) in _TORCH_RANDOM_SAMPLERS and part.generator is None for part in parts.values()
        )
        return found | ({"torch": torch.default_generator} if unseeded or self._generator is None else {})

    def _counters(self) -> dict[str, int]:
        return {
            f"{path}.{name}": value
            for path, part in self._parts().items()
            for owner in [*reversed(type(part).__mro__), part]  # A counter may start as a class attribute.
            for name, value in getattr(owner, "__dict__", {}).items()
            if type(value) is int
        }

    def epochs(self) -> dict[str, int]:
        """The `epoch` of each sampler or stream that has a `set_epoch`."""
        return {
            f"{path}.epoch": int(part.epoch)
            for path, part in self._parts().items()
            if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), int | np.integer)
        }

    def generator_states(self) -> dict[str, Any]:
        return {path: _state_of(generator) for path, generator in self._generators().items()}

    def set_generators(self, states: Mapping[str, Any]) -> None:
        for path, generator in self._generators().items():
            if path in states:
                _set_state(generator, states[path])

    def snapshot(self) -> Snapshot:
        # Only the integers that have changed are saved, since the others include a sampler's rank.
        counters = {path: n for path, n in self._counters().items() if n != self._initial.get(path)}
        # A stream's `state_dict` is of no use: it describes the last loop, or nothing if workers read it.
        samplers = {} if self.streams else self._parts()
        return {
            "generators": self.generator_states(),
            "counters": counters | self.epochs(),
            "states": {
                path: copy.deepcopy(part.state_dict())
                for path, part in samplers.items()
                if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
            },
        }

    def keep_unsaved(self, snapshot: Snapshot) -> None:
        """Keep the current value of each counter that `snapshot` lacks, as one set before the first loop."""
        self._initial |= {path: n for path, n in self._counters().items() if path not in snapshot["counters"]}

    def restore(self, snapshot: Snapshot) -> None:
        parts, current = self._parts(), self._counters() | self.epochs()
        for path, number in (self._initial | snapshot["counters"]).items():
            owner, _, name = path.rpartition(".")
            if owner in parts and current.get(path) != number:
                if name == "epoch" and hasattr(parts[owner], "set_epoch"):
                    parts[owner].set_epoch(number)
                else:
                    setattr(parts[owner], name, number)
        for path, state in snapshot["states"].items():
            if not hasattr(parts.get(path), "load_state_dict"):
                raise ValueError("the state does not fit: it was saved with a sampler that has a state_dict")
            parts[path].load_state_dict(copy.deepcopy(state))
        self.set_generators(snapshot["generators"])


def checked(state: Any) -> dict[str, Any]:
    """A copy of `state`, or a ValueError if it is malformed."""
    if not isinstance(state, Mapping) or not {"version", "now", "place"} <= state.keys():
        raise ValueError(f"state must be what DataLoader.state_dict() gave, not {state!r:.200}")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, but this release reads {VERSION}"
        )
    _check_fields(state, _STATE if state["place"] is None else _STATE | {"place": _PLACE})
    return copy.deepcopy(dict(state))


def _check_fields(state: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    for name, kind in fields.items():
        value = state.get(name, ...)
        if isinstance(kind, dict) and isinstance(value, Mapping):
            _check_fields(value, kind)
        elif isinstance(kind, dict) or not isinstance(value, kind) or (type(value) is int and value < 0):
            raise ValueError(f"the state is damaged: its {name!r} is {state.get(name)!r:.200}")


def _parts(path: str, part: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """An object, and the samplers or streams that it wraps, each with its path from the loader."""
    seen.add(id(part))
    yield path, part
    for name, value in getattr(part, "__dict__", {}).items():
        # A sampler may be any iterable, so often only its name identifies it.
        named_sampler = "sampler" in f"{name} {type(value).__name__}".lower() and hasattr(value, "__len__")
        wrapped = isinstance(value, Sampler | IterableDataset) or named_sampler or name == "sampler"
        if wrapped and id(value) not in seen and value is not None:
            yield from _parts(f"{path}.{name}", value, seen)


def _origin(entry: tuple[str, Any]) -> Any:
    path, generator = entry
    if path in ("random", "numpy"):  # These do not remember their seeds, so only torch's is compared.
        return None
    return generator.initial_seed() if isinstance(generator, torch.Generator) else _state_of(generator)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return base64.b64encode(zlib.compress(state_of(generator), 1)).decode()
    return _listed(state_of(generator))


def _set_state(generator: Any, state: Any) -> None:
    try:
        if isinstance(generator, torch.Generator):
            state = np.frombuffer(zlib.decompress(base64.b64decode(state)), np.uint8).copy()
        elif isinstance(generator, random.Random):
            state = state[0], tuple(state[1]), state[2]
        set_state(generator, state)
    except Exception as error:
        raise ValueError(f"the state does not fit: a generator refuses its part of it ({error})") from error


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _listed(value) for name, value in state.items()}
    if isinstance(state, tuple):
        return [list(part) if isinstance(part, tuple) else part for part in state]
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
