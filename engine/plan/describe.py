"""A recipe, and the plan that it compiles to, in words."""

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import groupby
from typing import Any

import numpy as np

from headrace.formats.source import Source
from headrace.memory.arena import Arena
from headrace.memory.device import Transfers
from headrace.memory.devices import current_index, open_device
from headrace.plan import recipe as r
from headrace.plan.caching import by_sample
from headrace.plan.compile import compile_recipe
from headrace.plan.rewrite import hoisted
from headrace.stages.chain import Stage
from headrace.stages.hop import Hop
from headrace.stages.lister import Lister
from headrace.stages.transformer import Fused
from headrace.transforms.transform import Transform
from headrace.workers.cluster import attached
from headrace.workers.job import AUTO

_LINE = 100

_PLACES = {
    "process": "in processes, {} at once",
    "ray": "in Ray actors, {} at once",
    "thread": "on threads, {} at once",
    "loop": "on the loop, {} at once",
    "device": "on CUDA streams, {} at once",
    "inline": "in the consumer's thread",
}
_STAGES = {
    "StreamLister": "lister: reads the stream in order",
    "Lookup": "cache: marks the samples that it has, which the next steps pass over",
    "Recording": "cache: records one pass of all the above, and plays it back",
    "Mixer": "mix: draws from the pipelines above",
    "Screen": "on_error: applies to bad samples here",
    "Batcher": "batcher: cuts the rows into batches",
    "Flatten": "flat_map: lays out the new items",
    "Window": "shuffle: through a buffer",
    "Take": "take: counts items",
    "Skip": "skip: makes items, and drops them",
    "Shard": "shard: makes every rank's items, and drops the others'",
    "Repeat": "repeat: runs all the above again for each epoch, with no pause between",
    "Pusher": "pusher: hands items to the consumer",
}


def recipe_text(recipe: r.Recipe) -> str:
    """As it would be written. It reads nothing."""
    source = recipe.source
    if isinstance(source, r.Mixture):
        pipes = ", ".join(map(recipe_text, source.recipes))
        parts = [f"mix([{pipes}], {list(source.weights)}, seed={recipe.seed})"]
    else:
        parts = [_call("Pipeline", _source_text(source), seed=recipe.seed, on=recipe.on)]
    for _, operations in groupby(recipe.operations, _map_options):
        parts.append(f".{_operation_text(*operations)}")
    return ("" if sum(map(len, parts)) <= _LINE else "\n    ").join(parts)


def _map_options(operation: r.Operation) -> object:
    """Maps that agree in these are written as one."""
    return (operation.on, operation.concurrency, operation.rng) if isinstance(operation, r.Map) else object()


def _operation_text(operation: r.Operation, *more: Any) -> str:
    match operation:
        case r.Function(_, on, concurrency, rng):
            name = "flat_map" if isinstance(operation, r.FlatMap) else type(operation).__name__.lower()
            fns = (_text(each.fn) for each in [operation, *more])
            count = "auto" if concurrency == AUTO else concurrency
            return _call(name, *fns, on=on, concurrency=count, rng=rng or None)
        case r.Batch(size, last, max_wait, pad_value, collate):
            last_given = None if last == "keep" else last
            return _call(
                "batch", str(size), last=last_given, max_wait=max_wait, pad_value=pad_value, collate=collate
            )
        case r.Shard(rank, world_size, last):
            return _call("shard", rank=rank, world_size=world_size, last=None if last == "pad" else last)
        case r.Select(fields) if isinstance(fields, Mapping):
            return _call("select", **fields)
        case r.Select(fields):
            return _call("select", *map(_text, fields))
        case r.Cache(path):
            return _call("cache", *([repr(str(path))] if path else []))
    (value,) = vars(operation).values()
    name = "to_device" if isinstance(operation, r.ToDevice) else type(operation).__name__.lower()
    return _call(name, *([] if value is None else [_text(value)]))


