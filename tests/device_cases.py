"""What the tests of devices share: chains of transforms with their input, and a device that needs no GPU."""

import ctypes
import functools
import queue
import random
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from headrace import transforms as T

NORMALIZE = T.Normalize([120, 110, 100], [60, 55, 50])
MEAN_IMAGE = np.random.default_rng(1).random((12, 20, 3)) * 255

# name: (the shape and dtype of an image, the transforms)
CASES = {
    "normalise": ((32, 32, 3), "uint8", [NORMALIZE, T.ChannelsFirst()]),
    "odd-half": ((15, 13, 3), "uint8", [T.Normalize(128, 64, dtype="float16"), T.ChannelsFirst()]),
    "crop-flip": ((21, 30, 3), "uint8", [T.RandomCrop((19, 25), padding=4), T.RandomFlip()]),
    "antialias": ((70, 90, 3), "uint8", [T.RandomResizedCrop(24), T.RandomFlip(), NORMALIZE]),
    "plain": ((70, 90, 1), "uint8", [T.Resize(33, antialias=False), T.CenterCrop(37)]),
    "bicubic": ((20, 31, 4), "float32", [T.Resize((41, 17), interpolation="bicubic"), T.ChannelsFirst()]),
    "mask": ((20, 31), "int64", [T.Resize(45, interpolation="nearest"), T.RandomFlip()]),
    "cifar": (
        (32, 32, 3),
        "uint8",
        [T.RandomCrop(24), T.RandomBrightness(63), T.RandomContrast(0.2, 1.8), T.Standardize()],
    ),
    "mean-image": (
        (12, 20, 3),
        "uint8",
        [T.SubtractMean(MEAN_IMAGE, 0.017), T.RandomCrop(9), T.RandomFlip(), T.ChannelsFirst()],
    ),
    "mean-values": (
        (12, 20, 3),
        "float32",
        [T.RandomCrop(9), T.RandomFlip(), T.SubtractMean([1.1, 2, 3], 0.3)],
    ),
}


def images(case, count=10):
    shape, dtype, _ = CASES[case]
    return np.random.default_rng(0).integers(0, 256, (count, *shape)).astype(dtype)


class Event:
    def __init__(self):
        self.reached = threading.Event()

    @property
    def done(self):
        return self.reached.is_set()

    def synchronize(self):
        self.reached.wait()


class Stream:
    def __init__(self, delay):
        self.work, self.delay, self.dice = queue.SimpleQueue(), delay, random.Random(0)
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def run(self):
        for call in iter(self.work.get, None):
            if self.dice.random() < 0.1:
                time.sleep(self.delay)
            call()

    def finish(self):
        self.work.put(None)
        self.thread.join()


class DeviceArray:
    """Like CuPy's: its work is only queued, and its memory is free for the next array once it is dropped."""

    def __init__(self, owner, memory, free=None, loan=None):
        self.owner, self.memory, self.free, self.loan = owner, memory, free, loan
        self.size, self.nbytes, self.shape = memory.size, memory.nbytes, memory.shape
        self.dtype, self.flags, self.device = memory.dtype, memory.flags, SimpleNamespace(id=owner.index)

    def __del__(self):
        if self.free is not None:
            self.free.append(self.memory)

    def __getitem__(self, index):
        return DeviceArray(self.owner, self.memory[index], loan=self.loan)

    def view(self, *dtype):
        return DeviceArray(self.owner, self.memory.view(*dtype), loan=self.loan)

    def reshape(self, shape):
        return DeviceArray(self.owner, self.memory.reshape(shape), loan=self.loan)

    def launch(self, kernel, *inputs):
        """Queue `kernel(*inputs, out=self)`. An array on the host is refused."""
        values = [x if np.isscalar(x) else x.memory for x in inputs]
        self.owner.current.work.put(functools.partial(kernel, *values, out=self.memory))
        return self

    def like(self):
        return DeviceArray(self.owner, np.zeros_like(self.memory))

    def __setitem__(self, index, values):
        self[index].launch(lambda x, out: np.copyto(out, x), values)

    def fill(self, value):
        self[...] = value

    def __iadd__(self, other):
        return self.launch(np.add, self, other)

    def __isub__(self, other):
        return self.launch(np.subtract, self, other)

    def __imul__(self, other):
        return self.launch(np.multiply, self, other)

    def __mul__(self, other):
        return self.like().launch(np.multiply, self, other)

    def __abs__(self):
        return self.like().launch(np.absolute, self)

    def get(self):
        self.owner.record(self.owner.current).synchronize()
        return self.memory.copy()

    def sum(self, dtype):
        return self.get().sum(dtype=dtype)


class ThreadDevice:
    """Host memory, with streams that are threads that dawdle."""

    index = 0

    def __init__(self, ignored_wait=None, can_pin=True):
        self.ignored_wait, self.can_pin = ignored_wait, can_pin
        self.consumer, self.streams, self.local = Stream(0.002), [], threading.local()
        self.free, self.pinned, self.pins, self.buffers = [], set(), 0, 0
        self.current, self.log = self.consumer, []

    def pin(self, address, size):
        if self.can_pin:
            assert address not in self.pinned
            self.pinned.add(address)
            self.pins += 1
        return self.can_pin

    def unpin(self, address):
        self.pinned.remove(address)

    @contextmanager
    def own_stream(self):
        if not hasattr(self.local, "stream"):
            self.local.stream = Stream(0.001)
            self.streams.append(self.local.stream)
        yield

    def copy(self, host, pinned):
        try:
            memory = self.free.pop()
        except IndexError:
            memory = np.zeros_like(host)
            self.buffers += 1
        host = host if pinned else host.copy()
        # By address, as a real copy does: it keeps nothing alive.
        address = host.ctypes.data
        self.local.stream.work.put(lambda: ctypes.memmove(memory.ctypes.data, address, memory.nbytes))
        return DeviceArray(self, memory, self.free), host

    def record(self, stream=None):
        event = Event()
        if self.ignored_wait == ("for the copy" if stream is None else "for the consumer"):
            event.reached.set()
        else:
            (stream or self.local.stream).work.put(event.reached.set)
        return event

    def holds(self, value):
        return isinstance(value, DeviceArray)

    def current_streams(self):
        return {id(self.current): self.current}

    def view(self, array, loan):
        return DeviceArray(self, array.memory, loan=loan)

    def loan_of(self, array):
        return array.loan

    def close(self):
        for stream in self.streams:
            stream.finish()

    def selected(self):
        return nullcontext()

    def zeros(self, nbytes):
        self.log.append("allocate")
        array = DeviceArray(self, np.full(nbytes, 0xEE, np.uint8))
        array.fill(0)
        return array

    def host_buffer(self, nbytes):
        return np.full(nbytes, 0xEE, np.uint8)

    def transfer(self, source, target, stream, after):
        self.log.append("up" if self.holds(target) else "down")
        stream = stream or self.current
        for event in after:
            stream.work.put(event.synchronize)
        stream.work.put(functools.partial(np.copyto, *(getattr(x, "memory", x) for x in (target, source))))
        return self.record(stream)
