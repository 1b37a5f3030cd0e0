"""`bucket`: padded batches of items of like lengths."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.ops.pack.windows import WINDOW, Documents, Progress, Spans, Windowed, WindowStage, has_tokens
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op
from headrace.plan.text import call_text
from headrace.runtime.chunk import Chunk, bytes_per_item
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Context
from headrace.runtime.step import Job, Step
from headrace.stages.batcher import Collate, Pieces
from headrace.stages.collation import ImageFields
from headrace.transforms.random import derive

_BATCHES = 64  # A window has the tokens of this many full batches.
_WEIGHED = 8


@dataclass(frozen=True)
class Bucket(Windowed):
    budget: int

    name = "bucket"

    def items_held(self, outputs: int) -> int:
        return (outputs - 1) * min(self.window, self.budget) + self.window

    def build(self, planner: Planner) -> None:
        self.add_stage(planner, _Bucketable(self), _Bucketer)
        planner.batched, planner.borrowed, planner.collated = True, False, True
        planner.steps.append(_Pad(self, planner.later_images()))

    def state_token(self, later: Sequence[Op]) -> str:
        return f"bucket({self.budget},{self.field},{self.window})"

    def describe(self) -> str:
        return call_text(
            "bucket",
            str(self.budget),
            field=None if self.field == "input_ids" else self.field,
            pad_value=self.pad_value or None,
            window=None if self.window == WINDOW else self.window,
        )


class _Bucketable(Documents):
    def document(self, item: Any) -> dict[Hashable, Any]:
        document = super().document(item)
        if "lengths" in document and not np.array_equal(document["lengths"], len(document[self._op.field])):
            raise ValueError("bucket would replace the sample's own field 'lengths'. Rename it with select")
        return document


class _Bucketer(WindowStage):
    summary = "bucket: sorts each window by length, and cuts it into batches"

    def __init__(self, op: Bucket, planner: Planner) -> None:
        super().__init__(op, planner)
        self._budget, self.most_tokens, self._seed = op.budget, _BATCHES * op.budget, planner.seeds("Bucket")

    async def arrange(
        self, window: Spans, progress: Progress, context: Context, *, last: bool
    ) -> tuple[Chunk, Spans]:
        groups = _groups(window.sizes, self._budget)
        # In sorted order, every window would run from long items to short ones.
        turns = derive(derive(self._seed, context.epoch), progress.made + np.arange(len(groups))).argsort()
        groups = [groups[turn] for turn in turns.tolist()]
        members = [window.rows[group] for group in groups]
        batches = [window.items[group].tolist() for group in groups]
        rows = context.shared.ledger.joined(np.array([each[0] for each in members]), members)
        some = batches[0][:_WEIGHED]
        item_bytes = bytes_per_item(some, len(some)) * len(batches[0])
        chunk = Chunk(rows, rows[:, :0], [Pieces([it]) for it in batches], members, item_bytes=item_bytes)
        return chunk, window.at(slice(0))


def _groups(lengths: Ints, budget: int) -> list[Ints]:
    """The items of each batch. Each takes the longest item that is left, and as many of the next as fit."""
    order, groups, done = (-lengths).argsort(kind="stable"), [], 0
    while done < len(order):
        count = max(budget // max(int(lengths[order[done]]), 1), 1)
        groups.append(order[done : done + count])
        done += count
    return groups


class _Pad(Step):
    name, light = "bucket(collate)", True

    def __init__(self, op: Bucket, images: ImageFields) -> None:
        self._op, self._images = op, images

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        batches = []
        for at, pieces in enumerate(chunk.data):
            if type(batch := pieces) is not Failure:
                samples, op = pieces.samples(), self._op
                if len(widths := sorted({sample[op.field].shape[1:] for sample in samples})) > 1:
                    raise ValueError(
                        f"bucket pads only the first axis of {op.field!r}, but its other axes are "
                        f"{widths[0]} in one item and {widths[-1]} in another. Make them alike, as "
                        "DecodeAudio(channels=1) does for audio"
                    )
                padding = {
                    name: op.padding(name, it.dtype) for name, it in samples[0].items() if has_tokens(it)
                }
                [batch] = Collate(padding, self._images)(chunk[at : at + 1], job).data
                if type(batch) is not Failure:
                    batch["lengths"] = np.array([len(sample[op.field]) for sample in samples], np.int64)
            batches.append(batch)
        return chunk.holding(batches)
