"""An async training loop that is stopped, resumes from a checkpoint, and ends as if it never had been."""

import asyncio
import json
import tempfile
from pathlib import Path

import numpy as np

import headrace as hr
from headrace import formats


def jitter(sample, rng):
    return {**sample, "x": sample["x"] + rng.normal(0, 0.01, 3)}


def make_pipeline():
    x = np.random.default_rng(0).normal(size=(512, 3))
    source = formats.Arrays(x=x, y=x @ [2.0, -1.0, 0.5])
    return hr.Pipeline(source, seed=0).shuffle().map(jitter, rng=True).batch(32).repeat(4)


async def train(pipe, checkpoint, *, workers, stop_at=None):
    saved = {"step": 0, "weights": [0.0, 0.0, 0.0], "data": None}
    if checkpoint.exists():
        saved = json.loads(checkpoint.read_text())
        print(f"resuming at step {saved['step']}")
    step, weights = saved["step"], np.array(saved["weights"])

    async with pipe.open(workers=workers, state=saved["data"]) as run:
        async for batch in run:
            error = batch["x"] @ weights - batch["y"]
            weights -= 0.1 * error @ batch["x"] / len(error)
            step += 1
            if step % 10 == 0:
                saved = {"step": step, "weights": weights.tolist(), "data": run.state_dict()}
                checkpoint.write_text(json.dumps(saved))
            if step == stop_at:
                print(f"stopped at step {step}")
                break
    return weights


async def main():
    pipe = make_pipeline()
    with tempfile.TemporaryDirectory() as folder:
        await train(pipe, Path(folder, "stopped.json"), workers=2, stop_at=25)
        resumed = await train(pipe, Path(folder, "stopped.json"), workers=1)
        unbroken = await train(pipe, Path(folder, "unbroken.json"), workers=2)
    print("weights:", resumed.round(1).tolist())
    print("same as an unbroken run:", np.array_equal(resumed, unbroken))


if __name__ == "__main__":
    asyncio.run(main())
