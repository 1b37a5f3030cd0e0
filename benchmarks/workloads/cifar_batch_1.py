"""`cifar` a sample at a time, where any cost for each batch shows."""

from functools import partial

from harness import Workload

from workloads import _cifar, _loaders, cifar

workload = Workload(
    "`cifar`, batch 1.",
    _cifar.check,
    data=cifar.workload.data,
    scalable=True,
    group="varied",
    checked_batches=2 * _cifar.BATCH,
)
workload.headrace(partial(cifar.headrace, batch=1))
# Without workers: a trip between processes costs many times what a sample does.
workload.peer("torch-inline", environment="torch")(partial(cifar.torch, batch=1, processes=False))


@workload.peer("grain-inline", environment="grain")
def grain_inline(root):
    parts = cifar.mapped(root)
    ids = range(sum(map(len, parts)))
    return _loaders.grain_loader(partial(cifar.distort_sample, parts), ids, 1, shuffle=True, processes=False)


@workload.peer("tf.data-vectorised", environment="tf.data")
def tf_data_vectorised(root):
    return cifar.tf_data_vectorised(root).rebatch(1)
