"""AlexNet's input, as `lmdb` and `caffe` share it: the database, its prototxt, the pipeline and the check."""

from itertools import cycle, islice

import numpy as np
from harness import CACHE, Data, published, warm

from workloads import _photos
from workloads._wire import field

COUNT = 1000
SIDE, CROP = 256, 227
BATCH = 64
MEAN = (104, 117, 123)
HEADER = field(1, 3) + field(2, SIDE) + field(3, SIDE)  # Channels, height and width. The pixels follow.

PROTOTXT = """layer {{
  name: "data" type: "Data" top: "image" top: "label"
  transform_param {{ crop_size: {crop} mirror: true mean_value: {mean} }}
  data_param {{ source: "{source}" backend: LMDB batch_size: {batch} }}
}}
"""


def build(scale=1):
    """A folder with the LMDB, `db`, and `train.prototxt`. Record i has the picture and label i % COUNT."""
    import lmdb

    photos = _photos.build()
    root = CACHE / "data" / f"lmdb-{photos.path.name}-x{scale}"
    if not root.exists():
        with published(root) as folder, lmdb.open(str(folder / "db"), map_size=scale * 2**28) as database:
            (folder / "photos").symlink_to(photos.path)
            pictures = enumerate(_pictures(folder, COUNT))
            datums = [HEADER + field(4, picture.tobytes()) + field(5, label) for label, picture in pictures]
            for start in range(0, COUNT * scale, COUNT):
                with database.begin(write=True) as transaction:
                    for index, datum in enumerate(datums, start):
                        transaction.put(b"%08d" % index, datum, append=True)
            prototxt = PROTOTXT.format(crop=CROP, mean=list(MEAN), source=root / "db", batch=BATCH)
            (folder / "train.prototxt").write_text(prototxt)
    size = warm(root / "db")
    return Data(root, f"{photos.note} As {COUNT * scale:,} raw Datums, {size / 1e6:,.0f} MB.")


def _pictures(root, count):
    """Planes in Caffe's order: blue, green, red."""
    from PIL import Image

    for path, _ in islice(cycle(_photos.listing(root / "photos")), count):
        picture = Image.open(path).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        yield np.asarray(picture).transpose(2, 0, 1)[::-1]


def pipeline(root):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    return (
        hr.Pipeline(formats.Datums(root / "db"))
        .map(T.RandomCrop(CROP), T.RandomFlip(), T.Normalize(MEAN, 1), T.ChannelsFirst())
        .repeat()
        .batch(BATCH)
    )


def check(root, output):
    """Row i is exactly a crop of picture i, mirrored or not, less the mean; and the draws vary."""
    images, labels = output["image"], output["label"].ravel()
    assert images.dtype == np.float32, f"images are {images.dtype}"
    assert images.shape == (2 * BATCH, 3, CROP, CROP), f"images have the shape {images.shape}"
    np.testing.assert_array_equal(labels, np.arange(len(images)))
    crops = images + np.float32(MEAN)[:, None, None]
    draws = [_draw(*pair) for pair in zip(crops, _pictures(root, len(crops)), strict=True)]
    tops, lefts, mirrors = map(set, zip(*draws, strict=True))
    assert len(tops) > 10 and len(lefts) > 10 and len(mirrors) == 2, "crops or mirrors are not random"


def _draw(crop, picture):
    windows = np.lib.stride_tricks.sliding_window_view(picture, crop.shape)[0]
    for mirror, pixels in enumerate([crop, crop[..., ::-1]]):
        likely = (windows[..., ::32, ::32] == pixels[..., ::32, ::32]).all((2, 3, 4))
        for top, left in np.argwhere(likely):
            if np.array_equal(windows[top, left], pixels):
                return top, left, mirror
    raise AssertionError("an image is no crop of its picture")
