"""Calls operators with less overhead than `torch.ops` has, which is most of a tiny call's time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from seqfuse import _C


def operator(name: str) -> Callable[..., Any]:
    """`torch.ops.seqfuse.NAME.default`, for positional arguments."""
    general = getattr(torch.ops.seqfuse, name).default
    direct = _C.direct_call(f"seqfuse::{name}", general)

    def call(*arguments: object) -> Any:
        return general(*arguments) if is_dynamo_compiling() else direct(*arguments)

    return call
