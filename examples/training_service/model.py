"""What is trained, and on what. Put your own transforms and model here."""

import numpy as np

from headrace import transforms as T

TRANSFORMS = (
    T.DecodeImage(),
    T.RandomResizedCrop(224, antialias=False),
    T.RandomFlip(),
    T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), scale=1 / 255),
    T.ChannelsFirst(),
)


def new_weights(classes):
    return np.zeros((3 * 4 * 4, classes), np.float32)


def step(weights, images, labels):
    """One step of softmax regression on 4 by 4 of each image's pixels. Returns new weights, and the loss."""
    x, rows = images[:, :, 28::56, 28::56].reshape(len(labels), -1), np.arange(len(labels))
    # Not `@`, whose BLAS threads would spin between steps on the cores that are decoding.
    scores = np.einsum("nf,fc->nc", x, weights)
    scores -= scores.max(1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(1, keepdims=True))
    error = np.exp(scores)
    error[rows, labels] -= 1
    return weights - 0.01 * np.einsum("nf,nc->fc", x, error) / len(x), float(-scores[rows, labels].mean())
