"""A virtual environment for each peer, because their pins conflict."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

from harness.workload import CACHE

PACKAGES = {
    "dali": ["nvidia-dali-cuda130", "numpy"],
    "grain": ["grain", "opencv-python-headless"],
    "spdl": ["spdl", "opencv-python-headless"],
    "tf.data": ["tensorflow-cpu"],
    "torch": ["torch", "torchvision", "opencv-python-headless"],
}


class InstallError(Exception):
    """A peer's environment could not be made."""


def interpreter(name: str | None) -> Path:
    """Return the Python of the environment `name`, installing it first if need be; for None, this one."""
    if name is None:
        return Path(sys.executable)
    if name not in PACKAGES:
        raise InstallError(f"no environment {name!r}: add its packages to PACKAGES in {Path(__file__).name}")
    folder = CACHE / "envs" / name
    python, marker, wanted = folder / "bin" / "python", folder / "installed.txt", "\n".join(PACKAGES[name])
    if not python.exists():
        _run(sys.executable, "-m", "venv", "--clear", folder)
    if not marker.exists() or marker.read_text() != wanted:
        print(f"Installing {name} in {folder}", file=sys.stderr)
        _run(python, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check", *PACKAGES[name])
        marker.write_text(wanted)
    return python


def versions(name: str | None) -> dict[str, str]:
    """The version of every package in an environment."""
    folders = sys.path if name is None else map(str, (CACHE / "envs" / name).glob("lib/*/site-packages"))
    # Reversed, so that of two copies the one that gets imported is listed.
    found = metadata.distributions(path=list(folders)[::-1])
    return dict(sorted({each.name.lower().replace("_", "-"): each.version for each in found}.items()))


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InstallError((done.stdout + done.stderr).strip())
