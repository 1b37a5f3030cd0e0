"""`jpeg` on files as a phone's camera saves them, where decoding is nearly all the work."""

from functools import partial

import numpy as np
from harness import Workload

from workloads import _augment, _photos, jpeg

WIDTH, HEIGHT = 4000, 3000
BATCH = 8


def enlarge(picture, path):
    """With grain, without which the file would be a fraction of a real one's size."""
    from PIL import Image

    grain = np.random.default_rng(0).integers(-6, 7, (HEIGHT, WIDTH, 1), np.int16)
    pixels = np.asarray(picture.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)) + grain
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)


workload = Workload(
    "`jpeg` on 12-megapixel files, batch 8. `spdl-reduced` has OpenCV decode at a quarter of the width and "
    "height, which is less work and gives other pixels.",
    _augment.check,
    data=partial(_photos.converted, "12mp", 16, ".jpg", enlarge),
    group="varied",
    stretch=2,
)
workload.headrace(partial(_augment.pipeline, antialias=False, batch=BATCH))
workload.peer("dali")(partial(jpeg.dali, batch=BATCH))
workload.peer("tf.data")(partial(jpeg.tf_data, batch=BATCH))


@workload.peer("spdl-reduced", environment="spdl")
def spdl_reduced(root):
    import cv2

    return jpeg.spdl(root, BATCH, partial(jpeg.crop_with_opencv, flags=cv2.IMREAD_REDUCED_COLOR_4))
