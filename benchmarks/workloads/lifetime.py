"""How long a run takes to start and stop, and whether it grows in between."""

import asyncio
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
from harness import Workload

workload = Workload(
    "On a plain data set, in worker processes. `open-take-close`: one batch, from `open` to the end of "
    "`close`. `resume`: the same, from a state at position 10 or 10^9. `cancel` and `ctrl-c`: until the task "
    "or the process has ended, with every worker stuck in a call. `soak`: the growth of the process tree's "
    "PSS from the second fifth of the window to the last, on batches of unequal sizes."
)


class Rows:
    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return {"x": np.full(1000 + index * 7919 % 30_000, index, np.float32), "label": index}


def pipeline():
    import headrace as hr

    return hr.Pipeline(Rows()).shuffle().batch(32, pad_value=0)


def one_batch_seconds(state=None):
    pipe, start = pipeline(), time.perf_counter()
    with pipe.open(state=state) as run:
        next(run)
    return time.perf_counter() - start


@workload.probe("open-take-close", "s")
def open_take_close(_, seconds):
    return one_batch_seconds()


def resume_seconds(position):
    with pipeline().open() as run:
        state = run.state_dict()
    return one_batch_seconds({**state, "cursor": [position]})


workload.probe("resume-10", "s")(lambda *_: resume_seconds(10))
workload.probe("resume-10^9", "s")(lambda *_: resume_seconds(10**9))


@workload.probe("cancel", "s")
def cancel(_, seconds):
    import headrace as hr

    async def consume():
        async with hr.Pipeline(range(100, 200)).map(time.sleep).open() as run:
            await anext(run)

    async def main():
        task = asyncio.create_task(consume())
        await asyncio.sleep(1.5)
        start = time.perf_counter()
        task.cancel()
        await asyncio.wait([task])
        return time.perf_counter() - start

    return asyncio.run(main())


@workload.probe("ctrl-c", "s")
def ctrl_c(_, seconds):
    program = (
        "import signal, time, headrace; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "list(headrace.Pipeline(range(100, 200)).map(time.sleep))"
    )
    with subprocess.Popen([sys.executable, "-P", "-c", program], stderr=subprocess.DEVNULL) as process:
        time.sleep(2)
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
    return time.perf_counter() - start


@workload.probe("soak", "MB")
def soak(_, seconds):
    me, sizes, start = psutil.Process(), [], time.monotonic()
    for _ in pipeline():
        if time.monotonic() - start > len(sizes) * seconds / 100:
            sizes.append(sum(process.memory_full_info().pss for process in [me, *me.children()]) / 1e6)
            if len(sizes) == 100:
                return np.median(sizes[80:]) - np.median(sizes[20:40])
