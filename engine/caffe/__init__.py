"""Caffe's Blobs and data layers, on the engine."""

from headrace.caffe.blob import Blob
from headrace.caffe.layer import Layer, register_layer
from headrace.caffe.layers.base_data import BaseDataLayer
from headrace.caffe.layers.data import DataLayer
from headrace.caffe.layers.dummy_data import DummyDataLayer
from headrace.caffe.layers.hdf5_data import HDF5DataLayer
from headrace.caffe.layers.hdf5_output import HDF5OutputLayer
from headrace.caffe.layers.image_data import ImageDataLayer
from headrace.caffe.layers.input import InputLayer
from headrace.caffe.layers.memory_data import MemoryDataLayer
from headrace.caffe.layers.pipeline import PipelineLayer
from headrace.caffe.layers.prefetching import BasePrefetchingDataLayer
from headrace.caffe.layers.python import PythonLayer
from headrace.caffe.layers.window_data import WindowDataLayer
from headrace.caffe.net import Net
from headrace.caffe.phase import Phase
from headrace.caffe.synced_memory import SyncedHead, SyncedMemory
from headrace.caffe.transformer import DataTransformer

TRAIN, TEST = Phase

__all__ = [
    "TEST",
    "TRAIN",
    "BaseDataLayer",
    "BasePrefetchingDataLayer",
    "Blob",
    "DataLayer",
    "DataTransformer",
    "DummyDataLayer",
    "HDF5DataLayer",
    "HDF5OutputLayer",
    "ImageDataLayer",
    "InputLayer",
    "Layer",
    "MemoryDataLayer",
    "Net",
    "PipelineLayer",
    "PythonLayer",
    "SyncedHead",
    "SyncedMemory",
    "WindowDataLayer",
    "register_layer",
]
