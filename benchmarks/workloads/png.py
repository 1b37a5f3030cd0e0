"""The `jpeg` recipe on PNGs, of which no decoder can skip a part."""

from functools import partial

from harness import Workload

from workloads import _augment, _photos, jpeg
from workloads._augment import SIZE

workload = Workload(
    "`jpeg`, on the photographs as Pillow saves them in PNG.",
    _augment.check,
    partial(_augment.check_resize, antialias=False),
    partial(_photos.converted, "png", 128, ".png", lambda picture, path: picture.save(path)),
    group="varied",
)
workload.headrace(jpeg.headrace)
workload.peer("dali")(jpeg.dali)
workload.peer("spdl")(jpeg.spdl)


@workload.peer("tf.data")
def tf_data(root):
    import tensorflow as tf

    def crop(data):
        image = tf.io.decode_png(data, channels=3)
        top, left, height, width = tf.unstack(jpeg.tf_box(tf.shape(image)), 4)
        return tf.image.resize(tf.slice(image, (top, left, 0), (height, width, 3)), (SIZE, SIZE))

    return jpeg.tf_data(root, crop=crop)
