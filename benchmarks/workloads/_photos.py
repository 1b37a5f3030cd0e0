"""The photographs of the image workloads, as a folder for each class."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import CACHE, Data, cores, published

MAX_CLASSES = 1000
SYNTHETIC_COUNT = 1000
CONVERTED_EPOCH = 1024


def build():
    """Link to the JPEGs under $HEADRACE_PHOTOS, or to synthetic ones without it."""
    given = os.environ.get("HEADRACE_PHOTOS")
    source = Path(given).expanduser().resolve() if given else _synthetic()
    files = sorted(file for file in source.rglob("[!.]*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise SystemExit(f"No JPEG files under {source}. Point HEADRACE_PHOTOS at some, or unset it.")

    root = CACHE / "data" / f"photos-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
    if not root.exists():
        with published(root) as folder:
            for index, file in enumerate(files):
                link = folder / f"{index % MAX_CLASSES:04}" / f"{index:07}.jpg"
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(file)
    size = sum(len(file.read_bytes()) for file in files)  # Read, not stat: this warms the page cache.
    kind = "photographs" if given else "**synthetic** JPEGs (set HEADRACE_PHOTOS to use real ones)"
    return Data(root, f"Data: {len(files):,} {kind}, {size / len(files) / 1000:.0f} kB on average.")


def converted(name, count, suffix, save):
    """`count` of the photographs as `save(picture, path)` writes them, each under many names."""
    from PIL import Image

    source = build()
    root = source.path.with_name(f"{name}-{source.path.name}")

    def convert(photo, folder):
        folder.mkdir()
        save(Image.open(photo).convert("RGB"), folder / f"0{suffix}")
        for number in range(1, CONVERTED_EPOCH // count):
            (folder / f"{number}{suffix}").symlink_to(f"0{suffix}")

    if not root.exists():
        photos = [path for path, _ in listing(source.path)[:count]]
        with published(root) as folder, ThreadPoolExecutor(cores()) as pool:
            list(pool.map(convert, photos, [folder / f"{label:04}" for label in range(count)]))
    sizes = [len(file.read_bytes()) for file in root.glob(f"*/0{suffix}")]
    return Data(root, f"{source.note} Made from them: {len(sizes)} files of {np.mean(sizes) / 1000:,.0f} kB.")


def listing(root):
    """Every photograph as (path, label), in order."""
    return [
        (f"{root}/{folder}/{name}", label)
        for label, folder in enumerate(sorted(os.listdir(root)))
        for name in sorted(os.listdir(root / folder))
    ]


def _synthetic():
    """Patches of colour under grain, with about the pixels and bytes of an ImageNet photograph."""
    from PIL import Image

    root = CACHE / "data" / "synthetic-photos"
    if not root.exists():
        rng = np.random.default_rng(0)
        with published(root) as folder:
            for index in range(SYNTHETIC_COUNT):
                width, height = (500, 375) if index % 4 else (375, 500)
                patches = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8))
                smooth = np.asarray(patches.resize((width, height), Image.Resampling.BICUBIC))
                pixels = np.clip(smooth + rng.integers(-20, 21, (height, width, 1), np.int16), 0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index:04}.jpg", quality=95)
    return root
