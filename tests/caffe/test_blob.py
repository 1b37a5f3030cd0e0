"""Blob on the host, and BlobProto."""

import copy
import pickle
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import headrace as hr
from headrace.caffe import Blob, SyncedHead

PROTOS = sorted((Path(__file__).parents[1] / "data/conformance/blobproto").glob("*.binaryproto"))
LEGACY_1_1_1_2 = b"\x08\x01\x10\x01\x18\x01\x20\x02\x2a\x08" + struct.pack("<2f", 3, 4)


def counting(*shape, dtype="float32"):
    blob = Blob(*shape, dtype=dtype)
    blob.data.flat = range(blob.count)
    return blob


@pytest.mark.parametrize("shape", [(2, 3, 4), ((2, 3, 4),), ([2, 3, 4],), (np.array([2, 3, 4]),)])
def test_a_shape_is_numbers_or_one_sequence(shape):
    blob = Blob(*shape)
    assert (blob.shape, blob.count, blob.num_axes(), blob.shape_string()) == ((2, 3, 4), 24, 3, "2 3 4 (24)")
    assert (blob.num, blob.channels, blob.height, blob.width) == (2, 3, 4, 1)
    assert (blob.canonical_axis_index(-1), blob.legacy_shape(-1), blob.legacy_shape(-4)) == (2, 4, 1)
    assert blob.data_memory.head is blob.diff_memory.head is SyncedHead.UNINITIALIZED
    np.testing.assert_array_equal(blob.diff, np.zeros((2, 3, 4), np.float32), strict=True)


