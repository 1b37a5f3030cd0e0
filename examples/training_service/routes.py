"""The HTTP side."""

import asyncio
import contextlib
from typing import Annotated

import anyio
import model
from fastapi import Depends, FastAPI, HTTPException, Path, Request
from job import Job, Record
from pydantic import BaseModel, Field

import headrace as hr
from headrace import formats

MAX_UPLOAD_BYTES = 8 * 2**20
MAX_JOBS = 64


class FolderJob(BaseModel, extra="forbid"):
    folder: str = Field(min_length=1)
    max_steps: int | None = Field(None, ge=1, le=10**12)


class UploadJob(BaseModel, extra="forbid"):
    classes: int = Field(ge=2, le=10_000)


def count_classes(data, folder):
    """It lists the folder, so call it on a thread."""
    try:
        if not (data / folder).resolve().is_relative_to(data):
            raise HTTPException(403, f"{folder!r} is outside the service's data folder")
        return len(formats.ImageFolder(data / folder).classes)
    except (hr.FormatError, OSError, ValueError) as error:
        raise HTTPException(422, str(error)) from error


def make_app(data, state, workers):
    jobs, pool = {}, hr.Pool(workers)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        with pool:
            for checkpoint in state.glob("*.npz"):
                job = jobs[checkpoint.stem] = Job.load(checkpoint, data, pool)
                if job.record.status == "suspended":
                    await job.start()
            yield  # Until SIGTERM or Ctrl-C.
            async with contextlib.AsyncExitStack() as stack:  # It goes on past a job that fails to save.
                for job in jobs.values():
                    stack.push_async_callback(job.stop, "suspended")

    app = FastAPI(title="Training service", lifespan=lifespan)

    async def find(name: str):
        if name not in jobs:
            raise HTTPException(404, f"there is no job {name!r}")
        return jobs[name]

    Found = Annotated[Job, Depends(find)]

    @app.get("/health")
    async def health():
        return "ok"

    @app.get("/stats")
    async def stats():
        return {name: job.stats() for name, job in jobs.items()}

    @app.put("/jobs/{name}", status_code=201)
    async def create(name: Annotated[str, Path(pattern="^[a-z0-9_-]{1,64}$")], spec: FolderJob | UploadJob):
        if isinstance(spec, FolderJob):
            record, classes = Record(**dict(spec)), await asyncio.to_thread(count_classes, data, spec.folder)
        else:
            record, classes = Record(), spec.classes
        if name in jobs:
            raise HTTPException(409, f"there is already a job {name!r}")
        if len(jobs) >= MAX_JOBS:
            raise HTTPException(409, f"there are already {MAX_JOBS} jobs, which is the limit")
        job = jobs[name] = Job(record, model.new_weights(classes), state / f"{name}.npz", data, pool)
        await job.start()
        return job.report()

    @app.get("/jobs/{name}")
    async def report(job: Found):
        return job.report()

    @app.post("/jobs/{name}/stop")
    async def stop(job: Found):
        await job.stop()
        return job.report()

    @app.post("/jobs/{name}/resume")
    async def resume(job: Found):
        await job.start()
        return job.report()

    @app.post("/jobs/{name}/uploads", status_code=202)
    async def upload(job: Found, label: int, request: Request):
        classes = job.weights.shape[1]
        if not 0 <= label < classes:
            raise HTTPException(422, f"label must be from 0 to {classes - 1}, not {label}")
        image = bytearray()
        async for part in request.stream():  # Counted as it comes, since there may be no Content-Length.
            image += part
            if len(image) > MAX_UPLOAD_BYTES:
                raise HTTPException(413, f"an upload may have at most {MAX_UPLOAD_BYTES:,} bytes")
        try:
            return {"id": job.accept(bytes(image), label)}
        except anyio.WouldBlock:
            raise HTTPException(429, "the job's queue is full. Send it again", {"Retry-After": "1"}) from None
        except anyio.ClosedResourceError:
            raise HTTPException(409, "the job is not running, or trains on a folder") from None

    return app
