"""Rewrites of a recipe that leave its output as it is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from headrace.plan import recipe as r
from headrace.transforms import DecodeImage
from headrace.transforms.random import salt_of
from headrace.transforms.transform import Transform


def salted(operations: Sequence[r.Operation]) -> list[r.Operation]:
    """Give each function its salt. A built-in's draws do not change when other kinds of step come or go."""
    seen: Counter[str] = Counter()
    result = list(operations)
    for index, operation in enumerate(operations):
        if isinstance(operation, r.Function):
            built_in = isinstance(operation, r.Map) and operation.built_in
            kind = type(operation.fn).__name__ if built_in else "function"
            result[index] = replace(operation, salt=salt_of(kind, seen[kind]))
            seen[kind] += 1
    return result


def hoisted(operations: Sequence[r.Operation]) -> list[r.Operation]:
    """Move built-ins from just after a batch to just before it, where they fuse with those that made it.

    A cache moves before steps that only arrange samples, so that each epoch arranges them anew.
    """
    result: list[r.Operation] = []
    for operation in operations:
        place = len(result)
        if isinstance(operation, r.Cache):
            while place and _only_arranges(result[place - 1]):
                place -= 1
            result.insert(place, operation)
            continue
        while place and isinstance(result[place - 1], r.Repeat | r.Take | r.Skip | r.Prefetch):
            place -= 1
        if place and _only_stacks(result[place - 1]) and isinstance(operation, r.Map) and _fuses(operation):
            result.insert(place - 1, replace(operation, moved=True))
        else:
            result.append(operation)
    return result


def _only_arranges(operation: r.Operation) -> bool:
    if isinstance(operation, r.Batch):
        return operation.collate is None
    return isinstance(operation, r.Shuffle | r.Repeat | r.Prefetch | r.ToDevice)


def _only_stacks(operation: r.Operation) -> bool:
    return isinstance(operation, r.Batch) and operation.pad_value is None and operation.collate is None


def _fuses(operation: r.Map) -> bool:
    fn = operation.fn
    # Not a decoder: after the batch, images of unequal sizes stay a list.
    by_sample = isinstance(fn, Transform) and not fn.mixes_rows and not isinstance(fn, DecodeImage)
    return by_sample and operation.on is None
