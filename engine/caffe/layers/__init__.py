"""A file for each of Caffe's data layers. Importing one registers its type."""
