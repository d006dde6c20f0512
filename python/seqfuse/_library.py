"""Loads the compiled library, which registers `torch.ops.seqfuse`."""

from pathlib import Path

from seqfuse._compatibility import check_torch

_PACKAGE = Path(__file__).resolve().parent
check_torch(_PACKAGE / "_built_with.json")

from seqfuse import _C  # noqa: E402

__version__ = _C.build_info().version
cmake_prefix_path = str(_PACKAGE)
"""The value for CMAKE_PREFIX_PATH that lets `find_package(seqfuse)` find this installation."""
