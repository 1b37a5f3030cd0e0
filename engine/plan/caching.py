"""Which store a cache uses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.channels.failure import describe
from headrace.formats.source import Source
from headrace.formats.storage.stored import Stored
from headrace.memory.stores import DiskStore, MemoryStore, Store
from headrace.plan import recipe as r
from headrace.plan.digest import digest

_DATED_SAMPLES = 10_000


def by_sample(recipe: r.Recipe, before: Sequence[r.Operation]) -> bool:
    """Whether each item that reaches the cache comes of one sample that can be asked for again."""
    return recipe.indexed and not any(isinstance(op, r.Batch | r.Stage) for op in before)


def store_of(cache: r.Cache, recipe: r.Recipe, before: Sequence[r.Operation]) -> Store:
    if cache.path is None:
        return MemoryStore(cache.memory)
    if by_sample(recipe, before):  # Then the order is no part of it, and every rank can use every sample.
        before = [op for op in before if isinstance(op, r.Function | r.Select)]
    try:
        name = digest(_contents(replace(recipe, operations=tuple(before))))
    except Exception as error:
        raise ValueError(
            f"a cache on disk is named after its source and steps, and these cannot be examined: "
            f"{describe(error)}. Open such handles when they are first used, or cache in memory."
        ) from error
    return DiskStore(cache.path / name)


def _contents(recipe: r.Recipe) -> list[Any]:
    """All that decides what a recipe yields, and nothing about where it runs."""
    source = recipe.source
    if isinstance(source, r.Mixture):
        source = [source.weights, *map(_contents, source.recipes)]
    contents = [recipe.seed, source, _marks(source) if isinstance(source, Source) else ""]
    for operation in recipe.operations:
        if isinstance(operation, r.Function):
            contents.append((type(operation).__name__, operation.fn, operation.rng))
        elif isinstance(operation, r.Shard):
            contents.append((operation.last, *operation.resolved()))
        elif not isinstance(operation, r.Prefetch | r.Cache):
            contents.append(operation)
    return contents


def _marks(source: Source) -> str:
    """Its fingerprint, and the dates of its files: of a large source, those of evenly spaced samples."""
    files: Iterable[Any]
    if isinstance(source, Stored):
        files = source.files()
    else:
        ids = np.arange(0, len(source), len(source) // _DATED_SAMPLES + 1)
        files = dict.fromkeys(file for file, _, _ in source.locate(ids))
    dates = source._file_access.dates(files) if (files := list(files)) else []
    return " ".join([source.fingerprint(), *dates])
