"""Sample rollouts from the latest policy, and push them until stopped: `python producer.py [URL]`."""

import asyncio
import random
import sys

import aiohttp


async def push(http, policy):
    prompt, odds = random.choice(list(enumerate(policy["probabilities"])))
    tokens = random.choices(range(len(odds)), odds, k=8)
    rollout = {"version": policy["version"], "prompt": prompt, "tokens": tokens}
    while True:
        async with http.post("/rollouts", json=rollout) as reply:
            if reply.status in (202, 409):  # Accepted, or too old to be of use.
                return
            if reply.status != 429:
                reply.raise_for_status()
        await asyncio.sleep(0.1)  # Retry-After counts whole seconds, in which the queue would run dry.


async def main(url="http://127.0.0.1:8000"):
    async with aiohttp.ClientSession(url) as http:
        while True:
            async with http.get("/policy", raise_for_status=True) as reply:
                policy = await reply.json()
            await asyncio.gather(*(push(http, policy) for _ in range(32)))


asyncio.run(main(*sys.argv[1:]))
