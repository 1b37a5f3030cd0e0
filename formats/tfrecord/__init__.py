"""TensorFlow's record files, and the Examples in them."""
