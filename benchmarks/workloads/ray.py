"""The `python` workload on a Ray cluster of one node. It needs the `ray` extra, and `unshare`."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from harness import Workload, cores

from workloads import python

ROWS = 2**17  # More than a measurement takes, so that Ray Data need not start an epoch in one.
BLOCK_ROWS = 512  # Smaller blocks cost Ray Data more for each row.

workload = Workload(f"On Ray: {python.workload.description}", python.check)


def isolate():
    """Start again where there is no network but loopback: Ray probes for its address, and for a cloud."""
    if [name for _, name in socket.if_nameindex()] == ["lo"] and "RAY_USAGE_STATS_ENABLED" in os.environ:
        return
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps a node to loopback.
        "RAY_AUTH_TOKEN": secrets.token_hex(),  # Or Ray saves one in the home folder.
    }
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*prefix, "true"]).returncode == 0:
            os.execvpe("unshare", [*prefix, sys.executable, *sys.orig_argv[1:]], variables)
    raise RuntimeError("no network namespace can be made here")


@contextmanager
def cluster():
    isolate()
    import ray

    with tempfile.TemporaryDirectory() as folder:
        options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": folder}
        with ray.init("local", num_cpus=cores(), **options):
            yield ray


@workload.headrace
def headrace(_):
    with cluster():
        import headrace as hr

        yield from hr.Pipeline(python.ITEMS).map(python.work, on="ray").batch(python.BATCH).repeat()


workload.variant("headrace, local pool")(python.headrace)


def row_of(row):
    return {"image": python.work(int(row["id"]) % len(python.ITEMS))}


@workload.peer("ray.data")
def ray_data(_):
    with cluster() as ray:
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows = ray.data.range(ROWS, override_num_blocks=ROWS // BLOCK_ROWS).map(row_of)
        while True:
            for batch in rows.iter_batches(batch_size=python.BATCH):
                yield batch["image"]


workload.limit(python.limit)
