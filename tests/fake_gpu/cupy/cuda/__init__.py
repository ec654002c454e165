"""Devices, streams and events."""

import types

from cupy.cuda import runtime

synchronisations = [0]  # how often the host has waited for a stream
streams = {}  # by pointer
memory = types.SimpleNamespace(OutOfMemoryError=type("OutOfMemoryError", (MemoryError,), {}))


def is_available():
    return runtime.COUNT > 0


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else device

    def __enter__(self):
        if not 0 <= self.id < runtime.getDeviceCount():
            raise runtime.CUDARuntimeError("cudaErrorInvalidDevice")
        runtime.thread.devices.append(self.id)
        return self

    def __exit__(self, *_):
        runtime.thread.devices.pop()


class Event:
    def __init__(self, stream):
        self._stream, self.time = stream, runtime.clock()

    @property
    def done(self):
        return not self._stream.stuck


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.device_id, self.non_blocking = runtime.getDevice(), non_blocking
        self.ptr = id(self)
        self.queued = self.finished = 0
        self.later = []  # copies to the host, which land when the stream is waited for
        self.stuck = False  # a test may set it: work on the stream then never ends
        streams[self.ptr] = self

    def enqueue(self):
        self.queued += 1
        return self.queued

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
        with Device(device):
            _default.setdefault(device, Stream())
    chosen = [stream for stream in runtime.thread.streams if stream.device_id == device]
    return chosen[-1] if chosen else _default[device]


def get_elapsed_time(start_event, end_event):
    return (end_event.time - start_event.time) * 1000
