"""What real Caffe gave for small nets, and the prototxt files that people wrote."""

import json
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from headrace.caffe import Net

CASES = Path(__file__).parents[1] / "data/conformance/caffe"

# What each refusal must name, after the layer.
REFUSALS = {
    "refuse_crop_too_large": r"crop_size is \d+, but the image is only \d+ high and \d+ wide",
    "refuse_hdf5_missing_dataset": r"\.h5",
    "refuse_hdf5_transform": r"line \d+: HDF5Data takes no transform_param",
    "refuse_hdf5_unequal_rows": "rows",
    "refuse_image_crop_too_large": r"crop_size is \d+",
    "refuse_lmdb_without_backend": "backend is LEVELDB.*Write `backend: LMDB`",
    "refuse_mean_file_and_value": r"line \d+: .*both mean_file 'mean.binaryproto' and mean_value \[",
    "refuse_mean_shape": r"mean_file 'mean.binaryproto' has the shape \(\d+, \d+, \d+\)",
    "refuse_mean_value_count": "mean_value has 2 numbers.* 3 channels",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.parent.name for path in CASES.glob("*/case.json")))
def test_a_net_gives_what_caffe_gave(name, monkeypatch):
    monkeypatch.chdir(CASES / name)
    case = json.loads(Path("case.json").read_text())
    if case.get("error"):
        with pytest.raises(hr.Error, match=rf"^layer '\w+': .*{REFUSALS[name]}"):
            Net("net.prototxt", case["phase"])
        return
    with Net("net.prototxt", case["phase"]) as net:
        shapes = {top: blob.shape for top, blob in net.blobs.items()}
        forwards = [net.forward() for _ in range(case["forwards"])]
    assert shapes == {top: array.shape for top, array in forwards[0].items()}
    ours = {f"{top}/{step}": array for step, tops in enumerate(forwards) for top, array in tops.items()}
    with np.load("expected.npz") as expected:
        assert ours.keys() == expected.keys()
        for key, array in ours.items():
            np.testing.assert_allclose(array, expected[key], 0, case["atol"], err_msg=key, strict=True)
