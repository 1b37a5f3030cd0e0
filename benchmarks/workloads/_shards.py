"""The photographs packed into a few large files, which are read with a cold page cache."""

import json
import os
from functools import partial
from pathlib import Path

from harness import Data, Workload, cores, published

from workloads import _augment, _loaders, _photos, jpeg

FILES = 8
COUNT = 4096
SHUFFLE_BUFFER = 1024  # For the peers that can only read a file in order.
# Pages that are mapped cannot be evicted.
DALI_OPTIONS = {"random_shuffle": True, "initial_fill": SHUFFLE_BUFFER, "dont_use_mmap": True}


def workload(suffix, write):
    """`write(path, photos)` packs (bytes, label) pairs, and returns each image's offset in the file."""
    made = Workload(
        f"`jpeg`, from {COUNT:,} records in {FILES} {suffix} files, with a cold page cache. headrace and "
        f"SPDL shuffle all the records; the others read in order, and shuffle within {SHUFFLE_BUFFER:,}.",
        lambda _, output: _augment.check(_photos.build().path, output),
        data=partial(_build, suffix, write),
        group="varied",
        evict_every=COUNT // 4,  # Well before a record is read again.
    )
    made.peer("spdl")(_spdl)
    return made


def files(root):
    return sorted(str(file) for file in root.glob("train-*") if file.suffix != ".idx")


def _build(suffix, write):
    source = _photos.build()
    root = source.path.with_name(f"{suffix[1:]}-{source.path.name}")
    if not root.exists():
        listing, extents = _photos.listing(source.path), []
        chosen = [listing[number * len(listing) // COUNT] for number in range(COUNT)]
        with published(root) as folder:
            for number in range(FILES):
                name = f"train-{number}{suffix}"
                photos = [(Path(path).read_bytes(), label) for path, label in chosen[number::FILES]]
                places = zip(photos, write(folder / name, photos), strict=True)
                extents += [(name, label, len(data), offset) for (data, label), offset in places]
            (folder / "extents.json").write_text(json.dumps(extents))
    return Data(root, f"{source.note} Packed: {sum(map(os.path.getsize, files(root))) / 1e6:,.0f} MB.")


def _spdl(root):
    photos = [(f"{root}/{name}", *rest) for name, *rest in json.loads((root / "extents.json").read_text())]
    # Spare threads decode while others wait for the disk.
    return _loaders.spdl_loader(
        jpeg.load_with_opencv, photos, _augment.BATCH, shuffle=True, processes=False, threads=2 * cores()
    )
