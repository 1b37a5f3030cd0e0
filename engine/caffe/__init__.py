"""Caffe's Blobs and data layers, running on headrace's pipelines."""

from headrace.caffe.blob import Blob
from headrace.caffe.layer import Layer, register_layer
from headrace.caffe.layers.base import BaseDataLayer, BasePrefetchingDataLayer
from headrace.caffe.layers.custom import PipelineLayer, PythonLayer
from headrace.caffe.layers.hdf5 import HDF5DataLayer, HDF5OutputLayer
from headrace.caffe.layers.images import DataLayer, ImageDataLayer
from headrace.caffe.layers.in_memory import DummyDataLayer, InputLayer, MemoryDataLayer
from headrace.caffe.layers.window import WindowDataLayer
from headrace.caffe.net import Net
from headrace.caffe.parameters import Phase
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
