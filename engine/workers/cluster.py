"""The caller's Ray."""

import sys
from importlib.util import find_spec
from typing import Any

from headrace.formats.errors import Error


def attached() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def connection() -> Any:
    """The `ray` module. Ask for it at every use: with no connection, its functions would start a cluster."""
    if attached():
        return sys.modules["ray"]
    if find_spec("ray") is None:
        raise Error("on='ray' needs Ray, which is not installed. Run: pip install 'headrace[ray]'")
    raise Error(
        "on='ray' needs a connection to Ray, and headrace starts no cluster itself. "
        "Call ray.init() before the run opens, and ray.shutdown() only after it closes."
    )


def cluster_cpus() -> int:
    """0 with no connection."""
    return int(connection().cluster_resources().get("CPU", 0)) if attached() else 0


def callers_group() -> Any:
    """The placement group that this process runs in, as a Tune trial does, if an actor could fit there."""
    group = connection().util.get_current_placement_group()
    return group if group and any(bundle.get("CPU", 0) >= 1 for bundle in group.bundle_specs) else None
