"""headrace: an asyncio streaming data engine for ML training."""

from typing import TYPE_CHECKING, Any

from headrace import formats, transforms
from headrace.batch import Batch
from headrace.formats.errors import Error, FormatError, SampleError
from headrace.formats.errors import optional as _optional
from headrace.loader import Loader
from headrace.pipeline import Pipeline, concat, mix
from headrace.pipeline import zip as zip
from headrace.run import Run
from headrace.runtime.stats import Stats
from headrace.workers.process import Pool

if TYPE_CHECKING:
    from headrace.dataloader import DataLoader as DataLoader

# For the sake of `import *`, two names are left out: DataLoader needs torch, and zip would hide Python's.
__all__ = [
    "Batch",
    "Error",
    "FormatError",
    "Loader",
    "Pipeline",
    "Pool",
    "Run",
    "SampleError",
    "Stats",
    "concat",
    "formats",
    "mix",
    "transforms",
]


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name != "DataLoader":
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        _optional("torch", "DataLoader")
        from headrace.dataloader import DataLoader

        return DataLoader
