"""Run a net for ever, in Caffe's Python 3.6. Write out the first batches, then a byte for each forward."""

import os
import pickle
import sys

import caffe

caffe.set_mode_cpu()
net = caffe.Net(sys.argv[1], caffe.TRAIN)
for _ in range(int(sys.argv[2])):
    pickle.dump(net.forward(), sys.stdout.buffer)
    sys.stdout.buffer.flush()
while True:
    net.forward()
    os.write(1, b".")