def test_a_blob_with_no_shape_is_empty_and_one_with_no_axes_is_a_scalar():
    blob = Blob()
    assert (blob.shape, blob.count, blob.data.size, Blob.from_proto(blob.to_proto()).count) == ((), 0, 0, 0)
    blob.reshape(())
    blob.data[...] = 5
    blob.scale_data(2)
    assert (blob.shape, blob.count, blob.data.shape, blob.data_at()) == ((), 1, (), 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Blob(2, -1), "negative"),
        (lambda: Blob(2.5), "whole numbers"),
        (lambda: Blob([1] * 33), "32 axes"),
        (lambda: Blob(1 << 20, 1 << 20), "limit"),
        (lambda: Blob(2, dtype="int32"), "float32"),
        (lambda: Blob(2, device="gpu"), "cuda"),
        (lambda: Blob(1, 2, 3, 4, 5).num, "use shape"),
        (lambda: Blob(2, 3).canonical_axis_index(-3), "no axis -3"),
        (lambda: Blob(2, 3).offset(0, 3), "outside"),
        (lambda: Blob(2, 3).data_at(-1), "outside"),
        (lambda: Blob(2).copy_from(Blob(1, 2)), "reshape=True"),
        (lambda: Blob(2).share_data(Blob(3)), "not 3"),
        (lambda: Blob(2).share_diff(Blob(2, dtype="float64")), "float64"),
        (lambda: Blob(2).add_diff_from(Blob(1)), "not 1"),
        (lambda: Blob(2).set_cpu_data(np.zeros(2, np.int32)), "int32"),
        (lambda: Blob(2, 2).set_cpu_data(np.zeros((2, 2), np.float32).T), "contiguous"),
        (lambda: Blob(3).from_proto(LEGACY_1_1_1_2, reshape=False), "reshape=True"),
        (lambda: Blob.from_proto("mean.binaryproto"), "bytes"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_reshape_keeps_the_memory_within_its_capacity():
    blob = counting(2, 3)
    first = blob.data
    blob.reshape(4)
    assert blob.data.tolist() == [0, 1, 2, 3]
    blob.reshape_like(Blob(3, 2))
    assert np.shares_memory(blob.data, first)
    assert blob.data.tolist() == [[0, 1], [2, 3], [4, 5]]
    blob.reshape(7)
    assert (blob.data.tolist(), first.sum()) == ([0] * 7, 15)


def test_offsets_count_in_row_order():
    blob = counting(2, 3, 4, 5)
    blob.diff = -blob.data
    assert (blob.offset(1), blob.offset(1, 2, 3, 4), blob.offset([1, 2])) == (60, 119, 100)
    assert (blob.data_at(0, 1, 2, 3), blob.diff_at((1, 0, 0, 1))) == (33, -61)
    assert (counting(2, 3).data_at(1, 2, 0, 0), counting(1, 1, 1, 2, 3).data_at(0, 0, 0, 1, 2)) == (5, 5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic(dtype):
    blob, other = counting(4, dtype=dtype), Blob(2, 2)
    assert (blob.asum_diff(), blob.sumsq_diff(), blob.scale_diff(2), blob.clear_diff()) == (0, 0, None, None)
    assert blob.diff_memory.head is SyncedHead.UNINITIALIZED
    with pytest.raises(hr.Error, match="uninitialized"):
        other.update()
    other.diff[...] = 1
    blob.add_diff_from(other), blob.scale_diff(2), blob.update(), blob.scale_data(3)
    np.testing.assert_array_equal(blob.data, np.array([-6, -3, 0, 3], dtype), strict=True)
    assert (blob.asum_data(), blob.sumsq_data(), blob.asum_diff(), blob.sumsq_diff()) == (12, 54, 8, 16)
    other.copy_from(blob, copy_diff=True, reshape=True), blob.clear_diff()
    assert (other.diff.tolist(), other.asum_data(), blob.asum_diff()) == ([2] * 4, 0, 0)


def test_shared_memory_is_seen_in_both_shapes_and_is_never_outgrown():
    owner, sharer = counting(2, 2), Blob(100)
    sharer.reshape(4)
    sharer.share_data(owner), sharer.share_diff(owner)
    sharer.data[3], sharer.diff[0] = 9, 8
    assert (owner.data_at(1, 1), owner.diff_at(0)) == (9, 8)
    sharer.reshape(50)
    sharer.data[...] = 1
    assert (sharer.asum_data(), owner.asum_data()) == (50, 12)


@pytest.mark.parametrize("shape", [(2, 3), (6,), (2,)])
def test_an_adopted_array_is_not_copied_and_a_reshape_lets_go_of_it(shape):
    blob, batch = Blob(2, 3), np.ones((2, 3), np.float32)
    blob.set_cpu_data(batch)
    assert np.shares_memory(blob.data, batch)
    blob.reshape(shape)
    blob.data[...] += 1
    assert (blob.asum_data(), batch.sum()) == (2 * blob.count, 6)


def test_a_read_only_array_can_be_adopted():
    blob = Blob(2)
    blob.set_cpu_data(np.frombuffer(struct.pack("<2f", 1, 2), np.float32))
    blob.scale_data(2)
    assert blob.data.tolist() == [2, 4]


def test_numpy_sees_the_same_memory_and_copies_are_apart():
    blob = counting(2, 2)
    copies = [
        np.array(blob),
        np.asarray(blob, np.float64),
        copy.deepcopy(blob),
        pickle.loads(pickle.dumps(blob)),
    ]
    np.asarray(blob)[0, 0], np.from_dlpack(blob)[0, 1] = 7, 8
    assert blob.data.tolist() == [[7, 8], [2, 3]]
    assert [np.asarray(other).tolist() for other in copies] == [[[0, 1], [2, 3]]] * 4
    assert not blob.cpu_data().flags.writeable


def test_torch_sees_the_same_memory():
    blob = Blob(2)
    pytest.importorskip("torch").from_dlpack(blob).add_(3)
    assert blob.data.tolist() == [3, 3]


@pytest.mark.parametrize("path", PROTOS, ids=lambda path: path.stem)
def test_a_blobproto_is_read_as_caffe_reads_it(path):
    blob, expected = Blob.from_proto(path.read_bytes()), np.load(path.with_suffix(".npz"))
    np.testing.assert_array_equal(blob.data, expected["data"], strict=True)
    np.testing.assert_array_equal(blob.diff, expected.get("diff", np.zeros_like(blob.data)), strict=True)
    assert blob.shape_equals(path.read_bytes())


def test_a_blobproto_is_written_as_caffe_writes_it():
    (path,) = (path for path in PROTOS if path.stem == "shape_with_diff")
    assert Blob.from_proto(path.read_bytes()).to_proto(write_diff=True) == path.read_bytes()


def test_legacy_dimensions_fit_a_shape_without_their_leading_ones():
    blob = Blob(2)
    blob.from_proto(LEGACY_1_1_1_2, reshape=False)
    assert blob.data.tolist() == [3, 4]
    assert [blob.shape_equals(x) for x in (Blob(2), Blob(1, 2), Blob(1, 2).to_proto())] == [
        True,
        False,
        False,
    ]


@given(arrays(st.sampled_from(["float32", "float64"]), array_shapes(min_dims=0, max_dims=5, min_side=0)))
def test_any_blob_comes_back_from_its_proto(values):
    blob = Blob(values.shape, dtype=values.dtype)
    blob.data, blob.diff = values, -values
    loaded = Blob.from_proto(blob.to_proto(write_diff=True), dtype=values.dtype)
    np.testing.assert_array_equal(loaded.data, values, strict=True)
    np.testing.assert_array_equal(loaded.diff, -values, strict=True)


def test_a_blobproto_that_is_cut_short_is_refused():
    proto = counting(2, 3).to_proto()
    for end in range(len(proto)):
        with pytest.raises(hr.FormatError, match="BlobProto"):
            Blob.from_proto(proto[:end])


@given(st.integers(0, len(LEGACY_1_1_1_2)), st.binary(min_size=1, max_size=12))
def test_damage_to_a_blobproto_is_never_another_kind_of_error(start, junk):
    with suppress(hr.FormatError):
        blob = Blob.from_proto(LEGACY_1_1_1_2[:start] + junk + LEGACY_1_1_1_2[start:])
        assert blob.data.size == blob.count
