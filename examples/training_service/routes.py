"""The HTTP side. Every route is `async`, so that only the loop's thread touches the trainer."""

import contextlib

import model
from fastapi import FastAPI, HTTPException, Request, Response
from metrics import Collector
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from pydantic import ValidationError

MAX_ROLLOUT_BYTES = 2**18


def make_app(trainer):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with trainer.running():
            REGISTRY.register(Collector(trainer))
            yield  # Until SIGTERM or Ctrl-C, and the answers to the last requests.

    app = FastAPI(title="Training service", lifespan=lifespan)

    @app.get("/health")
    async def health():
        if trainer.task.done():
            raise HTTPException(503, "training has stopped. The service's log says why")
        return "ok"

    @app.get("/metrics")
    async def metrics():
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/policy")
    async def policy():
        return {"version": trainer.version, "probabilities": model.probabilities(trainer.weights).tolist()}

    @app.post("/rollouts", status_code=202)
    async def push(request: Request):
        body = bytearray()
        async for part in request.stream():  # Counted as it comes, since there may be no Content-Length.
            body += part
            if len(body) > MAX_ROLLOUT_BYTES:
                raise HTTPException(413, f"a rollout may have at most {MAX_ROLLOUT_BYTES:,} bytes")
        try:
            rollout = model.Rollout.model_validate_json(body).model_dump()
        except ValidationError as error:
            first = error.errors()[0]
            raise HTTPException(
                422, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}"
            ) from None
        await health()
        if not trainer.is_fresh(rollout):
            raise HTTPException(409, f"the policy is at version {trainer.version}. Get it again")
        if not trainer.accept(rollout):
            raise HTTPException(429, "the queue is full. Send it again", {"Retry-After": "1"})
        return "accepted"

    return app
