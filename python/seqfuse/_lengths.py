"""Lengths and the like, which may be lists, or tensors on either device."""

from collections.abc import Sequence

import torch
from torch import Tensor

Lengths = Tensor | Sequence[int] | int


def as_tensor(values: Lengths, beside: Tensor) -> Tensor:
    """`values` as a tensor on a device that an operator on `beside` can read."""
    if not isinstance(values, Tensor):
        is_empty = isinstance(values, Sequence) and not values
        values = torch.tensor(values, dtype=torch.int64 if is_empty else None, device="cpu")
    if torch.compiler.is_compiling():  # a traced operator's tensors must all be on one device
        return values.to(beside.device, non_blocking=not beside.is_cpu)
    return values.cpu() if beside.is_cpu else values
