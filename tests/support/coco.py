"""A small data set in COCO's layout, with every kind of segmentation."""

import json

import numpy as np
from PIL import Image


def runs_of(mask):
    """COCO's run lengths: down each column, starting with zeros."""
    flat = np.concatenate([[0], mask.T.ravel()])
    return np.diff([0, *np.flatnonzero(np.diff(flat)), mask.size]).tolist()


def document():
    """The ids are out of order, and the image 20 has no object."""
    sizes = {30: (48, 64), 10: (40, 50), 20: (33, 21), 40: (60, 44)}
    crowd = np.zeros(sizes[10], int)
    crowd[:9, :20] = crowd[30:38, 5:45] = 1
    objects = [
        (30, 18, [4.1, 5.27, 20.33, 17.9], [[4.1, 5.27, 24.43, 5.27, 14, 23.17]]),
        (10, 1, [10, 12, 30, 15], [[10, 12, 20, 12, 20, 27, 10, 27], [30, 12, 40, 12, 35, 27]]),
        (30, 1, [40.7, 20.2, 23.3, 27.8], [[40.7, 20.2, 64, 20.2, 64, 48, 40.7, 48]]),
        (10, 1, [0, 0, 45, 38], {"size": [40, 50], "counts": runs_of(crowd)}),
        (40, 90, [2, 10, 3, 30], {"size": [60, 44], "counts": "R4n0n0000jX2"}),
    ]
    return {
        "info": {"description": "shapes"},
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "height": h, "width": w} for n, (h, w) in sizes.items()
        ],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": label,
                "bbox": box,
                "area": 10.5 * number,
                "iscrowd": int(number == 3),
                "segmentation": segmentation,
            }
            for number, (image, label, box, segmentation) in enumerate(objects)
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}, {"id": 90, "name": "brush"}],
    }


def write_coco(folder, split="val2017"):
    """Returns the annotation file and the images' folder."""
    file, root = folder / f"annotations/instances_{split}.json", folder / split
    file.parent.mkdir(parents=True)
    root.mkdir()
    file.write_text(json.dumps(document()))
    for image in document()["images"]:
        Image.new("RGB", (image["width"], image["height"]), (image["id"],) * 3).save(
            root / image["file_name"]
        )
    return file, root
