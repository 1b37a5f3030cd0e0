"""The benchmark harness. Every peer's interpreter imports these names, so they need NumPy at most."""

from harness.environments import PACKAGES
from harness.workload import CACHE, Data, Workload, cores, published, warm

__all__ = ["CACHE", "PACKAGES", "Data", "Workload", "cores", "published", "warm"]
