"""Training on images that were decoded once and kept on disk."""

from functools import partial

from harness import Workload

from workloads import _decoded

workload = Workload(
    f"Decoded images from a cache on disk: {_decoded.WORK}",
    _decoded.check,
    data=_decoded.build,
    scalable=True,
)

workload.headrace(_decoded.from_disk)
workload.variant("antialias")(partial(_decoded.from_disk, antialias=True))
workload.peer("ffcv")(_decoded.ffcv)
workload.peer("spdl")(_decoded.spdl)
workload.limit(_decoded.limit)
