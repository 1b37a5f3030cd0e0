"""Readings arrive on an anyio channel. A custom stage drops repeats, and `max_wait` flushes short batches."""

import anyio

import headrace as hr

BURSTS = [[1, 1, 2, 3, 3, 4, 5, 6], [6, 7, 7, 8]]


class Changes:
    """A stage can remember earlier items, which a map cannot. With a state, it also resumes exactly."""

    previous = None

    async def __call__(self, readings):
        async for reading in readings:
            if reading != self.previous:
                self.previous = reading
                yield reading

    def state_dict(self):
        return {"previous": self.previous}

    def load_state_dict(self, state):
        self.previous = state["previous"]


async def sensor(send):
    async with send:  # Closing the channel ends the run.
        for burst in BURSTS:
            for reading in burst:
                await send.send(reading)
            await anyio.sleep(1.5)


async def main():
    send, receive = anyio.create_memory_object_stream(16)
    pipe = hr.Pipeline(receive).stage(Changes()).batch(4, max_wait=0.4)
    async with receive, pipe.open() as run, anyio.create_task_group() as tasks:
        tasks.start_soon(sensor, send)
        async for batch in run:
            print(batch.tolist())


if __name__ == "__main__":
    anyio.run(main)
