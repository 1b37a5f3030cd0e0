"""An environment for each peer, because their pins conflict."""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from harness.workload import CACHE

PACKAGES = {
    "asyncio": ["aiohttp", "numpy", "uvloop"],
    "dali": ["nvidia-dali-cuda130", "numpy"],
    "datasets": ["datasets", "torch"],
    "ffcv": ["ffcv", "numba", "torch", "torchvision"],
    "grain": ["grain", "opencv-python-headless", "pyarrow"],
    "h5py": ["h5py"],
    "ray.data": ["ray[data]"],
    "spdl": ["spdl", "opencv-python-headless", "aiohttp", "uvloop", "av", "soundfile", "soxr"],
    "tf.data": ["tensorflow-cpu"],
    "torch": [
        "torch",
        "torchvision",
        "opencv-python-headless",
        "h5py",
        "torchcodec",
        "av",
        "soundfile",
        "soxr",
    ],
    "trl": ["trl", "torch"],
}
# FFCV has no wheels, and is compiled against these libraries, by their names in pkg-config.
FFCV_LIBRARIES = ["opencv4", "libturbojpeg"]
CAFFE = CACHE / "envs" / "caffe"


class InstallError(Exception):
    """A peer's environment could not be made."""


class NoInstallerError(Exception):
    """A program or a library that a peer's installation needs is not on this machine."""


def interpreter(name: str | None) -> Path:
    """Return the Python that measures in the environment `name`, installing it first if need be."""
    if name == "caffe":
        _install_caffe()
    if name in (None, "caffe"):  # Caffe's Python 3.6 cannot load the harness, so its contender starts it.
        return Path(sys.executable)
    if name not in PACKAGES:
        raise InstallError(f"no environment {name!r}: add its packages to harness.PACKAGES")
    folder = CACHE / "envs" / name
    python, marker, wanted = folder / "bin" / "python", folder / "installed.txt", "\n".join(PACKAGES[name])
    if not python.exists():
        _run(sys.executable, "-m", "venv", "--clear", folder)
    if not marker.exists() or marker.read_text() != wanted:
        if name == "ffcv":
            _require_ffcv_libraries()
        print(f"Installing {name} in {folder}", file=sys.stderr)
        _run(python, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check", *PACKAGES[name])
        _link_ffmpeg(python)
        marker.write_text(wanted)
    return python


def versions(name: str | None) -> dict[str, str]:
    """The version of every package in an environment."""
    if name == "caffe":  # Conda keeps a file for each package, called NAME-VERSION-BUILD.json.
        return dict(file.name.rsplit("-", 2)[:2] for file in sorted(CAFFE.glob("conda-meta/*.json")))
    folders = sys.path if name is None else map(str, (CACHE / "envs" / name).glob("lib/*/site-packages"))
    # Reversed, so that of two copies the one that gets imported is listed.
    found = metadata.distributions(path=list(folders)[::-1])
    return dict(sorted({each.name.lower().replace("_", "-"): each.version for each in found}.items()))


def ffmpeg_folder(python: Path) -> Path | None:
    """Where PyAV keeps its FFmpeg. torchcodec and SPDL bring none, and so get the same one as headrace."""
    return next(python.parent.parent.glob("lib/*/site-packages/av.libs"), None)


def _link_ffmpeg(python: Path) -> None:
    """Give PyAV's FFmpeg libraries their usual names, as in libavcodec.so.62."""
    folder = ffmpeg_folder(python)
    for file in list(folder.iterdir()) if folder else []:
        if match := re.fullmatch(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+).*", file.name):
            link = file.with_name("".join(match.groups()))
            link.unlink(missing_ok=True)
            link.symlink_to(file.name)


def _require_ffcv_libraries() -> None:
    if not shutil.which("pkg-config") or subprocess.call(["pkg-config", "--exists", *FFCV_LIBRARIES]):
        raise NoInstallerError(f"it is built from source, and pkg-config does not find {FFCV_LIBRARIES}")


def _install_caffe() -> None:
    marker, opencv = CAFFE / "installed.txt", CAFFE / "opencv"
    if marker.exists():
        return
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda is None:
        raise NoInstallerError("it comes from conda-forge, and none of micromamba, mamba or conda is on PATH")
    print(f"Installing caffe in {CAFFE}", file=sys.stderr)
    # Caffe was built against OpenCV 4.2, but does not pin it and gets a later one.
    for folder, package in (CAFFE, "caffe=1.0"), (opencv, "libopencv=4.2"):
        verb = "install" if (folder / "conda-meta").exists() else "create"
        _run(conda, verb, "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", package)
    for part in "core", "imgproc", "imgcodecs":
        link = CAFFE / "lib" / f"libopencv_{part}.so.4.2"
        link.unlink(missing_ok=True)
        link.symlink_to(opencv / "lib" / link.name)
    _run(CAFFE / "bin" / "python", "-c", "import caffe")
    marker.touch()


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InstallError((done.stdout + done.stderr).strip())
