"""Run the data layers of a Caffe prototxt, and resume them. The database is made up on the spot."""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

from headrace import formats
from headrace.caffe import Net

TRAIN_VAL = """
layer {
  name: "cifar" type: "Data" top: "data" top: "label"
  include { phase: TRAIN }
  transform_param { crop_size: 24 mirror: true mean_value: [104, 117, 123] }
  data_param { source: "lmdb" backend: LMDB batch_size: 32 }
}
layer {
  name: "cifar" type: "Data" top: "data" top: "label"
  include { phase: TEST }
  transform_param { crop_size: 24 mean_value: [104, 117, 123] }
  data_param { source: "lmdb" backend: LMDB batch_size: 50 }
}
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1" }
"""

with tempfile.TemporaryDirectory() as folder, chdir(folder):  # A prototxt's paths start here.
    Path("train_val.prototxt").write_text(TRAIN_VAL)
    with formats.DatumWriter("lmdb") as writer:
        for index, image in enumerate(np.random.default_rng(0).integers(0, 256, (100, 32, 32, 3), np.uint8)):
            writer.write(image, index % 10)

    with Net("train_val.prototxt", "TRAIN") as net:
        print("blobs:", {name: blob.shape for name, blob in net.blobs.items()})
        print("TRAIN: first labels", [int(net.forward()["label"][0]) for _ in range(3)])
        checkpoint = json.dumps(net.state_dict())
        fourth = net.forward()

    with Net("train_val.prototxt", "TRAIN") as net:
        net.load_state_dict(json.loads(checkpoint))
        print("resumed with the same batch:", np.array_equal(net.forward()["data"], fourth["data"]))

    with Net("train_val.prototxt", "TEST") as net:
        print("TEST:", net.forward()["data"].shape)
