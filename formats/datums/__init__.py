"""Caffe's LMDB and LevelDB databases."""
