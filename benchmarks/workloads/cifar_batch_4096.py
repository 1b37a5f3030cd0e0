"""`cifar` in batches of 28 MB, which fit no core's cache."""

from functools import partial

from harness import Workload

from workloads import _cifar, cifar

BATCH = 4096


def check(root, output):
    assert len(output["label"]) == BATCH, f"{len(output['label'])} rows in a batch"
    _cifar.check(root, {name: rows[:: BATCH // (2 * _cifar.BATCH)] for name, rows in output.items()})


workload = Workload(
    "`cifar`, batch 4,096.", check, data=cifar.workload.data, scalable=True, group="varied", checked_batches=1
)
workload.headrace(partial(cifar.headrace, batch=BATCH))
workload.peer("torch-vectorised", environment="torch")(partial(cifar.torch_vectorised, batch=BATCH))
workload.peer("tf.data-vectorised", environment="tf.data")(partial(cifar.tf_data_vectorised, batch=BATCH))


@workload.peer("tf.data-rebatched", environment="tf.data")
def tf_data_rebatched(root):
    # Small batches stay in the cache, which can pay for joining them afterwards.
    return cifar.tf_data_vectorised(root).rebatch(BATCH).prefetch(1)
