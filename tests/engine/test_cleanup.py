"""However a run ends, nothing of it is left."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import uvloop
from watching import DEADLINE, eventually, has_ended, leaving_nothing, output_of, script

import headrace as hr


async def echo(item):
    return item


def make(number):
    return {"pixels": np.full(50_000, 1 // (number - 1000)), "pid": os.getpid()}


def busy(source=range(100)):
    """A pipeline with work on processes, threads and the loop."""
    return hr.Pipeline(source).map(make).map(dict, on="thread").map(echo).batch(4)


@pytest.fixture(scope="module", autouse=True)
def libuv_is_started():
    """libuv keeps a pipe for the whole process, from its first loop on."""
    uvloop.run(asyncio.sleep(0))


def to_the_end():
    assert len(list(busy().open(workers=1))) == 25


def by_break():
    for _ in busy(lambda: range(100)).repeat():
        break


def by_an_error():
    with pytest.raises(hr.SampleError):
        list(busy(range(990, 1100)).open(workers=1))


def by_a_bad_state():
    with busy().open(workers=0) as run:
        state = run.state_dict()
    with pytest.raises(ValueError, match="does not fit"), busy(range(9)).open(state=state):
        pass


def with_a_stopped_worker():
    with busy().repeat().open(workers=1) as run:
        os.kill(next(run)["pid"][0], signal.SIGSTOP)


def by_being_dropped_in_a_cycle():
    cycle = [busy().repeat().open(workers=1)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()


def by_its_own_function():
    run = hr.Pipeline(range(99)).map(lambda _: run.close(), on="thread").repeat().open()
    list(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "end",
    [
        to_the_end,
        by_break,
        by_an_error,
        by_a_bad_state,
        with_a_stopped_worker,
        by_being_dropped_in_a_cycle,
        by_its_own_function,
    ],
)
def test_the_blocking_form_leaves_nothing(end):
    with leaving_nothing():
        end()


async def to_the_end_async():
    assert len([None async for _ in busy().open(workers=1)]) == 25


async def by_an_error_async():
    with pytest.raises(hr.SampleError):
        async for _ in busy(range(990, 1100)).open(workers=1):
            pass


async def by_cancellation():
    pipe = hr.Pipeline(range(9)).map(lambda number: time.sleep(1000 * number))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout, pipe.open(workers=1) as run:
            async for _ in run:
                timeout.reschedule(0)


async def by_cancellation_while_starting():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0), busy().open(workers=1):
            pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "end", [to_the_end_async, by_an_error_async, by_cancellation, by_cancellation_while_starting]
)
def test_the_async_form_leaves_nothing(end):
    async def main():
        with leaving_nothing():
            await end()
            assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("count", [100, 8], ids=["under way", "all made"])
def test_a_run_that_outlives_its_loop_frees_its_workers_and_does_not_just_end(count):
    run = busy(range(count)).open(workers=1)

    async def take():
        return int((await anext(run))["pid"][0])

    pid = asyncio.run(take())
    eventually(lambda: has_ended(pid))
    with pytest.raises(hr.Error, match="event loop"):
        asyncio.run(take())


@pytest.mark.slow
def test_no_noise_and_no_trace_on_the_host(tmp_path):
    source = """
        import asyncio, os, signal, sys
        import uvloop
        import headrace as hr

        def host():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return handlers, asyncio.get_event_loop_policy(), signal.set_wakeup_fd(-1)

        async def echo(items):
            async for item in items:
                yield item

        async def leave_early(pool):
            async with pipe.open(workers=pool) as run:
                await anext(run)
            kept.append(pipe.open(workers=pool))
            await anext(kept[-1])
            await anext(pipe.open(workers=pool))

        before, kept = host(), []
        pipe = hr.Pipeline(range(50)).map(lambda _: os.getpid()).stage(echo).batch(2).repeat()
        pool = hr.Pool(1)
        asyncio.run(leave_early(pool))
        uvloop.run(leave_early(pool))
        list(pipe.take(60).open(workers=pool))
        try:
            list(pipe.map(lambda _: 1 / 0).open(workers=pool))
        except ZeroDivisionError:
            pass
        never_closed = pipe.open(workers=1)
        print(next(never_closed)[0], next(pipe.open(workers=pool))[0])
        assert host() == before
    """
    pids = output_of(tmp_path, source).split()
    assert [has_ended(int(pid)) for pid in pids] == [True, True]


STUCK = """
    import asyncio
    import headrace as hr

    def stuck(_):
        print("stuck")
        sum(range(10**15))  # In C, where no Python signal handler would run.

    pipe = hr.Pipeline(range(9)).map(stuck)

    async def main():
        async with pipe.open(workers=1) as run:
            await anext(run)

"""


@pytest.mark.slow
@pytest.mark.parametrize("form", ["list(pipe.open(workers=1))", "asyncio.run(main())"])
def test_one_ctrl_c_gives_one_traceback(tmp_path, form):
    with script(tmp_path, f"{STUCK}    {form}") as process:
        assert process.stdout.readline() == "stuck\n"
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        _, noise = process.communicate(timeout=DEADLINE)
    assert process.returncode == -signal.SIGINT
    assert noise.splitlines().count("KeyboardInterrupt") == 1
    assert noise.endswith("\nKeyboardInterrupt\n")
    assert [has_ended(worker.pid) for worker in workers] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_workers_die_with_a_killed_parent(tmp_path, frozen):
    with script(tmp_path, f"{STUCK}    list(pipe.open(workers=1))") as process:
        assert process.stdout.readline() == "stuck\n"
        [worker] = psutil.Process(process.pid).children()
        if frozen:
            worker.suspend()
        process.kill()
        eventually(lambda: has_ended(worker.pid))
        assert process.stderr.read() == ""


@pytest.mark.slow
def test_a_forked_child_leaves_its_parents_run_alone(tmp_path):
    source = """
        import os, sys, warnings
        import numpy as np
        import headrace as hr

        with hr.Pipeline(range(40)).map(lambda n: np.full(50_000, n)).open(workers=1) as run:
            first = [next(run), next(run)]
            warnings.simplefilter("ignore")  # Python's own, about forking with threads.
            if not os.fork():
                sys.exit()
            os.wait()
            print([int(array.mean()) for array in [*first, *run]] == list(range(40)))
    """
    assert output_of(tmp_path, source) == "True\n"


@pytest.mark.slow
def test_a_batch_that_is_freed_late_in_shutdown_prints_nothing():
    program = """
import mmap, sys, numpy as np, headrace as hr
with hr.Pipeline(np.ones((64, 1 << 16), "u1")).batch(8).open() as run:
    mmap.kept, sys.kept = next(run), mmap  # So the batch is freed as Python clears that module.
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
