import os
import threading
import time

COUNT = int(os.environ.get("FAKE_GPU_COUNT", "4"))
clock = time.perf_counter
contexts = set()  # the GPUs on which this process has made one


class CUDARuntimeError(RuntimeError):
    pass


class _Thread(threading.local):
    """A new thread starts on GPU 0 and its default stream."""

    def __init__(self):
        self.device, self.earlier, self.streams = 0, [], []


thread = _Thread()


def getDeviceCount():
    if not COUNT:
        raise CUDARuntimeError("cudaErrorInsufficientDriver")
    return COUNT


def getDevice():
    getDeviceCount()
    return thread.device


def setDevice(device):
    thread.device = device
    contexts.add(device)


def deviceGetPCIBusId(device):
    return f"0000:{device:02x}:00.0"


def getDeviceProperties(device):
    return {"name": b"stand-in GPU"}


def driverGetVersion():
    return 13000
