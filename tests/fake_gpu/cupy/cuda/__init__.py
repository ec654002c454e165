"""Devices, streams and events."""

import types
import weakref

from cupy.cuda import runtime

synchronisations = [0]  # how often the host has waited for a stream
streams = {}  # by pointer
memory = types.SimpleNamespace(OutOfMemoryError=type("OutOfMemoryError", (MemoryError,), {}))
pinned = weakref.WeakValueDictionary()  # by address
pinned_memory = types.SimpleNamespace(is_memory_pinned=pinned.__contains__)


def is_available():
    return runtime.COUNT > 0


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else device

    def __enter__(self):
        if not 0 <= self.id < runtime.getDeviceCount():
            raise runtime.CUDARuntimeError("cudaErrorInvalidDevice")
        runtime.thread.earlier.append(runtime.getDevice())
        runtime.setDevice(self.id)
        return self

    def __exit__(self, *_):
        runtime.setDevice(runtime.thread.earlier.pop())


class Event:
    def __init__(self, stream):
        self.stream, self.turn, self.time = stream, stream.queued, runtime.clock()

    @property
    def done(self):
        runtime.contexts.add(runtime.getDevice())
        if not self.stream.stuck:
            self.stream.finished = max(self.stream.finished, self.turn)
        return not self.stream.stuck


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.device_id, self.non_blocking = runtime.getDevice(), non_blocking
        self.ptr = id(self)
        self.queued = self.finished = 0
        self.later = []  # copies with the host, which are made when the stream is waited for
        self.follows = {}  # other streams, each up to a turn
        self.stuck = False  # a test may set it: work on the stream then never ends
        streams[self.ptr] = self

    def enqueue(self):
        self.queued += 1
        return self.queued

    def is_after(self, other, turn):
        return turn <= max(other.finished, self.follows.get(other, 0))

    def wait_event(self, event):
        self.follows[event.stream] = event.turn

    def record(self, event=None):
        return Event(self)

    def synchronize(self):
        assert not self.stuck, "the host would wait for ever"
        synchronisations[0] += 1
        self.finished = self.queued
        while self.later:
            self.later.pop(0)()

    def __enter__(self):
        assert self.device_id == runtime.getDevice(), "a stream belongs to one GPU"
        runtime.thread.streams.append(self)
        return self

    def __exit__(self, *_):
        runtime.thread.streams.pop()


_default = {}


def get_current_stream(device_id=-1):
    device = runtime.getDevice() if device_id == -1 else device_id
    if device not in _default:
        stream = Stream()
        stream.device_id = device
        _default.setdefault(device, stream)
    chosen = [stream for stream in runtime.thread.streams if stream.device_id == device]
    return chosen[-1] if chosen else _default[device]


def get_elapsed_time(start_event, end_event):
    return (end_event.time - start_event.time) * 1000
