"""Real Caffe as a contender. Its Python 3.6 cannot load the harness, so `_caffe_net.py` runs the net."""

import pickle
import subprocess
from pathlib import Path

from harness.environments import CAFFE
from harness.workload import CHECKED_BATCHES


def forwards(prototxt):
    """The first batches themselves, and then the last of them again for each forward that Caffe reports."""
    python = CAFFE / "bin" / "python"
    if not python.exists():
        raise ModuleNotFoundError("Caffe is not installed; run once without --no-install")
    command = [python, "-I", Path(__file__).with_name("_caffe_net.py"), prototxt, str(CHECKED_BATCHES)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            for _ in range(CHECKED_BATCHES):
                batch = pickle.load(process.stdout)
                yield batch
            while process.stdout.read(1):
                yield batch
            raise RuntimeError(f"Caffe exited with status {process.wait()}")
        finally:
            process.kill()
