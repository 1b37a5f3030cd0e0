"""The pusher: it copies items to the device, if there is one, and hands them to the consumer."""

from headrace.channels.chunk import Chunk
from headrace.memory.device import Transfers
from headrace.stages.chain import Chunks, Pass, Stage
from headrace.workers.job import Job, Step


class Upload(Step):
    name, on, light = "pusher(copy)", "device", True

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        return chunk.holding(self._transfers.upload(chunk.items()))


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


class Pusher(Stage):
    def __init__(self) -> None:
        super().__init__("pusher")

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        async for chunk in inbox:
            inbox.release()
            self.meter.works[0].items += len(chunk)
            await outbox.send(chunk)
            del chunk
