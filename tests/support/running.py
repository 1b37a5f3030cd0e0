"""Running a pipeline to its end. With no `workers` it runs in this thread, which is the quickest."""

import numpy as np


def collect(pipe, workers=0, **options):
    with pipe.open(workers=workers, **options) as run:
        return list(run)


def collect_lists(pipe, workers=0, **options):
    """Arrays become lists, which `==` compares."""
    return [
        item.tolist() if isinstance(item, np.ndarray) else item for item in collect(pipe, workers, **options)
    ]
