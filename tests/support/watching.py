"""Ways for a test to watch processes, threads and work from outside."""

import asyncio
import gc
import os
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import uvloop

DEADLINE = 30


def eventually(condition, seconds=DEADLINE, pause=0.005):
    """What `condition` gives, once that is true."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return found


async def soon(condition):
    async with asyncio.timeout(DEADLINE):
        while not condition():
            await asyncio.sleep(0.005)


def at_rest(measure):
    """What `measure` gives, once that has stopped changing."""
    readings = []
    eventually(lambda: readings.append(measure()) or readings[-50:] == readings[-1:] * 50)
    return readings[-1]


def marker(folder):
    """A function that leaves a file for each name, from any process. It is true the first time."""

    def mark(name):
        try:
            (folder / str(name)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    return mark


def marks(folder):
    return set(os.listdir(folder))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def segments():
    """The address ranges of shared memory that headrace has mapped in this process."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:headrace" in line]
    return {range(int(start, 16), int(end, 16)) for start, end in spans}


def _holdings():
    gc.collect()
    descriptors = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if not (target := os.readlink(f"/proc/self/fd/{number}")).startswith("/proc/"):
                descriptors.add((number, target))
    return {*descriptors, *psutil.Process().children(recursive=True), *threading.enumerate(), *segments()}


@contextmanager
def leaving_nothing():
    """Every process, thread, descriptor and segment that the block makes is gone soon after it."""
    uvloop.new_event_loop().close()  # libuv opens one pipe for the whole process with its first loop.
    before = _holdings()
    yield
    with suppress(AssertionError):
        eventually(lambda: _holdings() <= before, 5)
    assert _holdings() <= before, f"left behind: {_holdings() - before}"


@contextmanager
def script(folder, source):
    """A running script, with warnings and asyncio's checks on."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-X", "dev", path], text=True, process_group=0, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, source):
    """What a script prints. It must succeed, with nothing on stderr."""
    with script(folder, source) as process:
        output, noise = process.communicate(timeout=2 * DEADLINE)
    # asyncio's debug mode remarks on any slow turn of the loop, which a busy machine is enough to cause.
    noise = [line for line in noise.splitlines() if not line.startswith("Executing <")]
    assert (process.returncode, noise) == (0, []), "\n".join(noise)
    return output
