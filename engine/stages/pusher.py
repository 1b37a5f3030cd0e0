"""The pusher: it copies items to the device, if there is one, and hands them to the consumer."""

from collections.abc import Collection, Hashable, Sequence
from itertools import product
from typing import Any

from headrace.memory.devices import Transfers
from headrace.runtime.chunk import Chunk, is_tensor
from headrace.runtime.dispatch import MapStage
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.step import Job, Step
from headrace.runtime.tuning import ChunkTuner
from headrace.transforms.fields import channels_unknown


class Upload(Step):
    name, on, light = "pusher(copy)", "device", True

    def __init__(self, transfers: Transfers, images: Collection[Hashable]) -> None:
        """Later steps take the fields in `images` for channels last."""
        self._transfers, self._images = transfers, images

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        items = chunk.items()
        for item, name in product(items, self._images):
            fields = dict(enumerate(item)) if isinstance(item, tuple) else item
            value: Any = fields.get(name) if isinstance(fields, dict) else item
            images, axes = (value, 3) if type(value) is list else ([value], 3 if chunk.members is None else 4)
            if any(is_tensor(type(it)) and it.ndim == axes for it in images):
                raise channels_unknown(name, "to_device()")
        return chunk.holding(self._transfers.upload(items))


class Lend(Step):
    """Guards device arrays that code outside the engine is about to see. With `wait`, it makes them ready."""

    on, light = "device", True

    def __init__(self, transfers: Transfers, *, wait: bool = False) -> None:
        self.name = "pusher(wait)" if wait else "pusher(lend)"
        self._transfers, self._wait = transfers, wait

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        lent = chunk.holding([self._transfers.lend(item) for item in chunk.items()])
        if self._wait:
            self._transfers.wait()
        return lent


class Pusher(MapStage):
    """Runs `Upload` and the steps after it on CUDA streams, and sends each item once its arrays are ready."""

    cuts_chunks = False  # Another stream could take up the remaining rows before they were ready.

    def __init__(self, steps: Sequence[Step], tuner: ChunkTuner, transfers: Transfers) -> None:
        super().__init__([*steps, Lend(transfers, wait=True)], "device", tuner, 1, None)


class Handover(Stage):
    """The last stage. It counts the items for `stats()`, and is all of the pusher when there is no device."""

    summary = "pusher: hands items to the consumer"

    def __init__(self) -> None:
        super().__init__("pusher")

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        async for chunk in inbox:
            inbox.release()
            self.meter.works[0].items += len(chunk)
            await outbox.send(chunk)
            del chunk
