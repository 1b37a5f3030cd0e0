"""`rollouts` with so many calls at once that the loop never waits, which shows the cost of each item."""

from functools import partial

from harness import Workload

from workloads import rollouts

CALLS = 512

workload = Workload(
    f"`rollouts` with {CALLS} calls at once, so that the CPU time of the loop sets the pace.",
    rollouts.check,
    checked_batches=200,
)
workload.headrace(partial(rollouts.headrace, calls=CALLS))
workload.peer("spdl")(partial(rollouts.spdl, calls=CALLS))
workload.peer("asyncio")(partial(rollouts.semaphore, calls=CALLS))
