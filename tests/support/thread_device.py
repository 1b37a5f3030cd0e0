"""A device made of host memory, whose streams are threads that dawdle."""

import ctypes
import functools
import queue
import random
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np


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
        self.thread = threading.Thread(target=self.run, daemon=True)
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
