"""`cached`, on ten times the data, from the disk."""

from functools import partial

from harness import Workload

from workloads import _decoded

workload = Workload(
    "`cached`, on ten times the data and with a cold page cache. headrace and SPDL shuffle all the images; "
    "FFCV shuffles within the pages that it holds.",
    _decoded.check,
    data=partial(_decoded.build, 10),
    stretch=2,  # FFCV reads far ahead at the start of an epoch, so a window should hold a whole one.
    evict_every=2500,  # A quarter of an epoch, if there are 1,000 photographs.
)

workload.headrace(partial(_decoded.from_disk, cold=True))
workload.peer("ffcv")(partial(_decoded.ffcv, cold=True))
workload.peer("spdl")(partial(_decoded.spdl, cold=True))
