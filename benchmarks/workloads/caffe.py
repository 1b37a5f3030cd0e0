"""The work of `lmdb` through the Caffe façade: what it gains on Caffe, and what it costs over a Pipeline."""

from harness import Workload

from workloads import _caffe, _datums

workload = Workload(
    "`Net(prototxt).forward()` on the work of `lmdb`. Caffe gets the same prototxt, and `pipeline` is "
    "the same work as a Pipeline.",
    _datums.check,
    data=_datums.build,
)


@workload.headrace
def headrace(root):
    from headrace.caffe import Net

    with Net(root / "train.prototxt") as net:
        while True:
            yield net.forward()


@workload.peer("caffe")
def caffe(root):
    return _caffe.forwards(root / "train.prototxt")


workload.variant("pipeline")(_datums.pipeline)
