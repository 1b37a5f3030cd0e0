"""The pipeline that scores rollouts, the loop that trains on them, and the checkpoint."""

import asyncio
import contextlib
import json
import logging
import math
import os
import time

import aiohttp
import anyio
import model
import numpy as np
from prometheus_client import Histogram

import headrace as hr

BATCH, CALLS = 32, 32
MAX_AHEAD, QUEUED = 128, 64  # The most rollouts in the pipeline, and waiting for it.
CALL_SECONDS = CHECKPOINT_SECONDS = 10

LAG = Histogram("trainer_lag_steps", "Trained rollouts' age", buckets=[0, 1, 2, 4, 8, 16, 32, 64])


class Trainer:
    def __init__(self, checkpoint, rewards_url, max_lag):
        self._checkpoint, self._rewards_url, self.max_lag = checkpoint, rewards_url, max_lag
        self.weights, self.version, self.reward = model.new_weights(), 0, math.nan
        self.outcomes = {"trained": 0, "stale": 0, "unscorable": 0}
        self._batch = []  # Delivered, and not yet trained on.
        # `accept` bounds the queue, which must have room for all that a checkpoint holds.
        self._send, self._queue = anyio.create_memory_object_stream(math.inf)
        if checkpoint.exists():
            with np.load(checkpoint) as saved:
                self.weights = saved["weights"]
                self.version, self.outcomes, waiting = json.loads(saved["record"].item())
            for rollout in waiting:
                self._send.send_nowait(rollout)

    @contextlib.asynccontextmanager
    async def running(self):
        pipe = (
            hr.Pipeline(self._queue)
            # While the reward server is down, rollouts wait and producers are held back. None is given up.
            .map(self._score, concurrency=CALLS, ordered=False, retries=10**9)
            .batch(BATCH, max_wait=0.2, collate=list)
        )
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(CALL_SECONDS)) as self._http:
            async with pipe.open(max_ahead=MAX_AHEAD) as self.run:
                self.task = asyncio.create_task(self._train())
                yield
            await self.task  # Closing the run ends the loop, after the step that is under way.
        await self._save()

    def accept(self, rollout):
        """Queue the rollout, unless the queue is full."""
        if has_room := self._queue.statistics().current_buffer_used < QUEUED:
            self._send.send_nowait(rollout)
        return has_room

    def is_fresh(self, rollout):
        return 0 <= self.version - rollout["version"] <= self.max_lag

    def waiting(self):
        """The rollouts that were accepted and have no outcome yet."""
        # A channel can be looked into only by emptying it.
        queued = [self._queue.receive_nowait() for _ in range(self._queue.statistics().current_buffer_used)]
        for rollout in queued:
            self._send.send_nowait(rollout)
        return [*self._batch, *self.run.undelivered, *queued]

    async def _score(self, rollout):
        if not self.is_fresh(rollout):  # This also ends the retries of a rollout that always fails.
            return rollout | {"reward": None}
        try:
            async with self._http.post(self._rewards_url, json=rollout) as reply:
                if reply.status == 422:  # The server will never score this one.
                    return rollout | {"reward": None}
                reply.raise_for_status()
                if not math.isfinite(reward := (await reply.json())["reward"]):
                    raise ValueError(f"the reward is {reward}")
                return rollout | {"reward": reward}
        except Exception as error:
            logging.warning("Will call the reward server again after %s: %s", type(error).__name__, error)
            raise

    async def _train(self):
        saved_at = time.monotonic()
        try:
            async for batch in self.run:
                self._batch = batch
                await self._step()
                if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    await self._save()
                    saved_at = time.monotonic()
        except Exception:
            logging.exception("Training has stopped")

    async def _step(self):
        # `max_ahead` bounds the backlog, but any number of rollouts can overtake one that is slow to score.
        fresh = [rollout for rollout in self._batch if self.is_fresh(rollout)]
        if scored := [rollout for rollout in fresh if rollout["reward"] is not None]:
            self.weights = await asyncio.to_thread(model.step, self.weights, scored)
            for rollout in scored:
                LAG.observe(self.version - rollout["version"])
            self.version += 1
            self.reward = sum(rollout["reward"] for rollout in scored) / len(scored)
        self.outcomes["trained"] += len(scored)
        self.outcomes["unscorable"] += len(fresh) - len(scored)
        self.outcomes["stale"] += len(self._batch) - len(fresh)
        self._batch = []

    async def _save(self):
        waiting = [{key: each[key] for key in model.Rollout.model_fields} for each in self.waiting()]
        record = json.dumps([self.version, self.outcomes, waiting]).encode()
        await asyncio.to_thread(write, self._checkpoint, record=record, weights=self.weights)


def write(path, **arrays):
    """By rename, so that a crash leaves the last checkpoint whole."""
    with open(partial := path.with_suffix(".partial"), "wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
