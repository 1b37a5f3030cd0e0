"""headrace: an asyncio streaming data engine for ML training."""

from headrace import formats, transforms
from headrace.batch import Batch
from headrace.formats.errors import Error, FormatError, SampleError
from headrace.loader import Loader
from headrace.pipeline import Pipeline, mix
from headrace.run import Run
from headrace.workers.pool import Pool

__all__ = [
    "Batch",
    "Error",
    "FormatError",
    "Loader",
    "Pipeline",
    "Pool",
    "Run",
    "SampleError",
    "formats",
    "mix",
    "transforms",
]
