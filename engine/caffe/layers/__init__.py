"""Caffe's data layers. Importing a module registers its layers' types."""
