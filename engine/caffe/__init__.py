"""Caffe's Blobs and data layers, on the engine."""

from headrace.caffe.blob import Blob
from headrace.caffe.synced_memory import SyncedHead, SyncedMemory

__all__ = ["Blob", "SyncedHead", "SyncedMemory"]
