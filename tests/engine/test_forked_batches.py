"""A forked child has a batch as it would any other array: with its values, and to itself."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, warnings
import numpy as np
import headrace as hr

warnings.simplefilter("ignore", DeprecationWarning)
pipe = hr.Pipeline(range(1, 100_000)).map(lambda n: np.full(32_768, n), on=ON).batch(4)

def fork(check):
    '''Returns a function that lets the child run its check, and tells whether that passed.'''
    wait, go = os.pipe()
    if not (child := os.fork()):
        signal.alarm(60)
        os.read(wait, 1)
        os._exit(not check())
    return lambda: os.write(go, b"!") and os.waitpid(child, 0)[1] == 0

def holds(batch):
    copy = batch.copy()
    return lambda: (batch == copy).all()
"""


def run_program(code, on="process"):
    program = f"ON = {on!r}\n{PRELUDE}\n{textwrap.dedent(code)}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("on", ["process", "thread"])
def test_neither_process_sees_what_the_other_does_with_a_batch(on):
    run_program(
        """
        with pipe.open(workers=1) as run:
            batch, kept = next(run), next(run)
            children = [fork(holds(batch))]
            batch += 7
            children.append(fork(holds(batch)))
            children.append(fork(lambda: fork(holds(batch))()))
            assert fork(lambda: kept.fill(0) is None)()
            del batch
            for _ in range(50):
                batch = next(run)
            children.append(fork(holds(batch)))
        assert kept[:, 0].tolist() == [5, 6, 7, 8]
        children.append(fork(holds(kept)))
        assert fork(lambda: kept.fill(0) is None)() and kept.all()
        del batch, kept, run
        assert [passed() for passed in children] == [True] * 5
        """,
        on,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_forking_often_keeps_no_memory():
    run_program(
        """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        with pipe.open(workers=1, memory_limit=8 << 20) as run:
            for step in range(120):
                assert fork(holds(next(run)))()
                if step == 20:
                    before = resident()
            assert resident() - before < 40 << 20
        """
    )
