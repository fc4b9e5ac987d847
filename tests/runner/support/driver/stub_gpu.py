"""Lets a miniature suite act like GPU code, on the stub driver. Importing it does not initialise CUDA."""

import contextlib
import ctypes
import uuid

CONTEXT_MIB = 600  # what a context takes before any allocation

_cuda = ctypes.CDLL("libcuda.so.1")


def _check(status):
    if status == 2:
        raise RuntimeError("CUDA out of memory. Tried to allocate more than the GPU has free.")
    if status:
        text = ctypes.c_char_p()
        _cuda.cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {text.value.decode() if text.value else status}")


def _use(device):
    init()
    _check(_cuda.stubUse(device))


def init():
    """Initialise CUDA without making a context, as torch.cuda.is_available() does."""
    _check(_cuda.cuInit(0))


def uuids():
    """The visible devices, spelt as in Fleet.uuids; empty where there is none."""
    if _cuda.cuInit(0) == 100:
        return []
    count, raw, found = ctypes.c_int(), ctypes.create_string_buffer(16), []
    _check(_cuda.cuDeviceGetCount(ctypes.byref(count)))
    for device in range(count.value):
        _check(_cuda.cuDeviceGetUuid(raw, device))
        card = raw.raw
        _check(_cuda.cuDeviceGetUuid_v2(raw, device))
        found.append(f"{'GPU' if raw.raw == card else 'MIG'}-{uuid.UUID(bytes=raw.raw)}")
    return found


def allocate(mib, device=0):
    """Hold this much more memory, until free() or the end of the process."""
    _use(device)
    _check(_cuda.stubAllocate(mib))


def free():
    """Give back every allocation. The contexts stay."""
    _cuda.stubFree()


def synchronize(device=0):
    _use(device)
    _check(_cuda.cuCtxSynchronize())


def spoil(device=0):
    """Launch a kernel that faults: this call returns, and every later use of the context fails."""
    _use(device)
    _check(_cuda.stubSpoil())


def lose(device=0):
    """Make the card fall off the bus, for every process. The fleet's folder must be writable."""
    _use(device)
    if _cuda.stubLose(device):
        raise OSError("stub_gpu.lose() needs the fleet's folder to be mounted writable")


@contextlib.contextmanager
def capture(device=0, blocking=True):
    """Capture a stream into a graph; raises at the end if something broke the capture."""
    _use(device)
    _check(_cuda.stubBeginCapture(blocking))
    yield
    _use(device)
    _check(_cuda.stubEndCapture())
