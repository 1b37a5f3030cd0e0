"""Each general-purpose peer in its best form: `function(item)` for every item, in batches, for ever.

Epochs run into each other, so no peer stalls or restarts its workers at the end of one.
"""

import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import islice

import numpy as np
from harness import cores


def endless(items, shuffle=False):
    while True:
        yield from random.sample(items, len(items)) if shuffle else items


def stack(samples):
    if isinstance(samples[0], dict):
        return {key: stack([sample[key] for sample in samples]) for key in samples[0]}
    return np.array(samples)


class _Calls:
    """A torch data set whose indices are the items themselves."""

    def __init__(self, function):
        self.function = function

    def __getitem__(self, item):
        return self.function(item)


def torch_loader(function, items, batch_size, *, shuffle=False, processes=True, ours=False, **options):
    """With `ours`, the import is the only change."""
    if ours:
        from headrace import DataLoader
    else:
        from torch.utils.data import DataLoader

    # torch itself gives each worker one native thread.
    workers = cores() if processes else 0
    sampler = endless(items, shuffle)
    return DataLoader(_Calls(function), batch_size, sampler=sampler, num_workers=workers, **options)


def torch_batch_loader(function, count, batch_size):
    """`function(indices)` makes a whole batch, of a new permutation each epoch."""
    from torch.utils.data import DataLoader

    def batches():
        while True:
            yield from np.split(np.random.permutation(count), range(batch_size, count, batch_size))

    return DataLoader(_Calls(function), None, sampler=batches(), num_workers=cores())


def grain_loader(function, items, batch_size, *, shuffle=False, processes=True):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain reads absl's flags, which only `absl.app.run` would parse.
    if isinstance(items, range):  # Several times faster than a source that wraps the range.
        dataset = grain.MapDataset.range(items.start, items.stop, items.step)
    else:
        dataset = grain.MapDataset.source(items)
    if shuffle:
        dataset = dataset.shuffle(seed=0)
    # Grain's own collation, or a repeat before the batch, costs more for each item.
    dataset = dataset.map(function).batch(batch_size, batch_fn=stack).repeat()
    # Grain's advice for data in memory: its 16 reading threads would only contend for the GIL.
    dataset = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if processes:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(cores(), per_worker_buffer_size=2))
    return dataset


def _load_batch(function, items):
    return stack([function(item) for item in items])


def spdl_loader(function, items, batch_size, *, shuffle=False, processes=True, threads=None):
    from spdl.pipeline import PipelineBuilder

    # A task for each batch, not each item: SPDL's loop spends hundreds of microseconds on every task.
    stream, load = endless(items, shuffle), partial(_load_batch, function)
    threads = threads or cores()
    with ProcessPoolExecutor(cores()) if processes else nullcontext() as executor:
        pipeline = (
            PipelineBuilder()
            .add_source(iter(lambda: list(islice(stream, batch_size)), None))
            .pipe(load, concurrency=2 * cores() if processes else threads, executor=executor)
            .add_sink(2)
            .build(num_threads=threads)
        )
        with pipeline.auto_stop():
            yield from pipeline


def dali_loader(graph, batch_size, *, conditionals=False):
    """`graph()` gives DALI's outputs by name. With `conditionals`, it may branch for each sample."""
    from nvidia.dali import pipeline_def

    outputs = {}

    @pipeline_def(
        batch_size=batch_size, num_threads=cores(), device_id=None, enable_conditionals=conditionals
    )
    def define():
        outputs.update(graph())
        return tuple(outputs.values())

    pipeline = define()
    while True:
        yield {name: np.asarray(each.as_tensor()) for name, each in zip(outputs, pipeline.run(), strict=True)}


def tf_loader(function, count, batch_size, dtype):
    """tf.data over a Python function of the integers below `count`."""
    import tensorflow as tf

    def call(index):
        # Mapped directly, the function would be traced once and never called.
        return tf.numpy_function(lambda value: function(int(value)), [index], dtype, stateful=False)

    dataset = tf.data.Dataset.range(count).repeat()
    dataset = dataset.map(call, num_parallel_calls=tf.data.AUTOTUNE)
    return dataset.batch(batch_size).prefetch(tf.data.AUTOTUNE)
