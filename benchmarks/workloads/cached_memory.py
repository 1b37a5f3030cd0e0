"""`cached`, with the cache in memory. FFCV maps its file, so it has one form for both."""

from harness import Workload

from workloads import _decoded

workload = Workload(
    f"Decoded images from a cache in memory: {_decoded.WORK}", _decoded.check, data=_decoded.build
)

workload.headrace(_decoded.from_memory)
workload.peer("ffcv")(_decoded.ffcv)
workload.limit(_decoded.limit)
