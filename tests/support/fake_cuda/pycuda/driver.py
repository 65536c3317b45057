"""The part of `pycuda.driver` that the project uses, as strict as the real one."""

import atexit
import ctypes
import functools
import os
import threading
import warnings
from types import SimpleNamespace

import numpy as np

from . import device
from .device import SETTINGS, Error, LogicError, MemoryError  # noqa: F401

if SETTINGS["import_error"]:
    raise ImportError(SETTINGS["import_error"])

gpu = device.Device()
setattr(ctypes.cdll, "libcuda.so.1", gpu)
_lock, _thread = threading.RLock(), threading.local()
_ATTRIBUTES = {
    "MULTIPROCESSOR_COUNT": 4,
    "CLOCK_RATE": int(device.HERTZ / 1e3),
    "MEMORY_CLOCK_RATE": 1_000_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 256,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": SETTINGS["shared_bytes"] + 1024,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": SETTINGS["shared_bytes"],
    "L2_CACHE_SIZE": 2**22,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
}
device_attribute = SimpleNamespace(**{name: name for name in _ATTRIBUTES})
function_attribute = SimpleNamespace(MAX_DYNAMIC_SHARED_SIZE_BYTES=8)


def stack():
    """This thread's contexts."""
    return vars(_thread).setdefault("stack", [])


atexit.register(lambda: stack() and os.abort())


def _require_started(routine):
    if gpu.process != os.getpid():
        raise LogicError(f"{routine} failed: initialization error")


def _in_context(function):
    @functools.wraps(function)
    def guarded(*args, **keywords):
        _require_started(function.__name__)
        if not stack():
            raise LogicError(f"{function.__name__} failed: invalid device context")
        with _lock:
            if gpu.fault:
                raise LogicError(f"{function.__name__} failed: {gpu.fault}")
            return function(*args, **keywords)

    return guarded


def get_driver_version():
    return SETTINGS["version"]


class Device:
    def __init__(self, number):
        _require_started("cuDeviceGet")

    def name(self):
        return "Fake GPU"

    def compute_capability(self):
        return tuple(SETTINGS["capability"])

    def get_attribute(self, name):
        return _ATTRIBUTES[name]

    def retain_primary_context(self):
        if SETTINGS["busy"]:
            raise LogicError("cuDevicePrimaryCtxRetain failed: device is busy or unavailable")
        return Context()


class Context:
    def __init__(self):
        self.thread = threading.current_thread()

    def push(self):
        _require_started("cuCtxPushCurrent")
        stack().append(self)

    @staticmethod
    def pop():
        stack().pop()


class _Owned:
    @_in_context
    def __init__(self):
        self.context = stack()[-1]

    def _can_free(self):
        if gpu.process != os.getpid():
            os.abort()  # the real destructor throws
        if self.context in stack()[-1:] or self.context.thread is threading.current_thread():
            return True
        warnings.warn("an out-of-thread context could not be cleaned up", stacklevel=1)
        return False


class DeviceAllocation(_Owned):
    def __init__(self, nbytes):
        super().__init__()
        self.address = gpu.allocate(nbytes)

    def __int__(self):
        return self.address

    def free(self):
        if self._can_free():
            del gpu.allocations[self.address]


class Module(_Owned):
    def __init__(self, code):
        super().__init__()
        self.code = code
        gpu.modules += 1

    @_in_context
    def get_function(self, name):
        return Function(self, name)

    def __del__(self):
        if self._can_free():
            gpu.modules -= 1


class Function:
    def __init__(self, module, name):
        self.module, self.name, self.shared_limit = module, name, 48 * 1024

    def prepare(self, arg_types):
        self.arg_format = arg_types

    @_in_context
    def set_attribute(self, attribute, value):
        if value > SETTINGS["shared_bytes"]:
            raise LogicError("cuFuncSetAttribute failed: invalid argument")
        self.shared_limit = value

    @_in_context
    def prepared_call(self, grid, block, *args, shared_size=0):
        function = self.module.code.functions[self.name]
        assert all(type(each) is int for each in (*grid, *block, *args, shared_size))
        if (
            shared_size > self.shared_limit
            or function.block not in (None, block)
            or not len(args) == len(self.arg_format) == len(function.parameters)
        ):
            raise LogicError("cuLaunchKernel failed: invalid argument")
        gpu.launch(self.module.code, self.name, grid, block, args, shared_size)


class Event(_Owned):
    @_in_context
    def record(self):
        self.time = max(gpu.device_clock, gpu.host_clock)

    @_in_context
    def query(self):
        return self.time <= gpu.host_clock

    @_in_context
    def synchronize(self):
        gpu.finish("cuEventSynchronize")

    @_in_context
    def time_since(self, start):
        if not self.query():
            raise Error("cuEventElapsedTime failed: device not ready")
        return max(1e3 * (self.time - start.time), 1e-6)


@_in_context
def module_from_buffer(buffer):
    return Module(device.Code(buffer.decode()))


@_in_context
def mem_alloc(nbytes):
    return DeviceAllocation(nbytes)


@_in_context
def mem_get_info():
    return gpu.free_bytes, SETTINGS["memory"]


def _bytes(array):
    """Fortran's order is taken too, and copied as it lies."""
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError("ndarray is not contiguous")
    return array.ravel("K").view(np.uint8)


def _write(routine, address, nbytes, values):
    gpu.finish(routine)
    gpu.done.clear()
    gpu.bytes_at(address, nbytes)[:] = values


@_in_context
def memset_d8(dest, data, size):
    _write("cuMemsetD8", dest, size, data)


@_in_context
def memcpy_htod(dest, src):
    _write("cuMemcpyHtoD", dest, src.nbytes, _bytes(src))


@_in_context
def memcpy_dtoh(dest, src):
    gpu.finish("cuMemcpyDtoH")
    _bytes(dest)[:] = gpu.bytes_at(src, dest.nbytes)
