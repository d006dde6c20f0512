"""Loads and launches a compiled cell, through CUDA's driver."""

import ctypes
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

import torch

from seqfuse._scan.cuda_source import Layout
from seqfuse._scan.nvrtc import Binary

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _NON_PORTABLE_CLUSTER_SIZE = 8, 14
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4
_RELAXED_CAPTURE = 2


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"seqfuse: CUDA error in {name}: {(text.value or b'').decode()}")


@cache
def _context(device: int) -> c_void_p:
    """The one that PyTorch uses."""
    handle, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


class Kernel:
    """Stays loaded for good, since a CUDA graph may refer to it."""

    def __init__(self, binary: Binary, layout: Layout, exchanges: bool, device: int) -> None:
        self._layout, self._device, self._function = layout, device, c_void_p()
        self.shared_bytes, self.mail_bytes = binary.sizes
        if layout.is_cluster:
            self._attribute = _Attribute(_CLUSTER_DIMENSION, 0, (layout.blocks, 1, 1))
        else:
            self._attribute = _Attribute(_COOPERATIVE, 0, (int(exchanges),))
        properties: Any = torch.cuda.get_device_properties(device)
        most_shared = properties.shared_memory_per_block_optin
        module, mode = c_void_p(), c_int(_RELAXED_CAPTURE)
        _call("cuCtxPushCurrent_v2", _context(device))
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            _call("cuModuleLoadData", byref(module), binary.cubin)
            _call("cuModuleGetFunction", byref(self._function), module, binary.name)
            _call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, most_shared)
            # How many teams run at once: as many as fit, and with a multiprocessor for each block.
            if layout.is_cluster:
                _call("cuFuncSetAttribute", self._function, _NON_PORTABLE_CLUSTER_SIZE, 1)
                self.most_teams = self._clusters(self.shared_bytes)
                self.unshared_teams = self._clusters(most_shared)
            else:
                stacked, shared = c_int(), ctypes.c_size_t(self.shared_bytes)
                query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
                _call(query, byref(stacked), self._function, layout.threads, shared)
                self.unshared_teams = properties.multi_processor_count // layout.blocks
                self.most_teams = stacked.value * properties.multi_processor_count // layout.blocks
        finally:
            _call("cuThreadExchangeStreamCaptureMode", byref(mode))
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _config(self, teams: int, shared_bytes: int, stream: int) -> Any:
        grid, block = (teams * self._layout.blocks, 1, 1), (self._layout.threads, 1, 1)
        return byref(_Config(grid, block, shared_bytes, stream, ctypes.pointer(self._attribute), 1))

    def _clusters(self, shared_bytes: int) -> int:
        count, config = c_int(), self._config(1, shared_bytes, 0)
        refused = _library().cuOccupancyMaxActiveClusters(byref(count), self._function, config)
        return 0 if refused else count.value

    def launch(self, teams: int, arguments: bytes) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        config = self._config(teams, self.shared_bytes, stream)
        _call("cuCtxPushCurrent_v2", _context(self._device))
        try:
            _call(
                "cuLaunchKernelEx", config, self._function, byref(ctypes.c_char_p(arguments)), None
            )
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))
