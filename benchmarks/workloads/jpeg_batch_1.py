"""`jpeg` a sample at a time. DALI is left out: its threads share the samples of one batch."""

from functools import partial

from harness import Workload

from workloads import _augment, _photos, jpeg

workload = Workload(
    "`jpeg`, batch 1.", _augment.check, data=_photos.build, group="varied", checked_batches=_augment.BATCH
)
workload.headrace(partial(_augment.pipeline, antialias=False, batch=1))
workload.peer("tf.data")(partial(jpeg.tf_data, batch=1))
workload.peer("spdl")(partial(jpeg.spdl, batch=1))
