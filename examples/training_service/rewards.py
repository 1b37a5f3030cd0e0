"""A reward server to try the service with: `python rewards.py [PORT]`. It fails one call in 20."""

import asyncio
import random
import sys

import uvicorn
from fastapi import FastAPI, HTTPException
from model import Rollout

app = FastAPI()


@app.post("/score")
async def score(rollout: Rollout):
    """The reward is the share of tokens that repeat the prompt."""
    await asyncio.sleep(0.005)
    if random.random() < 0.05:
        raise HTTPException(503, "overloaded")
    return {"reward": rollout.tokens.count(rollout.prompt) / len(rollout.tokens)}


uvicorn.run(app, port=int(sys.argv[1]) if sys.argv[1:] else 8001, access_log=False)
