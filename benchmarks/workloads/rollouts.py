"""Calls to a server with a long tail and failures: a slow call must not leave the other places idle."""

import asyncio
import itertools
import random
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
from harness import Workload

from workloads import _loaders, _reward_server

CALLS, BATCH, RETRIES = 32, 32, 3


def tokens_of(number):
    return list(range(number, number + 16))


def check(_, output):
    numbers = output["id"].tolist()
    assert len(set(numbers)) == len(numbers), "a rollout came twice"
    assert set(range(200)) <= set(numbers), "a rollout was lost"
    np.testing.assert_allclose(
        output["reward"], [_reward_server.reward_of(tokens_of(n)) for n in numbers], 1e-6
    )


workload = Workload(
    f"Rollouts from an async generator, scored by a server on loopback through aiohttp, {CALLS} at once, and "
    f"delivered as they finish, batch {BATCH}. A call takes 5 ms, or 500 ms for one in 50. One rollout in 20 "
    "fails once, and keeps its place during a back-off of 25 to 50 ms. All run on uvloop, and the server "
    f"runs on the same cores. If only the waits took time, the rate would be {CALLS / 0.017025:,.0f}.",
    check,
    checked_batches=100,  # Enough for the first slow calls to end.
)


async def produce():
    for number in itertools.count():
        yield {"id": number, "tokens": tokens_of(number)}


@contextmanager
def scoring():
    """An async function that scores a rollout in one try, with a server of its own."""
    import aiohttp

    command, sessions = [sys.executable, "-I", _reward_server.__file__], []

    async def score(rollout):
        if not sessions:  # A session belongs to the loop that makes it.
            sessions.append(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        async with sessions[0].post(url, json=rollout) as reply:
            answer = await reply.json()  # An unread answer would cost the connection.
            reply.raise_for_status()
        return {"id": rollout["id"], "reward": answer["reward"]}

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}/score"
        yield score


def retrying(score):
    """The peers' retries, with the waits that headrace uses."""

    async def retried(rollout):
        for tried in range(RETRIES):
            try:
                return await score(rollout)
            except Exception:
                await asyncio.sleep(0.05 * 2**tried * random.uniform(0.5, 1))
        return await score(rollout)

    return retried


@workload.headrace
def headrace(_, calls=CALLS):
    import headrace as hr

    with scoring() as score:
        pipe = hr.Pipeline(produce()).map(score, concurrency=calls, ordered=False, retries=RETRIES)
        yield from pipe.batch(BATCH)


@workload.peer("spdl")
def spdl(_, calls=CALLS):
    import uvloop
    from spdl.pipeline import PipelineBuilder

    async def stack(samples):  # On the loop, which spares a trip to a thread.
        return _loaders.stack(samples)

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    with scoring() as score:
        builder = PipelineBuilder().add_source(produce())
        builder = builder.pipe(retrying(score), concurrency=calls, output_order="completion")
        pipeline = builder.aggregate(BATCH).pipe(stack).add_sink(8).build(num_threads=1)
        with pipeline.auto_stop():
            yield from pipeline


@workload.peer("asyncio")
def semaphore(_, calls=CALLS):
    """The loop runs in the consumer's thread, so nothing is handed from one thread to another."""
    import uvloop

    places, batches, samples, tasks = asyncio.Semaphore(calls), asyncio.Queue(), [], set()

    async def call(score, rollout):
        try:
            samples.append(await score(rollout))
        finally:
            places.release()
        if len(samples) == BATCH:
            batches.put_nowait(_loaders.stack(samples))
            samples.clear()

    async def feed(score):
        async for rollout in produce():
            await places.acquire()
            tasks.add(task := asyncio.create_task(call(score, rollout)))
            task.add_done_callback(tasks.discard)

    with scoring() as score, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        loop = runner.get_loop()
        tasks.add(loop.create_task(feed(retrying(score))))
        while True:
            yield loop.run_until_complete(batches.get())
            while not batches.empty():
                yield batches.get_nowait()
