"""The file of `hdf5`, inflated once and then held in memory, as Caffe's HDF5 layer holds it."""

import tempfile
from functools import partial
from itertools import dropwhile
from pathlib import Path

from harness import Workload

from workloads import _caffe, hdf5

PROTOTXT = """layer {{
  name: "data" type: "HDF5Data" top: "image" top: "label"
  hdf5_data_param {{ source: "{source}" shuffle: true batch_size: {batch} }}
}}
"""


def pipeline(root):
    import headrace as hr
    from headrace import formats

    return (
        hr.Pipeline(formats.HDF5(root / hdf5.FILE, hdf5.FIELDS)).shuffle().cache().batch(hdf5.BATCH).repeat()
    )


workload = Workload(
    "float32 rows of 1x28x28 from HDF5, held in memory after the first epoch, shuffled, batch 256.",
    hdf5.check,
    partial(hdf5.check_shuffled, pipeline),
    hdf5.build,
)


@workload.headrace
def headrace(root):
    # The first epoch fills the cache. Like Caffe's loading, it counts towards the first batch, not the rate.
    with pipeline(root).open() as run:
        yield from dropwhile(lambda batch: batch.epoch == 0, run)


@workload.peer("caffe")
def caffe(root):
    with tempfile.TemporaryDirectory() as folder:
        listing, prototxt = Path(folder, "files.txt"), Path(folder, "train.prototxt")
        listing.write_text(f"{root / hdf5.FILE}\n")
        prototxt.write_text(PROTOTXT.format(source=listing, batch=hdf5.BATCH))
        yield from _caffe.forwards(prototxt)
