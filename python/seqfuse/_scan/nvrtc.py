"""Compiles generated cells with NVRTC, which every PyTorch for CUDA brings, and keeps the results.

A file in the cache is whole or absent, since it arrives by a rename. It starts with a digest of its
key and contents, so a damaged one is compiled again."""

import ctypes
import hashlib
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from seqfuse._scan.graph import Unfusable

_HEADERS = Path(__file__).resolve().parents[1] / "lib" / "kernels"
_PRELUDE = "cuda/recurrent/persistent/scan/prelude.cuh"
_KERNEL = b"seqfuse::cuda::recurrent::scan::run_cell<seqfuse::cuda::recurrent::scan::Cell>"
_OPTIONS = ("-std=c++20", "-default-device", "-prec-div=false", "-prec-sqrt=false", "-Xptxas=-v")


@dataclass(frozen=True)
class Binary:
    name: bytes
    log: bytes
    cubin: bytes

    @property
    def sizes(self) -> tuple[int, int]:
        """In bytes: of a block's shared memory, and of a team's mail."""
        shared, mail = re.findall(rb"Li(\d+)E", self.name)[:2]
        return int(shared), int(mail)

    @property
    def spilled_bytes(self) -> int:
        return max(map(int, re.findall(rb"(\d+) bytes spill stores", self.log)), default=0)


@cache
def _library() -> ctypes.CDLL:
    name = f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}"
    beside_torch = Path(torch.__file__).parents[1].glob(f"nvidia/*/lib/{name}")
    for path in (name, *map(str, beside_torch)):
        with suppress(OSError):
            return ctypes.CDLL(path)
    raise Unfusable(f"needs {name}, which was not found")


@cache
def _headers() -> dict[str, bytes]:
    """By the names that include them. Those that were not installed are for the host."""
    found = {str(p.relative_to(_HEADERS)): p.read_bytes() for p in sorted(_HEADERS.rglob("*.*h"))}
    for name in re.findall(rb'#include [<"](.+?)[>"]', b"".join(found.values())):
        found.setdefault(name.decode(), f'#include "{_PRELUDE}"\n'.encode())
    return found


@cache
def _toolchain() -> bytes:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return hashlib.sha256(repr((major.value, minor.value, _OPTIONS, _headers())).encode()).digest()


def _strings(texts: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*texts)


def _compile(source: str, architecture: int) -> Binary:
    nvrtc, headers, program = _library(), _headers(), ctypes.c_void_p()
    names, texts = _strings([name.encode() for name in headers]), _strings([*headers.values()])
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"cell.cu", len(headers), texts, names
    )

    def result(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    try:
        nvrtc.nvrtcAddNameExpression(program, _KERNEL)
        options = [option.encode() for option in (*_OPTIONS, f"-arch=sm_{architecture}")]
        failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = result("ProgramLog").rstrip(b"\0")
        if failed:
            raise Unfusable(f"was refused by NVRTC: {log.decode(errors='replace')[:2000]}")
        name = ctypes.c_char_p()
        nvrtc.nvrtcGetLoweredName(program, _KERNEL, ctypes.byref(name))
        return Binary(name.value or b"", log, result("CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _folder() -> Path:
    if chosen := os.environ.get("SEQFUSE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "seqfuse"


def compiled(source: str, architecture: int) -> Binary:
    key = hashlib.sha256(_toolchain() + f"{architecture} {source}".encode())
    path = _folder() / f"{key.hexdigest()}.kernel"

    def sealed(contents: bytes) -> bytes:
        return hashlib.sha256(key.digest() + contents).digest() + contents

    with suppress(OSError):
        stored = path.read_bytes()
        if stored == sealed(contents := stored[key.digest_size :]):
            return Binary(*contents.split(b"\0", 2))
    binary = _compile(source, architecture)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.write_bytes(sealed(b"\0".join((binary.name, binary.log, binary.cubin))))
            draft.replace(path)
    return binary
