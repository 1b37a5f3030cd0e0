"""Rewrites of a recipe that leave its output as it is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from headrace.plan import recipe as r
from headrace.transforms import DecodeImage
from headrace.transforms.random import salt_of


def salted(operations: Sequence[r.Operation]) -> list[r.Operation]:
    """Give each function its salt. A built-in's draws do not change when other kinds of step come or go."""
    seen: Counter[str] = Counter()
    result = list(operations)
    for index, operation in enumerate(operations):
        if isinstance(operation, r.Function):
            kind = (
                type(operation.fn).__name__
                if isinstance(operation, r.Map) and operation.built_in
                else "function"
            )
            result[index] = replace(operation, salt=salt_of(kind, seen[kind]))
            seen[kind] += 1
    return result


def hoisted(operations: Sequence[r.Operation]) -> list[r.Operation]:
    """Move built-ins from just after a batch to just before it, where they fuse with those that made it."""
    result: list[r.Operation] = []
    for operation in operations:
        place = len(result)
        if _can_move(operation):
            passable = r.Repeat | r.Take | r.Skip | r.Prefetch
            at = next((at for at in reversed(range(place)) if not isinstance(result[at], passable)), None)
            batch = None if at is None else result[at]
            if at is not None and isinstance(batch, r.Batch) and batch.pad_value is batch.collate is None:
                place = at
        result.insert(place, operation)
    return result


def _can_move(operation: r.Operation) -> bool:
    # Not a decoder: its errors are single samples', and before the batch they could be skipped.
    return (
        isinstance(operation, r.Map)
        and operation.built_in
        and operation.on is None
        and not isinstance(operation.fn, DecodeImage)
    )
