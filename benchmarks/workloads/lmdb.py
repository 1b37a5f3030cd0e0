"""Large raw records, where the work is to move and convert pixels."""

import numpy as np
from harness import Workload, cores

from workloads import _caffe, _datums
from workloads._datums import BATCH, CROP, MEAN, SIDE

workload = Workload(
    "Raw 3x256x256 Datums from an LMDB: random crop 227, mirror, mean, float32 NCHW, batch 64.",
    _datums.check,
    data=_datums.build,
    scalable=True,
)

workload.headrace(_datums.pipeline)


@workload.peer("dali")
def dali(root):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=cores(), device_id=None, exec_dynamic=False)
    def recipe():
        data, label = fn.readers.caffe(path=str(root / "db"))
        image = fn.crop_mirror_normalize(
            fn.reshape(data, shape=(3, SIDE, SIDE), layout="CHW"),
            crop=(CROP, CROP),
            crop_pos_x=fn.random.uniform(range=(0, 1)),
            crop_pos_y=fn.random.uniform(range=(0, 1)),
            mirror=fn.random.coin_flip(),
            mean=MEAN,
        )
        return image, label

    pipeline = recipe()
    while True:
        image, label = pipeline.run()
        yield {"image": np.asarray(image.as_tensor()), "label": label.as_array()}


@workload.peer("caffe")
def caffe(root):
    return _caffe.forwards(root / "train.prototxt")


@workload.limit
def limit(root):
    from workloads import _lmdb_limit

    return _lmdb_limit.batches(root)