def _call(name: str, /, *arguments: str, **keywords: Any) -> str:
    given = (f"{keyword}={_text(value)}" for keyword, value in keywords.items() if value is not None)
    return f"{name}({', '.join([*arguments, *given])})"


def _source_text(source: Any) -> str:
    if isinstance(source, range) or (
        isinstance(source, Source) and type(source).__repr__ is not object.__repr__
    ):
        return repr(source)
    if isinstance(source, list | tuple):
        return f"<{type(source).__name__} of {len(source):,}>"
    return (
        _text(source) if isinstance(source, np.ndarray) or callable(source) else f"<{type(source).__name__}>"
    )


def _text(value: Any) -> str:
    if isinstance(value, Transform):
        fields = sorted(dataclasses.fields(value), key=lambda field: field.kw_only is True)
        given = {field: _text(getattr(value, field.name)) for field in fields if field.repr}
        words = (
            text if field.default is dataclasses.MISSING and not field.kw_only else f"{field.name}={text}"
            for field, text in given.items()
            if text != _text(field.default)
        )
        return _call(type(value).__name__, *words)
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 4 else f"<{value.dtype} array of shape {value.shape}>"
    return r.name_of(value) if callable(value) else reprlib.repr(value)


def plan_text(recipe: r.Recipe, workers: int) -> str:
    name = next((op.device for op in recipe.operations if isinstance(op, r.ToDevice)), "cpu")
    with ExitStack() as resources:
        transfers = None
        if name != "cpu" and (device := open_device(name, current_index())):
            transfers = Transfers(device, resources.enter_context(closing(Arena())))
            resources.callback(transfers.close)
        plan = compile_recipe(recipe, workers, True, transfers)
        for closer in plan.closers:
            closer()
    lines = [recipe_text(recipe), ""]
    for number, stage in enumerate(plan.made, 1):
        first, *rest = _stage_lines(stage)
        lines += [f"{number:>2}. {first}", *(f"      {line}" for line in rest)]
    return "\n".join([*lines, "", f"Resume: {_resuming(recipe)}."])


def _stage_lines(stage: Stage) -> Iterator[str]:
    if isinstance(stage, Hop):
        unknown = stage.on == "ray" and not attached() and not any(step.concurrency for step in stage.steps)
        yield _PLACES[stage.on].format("one for each CPU" if unknown else stage.pace.width) + ":"
        for step in stage.steps:
            fused = isinstance(step, Fused) and len(step.transforms) > 1
            moved = step.moved if isinstance(step, Fused) else 0
            notes = [
                *["fused"] * fused,
                *[f"the last {moved} moved before the batch"] * bool(moved),
                *["writes into the batch"] * step.fills_batch,
            ]
            yield step.name + (f" [{'; '.join(notes)}]" if notes else "")
    elif isinstance(stage, Lister):
        folded = " -> ".join(stage.order.steps) or "the source's own"
        yield f"lister: computes the order ({folded}){', indexing as it goes' if stage.frontier else ''}"
    else:
        yield _STAGES.get(type(stage).__name__) or f"{stage.meter.works[0].name}: on the loop"


def _resuming(recipe: r.Recipe) -> str:
    operations = hoisted(recipe.operations)
    if recipe.one_shot:
        return "restores the counters only, since the stream can be read only once"
    for at, operation in reversed([*enumerate(operations)]):
        name = _operation_text(operation)
        if isinstance(operation, r.Cache) and not by_sample(recipe, operations[:at]):
            return f"seeks in the recording of {name} if that is whole, and else replays the epoch"
        if isinstance(operation, r.Stage) or (isinstance(operation, r.Shuffle) and operation.buffer):
            repeats = any(isinstance(op, r.Repeat) for op in operations[:at])
            return f"replays the {'whole run' if repeats else 'epoch'} so far, because of {name}"
    if isinstance(recipe.source, r.Mixture):
        return "; ".join(f"pipeline {at} {_resuming(part)}" for at, part in enumerate(recipe.source.recipes))
    if recipe.indexed:
        return "seeks to its place, and reads no earlier sample"
    return "replays the epoch so far, because the source is a stream"
